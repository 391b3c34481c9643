"""Large integer weights, which stay packed and out of the sessions' protobufs, and files in Hugging Face's cache."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import run_model, sample
from models import model_from
from numpy.testing import assert_allclose, assert_array_equal
from sessions import loaded_models

import builder
import verify
from builder import Builder, BuildError, Trainer, optim

WIDTH = 513  # odd, so that the last byte of a packed tensor is half empty
Q = np.random.default_rng(0).integers(0, 8, (WIDTH, WIDTH))
X = sample(4, WIDTH, dtype="float32")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def quantized(dtype):
    text = f"""g (float[N,{WIDTH}] x) => (float[N,{WIDTH}] y) <float s={{0.01}}> {{
        h = Add(x, bias)  w = DequantizeLinear(q, s)  y = MatMul(h, w) }}"""
    return model_from(text, q=Q.astype(dtype), bias=np.zeros(WIDTH, "float32"))


@pytest.mark.parametrize("dtype", ["int8", "int4", "uint4"])
@pytest.mark.parametrize("external", [False, True])
def test_weights_beyond_the_limit_of_protobuf_run_train_and_save(dtype, external, monkeypatch):
    onnx.save(quantized(dtype), "m.onnx", save_as_external_data=external, location="weights")
    monkeypatch.setattr("builder._onnx.writer.MAX_WEIGHT_BYTES", 10_000)
    b, w = Builder.from_onnx("m.onnx"), Q / 100
    y = b.outputs["y"]
    with loaded_models() as models:
        assert_allclose(b.run(y, {"x": X}), X @ w, atol=1e-4)
        trainer = Trainer(y.sum(), optim.SGD(1e-3))
        trainer.step({"x": X})
    assert max(model.ByteSize() for model in models) < 10_000
    assert_allclose(b.get_weights()["bias"], -4e-3 * w.sum(1), rtol=1e-4)

    with pytest.raises(BuildError, match=r"b\.save"):
        b.to_onnx(b.outputs)
    b.save("m.onnx", b.outputs, external_data=True)
    (saved,) = (tensor for tensor in onnx.load("m.onnx").graph.initializer if tensor.name == "q")
    assert_array_equal(onnx.numpy_helper.to_array(saved), Q.astype(dtype), strict=True)
    assert_allclose(trainer.step({"x": X}), ((X - 4e-3 * w.sum(1)) @ w).sum(), rtol=1e-4)


def test_4_bit_weights_are_never_unpacked_in_python():
    text = "g (float[1,2048] x) => (float[1,2048] y) <float s={1}> { w = DequantizeLinear(q, s)  y = MatMul(x, w) }"
    model = model_from(text)
    model.graph.initializer.add(name="q", data_type=onnx.TensorProto.INT4, dims=[2048] * 2, raw_data=b"\x21" * 2**21)
    onnx.save(model, "m.onnx", save_as_external_data=True)
    tracemalloc.start()
    try:
        b = Builder.from_onnx("m.onnx")
        y = b.run(b.outputs["y"], {"x": np.ones((1, 2048))})
        b.save("copy.onnx", b.outputs, external_data=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert y.tolist() == [[2048, 4096] * 1024]
    assert peak < 2**21


def test_packed_weights_export_and_convert():
    model = quantized("int4")
    assert Builder.from_onnx(model).values["q"].dtype.name == "int4"
    (kept,) = (tensor for tensor in builder.simplify(model).graph.initializer if tensor.name == "q")
    assert kept.raw_data == next(tensor for tensor in model.graph.initializer if tensor.name == "q").raw_data
    assert_allclose(run_model(builder.convert(model, 23), {"x": X})["y"], X @ Q / 100, atol=0.1)


def test_a_weight_that_a_kernel_packs_can_have_other_readers():
    packed, scales = np.uint8(Q[:256, :128] * 17).reshape(256, 8, 16), np.full(256 * 8, 0.01, "float32")
    text = """g (float[N,256] x) => (float[N,256] y, float[256,8,16] z) {
        y = com.microsoft.MatMulNBits<K=256, N=256, bits=4, block_size=32>(x, q, s)  z = Cast<to=1>(q) }"""
    b = Builder.from_onnx(model_from(text, q=packed, s=scales))
    y, z = b.run(list(b.outputs.values()), {"x": X[:, :256]})
    assert_allclose(y, X[:, :256] @ (Q[:256, :128].repeat(2, 1).T - 8) / 100, atol=1e-4)
    assert_array_equal(z, packed)


def test_the_optimizer_of_onnxruntime_changes_no_constant(b):
    kernel = sample(32, 32, 3, 3, dtype="float32")
    w = b.constant(kernel)
    y = b.op.Conv(b.input("x", "float32", [1, 32, 3, 3]), w) * np.full((32, 1, 1), 2, "float32")
    assert_allclose(b.run(y, {"x": np.ones((1, 32, 3, 3))}).ravel(), 2 * kernel.sum((1, 2, 3)), atol=1e-4)
    assert_array_equal(b.run(w, {}), kernel)


def test_weights_from_a_data_file_train_on_the_fast_path(caplog):
    onnx.save(quantized("int8"), "m.onnx", save_as_external_data=True)
    caplog.set_level("DEBUG")
    Trainer(Builder.from_onnx("m.onnx").outputs["y"].sum(), optim.SGD(1e-3)).step({"x": X})
    assert not caplog.records


@pytest.fixture
def cached():
    blobs, snapshot = Path("hub/models--a--b/blobs"), Path("hub/models--a--b/snapshots/main/onnx")
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    onnx.save(quantized("int8"), "model.onnx", save_as_external_data=True, location="model.onnx.data")
    for blob, name in enumerate(["model.onnx", "model.onnx.data"]):
        os.rename(name, blobs / str(blob))
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    return snapshot / "model.onnx"


def test_a_cached_model_opens_and_no_save_damages_the_cache(cached):
    contents = {file: file.read_bytes() for file in Path("hub").rglob("*") if file.is_file()}
    assert verify.check(cached) == []
    b = Builder.from_onnx(cached)
    trainer = Trainer(b.outputs["y"].sum(), optim.SGD())
    for save in (lambda path: b.save(path, b.outputs), trainer.save_checkpoint):
        for path in (cached, cached.resolve(), f"{cached}.data"):
            with pytest.raises(PermissionError, match="Hugging Face's cache"):
                save(path)
    for _ in range(2):
        b.save(cached.with_name("tuned.onnx"), b.outputs, external_data=True)
    assert all(file.read_bytes() == content for file, content in contents.items())
    for path in (cached, cached.with_name("tuned.onnx")):
        b = Builder.from_onnx(path)
        assert_allclose(b.run(b.outputs["y"], {"x": X}), X @ Q / 100, atol=1e-4)


def test_a_data_file_must_lie_where_the_model_does(cached):
    data = Path(f"{cached}.data")
    data.resolve().rename("hub/elsewhere")
    data.unlink()
    data.symlink_to(Path("hub/elsewhere").resolve())
    for read in (verify.check, Builder.from_onnx):
        with pytest.raises(verify.ModelFileError, match="outside the model's folder"):
            read(cached)


def test_a_link_to_a_model_finds_the_data_beside_the_model():
    os.mkdir("real")
    onnx.save(quantized("int8"), "real/m.onnx", save_as_external_data=True, location="weights")
    os.mkdir("links")
    os.symlink("../real/m.onnx", "links/latest.onnx")
    b = Builder.from_onnx("links/latest.onnx")
    assert_allclose(b.run(b.outputs["y"], {"x": X}), X @ Q / 100, atol=1e-4)
