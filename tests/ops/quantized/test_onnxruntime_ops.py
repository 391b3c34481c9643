"""onnxruntime's quantized ops: their types, standard forms and gradients, against NumPy and against float models."""

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import op_types, run_model
from imported import again
from models import model_from
from numpy.testing import assert_allclose
from onnxruntime import quantization
from quantized_models import assert_alike, input_gradient, integers, normal, pack, run_unoptimized

import builder
from builder import Builder, MissingGradientError


def standard_form(model, opset=21):
    converted = builder.convert(model, opset, standard=True)
    assert not any(node.domain for node in converted.graph.node)
    return converted


def assert_multiplies_by(model, weight, dtype="float32", bias=0, tolerance=1e-4):
    x = normal(2, 3, len(weight)).astype(dtype)
    assert Builder.from_onnx(model).outputs["y"].shape[1:] == (3, weight.shape[1])
    y, gradient = input_gradient(model, x)
    exported = run_model(again(model), {"x": x})["y"]
    for found in (
        y,
        exported,
        run_model(standard_form(model), {"x": x})["y"],
        run_unoptimized(standard_form(model, 11), x=x),
    ):
        assert_allclose(found, x @ weight + bias, atol=tolerance)
    assert_allclose(gradient, normal(*y.shape, seed=9) @ weight.T, atol=tolerance)


@pytest.mark.parametrize(
    ("bits", "zeros", "extra"),
    [
        *((bits, zeros, "") for bits in (2, 4, 8) for zeros in ("none", "packed")),
        (4, "float", "bias"),
        (4, "packed", "g_idx"),
        (4, "none", "g_idx"),
        (4, "packed", "float16"),
    ],
)
@pytest.mark.parametrize("depth", [32, 41])
def test_matmul_nbits(bits, zeros, extra, depth):
    blocks, dtype = -(-depth // 16), "float16" if extra == "float16" else "float32"
    q, s = integers(5, blocks, 16, high=2**bits), (normal(5, blocks) / 2**bits).astype(dtype)
    z = {"none": np.full((5, blocks), 2 ** (bits - 1)), "packed": integers(5, blocks, high=2**bits, seed=1)}.get(
        zeros, normal(5, blocks, seed=1)
    )
    groups = np.arange(blocks * 16, dtype="int32") // 16
    groups = np.random.default_rng(0).permutation(groups)[:depth] if extra == "g_idx" else groups[:depth]
    arrays = {"q": pack(q, bits), "s": s.ravel()}
    arrays |= {"none": {}, "packed": {"z": pack(z.astype("uint8"), bits).ravel()}, "float": {"z": z}}[zeros]
    arrays |= {"g_idx": {"g": groups}, "bias": {"c": normal(5)}}.get(extra, {})
    inputs = ", ".join(name if name in arrays else "" for name in "qszgc").rstrip(", ")
    kind = dtype.removesuffix("32")
    text = f"""g ({kind}[B,3,{depth}] x) => ({kind}[] y) {{
        y = com.microsoft.MatMulNBits<K={depth}, N=5, bits={bits}, block_size=16>(x, {inputs}) }}"""
    weight = (q.reshape(5, -1)[:, :depth] - z.astype("float32")[:, groups]) * s[:, groups]
    tolerance = 0.02 if extra == "float16" else 1e-4
    assert_multiplies_by(model_from(text, **arrays), weight.T, dtype, arrays.get("c", 0), tolerance)


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize(("rows", "columns"), [(32, 4), (21, 5)])
def test_matmul_bnb4(kind, rows, columns):
    q, s = integers((rows * columns + 1) // 2, high=256), abs(normal(-(-rows * columns // 16)))
    call = f"com.microsoft.MatMulBnb4<K={rows}, N={columns}, block_size=16, quant_type={kind}>(x, q, s)"
    model = model_from(f"g (float[B,3,{rows}] x) => (float[] y) {{ y = {call} }}", q=q, s=s)
    units = np.eye(rows, dtype="float32")[:, None].repeat(3, 1)
    assert_multiplies_by(model, run_unoptimized(model, x=units)[:, 0])


@pytest.mark.parametrize(("dtype", "bits"), [("uint8", 2), ("uint8", 4), ("uint8", 8), ("int4", 4), ("uint4", 4)])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_block_quantized(dtype, bits, has_zeros):
    high = 2**bits if dtype != "int4" else 8
    q, s, z = integers(6, 48, high=high), normal(6, 3), integers(6, 3, high=high)
    stored = {name: pack(a, bits) if dtype == "uint8" else a.astype(dtype) for name, a in {"q": q, "z": z}.items()}
    call = f"com.microsoft.GatherBlockQuantized<bits={bits}, block_size=16>(q, i, s{', z' * has_zeros})"
    model = model_from(f"g (int64[B,T] i) => (float[] y) {{ y = {call} }}", s=s, **stored)
    z = z if has_zeros else np.full_like(z, high // 2 if dtype == "uint8" else 0)
    table, i = (q - z.astype("f").repeat(16, 1)) * s.repeat(16, 1), np.array([[5, 0], [-2, 5]])
    assert Builder.from_onnx(model).outputs["y"].shape[2] == 48
    for form in (model, standard_form(model), standard_form(model, 13)):
        assert_allclose(run_unoptimized(form, i=i), table[i], rtol=1e-6)


def test_a_prepacked_weight_is_refused():
    call = "com.microsoft.MatMulNBits<K=16, N=2, block_size=16, weight_prepacked=1>(x, q, s)"
    b = Builder.from_onnx(model_from(f"g (float[16] x) => (float[2] y) {{ y = {call} }}", q=integers(16), s=normal(2)))
    with pytest.raises(MissingGradientError, match="prepacked"):
        b.grad(b.outputs["y"].sum(), [b.inputs["x"]])


# What the quantizers and the optimizer write

IMAGES = normal(8, 4, 6, 6)
NETWORK = """g (float[8,4,6,6] x) => (float[8,5] y) {
    c = Conv<pads=[1,1,1,1]>(x, kernel, shift)  l = LeakyRelu<alpha=0.6>(c)  s = Sigmoid(c)  m = Mul(x, s)
    a = Add(l, m)  w = Where(mask, a, c)  j = Concat<axis=1>(w, x)
    p = AveragePool<kernel_shape=[2,2], strides=[2,2]>(j)
    t = MaxPool<kernel_shape=[1,1], strides=[2,2]>(p)  k = Conv(t, mix)  v = GlobalAveragePool(k)  f = Flatten(v)
    h = Gemm<transB=1, alpha=1.0>(f, dense, bias)  o = MatMul(h, last)  e = Add(o, offset)  y = Softmax(e) }"""
WEIGHTS = {"kernel": (4, 4, 3, 3), "shift": (4,), "mix": (8, 8, 1, 1), "dense": (6, 8), "bias": (6,), "last": (6, 5)}


def network():
    weights = {name: normal(*shape, scale=0.3) for name, shape in WEIGHTS.items()}
    return model_from(NETWORK, 17, mask=normal(6, 6) > -1, offset=normal(5), **weights)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, **feeds):
        self._batches = iter([feeds])

    def get_next(self):
        return next(self._batches, None)


def optimized(path, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath, options.log_severity_level = f"{path}.optimized.onnx", 4
    onnxruntime.InferenceSession(path, options)
    return onnx.load(options.optimized_model_filepath)


def assert_like_the_float_model(model, original, x, tolerance, opset=21):
    (y, gradient), (_, expected) = input_gradient(model, x), input_gradient(original, x)
    assert_alike(gradient, expected, 0.98)
    assert Builder.from_onnx(model).outputs["y"].shape == Builder.from_onnx(original).outputs["y"].shape
    assert_allclose(run_unoptimized(standard_form(model, opset), x=x), y, atol=tolerance)


QLINEAR = "QLinearConv QLinearLeakyRelu QLinearSigmoid QLinearMul QLinearAdd QLinearConcat QLinearAveragePool QGemm"


@pytest.mark.parametrize(
    ("options", "level", "ops"),
    [
        ({"quant_format": "QOperator"}, None, f"{QLINEAR} QLinearGlobalAveragePool QLinearSoftmax QLinearWhere"),
        ({"quant_format": "QOperator", "per_channel": True}, "ALL", "QLinearConv"),
        ({"per_channel": True}, None, "QuantizeLinear"),
        ({}, "EXTENDED", "QLinearConv QGemm QLinearSoftmax"),
        ({"extra_options": {"UseQDQContribOps": True}}, None, "QuantizeLinear"),
    ],
)
@pytest.mark.slow
def test_static_quantization(tmp_path, options, level, ops):
    options = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True} | options
    options.setdefault("extra_options", {"ForceQuantizeNoInputCheck": True})
    options["quant_format"] = quantization.QuantFormat[options.get("quant_format", "QDQ")]
    quantization.quantize_static(network(), path := tmp_path / "q.onnx", Calibration(x=IMAGES), **options)
    model = optimized(path, level) if level else onnx.load(path)
    assert set(ops.split()) <= set(op_types(model))
    assert_like_the_float_model(model, network(), IMAGES, 0.02, 17)


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantization_after_the_optimizer(tmp_path, per_channel):
    text = """g (float[N,3,16] x) => (float[N,3,8] y) { p = MatMul(x, u)  a = Add(p, bias)  q = MatMul(x, v)
        t = Tanh(a)  h = Mul(t, q)  y = MatMul(h, w) }"""
    weights = {name: normal(16, 8 if name == "w" else 16, seed=i, scale=0.2) for i, name in enumerate("uvw")}
    original = model_from(text, 17, bias=normal(16), **weights)
    quantization.quantize_dynamic(original, path := tmp_path / "q.onnx", per_channel=per_channel, reduce_range=True)
    model = optimized(path, "EXTENDED")
    assert {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"} <= set(op_types(model))
    original = model_from(text, 17, bias=normal(16), **weights)
    assert_like_the_float_model(model, original, normal(4, 3, 16), 1e-5, 17)


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantization_of_an_lstm(tmp_path, per_channel):
    def original():
        text = """g (float[T,N,6] x) => (float[T,2,N,4] y) {
            y = LSTM<hidden_size=4, direction="bidirectional">(x, w, r, c) }"""
        return model_from(text, 17, w=normal(2, 16, 6, scale=0.4), r=normal(2, 16, 4, scale=0.4), c=normal(2, 32))

    quantization.quantize_dynamic(original(), path := tmp_path / "q.onnx", per_channel=per_channel, reduce_range=True)
    assert op_types(onnx.load(path)) == ["DynamicQuantizeLSTM"]
    assert_like_the_float_model(onnx.load(path), original(), normal(5, 3, 6), 0.02)


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantization_of_fused_embeddings_and_attention(tmp_path, per_channel):
    def original():
        text = """g (float[2,3,8] x) => (float[2,3,8] y) <int32[2,3] ids={1,4,2,0,3,3}, int32[2,3] types={0,0,1,1,1,0},
            int32[2,3] mask={1,1,1,1,1,0}> {
            e, lengths = com.microsoft.EmbedLayerNormalization(ids, types, words, places, kinds, gain, shift, mask)
            h = Add(e, x)  y = com.microsoft.Attention<num_heads=2>(h, w, bias, lengths) }"""
        tables = {"words": normal(5, 8), "places": normal(4, 8), "kinds": normal(2, 8), "w": normal(8, 24, scale=0.3)}
        return model_from(text, 17, gain=normal(8), shift=normal(8, seed=1), bias=normal(24), **tables)

    options = {"per_channel": per_channel, "reduce_range": True, "extra_options": {"DefaultTensorType": 1}}
    quantization.quantize_dynamic(original(), path := tmp_path / "q.onnx", **options)
    assert {"QEmbedLayerNormalization", "QAttention"} <= set(op_types(onnx.load(path)))
    assert_like_the_float_model(onnx.load(path), original(), normal(2, 3, 8), 1e-4)


@pytest.mark.parametrize("attrs", ["alpha=0.5, transA=1", "transB=1"])
def test_qgemm_with_a_float_result(attrs):
    text = f"""g (float[4,4] x) => (float[4,4] y) {{ q = QuantizeLinear(x, s, z)
        y = com.microsoft.QGemm<{attrs}>(q, s, z, w, ws, wz, c) }}"""
    arrays = {"w": integers(4, 4), "ws": abs(normal(4)), "wz": integers(4), "c": integers(4, dtype="int32")}
    model, x = model_from(text, s=np.float32(0.03), z=np.uint8(128), **arrays), normal(4, 4)
    y, gradient = input_gradient(model, x)
    assert_allclose(run_unoptimized(standard_form(model), x=x), y, rtol=1e-5)
    weight = ((arrays["w"].T if "transB" in attrs else arrays["w"]) - arrays["wz"].astype("f")) * arrays["ws"]
    expected = normal(4, 4, seed=9) @ weight.T
    assert_allclose(gradient, expected.T / 2 if "transA" in attrs else expected, rtol=1e-4)


@pytest.mark.parametrize("opset", [11, 13])
def test_qlinear_softmax_has_the_axes_of_its_opset(opset):
    text = f"""g (uint8[2,3,4] x) => (uint8[2,3,4] y) {{
        y = com.microsoft.QLinearSoftmax<opset={opset}, axis=1>(x, s, z, t, z) }}"""
    model, x = model_from(text, s=np.float32(0.05), z=np.uint8(0), t=np.float32(1 / 256)), integers(2, 3, 4)
    assert_allclose(run_unoptimized(standard_form(model), x=x).astype(int), run_unoptimized(model, x=x), atol=1)


def test_max_pool_with_the_channels_last():
    text = "g (uint8[N,4,4,3] x) => (uint8[] y) { y = com.microsoft.NhwcMaxPool<kernel_shape=[2,2], strides=[2,2]>(x) }"
    model, x = model_from(text), integers(2, 4, 4, 3)
    for form in (model, standard_form(model)):
        assert_allclose(run_unoptimized(form, x=x), x.reshape(2, 2, 2, 2, 2, 3).max((2, 4)))
