"""Moving averages of the weights: the trainer's, and those that a target network reads."""

import numpy as np
import pytest
from helpers import choose, run_model, sample
from numpy.testing import assert_allclose, assert_equal

from builder import Builder, BuildError, CheckpointError, NonFiniteError, Trainer, Value, losses, nn, optim


def model(dtype="float32"):
    """Has packed weights, running statistics, and a layer that is idle unless `use` is true."""
    b = Builder()
    x, use = b.input("x", dtype, ["N", 3]), b.input("use", "bool", [])
    h = nn.Sequential(nn.Linear(3), nn.BatchNorm(), Value.tanh, name="net")(x)
    y = choose(b, use, lambda: nn.Linear(3, name="rare")(h), lambda: h)
    return b, y, losses.mse_loss(y, x)


def batch(index):
    return {"x": sample(6, 3, seed=index), "use": index % 3 == 0}


def mixed(average, weights, decay):
    return {name: decay * array + (1 - decay) * weights[name].astype(float) for name, array in average.items()}


def assert_close(found, expected, tolerance=1e-5):
    for name, array in expected.items():
        assert_allclose(found[name], array, rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(("accumulate", "dtype"), [(1, "float32"), (2, "float64"), (1, "float16")])
def test_the_average_follows_each_update(accumulate, dtype):
    b, _, loss = model(dtype)
    trainer = Trainer(loss, optim.Adam(0.1), ema=lambda n: (n + 1) / (n + 3), accumulate=accumulate)
    b.set_weights({name: array + 0.5 for name, array in b.get_weights().items()})  # as when a file is loaded late
    assert_equal(trainer.ema_weights(), b.get_weights())
    expected = None
    for index in range(6):
        before = b.get_weights()
        trainer.step(batch(index))
        if (index + 1) % accumulate == 0:
            n = index // accumulate
            expected = mixed(expected or before, b.get_weights(), (n + 1) / (n + 3))
        assert_close(trainer.ema_weights(), expected or b.get_weights(), 2e-3 if dtype == "float16" else 1e-5)


def test_a_large_weight_and_a_slow_decay(b):
    w = b.param("w", np.ones((700, 1000), "float32"))
    trainer = Trainer(w.sum(), optim.SGD(1000.0), ema=0.99999)
    trainer.step({})
    assert_allclose(trainer.ema_weights()["w"], 0.99, rtol=1e-6)


def test_evaluation_and_export():
    b, y, loss = model()
    trainer, data = Trainer(loss, optim.SGD(0.5), ema=0.7), batch(3)
    for index in range(4):
        trainer.step(batch(index))
    twin, *outputs = model()
    twin.set_weights(trainer.ema_weights())
    expected_y, expected_loss = twin.run(outputs, data)
    before = trainer.state()
    assert trainer.evaluate(data)["loss"] == pytest.approx(b.run(loss, data))
    assert trainer.evaluate(data, 4, ema=True)["loss"] == pytest.approx(expected_loss)
    assert_allclose(trainer.predict({"y": y}, data, ema=True)["y"], expected_y, atol=1e-6)
    feeds = {"x": data["x"].astype("float32"), "use": np.array(True)}
    assert_allclose(run_model(trainer.export({"y": y}, ema=True), feeds)["y"], expected_y, atol=1e-6)
    with pytest.raises(NonFiniteError):
        trainer.step(data | {"x": np.full((2, 3), np.nan)})
    assert_equal(trainer.state(), before)


def test_checkpoints(tmp_path):
    def trainer(**options):
        return Trainer(model()[2], optim.Adam(0.1), **options)

    plain, first, second = trainer(), trainer(ema=0.5), trainer(ema=0.5)
    plain.step(batch(0)), first.step(batch(1))
    plain.save_checkpoint(tmp_path / "plain")
    first.load_checkpoint(tmp_path / "plain")  # the average starts from those weights
    assert_equal(first.ema_weights(), {name: plain.state()[name] for name in first.ema_weights()})
    first.step(batch(1))
    first.save_checkpoint(tmp_path / "averaged")
    second.load_checkpoint(tmp_path / "averaged")
    first.step(batch(2)), second.step(batch(2))
    assert_equal(second.state(), first.state())
    with pytest.raises(CheckpointError, match="accumulate and ema"):
        plain.load_checkpoint(tmp_path / "averaged")


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_target_network(accumulate):
    b, y, loss = model()
    target = optim.averaged(y, 0.6)
    twin, twin_y, _ = model()
    b.set_weights({name: array + 0.5 for name, array in twin.get_weights().items()})
    options = {"metrics": {"target": target}, "accumulate": accumulate}
    trainer, expected = Trainer(loss + losses.mse_loss(y, target), optim.SGD(0.1), **options), None
    assert not any(g.any() for g in b.run(b.grad(target, b.params.values()), batch(0)))
    for index in range(6):
        before = {name: b.get_weights()[name] for name in twin.get_weights()}
        twin.set_weights(expected or before)
        assert_allclose(b.run(target, batch(index)), twin.run(twin_y, batch(index)), atol=1e-5)
        trainer.step(batch(index))
        assert_allclose(trainer.metrics["target"], twin.run(twin_y, batch(index)), atol=1e-5)
        if (index + 1) % accumulate == 0:
            expected = mixed(expected or before, b.get_weights(), 0.6)


def test_an_average_moves_with_whichever_trainer_updates_its_weight(b):
    actor, critic = b.param("actor", 1.0), b.param("critic", 1.0)
    target = optim.averaged(actor * 10 + critic, 0.5)
    Trainer(critic + target, optim.SGD(1.0)).step({})
    assert b.run(target) == 10.5
    Trainer(actor, optim.SGD(1.0), ema=0.9).step({})
    assert b.run(target) == 5.5


def test_a_target_shares_the_noise_of_its_input_and_works_in_a_loop(b):
    w = b.param("w", 2.0)
    noisy = b.op.RandomNormal(shape=[3]) * w
    with b.loop(2, carry=[noisy]) as loop:
        loop.yield_(loop.carried[0] - optim.averaged(noisy, 0.5) / 2)
    assert_allclose(b.run(loop.result()), 0, atol=1e-6)


def test_mistakes(b):
    w = b.param("w", 1.0)
    optim.averaged(w, 0.5)
    for mistake, message in [
        (lambda: Trainer(w, optim.SGD(), ema=True), "ema is True"),
        (lambda: Trainer(w, optim.SGD()).evaluate({}, ema=True), "keeps no moving average"),
        (lambda: optim.averaged(w, 0.9), "another decay"),
        (lambda: optim.averaged(b.constant(1.0), 0.9), "depends on no weight"),
    ]:
        with pytest.raises(BuildError, match=message):
            mistake()
