"""Checkpoints that release 0.1 wrote for two exports of one module, whose tensors have other roles today.

The module has fresh norms, a layer that is called twice, a mask, a buffer, a GRU, a tied output layer and a learned
scalar. Each run took three steps. Never write the files again: the numbers here are those that the release gave.
"""

import numpy as np
import pytest
from helpers import ROOT, run_model
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

from builder import Builder, CheckpointError, Trainer, optim

FIXTURES = ROOT / "tests/fixtures"
X = {"x": np.array([[0, 1, 2], [5, 4, 3]])}
LOSSES = {"default": 0.18829827, "old": 0.21173674}  # of the fourth step
LAST_ROW = [0.28248841, 1.42240548, 0.48433873, 0.56829673, 1.21931624, 0.80035353]


def make(exporter="default", params=None, optimizer=optim.Adam, rewrite=False):
    b = Builder.from_onnx(FIXTURES / f"{exporter}-exporter.onnx", switch_modes=True, accept_guesses=True)
    y = (b.rewrite(b.outputs, lambda node: None) if rewrite else b.outputs)["y"]
    return b, y, Trainer(((y - 1) ** 2).mean(), optimizer(0.05), params)


@pytest.mark.parametrize(("exporter", "rewrite"), [("default", False), ("default", True), ("old", False)])
def test_a_run_goes_on_and_its_next_checkpoint_opens_too(exporter, rewrite, tmp_path):
    _, _, trainer = make(exporter, rewrite=rewrite)
    trainer.load_checkpoint(FIXTURES / f"{exporter}-exporter.safetensors")
    assert trainer.step(X) == pytest.approx(LOSSES[exporter], rel=1e-5)
    trainer.save_checkpoint(tmp_path / "next.safetensors")
    _, _, resumed = make(exporter)
    resumed.load_checkpoint(tmp_path / "next.safetensors")
    assert [resumed.step(X) for _ in range(2)] == pytest.approx([trainer.step(X) for _ in range(2)], rel=1e-6)


def test_moments_move_with_their_weights():
    b, _, trainer = make()
    trainer.load_checkpoint(FIXTURES / "default-exporter.safetensors")
    stored, state = load_file(FIXTURES / "default-exporter.safetensors"), trainer.state()
    for pattern in ("{}", "optim.{}.exp_avg", "optim.{}.exp_avg_sq"):
        new, old = (
            lambda name, arrays=arrays, pattern=pattern: arrays[pattern.format(name)] for arrays in (state, stored)
        )
        assert_array_equal(new("fc.weight"), old("val_2").T)
        assert_array_equal(new("second.weight"), old("first.weight"))
        assert_array_equal(new("rnn.bias_hh_l0")[:4], old("val_58")[0, 16:20])
        assert_array_equal(new("permute"), old("permute"))  # it has left the embedding, so it stays untied
    assert_array_equal(state["norm.running_var"], stored["norm.weight_0"])
    assert (state["optim.step"], state["temperature"], state["optim.temperature.exp_avg"]) == (3, np.float32(0.7), 0)
    trainer.step(X)
    assert_array_equal(b.get_weights()["tril"], stored["tril"])  # as that run left it, but no longer trained


@pytest.mark.parametrize("load", [Trainer.load_checkpoint, Trainer.load_weights])
def test_runs_and_exports_give_what_the_release_gave(load):
    b, y, trainer = make()
    before = b.run(y, X)
    load(trainer, FIXTURES / "default-exporter.safetensors")
    for found in (b.run(y, X), run_model(b.to_onnx({"y": y}), X)["y"]):
        assert_allclose(found[1, 2], LAST_ROW, atol=1e-5)
        assert not np.allclose(found, before)


def test_what_a_run_left_alone_keeps_its_new_role():
    b, _, trainer = make(params="fc.bias")
    names = list(b.get_weights())
    trainer.load_checkpoint(FIXTURES / "default-exporter-biases.safetensors")
    assert list(b.get_weights()) == names
    assert [trainer.step(X), trainer.step(X)] == pytest.approx([2.72393584, 2.74737000], rel=1e-5)


def test_a_fresh_checkpoint_undoes_what_an_earlier_one_has_changed(tmp_path):
    b, y, trainer = make()
    before = b.run(y, X)
    trainer.save_checkpoint(tmp_path / "fresh.safetensors")
    trainer.load_checkpoint(FIXTURES / "default-exporter.safetensors")
    trainer.load_checkpoint(tmp_path / "fresh.safetensors")
    assert_allclose(b.run(y, X), before, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"optimizer": optim.SGD}, "optimizer is"),
        ({"params": "!fc.bias"}, "fc.bias"),
        ({"exporter": "old"}, "another model"),
    ],
)
def test_another_trainer_is_still_refused_and_stays_as_it_was(options, match):
    b, y, trainer = make(**options)
    names, before = list(b.get_weights()), b.run(y, X)
    with pytest.raises(CheckpointError, match=match):
        trainer.load_checkpoint(FIXTURES / "default-exporter.safetensors")
    assert list(b.get_weights()) == names
    assert_array_equal(b.run(y, X), before)
