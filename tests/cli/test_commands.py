"""`onnxwright convert`, `simplify` and `grad` on the files that users have."""

import os
from pathlib import Path

import onnx
import pytest
from helpers import run_model, sample
from models import model_from
from numpy.testing import assert_allclose

from builder._cli import main

X, W = sample(2, 40, dtype="float32"), sample(40, 40, dtype="float32")
pytestmark = pytest.mark.parametrize(
    "command", [["convert", "--opset", "13"], ["simplify"], ["grad"]], ids=lambda c: c[0]
)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return model_from("g (float[N,40] x) => (float[N,40] y) { h = MatMul(x, w) y = Identity(h) }", 9, w=W)


def as_ir_3(model):
    model.ir_version = 3
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, W.shape))


def with_long_domain(model):
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"


def with_negative_dims(model):
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.shape.dim[0].dim_value = -1


@pytest.mark.parametrize(
    ("name", "change", "external"),
    [
        ("mon modèle.onnx", None, False),
        ("m.onnx", None, True),
        ("m.textproto", None, False),
        ("m.json", None, False),
        ("m.onnx", as_ir_3, False),
        ("m.onnx", with_long_domain, False),
        ("m.onnx", with_negative_dims, False),
    ],
)
def test_an_ordinary_file_to_another_folder_and_over_itself(model, command, name, change, external):
    if change:
        change(model)
    onnx.save(model, name, save_as_external_data=external, location="weights.bin")
    os.mkdir("other")
    for output in ("other/out.onnx", name):
        assert main([*command, name, "-o", output]) == 0
        found = run_model(onnx.load(output), {"x": X, "grad_y": X})
        assert_allclose(found["y"], X @ W, atol=1e-5)
        if command == ["grad"]:
            assert_allclose(found["grad_x"], X @ W.T, atol=1e-5)
            assert_allclose(found["grad_w"], X.T @ X, atol=1e-5)


def with_data_at(model, location):
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


BROKEN = {
    "empty": lambda model: b"",
    "truncated": lambda model: model.SerializeToString()[:500],
    "not an ONNX": lambda model: b"\x89PNG\r\n\x1a\n" + bytes(range(256)),
    "Git LFS": lambda model: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "gone.bin": lambda model: with_data_at(model, "gone.bin"),
    "outside": lambda model: with_data_at(model, "../w.bin"),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_file_gets_one_line_and_changes_nothing(model, command, capsys, cause):
    Path("m.onnx").write_bytes(BROKEN[cause](model))
    Path("out.onnx").write_bytes(b"old")
    assert main([*command, "m.onnx", "-o", "out.onnx"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert (sorted(os.listdir()), Path("out.onnx").read_bytes()) == (["m.onnx", "out.onnx"], b"old")


def test_a_full_disk_leaves_the_old_file(model, command, capsys, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    onnx.save(model, "m.onnx")
    monkeypatch.setattr(os, "fsync", fail)
    assert main([*command, "m.onnx", "-o", "m.onnx"]) == 2
    assert "No space left" in capsys.readouterr().err
    assert (os.listdir(), onnx.load("m.onnx")) == (["m.onnx"], model)


def test_a_folder_is_no_output(model, command, capsys):
    onnx.save(model, "m.onnx")
    os.mkdir("out")
    assert main([*command, "m.onnx", "-o", "out"]) == 2
    assert "directory" in capsys.readouterr().err
    assert (sorted(os.listdir()), os.listdir("out")) == (["m.onnx", "out"], [])
