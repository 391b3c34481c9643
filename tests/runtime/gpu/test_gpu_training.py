"""Training on WebGPU gives the CPU's numbers, and keeps its state on the device."""

import re

import numpy as np
import pytest
from custom_optimizers import Lamb
from gpu_models import MODELS, WEBGPU, branches, cnn, embedding, mlp
from helpers import ROOT
from numpy.testing import assert_allclose, assert_array_equal

from builder import Builder, FeedError, NonFiniteError, Trainer, optim
from builder._runtime.device import DeviceSession

pytestmark = pytest.mark.slow

SIZES = [4, 4, 4, 3, 4, 3]


def make(model, providers, optimizer=None, **options):
    b = Builder()
    loss, batch = model(b)
    # A large eps keeps Adam from magnifying the rounding in a gradient that should be zero.
    return b, Trainer(loss, optimizer or optim.Adam(0.01, eps=1e-3), providers=providers, **options), batch


def train(trainer, batch, sizes=SIZES):
    return [trainer.step(batch(rows, seed)) for seed, rows in enumerate(sizes)]


def assert_same_state(trainer, other):
    found, expected = trainer.state(), other.state()
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert_allclose(found[name], array, rtol=1e-3, atol=2e-5, strict=True, err_msg=name)


def assert_trains_as_on_the_cpu(model, optimizer=None, **options):
    (_, cpu, batch), (_, gpu, _) = (make(model, providers, optimizer, **options) for providers in (None, WEBGPU))
    assert_allclose(train(gpu, batch), train(cpu, batch), rtol=1e-4)
    assert_same_state(gpu, cpu)
    return cpu, gpu, batch


@pytest.mark.parametrize("model", MODELS)
def test_a_model_trains_and_evaluates_as_on_the_cpu(model):
    cpu, gpu, batch = assert_trains_as_on_the_cpu(model)
    assert gpu.providers == [*WEBGPU, "CPUExecutionProvider"]
    assert gpu.evaluate(batch(7), batch_size=4) == pytest.approx(cpu.evaluate(batch(7), batch_size=4), rel=1e-4)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (branches, {"accumulate": 2, "clip_norm": 0.5, "ema": 0.9}),
        (mlp, {"params": "linear_0.*", "schedule": lambda step: 1 / (1 + step)}),
        (embedding, {"optimizer": Lamb()}),
    ],
)
def test_options(model, options):
    assert_trains_as_on_the_cpu(model, **options)


def test_predictions():
    b, trainer, batch = make(embedding, WEBGPU)
    train(trainer, batch)
    y, feeds = b.op.Gather(b.params["embedding_0.weight"], b.inputs["x"]), {"x": batch(5)["x"]}
    assert_array_equal(trainer.predict(y, feeds, 2), b.get_weights()["embedding_0.weight"][feeds["x"]])


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}])
@pytest.mark.parametrize("model", [mlp, branches])
def test_weights_and_moments_stay_on_the_device(model, options, monkeypatch):
    _, trainer, batch = make(model, WEBGPU, **options)
    trainer.step(batch(4))
    runner = trainer._runner
    monkeypatch.delattr(DeviceSession, "upload")
    train(trainer, batch)
    values = runner._tables[trainer._state.fronts[0]]
    assert {value.device_name() for name, value in values.items() if re.search("(weight|bias|avg)$", name)} == {
        "webgpu"
    }


def test_weights_can_be_read_and_set_between_steps():
    trainers = []
    for providers in (None, WEBGPU):
        b, trainer, batch = make(mlp, providers, params="linear_0.*")
        for _ in range(3):
            train(trainer, batch, [4, 4])
            b.set_weights({name: array / 2 for name, array in b.get_weights().items()})
        trainers.append(trainer)
        train(trainer, batch, [4])
    assert_same_state(*trainers)


@pytest.mark.parametrize(
    ("model", "name", "bad", "error"),
    [
        (mlp, "x", np.nan, NonFiniteError),
        (mlp, "label", 3, FeedError),
        (embedding, "x", 7, FeedError),
        (embedding, "x", -1, FeedError),
        (embedding, "x", 2**32, FeedError),
    ],
)
def test_a_failed_step_loses_nothing(model, name, bad, error):
    (_, cpu, batch), (_, gpu, _) = make(model, None), make(model, WEBGPU)
    feeds = batch(4)
    feeds[name].flat[1] = bad
    for trainer in (cpu, gpu):
        train(trainer, batch, [4, 4])
        with pytest.raises(error):
            trainer.step(feeds)
        train(trainer, batch, [4, 4])
    assert_same_state(gpu, cpu)


def test_checkpoints_move_between_the_cpu_and_the_gpu(tmp_path):
    _, unbroken, batch = make(mlp, None)
    for providers in (WEBGPU, None, WEBGPU):
        _, trainer, _ = make(mlp, providers)
        trainer.load_checkpoint(tmp_path / "run.safetensors", missing_ok=True)
        assert_allclose(train(trainer, batch, [4, 4, 4]), train(unbroken, batch, [4, 4, 4]), rtol=1e-4)
        trainer.save_checkpoint(tmp_path / "run.safetensors")
    assert_same_state(trainer, unbroken)


def test_the_profile_shows_what_falls_back(b):
    x = b.input("x", "float32", [4])
    trainer = Trainer(b.op.Softsign(x * b.param("w", 1.0)).sum(), optim.SGD(), providers=WEBGPU)
    profile = trainer.profile({"x": np.ones(4)}, runs=1)
    assert any(re.fullmatch(r"Softsign at test_gpu_training.py:\d+", name) for name in profile.on_cpu)
    assert not any(name.startswith("Mul") for name in profile.on_cpu)
    assert "On the CPU" in repr(profile)


def test_the_layers_of_a_cnn_do_not_fall_back():
    _, trainer, batch = make(cnn, WEBGPU)
    ops = {name.split()[0] for name in trainer.profile(batch(4), runs=1).on_cpu}
    assert ops.isdisjoint({"Conv", "ConvTranspose", "MaxPool", "ScatterElements", "LogSoftmax", "Sum", "Size", "Gemm"})


def test_the_example_in_the_manual():
    names = {}
    for example in re.findall(r"```py\n(.*?)```", (ROOT / "docs/gpu.md").read_text(encoding="utf-8"), re.DOTALL):
        exec(example, names)
    assert names["history"]["loss"][-1] < names["history"]["loss"][0] / 10
