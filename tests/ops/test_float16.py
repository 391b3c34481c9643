"""Counts and sums of float16s, beyond the 65,504 that float16 holds."""

import numpy as np
import pytest
from helpers import run_model
from numpy.testing import assert_allclose

from builder import Builder, Trainer, losses, optim

SHAPE = (3, 2, 150, 160)
X = np.random.default_rng(0).normal(1, 1, SHAPE).astype("float16")
LABELS = np.random.default_rng(1).integers(2, size=(3, 150, 160))


def cross_entropy(x):
    return np.mean(np.logaddexp(x[:, 0], x[:, 1]) - np.where(LABELS, x[:, 1], x[:, 0]))


# Each is a function of a value, and the same of an array.
MEANS = {
    "mean": (lambda op, x: x.mean(), np.mean),
    "mean over axes": (lambda op, x: x.mean([0, 2, 3]).mean(), np.mean),
    "var": (lambda op, x: x.var(ddof=1), lambda x: x.var(ddof=1)),
    "std": (lambda op, x: (x * 200).std() / 200, np.std),
    "ReduceMean": (lambda op, x: op.ReduceMean(x, keepdims=0), np.mean),
    "GlobalAveragePool": (lambda op, x: op.GlobalAveragePool(x.reshape(1, 1, -1, 160)).sum(), np.mean),
    "mse": (lambda op, x: losses.mse_loss(x * 100, 0), lambda x: np.mean((x * 100) ** 2)),
    "bce": (lambda op, x: losses.binary_cross_entropy_with_logits(x, 0), lambda x: np.logaddexp(0, x).mean()),
    "labels": (lambda op, x: losses.cross_entropy(x, LABELS, axis=1), cross_entropy),
    "weighted labels": (lambda op, x: losses.cross_entropy(x, LABELS, axis=1, weight=[2, 2]), cross_entropy),
    "SoftmaxCrossEntropyLoss": (lambda op, x: op.SoftmaxCrossEntropyLoss(x, LABELS), cross_entropy),
}


def scaled_mean(name, shape):
    """The mean of `X * w` at w = 1, and its expected value and slope."""
    b, (build, formula) = Builder(), MEANS[name]
    y = build(b.op, b.input("x", "float16", shape) * b.param("w", np.ones(1, "float16")))
    exact = X.astype("float64")
    return b, y, formula(exact), (formula(exact * 1.0001) - formula(exact * 0.9999)) / 2e-4


@pytest.mark.parametrize("shape", [SHAPE, ["N", *SHAPE[1:]]], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("name", MEANS)
def test_means_of_many_and_their_gradients(name, shape):
    b, y, value, slope = scaled_mean(name, shape)
    assert y.dtype == np.float16
    model = b.to_onnx({"y": y, "slope": b.grad(y, [b.params["w"]])[0]})
    found = run_model(model, {"x": X})
    assert_allclose(found["y"], value, rtol=1e-3)
    assert_allclose(found["slope"], slope, rtol=5e-3)


@pytest.mark.parametrize("opset", [11, 21])
def test_an_imported_mean_trains(opset):
    source, y, _, slope = scaled_mean("ReduceMean", ["N", *SHAPE[1:]])
    b = Builder.from_onnx(source.to_onnx({"y": y}, opset=opset))
    Trainer(b.outputs["y"], optim.SGD(0.5), params=["w"]).step({"x": X})
    assert_allclose(b.get_weights()["w"], 1 - slope / 2, rtol=5e-3)


def test_bfloat16_sums_run_without_bfloat16_kernels(b):
    x = b.input("x", "float32", ["N"]).astype("bfloat16")
    results = [y.astype("float32") for y in (x.sum(), x.mean(), x.std(), x.cumsum()[-1], losses.mse_loss(x, 1))]
    assert b.run(results, {"x": [0, 2] * 2048}) == [4096, 1, 1, 4096, 1]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("ddof", [0, 1])
def test_the_gradient_of_std_on_equal_numbers_is_zero(b, dtype, ddof):
    rows = np.array([[0.1] * 7, range(7)], dtype)
    x = b.input("x", dtype, ["N", 7])
    y = x.std(1, ddof=ddof)
    spread, gradient = b.run([y, *b.grad(y, [x])], {"x": rows})
    expected = np.std(range(7), ddof=ddof)
    assert_allclose(spread, [0, expected], rtol=1e-3)
    assert_allclose(gradient, [np.zeros(7), (np.arange(7) - 3) / (7 - ddof) / expected], rtol=1e-3, atol=1e-7)
