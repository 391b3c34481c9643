"""The trainer keeps its state in onnxruntime's buffers, and tunes its graph. Neither may show."""

import gc

import numpy as np
import pytest
from helpers import run_model, sample
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sessions import lowered_ops
from trainees import batch, classifier

from builder import FeedError, NonFiniteError, Trainer, nn, optim
from builder._train.step import packing


def check_against_step_model(trainer, batches):
    model, state = trainer.step_model(), trainer.state()
    for feeds in batches:
        results = run_model(model, feeds | state)
        state = {name: results[f"next.{name}"] for name in state}
        assert trainer.step(feeds) == pytest.approx(results["loss"], rel=1e-5)
    for name, array in trainer.state().items():
        assert_allclose(array, state[name], rtol=1e-4, atol=1e-6, strict=True, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(0, 1), (8, 16), (2**15, 2**20)], ids=["cut", "mixed", "shared"])
@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip_norm": 0.5}])
def test_blocks_and_idle_weights_change_no_number(monkeypatch, sizes, options):
    monkeypatch.setattr(packing, "_SMALL", sizes[0])
    monkeypatch.setattr(packing, "_LARGE", sizes[1])
    _, _, loss, _ = classifier()
    groups = [{"params": "bn.*", "lr": 0.01}, "table.*", "conv*", "high.*", "low.*", "layernorm*"]
    trainer = Trainer(loss, optim.SGD(0.1, momentum=0.9), groups, **options)
    assert len({batch(index)["ids"][0, 0] > 2 for index in range(10)}) == 2
    check_against_step_model(trainer, map(batch, range(10)))


def test_nested_idle_branches(b):
    x, shared = b.input("x", "float32", [2]), b.param("shared", [1.0, 2.0])
    with b.if_(x[0] > 0) as cond:
        with b.if_(x[1] > 0) as inner:
            inner.yield_(x * shared * b.param("deep", [3.0, 4.0]))
        with inner.else_():
            inner.yield_(x * b.param("scalar", 2.0))
        cond.yield_(inner.result())
    with cond.elif_(x[1] > 0):
        cond.yield_(x * shared)
    with cond.else_():
        cond.yield_(x)
    corners = np.array([[1, 1], [-1, -1], [-1, -1], [1, -1], [-1, 1], [1, 1], [1, 1], [1, -1]], np.float32)
    trainer = Trainer((cond.result() ** 2).sum(), optim.AdamW(0.1), clip_norm=1)
    check_against_step_model(trainer, [{"x": corner} for corner in corners])


@pytest.mark.parametrize("rows", [3, 100], ids=["few rows", "many rows"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_embedding_adds_up_repeated_and_negative_indices(b, monkeypatch, rows, dtype):
    monkeypatch.setattr(packing, "_LARGE", 64)
    ids = b.input("ids", dtype, ["N", "T"])
    looked_up = b.op.Gather(b.param("table", np.zeros((rows, 2), np.float32)), ids)
    trainer = Trainer((looked_up * b.input("g", "float32", ["N", "T", 2])).sum(), optim.SGD(1))
    expected = np.zeros((rows, 2))
    for chosen in ([[0, 2, 0], [-1, rows - 1, 0]], [[1]], np.zeros((0, 3), int)):
        g = np.arange(2.0 * np.size(chosen)).reshape(*np.shape(chosen), 2)
        trainer.step({"ids": chosen, "g": g})
        np.subtract.at(expected, chosen, g)
        assert_array_equal(b.get_weights()["table"], expected)


@pytest.mark.parametrize("rows", [3, 100])
def test_an_index_out_of_range_is_explained(b, rows):
    trainer = Trainer(nn.Embedding(rows, 2, name="table")(b.input("ids", "int64", ["N"])).mean(), optim.SGD())
    for index in (-1, rows):
        with pytest.raises(FeedError, match="an index into 'table' is out of range"):
            trainer.step({"ids": np.array([0, index])})


def test_a_mask_still_stops_an_infinite_cotangent(b):
    w = b.param("w", [-1.0, 4.0])
    trainer = Trainer(w.relu().sqrt().sum(), optim.SGD(1))
    assert [trainer.step({}) for _ in range(3)] == pytest.approx([2, 3.75**0.5, (3.75 - 0.5 / 3.75**0.5) ** 0.5])
    assert b.get_weights()["w"][0] == -1


def test_a_nan_in_a_condition_selects_the_other_side(b):
    x, w = b.input("x", "float32", [3]), b.param("w", [1.0, 1.0, 1.0])
    Trainer(b.where(x > 0, w, 0).sum(), optim.SGD(1)).step({"x": [np.nan, 1e-42, -1]})
    assert b.get_weights()["w"].tolist() == [1, 0, 1]


def test_an_input_that_gives_only_its_shape(b):
    x, like = b.input("x", "float32", ["N"]), b.input("like", "float32", ["N"])
    trainer = Trainer((b.param("w", 1.0) * x).sum() / like.shape[0], optim.SGD())
    assert trainer.step({"x": [2, 4], "like": [0, 0]}) == 3
    with pytest.raises(NonFiniteError, match="'x'"):
        trainer.step({"x": [2, np.nan], "like": [0, 0]})


def test_a_users_rule_sees_no_nan_that_a_mask_stops(b):
    w = b.param("w", [-1.0, 4.0])
    guarded = b.custom_gradient(w * 1, [w], lambda g: b.op.Where(b.op.IsNaN(g), 7, g))
    Trainer(guarded.relu().sqrt().sum(), optim.SGD(1)).step({})
    assert b.get_weights()["w"].tolist() == [-1, 3.75]


def test_what_was_handed_out_stays_as_it_was(b):
    w, x = b.param("w", [1.0, 2.0]), b.input("x", "float32", ["N", 2])
    trainer = Trainer((x * w).sum(), optim.SGD(1, momentum=0.5), metrics={"rows": x * w, "w": w})
    trainer.step({"x": np.ones((1, 2), np.float32)})
    kept = [b.get_weights(), trainer.state(), trainer.metrics, {"w": b.run(w, {})}]
    copies = [{name: array.copy() for name, array in arrays.items()} for arrays in kept]
    for rows in (1, 1, 3, 1):
        trainer.step({"x": np.ones((rows, 2), np.float32)})
        assert trainer.metrics["rows"].shape == (rows, 2)
    assert_equal(kept, copies)


def test_trainers_take_turns_with_trained_and_frozen_weights(b):
    u, v = b.param("u", 1.0), b.param("v", 2.0)
    trainers = {name: Trainer(u * v, optim.SGD(0.25), list(name)) for name in ("u", "v", "uv")}
    expected = {"u": 1.0, "v": 2.0}
    for turn in ["u", "v", "v", "v", "u", "uv", "uv", "u", "set", "u", "v", "uv"]:
        if turn == "set":
            b.set_weights(expected := {"u": 3.0, "v": 5.0})
            continue
        assert trainers[turn].step({}) == pytest.approx(expected["u"] * expected["v"])
        expected |= {name: expected[name] - 0.25 * expected["v" if name == "u" else "u"] for name in turn}
    del trainers
    gc.collect()
    assert {name: float(array) for name, array in b.get_weights().items()} == pytest.approx(expected)


def test_a_failed_step_between_good_ones(b):
    x = b.input("x", "float32", [1])
    trainer = Trainer((b.param("w", 0.0) * x).sum(), optim.SGD(1))
    for value in (1, 2, np.nan, np.inf, 4):
        feeds = {"x": np.array([value], np.float32)}
        if np.isfinite(value):
            trainer.step(feeds)
        else:
            with pytest.raises(NonFiniteError):
                trainer.step(feeds)
    assert b.get_weights()["w"] == -7


def test_feeds_like_the_last_ones(b):
    x = b.input("x", "float32", [2, 2])
    trainer = Trainer((b.param("w", 1.0) * x * [[1.0, 10], [100, 1000]]).sum(), optim.SGD(0))
    grid = np.arange(16, dtype=np.float32).reshape(4, 4)
    for feed in (
        grid[:2, :2].copy(),
        grid[:2, :2],
        grid[:2, :2].copy().T,
        grid[::-2, ::2],
        np.broadcast_to(grid[0, :2], (2, 2)),
    ):
        assert trainer.step({"x": feed}) == (feed * [[1, 10], [100, 1000]]).sum()
    with pytest.raises(FeedError, match="shape"):
        trainer.step({"x": grid})


def test_large_transforms_are_computed_again_and_not_kept(b):
    h = nn.Conv(52, 3, padding=1, bias=False)(
        nn.Conv(52, 3, padding=1)(b.input("x", "float32", ["N", 3, 24, 24])).relu()
    )
    trainer = Trainer((h * h).mean(), optim.SGD(0.1), compile=False)
    check_against_step_model(trainer, [{"x": sample(2, 3, 24, 24, dtype="float32")}] * 2)
    tuned = [node.op for node in trainer._runner._buffers._session._nodes.values()]
    assert tuned.count("MatMul") == lowered_ops(trainer).count("MatMul") + 2


def test_a_weight_with_no_elements(b):
    trainer = Trainer(b.param("empty", np.zeros((0, 2), np.float32)).sum() + b.param("w", 1.0), optim.Adam(0.5))
    assert [trainer.step({}) for _ in range(2)] == pytest.approx([1, 0.5])


def test_strings_among_the_feeds(b):
    x = b.input("x", "string", ["N"]).astype("float32")
    trainer = Trainer((b.param("w", 1.0) * x).sum(), optim.SGD(1))
    assert [trainer.step({"x": ["1.5", "2"]}) for _ in range(2)] == [3.5, -8.75]


def test_sizes_are_computed_from_those_of_the_inputs(b):
    x = b.input("x", "float32", ["N", "T", 2])
    joined = b.op.Concat(nn.Linear(3)(x).flatten(2), b.param("more", sample(2, 3, dtype="float32")), axis=0)
    trainer = Trainer((joined.mean(1) ** 2).sum() + joined[1:].sum(), optim.SGD(0.1))
    check_against_step_model(trainer, [{"x": sample(n, t, 2, dtype="float32")} for n, t in [(2, 3), (1, 1), (4, 2)]])


def test_updates_follow_the_layers_though_the_weights_are_transposed_first(b):
    """Otherwise all biases share a block, whose update keeps every layer's cotangent in memory."""
    weights = [b.param(f"w{k}", sample(200, 200, dtype="float32")).T for k in range(3)]
    h = b.input("x", "float32", ["N", 200])
    for k, weight in enumerate(weights):
        h = (h @ weight + b.param(f"b{k}", np.zeros(200, "float32"))).tanh()
    blocks = Trainer(h.sum(), optim.SGD())._runner.updated_weights().values()
    assert [[weight.name for weight in block] for block in blocks] == [["w0"], ["b0"], ["w1"], ["b1"], ["w2"], ["b2"]]
