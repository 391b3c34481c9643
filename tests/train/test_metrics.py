"""The metrics of `evaluate` and `fit` are those of all the data, however it is cut."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from builder import FeedError, Trainer, losses, nn, optim

RNG = np.random.default_rng(0)
Z, CLASS_WEIGHTS = RNG.normal(size=(11, 3)), np.array([1.0, 2.0, 5.0])
LABELS = np.array([0, 2, 1, 1, -100, -100, -100, -100, 2, -100, 0])
DATA, KEPT = {"z": Z, "y": LABELS}, LABELS >= 0
SURPRISES = (np.log(np.exp(Z).sum(1)) - Z[range(11), LABELS * KEPT])[KEPT]
WEIGHTED = np.average(SURPRISES, weights=CLASS_WEIGHTS[LABELS[KEPT]])


def inputs(b, rows="N"):
    return b.input("z", "float64", [rows, 3]) * b.param("w", 1.0, "float64"), b.input("y", "int64", [rows])


def masked(z, y):
    mask = (y >= 0).astype("float64")
    return (z[:, 0] * mask).sum() / mask.sum()


def in_a_branch(b, z):
    with b.if_(b.params["w"] > 0) as cond:
        cond.yield_(z.sum())
    with cond.else_():
        cond.yield_(z.mean())
    return cond.result()


def joinable(b, z, y):
    """Each metric, with its value."""
    weight, predicted = b.constant(CLASS_WEIGHTS), z.argmax(1) == 0
    return {
        "ignored": (losses.cross_entropy(z, y), SURPRISES.mean()),
        "weighted": (losses.cross_entropy(z, y, weight=weight), WEIGHTED),
        "op": (b.op.SoftmaxCrossEntropyLoss(z, y, weight, ignore_index=-100), WEIGHTED),
        "nll": (b.op.NegativeLogLikelihoodLoss(z.log_softmax(1), y, ignore_index=-100), SURPRISES.mean()),
        "masked": (masked(z, y), Z[KEPT, 0].mean()),
        "selected": (b.op.Compress(z[:, 0], y >= 0).mean(), Z[KEPT, 0].mean()),
        "sum": ((z * z).sum(), (Z * Z).sum()),
        "by hand": (z.sum() / z.shape[0] / z.shape[1], Z.mean()),
        "penalized": (losses.cross_entropy(z, y, reduction="sum") + 3 * b.params["w"] ** 2, SURPRISES.sum() + 3),
        "two": (losses.cross_entropy(z, y) + (z * z).mean().sqrt(), SURPRISES.mean() + np.sqrt(np.mean(Z * Z))),
        "but one": (z.sum() / (z.shape[0] - 1), Z.sum() / 10),
        "twice": (z.sum(0).sum() / (y >= 0).astype("float64").sum(), Z.sum() / KEPT.sum()),
        "count": ((y >= 0).sum(), KEPT.sum()),
        "top": (z.max(), Z.max()),
        "precision": ((predicted & (y == 0)).sum() / predicted.sum(), np.mean(LABELS[Z.argmax(1) == 0] == 0)),
    }


def others(b, z, y):
    kept = z[y >= 0]
    return {
        "spread": (((z - z.mean(0)) ** 2).sum(), ((Z - Z.mean(0)) ** 2).sum()),
        "selected by hand": (kept.sum() / kept.length(0).astype("float64"), Z[KEPT].sum() / KEPT.sum()),
        "table": ((z * b.constant(Z)[b.op.Range(0, z.length(0), 1)]).sum(), (Z * Z).sum()),
        "std": (z.std(), Z.std()),
        "columns": (z.mean(0).max(), Z.mean(0).max()),
        "divided first": ((z / z.shape[0]).sum(), Z.sum() / 11),
        "softmax": (z.softmax(0).max(), (np.exp(Z) / np.exp(Z).sum(0)).max()),
        "first": (z[0, 0], Z[0, 0]),
        "places": ((z[:, 0] * b.op.Range(0, z.length(0), 1).astype("float64")).sum(), Z[:, 0] @ np.arange(11)),
        "branch": (in_a_branch(b, z), Z.sum()),
    }


def trainer_of(z, cases):
    metrics = {name: value for name, (value, _) in cases.items()}
    expected = {"loss": Z.mean()} | {name: number for name, (_, number) in cases.items()}
    return Trainer(z.mean(), optim.SGD(0.0), metrics=metrics), pytest.approx(expected, rel=1e-6)


def cut(size, data=DATA):
    return [
        {name: array[start : start + size] for name, array in data.items()} for start in range(0, len(data["y"]), size)
    ]


@pytest.mark.parametrize("make", [joinable, others])
def test_evaluate_does_not_depend_on_the_batches(b, make):
    z, y = inputs(b)
    trainer, expected = trainer_of(z, make(b, z, y))
    for size in (1, 4, None):
        assert trainer.evaluate(DATA, size) == expected
    assert trainer.evaluate(iter(cut(4))) == expected


def test_an_epoch_has_the_metrics_of_all_its_rows(b):
    z, y = inputs(b)
    trainer, expected = trainer_of(z, cases := joinable(b, z, y))
    for history in (trainer.fit(DATA, 1, 4), trainer.fit(DATA, 1, 4, shuffle=False), trainer.fit(cut(4))):
        assert {name: values[0] for name, values in history.items()} == expected
    assert list(trainer.metrics) == list(cases)


def test_an_epoch_averages_what_cannot_be_joined(b):
    z, _ = inputs(b)
    assert_allclose(Trainer((z / z.shape[0]).sum(), optim.SGD(0.0)).fit(DATA, 1, 4)["loss"], [Z.sum() / 11])


def test_batches_of_a_fixed_size(b):
    z, y = inputs(b, rows=2)
    metrics = {"mean": z.sum() / z.shape[0], "sum": z.sum()}
    trainer = Trainer(losses.cross_entropy(z, y), optim.SGD(0.0), metrics=metrics)
    data = {name: array[:10] for name, array in DATA.items()}
    expected = pytest.approx({"loss": SURPRISES[:-1].mean(), "mean": Z[:10].sum() / 10, "sum": Z[:10].sum()})
    assert trainer.evaluate(data, 2) == expected
    assert trainer.evaluate(cut(2, data)) == expected
    assert {name: values[0] for name, values in trainer.fit(data, 1, 2).items()} == expected


def test_totals_of_16_bit_floats_do_not_overflow(b):
    x, mask = b.input("x", "float16", ["N"]), b.input("mask", "float16", ["N"])
    trainer = Trainer((x * mask).sum() / mask.sum() * b.param("w", 1.0, "float16"), optim.SGD(0.0))
    data = {"x": np.full(140_000, 3), "mask": np.arange(140_000) % 2}
    assert [trainer.evaluate(data, 10_000)["loss"], *trainer.fit(data, 1, 10_000)["loss"]] == [3, 3]


def test_batches_of_different_lengths_weigh_their_elements(b):
    x, w = b.input("x", "float32", ["N", "T"]), b.param("w", 1.0)
    trainer = Trainer((x * w).mean(), optim.SGD(0.0), metrics={"by row": x.mean(1).mean()})
    batches = [{"x": [[1, 1, 1]]}, {"x": [[5]]}]
    assert trainer.evaluate(batches) == {"loss": 2, "by row": 3}
    assert trainer.fit(batches) == {"loss": [2], "by row": [3]}


def test_a_feed_that_differs_between_batches_keeps_to_its_own(b):
    x, count = b.input("x", "float32", ["N"]), b.input("count", "float32", [])
    trainer = Trainer((x * b.param("w", 1.0)).sum() / count, optim.SGD(0.0))
    batches = [{"x": [1, 1, 1], "count": 3}, {"x": [5], "count": 1}]
    assert [trainer.evaluate(batches)["loss"], *trainer.fit(batches)["loss"]] == [2, 2]


def test_predict_does_not_depend_on_the_batches(b):
    z, _ = inputs(b)
    centred, pairs = Trainer(z.mean(), optim.SGD()).predict([z - z.mean(0), z @ z.T], DATA, 4)
    assert_allclose(centred, Z - Z.mean(0))
    assert_allclose(pairs, Z @ Z.T)


def test_too_many_pairs_of_rows_are_refused(b):
    h = nn.Linear(2)(b.input("x", "float32", ["N", 2]))
    trainer, data = Trainer((h @ h.T).log_softmax(1).mean(), optim.SGD()), {"x": np.ones((9000, 2))}
    with pytest.raises(FeedError, match="list of batches"):
        trainer.fit(data, validation=data)
    assert trainer.state()["optim.step"] == 0
    assert trainer.evaluate([{"x": np.ones((4, 2))}] * 2)["loss"] == pytest.approx(-np.log(4))
