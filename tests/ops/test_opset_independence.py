"""A node gives the same results at every opset, on masks and on numbers at the ends of their range too."""

import numpy as np
import pytest
from helpers import op_types, run_model, sample
from models import model_from
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator

import builder
from builder import Builder, nn

INF, NAN = np.inf, np.nan
SEEN = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 1]], bool)


def at_each_opset(b, outputs, feeds, opsets):
    yield b.run(outputs, feeds)
    for opset in opsets:
        yield run_model(b.to_onnx(outputs, opset=opset), feeds)


def attention(q, k, v, bias):
    """The result, and the masked scores."""
    scores = q.astype(float) @ k.astype(float).swapaxes(-1, -2) / q.shape[-1] ** 0.5 + bias
    weights = np.exp(scores - np.nan_to_num(scores.max(-1, keepdims=True), neginf=0))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1) @ v, scores


def causal(queries, keys, past=0):
    return np.where(np.arange(keys) <= past + np.arange(queries)[:, None], 0, -INF)


@pytest.mark.slow
@pytest.mark.parametrize("opset", [23, 24, 25])
@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("hidden", [False, -INF, np.finfo("float32").min])
def test_attention_under_a_mask(hidden, is_causal, opset):
    b, (q, k, v) = Builder(opset), sample(3, 1, 2, 3, 4, dtype="float32")
    bias = np.where(SEEN, 0, -INF if hidden is False else hidden).astype("float32")
    feeds = {"q": q, "mask": SEEN if hidden is False else bias}
    query, mask = (b.input(name, array.dtype, array.shape) for name, array in feeds.items())
    outputs = {
        "y": b.op.Attention(query, k, v, mask, is_causal=is_causal),
        "scores": b.op.Attention(query, k, v, mask, is_causal=is_causal, qk_matmul_output_mode=2, outputs=4)[3],
    }
    expected = attention(q, k, v, bias + (causal(3, 3) if is_causal else 0))
    for results in at_each_opset(b, outputs, feeds, [13, 23, 24, 25]):
        for name, array in zip(outputs, expected, strict=True):
            assert_allclose(results[name], array, rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("is_causal", [0, 1])
def test_a_mask_of_the_lowest_number_averages_the_values(dtype, is_causal):
    b, v = Builder(23), np.array([[[[1], [3], [8]]]], dtype)
    values = b.input("v", dtype, v.shape)
    y = b.op.Attention(v * 0, v, values, np.full((3, 3), np.finfo(dtype).min), is_causal=is_causal)
    for results in at_each_opset(b, {"y": y, "dv": b.grad(y, [values])[0]}, {"v": v}, [21, 23, 25]):
        assert_allclose(results["y"].ravel(), [1, 2, 4] if is_causal else [4, 4, 4], rtol=2e-3)
        assert_allclose(results["dv"].ravel(), [11 / 6, 5 / 6, 1 / 3] if is_causal else [1, 1, 1], rtol=2e-3)


@pytest.mark.parametrize(("own", "target"), [(23, 21), (23, 24), (23, 25), (24, 23), (25, 23), (25, 24)])
def test_a_converted_attention_follows_the_spec(own, target):
    text = "g (float[1,1,3,4] x, float[3,3] mask) => (float[1,1,3,4] y) { y = Attention(x, x, x, mask) }"
    x, mask = sample(1, 1, 3, 4, dtype="float32"), np.where(SEEN, 0, np.finfo("float32").min).astype("float32")
    model = builder.convert(model_from(text, own), target)
    assert_allclose(run_model(model, {"x": x, "mask": mask})["y"], attention(x, x, x, mask)[0], atol=1e-6)
    assert op_types(model).count("Attention") == (target >= 23)
    assert op_types(builder.simplify(model)).count("Where") <= op_types(model).count("Where")


@pytest.mark.parametrize("queries", [1, "T"])
def test_one_causal_query_after_a_past(queries):
    b, q = Builder(23), sample(1, 1, 1, 2, dtype="float32")
    new, past = sample(2, 1, 1, 2, 2, dtype="float32")
    y = b.op.Attention(b.input("q", "float32", [1, 1, queries, 2]), new, new, None, past, past, is_causal=1, outputs=3)
    keys = np.concatenate([past, new], 2)
    for results in at_each_opset(b, {"y": y[0]}, {"q": q}, [21, 23, 25]):
        assert_allclose(results["y"], attention(q, keys, keys, causal(1, 4, past=2))[0], atol=1e-6)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_a_grid_far_outside_the_image(b, mode, padding):
    across = np.float32([1e9, 1e20, -1e20, INF, -INF, NAN])
    grid = np.stack([across, np.zeros_like(across)], -1)[None, None]
    y = b.op.GridSample(
        np.float32([[[[5, 6, 8]]]]), b.input("grid", "float32", grid.shape), mode=mode, padding_mode=padding
    )
    expected = np.float32([8, 8, 5, 8, 5, 5]) * (padding == "border")
    if mode == "cubic" or (mode, padding) == ("linear", "zeros"):
        expected[3:] = NAN
    for results in at_each_opset(b, {"y": y}, {"grid": grid}, [13, 16, 21]):
        assert_allclose(results["y"].ravel(), expected, rtol=1e-6)


def test_an_infinite_offset_lies_outside_the_image(b):
    offsets = np.float32([[[[0, INF, -INF]], [[1, 0, 0]]]])
    y = b.op.DeformConv(
        np.float32([[[[5, 6, 8]]]]), np.ones((1, 1, 1, 1), "f"), b.input("at", "float32", offsets.shape)
    )
    for results in at_each_opset(b, {"y": y}, {"at": offsets}, [13]):
        assert_array_equal(results["y"].ravel(), [6, 0, 0])


@pytest.mark.parametrize(("op", "factor"), [("Elu", 1), ("Selu", 1.7580993)])
def test_the_slope_in_the_tail_of_an_exponential_unit(b, op, factor):
    at = np.float32([0, -5, -20, -50, -INF])
    x = b.input("x", "float32", at.shape)
    for results in at_each_opset(b, {"dx": b.grad(b.emit(op, [x])[0], [x])[0]}, {"x": at}, [9]):
        assert_allclose(results["dx"], factor * np.exp(at), rtol=1e-5)


def test_attention_scores_beyond_the_range_of_float16(b):
    x = np.float16([[[300, 0], [0, 300], [-300, 0]]])
    y, weights = nn.MultiheadAttention(1, batch_first=True, bias=False, name="a")(b.input("x", "float16", x.shape))
    b.set_weights({"a.in_proj_weight": np.tile(np.eye(2), (3, 1)), "a.out_proj.weight": np.eye(2)})
    model = b.to_onnx({"y": y, "weights": weights})
    for found, expected in zip(ReferenceEvaluator(model).run(None, {"x": x}), [x, np.eye(3)[None]], strict=True):
        assert_array_equal(found, expected)
        assert found.dtype == np.float16


@pytest.mark.parametrize("opset", [9, 13, 21])
def test_mean_and_variance_of_equal_and_of_large_numbers(opset):
    b, at = Builder(opset), np.float32([[2, 2], [9999, 10001]])
    y = b.op.MeanVarianceNormalization(b.input("x", "float32", at.shape), axes=[1])
    for results in at_each_opset(b, {"y": y}, {"x": at}, [7, 13, 21]):
        assert_allclose(results["y"], [[0, 0], [-1, 1]], rtol=1e-6)


def test_a_global_max_pool_keeps_a_nan(b):
    at = np.float32([[[1, NAN, 2], [1, 3, -INF]]])
    y = b.op.GlobalMaxPool(b.input("x", "float32", at.shape))
    for results in at_each_opset(b, {"y": y}, {"x": at}, [9, 21]):
        assert_array_equal(results["y"], at.max(2, keepdims=True))
