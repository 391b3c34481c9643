"""Checkpoints, and weights from other safetensors files."""

import itertools
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from trainees import DATA, batch, classifier, interrupt_at

from builder import Builder, CheckpointError, Trainer, nn, optim


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def make(seed=0, optimizer=optim.AdamW, **options):
    b, _, loss, accuracy = classifier(seed=seed)
    options = {"params": ["*.bias", {"params": "[hl]*.weight", "lr": 0.03}], "accumulate": 2} | options
    return b, Trainer(loss, optimizer(0.01), metrics={"accuracy": accuracy}, schedule=optim.Cosine(9), **options)


def everything(b, trainer):
    return b.get_weights() | trainer.state()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "options"),
    [(DATA, {"batch_size": 12, "validation": batch(0)}), ([batch(index) for index in range(4)], {})],
    ids=["arrays", "iterable"],
)
def test_a_resumed_run_is_the_unbroken_one(path, data, options):
    b, unbroken = make()
    snapshots = []

    def snapshot(*_):
        if path.exists():
            snapshots.append(path.read_bytes())

    history = unbroken.fit(data, 3, checkpoint=path, checkpoint_every=1, on_step=snapshot, **options)
    snapshot()
    # With another seed, nothing can be right by chance: not the frozen weights, the masks or the order.
    other, resumed = make(seed=1)
    assert len(snapshots) == 12
    for content in snapshots:
        path.write_bytes(content)
        resumed.load_checkpoint(path)
        assert resumed.fit(data, 3, **options) == history
        assert_equal(everything(other, resumed), everything(b, unbroken))


def test_what_a_fit_after_a_load_does(path, capsys):
    b, unbroken = make()
    history = unbroken.fit(DATA, 3)
    other, trainer = make()
    trainer.load_checkpoint(path, missing_ok=True)
    trainer.fit(DATA, 2, checkpoint=path)
    trainer.save_checkpoint(between := path.with_name("between"))

    trainer.load_checkpoint(path)
    assert trainer.fit(DATA, 2)["loss"] == history["loss"][:2]
    assert "ended with epoch 2" in capsys.readouterr().err
    for file, epochs, options, expected in [(path, 3, {}, 0), (path, 1, {"resume": False}, 2), (between, 1, {}, 2)]:
        trainer.load_checkpoint(file)
        assert trainer.fit(DATA, epochs, **options)["loss"] == history["loss"][expected:]
        assert_equal(everything(other, trainer), everything(b, unbroken))

    trainer.load_checkpoint(path)
    with pytest.raises(CheckpointError, match=r"'batch_size': 32.*'batch_size': 8.*resume=False"):
        trainer.fit(DATA, 3, batch_size=8)
    assert trainer.fit(DATA, 3) == history


def test_a_run_that_ran_out_of_patience_stays_stopped(b, path):
    trainer = Trainer(b.input("x", "float32", ["N"]).sum() + b.param("w", 0.0), optim.SGD(lr=0))
    history = trainer.fit({"x": [1]}, 9, patience=2, checkpoint=path, checkpoint_every=100)
    trainer.load_checkpoint(path)
    assert trainer.fit({"x": [1]}, 9, patience=2) == history == {"loss": [1, 1, 1]}
    assert trainer.state()["optim.step"] == 3


@pytest.mark.slow
def test_ctrl_c_anywhere_in_fit_leaves_a_run_that_resumes_exactly(b, path):
    x, w = b.input("x", "float32", ["N"]), b.param("w", 0.0)
    trainer = Trainer(((w - x) ** 2).mean(), optim.SGD(lr=0.1, momentum=0.5))
    data, start = {"x": [1, 2, 4]}, trainer.state()
    expected = trainer.fit(data, 2, 2), trainer.state()
    for count in itertools.count(0, 37):
        trainer.load_state(start)
        if not interrupt_at(count, lambda: trainer.fit(data, 2, 2, progress=False)):
            break
        trainer.save_checkpoint(path)
        trainer.load_checkpoint(path)
        with safe_open(path, "np") as file:
            finished = '"fit": null' in file.metadata()["onnxwright.run"] and trainer.state()["optim.step"]
        assert_equal((expected[0] if finished else trainer.fit(data, 2, 2), trainer.state()), expected)
    assert count > 1000


def test_accumulation_can_change_between_updates_only(path):
    (_, accumulating), (_, plain) = make(), make(accumulate=1)
    accumulating.step(batch(0))
    accumulating.save_checkpoint(path)
    with pytest.raises(CheckpointError, match=r"another trainer.*\.grad"):
        plain.load_checkpoint(path)
    accumulating.step(batch(1))
    expected = accumulating.state()
    accumulating.save_checkpoint(path)
    plain.load_checkpoint(path)
    plain.save_checkpoint(path)
    accumulating.step(batch(2))
    accumulating.load_checkpoint(path)
    assert_equal(accumulating.state(), expected)


def rewritten(path, **changes):
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    save_file(load_file(path), path, metadata | changes)


def other_model(path, **weights):
    b, _, loss, _ = classifier()
    for name, array in weights.items():
        b.param(name, array)
    Trainer(loss, optim.AdamW()).save_checkpoint(path)


@pytest.mark.slow
def test_a_file_that_does_not_fit_is_refused_and_changes_nothing(path):
    b, trainer = make()
    trainer.save_checkpoint(path)
    content = path.read_bytes()
    trainer.step(batch(0))
    before = everything(b, trainer)
    for spoil, message in [
        (lambda: path.write_bytes(content[:-1]), "cut short"),
        (lambda: path.write_bytes(content[:100]), "cut short"),
        (lambda: path.write_bytes(b""), "cut short"),
        (lambda: path.write_bytes(b"PK\x03\x04" + bytes(100)), r"\.pt or \.bin"),
        (lambda: path.write_bytes(content[:-900] + b"\1" * 900), "damaged"),
        (lambda: rewritten(path, **{"onnxwright.format": "3"}), "newer onnxwright"),
        (lambda: save_file(b.get_weights(), path), "load_weights"),
        (lambda: other_model(path, extra=1.0), r"another model: it also has \['extra'\]"),
        (lambda: other_model(path), r"another trainer: .*table\.weight"),
        (lambda: make(optimizer=optim.Adam)[1].save_checkpoint(path), "'Adam', not 'AdamW'"),
    ]:
        path.write_bytes(content)
        spoil()
        with pytest.raises(CheckpointError, match=message):
            trainer.load_checkpoint(path)
    with pytest.raises(FileNotFoundError, match="elsewhere"):
        trainer.load_checkpoint(path.with_name("elsewhere"))
    with pytest.raises(FileNotFoundError, match="elsewhere"):
        trainer.fit(DATA, checkpoint=path.with_name("elsewhere") / "run")
    assert_equal(everything(b, trainer), before)


@pytest.mark.parametrize(("shape", "dtype"), [([3], "float32"), ([1, 2], "float32"), ([2], "float64")])
def test_the_same_name_with_another_type_is_another_model(path, shape, dtype):
    Trainer(Builder().param("w", np.ones(shape, dtype)).sum(), optim.SGD()).save_checkpoint(path)
    with pytest.raises(CheckpointError, match=rf"'w' is {dtype} .* there, but float32 \[2\] here"):
        Trainer(Builder().param("w", [1.0, 2.0]).sum(), optim.SGD()).load_checkpoint(path)


def test_arrays_of_every_kind_come_back(b, path):
    dtypes = ["bool", "bfloat16", "float8_e4m3fn", "int4", "uint64", "complex128"]
    for dtype, shape in itertools.product(dtypes, [(), (0, 2), (2, 3)]):
        b.state(f"{dtype} {shape}", (np.arange(np.prod(shape)).reshape(shape) + 1).astype(dtype))
    trainer = Trainer(b.param("w", 1.0), optim.SGD())
    expected = b.get_weights()
    trainer.save_checkpoint(path)
    b.set_weights({name: np.zeros_like(array) for name, array in expected.items()})
    trainer.load_checkpoint(path)
    for name, array in b.get_weights().items():
        assert_array_equal(array, expected[name], strict=True)
    b.state("text", "a")
    with pytest.raises(CheckpointError, match=r"no strings.*'text'"):
        trainer.save_checkpoint(path)


def test_weights_alone_load_by_name(b, path):
    x = b.input("x", "float32", ["N", 2])
    trainer = Trainer(nn.Linear(1, name="fc")(nn.BatchNorm(affine=False, name="bn")(x)).sum(), optim.Adam())
    theirs = {name: np.full(array.shape, 1.5, "bfloat16") for name, array in b.get_weights().items()}
    save_file(theirs | {"bn.num_batches_tracked": np.array(7)}, path, {"format": "pt"})
    trainer.load_weights(path)
    loaded = b.get_weights()
    assert {(array.dtype.name, array.min(), array.max()) for array in loaded.values()} == {("float32", 1.5, 1.5)}

    for arrays, strict, message in [
        ({"fc.bias": np.zeros(1)}, True, r"'fc\.weight'.* are missing"),
        ({"fc.bias": np.zeros(1), "fc.weight": np.zeros((2, 1))}, False, r"'fc\.weight' has the shape \[2, 1\]"),
        ({"module.fc.bias": np.zeros(1)}, False, r"none of the model's weights: it has \['module"),
    ]:
        save_file(arrays, path)
        with pytest.raises(CheckpointError, match=message):
            trainer.load_weights(path, strict=strict)
    trainer.save_checkpoint(path)
    trainer.step({"x": [[1, 2], [3, 5]]})
    trainer.load_weights(path)
    assert_equal(b.get_weights(), loaded)
    assert trainer.state()["optim.step"] == 1


SAVER = """
import sys, numpy as np
from builder import Builder, Trainer, optim
trainer = Trainer(-Builder().param("w", np.zeros(2_000_000, "float32")).sum(), optim.SGD(lr=1), threads=1)
while True:
    trainer.step({})
    trainer.save_checkpoint(sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs POSIX signals")
def test_a_kill_during_a_save_leaves_the_previous_checkpoint(b, path):
    def is_saving():
        return path.exists() and len(os.listdir(path.parent)) > 1

    deadline = time.monotonic() + 120
    with subprocess.Popen([sys.executable, "-c", SAVER, path]) as process:
        try:
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.003)
                if is_saving():  # look again with the process held, so that the kill is certain to hit a save
                    process.send_signal(signal.SIGSTOP)
                    os.waitpid(process.pid, os.WUNTRACED)
                    if is_saving():
                        break
                    process.send_signal(signal.SIGCONT)
        finally:
            process.kill()
    assert is_saving()
    trainer = Trainer(-b.param("w", np.zeros(2_000_000, "float32")).sum(), optim.SGD(lr=1))
    trainer.load_checkpoint(path)
    state = trainer.state()
    assert state["w"].min() == state["w"].max() == state["optim.step"] > 0
