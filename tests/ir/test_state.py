"""`b.state` and `b.assign`."""

import numpy as np
import pytest
from helpers import run_model
from numpy.testing import assert_array_equal

from builder import BuildError, Trainer, optim


@pytest.fixture
def loss(b):
    return b.param("w", 1.0) ** 2


def test_a_read_sees_the_last_assign_before_it(b, loss):
    s = b.state("s", 1.0)
    reads = {"first": s * 1, "cast": s.astype("float32")}
    b.assign(s, s + 10)
    reads["second"] = s * 1
    b.assign(s, s * 2)
    trainer = Trainer(loss, optim.SGD(), metrics={**reads, "last": s})
    trainer.step({})
    assert trainer.metrics == {"first": 1, "cast": 1, "second": 11, "last": 22}
    trainer.step({})
    assert b.get_weights()["s"] == 64


def test_two_states_swap(b, loss):
    s, t = b.state("s", 1.0), b.state("t", 2.0)
    old = +s
    b.assign(s, t)
    b.assign(t, old)
    Trainer(loss, optim.SGD(), updates=[s, t]).step({})
    assert [b.get_weights()[name] for name in "st"] == [2, 1]


def test_an_assign_in_a_branch_holds_only_if_it_is_taken(b, loss):
    x, s = b.input("x", "int64", []), b.state("s", 0)
    with b.if_(x > 0) as cond:
        b.assign(s, s + 1)
        with b.if_(x > 5) as inner:
            b.assign(s, s * 10)
        with inner.else_():
            pass
    with cond.elif_(lambda: s + x < 0):
        b.assign(s, -1)
    with cond.else_():
        pass
    trainer, seen = Trainer(loss, optim.SGD(), updates=[s]), []
    for feed in (1, 0, 6, -5, -50):
        trainer.step({"x": feed})
        seen.append(b.get_weights()["s"])
    assert seen == [1, 1, 20, 20, -1]


def test_an_assign_without_an_else_is_never_dropped(b, loss):
    s = b.state("s", 0)
    with b.if_(b.training):
        b.assign(s, 1)
    for use in (lambda: s + 1, lambda: b.assign(s, 2), lambda: Trainer(loss, optim.SGD())):
        with pytest.raises(BuildError, match="no else_ yet"):
            use()


def test_runs_and_exports_change_no_state(b):
    s = b.state("s", [1.0, 2.0])
    b.assign(s, s + 1)
    model = b.to_onnx({"y": s * 2})
    assert not model.graph.input
    for found in (run_model(model, {})["y"], b.run(s * 2), b.run(s * 2, training=True)):
        assert_array_equal(found, [4, 6])
    assert_array_equal(b.get_weights()["s"], [1, 2])


def test_a_trainer_warns_of_assignments_that_it_does_not_run(b, loss):
    s = b.state("s", 0.0)
    with b.if_(loss > 0) as cond:
        b.assign(s, loss)
        cond.yield_(loss)
    with cond.else_():
        cond.yield_(-loss)
    with pytest.warns(UserWarning, match=r"\['s'\].*updates=") as caught:
        trainer = Trainer(cond.result(), optim.SGD())
    assert caught[0].filename == __file__
    trainer.step({})
    assert b.get_weights()["s"] == 0


def test_gradients_use_the_value_that_was_read(b):
    x, s = b.input("x", "float32", []), b.state("s", 3.0)
    y = x * s
    b.assign(s, x * x)
    assert b.run(b.grad(y + s, [x, s]), {"x": 5}) == [3 + 10, 5]


@pytest.mark.parametrize("value", [np.zeros(3, "float32"), np.zeros(2, "float64"), np.zeros((1, 2), "float32")])
def test_an_assign_keeps_dtype_and_shape(b, value):
    with pytest.raises(BuildError, match="dtype and shape"):
        b.assign(b.state("s", [0.0, 0.0]), value)


def test_only_a_state_can_be_assigned(b):
    with pytest.raises(BuildError, match=r"b\.state"):
        b.assign(b.param("w", 1.0), 2.0)
