"""`fit`, `evaluate` and `predict`."""

import io
import itertools
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from trainees import DATA, classifier, interrupt_at

from builder import BuildError, FeedError, Trainer, losses, optim
from builder._train.loop import progress


def recorder(b, rows="N"):
    """A trainer whose loss is `scale` times the batch's mean, the rows of its batches, and a `fit` that notes them."""
    x, scale = b.input("x", "float32", [rows]), b.input("scale", "float32", [])
    trainer = Trainer(x.mean() * scale + 0 * b.param("w", 0.0), optim.SGD(), metrics={"rows": x, "top": x.max()})
    seen = []

    def fit(data, **options):
        return trainer.fit(data, on_step=lambda *_: seen.append(trainer.metrics["rows"].tolist()), **options)

    return trainer, seen, fit


def test_fit_shuffles_and_keeps_the_short_batch(b):
    _, seen, fit = recorder(b)
    history = fit({"x": range(10), "scale": 2}, epochs=2, batch_size=4)
    assert [len(rows) for rows in seen] == [4, 4, 2] * 2
    first, second = np.hstack(seen).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert list(range(10)) != first != second
    assert list(history) == ["loss", "top"]
    assert_allclose(history["loss"], [9, 9])
    fit({"x": range(3), "scale": 2}, batch_size=2, shuffle=False)
    assert seen[-2:] == [[0, 1], [2]]


def test_epochs_between_two_updates_are_shuffled_differently(b):
    x, seen = b.input("x", "float32", ["N"]), []
    trainer = Trainer(x.sum() * b.param("w", 0.0), optim.SGD(), metrics={"rows": x}, accumulate=3)
    trainer.fit({"x": range(20)}, epochs=3, on_step=lambda *_: seen.append(tuple(trainer.metrics["rows"])))
    assert len(set(seen)) == 3


def test_fit_takes_iterables_of_batches(b):
    _, seen, fit = recorder(b)
    batches = [{"x": [1, 2, 3], "scale": 1}, {"x": [6], "scale": 1}]
    assert fit(batches, epochs=2)["loss"] == [3, 3]
    assert fit(feeds for feeds in batches)["loss"] == [3]
    assert seen == [[1, 2, 3], [6]] * 3


def test_fit_reads_only_a_batch_of_a_mapped_file(b, tmp_path):
    x = b.input("x", "float32", ["N", 1000])
    trainer = Trainer(x.mean() * b.param("w", 1.0), optim.SGD(lr=0))
    np.save(tmp_path / "x.npy", np.ones((1000, 1000)))
    data = {"x": np.load(tmp_path / "x.npy", mmap_mode="r")}
    tracemalloc.start()
    history = trainer.fit(data, batch_size=20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert history["loss"] == [1]
    assert peak < data["x"].nbytes / 8


def test_a_feed_with_no_rows_goes_whole_into_every_batch(b):
    x, table = b.input("x", "int64", ["N"]), b.input("table", "float32", [3])
    trainer = Trainer(table[x].mean() * b.param("w", 1.0), optim.SGD(lr=0))
    assert trainer.fit({"x": [0, 1, 2, 2], "table": [0, 4, 8]}, batch_size=2)["loss"] == [5]


def test_fit_refuses_bad_arguments_before_its_first_step(b):
    _, seen, fit = recorder(b, rows=4)
    good = {"x": range(4), "scale": 1}
    for data, options, message in [
        ({"x": range(10), "scale": 1}, {"batch_size": 4}, "batch of 2 of the 10 rows"),
        ({"x": [], "scale": 1}, {}, "at least one"),
        ({"x": range(4)}, {}, "'scale' has no feed"),
        (good, {"batch_size": 0}, "batch_size is 0"),
        (good, {"validation": {"x": range(4)}}, "'scale' has no feed"),
        (good, {"patience": 0}, "patience is 0"),
        (good, {"on_epoch": [print]}, "on_epoch is"),
        (np.zeros(4), {}, "dict of input names"),
        ([(np.zeros(4), 1)], {}, "dict of input names"),
        ((np.zeros(4), np.zeros(4)), {"batch_size": 4}, "dict of input names"),
        (good, {"validation": (np.zeros(4), np.zeros(4))}, "dict of input names"),
        (good, {"validation": [{"x": range(4)}]}, "'scale' has no feed"),
        ([], {}, "no batch"),
        ([good], {"batch_size": 4}, "Leave out batch_size"),
        (iter([good]), {"epochs": 2}, "only once"),
        (good, {"epochs": 2, "validation": iter([good])}, "only once"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(data, **options)
    assert seen == []


def test_validation_is_in_inference_mode_and_leaves_the_run_as_it_was():
    (b, logits, loss, accuracy), plain = classifier(), Trainer(classifier()[2], optim.Adam(0.01))
    trainer = Trainer(loss, optim.Adam(0.01), metrics={"accuracy": accuracy, "logits": logits})
    held_out = {name: array[:10] for name, array in DATA.items()}
    history = trainer.fit(DATA, epochs=2, batch_size=8, validation=held_out)
    assert history["loss"] == plain.fit(DATA, epochs=2, batch_size=8)["loss"]

    parts = [{name: array[rows] for name, array in held_out.items()} for rows in (slice(8), slice(8, 10))]
    expected = np.average([b.run([loss, accuracy], part) for part in parts], axis=0, weights=[8, 2])
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert_allclose([history["val_loss"][-1], history["val_accuracy"][-1]], expected, rtol=1e-6)
    assert trainer.evaluate(parts) == {name: history[f"val_{name}"][-1] for name in ("loss", "accuracy")}
    predicted = trainer.predict({"z": logits}, {"ids": held_out["ids"]}, batch_size=8)
    assert_array_equal(predicted["z"], np.concatenate([b.run(logits, part) for part in parts]))
    with pytest.raises(FeedError, match=r"Use b\.run"):
        trainer.predict(loss, DATA)
    assert_equal(trainer.state(), plain.state())


def test_a_metric_cannot_take_a_validation_name(b):
    x = b.input("x", "float32", ["N"])
    trainer = Trainer(x.sum() * b.param("w", 1.0), optim.SGD(), metrics={"val_loss": x.sum()})
    with pytest.raises(BuildError, match="Rename the metric"):
        trainer.fit({"x": [1]}, validation={"x": [1]})


def test_patience_stops_a_run_whose_validation_loss_has_turned(b):
    target = b.input("target", "float32", ["N"])
    trainer = Trainer(losses.mse_loss(b.param("w", 0.0) + 0 * target, target), optim.SGD(lr=0.25))
    history = trainer.fit({"target": [8]}, epochs=50, validation={"target": [6]}, patience=2)
    assert history["val_loss"] == [4, 0, 1, 2.25]  # w is 4, 6, 7 and 7.5


def test_callbacks_see_the_metrics_and_can_stop_the_run(b):
    trainer, calls = recorder(b)[0], []
    options = {"epochs": 9, "batch_size": 1, "shuffle": False}
    history = trainer.fit(
        {"x": [1, 3], "scale": 2},
        on_step=lambda step, logs: calls.append((step, logs["loss"])) or 1,
        on_epoch=lambda epoch, logs: calls.append((epoch, logs)) or epoch == 2,
        **options,
    )
    means = {"loss": 4, "top": 3}
    assert calls == [(1, 2), (2, 6), (1, means), (3, 2), (4, 6), (2, means)]
    assert history == {"loss": [4, 4], "top": [3, 3]}
    assert trainer.fit({"x": [1, 3], "scale": 2}, on_step=lambda step, _: step == 3, **options)["loss"] == [4]
    assert trainer.state()["optim.step"] == 7


@pytest.mark.slow
def test_the_history_plots_itself(b):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    history = recorder(b)[0].fit({"x": [3], "scale": 1}, epochs=2, validation={"x": [5], "scale": 1})
    ax = history.plot(ax=figure.subplots())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["loss", "val_loss"]
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[1, 3], [2, 3]], [[1, 5], [2, 5]]]
    with pytest.raises(ValueError, match=r"Choose from .*top"):
        history.plot("accuracy")


@pytest.mark.parametrize(("terminal", "wanted"), [(True, True), (True, False), (False, True)])
def test_only_a_terminal_shows_a_bar(b, monkeypatch, capsys, terminal, wanted):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    recorder(b)[0].fit({"x": [3], "scale": 1}, epochs=2, progress=wanted)
    assert "epoch 2/2  loss 3" in stream.getvalue() if terminal and wanted else stream.getvalue() == ""
    assert capsys.readouterr().out == ""


def test_a_log_file_gets_a_line_now_and_then(b, monkeypatch, capsys):
    monkeypatch.setattr(progress, "monotonic", itertools.count(step=6).__next__)
    recorder(b)[0].fit({"x": [3] * 4, "scale": 1}, batch_size=1)
    assert [" ".join(line.split()) for line in capsys.readouterr().err.splitlines()] == [
        "epoch 1/1 loss 3 step 2/4, 0:00:12 left",
        "epoch 1/1 loss 3 step 4/4, 0:00:00 left",
    ]


@pytest.mark.slow
def test_ctrl_c_at_any_bytecode_leaves_a_whole_number_of_steps(b):
    w, seen = b.param("w", 0.0), b.state("seen", 0)
    b.assign(seen, seen + 1)
    trainer = Trainer(-w, optim.SGD(lr=1), metrics={"seen": seen})
    trainer.step({})
    for count in itertools.count():
        if not interrupt_at(count, lambda: trainer.step({})):
            break
        state = trainer.state()
        assert state["w"] == state["seen"] == state["optim.step"] == trainer.metrics["seen"]
    assert count > 100
