"""bfloat16, float8 and 4-bit tensors, which onnxruntime's CPU provider can mostly only cast."""

import logging

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from builder import Builder, NonFiniteError, Trainer, losses, nn, optim

FLOATS = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]
RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(32, 3)).astype("float32"), RNG.normal(size=(3, 2)).astype("float32")


def rounded(array, dtype):
    return array.astype(dtype).astype("float32")


@pytest.mark.parametrize("dtype", [*FLOATS, "int4", "uint4"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 3)])
def test_feeds_weights_and_results_keep_their_dtype(b, dtype, shape):
    array = (np.arange(np.prod(shape)).reshape(shape) % 5 + 1).astype(dtype)
    x, state = b.input("x", dtype, [None] * len(shape)), b.state("state", array)
    results = b.run([x, state.ravel(), x.astype("float32")], {"x": array})
    assert [y.dtype.name for y in results] == [dtype, dtype, "float32"]
    for result, expected in zip(results, [array, array.ravel(), array], strict=True):
        assert_array_equal(result.astype("float32"), expected.astype("float32"), strict=True)


def test_moving_float8_keeps_an_infinity(b):
    x = b.input("x", "float8_e5m2", [2])
    assert b.run(x.unsqueeze(0), {"x": np.array([np.inf, 1], "float8_e5m2")}).tolist() == [[np.inf, 1]]


def test_each_bfloat16_result_is_rounded(b):
    x, w = b.input("x", "bfloat16", ["N", 3]), b.param("w", W, "bfloat16")
    with b.if_(x.sum() < 100) as cond:
        cond.yield_((x @ w + 256) - 256)
    with cond.else_():
        cond.yield_(x @ w)
    product = rounded(rounded(X, "bfloat16") @ rounded(W, "bfloat16"), "bfloat16")
    assert_array_equal(b.run(cond.result(), {"x": X}).astype("float32"), rounded(product + 256, "bfloat16") - 256)


def regression(dtype):
    b = Builder()
    w = b.param("w", W, dtype)
    y = b.input("x", "float32", ["N", 3]) @ w.astype("float32")
    return b, y, Trainer(losses.mse_loss(y, b.input("target", "float32", ["N", 2])), optim.SGD(0.003))


@pytest.mark.parametrize("dtype", FLOATS)
def test_updates_too_small_for_the_weight_add_up_in_its_master(dtype, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    (b, y, trainer), feeds, master = regression(dtype), {"x": X, "target": X @ -W}, rounded(W, dtype)
    for _ in range(60):
        trainer.step(feeds)
        master = master - np.float32(0.003) * X.T @ (X @ rounded(master, dtype) - feeds["target"]) / len(X)
    assert_array_equal(b.get_weights()["w"], master.astype(dtype), strict=True)
    assert (rounded(master, dtype) != rounded(W, dtype)).any()
    assert not caplog.records

    trainer.save_checkpoint(tmp_path / "checkpoint")
    resumed = regression(dtype)[2]
    resumed.load_checkpoint(tmp_path / "checkpoint")
    assert [resumed.step(feeds) for _ in range(20)] == [trainer.step(feeds) for _ in range(20)]

    again = Builder.from_onnx(b.to_onnx({"y": y}))
    assert_array_equal(again.get_weights()["w"], b.get_weights()["w"], strict=True)
    assert_allclose(again.run(again.outputs["y"], {"x": X}), X @ b.get_weights()["w"].astype("float32"), atol=1e-5)


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_infinite_gradient_is_refused_although_float8_saturates(b, dtype):
    trainer = Trainer(b.param("w", [0.0], dtype).astype("float32").sqrt().sum(), optim.SGD(0.1))
    with pytest.raises(NonFiniteError, match="'w'"):
        trainer.step({})


@pytest.mark.filterwarnings("ignore::verify.PortabilityWarning")  # an export would have no kernels
def test_a_network_in_bfloat16_trains_as_in_float32():
    def history(dtype):
        b = Builder(opset=22)
        x = b.input("x", dtype, ["N", 2, 6, 6])
        h = nn.BatchNorm()(nn.Conv(4, 3)(x)).relu().reshape(-1, 4, 16)
        h = nn.MultiheadAttention(2, batch_first=True)(*[nn.LayerNorm()(h)] * 3)[0].gelu().mean(1)
        loss = losses.cross_entropy(nn.Linear(2)(nn.Dropout(0.1)(h)), b.input("label", "int64", ["N"]))
        images = np.random.default_rng(0).normal(size=(32, 2, 6, 6))
        trainer = Trainer(loss, optim.Adam(0.01), clip_norm=1.0)
        return trainer.fit({"x": images, "label": np.int64(images.mean((1, 2, 3)) > 0)}, epochs=12)["loss"]

    half, full = history("bfloat16"), history("float32")
    assert_allclose(half, full, atol=0.03)
    assert half[-1] < 0.8 * half[0]


def test_the_ir_version_follows_a_dtype_that_only_a_custom_op_reads():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 14, "mine" : 1]> g (float[2] x) => (float[2] y) { y = mine.Op(x, q) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1, 2], "int4"), "q"))
    b = Builder.from_onnx(model)
    assert b.to_onnx(b.outputs).ir_version == 10


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int32"])
def test_a_cast_between_a_transpose_and_a_product_does_not_crash(b, dtype):
    x = np.arange(24).reshape(2, 4, 3)
    y = b.input("x", dtype, ["N", 4, 3]).swapaxes(0, 1).astype("float32") @ W
    assert_allclose(b.run(y, {"x": x}), x.swapaxes(0, 1) @ W, atol=1e-5)
