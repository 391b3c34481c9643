"""The cotangents of float16 values are float32, so small ones reach the weights."""

import numpy as np
import pytest
from helpers import choose, sample
from numpy.testing import assert_allclose

from builder import Builder, Trainer, losses, nn, optim

TINY = 2.0**-40  # far below the least float16


def looped(b, x):
    with b.loop(3, carry=[x]) as loop:
        loop.yield_((loop.carried[0] * x).tanh() + x[0])
    return loop.result()


def sequenced(b, x):
    parts = b.op.SplitToSequence(x, axis=1)
    first = b.op.SequenceAt(parts, 0)
    return b.op.ConcatFromSequence(b.op.SequenceErase(b.op.SequenceInsert(parts, first * 2), 1), axis=1) * first


MODELS = {
    "extremes": lambda b, x: b.op.Max(x, x * x).min(1),
    "scatter": lambda b, x: b.op.ScatterElements(x.ravel()[:4], [0, 1, 1], x.ravel()[4:7] * 3, reduction="max"),
    "gather": lambda b, x: x[:, [0, 0, 2]] ** 2,
    "conv": lambda b, x: b.op.AveragePool(nn.Conv(4, 3)(x).relu(), kernel_shape=[3, 3]),
    "norm": lambda b, x: nn.LayerNorm()(x) * x,
    "dropout": lambda b, x: b.op.Dropout(x, 0.0, True),
    "lstm": lambda b, x: nn.LSTM(4, batch_first=True)(x[0])[0],
    "branch": lambda b, x: choose(b, x.max() > 0, lambda: x * b.param("u", 1.5, x.dtype), lambda: x),
    "loop": looped,
    "sequence": sequenced,
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_tiny_gradient_moves_weights_as_in_float32(model):
    moves = []
    for dtype in ("float16", "float32"):
        b = Builder()
        y = model(b, b.input("x", dtype, ["N", 3, 6, 6]) * b.param("w", np.full((3, 1, 1), 1.25), dtype))
        trainer = Trainer((y * y).astype("float32").mean() * TINY, optim.SGD(1 / TINY))
        trainer.step({"x": sample(2, 3, 6, 6, dtype="float16")})
        moves.append(trainer.state()["optim.w.master" if dtype == "float16" else "w"] - 1.25)
    assert abs(moves[1]).max() > 1e-4
    assert_allclose(*moves, atol=5e-3 * abs(moves[1]).max())


def test_the_gradient_of_a_mean_of_millions(b):
    """Each element's is 7e-9."""
    w = b.param("w", 0.01, "float16")
    (slope,) = b.grad(losses.mse_loss(b.input("x", "float16", ["N"]) * w, 0), [w])
    assert_allclose(b.run(slope, {"x": np.ones(3_000_000, "float16")}), np.float16(0.02), rtol=5e-3, strict=True)


def test_a_gradient_beyond_float16_is_clipped(b):
    w = b.param("w", 0.0, "float16")
    Trainer((b.input("x", "float16", ["N"]) * w).sum(), optim.SGD(0.5), clip_norm=1).step({"x": np.ones(70_000)})
    assert b.get_weights()["w"] == -0.5


def test_a_rule_of_the_user_sees_the_dtype_of_its_value(b):
    x = b.input("x", "float16", [2])
    (gradient,) = b.grad(b.custom_gradient(x.floor(), [x], lambda g: [g * x]) * x, [x])
    assert_allclose(b.run(gradient, {"x": [1.5, 3]}), np.float16([3.25, 12]), strict=True)


@pytest.mark.parametrize("rows", [2_000_000, "N"])
def test_a_sum_over_a_count_beyond_float16(b, rows):
    w = b.param("w", 1.0, "float16")
    total, count = (b.input("x", "float16", [rows]) * w).sum(), b.inputs["x"].size
    for mean in (total / count, total * (1 / 2e6)):
        found = b.run([mean, *b.grad(mean, [w])], {"x": np.full(2_000_000, 2**-6, "float16")})
        assert_allclose(found, np.float16([2**-6, 2**-6]), rtol=5e-3, strict=True)
