"""Ops that index, reduce or sort along axes."""

import numpy as np

M, ROWS = (2, 3), np.zeros((3, 1), "int64")

ERRORS = [
    ("index.axis", "axis is 2", "Gather", 13, [M, [0]], {"axis": 2}),
    ("index.range", "holds -3.*from -2 to 1", "Gather", 13, [M, [0, -3]], {}),
    ("index.range", "holds 3, but axis 1", "GatherND", 13, [M, [1, 3]], {}),
    ("index.range", "holds 5", "ScatterElements", 13, [(3,), [5], (1,)], {}),
    ("index.shape", "rank 1", "GatherElements", 13, [M, [0]], {}),
    ("index.shape", "larger .* on axis 0", "GatherElements", 13, [M, ROWS], {"axis": 1}),
    ("index.tuples", "addresses 3 axes", "GatherND", 13, [M, [0, 0, 0]], {}),
    ("index.batch", "start alike", "GatherND", 13, [M, ROWS], {"batch_dims": 1}),
    ("index.batch", "batch_dims is 2", "GatherND", 13, [M, ROWS], {"batch_dims": 2}),
    ("scatter.updates", r"updates the shape \[3, 1\]", "Scatter", 9, [M, ROWS, M], {}),
    ("scatter.updates", r"updates the shape \[3, 3\]", "ScatterND", 13, [M, ROWS, M], {}),
    ("attribute.choice", "opset 18 or later", "ScatterND", 16, [M, [0], (3,)], {"reduction": "max"}),
    ("compress.condition", "rank 0", "Compress", 11, [M, True], {}),
    ("reduce.axes", "axis 2", "ReduceSum", 13, [M, [2]], {}),
    ("reduce.axes", "axis -3", "ReduceMean", 13, [M], {"axes": [-3]}),
    ("shape.vector", "axes one axis", "ReduceSum", 13, [M, 0], {}),
    ("argmax.axis", "axis is 2", "ArgMin", 13, [M], {"axis": 2}),
    ("topk.axis", "axis is 2", "TopK", 11, [M, [1]], {"axis": 2}, 2),
    ("topk.k", "K is 4.*at most 3", "TopK", 11, [M, [4]], {}, 2),
    ("topk.k", "k is 0", "TopK", 9, [M], {"k": 0}, 2),
    ("topk.k", r"K the shape \[1\]", "TopK", 11, [M, 1], {}, 2),
    ("unique.settings", "sorted is 2", "Unique", 11, [M], {"sorted": 2}),
    ("softmax.axis", "default axis is 1", "Softmax", 11, [(5,)], {}),
    ("softmax.axis", "axis is 2", "LogSoftmax", 13, [M], {"axis": 2}),
    ("cumulative.axis", "axis 2", "CumSum", 14, [M, 2], {}),
    ("cumulative.axis", "not a scalar", "CumSum", 14, [M, [0, 1]], {}),
]

WARNINGS = [
    ("cumulative.vector", "not a scalar", "CumSum", 14, [M, [1]], {}),
    ("sequence.keepdims", "onnxruntime", "SplitToSequence", 11, [M, 1], {"keepdims": 0}),
    ("scatter.repeats", r"\[2\] twice", "ScatterElements", 13, [(3,), [2, -1], (2,)], {}),
    ("reduce.repeats", "twice", "ReduceSum", 13, [M, [1, -1]], {}),
    ("attribute.flag", "keepdims is 2", "ReduceMax", 13, [M], {"keepdims": 2}),
    ("argmax.empty", "empty", "ArgMax", 13, [(0, 3)], {}),
    ("softmax.runtime", "below 2", "Softmax", 10, [M], {"axis": 2}),
]
