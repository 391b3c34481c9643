"""`check_gradients` passes right gradients, refutes wrong ones, and says so when it can do neither."""

import re
import subprocess
import sys

import numpy as np
import pytest
from helpers import sample

from builder import Builder, BuildError, FeedError, losses, nn, testing
from builder.testing import check_gradients

BOTH = pytest.mark.parametrize("dtype", ["float32", "float64"])
POINT = sample(3, 4)


def check(function, rule=None, point=POINT, dtype="float64", **options):
    b, point = Builder(), np.asarray(point, dtype)
    x = b.input("x", dtype, point.shape)
    y = function(x) if rule is None else b.custom_gradient(function(x), x, lambda g: rule(g, x))
    check_gradients(y, x, {"x": point}, **options)


RIGHT = {
    "smooth": (lambda x: x.tanh() @ x.T, POINT),
    "near a pole": (lambda x: x.log(), [1e-6, 1e-3, 5]),
    "a fast wave": (lambda x: (x * 1000).sin(), POINT),
    "huge and tiny": (lambda x: x.exp(), [50, 1, -50]),
    "cancels": (lambda x: x.softmax(-1).sum(), POINT),
    "a staircase": (lambda x: x.round(), [0.3, 1.2]),
    "a scalar": (lambda x: x.sin(), 0.3),
}
WRONG = {
    "1% off": (lambda x: x.sin(), lambda g, x: g * x.cos() * 1.01),
    "dropped": (lambda x: x.sin(), lambda g, x: g * 0),
    "dropped and tiny": (lambda x: x.sin() * 1e-8, lambda g, x: g * 0),
    "NaN": (lambda x: x.sin(), lambda g, x: g * np.nan),
    "sent to other elements": (lambda x: x * 2, lambda g, x: g[::-1] * 2),
    "no inner factor": (lambda x: (x * 1000).sin(), lambda g, x: g * (x * 1000).cos()),
    "passed through": (lambda x: x.round(), lambda g, x: g),
}


@BOTH
@pytest.mark.parametrize(("function", "point"), RIGHT.values(), ids=RIGHT)
def test_a_right_gradient_passes(function, point, dtype):
    check(function, point=point, dtype=dtype)


@BOTH
@pytest.mark.parametrize(("function", "rule"), WRONG.values(), ids=WRONG)
@pytest.mark.parametrize("samples", [None, 3])
def test_a_wrong_gradient_fails(function, rule, dtype, samples):
    with pytest.raises(AssertionError, match="is wrong"):
        check(function, rule, dtype=dtype, samples=samples)


def test_the_message_names_the_worst_element():
    errors = np.array([[0, 0.1], [0.5, 0]])
    with pytest.raises(AssertionError, match=r"made at test_check_gradients.py:\d+, is wrong") as caught:
        check(lambda x: (x * x).sum(), lambda g, x: g * (2 * x + errors), [[1, 2], [3, 4]])
    assert re.search(r"x\[1, 0\] = 3.0: b.grad gives 6.5, but finite differences give 6 ", str(caught.value))


def test_rtol_sets_the_tolerance():
    check(*WRONG["1% off"], rtol=0.02)
    with pytest.raises(AssertionError):
        check(lambda x: x.sin(), lambda g, x: g * x.cos() * (1 + 1e-5))


@BOTH
def test_a_kink_is_not_judged(dtype):
    with pytest.warns(RuntimeWarning, match=r"1 of 3 elements, such as x\[1\]"):
        check(lambda x: x.relu(), point=[1, 0, -1], dtype=dtype)
    with pytest.raises(BuildError, match="cannot check 2 of 2"):
        check(lambda x: x.relu(), point=[0, 0], dtype=dtype)


@pytest.mark.parametrize(("offset", "factor"), [(1e8, 0), (1e8, 1), (1e6, 2)])
def test_what_rounding_hides_is_not_confirmed(offset, factor):
    with pytest.raises(BuildError, match="use float64"):
        check(lambda x: x.sin() + offset, lambda g, x: g * x.cos() * factor, dtype="float32")


@pytest.mark.parametrize("training", [False, True])
def test_a_network_is_checked_and_left_as_it_was(b, training):
    x, label = b.input("x", "float32", ["N", 3]), b.input("label", "int64", ["N"])
    h = nn.Dropout(0.3)(nn.BatchNorm()(nn.Linear(4)(x)).tanh())
    loss = losses.cross_entropy(nn.Linear(3)(h), label)
    feeds = {"x": sample(4, 3, dtype="float32"), "label": [0, 1, 2, 1]}
    weights, names = b.get_weights(), list(b.values)
    check_gradients(loss, [x, *b.params.values()], feeds, training=training)
    np.testing.assert_equal(b.get_weights(), weights)
    np.testing.assert_equal(feeds["x"], sample(4, 3, dtype="float32"))
    assert list(b.values) == names


def test_training_picks_the_branch_that_is_checked(b):
    w = b.param("w", [0.3, 0.7])
    y = b.where(b.training, b.stop_gradient(w), w)
    check_gradients(y, w)
    with pytest.raises(AssertionError, match=r"b\.grad gives -?0,"):
        check_gradients(y, w, training=True)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda b, w: check_gradients(w, []), "one or more"),
        (lambda b, w: check_gradients(w, None), "expected a Value"),
        (lambda b, w: check_gradients(w * w, w + 1), "no input, param or state"),
        (lambda b, w: check_gradients(w > 0, w), "only float tensors"),
        (lambda b, w: check_gradients(w * b.op.RandomNormalLike(w), w), "is random"),
        (lambda b, w: check_gradients(w.astype("float16").sin(), w), "too coarse"),
        (lambda b, w: check_gradients((-w).sqrt(), w), "NaN"),
        (lambda b, w: check_gradients(w, w, rtol="1e-3"), "rtol"),
        (lambda b, w: check_gradients(w, w, samples=0), "samples"),
        (lambda b, w: check_gradients(w, b.param("large", np.zeros(100_001))), "samples=100"),
    ],
)
def test_what_cannot_be_checked_is_refused(b, call, words):
    with pytest.raises(BuildError, match=words):
        call(b, b.param("w", [0.5]))


def test_a_missing_feed(b):
    x = b.input("x", "float32", [2])
    with pytest.raises(FeedError, match="'x'"):
        check_gradients(x.sin(), x)


def test_the_public_names():
    assert testing.__all__ == ["GraphCase", "check_gradients", "conditional_graphs"]


@pytest.mark.slow
def test_only_the_strategy_needs_hypothesis():
    program = "import sys, builder.testing; sys.exit('hypothesis' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
