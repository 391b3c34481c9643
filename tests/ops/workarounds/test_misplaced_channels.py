"""Nodes whose kernels in onnxruntime misplace data across channels."""

import numpy as np
import pytest
from helpers import run_model, sample
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator
from single_nodes import as_model

from builder import Builder

CUBIC, CROP = {"mode": "cubic"}, {"coordinate_transformation_mode": "tf_crop_and_resize"}
ROI = [0, -0.3, 0.3, 0, 1, 0.8, 1.4, 1]


@pytest.mark.parametrize(
    ("opset", "settings", "attrs"),
    [
        (13, [None, [1, 1.1, 2, 1]], CUBIC),
        (13, [ROI, None, [2, 7, 6, 3]], CUBIC | CROP),
        (19, [ROI, None, [2, 7, 6, 3]], {"mode": "linear", "antialias": 1} | CROP),
        (19, [[-0.3, 0.3, 0.8, 1.4], None, [7, 6]], CUBIC | CROP | {"axes": [1, 2]}),
    ],
)
def test_a_resize_with_the_channels_last(opset, settings, attrs):
    x, b = sample(2, 5, 4, 3, dtype="float32"), Builder(opset=opset)
    (y,) = b.emit("Resize", [b.input("x0", "float32", x.shape), *settings], attrs)
    (expected,) = ReferenceEvaluator(as_model("Resize", 19, [x.shape, *settings], attrs, 1)).run(None, {"x0": x})
    assert_allclose(b.run(y, {"x0": x}), expected, atol=1e-5)
    assert_allclose(run_model(b.to_onnx({"y": y}), {"x0": x})["y"], expected, atol=1e-5)


def test_dilated_blocks_of_a_volume(b):
    x = sample(1, 4, 2, dtype="float32")
    y = b.op.Col2Im(b.input("x", "float32", x.shape), [1, 1, 4], [1, 1, 2], dilations=[1, 1, 2])
    # The two taps of each channel fill the two halves of its row.
    assert_allclose(b.run(y, {"x": x}), np.reshape(x, (1, 2, 1, 1, 4)))
