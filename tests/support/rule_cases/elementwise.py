"""Elementwise ops, and the settings that many ops share."""

import numpy as np

X, BYTES = (2, 3, 4), np.zeros((2, 4), "uint8")

ERRORS = [
    ("broadcast.shapes", "sizes 3 and 2", "Add", 21, [(2, 3), (2,)], {}),
    ("broadcast.shapes", r"data_0\[2\] \[5\]", "Max", 8, [X, (1,), (5,)], {}),
    ("broadcast.unavailable", "broadcast=1", "Mul", 6, [X, (4,)], {}),
    ("broadcast.unavailable", "opset 8", "Sum", 7, [X, (4,)], {}),
    ("broadcast.axis", r"B \[3\].*at its end", "Add", 6, [X, (3,)], {"broadcast": 1}),
    ("broadcast.axis", "from axis 2", "Less", 6, [X, (4, 2)], {"broadcast": 1, "axis": 2}),
    ("broadcast.axis", r"B \[2, 3, 4\]", "Add", 6, [(4,), X], {"broadcast": 1}),
    ("mod.fmod", "fmod=1", "Mod", 13, [X, X], {}),
    ("mod.fmod", "fmod is 2", "Mod", 28, [X, X], {"fmod": 2}),
    ("prelu.slope", r"slope \[3\]", "PRelu", 16, [X, (3,)], {}),
    ("prelu.slope", r"slope \[2, 3, 4\]", "PRelu", 16, [(4,), X], {}),
    ("clip.scalar", r"max \[4\]", "Clip", 13, [X, None, (4,)], {}),
    ("glu.shapes", "does not broadcast", "SwiGLU", 28, [X, (4,)], {}),
    ("dropout.scalar", r"ratio \[1\]", "Dropout", 13, [X, [0.5]], {}),
    ("dropout.ratio", "ratio is 1", "Dropout", 13, [X, 1.0, True], {}),
    ("quantize.axis", "axis is 3", "QuantizeLinear", 13, [X, (3,)], {"axis": 3}),
    ("quantize.scale", r"y_scale the shape \[3\]", "QuantizeLinear", 13, [X, (4,)], {}),
    ("quantize.scale", "opset 13", "QuantizeLinear", 10, [X, (3,)], {}),
    ("quantize.scale", r"x_scale the shape \[2, 2\]", "DequantizeLinear", 21, [BYTES, (2, 3)], {"block_size": 3}),
    ("attribute.choice", "direction is 'left'.*'LEFT'", "BitShift", 11, [BYTES, BYTES], {"direction": "left"}),
    ("attribute.choice", "approximate is 'erf'", "Gelu", 20, [X], {"approximate": "erf"}),
    ("attribute.dtype", "to is 99", "Cast", 21, [X], {"to": 99}),
]

WARNINGS = [
    ("broadcast.ones", "size of 1", "Add", 6, [X, (3, 1)], {"broadcast": 1}),
    ("divide.zero", "B holds a 0", "Div", 14, [[4, 2], [2, 0]], {}),
    ("dropout.idle_ratio", "outside training", "Dropout", 13, [X, 1.0], {}),
]
