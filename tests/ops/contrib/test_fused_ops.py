"""The fused products, activations and normalizations."""

import math

import numpy as np
import pytest
from contrib_nodes import check_node, normal, softmax

erf = np.vectorize(math.erf)
SYMBOLS = {2: "N", 3: "T"}
X, BIAS = normal(2, 3, 8), normal(8)


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


def fast_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("op", "define", "inputs", "attrs", "kernel"),
    [
        ("Gelu", gelu, [X], {}, True),
        ("BiasGelu", lambda x, c: gelu(x + c), [X, BIAS], {}, True),
        ("FastGelu", fast_gelu, [X], {}, True),
        ("FastGelu", lambda x, c: fast_gelu(x + c), [X, BIAS], {}, True),
        ("QuickGelu", lambda x: x * sigmoid(1.702 * x), [X], {}, True),
        ("QuickGelu", lambda x: x * sigmoid(x), [X], {"alpha": 1.0}, True),
        ("GemmFastGelu", lambda x, w, c: fast_gelu(x @ w + c), [X, normal(8, 8), BIAS], {}, False),
        ("BiasSplitGelu", lambda x, c: (x + c)[..., :4] * gelu((x + c)[..., 4:]), [X, BIAS], {}, False),
        ("BiasAdd", lambda x, c, skip: x + c + skip, [X, BIAS, -2 * X], {}, False),
    ],
)
def test_activations(op, define, inputs, attrs, kernel):
    check_node(op, define, inputs, attrs, kernel=kernel, symbols=SYMBOLS)


ACTIVATIONS = {
    "Relu": (lambda x: np.maximum(x, 0), {}),
    "Tanh": (np.tanh, {}),
    "Sigmoid": (sigmoid, {}),
    "LeakyRelu": (lambda x: np.where(x > 0, x, x / 4), {"alpha": 0.25}),
    "HardSigmoid": (lambda x: np.clip(x / 4 + 0.75, 0, 1), {"alpha": 0.25, "beta": 0.75}),
    "Softplus": (lambda x: np.log1p(np.exp(x)), {}),
    "Softsign": (lambda x: x / (1 + abs(x)), {}),
    "Elu": (lambda x: np.where(x > 0, x, np.expm1(x) / 4), {"alpha": 0.25}),
    "Selu": (lambda x: 2 * np.where(x > 0, x, np.expm1(x) / 4), {"alpha": 0.25, "gamma": 2.0}),
    "ThresholdedRelu": (lambda x: x * (x > 0.25), {"alpha": 0.25}),
    "ScaledTanh": (lambda x: np.tanh(x * 0.75) / 4, {"alpha": 0.25, "beta": 0.75}),
    "ParametricSoftplus": (lambda x: np.log1p(np.exp(x * 0.75)) / 4, {"alpha": 0.25, "beta": 0.75}),
    "Clip": (lambda x: np.clip(x, -0.5, 1), {"min": -0.5, "max": 1.0}),
    "HardSwish": (lambda x: x * np.clip(x / 6 + 0.5, 0, 1), {}),
}


@pytest.mark.parametrize("name", list(ACTIVATIONS)[:-2])
def test_fused_gemm(name):
    activate, parameters = ACTIVATIONS[name]
    attrs = {"activation": name, "alpha": 0.5, "beta": 2.0, "transB": 1}
    attrs |= {f"activation_{key}": number for key, number in parameters.items()}
    inputs = [normal(2, 4), normal(5, 4), normal(5)]
    check_node("FusedGemm", lambda a, b, c: activate(a @ b.T / 2 + 2 * c), inputs, attrs, symbols=SYMBOLS)


@pytest.mark.parametrize("name", [*list(ACTIVATIONS)[:5], "Clip", "HardSwish"])
def test_fused_conv_adds_before_its_activation(name):
    activate, parameters = ACTIVATIONS[name]

    def define(x, w, c, skip=0):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 0)]), 4, 2)[:, :, ::2]
        return activate(np.einsum("nclk,mck->nml", windows, w) + c[:, None] + skip)

    attrs = {"activation": name, "pads": [1, 0], "strides": [2]}
    attrs |= {"activation_params": list(parameters.values())} if parameters else {}
    inputs = [normal(2, 4, 11), normal(6, 4, 4) / 3, normal(6), normal(2, 6, 5)]
    check_node("FusedConv", define, inputs[: 3 + (name != "Tanh")], attrs, symbols=SYMBOLS)


def test_nhwc_conv():
    def define(x, w):
        return np.einsum("nhwcij,mijc->nhwm", np.lib.stride_tricks.sliding_window_view(x, (2, 3), (1, 2)), w)

    check_node("NhwcConv", define, [normal(1, 4, 5, 6), normal(7, 2, 3, 6)], kernel=False)


@pytest.mark.parametrize(
    ("equation", "attrs"),
    [
        ("abik,kj->abij", {}),
        ("abki,bjk->abij", {"transA": 1, "transB": 1}),
        ("iabk,abkj->abij", {"transBatchA": 1}),
        ("kabi,jabk->abij", {"transBatchA": 1, "transA": 1, "transBatchB": 1, "transB": 1}),
        ("k,jk->j", {"transA": 1, "transB": 1}),
        ("ik,k->i", {"transB": 1}),
    ],
)
def test_fused_matmul(equation, attrs):
    sizes = dict(zip("abijk", range(2, 7), strict=True))
    inputs = [normal(*map(sizes.get, term)) for term in equation.partition("->")[0].split(",")]
    check_node("FusedMatMul", lambda *xs: np.einsum(equation, *xs) / 2, inputs, attrs | {"alpha": 0.5}, symbols=SYMBOLS)


def normalized(x, epsilon, centre=True, axis=-1):
    """`x` normalized, with the mean that was taken away and the factor that it got."""
    mean = x.mean(axis, keepdims=True) * centre
    inverse = (((x - mean) ** 2).mean(axis, keepdims=True) + epsilon) ** -0.5
    return (x - mean) * inverse, mean, inverse


@pytest.mark.parametrize("skip_shape", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize("count", [3, 5])
def test_skip_layer_normalization(skip_shape, count):
    def define(x, skip, scale, shift=0, bias=0):
        y, mean, inverse = normalized(x + skip + bias, 0.25)
        return y * scale + shift, *((mean, inverse) if count == 5 else (None, None)), x + skip + bias

    inputs = [X, normal(*skip_shape, seed=1), BIAS, normal(8, seed=1), normal(8, seed=2)][:count]
    check_node("SkipLayerNormalization", define, inputs, {"epsilon": 0.25}, symbols=SYMBOLS)


@pytest.mark.parametrize(("count", "dtype", "opset"), [(3, "float32", 11), (4, "float32", 23), (4, "float16", 21)])
def test_skip_simplified_layer_normalization(count, dtype, opset):
    def define(x, skip, scale, bias=0):
        return normalized(x + skip + bias, 1e-12, centre=False)[0] * scale, None, None, x + skip + bias

    inputs = [x.astype(dtype) for x in [X, normal(2, 3, 8, seed=1), BIAS, normal(8, seed=1)][:count]]
    tolerance = 1e-2 if dtype == "float16" else 2e-5
    check_node("SkipSimplifiedLayerNormalization", define, inputs, tolerance=tolerance, opset=opset, symbols=SYMBOLS)


@pytest.mark.parametrize(("axis", "opset"), [(-1, 14), (1, 23)])
def test_simplified_layer_normalization(axis, opset):
    def define(x, scale):
        y, _, inverse = normalized(x, 1e-5, centre=False, axis=tuple(range(axis % 3, 3)))
        return y * scale, inverse

    inputs = [X, normal(*X.shape[axis:], seed=1)]
    check_node("SimplifiedLayerNormalization", define, inputs, {"axis": axis}, domain="", opset=opset)


@pytest.mark.parametrize("given", ["", "segments mask", "mask positions", "shared_positions"])
def test_embed_layer_normalization(given):
    def define(ids, kinds, words, places, segments, scale, shift, mask, positions):
        total = words[ids] + places[np.arange(3) if positions is None else positions]
        total = total if kinds is None else total + segments[kinds]
        lengths = np.int32([0, 0] if mask is None else mask.sum(1))
        return normalized(total, 0.25)[0] * scale + shift, lengths, total

    kinds, segments = (np.int32([[0, 0, 3], [0, 3, 3]]), normal(4, 8)) if "segments" in given else (None, None)
    mask = np.int32([[1, 1, 1], [1, 0, 0]]) if "mask" in given else None
    positions = np.int32([[4, 0, 1], [2, 2, 3]][: 1 if "shared" in given else 2]) if "positions" in given else None
    inputs = [np.int32([[1, 6, 1], [0, 2, 5]]), kinds, normal(7, 8), normal(5, 8), segments, BIAS, normal(8, seed=1)]
    check_node("EmbedLayerNormalization", define, [*inputs, mask, positions], {"epsilon": 0.25}, symbols=SYMBOLS)


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gated_rms_norm(activation):
    def define(x, scale, gate):
        y = normalized(x.reshape(2, 3, 2, 4), 1e-5, centre=False)[0] * scale
        return y.reshape(x.shape) * sigmoid(gate) * (gate if activation == "silu" else 1)

    inputs = [X, normal(4), normal(2, 3, 8, seed=1)]
    check_node("GatedRMSNorm", define, inputs, {"activation": activation}, symbols=SYMBOLS)


def test_group_norms():
    def plain(x, scale, shift):
        return normalized(x.reshape(2, 12, 2, 4), 1e-5, axis=(1, 3))[0].reshape(x.shape) * scale + shift

    def with_skip(x, scale, shift, skip, bias):
        y = plain(total := x + skip[:, None, None] + bias, scale, shift)
        return y * sigmoid(y), total

    inputs = [normal(2, 3, 4, 8), BIAS, normal(8, seed=1), normal(2, 8), normal(8, seed=2)]
    check_node("GroupNorm", plain, inputs[:3], {"groups": 2, "activation": 0}, kernel=False, symbols=SYMBOLS)
    check_node("SkipGroupNorm", with_skip, inputs, {"groups": 2, "activation": 1}, kernel=False, symbols=SYMBOLS)


def swiglu(h):
    gate, linear = np.minimum(h[::2], 1), np.clip(h[1::2], -1, 1)
    return gate * sigmoid(1.5 * gate) * (linear + 0.5)


@pytest.mark.parametrize(
    ("activate", "attrs"),
    [
        (lambda h: np.maximum(h, 0), {}),
        (fast_gelu, {"activation_type": "gelu", "k": 2}),
        (lambda h: h * sigmoid(h), {"activation_type": "silu", "k": 2, "normalize_routing_weights": 1}),
        (lambda h: h, {"activation_type": "identity", "k": 4}),
        (swiglu, {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 3, "swiglu_limit": 1.0}),
    ],
)
def test_mixture_of_experts(activate, attrs):
    def define(x, logits, up, up_bias, down, down_bias):
        rows = []
        for token, shares in zip(x.reshape(6, 8), softmax(logits), strict=True):
            chosen = np.argsort(-shares)[: attrs.get("k", 1)]
            shares = shares / (shares[chosen].sum() if attrs.get("normalize_routing_weights") else 1)
            rows.append(
                sum(shares[e] * (down[e] @ activate(up[e] @ token + up_bias[e]) + down_bias[e]) for e in chosen)
            )
        return np.reshape(rows, x.shape)

    inner = 10 if activate is swiglu else 5
    inputs = [X, normal(6, 4), normal(4, inner, 8) / 2, normal(4, inner), normal(4, 8, 5) / 2, normal(4, 8)]
    attrs = attrs | ({"activation_alpha": 1.5, "activation_beta": 0.5} if activate is swiglu else {})
    check_node("MoE", define, inputs, attrs, symbols=SYMBOLS | {6: "tokens"})
