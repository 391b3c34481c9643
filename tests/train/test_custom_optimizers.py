"""Users' optimizers, on every path that a step can take."""

import numpy as np
import pytest
from custom_optimizers import InNumPy, Lamb
from helpers import choose, run_model, sample
from numpy.testing import assert_allclose, assert_equal

from builder import Builder, BuildError, NonFiniteError, Trainer, nn, optim

SHAPES = {"a": (3, 2), "b": (2,), "column": (5, 1), "scalar": ()}


def optimizer(update, state=dict, **attributes):
    methods = {"update": lambda self, *args: update(*args), "init_state": lambda self, weight: state()}
    return type("Mine", (optim.Optimizer,), methods | attributes)(lr=0.1)


class ClaimsTooMuch(Lamb):
    elementwise = True

    def init_state(self, weight):
        return {"mean": 0, "square": 0}

    def update(self, *args):
        weight, state = super().update(*args)
        return weight, {kind: state[kind] for kind in ("mean", "square")}


class DecaysMatrices(optim.Optimizer):
    elementwise = True

    def update(self, weight, grad, state, lr, step):
        return weight - lr * grad - (0.1 * weight if weight.ndim > 1 else 0), {}


class Anchored(optim.Optimizer):
    elementwise = True

    def init_state(self, weight):
        return {"anchor": weight, "scale": 0.5}

    def update(self, weight, grad, state, lr, step):
        return (weight + state["anchor"]) / 2 - state["scale"] * grad, state | {"scale": state["scale"] / 2}


def linear_loss(shapes, dtype="float32"):
    """A loss whose gradient for each weight is the feed of that weight's name."""
    b = Builder()
    weights = {name: b.param(name, sample(*shape, seed=1), dtype) for name, shape in shapes.items()}
    return b, sum((w * b.input(f"d{name}", dtype, w.shape)).sum() for name, w in weights.items())


def gradients(shapes, seed, dtype="float32"):
    return {name: np.asarray(sample(*shape, seed=seed + 2), dtype) for name, shape in shapes.items()}


def feeds(grads):
    return {f"d{name}": grad for name, grad in grads.items()}


def assert_weights(b, expected, tolerance=2e-5):
    for name, array in b.get_weights().items():
        assert_allclose(array, expected.weights[name], rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("make", [Lamb, ClaimsTooMuch, DecaysMatrices, Anchored])
def test_small_and_large_weights_are_updated_one_by_one(make):
    shapes = SHAPES | {"large": (700, 1000)}
    b, loss = linear_loss(shapes)
    trainer, expected = Trainer(loss, make()), InNumPy(make(), b.get_weights())
    for seed in range(3):
        grads = gradients(shapes, seed)
        trainer.step(feeds(grads)), expected.step(grads)
    assert_weights(b, expected)


def test_only_elementwise_rules_are_packed():
    class Variant(optim.Adam):
        pass

    def blocks(rule):
        return len(Trainer(linear_loss(SHAPES)[1], rule)._runner.updated_weights())

    assert [blocks(rule) for rule in (optim.Adam(), Anchored(), Variant(), Lamb())] == [1, 1, 4, 4]


def test_accumulation_checkpoints_and_the_step_model(tmp_path):
    b, loss = linear_loss(SHAPES)
    trainer, expected = Trainer(loss, Lamb(), accumulate=2), InNumPy(Lamb(), b.get_weights())
    for seed in range(0, 6, 2):
        first, second = gradients(SHAPES, seed), gradients(SHAPES, seed + 1)
        trainer.step(feeds(first))
        trainer.save_checkpoint(tmp_path / "run")
        b, loss = linear_loss(SHAPES)
        trainer = Trainer(loss, Lamb(), accumulate=2)
        trainer.load_checkpoint(tmp_path / "run")
        plain = run_model(trainer.step_model(), trainer.state() | feeds(second))
        trainer.step(feeds(second)), expected.step({name: (first[name] + second[name]) / 2 for name in SHAPES})
        assert_allclose(plain["next.a"], expected.weights["a"], rtol=2e-5)
    assert_weights(b, expected)
    assert trainer.state()["optim.a.ratio"] == pytest.approx(expected.states["a"]["ratio"], rel=1e-4)


def test_master_weights():
    b, loss = linear_loss(SHAPES, "float16")
    trainer, expected = Trainer(loss, Lamb(1e-4)), InNumPy(Lamb(1e-4), b.get_weights())
    grads = gradients(SHAPES, 0, "float16")
    for _ in range(30):
        trainer.step(feeds(grads)), expected.step({name: grad.astype(float) for name, grad in grads.items()})
    assert_allclose(trainer.state()["optim.a.master"], expected.weights["a"], rtol=1e-5)
    assert_weights(b, expected, 1e-3)


def test_idle_weights_and_embeddings(b):
    tokens, use = b.input("tokens", "int64", ["N"]), b.input("use", "bool", [])
    rows, extra = nn.Embedding(2000, 400, name="words")(tokens).sum(), b.param("extra", [1.0, -2.0])
    trainer = Trainer(choose(b, use, lambda: rows + extra.sum(), lambda: rows), Lamb())
    expected = InNumPy(Lamb(), b.get_weights())
    for taken, ids in [(False, [3, 3, 1999]), (True, [0]), (False, [3]), (True, [1000, 0])]:
        table = np.zeros((2000, 400))
        np.add.at(table, ids, 1)
        trainer.step({"tokens": ids, "use": taken})
        expected.step({"words.weight": table} | ({"extra": np.ones(2)} if taken else {}))
    assert_weights(b, expected, 1e-4)


def test_groups_construct_the_optimizer_again():
    b, loss = linear_loss(SHAPES)
    trainer = Trainer(loss, Lamb(), params=["*", {"params": "b", "weight_decay": 3.0, "lr": 0.5}])
    expected, grads = InNumPy(Lamb(0.5, 3.0), b.get_weights()), gradients(SHAPES, 0)
    trainer.step(feeds(grads)), expected.step(grads)
    assert_allclose(b.get_weights()["b"], expected.weights["b"], rtol=1e-5)
    assert repr(Lamb()) == "Lamb(lr=0.05, weight_decay=0.1)"


def test_a_rule_cannot_hide_a_gradient_that_is_not_finite(b):
    w = b.param("w", [0.0, 1.0])
    trainer = Trainer(w.sqrt().sum(), optimizer(lambda w, g, *_: (w - g.clip(-1, 1), {}), elementwise=True))
    before = trainer.state()
    with pytest.raises(NonFiniteError):
        trainer.step({})
    assert_equal(trainer.state(), before)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (optimizer(lambda w, *_: w), "a dict of the new state"),
        (optimizer(lambda w, *_: (w.sum(), {})), r"Return a value of float32 \[2\]"),
        (optimizer(lambda w, *_: (w, {}), lambda: {"m": 0}), r"that of init_state: \['m'\]"),
        (optimizer(lambda w, *_: (w, {"m": w.sum()}), lambda: {"m": 0}), "for 'm'"),
        (optimizer(lambda w, *_: (w, {}), lambda: {"step": 0}), "counts the steps"),
        (optimizer(lambda w, *_: (w, {}), lambda: [0]), "Return a dict"),
        (Lamb(lr=-1), "lr is -1"),
    ],
)
def test_mistakes(b, rule, message):
    with pytest.raises(BuildError, match=message):
        Trainer(b.param("w", [1.0, 2.0]).sum(), rule)
