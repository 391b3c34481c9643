"""Normalizations, losses and recurrent ops."""

import numpy as np

X, C = (1, 4, 8, 8), (4,)
STEPS, W, R, H = (7, 2, 3), (1, 15, 3), (1, 15, 5), {"hidden_size": 5}

ERRORS = [
    ("norm.rank", "rank 1", "BatchNormalization", 7, [(5,), *[(1,)] * 4], {}),
    ("norm.rank", "rank 4", "InstanceNormalization", 1, [(1, 4, 8), C, C], {}),
    ("norm.channels", r"input_var the shape \[4\]", "BatchNormalization", 15, [X, C, C, C, (3,)], {}),
    ("norm.channels", r"scale the shape \[4, 8, 8\]", "BatchNormalization", 7, [X, C, C, C, C], {"spatial": 0}),
    ("norm.channels", r"B the shape \[4\]", "InstanceNormalization", 6, [X, C, (4, 1, 1)], {}),
    ("norm.channels", "4 channels", "GroupNormalization", 21, [X, (2,), (2,)], {"num_groups": 2}),
    ("batchnorm.outputs", "training_mode is 0", "BatchNormalization", 15, [X, C, C, C, C], {}, 3),
    ("batchnorm.outputs", "all 5", "BatchNormalization", 9, [X, C, C, C, C], {}, 3),
    ("groupnorm.groups", "divisor of 4", "GroupNormalization", 21, [X, C, C], {"num_groups": 3}),
    ("groupnorm.groups", "is 0", "GroupNormalization", 21, [X, C, C], {"num_groups": 0}),
    ("norm.axis", "axis is 4", "LayerNormalization", 17, [X, (8,)], {"axis": 4}),
    ("norm.axis", "default of axes", "MeanVarianceNormalization", 13, [(2, 3)], {}),
    ("norm.scale", r"B \[4\]", "LayerNormalization", 17, [X, (8,), C], {}),
    ("norm.scale", r"scale \[4\]", "RMSNormalization", 23, [X, C], {}),
    ("lpnorm.p", "p is 3", "LpNormalization", 21, [X], {"p": 3}),
    ("lrn.size", "size is 0", "LRN", 13, [X], {"size": 0}),
    ("loss.shapes", r"labels the shape \[1, 8, 8\]", "SoftmaxCrossEntropyLoss", 13, [X, [0]], {}),
    ("loss.weights", "4 classes", "NegativeLogLikelihoodLoss", 13, [(1, 4), [0], (3,)], {}),
    ("loss.labels", "ignore_index=-100", "NegativeLogLikelihoodLoss", 13, [(1, 4), [-100]], {}),
    ("attribute.choice", "reduction is 'avg'", "SoftmaxCrossEntropyLoss", 13, [(1, 4), [0]], {"reduction": "avg"}),
    ("rnn.settings", "layout is 2", "GRU", 14, [STEPS, W, R], {**H, "layout": 2}),
    ("rnn.input", "rank 2", "GRU", 14, [(7, 3), W, R], H),
    ("rnn.weights", r"W the shape \[1, 20, 3\]", "LSTM", 14, [STEPS, W, R], H),
    ("rnn.weights", r"W the shape \[2, 15, 3\]", "GRU", 14, [STEPS, W, R], {**H, "direction": "bidirectional"}),
    ("rnn.weights", r"B the shape \[1, 30\]", "GRU", 14, [STEPS, W, R, (1, 15)], H),
    ("rnn.state", r"initial_h the shape \[1, 2, 5\]", "GRU", 14, [STEPS, W, R, None, None, (2, 5)], H),
    ("rnn.activations", "needs 2", "GRU", 14, [STEPS, W, R], {**H, "activations": ["Tanh"]}),
    ("rnn.activations", "'Gelu'", "GRU", 14, [STEPS, W, R], {**H, "activations": ["Tanh", "Gelu"]}),
    ("sequence.lengths", "holds 8", "GRU", 14, [STEPS, W, R, None, np.array([8, 1], "int32")], H),
    ("sequence.lengths", "2 sequences", "ReverseSequence", 10, [STEPS, [1]], {}),
    ("sequence.axes", "time_axis is 0", "ReverseSequence", 10, [STEPS, [1, 1]], {"batch_axis": 0}),
]

WARNINGS = [
    ("groupnorm.runtime", "empty", "GroupNormalization", 21, [(0, 2, 3), (2,), (2,)], {"num_groups": 1}),
    ("norm.runtime", "odd", "LRN", 13, [X], {"size": 2}),
    ("norm.runtime", "no spatial axis", "InstanceNormalization", 6, [(2, 4), C, C], {}),
    ("rnn.runtime", "hidden_size", "GRU", 14, [STEPS, W, R], {}),
    ("rnn.runtime", "layout=1", "GRU", 14, [STEPS, W, R], {**H, "layout": 1}),
]
