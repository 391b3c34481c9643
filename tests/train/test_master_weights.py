"""The float32 copies in which the small updates of float16 weights add up."""

import numpy as np
import pytest
from helpers import choose, run_model, sample
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

from builder import Builder, NonFiniteError, Trainer, optim

LR = 2**-14  # an eighth of the gap between the float16s below 1


def falling(shape=(3,), optimizer=None, **options):
    """Weights of 1, each with a gradient of 1."""
    b = Builder()
    loss = b.param("w", np.ones(shape), "float16").astype("float32").sum()
    return b, loss, Trainer(loss, optimizer or optim.SGD(LR), **options)


def after(steps, b, trainer):
    for _ in range(steps):
        trainer.step({})
    return b.get_weights()["w"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"clip_norm": 1e-3}, {"accumulate": 2}], ids=str)
@pytest.mark.parametrize(
    "optimizer",
    [optim.SGD(1e-3, momentum=0.9, weight_decay=0.01), optim.Adam(1e-5), optim.AdamW(1e-5), optim.RMSprop(1e-5)],
    ids=lambda optimizer: type(optimizer).__name__,
)
def test_masters_move_as_float32_weights_do(optimizer, options):
    """The three are packed together, left idle, and of another dtype than their neighbour."""
    starts = {name: sample(size, dtype="float16") for name, size in {"a": 4, "b": 5, "idle": 6}.items()}
    states = {}
    for dtype in ("float16", "float32"):
        b = Builder()
        first, second, idle = (b.param(name, start, dtype).astype("float32").sum() for name, start in starts.items())
        sometimes = choose(b, b.input("turn", "bool", []), lambda idle=idle: idle, lambda first=first: first)
        trainer = Trainer((first - second + sometimes + b.param("wide", 1.0)) / 128, optimizer, **options)
        for step in range(30):
            trainer.step({"turn": step % 3 == 0})
        states[dtype] = trainer.state()
    half = states["float16"]
    for name, expected in states["float32"].items():
        if name in starts:
            assert_array_equal(half[name], expected.astype("float16"), strict=True)
        assert_array_equal(half[f"optim.{name}.master" if name in starts else name], expected, strict=True)
    assert sum(name.endswith(".master") for name in half) == 3


@pytest.mark.parametrize("shape", [(), (5, 1), (700, 1000)])
def test_small_updates_add_up(shape):
    b, _, trainer = falling(shape)
    assert_array_equal(after(3, b, trainer), 1)
    assert_array_equal(after(13, b, trainer), 1 - 16 * LR)


def test_the_step_model_keeps_masters():
    _, _, trainer = falling()
    model, state = trainer.step_model(), trainer.state()
    assert_array_equal(state["optim.w.master"], np.float32([1, 1, 1]), strict=True)
    for _ in range(16):
        state = {name.removeprefix("next."): array for name, array in run_model(model, state).items()}
    assert_array_equal(state["w"], 1 - 16 * LR)


@pytest.mark.parametrize("route", ["set_weights", "load_weights", "load_state"])
def test_masters_follow_weights_that_are_set(route, tmp_path):
    b, _, trainer = falling()
    after(3, b, trainer)
    new = {"w": np.float16([0, 1 - 8 * LR, 1])}
    save_file(new, tmp_path / "new")
    if route == "load_weights":
        trainer.load_weights(tmp_path / "new")
    else:
        (b.set_weights if route == "set_weights" else trainer.load_state)(new, strict=False)
    trainer.step({})
    assert_array_equal(trainer.state()["optim.w.master"], [-LR, 1 - 9 * LR, 1 - 4 * LR])


def test_clipping_weights_after_every_step_loses_no_update():
    b, _, trainer = falling()
    for _ in range(16):
        b.set_weights({"w": after(1, b, trainer).clip(-2, 2)})
    assert_array_equal(b.get_weights()["w"], 1 - 16 * LR)


def test_masters_follow_a_second_trainer():
    b, loss, trainer = falling()
    after(2, b, trainer)
    assert_array_equal(after(1, b, Trainer(loss, optim.SGD(0.25))), 0.75)
    assert_array_equal(after(8, b, trainer), 0.75 - 8 * LR)


def test_resuming_is_exact(tmp_path):
    (b, _, unbroken), (other, _, resumed) = (falling(optimizer=optim.Adam(1e-5)) for _ in range(2))
    after(7, b, unbroken)
    unbroken.save_checkpoint(tmp_path / "run")
    resumed.load_checkpoint(tmp_path / "run")
    assert_allclose(after(93, other, resumed), 0.999, atol=2.5e-4)
    after(93, b, unbroken)
    for name, array in unbroken.state().items():
        assert_array_equal(resumed.state()[name], array, strict=True)


def test_an_update_that_only_float32_holds_is_refused():
    b, _, trainer = falling(optimizer=optim.SGD(1e5))
    with pytest.raises(NonFiniteError, match="'w'"):
        trainer.step({})
    assert_array_equal([b.get_weights()["w"], trainer.state()["optim.w.master"]], 1)
