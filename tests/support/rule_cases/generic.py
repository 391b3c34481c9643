"""What every op must meet."""

import numpy as np

X, W, K = (1, 4, 8, 8), (6, 4, 3, 3), {"kernel_shape": [2, 2]}

ERRORS = [
    ("op.unknown", "Did you mean Conv", "Convv", 21, [X], {}),
    ("op.unavailable", "opset 20 or later", "Gelu", 13, [X], {}),
    ("op.input_missing", "input W", "Conv", 21, [X], {}),
    ("op.input_count", "at most 1", "Relu", 21, [X, X], {}),
    ("op.input_count", "axes, or use opset 18", "Pad", 17, [(3,), [1, 1], None, [0]], {}),
    ("op.output_count", "outputs=2", "TopK", 21, [X, [1]], {}),
    ("op.attribute_unknown", "Did you mean strides", "Conv", 21, [X, W], {"stride": [1, 1]}),
    ("op.attribute_unknown", "opset 10 or later", "MaxPool", 9, [X], {**K, "ceil_mode": 1}),
    ("op.attribute_unknown", "opset 19 or later", "AveragePool", 18, [X], {**K, "dilations": [2, 2]}),
    ("op.attribute_unknown", "Pass pads as an input", "Pad", 11, [(3,)], {"pads": [1, 1]}),
    ("op.attribute_missing", "kernel_shape", "MaxPool", 21, [X], {}),
    ("op.attribute_type", "strides is 2", "Conv", 21, [X, W], {"strides": 2}),
    ("op.attribute_type", "group is 1.0", "Conv", 21, [X, W], {"group": 1.0}),
    ("op.dtype", "X is int8.*opset 12 or later", "MaxPool", 11, [np.zeros(X, "int8")], K),
    ("op.dtype_mix", "W is float64", "Conv", 21, [X, np.zeros(W)], {}),
    ("op.inference", "Change what does not fit", "DFT", 17, [(1, 8, 1)], {"axis": 7}),
    ("op.size_overflow", str(2**63), "Concat", 21, [(2**62,), (2**62,)], {"axis": 0}),
]

WARNINGS = []
