"""compile=True changes a trainer's speed, and its numbers only by rounding."""

import numpy as np
import pytest
from helpers import all_nodes, sample
from numpy.testing import assert_allclose, assert_equal
from trainees import batch, classifier

from builder import Builder, NonFiniteError, RunError, Trainer, losses, nn, optim
from builder._cpu.native import fusion

pytestmark = pytest.mark.usefixtures("kernel_cache")


def assert_same_state(found, expected):
    assert found.state().keys() == expected.state().keys()
    for name, array in expected.state().items():
        assert_allclose(found.state()[name], array, rtol=1e-3, atol=1e-5, strict=True, err_msg=name)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip_norm": 0.5}])
def test_steps_and_checkpoints_are_those_of_the_plain_trainer(options, tmp_path):
    def trainer(compile):
        return Trainer(classifier()[2], optim.SGD(0.1, momentum=0.9, weight_decay=0.1), compile=compile, **options)

    plain, compiled, resumed = trainer(False), trainer(True), trainer(False)
    for index in range(10):
        assert compiled.step(batch(index)) == pytest.approx(plain.step(batch(index)), rel=1e-4)
    assert_same_state(compiled, plain)
    compiled.save_checkpoint(tmp_path / "run.safetensors")
    resumed.load_checkpoint(tmp_path / "run.safetensors")
    assert_equal(resumed.state(), compiled.state())
    assert {node.domain for node in all_nodes(compiled.step_model().graph)} == {""}
    assert any(op.startswith("Fused") and op[5:].isdigit() for op in compiled.profile(batch(0), runs=1).by_op)


def sequence_model(**options):
    b = Builder()
    x = b.input("x", "float32", ["N", "T", 32])
    h = nn.LayerNorm()(x + nn.MultiheadAttention(2, batch_first=True)(x)[0])
    h, _ = nn.LSTM(16, batch_first=True)(nn.Dropout(0.1)(nn.Linear(64)(h).gelu()))
    return Trainer(losses.mse_loss(nn.Linear(32)(h), x), optim.AdamW(1e-3, eps=1e-4), **options)


def test_attention_and_a_recurrence_on_symbolic_sizes():
    plain, compiled = sequence_model(), sequence_model(compile=True)
    for shape in [(2, 5), (1, 1), (7, 3)]:
        feeds = {"x": sample(*shape, 32, dtype="float32")}
        assert compiled.step(feeds) == pytest.approx(plain.step(feeds), rel=1e-5)
    assert_same_state(compiled, plain)


def test_the_kernels_give_the_same_bits_on_any_number_of_threads():
    """The model has no matrix product, which onnxruntime rounds differently for each number of threads."""
    states = []
    for threads in (1, 2, 5):
        x = Builder().input("x", "float32", ["N", 300])
        y = nn.BatchNorm()(nn.Dropout(0.1)(nn.LayerNorm()(x).gelu()))
        trainer = Trainer(losses.mse_loss(y, x), optim.Adam(), threads=threads, compile=True, clip_norm=0.01)
        trainer.fit({"x": sample(3000, 300, dtype="float32")}, batch_size=1000, progress=False)
        states.append(trainer.state())
    assert_equal(states[1:], states[:1] * 2)


def test_a_step_that_is_not_finite_changes_nothing_and_a_mask_still_stops_infinities(b):
    w, x = b.param("w", [-1.0, 4.0]), b.input("x", "float32", [2])
    trainer = Trainer((w * x).relu().sqrt().sum(), optim.SGD(1), compile=True)
    for bad in (np.nan, np.inf):
        with pytest.raises(NonFiniteError):
            trainer.step({"x": [1, bad]})
    assert trainer.step({"x": [1, 1]}) == 2
    assert b.get_weights()["w"].tolist() == [-1, 3.75]


def test_no_name_enters_the_source_and_the_library_is_cached(kernel_cache, monkeypatch):
    sources, build = [], fusion.shared_library
    monkeypatch.setattr(fusion, "shared_library", lambda source: sources.append(source) or build(source))
    listings = []
    for name in ("secret", "other_secret"):
        b = Builder()
        x = b.input(f'{name} x"); */', "float32", [f"{name}_rows", 3])
        Trainer(((x * b.param(name, [1.0, 2, 3]) + 7) ** 2).sum(), optim.SGD(), compile=True)
        listings.append({path: path.stat().st_mtime_ns for path in kernel_cache.rglob("*.so")})
    assert "secret" not in sources[0]
    assert sources[0] == sources[1]
    assert listings[0] == listings[1] != {}


@pytest.mark.parametrize("command", ["no-such-compiler", "false"])
def test_a_missing_compiler_is_named(b, monkeypatch, command):
    monkeypatch.setenv("CC", command)
    with pytest.raises(RunError, match=f"needs a C compiler, but '{command}' failed. Install GCC or Clang"):
        Trainer(b.param("w", 1.0) * 2, optim.SGD(), compile=True)


def test_a_fused_update_counts_for_its_layer_in_a_profile(b):
    h = nn.Linear(8, bias=False, name="only")(b.input("x", "float32", ["N", 8]))
    profile = Trainer((h * h).mean(), optim.Adam(), compile=True).profile({"x": np.ones((4, 8))}, runs=1)
    assert profile.by_layer["only"]["update"] > 0
