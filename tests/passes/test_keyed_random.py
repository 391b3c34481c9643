"""Each random op draws its own numbers, which follow from the builder's seed and a trainer's state."""

import numpy as np
import pytest
from helpers import choose, op_types, run_model
from numpy.testing import assert_allclose, assert_equal

from builder import Builder, Trainer, optim

COUNT = 40_000


def make():
    b = Builder()
    x = b.input("x", "float32", ["N"])
    with b.loop(2) as loop:
        loop.yield_(collect=b.op.RandomUniformLike(x))
    draws = {
        "uniform": b.op.RandomUniform(shape=[COUNT], low=2.0, high=5.0),
        "normal": b.op.RandomNormalLike(x, mean=1.0, scale=2.0, seed=3.0),
        "double": b.op.RandomNormal(shape=[COUNT], dtype=11),
        "kept": b.op.Dropout(x + 1, 0.25, b.training) > 0,
        "coin": b.op.Bernoulli(x + 0.1),
        "class": b.op.Multinomial(np.float32([[-np.inf, 0, np.log(3), -np.inf]]), sample_size=COUNT)[0],
        "first trip": loop.result()[0],
        "second trip": loop.result()[1],
    }
    trainer = Trainer(b.param("w", 1.0), optim.SGD(), metrics=draws)

    def step():
        trainer.step({"x": np.zeros(COUNT)})
        return trainer.metrics

    return trainer, step


def test_draws_have_their_distributions_and_are_independent():
    _, step = make()
    drawn, again = step(), step()
    assert (drawn["double"].dtype, drawn["class"].dtype) == ("float64", "int32")
    assert_allclose(np.quantile(drawn["uniform"], [0, 0.25, 0.5, 1]), [2, 2.75, 3.5, 5], atol=0.03)
    assert_allclose(np.quantile(drawn["normal"], [0.0228, 0.1587, 0.5, 0.8413, 0.9772]), [-3, -1, 1, 3, 5], atol=0.1)
    assert_allclose([drawn["kept"].mean(), drawn["coin"].mean()], [0.75, 0.1], atol=0.01)
    assert set(drawn["class"]) == {1, 2}
    assert_allclose((drawn["class"] == 2).mean(), 0.75, atol=0.01)
    series = [*drawn.values(), *again.values(), np.roll(drawn["normal"], 1)]
    assert_allclose(np.corrcoef(series), np.eye(len(series)), atol=0.025)


def test_a_restored_state_repeats_the_draws():
    (trainer, step), (other, other_step) = make(), make()
    step()
    other.load_state(trainer.state())
    assert_equal(other_step(), step())
    assert not {op for op in op_types(trainer.step_model()) if "Random" in op or op == "Dropout"}


def test_the_gradient_of_dropout_has_the_steps_own_mask(b):
    y = b.op.Dropout(b.param("w", np.ones(1000, "float32")), 0.5, b.training)
    trainer = Trainer(y.sum(), optim.SGD(lr=1), metrics={"y": y})
    trainer.step({})
    assert set(trainer.metrics["y"]) == {0, 2}
    assert_equal(1 - b.get_weights()["w"], trainer.metrics["y"])


def noisy(seed=0, opset=21):
    """Draws in two branches, in two trips of a loop, and side by side."""
    b = Builder(opset, seed)
    x = b.input("x", "float32", ["N"])
    draws = [choose(b, x.sum() >= 0, lambda: b.op.RandomNormalLike(x), lambda: x) for _ in range(2)]
    with b.loop(2) as loop:
        loop.yield_(collect=b.op.RandomUniformLike(x))
    draws += [loop.result()[0], loop.result()[1], b.op.RandomUniformLike(x), b.op.RandomUniformLike(x)]
    return b, {f"y{index}": draw for index, draw in enumerate(draws)}


ZEROS = {"x": np.zeros(COUNT, "float32")}


@pytest.mark.parametrize("opset", [10, 21])
def test_every_op_and_every_run_draws_its_own_numbers(opset):
    b, draws = noisy(opset=opset)
    series = [*b.run(draws, ZEROS).values(), *b.run(draws, ZEROS).values(), b.run(draws["y5"] + 0, ZEROS)]
    assert_allclose(np.corrcoef(series), np.eye(len(series)), atol=0.025)
    exported = np.array([*run_model(b.to_onnx(draws, 21), ZEROS).values()])
    assert_allclose(np.corrcoef(exported), np.eye(len(draws)), atol=0.025)
    assert abs(exported[4, 0] - exported[5, 0]) > 1e-3


def test_the_builders_seed_fixes_runs_and_exports():
    def results(seed):
        b, draws = noisy(seed)
        trainer = Trainer(b.param("w", 1.0), optim.SGD())
        predicted = trainer.predict(draws["y4"], {"x": np.zeros(8)}, batch_size=4)
        assert len(set(predicted)) == 8
        return [b.run(draws["y0"], ZEROS)[:8], run_model(b.to_onnx(draws), ZEROS)["y0"][:8], predicted]

    assert_equal(results(1), results(1))
    assert not np.isin(results(1), results(2)).any()
