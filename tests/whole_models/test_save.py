"""`b.save`, and the commands that write a model."""

import os
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import op_types, run_model
from models import model_from

from builder import Builder, BuildError, Trainer, optim
from builder._cli import main

X = np.ones((1, 600), "float32")


def dense(fill):
    b = Builder()
    y = b.input("x", "float32", [1, 600]) @ b.param("w", np.full((600, 601), fill, "float32"))
    return b, {"y": y @ b.param("v", np.ones((601, 3), "float32")) / 600 / 601}


def answer(path):
    onnx.checker.check_model(path, full_check=True)
    return round(float(onnxruntime.InferenceSession(path).run(None, {"x": X})[0].mean()), 3)


@pytest.mark.parametrize(
    ("external", "files"), [(None, ["modèle 1.onnx"]), (True, ["modèle 1.onnx", "modèle 1.onnx.data"])]
)
def test_a_model_is_tuned_and_saved_over_itself(tmp_path, external, files):
    path, (b, outputs) = tmp_path / files[0], dense(1)
    b.save(path, outputs, external_data=external)
    tuned = Builder.from_onnx(path)
    assert answer(path) == 1
    Trainer(tuned.outputs["y"].mean(), optim.SGD(lr=3 * 601), params="v").step({"x": X})
    tuned.save(path, tuned.outputs, external_data=external)
    assert (sorted(os.listdir(tmp_path)), answer(path)) == (files, 0)
    tuned.set_weights({"v": np.full((601, 3), 2)}, strict=False)
    assert tuned.run(tuned.outputs["y"], {"x": X}) == pytest.approx(2)


def test_an_import_maps_a_data_file_and_copies_no_large_weight(tmp_path):
    b, outputs = dense(1)
    b.save(tmp_path / "m.onnx", outputs, external_data=True)
    Builder.from_onnx(tmp_path / "m.onnx")  # loads the modules, which would count as memory
    tracemalloc.start()
    try:
        Builder.from_onnx(tmp_path / "m.onnx")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < b.get_weights()["w"].nbytes / 4


@pytest.mark.parametrize("failing", range(4))
def test_the_path_holds_a_whole_model_wherever_a_save_fails(tmp_path, monkeypatch, failing):
    path, (old, outputs), (new, new_outputs) = tmp_path / "m.onnx", dense(1), dense(2)
    old.save(path, outputs, external_data=True)
    calls = iter(range(4))

    def sync(_):
        if next(calls) == failing:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(OSError, match="No space"):
        new.save(path, new_outputs, external_data=True)
    assert answer(path) == (1 if failing < 2 else 2)
    assert failing >= 2 or sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx.data"]


@pytest.mark.parametrize("link", ["m.onnx", "m.onnx.data"])
def test_weights_are_not_saved_through_a_link_into_another_folder(tmp_path, link):
    (tmp_path / "store").mkdir()
    (tmp_path / link).symlink_to(tmp_path / "store/blob")
    b, outputs = dense(1)
    with pytest.raises(BuildError, match="link into another folder"):
        b.save(tmp_path / "m.onnx", outputs, external_data=True)
    assert not os.listdir(tmp_path / "store")
    b.save(tmp_path / "m.onnx", outputs)
    assert answer(tmp_path / "m.onnx") == 1


def test_packed_weights_are_saved_outside(b, tmp_path):
    int4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    numbers = np.arange(2001) % 16 - 8
    y = b.op.DequantizeLinear(numbers.astype(int4), b.input("scale", "float32", []))
    b.save(tmp_path / "m.onnx", {"y": y}, external_data=True)
    assert run_model(onnx.load(tmp_path / "m.onnx"), {"scale": np.float32(1)})["y"].tolist() == numbers.tolist()


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "g (float[2,2] x) => (float[2,2] y, float d) { i = Identity(x) y = Mul(i, w) d = Det(x) }"
    onnx.save(model_from(text, w=np.float32([2, 3])), "in.onnx")
    return {"x": np.eye(2, dtype="float32")}


def test_the_commands(source):
    assert main(["simplify", "in.onnx", "-o", "simple.onnx"]) == 0
    assert op_types(onnx.load("simple.onnx")) == ["Mul", "Det"]
    assert main(["convert", "in.onnx", "--opset", "11", "-o", "in.onnx"]) == 0
    assert onnx.load("in.onnx").opset_import[0].version == 11
    assert main(["grad", "in.onnx", "--of", "y", "-o", "grad.onnx"]) == 0
    found = run_model(onnx.load("grad.onnx"), {**source, "grad_y": np.ones((2, 2), "float32")})
    assert (found["grad_x"].tolist(), found["grad_w"].tolist()) == ([[2, 3], [2, 3]], [1, 1])


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["convert", "in.onnx", "--opset", "9", "-o", "out.onnx"], 1, "Det"),
        (["grad", "in.onnx", "--wrt", "z", "-o", "out.onnx"], 1, "'z'"),
        (["simplify", "gone.onnx", "-o", "out.onnx"], 2, "does not exist"),
        (["simplify", "in.onnx", "-o", "gone/out.onnx"], 2, "gone/out.onnx"),
    ],
)
def test_a_failed_command_writes_nothing(source, capsys, arguments, status, words):
    assert main(arguments) == status
    assert words in capsys.readouterr().err
    assert os.listdir() == ["in.onnx"]
