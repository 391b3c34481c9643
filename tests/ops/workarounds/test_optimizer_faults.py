"""What we run and write is right on onnxruntime with its optimizer on, and `verify.check` warns of the rest."""

import numpy as np
import onnxruntime
import pytest
from drawn_graphs import Drawing
from helpers import op_types, run_model, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from models import model_from
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator
from rule_cases.runtime import FAULTS, normalization

import builder
import verify
from builder import Builder, Trainer, optim


def on_onnxruntime(model, feeds, optimized=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()})


def assert_close(found, expected):
    for array, wanted in zip(found, expected, strict=True):
        assert_allclose(array, wanted, rtol=1e-3, atol=2e-3, strict=True)


def assert_right_on_every_route(model, feeds, expected):
    written, b = builder.simplify(model), Builder.from_onnx(model)
    assert_close(on_onnxruntime(written, feeds, optimized=False), expected)
    assert_close(on_onnxruntime(written, feeds), expected)
    assert_close(b.run(list(b.outputs.values()), {name: feeds[name] for name in b.inputs}), expected)


def runtime_rules(model):
    return {finding.rule for finding in verify.check(model) if finding.rule.startswith("runtime.")}


@pytest.mark.slow
@settings(max_examples=settings.default.max_examples * 8)
@given(st.integers(0, 2**32))
def test_drawn_graphs_give_numpys_results(seed):
    drawn = Drawing(seed)
    expected = [y.array for y in drawn.outputs]
    assert_right_on_every_route(drawn.model, drawn.feeds, expected)
    if not runtime_rules(drawn.model):
        assert_close(on_onnxruntime(drawn.model, drawn.feeds), expected)


@pytest.mark.parametrize(("rule", "shape", "body"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_each_pattern_is_reported_and_written_in_another_form(rule, shape, body):
    x = sample(*[4 if size == "N" else size for size in shape], dtype="float32") * 2
    sizes = ", ".join(map(str, shape))
    expected = ReferenceEvaluator(model_from(f"g (float[{sizes}] x) => (y) {body}", opset=21)).run(None, {"x": x})
    model = model_from(f"g (float[{sizes}] x) => (float[{', '.join('?' * expected[0].ndim)}] y) {body}", opset=21)
    assert runtime_rules(model) == {f"runtime.{rule}"}
    assert_right_on_every_route(model, {"x": x}, expected)
    written = builder.simplify(model)
    assert not runtime_rules(written)
    assert op_types(builder.simplify(written)) == op_types(written)


def test_a_true_layer_normalization_stays_as_it_is():
    model = model_from(f"g (float[3, 3] x) => (float[3, 3] y) {normalization()}", opset=21)
    assert not runtime_rules(model)
    assert op_types(builder.simplify(model)) == op_types(model)


@pytest.mark.parametrize("opset", [7, 13, 21])
@pytest.mark.parametrize("between", [lambda a: a, lambda a: abs(a) * 2])
def test_a_transposed_matrix_times_a_vector(b, opset, between):
    feeds = {"a": sample(2, 4, 3, dtype="float32"), "v": sample(4, dtype="float32")}
    y = between(b.input("a", "float32", ["N", 4, 3]).swapaxes(1, 2)) @ b.input("v", "float32", [4])
    expected = between(feeds["a"].swapaxes(1, 2)) @ feeds["v"]
    assert_close([b.run(y, feeds), run_model(b.to_onnx({"y": y}, opset), feeds)["y"]], [expected] * 2)
    loss = (y * b.param("w", 1.0)).sum()
    assert_allclose(Trainer(loss, optim.SGD()).step(feeds), expected.sum(), rtol=1e-5)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("y = my.F(a, v)", "t = Transpose(a)  y = MatMul(t, v)"),
        ("t = Transpose(a)  y = my.F(t, v)", "y = MatMul(a, v)"),
        ("t = my.F(a, v)  y = MatMul(t, v)", "y = Transpose(a)"),
    ],
)
def test_a_pattern_may_cross_a_local_function(outer, inner):
    text = f"""g (float[2, 3] a, float[2] v) => (float[3] y) {{ {outer} }}
        <domain: "my", opset_import: ["": 21]> F (a, v) => (y) {{ {inner} }}"""
    model = model_from(text, opset=21)
    b, feeds = Builder.from_onnx(model), {"a": sample(2, 3, dtype="float32"), "v": sample(2, dtype="float32")}
    assert runtime_rules(model) == {"runtime.transposed_vector_product"}
    assert_close([b.run(b.outputs["y"], feeds)], [feeds["a"].T @ feeds["v"]])
    assert_close(on_onnxruntime(builder.simplify(model), feeds), [feeds["a"].T @ feeds["v"]])


def test_a_quantization_leaves_an_earlier_output_alone(b):
    x = b.input("x", "float32", [2, 3]).relu()
    y = b.op.DequantizeLinear(b.op.QuantizeLinear(x.T, 0.5, np.uint8(3)), 0.5, np.uint8(3))
    data = abs(sample(2, 3, dtype="float32"))
    found = run_model(b.to_onnx({"kept": x, "y": y}), {"x": data})
    assert_close([found["kept"], found["y"]], [data, np.round(data.T * 2) / 2])


def test_a_product_and_its_transpose_are_both_outputs(b):
    x, data = b.input("x", "float32", [2, 3]), sample(2, 3, dtype="float32")
    product = b.op.Gemm(x.T, x * x)
    outputs, expected = {"product": product, "transposed": product.T}, data.T @ (data * data)
    for found in b.run(outputs, {"x": data}), run_model(b.to_onnx(outputs), {"x": data}):
        assert_close(found.values(), [expected, expected.T])


def test_a_barrier_keeps_omitted_inputs_in_their_places(b):
    x, zero = b.input("x", "float32", [4, 4]), np.int8(3)
    rounded = b.op.DequantizeLinear(b.op.QuantizeLinear(x, 0.25, zero), 0.25, zero)
    y, data = b.op.Slice(rounded, [1], [3], None, [1]), np.arange(16, dtype="float32").reshape(4, 4)
    assert_close([b.run(y, {"x": data}), run_model(b.to_onnx({"y": y}), {"x": data})["y"]], [data[1:3]] * 2)


def on_grid(x, scale=0.25):
    return x.builder.op.DequantizeLinear(x.builder.op.QuantizeLinear(x, scale, np.int8(0)), scale, np.int8(0))


def test_a_product_of_int8_values_takes_a_bias(b):
    data, weight = np.arange(12, dtype="float32").reshape(2, 2, 3), np.float32([[1, 2], [3, 4], [5, 6]])
    y = on_grid(b.input("x", "float32", data.shape)) @ weight + np.float32([1, 2])
    found = [b.run(y, {"x": data}), run_model(b.to_onnx({"y": y}), {"x": data})["y"]]
    assert_close(found, [data @ weight + np.float32([1, 2])] * 2)


def test_float_weights_stay_floats_before_a_pool_that_is_quantized(b):
    data, weight = np.float32([[[0, 0], [30, 20]]]), np.float32([[[100], [0.1]]])
    h = b.op.Conv(on_grid(b.input("x", "float32", data.shape)), weight, np.float32([0])).relu()
    y = on_grid(b.op.MaxPool(h, kernel_shape=[2]))
    assert_close([b.run(y, {"x": data}), run_model(b.to_onnx({"y": y}), {"x": data})["y"]], [np.float32([[[3]]])] * 2)


def test_positions_past_a_table_are_an_error(b):
    x = b.input("x", "float32", ["T"])
    y = b.op.Gather(np.float32([1, 2, 3]), b.op.Range(0, x.length(0), 1))
    with pytest.raises(builder.RunError, match="out of data bounds"):
        b.run(y, {"x": np.zeros(5)})


@pytest.mark.parametrize(("reduction", "expected"), [("add", 100_000), ("max", 1)])
def test_an_exported_scatter_keeps_every_update(b, reduction, expected):
    rows = b.input("rows", "int64", ["N", 1])
    y = b.op.ScatterND(np.zeros((2, 4), "f"), rows, b.input("x", "float32", ["N", 4]), reduction=reduction)
    model, feeds = b.to_onnx({"y": y}), {"rows": np.zeros((100_000, 1), "int64"), "x": np.ones((100_000, 4), "f")}
    assert "ScatterND" not in op_types(model)
    assert run_model(model, feeds, threads=2)["y"].tolist() == [[expected] * 4, [0] * 4]
