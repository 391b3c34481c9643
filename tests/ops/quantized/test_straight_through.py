"""Gradients through the standard quantization ops, against formulas in NumPy and finite differences."""

import ml_dtypes
import numpy as np
import pytest
from helpers import finite_differences
from models import model_from
from numpy.testing import assert_allclose, assert_array_equal
from quantized_models import input_gradient, integers, normal, run_unoptimized

import builder
from builder import Builder, MissingGradientError, Trainer, optim

S, Z = np.float32(0.01), np.uint8(100)


def fake_quantized(b, x, scale, zero, **attrs):
    return b.op.DequantizeLinear(b.op.QuantizeLinear(x, scale, zero, **attrs), scale, zero, **attrs)


def inside(x, scale=S, zero=Z, low=0, high=255):
    steps = np.rint(x / scale) + np.float32(zero)
    return (steps >= low) & (steps <= high)


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int8", "uint8", "int16", "uint16"])
@pytest.mark.parametrize(("shape", "block"), [((), 0), ((5,), 0), ((3, 3, 4), 2)], ids=["tensor", "axis", "blocks"])
def test_a_pair_passes_the_gradient_except_where_it_saturates(b, dtype, shape, block):
    limits, data = ml_dtypes.iinfo(dtype), normal(3, 5, 4)
    scale = np.asarray((1 + abs(normal(*shape))) / limits.max, "float32")
    zero = np.asarray(integers(*shape, high=4), dtype)
    x = b.input("x", "float32", ["N", "C", 4])
    (gradient,) = b.grad((fake_quantized(b, x, scale, zero, block_size=block) * 3).sum(), [x])
    spread = [a.repeat(2, 1)[:, :5] if block else a.reshape(-1, 1) for a in (scale, zero.astype("float32"))]
    expected = inside(data, *spread, limits.min, limits.max)
    assert 0 < expected.mean() < 1
    assert_allclose(b.run(gradient, {"x": data}), 3 * expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_float8_passes_small_gradients_up_to_its_largest_number(b, dtype):
    x = b.input("x", dtype, [5])
    y = fake_quantized(b, x, np.array(0.5, dtype), np.zeros((), ml_dtypes.float8_e4m3fn))
    (gradient,) = b.grad(y.sum() / 4096, [x])
    assert b.run(gradient * 4096, {"x": np.array([-300, -224.5, 0.1, 231, 233], dtype)}).tolist() == [0, 1, 1, 1, 0]


def test_a_learned_scale_gets_the_gradient_of_learned_step_size_quantization(b):
    data, scale = normal(40), b.param("scale", S)
    (gradient,) = b.grad(fake_quantized(b, b.constant(data), scale, Z).sum(), [scale])
    expected = np.clip(np.rint(data / S), -100, 155) - inside(data) * data / S
    assert_allclose(b.run(gradient), expected.sum(), rtol=1e-5)


BETWEEN = {
    "reshape": "r = Reshape(q, shape)  m = Transpose(r)",
    "pool": "m = MaxPool<kernel_shape=[2,2]>(q)",
    "gather": "m = Gather<axis=2>(q, shape)",
    "split": "u, v = Split<axis=1>(q, ones)  m = Concat<axis=3>(v, u, v)",
    "resize": "m = Resize(q, , factors)",
    "pad": 'm = Pad<mode="edge">(q, pads)',
    "slice": "m = Slice(q, ones, shape, axes)",
    "max": "t = Transpose<perm=[0,1,3,2]>(q)  m = Max(q, t)",
    "sequence": "l = SequenceConstruct(q, q)  m = ConcatFromSequence<axis=0>(l)",
    "branch": """m = If(yes) <then_branch = t () => (T[?,?,?,?] u) { u = Transpose<perm=[0,1,3,2]>(q) },
        else_branch = e () => (T[?,?,?,?] v) { v = Identity(q) }>""",
    "loop": """m = Loop(three, , q) <body = l (int64 i, bool c, T[?,?,?,?] u) => (bool d, T[?,?,?,?] v) {
        d = Identity(c)  v = Transpose<perm=[0,1,3,2]>(u) }>""",
}


@pytest.mark.parametrize("name", BETWEEN)
def test_ops_on_the_integers_have_the_gradients_that_they_have_on_floats(name):
    def model(dtype, first, last):
        text = f"""g (float[N,2,5,5] x) => (float[] y) <int64[2] shape={{-1,2}}, int64[2] ones={{1,1}},
            int64[2] axes={{2,3}}, float[4] factors={{1,1,2,2}}, int64[8] pads={{0,0,1,0,0,0,0,2}}, bool yes={{1}},
            int64 three={{3}}> {{ q = {first}  {BETWEEN[name].replace("T[", dtype + "[")}  y = {last} }}"""
        return model_from(text, 14, s=S, z=Z)

    x = (np.random.default_rng(0).permutation(100).reshape(2, 2, 5, 5) - 50).astype("float32") * S
    found = input_gradient(model("uint8", "QuantizeLinear(x, s, z)", "DequantizeLinear(m, s, z)"), x)
    for mine, expected in zip(found, input_gradient(model("float", "Identity(x)", "Identity(m)"), x), strict=True):
        assert_allclose(mine, expected, atol=1e-5)


@pytest.mark.parametrize("opset", [11, 21])
def test_dynamic_quantization_gives_exactly_the_gradient_of_the_dequantized_weight(opset):
    text = """g (float[N,3,6] x) => (float[N,3,4] y) { q, s, z = DynamicQuantizeLinear(x)
        p = MatMulInteger(q, w, z, wz)  c = Cast<to=1>(p)  both = Mul(s, ws)  y = Mul(c, both) }"""
    w, wz, ws = integers(6, 4), integers(4), abs(normal(4))
    y, gradient = input_gradient(model_from(text, opset, w=w, wz=wz, ws=ws), normal(2, 3, 6))
    assert_allclose(gradient, normal(*y.shape, seed=9) @ ((w - wz.astype("f")) * ws).T, rtol=1e-4, atol=1e-4)


def test_both_operands_of_an_integer_product_get_a_gradient(b):
    x, w = b.param("x", normal(3, 6)), b.param("w", normal(6, 4))
    (p, ps, pz), (q, qs, qz) = b.op.DynamicQuantizeLinear(x), b.op.DynamicQuantizeLinear(w)
    y = b.op.MatMulInteger(p, q, pz, qz).astype("float32") * ps * qs
    dx, dw = b.run(b.grad(y.sum(), [x, w]))
    assert_allclose(dx, np.ones((3, 4)) @ normal(6, 4).T, atol=0.04)
    assert_allclose(dw, normal(3, 6).T @ np.ones((3, 4)), atol=0.04)


CONV = "<pads=[1,0,1,1], strides=[2,1], group=2>"
PRODUCTS = {
    "ConvInteger": (
        f"""p = ConvInteger{CONV}(q, w, z, z)  t = Add(p, c4)  f = Cast<to=1>(t)
        both = Mul(s, s)  y = Mul(f, both)""",
        f"v = DequantizeLinear(w, s, z)  both = Mul(s, s)  a = DequantizeLinear(c, both)  y = Conv{CONV}(d, v, a)",
    ),
    "QLinearConv": (
        f"p = QLinearConv{CONV}(q, s, z, w, ws, wz, s, z, c)  y = DequantizeLinear(p, s, z)",
        f"""v = DequantizeLinear<axis=0>(w, ws, wz)  both = Mul(s, ws)  a = DequantizeLinear<axis=0>(c, both)
        f = Conv{CONV}(d, v, a)  p = QuantizeLinear(f, s, z)  y = DequantizeLinear(p, s, z)""",
    ),
    "QLinearMatMul": (
        "p = QLinearMatMul(q, s, z, m, ws, wz, s, z)  y = DequantizeLinear(p, s, z)",
        "v = DequantizeLinear(m, ws, wz)  f = MatMul(d, v)  p = QuantizeLinear(f, s, z)  y = DequantizeLinear(p, s, z)",
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_quantized_product_has_the_gradient_of_its_form_with_pairs(name):
    arrays = {"w": integers(4, 1, 3, 2), "m": integers(5, 4), "ws": abs(normal(4)) / 50, "wz": np.full(4, 50, "uint8")}
    arrays |= {"c": integers(4, dtype="int32"), "c4": integers(4, dtype="int32").reshape(4, 1, 1), "s": S, "z": Z}
    start = "g (float[N,2,5,5] x) => (float[] y) { q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)"
    found, expected = (
        input_gradient(model_from(f"{start} {text} }}", 13, **arrays), normal(2, 2, 5, 5)) for text in PRODUCTS[name]
    )
    assert_allclose(found[0], expected[0], atol=0.011)
    assert_allclose(found[1], expected[1], atol=1e-5)


def test_the_estimate_matches_finite_differences_that_span_many_steps(b):
    x = b.input("x", "float32", [2, 3])
    product = b.op.QLinearMatMul(b.op.QuantizeLinear(x, S, Z), S, Z, integers(3, 2), S, Z // 2, S, Z)
    y, feeds = b.op.DequantizeLinear(product, S, Z).sum(), {"x": normal(2, 3, scale=0.1)}
    assert_allclose(b.run(b.grad(y, [x])[0], feeds), finite_differences(b, y, feeds, "x", 0.5), atol=0.025)


def test_the_gradient_of_a_gradient_passes_too(b):
    x = b.input("x", "float32", [2])
    (first,) = b.grad((fake_quantized(b, x, S, Z) ** 3).sum(), [x])
    assert_allclose(b.run(b.grad(first.sum(), [x])[0], {"x": [0.5, 9]}), [3, 0], rtol=1e-5)


def test_a_trainer_trains_the_float_weight_before_a_quantization(b):
    w = b.param("w", np.zeros(3, "float32"))
    trainer = Trainer(((fake_quantized(b, w, S, Z) - [0.5, -0.25, 1.0]) ** 2).sum(), optim.SGD(0.25))
    assert [trainer.step({}) for _ in range(20)][-1] < 1e-9


# What stays zero, and what is refused


def test_comparisons_searches_shapes_and_casts_have_a_derivative_of_zero(b):
    x = b.input("x", "float32", ["N"])
    q = b.op.QuantizeLinear(x, S, Z)
    whole = [q > 3, q.argmax(), b.op.Shape(q), b.op.NonZero(q), x.astype("int32"), b.op.TopK(x, [1])[1]]
    total = x.sum() + sum(each.astype("float32").sum() for each in whole)
    total += b.op.Gather(normal(256), q.astype("int64")).sum()
    assert b.run(b.grad(total, [x])[0], {"x": [0.1, 0.2]}).tolist() == [1, 1]


def unknown_op(rest):
    text = f"g (float[2] x) => (float[2] y) <int8[2] q> {{ q = my.Quantize(x)  {rest}  y = Add(x, d) }}"
    return Builder.from_onnx(model_from(text, s=S))


@pytest.mark.parametrize("rest", ["d = DequantizeLinear(q, s)", "t = Transpose(q)  d = Cast<to=1>(t)"])
def test_an_unknown_op_with_an_integer_result_is_refused(rest):
    b = unknown_op(rest)
    with pytest.raises(MissingGradientError, match=r"my\.Quantize.*register_gradient"):
        b.grad(b.outputs["y"].sum(), [b.inputs["x"]])


def test_an_unknown_quantization_takes_a_rule_in_float32():
    b = unknown_op("d = DequantizeLinear(q, s)")
    b.register_gradient("my", "Quantize", lambda node, g: [g / S])
    assert_allclose(b.run(b.grad(b.outputs["y"], [b.inputs["x"]], np.float32([1, 3]))[0], {}), [2, 6])


def test_indices_from_an_unknown_op_need_no_rule():
    b = unknown_op("i = Cast<to=7>(q)  d = Gather(x, i)")
    assert b.grad(b.outputs["y"].sum(), [b.inputs["x"]])[0].shape == (2,)


def test_the_shape_of_an_untyped_value_needs_no_rule():
    text = """g (float[2] x) => (float[2] y) <int64[1] n> {
        u = my.Unknown(x)  n = Shape(u)  d = Cast<to=1>(n)  y = Add(x, d) }"""
    b = Builder.from_onnx(model_from(text))
    assert b.run(b.grad(b.outputs["y"], [b.inputs["x"]], np.float32([1, 3]))[0], {}).tolist() == [1, 3]


def test_detach_ends_the_gradient_at_quantized_numbers(b):
    x = b.input("x", "float32", [2])
    y = b.op.QuantizeLinear(x, S, Z).detach().astype("float32") + x
    assert b.run(b.grad(y.sum(), [x])[0], {"x": [0, 0]}).tolist() == [1, 1]


def test_an_imported_scale_is_learned_only_if_it_is_named():
    text = "g () => (float[3] y) { q = QuantizeLinear(w, s, z)  y = DequantizeLinear(q, s, z) }"
    model = model_from(text, w=np.float32([0.1, 0.2, 9]), s=S, z=Z)
    assert list(Builder.from_onnx(model).params) == ["w"]
    b = Builder.from_onnx(model, params=["s"])
    assert_allclose(b.run(b.grad(b.outputs["y"].sum(), [b.params["s"]])[0]), 155, rtol=1e-5)


def test_the_bits_of_quantized_numbers_are_refused(b):
    x = b.input("x", "float32", [2])
    with pytest.raises(MissingGradientError, match="BitShift"):
        b.grad(((b.op.QuantizeLinear(x, S, Z) >> 4).astype("float32") + x).sum(), [x])


# Older opsets


@pytest.mark.parametrize("opset", [10, 13, 19])
@pytest.mark.parametrize("dtype", ["int4", "uint4", "int8", "uint16"])
def test_weights_in_blocks_convert_to_older_opsets(opset, dtype):
    q, s, z = integers(7, 3, dtype=dtype, high=8), normal(2, 3), integers(2, 3, dtype=dtype, high=8)
    text = "g (float[N,7] x) => (float[N,3] y) { w = DequantizeLinear<axis=0, block_size=4>(q, s, z) y = MatMul(x, w) }"
    converted, x = builder.convert(model_from(text, q=q, s=s, z=z), opset), normal(2, 7)
    weight = (q.astype("f") - z.astype("f").repeat(4, 0)[:7]) * s.repeat(4, 0)[:7]
    assert_allclose(run_unoptimized(converted, x=x), x @ weight, atol=1e-5)
    assert not Builder.from_onnx(converted).params


@pytest.mark.parametrize("opset", [13, 19])
@pytest.mark.parametrize("zero", [", z", ""])
def test_a_pair_in_blocks_converts_with_its_ties_and_its_gradient(opset, zero):
    text = f"""g (float[2,N] x) => (float[2,N] y) {{ q = QuantizeLinear<block_size=4, output_dtype=3>(x, s{zero})
        y = DequantizeLinear<block_size=4>(q, s{zero}) }}"""
    model = model_from(text, s=np.float32([[1, 2], [0.5, 0.01]]), z=np.int8([[1, 2], [-3, 0]]))
    x = np.arange(-7, 7, dtype="float32").reshape(2, 7) / 2
    for found, expected in zip(input_gradient(builder.convert(model, opset), x), input_gradient(model, x), strict=True):
        assert_allclose(found, expected, rtol=1e-6)


def test_weights_with_a_scale_for_each_column_convert_to_opset_10():
    q, s = integers(2, 3), normal(3)
    model = model_from("g () => (float[2,3] y) { y = DequantizeLinear(q, s) }", 13, q=q, s=s)
    assert_array_equal(run_unoptimized(builder.convert(model, 10)), q * s)
