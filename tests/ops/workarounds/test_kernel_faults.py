"""Single kernels of onnxruntime that lose digits, drop a NaN or end the process give NumPy's results, or an error."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import op_types, run_model, sample
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from models import model_from
from numpy.testing import assert_allclose, assert_equal

import builder
from builder import Builder, FeedError, Trainer, nn, optim

LOWEST = np.iinfo("int64").min


def both_routes(b, y, feeds, opset=None):
    return b.run(y, feeds), run_model(b.to_onnx({"y": y}, opset), feeds)["y"]


@pytest.mark.parametrize(
    ("dtype", "tolerance", "opset"), [("float32", 1e-5, 7), ("float32", 1e-5, 21), ("float64", 1e-12, 21)]
)
def test_sigmoid_is_accurate_in_its_tails(b, dtype, tolerance, opset):
    data = np.r_[np.linspace(-80, 100, 1801), -np.inf, np.inf, np.nan].astype(dtype)
    for found in both_routes(b, b.input("x", dtype, ["N"]).sigmoid(), {"x": data}, opset):
        assert_allclose(found, 1 / (1 + np.exp(-data.astype("float64"))), rtol=tolerance)
        assert np.nanmax(found) == 1


def test_gradients_keep_the_tails_also_after_an_export(b):
    x, data = b.input("x", "float32", ["N"]), np.float32([-60, -20, -16, -1, 0, 5, 50, 1e30])
    sigmoid = 1 / (1 + np.exp(-data.astype("float64")))
    assert_allclose(b.run(b.grad(x.softplus(), x)[0], {"x": data}), sigmoid, rtol=1e-5)
    again = Builder.from_onnx(b.to_onnx({"y": x.sigmoid()}))
    found = again.run(again.grad(again.outputs["y"].log(), again.inputs["x"])[0], {"x": data})
    assert_allclose(found, 1 - sigmoid, atol=1e-6)


def test_a_step_follows_the_tail_of_a_sigmoid(b):
    trainer = Trainer(-b.param("w", -20.0).sigmoid().log(), optim.SGD(1.0))
    assert_allclose([trainer.step({}), b.get_weights()["w"]], [20, -19], rtol=1e-6)


def test_tanh_stays_within_its_limits(b):
    data = np.linspace(-10, 10, 20_001, dtype="float32")
    for found in both_routes(b, b.input("x", "float32", ["N"]).tanh(), {"x": data}):
        assert abs(found).max() == 1
        assert_allclose(found, np.tanh(data), atol=1e-6)


def test_an_imported_sigmoid_is_exported_as_it_came_and_run_accurately():
    model = model_from("g (float[1] x) => (float[1] y) { y = Sigmoid(x) }")
    b = Builder.from_onnx(model)
    assert op_types(builder.simplify(model)) == ["Sigmoid"]
    assert_allclose(b.run(b.outputs["y"], {"x": [-20]}), np.exp(-20), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_extremes_keep_a_nan_at_any_place(b, name, dtype, axis):
    data = sample(22, 20, dtype=dtype)
    data[range(19), range(19)] = np.nan
    data[20, 19], data[21, 19], data[21, 0] = np.inf, -np.inf, np.inf
    for found in both_routes(b, getattr(b.input("x", dtype, ["N", 20]), name)(axis), {"x": data}):
        assert_equal(found, getattr(data, name)(axis))


def test_the_mean_of_nothing_is_nan(b):
    x = b.input("x", "float32", ["N", 2])
    for y in x.mean(), x.mean(0), x[x > 0].mean():
        assert all(np.isnan(found).all() for found in both_routes(b, y, {"x": np.zeros((0, 2), "f")}))


def test_long_float32_sums_do_not_drift(b):
    x, data = b.input("x", "float32", ["N", "M"]), np.full((2048, 4096), 0.1, "float32")
    for found in both_routes(b, x.mean(), {"x": data}):
        assert_allclose(found, 0.1, rtol=1e-4)
    assert_allclose(b.run(x.ravel().sum(), {"x": data}), data.sum(dtype="float64"), rtol=1e-6)


@pytest.mark.slow
@given(arrays("int64", (3, 4)), st.sampled_from([None, 0, 1]), st.sampled_from([7, 21]))
def test_int64_sums_are_exact(data, axis, opset):
    b = Builder()
    for found in both_routes(b, b.input("x", "int64", ["N", 4]).sum(axis), {"x": data}, opset):
        assert_equal(found, data.sum(axis))


def test_int64_powers_are_exact(b):
    feeds = {"x": np.int64([3, -3, 2**60 + 1, -1, 0, 7, 2]), "n": np.int64([39, 39, 1, 2**60 + 1, 0, 22, 62])}
    x, n = b.input("x", "int64", ["N"]), b.input("n", "int64", ["N"])
    for y, expected in (x**n, feeds["x"] ** feeds["n"]), (x**39, feeds["x"] ** 39), (x**0, np.ones(7)):
        for found in both_routes(b, y, feeds):
            assert_equal(found, expected)


def test_an_int64_product_is_exact_or_refused(b):
    y = b.input("x", "int64", ["N"]).prod()
    assert b.run(y, {"x": [2**26 + 1, 2**26 + 1]}) == (2**26 + 1) ** 2
    with pytest.raises(FeedError, match=r"2\*\*53"):
        b.run(y, {"x": [2**30 + 1, 2**30 + 1]})


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_lowest_integer_divided_by_minus_one_wraps_around(b, dtype):
    low = np.iinfo(dtype).min
    feeds = {"a": np.array([low, low, -7, 7], dtype), "d": np.array([-1, 2, -1, -2], dtype)}
    a, d = b.input("a", dtype, [4]), b.input("d", dtype, [4])
    for y, last in (b.op.Div(a, d), -3), (a // d, -4):
        for found in both_routes(b, y, feeds):
            assert found.tolist() == [low, low // 2, 7, last]


def branching_on(nodes):
    return f"""g (float[1] x) => (float[1] y) {{ {nodes}  p = Cast<to = 9>(d)  y = If(p) <
        then_branch = t () => (float[1] u) {{ u = Neg(x) }}, else_branch = e () => (float[1] v) {{ v = Abs(x) }}> }}"""


def test_a_condition_with_an_overflowing_division_is_folded():
    text = branching_on(f"a = Constant<value_int = {LOWEST}>()  m = Constant<value_int = -1>()  d = Div(a, m)")
    assert op_types(builder.simplify(model_from(text))) == ["Neg"]


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Constant<value_ints = [400000, 400000]>()  c = ConstantOfShape(s)",
        "f = Constant<value_floats = [25.0]>()  e = Cosh(f)  s = Cast<to = 7>(e)  c = ConstantOfShape(s)",
    ],
)
def test_a_condition_that_takes_much_memory_is_left_to_the_runtime(nodes, monkeypatch):
    monkeypatch.setattr("onnxruntime.InferenceSession", lambda *_, **__: sys.exit("It was computed."))
    model = model_from(branching_on(f"{nodes}  d = ReduceSum<keepdims = 0>(c)"))
    assert "If" in op_types(builder.simplify(model))


EMPTY_RECURRENCES = """
import numpy as np
from builder import Builder, FeedError

for op, gates in ("GRU", 3), ("LSTM", 4):
    b = Builder()
    w, r = np.ones((1, 3 * gates, 2), "f"), np.ones((1, 3 * gates, 3), "f")
    (y,) = b.emit(op, [b.input("x", "float32", ["T", "N", 2]), w, r], {"hidden_size": 3})
    imported = Builder.from_onnx(b.to_onnx({"y": y}))
    for each, value in (b, y), (imported, imported.outputs["y"]):
        for shape in (4, 0, 2), (0, 2, 2):
            try:
                each.run(value, {"x": np.zeros(shape)})
            except Exception as error:
                print(type(error).__name__)
"""


@pytest.mark.slow
def test_raw_recurrences_refuse_an_empty_input():
    done = subprocess.run([sys.executable, "-c", EMPTY_RECURRENCES], capture_output=True, text=True, check=True)
    assert done.stdout.split() == (["FeedError"] * 2 + ["RunError"] * 2) * 2


def test_an_elman_network_takes_no_rows(b):
    y, h = nn.RNN(3, batch_first=True)(b.input("x", "float32", ["N", "T", 2]))
    assert [array.shape for array in b.run([y, h], {"x": np.zeros((0, 4, 2))})] == [(0, 4, 3), (1, 0, 3)]


def test_an_imported_node_gains_no_assertion_in_an_export():
    text = "g (float[N, 2, H] x) => (float[N, 2, H] y) <float[2] s = {1, 1}> { y = InstanceNormalization(x, s, s) }"
    b = Builder.from_onnx(model_from(text))
    assert op_types(b.to_onnx(b.outputs)) == ["InstanceNormalization"]
    with pytest.raises(FeedError, match="empty"):
        b.run(b.outputs["y"], {"x": np.zeros((1, 2, 0))})
