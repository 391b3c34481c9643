"""Training, evaluating and predicting with models that use vmap."""

import numpy as np
import pytest
from helpers import choose, sample
from numpy.testing import assert_allclose, assert_array_equal

from builder import Builder, Trainer, losses, nn, optim
from builder._runtime.folding import fold
from builder._train.loop.plan import InferencePlan

DATA = {"x": sample(20, 4, dtype="float32"), "label": np.arange(20) % 4}


def split(b, layer, x):
    logits = layer(x)
    return choose(b, logits.max() > 0.4, lambda: logits, lambda: choose(b, x[0] > 0, lambda: layer(logits), lambda: x))


def trips(b, layer, x):
    with b.loop(3, while_=x[0] > 0, carry=[x]) as loop:
        h = layer(loop.carried[0])
        loop.yield_(h, while_=h[0] > 0)
    return loop.result()


def masked(b, layer, x):
    return layer(x * x[x > 0].sum())


def padded(b, layer, x):
    return layer(x.pad([1, 1], x[0]))


def slope(b, layer, x):
    return b.grad(split(b, layer, x).tanh().sum(), [x])[0]


def trained(function, mapped):
    b, layer = Builder(), nn.Linear(4)
    x = b.input("x", "float32", ["N", 4])
    rows = (function(b, layer, x[at]) for at in range(5))
    logits = (
        b.vmap(lambda row: function(b, layer, row))(x) if mapped else b.op.Concat(*(row[None] for row in rows), axis=0)
    )
    loss = losses.cross_entropy(logits, b.input("label", "int64", ["N"]))
    return b, logits, loss, Trainer(loss, optim.Adam(lr=0.05))


@pytest.mark.parametrize("function", [split, trips, masked, padded, slope])
def test_fit_evaluate_and_predict(function):
    (b, logits, loss, trainer), (twin, _, _, by_row) = trained(function, True), trained(function, False)
    trainer.fit(DATA, batch_size=5, shuffle=False)
    for start in range(0, 20, 5):
        by_row.step({name: array[start : start + 5] for name, array in DATA.items()})
    for name, array in twin.get_weights().items():
        assert_allclose(b.get_weights()[name], array, atol=1e-5)

    assert trainer.evaluate(DATA, batch_size=7)["loss"] == pytest.approx(b.run(loss, DATA), rel=1e-5)
    assert_allclose(trainer.predict(logits, {"x": DATA["x"]}, batch_size=7), b.run(logits, DATA), atol=1e-6)
    outputs = fold(b._graph, [logits], training=False).outputs
    assert InferencePlan(outputs, {"x": 0}).rows.keys() == set(outputs)  # so no run needs all rows at once


def test_rows_that_read_each_other_are_not_cut_apart(b):
    x = b.input("x", "float32", ["N", 4])
    y = b.vmap(lambda row: row * x[x > row[0]].sum())(x)
    trainer = Trainer((y * b.param("w", 1.0)).mean(), optim.SGD(lr=0.1))
    found = trainer.evaluate({"x": DATA["x"]}, batch_size=7, rows="N")["loss"]
    assert found == pytest.approx(b.run(y, {"x": DATA["x"]}).mean(), rel=1e-5)


def test_the_weights_of_a_branch_with_no_rows_are_idle(b):
    rare, usual = nn.Linear(1, name="rare"), nn.Linear(1, name="usual")
    y = b.vmap(lambda row: choose(b, row[0] > 5, lambda: rare(row), lambda: usual(row)))(
        b.input("x", "float32", ["N", 2])
    )
    trainer, before = Trainer(y.mean(), optim.AdamW(weight_decay=0.5)), b.get_weights()
    trainer.step({"x": [[1, 2], [3, 4]]})
    assert_array_equal(b.get_weights()["rare.weight"], before["rare.weight"])
    trainer.step({"x": [[9, 2], [3, 4]]})
    assert [trainer.state()[f"optim.{name}.weight.step"] for name in ("rare", "usual")] == [1, 2]
