"""Attention's results keep their sizes, although onnx's inference takes an open size for 0."""

import numpy as np
import pytest
from helpers import run_model, sample
from numpy.testing import assert_allclose

from builder import Builder


@pytest.mark.parametrize("opset", [23, 25])
@pytest.mark.parametrize("outputs", [3, 4])
@pytest.mark.parametrize("open_size", ["length", "past", "width", "computed"])
def test_later_nodes_see_the_true_sizes(opset, outputs, open_size):
    b, feeds = Builder(opset), {"x": sample(1, 3, 4, dtype="float32"), "past": sample(1, 1, 2, 4, dtype="float32")}
    x = b.input("x", "float32", [1, "T" if open_size == "length" else 3, "D" if open_size == "width" else 4])
    past = b.input("past", "float32", [1, 1, "P" if open_size == "past" else 2, 4])
    if open_size == "computed":
        with b.loop(2, carry=[x]) as loop:
            loop.yield_(-loop.carried[0])
        x = loop.result()
    heads = {"q_num_heads": 1, "kv_num_heads": 1}
    y, _, _, *scores = b.op.Attention(x, x, x, None, past, past, outputs=outputs, qk_matmul_output_mode=3, **heads)

    keys = np.concatenate([feeds["past"][0, 0], feeds["x"][0]])
    weights = np.exp(feeds["x"] @ keys.T / 2)
    weights /= weights.sum(-1, keepdims=True)
    for value, expected in zip([y, *scores], [weights @ keys, weights[None]], strict=False):
        results = {"product": value * np.ones(expected.shape, "float32"), "shape": b.op.Shape(value)}
        for found in (b.run(results, feeds), run_model(b.to_onnx(results), feeds)):
            assert_allclose(found["product"], expected, atol=1e-5)
            assert tuple(found["shape"]) == expected.shape
