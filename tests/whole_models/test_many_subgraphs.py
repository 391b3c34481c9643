"""A model with many subgraphs is checked in pieces, as strictly as it would be whole."""

import onnx
import pytest
from helpers import choose

from builder._onnx.checker import full_check


def test_a_fault_that_shows_only_in_a_later_piece_is_found(b):
    h = b.input("x", "float32", ["N", 3])
    for _ in range(120):
        h = choose(b, h.sum() > 0, h.sin, h.cos)
    model = b.to_onnx({"y": h})
    full_check(model)
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 4
    with pytest.raises(onnx.shape_inference.InferenceError, match=r"3.*4"):
        full_check(model)
