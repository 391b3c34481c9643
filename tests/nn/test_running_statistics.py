"""A BatchNorm updates its running statistics once for each call that a step reads."""

import numpy as np
import pytest
from helpers import choose, run_model
from numpy.testing import assert_allclose

from builder import Builder, Trainer, nn, optim

ROWS = np.random.default_rng(0).normal(3, 2, (8, 2)).astype("float32")


def tracked(*batches, momentum=0.1):
    """The running mean and variance after these batches."""
    mean, var = np.zeros(2), np.ones(2)
    for batch in batches:
        mean += momentum * (batch.mean(0, dtype=float) - mean)
        var += momentum * (batch.var(0, ddof=1, dtype=float) - var)
    return np.stack([mean, var])


def statistics(b, name="norm"):
    return np.stack([b.get_weights()[f"{name}.running_{kind}"] for kind in ("mean", "var")])


def step(loss, **options):
    trainer = Trainer(loss.sum(), optim.SGD(0.0), **options)
    trainer.step({"x": ROWS})
    return trainer


@pytest.fixture
def x(b):
    return b.input("x", "float32", ["N", 2])


@pytest.fixture
def other(b):
    return b.input("other", "float32", ["N", 2])


@pytest.fixture
def norm():
    return nn.BatchNorm(name="norm")


def in_branch(b, norm, rows):
    return choose(b, rows.sum() > 0, lambda: norm(rows), lambda: rows)


def in_loop(b, norm, rows):
    with b.loop(rows.shape[0] // 4, carry=[rows]) as loop:
        loop.yield_(norm(rows) + loop.carried[0])
    return loop.result()


def nested(b, norm, rows):
    return in_branch(b, lambda rows: in_loop(b, lambda rows: in_branch(b, norm, rows), rows), rows)


# Each with the number of times that it runs the layer on ROWS.
PLACES = [(lambda b, norm, rows: norm(rows), 1), (in_branch, 1), (in_loop, 2), (nested, 2)]


@pytest.mark.slow
@pytest.mark.parametrize(("call", "times"), PLACES)
@pytest.mark.parametrize("abandon", [call for call, _ in PLACES])
def test_an_unread_call_changes_nothing_and_needs_no_feed(b, x, other, norm, abandon, call, times):
    abandon(b, norm, other)
    y = call(b, norm, x)
    abandon(b, norm, other * 2)
    trainer = step(y)
    assert_allclose(statistics(b), tracked(*[ROWS] * times), 1e-5)
    assert [value.name for value in trainer.export({"y": y}).graph.input] == ["x"]
    assert np.isfinite(trainer.evaluate({"x": ROWS})["loss"])


def test_an_unread_call_beside_a_read_one_in_a_loop(b, x, other, norm):
    with b.loop(x.shape[0] // 4, carry=[x]) as loop:
        norm(other)
        y = norm(x)
        norm(other)
        loop.yield_(y + loop.carried[0], collect=[y])
    total, stack = loop.results()
    step(total + stack.sum() + b.grad(total**2, x)[0])
    assert_allclose(statistics(b), tracked(ROWS, ROWS), 1e-5)


def test_a_call_that_only_unread_calls_read_is_unread(b, x, other, norm):
    net = nn.Sequential(norm, nn.BatchNorm(name="second"))
    in_branch(b, net[1], norm(other))
    net(other)
    step(net(x))
    assert_allclose(statistics(b), tracked(ROWS), 1e-5)
    assert_allclose(statistics(b, "second"), tracked((ROWS - ROWS.mean(0)) / ROWS.std(0)), 1e-5, 1e-6)


def test_read_calls_update_in_their_order_and_each_trainer_runs_its_own(b, x, norm):
    first, second, third = norm(x), norm(x * 10), norm(x - 7)
    step(third, metrics={"first": first.mean()})
    assert_allclose(statistics(b), tracked(ROWS, ROWS - 7), 1e-5)
    step(second)
    assert_allclose(statistics(b), tracked(ROWS, ROWS - 7, ROWS * 10), 1e-5)


def test_a_call_that_is_read_only_by_a_gradient_updates(b, x, norm):
    weights = np.float32([1, 2])
    step(b.grad(norm(x) @ weights, x, x[:, 0])[0] ** 2)
    assert_allclose(statistics(b), tracked(ROWS), 1e-5)


@pytest.mark.parametrize("reads_training_call", [False, True])
def test_a_call_in_eval_mode_sees_only_the_read_updates(b, x, other, norm, reads_training_call):
    norm(other)
    y = norm(x)
    with b.eval_mode():
        frozen = norm(x)
    metrics = {"frozen": frozen, "mean": norm.running_mean} | ({"y": y} if reads_training_call else {})
    trainer = step(frozen, metrics=metrics)
    mean, var = expected = tracked(*[ROWS] * reads_training_call)
    assert_allclose(statistics(b), expected, 1e-5)
    assert_allclose(trainer.metrics["mean"], mean, 1e-5)
    assert_allclose(trainer.metrics["frozen"], (ROWS - mean) / np.sqrt(var + 1e-5), 1e-5, 1e-6)
    slope = b.run([b.grad(frozen, x)[0], y], {"x": ROWS}, training=True)[0]
    assert np.ptp(slope, axis=0).max() == 0
    assert_allclose(slope[0], 1 / np.sqrt(tracked(*[ROWS] * (1 + reads_training_call))[1] + 1e-5), 1e-5)


def test_updates_runs_the_calls_of_a_layer_that_the_step_does_not_read(b, x, norm):
    nn.BatchNorm(name="second")(norm(x))
    step(b.param("w", 1.0), updates="second.*")
    assert_allclose(statistics(b), tracked())
    assert_allclose(statistics(b, "second"), tracked((ROWS - ROWS.mean(0)) / ROWS.std(0)), 1e-5, 1e-6)


def test_updates_does_not_revive_a_call_beside_a_read_one(b, x, other, norm):
    norm(other)
    step(norm(x), updates="*")
    assert_allclose(statistics(b), tracked(ROWS), 1e-5)


def test_an_explicit_assignment_keeps_its_place_among_the_updates(b, x, other, norm):
    first = norm(x)
    norm(other)
    b.assign(norm.running_mean, norm.running_mean * 3)
    step(first + norm(x))
    assert_allclose(statistics(b)[0], 0.9 * 3 * tracked(ROWS)[0] + 0.1 * ROWS.mean(0), 1e-5)


def test_an_assignment_gets_the_result_of_a_call_but_does_not_make_it_update(b, x, norm):
    b.assign(b.state("spread", 0.0), norm(x * 10).std())
    step(norm(x), updates="spread")
    assert_allclose(b.get_weights()["spread"], 1, 1e-5)
    assert_allclose(statistics(b), tracked(ROWS), 1e-5)


def test_a_rewritten_model_updates_as_its_original(b, x, other, norm):
    in_loop(b, norm, other)
    copy = b.rewrite({"y": in_loop(b, norm, x)}, lambda node: None)
    step(copy["y"])
    assert_allclose(statistics(b), tracked(ROWS, ROWS), 1e-5)


def test_an_imported_head_that_is_not_read_rests(b, x, other, norm):
    model = b.to_onnx({"unread": norm(other), "y": norm(x), "side": nn.BatchNorm(name="side")(x)})
    imported = Builder.from_onnx(model, switch_modes=True)
    step(imported.outputs["y"])
    assert_allclose(statistics(imported), tracked(ROWS), 1e-5)
    assert_allclose(statistics(imported, "side"), tracked())


@pytest.mark.slow
def test_two_read_calls_train_as_in_pytorch(b, x, norm):
    torch = pytest.importorskip("torch")
    norm(x * 255)
    trainer = Trainer((norm(x) * norm(x**2)).mean(), optim.SGD(0.1))
    twin, rows = torch.nn.BatchNorm1d(2), torch.tensor(ROWS)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for _ in range(3):
        trainer.step({"x": ROWS})
        optimizer.zero_grad()
        (twin(rows) * twin(rows**2)).mean().backward()
        optimizer.step()
    for name, array in b.get_weights().items():
        assert_allclose(array, twin.state_dict()[name.removeprefix("norm.")], 1e-4, 1e-6)


def test_float16_batches_are_counted_and_summed_in_float32(b):
    rows = np.random.default_rng(0).normal(100, 400, (70_000, 2)).astype("float16")
    y = nn.BatchNorm(momentum=1, name="norm")(b.input("x", "float16", ["N", 2]))
    trainer = Trainer(y.astype("float32").mean(), optim.SGD(0.0), metrics={"y": y})
    trainer.step({"x": rows})
    mean, var = expected = tracked(rows, momentum=1)
    assert_allclose(statistics(b), expected, 1e-3)
    for found in (trainer.metrics["y"], run_model(b.to_onnx({"y": y}), {"x": rows})["y"]):
        assert found.dtype == np.float16
        assert_allclose(found, (rows - mean) / np.sqrt(var), 2e-3, 2e-3)


def test_small_updates_of_a_float16_layer_add_up(b):
    rows = (ROWS / 2).astype("float16")
    y = nn.BatchNorm(momentum=1e-4, name="norm")(b.input("x", "float16", ["N", 2]))
    trainer = Trainer(y.astype("float32").mean(), optim.SGD(0.0))
    for _ in range(100):
        trainer.step({"x": rows})
    assert_allclose(statistics(b), tracked(*[rows] * 100, momentum=1e-4), 1e-5)


def test_a_checkpoint_with_float16_statistics_opens(b, tmp_path, monkeypatch):
    monkeypatch.setattr("builder._train.checkpoints.checkpoint.FORMAT", 1)
    old = Builder()
    with old.scope("norm"):
        old.state("running_mean", [1.5, 2.5], "float16")
        old.state("running_var", [3, 4], "float16")
        loss = old.param("weight", [1, 1], "float16") + old.param("bias", [0, 0], "float16")
    Trainer(loss.sum(), optim.SGD()).save_checkpoint(tmp_path / "old")
    y = nn.BatchNorm(name="norm")(b.input("x", "float16", ["N", 2]))
    Trainer(y.sum(), optim.SGD()).load_checkpoint(tmp_path / "old")
    assert statistics(b).tolist() == [[1.5, 2.5], [3, 4]]
