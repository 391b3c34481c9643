"""Files as other tools save them import as a clean one does, and broken ones are refused as `verify` refuses them."""

import numpy as np
import onnx
import pytest
from helpers import run_model, sample
from models import model_from
from numpy.testing import assert_array_equal

import verify
from builder import Builder, Trainer, optim

X = sample(5, 3, dtype="float32")
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def clean():
    """Its nodes have no names, and it has no value_info."""
    text = "g (float[N,3] x) => (float[N,3] y) { h = MatMul(x, w) y = Tanh(h) }"
    return model_from(text, opset=8, w=sample(3, 3, dtype="float32"))


def list_the_weight(model):
    model.ir_version = 3
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [3, 3]))


def spell_the_domain(model):
    for entry in (*model.opset_import, *model.graph.node):
        entry.domain = "ai.onnx"


def write_minus_one(model):
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.shape.dim[0].dim_value = -1


def put_the_data_outside(model):
    onnx.external_data_helper.convert_model_to_external_data(model, location="weights.bin", size_threshold=0)


def tuned(source):
    b = Builder.from_onnx(source)
    Trainer(b.outputs["y"].sum(), optim.SGD(lr=0.1)).step({"x": X})
    return run_model(b.to_onnx(b.outputs), {"x": X})["y"]


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize(
    ("name", "change"),
    [
        *(("m.onnx", change) for change in (list_the_weight, spell_the_domain, write_minus_one)),
        ("mon modèle.onnx", put_the_data_outside),
        *((name, lambda model: None) for name in ("m.json", "m.textproto", "m.onnxtxt")),
    ],
)
def test_an_ordinary_file_trains_as_a_clean_one(tmp_path, name, change):
    change(model := clean())
    onnx.save(model, tmp_path / name)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert_array_equal(tuned(tmp_path / name), tuned(clean()))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def link_out(path):
    path.symlink_to(path.rename(path.parent.parent / path.name))


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("m.onnx", lambda path: path.write_bytes(b""), "is empty"),
        ("m.onnx", lambda path: path.write_bytes(path.read_bytes()[:50]), "truncated"),
        ("m.onnx", lambda path: path.write_text("hello, world"), "not an ONNX model"),
        ("m.onnx", lambda path: path.write_bytes(POINTER), "Git LFS pointer"),
        ("weights.bin", lambda path: path.write_bytes(POINTER), "Git LFS pointer"),
        ("weights.bin", lambda path: path.write_bytes(b"123"), "truncated"),
        ("weights.bin", lambda path: path.unlink(), "is missing"),
        ("weights.bin", link_out, "outside the model's folder"),
    ],
)
def test_a_broken_file_gets_the_checks_one_line(tmp_path, name, damage, words):
    (folder := tmp_path / "model").mkdir()
    put_the_data_outside(model := clean())
    onnx.save(model, folder / "m.onnx")
    damage(folder / name)
    with pytest.raises(verify.ModelFileError, match=words) as imported:
        Builder.from_onnx(folder / "m.onnx")
    with pytest.raises(verify.ModelFileError) as checked:
        verify.check(folder / "m.onnx")
    assert str(imported.value) == str(checked.value)
    assert str(imported.value).isprintable()


def test_control_characters_in_names_stay_out_of_errors():
    model = clean()
    model.graph.node[0].name = model.graph.node[0].input[1] = "\x1b[2J"
    with pytest.raises(verify.VerifyError, match=r"graph\.undefined") as caught:
        Builder.from_onnx(model)
    assert "\x1b" not in str(caught.value)


def test_large_external_weights_stay_on_disk(tmp_path):
    text = "g (float[N,1024] x) => (float[N,1024] y) { y = MatMul(x, w) }"
    put_the_data_outside(model := model_from(text, w=np.zeros((1024, 1024), "float32")))
    onnx.save(model, tmp_path / "m.onnx")
    b = Builder.from_onnx(tmp_path / "m.onnx")
    with (tmp_path / "weights.bin").open("r+b") as file:
        file.write(np.float32(7).tobytes())
    assert b.get_weights()["w"][0, 0] == 7
