"""No target or weight enlarges a loss, or is paired with the wrong elements."""

import numpy as np
import pytest
from helpers import run_model, sample
from numpy.testing import assert_allclose

from builder import BuildError, FeedError, Trainer, losses, optim

bce = losses.binary_cross_entropy_with_logits
WEIGHTS = pytest.mark.parametrize("name", ["weight", "pos_weight"])


@WEIGHTS
@pytest.mark.parametrize(
    ("logits", "weights"),
    [
        (["N", 1], ["N"]),
        ([4, 1], [4]),
        (["N"], ["N", 1]),
        (["N", 3], ["N"]),
        (["N", "T"], ["N"]),
        (["N", "T"], ["T", "N"]),
        (["N", 1], [3]),
        ([], [2]),
    ],
)
def test_a_weight_along_the_wrong_axis_is_refused(b, name, logits, weights):
    with pytest.raises(BuildError, match=rf"{name}\[:, None\]"):
        bce(b.input("z", "float32", logits), 1, **{name: b.input("w", "float32", weights)})


@pytest.mark.slow
@WEIGHTS
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    ("logits", "weights", "good", "bad"),
    [
        ([None, 1], [None], [(3, 1), (1,)], [(3, 1), (3,)]),
        (["N"], ["M"], [(3,), (3,)], [(1,), (3,)]),
        (["N"], [3], [(3,), (3,)], [(1,), (3,)]),
        (["N", "T"], ["M", "S"], [(2, 3), (2, 1)], [(2, 1), (1, 2)]),
        (["N"], None, [(3,), ()], [(3,), (3, 1)]),
        (["N"], None, [(3,), (1,)], [(3,), (1, 3)]),
        (None, [3], [(2, 3), (3,)], [(3, 1), (3,)]),
        (None, None, [(2, 3), (2, 1)], [(), (2,)]),
    ],
)
def test_open_sizes_of_a_weight_are_checked_at_run_time(b, name, reduction, logits, weights, good, bad):
    z, w = b.input("z", "float64", logits), b.input("w", "float64", weights)
    loss = bce(z, 1, reduction=reduction, **{name: w})
    feeds = {"z": sample(*good[0]), "w": sample(*good[1], seed=1)}
    each = np.logaddexp(0, -feeds["z"]) * feeds["w"]
    slope = -feeds["w"] / (1 + np.exp(feeds["z"])) / (each.size if reduction == "mean" else 1)
    value, gradient = b.run([loss, *b.grad(loss, [z])], feeds)
    assert_allclose(value, each.mean() if reduction == "mean" else each, strict=True)
    assert_allclose(gradient, slope, strict=True)
    with pytest.raises(FeedError, match=rf"{name}\[:, None\]"):
        b.run(loss, {"z": sample(*bad[0]), "w": sample(*bad[1])})


@WEIGHTS
def test_a_step_keeps_the_check(b, name):
    logits = b.input("x", "float32", [None, 1]) * b.param("scale", 0.0)
    trainer = Trainer(bce(logits, 1, **{name: b.input("w", "float32", [None])}), optim.SGD(1.0))
    with pytest.raises(FeedError, match=rf"{name}\[:, None\]"):
        trainer.step({"x": np.ones((4, 1)), "w": np.ones(4)})
    trainer.step({"x": np.ones((4, 1)), "w": [3]})
    assert b.get_weights()["scale"] == 1.5


@pytest.mark.parametrize("opset", [11, 21])
def test_an_export_keeps_the_check(b, opset):
    loss = bce(b.input("z", "float32", ["N", 1]), 1, weight=b.input("w", "float32", ["M"]))
    model, logits = b.to_onnx({"loss": loss}, opset=opset), np.zeros((2, 1), "float32")
    assert_allclose(run_model(model, {"z": logits, "w": np.float32([3])})["loss"], 3 * np.log(2), rtol=1e-6)
    with pytest.raises(Exception, match="Gather"):
        run_model(model, {"z": logits, "w": np.float32([1, 0])})


TARGETED = {
    "mse": losses.mse_loss,
    "bce": bce,
    "probabilities": lambda z, target: losses.cross_entropy(z, target),
    "labels": lambda z, target: losses.cross_entropy(z[..., None], (target * 0).astype("int64"), axis=-1),
}


@pytest.mark.parametrize("loss", TARGETED.values(), ids=TARGETED)
def test_a_transposed_target_is_refused(b, loss):
    z = b.input("z", "float64", ["N", "T"])
    with pytest.raises(BuildError, match="shape"):
        loss(z, b.input("turned", "float64", ["T", "N"]))
    feeds = {"z": sample(2, 3), "same": sample(2, 3, seed=1)}
    expected = b.run(loss(z, b.input("same", "float64", ["N", "T"])), feeds)
    for name, declared in {"open": [None, None], "unranked": None}.items():
        value = loss(z, b.input(name, "float64", declared))
        assert_allclose(b.run(value, feeds | {name: feeds["same"]}), expected)
        with pytest.raises(FeedError, match="shape"):
            b.run(value, feeds | {name: feeds["same"].T})


@pytest.mark.parametrize("target", [[0, 1, 1], np.eye(3, 2)], ids=["labels", "probabilities"])
def test_class_weights_are_one_for_each_class(b, target):
    z = b.input("z", "float64", ["N", 2])
    with pytest.raises(BuildError, match="To weigh rows"):
        losses.cross_entropy(z, target, weight=b.input("rows", "float64", ["N"]))
    loss = losses.cross_entropy(z, target, weight=b.input("w", "float64", None), reduction="none")
    assert_allclose(b.run(loss, {"z": np.zeros((3, 2)), "w": [2, 3]})[:2], np.log(2) * np.array([2, 3]))
    for shape in [(1,), (3,), (2, 1)]:
        with pytest.raises(FeedError, match="each of the 2 classes"):
            b.run(loss, {"z": np.zeros((3, 2)), "w": np.ones(shape)})
