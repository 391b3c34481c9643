"""`b.to_onnx`, and conversion between opsets."""

import numpy as np
import onnx
import pytest
from helpers import all_nodes, here, op_types, run_model, sample
from models import model_from
from numpy.testing import assert_allclose

from builder import Builder, BuildError, ConversionError

DATA = sample(2, 3, 4, dtype="float32")


@pytest.mark.parametrize(("opset", "ir"), [(7, 4), (13, 7), (17, 8), (18, 8), (21, 10)])
def test_the_lowest_ir_version_that_fits(opset, ir):
    b = Builder(opset=opset)
    model = b.to_onnx({"y": b.input("x", "float32", [1]) + 1})
    assert (model.ir_version, [(o.domain, o.version) for o in model.opset_import]) == (ir, [("", opset)])


def test_the_interface(b):
    _, x, z = (b.input(name, "float32", ["N", None]) for name in ("unused", "x", "z"))
    w = b.param("w", [2.0])
    y = z * w + x
    model = b.to_onnx({"y": y, "again": y, "x": x, "w": y * 2, "weight": w, "Mul_0": b.constant(1)})
    assert [value.name for value in model.graph.input] == ["x", "z"]
    assert [dim.dim_param for dim in model.graph.input[0].type.tensor_type.shape.dim] == ["N", ""]
    found = run_model(model, dict.fromkeys("xz", np.ones((1, 1), "float32")))
    assert [(name, array.item()) for name, array in found.items()] == [
        *{"y": 3, "again": 3, "x": 1, "w": 6, "weight": 2, "Mul_0": 1}.items()
    ]


def test_equal_weights_stay_apart_and_node_names_are_unique(b):
    x = b.input("x", "float32", [])
    with b.if_(x > 0) as cond:
        cond.yield_(b.param("p", 1.0), x)
    with cond.else_():
        cond.yield_(b.param("q", 1.0), x)
    model = b.to_onnx({"y": sum(cond.results())})
    assert {"p", "q"} <= {tensor.name for tensor in model.graph.initializer}
    names = [node.name for node in all_nodes(model.graph)]
    assert len(set(names)) == len(names)


def test_bad_outputs(b):
    x = b.input("x", "float32", [1])
    for outputs, message in [({"x": x + 1}, "name of an input"), ({}, "needs an output"), ([x], "as a dict")]:
        with pytest.raises(BuildError, match=message):
            b.to_onnx(outputs)


def test_weights_beyond_protobufs_limit_are_refused(tmp_path):
    model = model_from("g () => (float[N] y) { y = Neg(w) }")
    weight = model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[2**29])
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="w.bin")
    onnx.save(model, tmp_path / "m.onnx")
    with (tmp_path / "w.bin").open("wb") as file:
        file.truncate(2**31)  # a hole in the file, which takes no space
    b = Builder.from_onnx(tmp_path / "m.onnx")
    with pytest.raises(BuildError, match="2,147,483,648 bytes"):
        b.to_onnx(b.outputs)


def test_a_node_that_is_right_for_the_opset_stays_as_written():
    b = Builder(opset=11)
    (node,) = b.to_onnx({"y": b.op.Softmax(b.input("x", "float32", [2, 3, 4]), axis=1)}).graph.node
    assert (node.op_type, node.attribute[0].i) == ("Softmax", 1)


@pytest.mark.parametrize(
    ("opset", "make"),
    [
        (9, lambda b, x: b.op.Slice(x, starts=[1], ends=[3], axes=[2])),
        (9, lambda b, x: b.op.Clip(x, min=-0.25)),
        (9, lambda b, x: b.op.Pad(x, pads=[0, 1, 0, 0, 0, 2], value=1.5)),
        (9, lambda b, x: b.op.Dropout(x, ratio=0.5)),
        (11, lambda b, x: b.op.Softmax(x, axis=1) + b.op.LogSoftmax(x) + b.op.Hardmax(x, axis=-1)),
        (11, lambda b, x: b.op.Squeeze(b.op.Unsqueeze(x, axes=[-1, 0]), axes=[0])),
        (11, lambda b, x: b.op.ReduceSum(x, axes=[-1]) + b.op.ReduceMax(x) + b.op.ReduceL2(x, axes=[1])),
        (11, lambda b, x: b.op.Split(x, axis=-1, outputs=2)[1] + b.op.Split(x, axis=2, split=[2, 2])[0]),
        (13, lambda b, x: b.op.Softmax(x, axis=1) + b.op.LogSoftmax(x, axis=0) + b.op.Hardmax(x, axis=1)),
        (13, lambda b, x: b.op.Gemm(x[0], x[-1], transB=1, beta=2.0)),
        (21, lambda b, x: b.op.Split(x, axis=1, num_outputs=2)[1]),
        (21, lambda b, x: b.op.ReduceSumSquare(x, noop_with_empty_axes=1)),
        (21, lambda b, x: b.op.Shape(x, start=-2)),
        (21, lambda b, x: b.op.Slice(x, [1], [3], [-1])),
        (21, lambda b, x: b.op.Pad(x, [1, 2], 0.5, [-2])),
        (21, lambda b, x: b.op.Reshape(x[:0], [3, 0], allowzero=1)),
        (21, lambda b, x: x.avg_pool([2], dilations=[1]) + x.max_pool([2], ceil_mode=0)),
        (21, lambda b, x: b.op.LayerNormalization(x, DATA[0], DATA[1], axis=1)),
        (21, lambda b, x: x.gelu() + x.gelu("tanh") + b.op.Mish(x) + b.op.HardSwish(x * 5) + b.op.Celu(x, alpha=2.0)),
    ],
)
def test_conversion_keeps_the_values(opset, make):
    b = Builder(opset=opset)
    y = make(b, b.input("x", "float32", DATA.shape))
    expected = run_model(b.to_onnx({"y": y}), {"x": DATA})["y"]
    for target in (9, 10, 11, 12, 13, 17, 18, 21, 28):
        found = run_model(b.to_onnx({"y": y}, opset=target), {"x": DATA})["y"]
        assert_allclose(found, expected, atol=1e-5, strict=True, err_msg=f"opset {target}")


def test_layer_normalization_is_centred_before_it_is_squared(b):
    data = 1000 + sample(2, 64)
    y = b.op.LayerNormalization(b.input("x", "float32", data.shape), np.ones(64, "float32"))
    model = b.to_onnx({"y": y}, opset=13)
    assert "LayerNormalization" not in op_types(model)
    expected = (data - data.mean(1, keepdims=True)) / np.sqrt(data.var(1, keepdims=True) + 1e-5)
    assert_allclose(run_model(model, {"x": data.astype("float32")})["y"], expected, atol=1e-3)


def test_one_error_lists_every_node_that_has_no_exact_form(b):
    x, axes = b.input("x", "float32", [1, 1, 4, 4]), b.input("axes", "int64", [1])
    outputs = {"sum": b.op.ReduceMean(x, axes), "wrapped": x.pad([1] * 8, mode="wrap")}
    outputs["sampled"] = b.op.Resize(x, None, None, [1, 1, 2, 2], mode="linear", antialias=1)
    with pytest.raises(ConversionError) as caught:
        b.to_onnx(outputs, opset=16)
    _, *lines, _ = str(caught.value).splitlines()
    assert [line.split(": ")[0].strip() for line in lines] == [
        f"ReduceMean at {here(-6)}",
        f"Pad at {here(-7)}",
        f"Resize at {here(-7)}",
    ]
    assert [line.split("opset that works is ")[1] for line in lines] == ["18.", "19.", "18."]


def test_a_node_that_cannot_be_lifted_runs_at_its_own_opset():
    b = Builder(opset=10)
    y = b.op.ConvTranspose(b.constant(np.float32([[[1, 2]]])), np.ones((1, 1, 2), "float32"), output_shape=[2])
    assert b.run(y).ravel().tolist() == [3, 2]
    with pytest.raises(ConversionError, match="odd pad before 11"):
        b.to_onnx({"y": y}, opset=13)


def test_branches_of_two_shapes_need_opset_11(b):
    x = b.input("x", "float32", [2])
    with b.if_(x[0] > 0) as cond:
        cond.yield_(x)
    with cond.else_():
        cond.yield_(x[:1])
    onnx.checker.check_model(b.to_onnx({"y": cond.result()}, opset=11), full_check=True)
    with pytest.raises(ConversionError, match="opset that works is 11"):
        b.to_onnx({"y": cond.result()}, opset=10)


@pytest.mark.parametrize("axes", [[2], [1, 2, 0], [-1, 0]])
@pytest.mark.parametrize("fed", [False, True], ids=["fixed", "fed"])
def test_a_pad_with_axes_between_transposes(b, axes, fed):
    data, pads = np.arange(24, dtype=np.float32).reshape(2, 3, 4), np.arange(2 * len(axes))
    x, chosen = b.input("x", "float32", data.shape), b.input("axes", "int64", [len(axes)]) if fed else axes
    y = b.op.Pad(x.transpose(1, 0, 2), pads, None, chosen).transpose(1, 0, 2)
    widths = np.zeros((3, 2), int)
    widths[axes] = pads.reshape(2, -1).T
    result = run_model(b.to_onnx({"y": y}), {"x": data, "axes": axes})["y"]
    np.testing.assert_array_equal(result, np.pad(data, widths[[1, 0, 2]]), strict=True)
