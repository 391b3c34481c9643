"""The profiler times the graph that `step` runs, and each slower path is logged with its reason."""

import logging

import numpy as np
import pytest
from mpi_jobs import launch, needs_mpi
from sessions import assert_profiles, loaded_models
from trainees import batch, classifier

from builder import Builder, NonFiniteError, Trainer, nn, optim


def ten_layers():
    h = Builder().input("x", "float32", ["N", 8])
    for _ in range(10):
        h = nn.Linear(8)(h).relu()
    return h.mean(), {"x": np.ones((4, 8))}


def conditional():
    return classifier()[2], batch(0)


def string_feed():
    b = Builder()
    return (b.param("w", 1.0) * b.input("x", "string", ["N"]).astype("float32")).sum(), {"x": ["1.5"]}


def empty_weight():
    b = Builder()
    return b.param("empty", np.zeros((0, 2), np.float32)).sum() + b.param("w", 1.0), {}


def old_opset():
    """The mask of Dropout ties the model to opset 11, which lacks the tuned form of an embedding's gradient."""
    b = Builder(opset=11)
    _, mask = b.op.Dropout(b.input("x", "float32", [2]), outputs=2)
    looked_up = nn.Embedding(100, 2)(b.input("ids", "int64", ["N"]))
    return looked_up.sum() + mask.astype("float32").sum(), {"x": [1, 2], "ids": [0, 7]}


def custom_gradient():
    b = Builder()
    w = b.param("w", [-1.0, 4.0])
    return b.custom_gradient(w * 1, [w], lambda g: 2 * g).relu().sum(), {}


def masked_infinity():
    return Builder().param("w", [-1.0, 4.0]).relu().sqrt().sum(), {}


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "builder")
    return caplog


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip_norm": 1.0}], ids=["default", "accumulating"])
@pytest.mark.parametrize("model", [ten_layers, conditional, string_feed, empty_weight, old_opset, custom_gradient])
def test_profile_times_the_graph_that_step_runs(model, options):
    loss, feeds = model()
    with loaded_models() as models:
        trainer = Trainer(loss, optim.Adam(), **options)
        trainer.step(feeds)
    assert len(models) == 1
    assert_profiles(trainer, feeds, models)


def test_profile_follows_a_step_that_was_compiled_again():
    with loaded_models() as models:
        trainer = Trainer(masked_infinity()[0], optim.SGD(), compile=False)
        trainer.step({})
    multiplying, _untuned, selecting = models
    assert multiplying != selecting
    assert_profiles(trainer, {}, [selecting])


def test_weights_in_one_block_split_its_update_by_size(b):
    h = nn.Linear(32, bias=False, name="small")(b.input("x", "float32", ["N", 64]))
    h = nn.Linear(256, bias=False, name="large")(h)
    times = Trainer((h * h).mean(), optim.Adam()).profile({"x": np.ones((4, 64))}).by_layer
    assert times["large"]["update"] == pytest.approx(4 * times["small"]["update"])
    assert times["small"]["update"] > 0


def test_the_pieces_of_a_large_weight_count_for_its_layer(b):
    h = nn.Linear(1024, bias=False, name="large")(b.input("x", "float32", ["N", 1024]))
    times = Trainer((h * h).mean(), optim.Adam()).profile({"x": np.ones((4, 1024))}).by_layer
    assert times["large"]["update"] > sum(phases["update"] for phases in times.values()) / 2


@pytest.mark.parametrize("model", [ten_layers, conditional])
def test_the_fast_path_logs_nothing(log, model):
    loss, feeds = model()
    Trainer(loss, optim.Adam()).step(feeds)
    assert log.messages == []


@pytest.mark.parametrize(
    ("model", "messages"),
    [
        (string_feed, ["copies its state at every run, because 'x' is string"]),
        (empty_weight, ["copies its state at every run, because 'empty' is empty"]),
        (old_opset, ["ScatterElements has no attribute 'reduction' at opset 11"]),
        (custom_gradient, ["Masks select gradients instead of multiplying them, because a custom gradient"]),
        (masked_infinity, ["A step is repeated on the untuned graph", "Masks select gradients"]),
    ],
)
def test_a_slower_path_is_logged_once(log, model, messages):
    loss, feeds = model()
    trainer = Trainer(loss, optim.SGD())
    for _ in range(2):
        trainer.step(feeds)
    trainer.profile(feeds, runs=1)
    for record, message in zip(log.records, messages, strict=True):
        assert (record.name, record.levelname) == ("builder.trainer", "INFO")
        assert message in record.getMessage()


def test_a_bad_batch_leaves_the_step_on_the_fast_path(log):
    loss, feeds = ten_layers()
    trainer = Trainer(loss, optim.SGD())
    with pytest.raises(NonFiniteError):
        trainer.step({"x": feeds["x"] * np.nan})
    trainer.step(feeds)
    (message,) = log.messages
    assert message.startswith("A step is repeated")


def test_a_provider_with_no_lowering_is_logged(log, monkeypatch):
    monkeypatch.setattr("builder._train.trainer.is_cpu", lambda providers: False)  # as with a GPU
    Trainer(ten_layers()[0], optim.SGD(), compile=False)
    (message,) = log.messages
    assert "not lowered" in message


def test_the_log_is_silent_by_default(caplog, capsys):
    Trainer(masked_infinity()[0], optim.SGD()).step({})
    assert (caplog.messages, capsys.readouterr().err) == ([], "")


@pytest.mark.slow
@needs_mpi
def test_a_data_parallel_step_is_profiled_and_logged(tmp_path):
    code, output = launch(tmp_path, program="mpi_compiler_programs.py")
    assert code == 0, output
