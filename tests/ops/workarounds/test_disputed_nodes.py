"""Nodes that the spec and onnxruntime read differently: what is built is right or refused, and files keep results."""

import numpy as np
import pytest
from helpers import run_model, sample
from numpy.testing import assert_allclose
from rule_cases.parsing import graph
from single_nodes import as_model

from builder import Builder, ConversionError

pytestmark = pytest.mark.filterwarnings("ignore::verify.PortabilityWarning")

ROW, POOL = (1, 1, 8), {"kernel_shape": [3], "strides": [2]}
NO_AXES, BACKWARDS = np.zeros(0, "int64"), [(4,), [-1], [2**63 - 1], [0], [-1]]
NOT_LARGER = {"keep_aspect_ratio_policy": "not_larger"}


def counting(shape):
    return np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape)


def build(op, inputs, attrs):
    b = Builder()
    x = b.input("x0", "float32", inputs[0])
    return b, x, b.emit(op, [x, *inputs[1:]], attrs)[0]


def assert_picks(b, x, y, expected):
    """`y` picks elements of a counting `x`, so its numbers also tell its gradient."""
    feeds, expected = {"x0": counting(x.shape)}, np.float32(expected)
    (gradient,) = b.grad(y.sum(), [x])
    outputs = {"y": y.ravel(), "shape": b.op.Shape(y + 1), "gradient": gradient}
    uses = np.bincount(expected.astype(int).ravel() - 1, minlength=feeds["x0"].size).reshape(x.shape)
    for found in (b.run([*outputs.values()], feeds), run_model(b.to_onnx(outputs), feeds).values()):
        for array, wanted in zip(found, (expected.ravel(), expected.shape, uses), strict=True):
            assert_allclose(array, wanted)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "expected"),
    [
        ("MaxPool", [(1, 1, 5)], {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1}, [[[1, 3, 5]]]),
        ("AveragePool", [(1, 1, 4)], {"kernel_shape": [1], "strides": [2], "ceil_mode": 1}, [[[1, 3]]]),
        ("MaxPool", [(1, 1, 7)], {**POOL, "auto_pad": "VALID", "ceil_mode": 1}, [[[3, 5, 7]]]),
        ("Squeeze", [(1, 2), NO_AXES], {}, [[1, 2]]),
        ("Resize", [(1, 4), None, None, [2]], {"axes": [-1], **NOT_LARGER}, [[1, 3]]),
        ("Einsum", [(2, 2)], {"equation": "bA"}, [[1, 3], [2, 4]]),
    ],
)
def test_values_sizes_and_gradients_agree(op, inputs, attrs, expected):
    assert_picks(*build(op, inputs, attrs), expected)


@pytest.mark.parametrize(("op", "share"), [("ReduceSum", 1), ("ReduceMean", 0.5)])
def test_an_axis_that_is_named_twice_is_reduced_once(op, share):
    b, x, y = build(op, [(2, 2), [1, -1]], {"keepdims": 0})
    (gradient,) = b.run(b.grad((y * [1, 2]).sum(), [x]), {"x0": counting(x.shape)})
    assert gradient.tolist() == [[share, share], [2 * share, 2 * share]]


@pytest.mark.parametrize("width", [10, 9])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_resized_size_is_the_kernels(mode, width):
    """0.7 as a float32 is a little less, so that inference makes 6 of 10."""
    inputs, attrs, feeds = [(1, 1, 10, width), None, [1, 1, 0.7, 0.7]], {"mode": mode}, {"x0": sample(1, 1, 10, width)}
    feeds["x0"] = feeds["x0"].astype("float32")
    b, _, y = build("Resize", inputs, attrs)
    found, shape = b.run([y, b.op.Shape(y + 1)], feeds)
    assert shape.tolist() == [1, 1, 7, int(width * 0.7)]
    assert_allclose(found, run_model(as_model("Resize", 21, inputs, attrs, 1), feeds)["y0"], atol=1e-6)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "words"),
    [
        ("MaxPool", [ROW], {**POOL, "auto_pad": "VALID", "ceil_mode": 1}, "Leave out auto_pad"),
        ("MaxPool", [(1, 1, 2)], POOL, "spans 3 of only 2"),
        ("MaxPool", [ROW], {**POOL, "ceil_mode": 2}, "ceil_mode=2"),
        ("ReduceSum", [(2, 2), [1]], {"keepdims": 2}, "keepdims=2"),
        ("Slice", BACKWARDS, {}, "End at -2147483648"),
        ("SplitToSequence", [(2, 2), 1], {"keepdims": 0}, "Leave out split"),
    ],
)
def test_an_unclear_node_is_refused(op, inputs, attrs, words):
    b, x, y = build(op, inputs, attrs)
    with pytest.raises(ConversionError, match=f"{op} at test_disputed_nodes.py.*{words}"):
        b.run(y, {"x0": counting(x.shape)})
    with pytest.raises(ConversionError, match=words):
        b.to_onnx({"y": y})


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "expected"),
    [
        ("MaxPool", [ROW], {**POOL, "auto_pad": "VALID", "ceil_mode": 1}, [[[3, 5, 7, 8]]]),
        ("MaxPool", [(1, 1, 2)], POOL, [[[2]]]),
        ("Slice", BACKWARDS, {}, [4, 3, 2, 1]),
        ("Squeeze", [(1, 2), NO_AXES], {}, [1, 2]),
    ],
)
def test_an_imported_node_keeps_its_result_on_onnxruntime(op, inputs, attrs, expected):
    model = as_model(op, 21, inputs, attrs, 1)
    assert run_model(model, {"x0": counting(inputs[0])})["y0"].tolist() == expected
    b = Builder.from_onnx(model)
    assert_picks(b, b.inputs["x0"], b.outputs["y0"], expected)


def test_a_loop_without_cond_may_not_stop_itself(b):
    body = graph("body (int64 i, bool c, float s) => (bool d, float t) { d = Not (c) t = Neg (s) }")
    x = b.input("x", "float32", [])
    assert b.run(b.op.Loop(np.array(2), np.array(True), x, body=body), {"x": 1}) == -1
    with pytest.raises(ConversionError, match="Pass a true cond"):
        b.run(b.op.Loop(np.array(2), None, x, body=body), {"x": 1})


@pytest.mark.parametrize(("op", "indices"), [("ScatterElements", [2, 0, -1]), ("ScatterND", [[2], [0], [2]])])
def test_an_overwritten_update_gets_no_gradient(b, op, indices):
    updates = b.input("updates", "float32", [3])
    (y,) = b.emit(op, [np.zeros(3, "float32"), b.input("indices", "int64", np.shape(indices)), updates])
    found, gradient = b.run([y, *b.grad((y * [1, 2, 3]).sum(), [updates])], {"updates": [5, 6, 7], "indices": indices})
    assert (found.tolist(), gradient.tolist()) == ([6, 0, 7], [0, 1, 3])
