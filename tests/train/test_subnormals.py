"""Moments that fade to subnormal numbers become zeros, and nothing else shows it."""

import numpy as np
import pytest
from helpers import run_model
from numpy.testing import assert_array_equal, assert_equal

from builder import Builder, NonFiniteError, Trainer, optim
from builder._train.running import resident

FADING = {
    "SGD": optim.SGD(0.1, momentum=0.6),
    "Adam": optim.Adam(0.1, betas=(0.6, 0.6)),
    "RMSprop": optim.RMSprop(0.1, alpha=0.6, momentum=0.6, centered=True),
}
FIRST, LATER = ({"x": np.array(x, np.float32)} for x in ([1, 1, -1], [1, 0, 0]))


@pytest.fixture(autouse=True, params=["resident", "plain"])
def runner(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(resident, "why_not_resident", lambda step: "this test says so.")


def trained(optimizer, steps, **options):
    """Two of each weight's three elements get a gradient only at the first step. One weight is in a branch."""
    b = Builder()
    x = b.input("x", "float32", [3])
    with b.if_(x[0] > 0) as cond:
        cond.yield_(x * b.param("inner", [1.0, 2.0, 3.0]))
    with cond.else_():
        cond.yield_(x)
    trainer = Trainer((cond.result() + x * b.param("outer", [4.0, 5.0, 6.0])).sum(), optimizer, **options)
    return stepped(trainer, [FIRST, *[LATER] * (steps - 1)])


def stepped(trainer, batches):
    for feeds in batches:
        trainer.step(feeds)
    return trainer


def subnormal(array):
    return (array != 0) & (abs(array) < np.finfo(np.float32).smallest_normal)


def count_subnormals(trainer):
    return sum(subnormal(array).sum() for array in trainer.state().values())


@pytest.mark.parametrize("name", FADING)
def test_only_subnormal_moments_differ_from_the_step_model(name):
    trainer = trained(FADING[name], 199)
    state = trainer.state()
    results = run_model(trainer.step_model(), LATER | state)
    assert count_subnormals(trainer) >= 4
    for key, array in stepped(trainer, [LATER]).state().items():
        expected = results[f"next.{key}"]
        assert_array_equal(array, np.where(subnormal(expected), 0, expected), err_msg=key)


def test_accumulated_steps_count_once():
    trainer = trained(FADING["Adam"], 399, accumulate=2)
    assert count_subnormals(trainer)
    assert not count_subnormals(stepped(trainer, [LATER]))


def test_a_resumed_run_clears_at_the_same_step(tmp_path):
    trained(FADING["Adam"], 150).save_checkpoint(tmp_path / "run")
    resumed = trained(FADING["Adam"], 7)
    resumed.load_checkpoint(tmp_path / "run")
    for more, steps in [(49, 199), (1, 200)]:
        assert_equal(stepped(resumed, [LATER] * more).state(), trained(FADING["Adam"], steps).state())


def test_a_failed_step_clears_nothing():
    trainer = trained(FADING["Adam"], 199)
    before = trainer.state()
    with pytest.raises(NonFiniteError):
        trainer.step({"x": np.array([1, np.nan, 0], np.float32)})
    assert_equal(trainer.state(), before)


@pytest.mark.parametrize("optimizer", [optim.Adam(betas=(0.6, 0.6), eps=0), optim.RMSprop(alpha=0.6, eps=0)])
def test_squares_stay_where_no_eps_keeps_the_divisor_from_zero(optimizer):
    assert count_subnormals(trained(optimizer, 201))


def test_float64_keeps_what_is_subnormal_only_in_float32(b):
    x = b.input("x", "float64", [])
    trainer = Trainer(x * b.param("w", np.float64(1)), FADING["SGD"])
    stepped(trainer, [{"x": 1.0}, *[{"x": 0.0}] * 199])
    assert trainer.state()["optim.w.momentum_buffer"] == pytest.approx(0.6**199, rel=1e-9, abs=0)
