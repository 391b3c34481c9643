"""Matrix products and convolutions that are fused with a transpose or an activation."""

from collections.abc import Sequence

from builder._ir.array import shapes
from builder._ir.array.core import op
from builder._ir.value import Value
from builder._ops.contrib.activations import fast_gelu
from builder._ops.contrib.registry import contrib
from builder._ops.versions import Unsupported, known_rank

# The standard activations that can be fused, with the attributes that their parameters stand for.
_ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu", "Celu", "ThresholdedRelu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _activated(x: Value, activation: str, parameters: Sequence[float]) -> Value:
    match activation, parameters:
        case "", _:
            return x
        case "Clip", [low, high]:
            return x.clip(low, high)
        case "ScaledTanh", [alpha, beta]:
            return (x * beta).tanh() * alpha
        case "ParametricSoftplus", [alpha, beta]:
            return (x * beta).softplus() * alpha
    names = _ACTIVATIONS.get(activation)
    if names is None or len(parameters) < len(names):
        raise Unsupported(f"Its activation {activation!r:.80} with the parameters {list(parameters)} is not supported.")
    return op(activation, x, **dict(zip(names, parameters, strict=False)))


@contrib("FusedGemm", typed_by=0)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    y = op("Gemm", a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    parameters = activation_alpha, activation_gamma if activation == "Selu" else activation_beta
    return _activated(y, activation, [number for number in parameters if number is not None])


@contrib("FusedMatMul", "TransposeMatMul", typed_by=0)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    if transA and known_rank(b) == 1 < known_rank(a):
        raise Unsupported("onnxruntime ignores `transA` where B is a vector. Give B a second axis.")
    y = _transposed(a, transBatchA, transA) @ _transposed(b, transBatchB, transB)
    return y if alpha == 1 else y * alpha


def _transposed(x: Value, batch: int, matrix: int) -> Value:
    """With `batch`, the rows of each matrix lie along the first axis. A vector is never transposed."""
    x = shapes.move_axis(x, 0, known_rank(x) - 2) if batch else x
    return x.swapaxes(-1, -2) if matrix and known_rank(x) > 1 else x


@contrib("GemmFastGelu", typed_by=0)
def gemm_fast_gelu(x: Value, weight: Value, bias: Value | None = None) -> Value:
    return fast_gelu(x @ weight, bias)


@contrib("FusedConv", typed_by=0)
def fused_conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: object,
) -> Value:
    y = op("Conv", x, weight, bias, **window)
    return _activated(y if skip is None else y + skip, activation, activation_params)


@contrib("NhwcConv", typed_by=0)
def nhwc_conv(x: Value, weight: Value, bias: Value | None = None, **window: object) -> Value:
    y = op("Conv", shapes.move_axis(x, -1, 1), shapes.move_axis(weight, -1, 1), bias, **window)
    return shapes.move_axis(y, 1, -1)
