"""`trainer.profile` puts time in the right rows, and changes nothing."""

import inspect
import os

import numpy as np
import onnx
import pytest
from rule_cases.parsing import parse

from builder import Builder, FeedError, Trainer, losses, nn, optim

FEEDS = {"x": np.ones((64, 128), np.float32), "label": np.zeros(64, np.int64), "flag": True}


def gated():
    b = Builder()
    x, label = b.input("x", "float32", ["N", 128]), b.input("label", "int64", ["N"])
    h, line = nn.Linear(128, name="trunk")(x), inspect.currentframe().f_lineno
    h = nn.Dropout()(nn.BatchNorm()(h))
    with b.if_(b.input("flag", "bool", [])) as cond:
        cond.yield_(nn.Linear(64, name="taken")(h))
    with cond.else_():
        cond.yield_(nn.Linear(64, name="idle")(h))
    return Trainer(losses.cross_entropy(cond.result(), label), optim.Adam(), threads=1), f"test_profile.py:{line}"


def test_each_part_of_the_step_has_its_row():
    trainer, line = gated()
    profile = trainer.profile(FEEDS)
    for layer in ("trunk", "taken"):
        assert [phase for phase, spent in profile.by_layer[layer].items() if spent] == ["forward", "backward", "update"]
    idle = profile.by_layer.get("idle", {})
    assert idle.get("forward", 0) == idle.get("backward", 0) == 0
    assert profile.by_line[line] == profile.by_layer["trunk"]
    assert sum(profile.by_op.values()) == pytest.approx(sum(sum(row.values()) for row in profile.by_line.values()))
    totals = [sum(sum(phases.values()) for phases in times.values()) for times in (profile.by_layer, profile.by_line)]
    assert totals[0] == pytest.approx(totals[1])
    assert {"trunk", line, "total"} <= set(str(profile).split())


def test_a_fused_node_counts_for_its_product(b):
    h = nn.Conv(8, 3, name="conv")(b.input("x", "float32", ["N", 4, 16, 16])).relu()
    profile = Trainer(h.sum(), optim.SGD(), threads=1).profile({"x": np.ones((8, 4, 16, 16))}, runs=1)
    assert profile.by_layer["conv"]["forward"] > 0


def test_it_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (profiled, _), (plain, _) = gated(), gated()
    for _ in range(2):
        profiled.profile(FEEDS, runs=1)
        assert profiled.step(FEEDS) == plain.step(FEEDS)
    np.testing.assert_equal(profiled.state(), plain.state())
    assert os.listdir() == []


def test_bad_arguments():
    trainer, _ = gated()
    with pytest.raises(FeedError, match="'label' has no feed"):
        trainer.profile({"x": FEEDS["x"], "flag": True})
    with pytest.raises(FeedError, match="label"):
        trainer.profile(FEEDS | {"label": np.full(64, 64)})
    with pytest.raises(ValueError, match="runs"):
        trainer.profile(FEEDS, runs=0)


@pytest.mark.parametrize(("name", "shown"), [('a"b\\', 'a"b\\'), ("a\x1b[2J\n", r"a\x1b[2J\n")])
def test_names_stay_text(name, shown):
    model = parse("g (float[N, 128] x) => (y) { y = MatMul (x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((128, 128), np.float32), "w"))
    model.graph.node[0].name = f"/{name}/MatMul"
    loss = Builder.from_onnx(model).outputs["y"].sum()
    printed = str(Trainer(loss, optim.SGD(lr=0.1), threads=1).profile({"x": FEEDS["x"]}))
    assert shown in printed.split()
    assert "\x1b" not in printed
