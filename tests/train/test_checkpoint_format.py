"""Stored checkpoints, which every release must open. Never write the files again, and keep these models as they are."""

import numpy as np
import pytest
from helpers import ROOT
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

from builder import Builder, CheckpointError, Trainer, losses, nn, optim

FIXTURES = ROOT / "tests/fixtures"
DATA = {"x": np.arange(-10, 10).reshape(10, 2) / 8}
FIT = {"epochs": 3, "batch_size": 3, "validation": {"x": [[0.5, 1.0]]}}


def make(seed, start):
    b = Builder(seed=seed)
    x = b.input("x", "float32", ["N", 2])
    body, up, down = (b.param(name, np.float32([0.5, -1]) * start) for name in ("body", "up", "down"))
    frozen, seen = b.param("frozen", 0.25 * start), b.state("seen", 0)
    b.assign(seen, seen + x.length(0))
    b.param("brain", [1.5 * start], "bfloat16")
    b.state("flag", bool(start))
    b.state("nibbles", np.array([-3 * start, 7 * start]).astype("int4"))
    with b.if_(x.mean() > 0) as cond:
        cond.yield_(x * body + up)
    with cond.else_():
        cond.yield_(x * body * down)
    loss = ((cond.result() - frozen) ** 2).mean()
    # Only a metric depends on the masks, so that the weights stay as they are if the hash changes.
    metrics = {"seen": seen, "dropped": nn.Dropout()(x)}
    params = ["body", "up", {"params": "down", "lr": 0.05}]
    return b, Trainer(loss, optim.AdamW(0.1), params, metrics, schedule=optim.Warmup(3), accumulate=2)


def test_the_stored_checkpoint_resumes_as_an_unbroken_run():
    """It was saved by `make(seed=5, start=1)` after 7 steps: inside the second epoch, with one gradient pending."""
    b, trainer = make(seed=0, start=0)
    trainer.load_checkpoint(FIXTURES / "format-1.safetensors")
    state, weights = trainer.state(), b.get_weights()
    assert [state[name] for name in ("optim.step", "optim.pending", "seen")] == [3, 1, 19]
    assert state["optim.random_key"] == 568244440
    assert_allclose(state["body"], [0.31853324, -0.80713332], rtol=1e-6)
    assert [weights[name].tolist() for name in ("frozen", "brain", "flag", "nibbles")] == [0.25, [1.5], True, [-3, 7]]

    history = trainer.fit(DATA, **FIT)
    _, unbroken = make(seed=5, start=1)
    for name, means in unbroken.fit(DATA, **FIT).items():
        assert_allclose(history[name], means, rtol=1e-5, err_msg=name)
    for name, array in unbroken.state().items():
        assert_allclose(trainer.state()[name], array, rtol=0, atol=1e-5, strict=True, err_msg=name)


def make_float16(seed):
    b = Builder(seed=seed)
    x = b.input("x", "float16", ["N", 2])
    hidden = nn.BatchNorm(name="norm")(nn.Linear(3, bias=False, name="body")(x)).tanh()
    y = nn.Linear(2, name="head")(hidden).astype("float32") * b.param("gain", 1.0)
    return b, Trainer(losses.mse_loss(y, x.astype("float32")), optim.Adam(1e-3), accumulate=2)


def test_format_1_gets_masters_from_its_float16_weights():
    """It was saved by `make_float16(seed=5)` after 7 steps."""
    path = FIXTURES / "format-1-float16.safetensors"
    (_, trainer), stored = make_float16(seed=0), load_file(path)
    trainer.load_checkpoint(path)
    state = trainer.state()
    for name, array in stored.items():
        assert_array_equal(state.pop(name), array, err_msg=name)
    for name in ("body.weight", "norm.weight", "norm.bias", "head.weight", "head.bias"):
        assert_array_equal(state.pop(f"optim.{name}.master"), stored[name].astype("float32"), strict=True)
    assert not state

    history = trainer.fit(DATA, **FIT)
    for name, means in make_float16(seed=5)[1].fit(DATA, **FIT).items():
        assert_allclose(history[name], means, rtol=5e-3, err_msg=name)


def test_format_2_resumes_with_its_masters():
    """It was saved by `make_float16(seed=5)` after 7 steps."""
    path = FIXTURES / "format-2.safetensors"
    (_, trainer), stored = make_float16(seed=0), load_file(path)
    trainer.load_checkpoint(path)
    assert trainer.state().keys() == stored.keys()
    for name, array in trainer.state().items():
        assert_array_equal(array, stored[name], strict=True, err_msg=name)
    assert (stored["optim.body.weight.master"] != stored["body.weight"]).all()

    with pytest.raises(CheckpointError, match="resume=False"):
        trainer.fit({"x": DATA["x"] + 1}, **FIT)
    history = trainer.fit(DATA, **FIT)
    _, unbroken = make_float16(seed=5)
    for name, means in unbroken.fit(DATA, **FIT).items():
        assert_allclose(history[name], means, rtol=1e-3, err_msg=name)
    for name in (name for name in stored if name.endswith(".master")):
        assert_allclose(trainer.state()[name], unbroken.state()[name], rtol=0, atol=2e-5, err_msg=name)
