"""Which tensors of an imported model train, and in which mode."""

import re

import numpy as np
import onnx
import pytest
from helpers import run_model, sample
from imported import X, again, assert_same_results
from models import model_from
from numpy.testing import assert_allclose
from onnxruntime import quantization

import builder
from builder import Builder, BuildError, Trainer, optim


def test_weights_are_params_but_statistics_and_settings_are_not(normalized):
    b = Builder.from_onnx(normalized)
    assert set(b.params) == {"w", "scale", "bias"}
    trainer = Trainer(b.outputs["y"].mean(), optim.SGD(lr=1))
    trainer.step({"x": X})
    changed = {name for name, array in b.get_weights().items() if name != "w" and array.tolist() != [1, 2]}
    assert changed == {"scale", "bias"}


@pytest.mark.parametrize("rewrite", [builder.simplify, lambda model: builder.convert(model, 13)])
def test_cleaning_and_converting_keep_the_roles(normalized, rewrite, b):
    imported = Builder.from_onnx(rewrite(normalized))
    assert set(imported.params) == {"w", "scale", "bias"}
    assert set(imported.get_weights()) == {"w", "scale", "bias", "mean", "var"}
    y = b.input("x", "float32", [2]) * b.param("gain", 2.0) + b.constant([1.0, 2.0]) + b.state("shift", [3.0, 4.0])
    imported = Builder.from_onnx(rewrite(b.to_onnx({"y": y})))
    assert (list(imported.params), set(imported.get_weights())) == (["gain"], {"gain", "shift"})


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Mul(k, k) h = Resize(x, , s)",
        "d = Shape(x) f = Cast<to = 1>(d) m = Mul(f, k) l = Floor(m) s = Cast<to = 7>(l) h = Resize(x, , , s)",
        "c = Greater(x, k) h = Where(c, x, x)",
        "h = Add(x, lowest)",
        "h = Add(x, infinite)",
        "q = com.microsoft.QuantizeLinear<axis = 2>(x, k) h = com.microsoft.DequantizeLinear<axis = 2>(q, k)",
    ],
)
def test_what_only_configures_an_op_is_no_param(nodes):
    arrays = {"k": [1, 1, 1], "lowest": [0, 0, np.finfo("float32").min], "infinite": [0, -np.inf, 0]}
    used = {name: np.float32(array) for name, array in arrays.items() if re.search(rf"\b{name}\b", nodes)}
    model = model_from(f"g (float[N,2,3] x) => (float[?,?,?] y) {{ {nodes} y = Mul(h, w) }}", w=X[0], **used)
    assert list(Builder.from_onnx(model).params) == ["w"]


def test_the_scales_of_onnxruntimes_quantizer_are_no_params(tmp_path):
    text = "g (float[N,2,3] x) => (float[N,2,3] y) { h = MatMul(x, w) y = Add(h, bias) }"
    model = model_from(text, w=sample(3, 3, dtype="float32"), bias=X[0, 0])
    quantization.quantize_dynamic(model, tmp_path / "q.onnx", per_channel=True)
    assert list(Builder.from_onnx(tmp_path / "q.onnx").params) == ["bias"]
    assert_same_results(onnx.load(tmp_path / "q.onnx"), again(tmp_path / "q.onnx"), {"x": X})


def test_the_weights_behind_an_argmax_are_params():
    text = "g (float[N,2,3] x) => (int64[N,1,3] y) { h = Mul(x, w) a = Add(h, bias) y = ArgMax<axis = 1>(a) }"
    assert list(Builder.from_onnx(model_from(text, w=X[0], bias=X[1])).params) == ["w", "bias"]


@pytest.mark.parametrize("op", ["Sign", "my.Sign"])
def test_an_op_with_no_gradient_reads_the_weight_as_it_is_trained(op):
    text = f"""g (float[1] x) => (float[1] y) <float[1] w = {{1}}> {{ s = {op}(w) h = Mul(x, w) y = Add(h, s) }}
    <domain: "my", opset_import: ["" : 21]>
    Sign (x) => (y) {{ y = Sign(x) }}"""
    b = Builder.from_onnx(model_from(text))
    Trainer(b.outputs["y"].sum(), optim.SGD(lr=3)).step({"x": [1]})
    assert b.run(b.outputs["y"], {"x": [1]}) == -2 - 1


def test_constant_nodes_are_trained_if_named():
    text = """g (float[2] x, bool c) => (float[2] y) {
        w = Constant<value = float[2] {1, 2}>() shape = Constant<value_ints = [2]>() r = Reshape(x, shape) h = Mul(r, w)
        y = If(c) <then_branch = a () => (t) { v = Constant<value = float[2] {3, 4}>() t = Add(h, v) },
                   else_branch = b () => (e) { e = Neg(h) }> }"""
    assert not Builder.from_onnx(model_from(text)).params
    b = Builder.from_onnx(model_from(text, count=np.int64([1])), params="*")
    Trainer(b.outputs["y"].sum(), optim.SGD(lr=1)).step({"x": [5, 6], "c": True})
    assert {name: array.tolist() for name, array in b.get_weights().items()} == {"w": [-4, -4], "v": [2, 3]}


def test_a_file_in_training_mode_stays_in_it():
    text = """g (float[N,2,3] x) => (float[N,2,3] y, float[N,2,3] d) <float half = {0.5}, bool on = {1}> {
        y, new_mean, new_var = BatchNormalization<training_mode = 1>(x, scale, bias, mean, var)
        d = Dropout(x, half, on)
    }"""
    model = model_from(text, **{name: np.float32([1, 2]) for name in ("scale", "bias", "mean", "var")})
    b, x = Builder.from_onnx(model), sample(50, 2, 3, dtype="float32")
    standard = (x - x.mean((0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + 1e-5)
    for found in (b.run(b.outputs, {"x": x}), run_model(b.to_onnx(b.outputs), {"x": x})):
        assert_allclose(found["y"], (standard + 1) * [[1], [2]], atol=1e-5)
        assert 0.3 < (found["d"] == 0).mean() < 0.7


def test_a_scalar_is_trained_only_if_named(normalized):
    assert "half" in Builder.from_onnx(normalized, params="ha*").params
    with pytest.raises(BuildError, match="'whole' in params="):
        Builder.from_onnx(normalized, params=["whole"])


def test_modes_switch_only_if_asked(normalized):
    kept, switched = Builder.from_onnx(normalized), Builder.from_onnx(normalized, switch_modes=True)
    assert_allclose(kept.run(kept.outputs["y"], {"x": X}, True), run_model(normalized, {"x": X})["y"], rtol=1e-6)
    assert_same_results(normalized, switched.to_onnx(switched.outputs), {"x": X})
    assert 0.2 < (switched.run(switched.outputs["y"], {"x": X}, training=True) == 0).mean() < 0.8
    batch_mean = switched.run(switched.values["c"], {"x": X}).mean((0, 2))
    Trainer(switched.outputs["y"].mean(), optim.SGD()).step({"x": X})
    assert_allclose(switched.get_weights()["mean"], 0.9 * np.array([1, 2]) + 0.1 * batch_mean, rtol=1e-5)


@pytest.mark.parametrize("variance", ["scale", "copy"])
def test_tensors_that_an_exporter_merged_train_apart(variance):
    text = f"""g (float[N,2,3] x) => (float[N,2,3] y) <float[2] scale = {{1, 1}}, float[2] zero = {{0, 0}}> {{
        copy = Identity(scale)
        bias = Identity(zero)
        y = BatchNormalization(x, scale, bias, zero, {variance})
    }}"""
    b = Builder.from_onnx(model_from(text))
    Trainer((b.outputs["y"] ** 2 + b.outputs["y"]).sum(), optim.SGD(lr=0.1)).step({"x": X})
    weights = b.get_weights()
    assert "zero" not in b.params
    expected = X / np.sqrt(1 + 1e-5) * weights["scale"][:, None] + weights["bias"][:, None]
    assert_allclose(b.run(b.outputs["y"], {"x": X}), expected, rtol=1e-5)


def test_our_own_export_keeps_its_roles(b):
    x = b.input("x", "float32", [2])
    y = x * b.param("gain", 2.0) + b.constant([1.0, 2.0]) + b.state("shift", [3.0, 4.0])
    imported = Builder.from_onnx(b.to_onnx({"y": y}))
    assert (list(imported.params), set(imported.get_weights())) == (["gain"], {"gain", "shift"})
