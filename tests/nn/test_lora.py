"""LoRA on each kind of product. The judge is the same model with `weight + scale * B @ A` written in by NumPy."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import op_types, run_model
from lora_checks import ALPHA, RANK, assert_close, randomize
from quantized_models import integers, normal, pack, run_unoptimized

from builder import Builder, BuildError, nn


def model_of(x, body, opset=21, dtype="float", functions="", **arrays):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "local" : 1]>'
        f"g ({dtype}{list(x.shape)} x) => ({dtype}[] y) {{ {body} }} {functions}"
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in arrays.items())
    return model


def adapt(model, targets="w", **options):
    b = Builder.from_onnx(model, **options)
    lora = nn.LoRA(b.outputs, targets, RANK, ALPHA)
    return b, lora, randomize(b, lora)


LOOP = "y = Loop(three, yes, x{}) <body = body (int64 i, bool c, float[4,6] h{}) => (bool d, float[4,6] z{}) {{ {} }}>"
CARRIED = LOOP.format(", w", ", float[6,6] v", ", float[6,6] u", "d = Identity(c)  u = Identity(v)  z = MatMul(h, v)")

# The input's shape, the weight's, whether it is stored as [inputs, outputs], and the nodes.
FLOATS = {
    "MatMul": ((3, 4, 6), (6, 5), True, "y = MatMul(x, w)"),
    "vector": ((6,), (6, 5), True, "y = MatMul(x, w)"),
    "left": ((3, 6, 4), (5, 6), False, "y = MatMul(w, x)"),
    "Transpose": ((4, 6), (6, 6), False, "t = Transpose(w)  y = MatMul(x, t)"),
    "Gemm": ((4, 6), (6, 5), True, "y = Gemm<alpha=0.5, beta=2.0>(x, w, c5)"),
    "Gemm turned": ((6, 4), (5, 6), False, "y = Gemm<alpha=0.5, transA=1, transB=1>(x, w, c5)"),
    "Gemm left": ((4, 6), (6, 5), True, "y = Gemm<alpha=0.5, transA=1, transB=1>(w, x)"),
    "Conv1d": ((2, 4, 9), (5, 4, 3), False, "y = Conv<strides=[2], pads=[1,0], dilations=[2]>(x, w, c5)"),
    "Conv2d groups": ((2, 4, 5, 5), (6, 2, 3, 2), False, 'y = Conv<group=2, auto_pad="SAME_LOWER">(x, w)'),
    "depthwise": ((2, 3, 5, 5), (3, 1, 3, 3), False, "y = Conv<group=3>(x, w)"),
    "Conv3d": ((1, 2, 4, 4, 4), (3, 2, 2, 2, 2), False, "y = Conv<kernel_shape=[2,2,2]>(x, w)"),
    "FusedGemm": ((4, 6), (5, 6), False, 'y = com.microsoft.FusedGemm<activation="Relu", transB=1>(x, w, c5)'),
    "FusedMatMul": ((2, 6, 4), (5, 6), False, "y = com.microsoft.FusedMatMul<alpha=0.5, transA=1, transB=1>(x, w)"),
    "FusedConv": ((2, 4, 5, 5), (5, 4, 3, 3), False, 'y = com.microsoft.FusedConv<activation="Relu">(x, w, c5)'),
    "Attention": ((2, 3, 4), (4, 12), True, "y = com.microsoft.Attention<num_heads=2>(x, w, c12)"),
    "twice": ((4, 6), (6, 6), True, "h = MatMul(x, w)  t = Tanh(h)  y = MatMul(t, w)"),
    "branch": (
        *((4, 6), (6, 6), False),
        "s = ReduceMax<keepdims=0>(x)  c = Greater(s, zero)  y = If(c) <"
        "then_branch = a () => (float[4,6] p) { t = Transpose(w)  p = MatMul(x, t) },"
        "else_branch = e () => (float[4,6] q) { q = Neg(x) }>",
    ),
    "loop": ((4, 6), (6, 6), True, LOOP.format("", "", "", "d = Identity(c)  z = MatMul(h, w)")),
    "carried": ((4, 6), (6, 6), True, CARRIED.replace("y =", "y, unused =", 1)),
    "function": ((4, 6), (6, 5), True, "y = local.Dense(x, w)"),
}
OTHERS = {"c5": normal(5), "c12": normal(12), "zero": np.float32(0), "three": np.int64(3), "yes": np.bool_(True)}
DENSE = '<domain: "local", opset_import: ["" : 21]> Dense (p, q) => (r) { m = MatMul(p, q)  r = Relu(m) }'


@pytest.mark.parametrize("case", FLOATS)
def test_a_float_product_adapts_and_merges(case):
    x_shape, w_shape, is_turned, body = FLOATS[case]
    x, w = normal(*x_shape), normal(*w_shape, seed=1, scale=0.4)

    def with_weight(w):
        return model_of(x, body, functions=DENSE, w=w, **OTHERS)

    b, lora, (change,) = adapt(with_weight(w))
    expected = run_unoptimized(with_weight(w + (change.T if is_turned else change)), x=x)
    merged = b.to_onnx(lora.merged())
    assert_close(run_model(b.to_onnx(lora.outputs), {"x": x})["y"], expected)
    assert_close(run_model(merged, {"x": x})["y"], expected)
    assert set(op_types(merged)) <= {*op_types(b.to_onnx(b.outputs)), "MatMul", "Relu"}
    assert len(op_types(merged)) <= len(op_types(b.to_onnx(b.outputs))) + (case == "function")
    assert np.array_equal(b.get_weights()["w"], w)
    assert_close(b.run(b.outputs["y"], {"x": x}), run_unoptimized(with_weight(w), x=x))
    assert all(g.any() for g in b.run(b.grad((lora.outputs["y"] ** 2).sum(), lora.parameters()), {"x": x}))


@pytest.mark.parametrize(("name", "dtype", "tolerance"), [("float16", "float16", 3e-3), ("double", "float64", 1e-6)])
def test_factors_have_at_least_32_bits(name, dtype, tolerance):
    x, w = normal(4, 6).astype(dtype), normal(6, 5).astype(dtype)
    b, lora, (change,) = adapt(model_of(x, "y = MatMul(x, w)", dtype=name, w=w))
    assert {factor.dtype for factor in lora.parameters()} == {np.promote_types(dtype, "float32")}
    for y in b.run([lora.outputs["y"], lora.merged()["y"]], {"x": x}):
        assert y.dtype == dtype
        assert_close(y, x @ (w + change.T), tolerance)


def test_a_weight_behind_a_cast_merges_without_rounding():
    x, w = normal(4, 6), normal(5, 6).astype(ml_dtypes.bfloat16)
    b, lora, (change,) = adapt(model_of(x, "c = Cast<to=1>(w)  t = Transpose(c)  y = MatMul(x, t)", w=w))
    assert_close(b.run(lora.merged()["y"], {"x": x}), x @ (w.astype("float32") + change).T)


def test_each_slice_of_a_weight_has_an_adapter():
    x, w = normal(4, 6), normal(12, 6)
    body = "p, q = Split<num_outputs=2>(w)  h = Gemm<transB=1>(x, p)  y = Gemm<transB=1>(h, q)"
    b, lora, (first, second) = adapt(model_of(x, body, w=w))
    for y in b.run([lora.outputs["y"], lora.merged()["y"]], {"x": x}):
        assert_close(y, x @ (w[:6] + first).T @ (w[6:] + second).T)


# Quantized products

X, Q, S = normal(8, 16), integers(16, 6, dtype="int8", low=-100), np.float32(0.01)
IMAGE, KERNEL = normal(2, 4, 5, 5), integers(6, 4, 3, 3, high=255)
SETTINGS = {"s": S, "z": np.int8(0), "xs": np.float32(0.04), "xz": np.uint8(128), "ys": np.float32(0.15)}
SETTINGS |= {"both": np.float32(0.0004), "nibbles": pack(integers(6, 1, 16, high=16), 4), "s6": np.full(6, 0.1, "f")}
DYNAMIC, STATIC = "q, qs, qz = DynamicQuantizeLinear(x)", "q = QuantizeLinear(x, xs, xz)"
RESCALE, BACK = "f = Cast<to=1>(i)  m = Mul(qs, s)  y = Mul(f, m)", "y = DequantizeLinear(r, ys, xz)"
QUANTIZED = {
    "DequantizeLinear": "d = DequantizeLinear(w, s, z)  y = MatMul(x, d)",
    "MatMulInteger": f"{DYNAMIC}  i = MatMulInteger(q, w, qz, z)  {RESCALE}",
    "two Muls": f"{DYNAMIC}  i = MatMulInteger(q, w, qz)  f = Cast<to=1>(i)  m = Mul(s, f)  y = Mul(m, qs)",
    "one scale": f"{STATIC}  i = MatMulInteger(q, w, xz)  f = Cast<to=1>(i)  y = Mul(f, both)",
    "DynamicQuantizeMatMul": "y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z)",
    "MatMulIntegerToFloat": f"{DYNAMIC}  y = com.microsoft.MatMulIntegerToFloat(q, w, qs, s, qz, z)",
    "QLinearMatMul": f"{STATIC}  r = QLinearMatMul(q, xs, xz, w, s, z, ys, xz)  {BACK}",
    "QGemm": f"{STATIC}  y = com.microsoft.QGemm(q, xs, xz, w, s, z)",
    "QGemm to integers": f"{STATIC}  r = com.microsoft.QGemm(q, xs, xz, w, s, z, , ys, xz)  {BACK}",
    "MatMulNBits": "y = com.microsoft.MatMulNBits<K=16, N=6, block_size=16>(x, nibbles, s6)",
    "ConvInteger": f"{DYNAMIC}  i = ConvInteger<strides=[2,2]>(q, w, qz, xz)  {RESCALE}",
    "QLinearConv": f"{STATIC}  r = QLinearConv<strides=[2,2]>(q, xs, xz, w, s, xz, ys, xz)  {BACK}",
}


@pytest.mark.parametrize("case", QUANTIZED)
def test_a_quantized_product_adapts_and_exports_but_does_not_merge(case):
    x, w = (IMAGE, KERNEL) if "Conv" in case else (X, Q)
    model = model_of(x, QUANTIZED[case], w=w, **SETTINGS)
    b, lora, (change,) = adapt(model, "*")
    if "Conv" in case:
        added = run_unoptimized(model_of(x, "y = Conv<strides=[2,2]>(x, w)", w=np.float32(change)), x=x)
    else:
        added = x @ change.T
    exported, expected = b.to_onnx(lora.outputs), run_unoptimized(model, x=x) + added
    tolerance = 0.2 if BACK in QUANTIZED[case] else 0.05 if STATIC in QUANTIZED[case] else 1e-4
    assert np.abs(added).max() > 5 * tolerance
    np.testing.assert_allclose(run_unoptimized(exported, x=x), expected, atol=tolerance)
    assert max(tensor.data_type == tensor.FLOAT and np.prod(tensor.dims) for tensor in exported.graph.initializer) < 96
    assert all(g.any() for g in b.run(b.grad((lora.outputs["y"] ** 2).sum(), lora.parameters()), {"x": x}))
    with pytest.raises(BuildError, match="cannot be merged: their weights are quantized"):
        lora.merged()


def test_a_factor_after_the_scales_applies_to_the_adapter_too():
    body = QUANTIZED["MatMulInteger"].replace("y =", "p =") + "  y = Mul(p, ys)"
    model = model_of(X, body, w=Q, **SETTINGS)
    b, lora, (change,) = adapt(model)
    assert_close(b.run(lora.outputs["y"], {"x": X}), run_unoptimized(model, x=X) + 0.15 * X @ change.T)


@pytest.mark.parametrize(
    ("x", "w", "body", "reason"),
    [
        (IMAGE, normal(4, 2, 2, 2), "y = ConvTranspose(x, w)", "no adapters for ConvTranspose"),
        (X, normal(16, 3), 'y = Einsum<equation="ij,jk">(x, w)', "no adapters for Einsum"),
        (X, normal(2, 16, 3), "y = MatMul(x, w)", "not one matrix"),
        (X, Q, f"{DYNAMIC}  i = MatMulInteger(q, w, qz)  y = Cast<to=1>(i)", "multiplied by the scales"),
        (
            *(normal(4, 6), normal(3, 6, 6)),
            "y = Scan(x, w) <num_scan_inputs=1, body = f (float[4,6] h, float[6,6] v) => (float[4,6] z) "
            "{ z = MatMul(h, v) }>",
            "changes with the iteration",
        ),
    ],
)
def test_a_match_that_cannot_be_adapted_is_refused(x, w, body, reason):
    b = Builder.from_onnx(model_of(x, body, w=w))
    with pytest.raises(BuildError, match=reason):
        nn.LoRA(b.outputs, "*")
