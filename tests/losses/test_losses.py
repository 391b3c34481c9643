"""Losses, against their formulas in NumPy."""

import numpy as np
import pytest
from helpers import check_derivatives, declare, run_model, sample
from numpy.testing import assert_allclose, assert_array_equal

from builder import BuildError, FeedError, RunError, losses

LOGITS = sample(2, 3, 2) * 3
LOG_P = LOGITS - np.log(np.exp(LOGITS).sum(1, keepdims=True))
LABELS = np.array([[0, 2], [-100, 1]])


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("weight", [None, [0.5, 1, 3]])
def test_cross_entropy(b, reduction, smoothing, weight):
    feeds = {"x": LOGITS, "labels": LABELS}
    x, labels = declare(b, feeds, symbolic=True)
    loss = losses.cross_entropy(x, labels, axis=1, weight=weight, label_smoothing=smoothing, reduction=reduction)

    hot, weights = np.arange(3)[:, None] == LABELS[:, None], np.array(weight or [1] * 3)[:, None]
    each = -((hot * (1 - smoothing) + smoothing / 3) * weights * LOG_P).sum(1) * (LABELS >= 0)
    expected = {"none": each, "sum": each.sum(), "mean": each.sum() / (hot * weights).sum()}[reduction]
    assert_allclose(b.run(loss, feeds), expected)
    check_derivatives(b, loss, [x], feeds, opsets=[13])


def test_cross_entropy_against_probabilities(b):
    feeds = {"x": LOGITS, "p": np.exp(LOG_P[::-1])}
    x, p = declare(b, feeds)
    loss = losses.cross_entropy(x, p, axis=1, label_smoothing=0.3)
    assert_allclose(b.run(loss, feeds), -((feeds["p"] * 0.7 + 0.1) * LOG_P).sum(1).mean())
    check_derivatives(b, loss, [x, p], feeds)


def test_a_batch_of_ignored_labels_gives_zero(b):
    x = b.param("x", LOGITS[0])
    loss = losses.cross_entropy(x, [7, 7, 7], ignore_index=7)
    assert [array.any() for array in b.run([loss, *b.grad(loss, [x])])] == [False, False]


def test_extreme_logits_stay_finite(b):
    x = b.param("x", [[1e4, -1e4, -np.inf]])
    loss = losses.cross_entropy(x, [1])
    assert [array.tolist() for array in b.run([loss, *b.grad(loss, [x])])] == [2e4, [[1, -1, 0]]]
    z = b.param("z", [1e4, -1e4, 0])
    each = losses.binary_cross_entropy_with_logits(z, [0, 0, 1], reduction="none")
    assert_allclose(b.run([each, *b.grad(each, [z])]), [[1e4, 0, np.log(2)], [1, 0, -0.5]], rtol=1e-6)


@pytest.mark.parametrize("label", [-1, -2, 2])
def test_a_label_out_of_range_never_wraps(b, label):
    x = b.param("x", LOGITS[0])
    loss = losses.cross_entropy(x, b.input("label", "int32", [3]))
    feeds = {"label": np.int32([0, label, 1])}
    for value in (loss, *b.grad(loss, [x])):
        with pytest.raises(FeedError, match="from 0 to 1"):
            b.run(value, feeds)
    with pytest.raises(Exception, match="GatherElements"):
        run_model(b.to_onnx({"loss": loss}), feeds)


def test_binary_cross_entropy(b):
    feeds = {"x": LOGITS[0], "t": abs(sample(3, 2, seed=1))}
    x, t = declare(b, feeds, symbolic=True)
    loss = losses.binary_cross_entropy_with_logits(x, t, weight=[[1], [2], [3]], pos_weight=[2, 0.5])
    p = 1 / (1 + np.exp(-feeds["x"]))
    each = -(feeds["t"] * np.log(p) * [2, 0.5] + (1 - feeds["t"]) * np.log(1 - p))
    assert_allclose(b.run(loss, feeds), (each * [[1], [2], [3]]).mean())
    check_derivatives(b, loss, [x, t], feeds, opsets=[13])


def test_mse(b):
    x = b.constant([1.0, 3.0])
    assert_array_equal(b.run([losses.mse_loss(x, [0, 1]), losses.mse_loss(x, 0, reduction="sum")]), [2.5, 10])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: losses.mse_loss(x[:, :1], x[:, 0]), "one shape"),
        (lambda x: losses.binary_cross_entropy_with_logits(x, x[:, :1]), "one shape"),
        (lambda x: losses.mse_loss(x, x, reduction="avg"), "'avg'"),
        (lambda x: losses.cross_entropy(x[None], [[0, 0]]), "axis=1 or axis=-1"),
        (lambda x: losses.cross_entropy(x, [0]), r"labels the shape \[2\]"),
        (lambda x: losses.cross_entropy(x, [0.0, 1.0]), "integer labels"),
        (lambda x: losses.cross_entropy(x, [0, 1], weight=[1, 2]), "3 classes"),
    ],
)
def test_misuse(b, use, message):
    with pytest.raises(BuildError, match=message):
        use(b.input("x", "float32", [2, 3]))


def test_too_few_targets_fail_at_run_time(b):
    x, t = b.input("x", "float32", ["N", 2]), b.input("t", "float32", ["M"])
    for loss in (losses.mse_loss(x[:, 0], t), losses.cross_entropy(x, t.astype("int64"))):
        with pytest.raises(RunError):
            b.run(loss, {"x": np.zeros((3, 2)), "t": [0]})


def test_the_binary_loss_keeps_its_digits_on_confident_logits(b):
    logits = np.float32([5, 12, 17, 30, 80])
    z = b.input("z", "float32", ["N"])
    loss = losses.binary_cross_entropy_with_logits(z, 1, reduction="none")
    value, slope = b.run([loss, *b.grad(loss, [z])], {"z": logits})
    assert_allclose(value, np.logaddexp(0, -logits), rtol=1e-5)
    assert_allclose(slope, -1 / (1 + np.exp(logits)), rtol=1e-5)
