"""Quantization. Gradients treat its rounding as the identity (the straight-through estimator), as PyTorch's do."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.broadcast import sum_to
from builder._ops.common import ranked
from builder._ops.cotangents import is_integer
from builder._ops.decompositions import decomposition
from builder._ops.gradients import (
    INPUT_RULES,
    NO_FLOAT_INPUT,
    REMARKS,
    STRAIGHT_THROUGH,
    ZERO,
    gradient,
    joint_gradient,
)
from builder._ops.scatter_add import scatter_along
from builder._ops.versions import Rewritten, Unsupported, down_from, emit_at, up_to
from verify._exports import FLOAT32, DType

# Scales and zero points


def _is_single(setting: Value) -> bool:
    return set(setting.shape) <= {1} if setting.shape is not None else False


def _along(setting: Value, x: Value, axis: int) -> Value:
    """A scale or a zero point for all of `x`, or for each slice of an axis, shaped to broadcast against `x`."""
    if _is_single(setting):
        return setting.reshape([]) if setting.ndim else setting
    return setting.reshape([-1] + [1] * (ranked(x).ndim - 1 - core.normal_axis(x, axis)))


def _block_numbers(x: Value, axis: int, block: int) -> Value:
    return op("Div", core.arange(x._graph, core.dims(ranked(x))[axis]), block)


def _spread(node: Node, setting: Value, like: Value) -> Value:
    """The scale or the zero point of a QuantizeLinear or a DequantizeLinear, shaped to broadcast against `like`.

    That is any value of the shape of the node's input. onnxruntime cannot read the shape of 4-bit integers.
    """
    if (block := node.attr("block_size")) and not _is_single(setting):
        return op("Gather", setting, _block_numbers(like, node.attr("axis"), block), axis=node.attr("axis"))
    return _along(setting, like, node.attr("axis"))


def _collect(node: Node, terms: Value) -> Value:
    """Sums a term for each element of the node's input into one for each element of its scale."""
    scale = node.operands[1]
    if _is_single(scale):
        return shapes.reshape_like(terms.sum(), scale)
    axis, block = core.normal_axis(ranked(terms), node.attr("axis")), node.attr("block_size")
    if block:
        count = core.dims(ranked(scale, terms.ndim))[axis]
        return scatter_along(terms, _block_numbers(terms, axis, block), axis, count, repeats=True)
    # A vector of symbolic length may turn out to hold one scale for the whole tensor.
    return sum_to(terms.sum([other for other in range(terms.ndim) if other != axis]), scale)


def _scale(node: Node, like: Value) -> Value:
    return _spread(node, node.operands[1].astype(FLOAT32), like)


def _zero_point(node: Node, like: Value) -> Value | None:
    zero = _nonzero(node.input(2))
    return None if zero is None else _spread(node, _as_float(zero), like)


def _nonzero(zero_point: Value | None) -> Value | None:
    """A zero point, unless it is absent or known to be zero."""
    array = None if zero_point is None else zero_point._array
    return zero_point if array is None or array.any() else None


def _as_float(x: Value) -> Value:
    """Casts to float32. A constant of under 8 bits is first stored as bytes if the graph's opset lacks its dtype."""
    if x._array is not None and is_integer(x.dtype) and x.dtype.kind == "V" and x._graph.opset < 21:
        x = x._graph.constant(x._array.astype(np.int8), x.name)
    return x.astype(FLOAT32)


def _centered(x: Value, zero_point: Value | None) -> Value:
    return _as_float(x) if zero_point is None else _as_float(x) - zero_point.astype(FLOAT32)


def dequantized(x: Value, scale: Value, zero_point: Value | None, axis: int = 1) -> Value:
    """Dequantizes with one scale, or with one for each slice of `axis`. The zero point may be one for all slices."""
    if zero_point is not None and not core.same_shape(scale, zero_point):
        if not (_is_single(scale) and _is_single(zero_point)):
            return _centered(x, _along(zero_point, x, axis)).astype(scale.dtype) * _along(scale, x, axis)
        zero_point = shapes.reshape_like(zero_point, scale)
    return op("DequantizeLinear", x, scale, zero_point, axis=None if _is_single(scale) else axis)


def quantized(x: Value, scale: Value, zero_point: Value | None, dtype: DType) -> Value:
    """Quantizes with one scale, to the dtype of the zero point, or without one to `dtype`."""
    if scale.shape is not None and not _is_single(scale):
        raise Unsupported("Its result has more than one scale.")
    zero_point = core.full(x._graph, (), 0, dtype) if zero_point is None else zero_point
    return op("QuantizeLinear", x, *(each if each.shape == () else each.reshape([]) for each in (scale, zero_point)))


def matrix_setting(setting: Value, axis: int) -> Value:
    """A scale or a zero point for all of a matrix, its rows (`axis` -2) or its columns (-1), shaped to broadcast."""
    if _is_single(setting):
        return setting.reshape([]) if setting.ndim else setting
    return setting.unsqueeze(1) if axis == -2 and ranked(setting).ndim == 1 else setting


def centered_matrix(x: Value, zero_point: Value | None, axis: int) -> Value:
    """A quantized matrix as float32, less its zero point for each row (`axis` -2) or column (-1)."""
    zero_point = _nonzero(zero_point)
    return _centered(x, None if zero_point is None else matrix_setting(zero_point, axis))


# Gradients

STRAIGHT_THROUGH.update(
    ["QuantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"]
)
REMARKS |= {
    **dict.fromkeys(["QuantizeLinear", "QLinearMatMul", "QLinearConv"], "Straight through; zero where it saturates."),
    **dict.fromkeys(["DequantizeLinear", "MatMulInteger", "ConvInteger"], "Its quantized inputs get one too."),
    "DynamicQuantizeLinear": "Straight through. `y_scale` counts as a constant, unless `y` has no gradient.",
}
ZERO["DequantizePacked"] = NO_FLOAT_INPUT


def _unsaturated(node: Node, g: Value) -> Value:
    """`g`, with zeros where a QuantizeLinear clips its result to the range of its dtype."""
    dtype, steps, zero = node.y.dtype, node.x.astype(FLOAT32) / _scale(node, g), _zero_point(node, g)
    if not is_integer(dtype):
        return where((steps if zero is None else steps + zero).abs() < _overflow(dtype), g, 0)
    steps = steps.round() if zero is None else steps.round() + zero
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return where((steps > limits.min - 1) & (steps < limits.max + 1), g, 0)


def _overflow(dtype: DType) -> float:
    """Half a step above the largest number of a float dtype: all below that is only rounded."""
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return float(info.max) + float(info.eps) * 2.0 ** (int(np.log2(float(info.max))) - 1)


@gradient("QuantizeLinear")
def straight_through(node: Node, g: Value) -> Value:
    return _unsaturated(node, g) / _scale(node, g)


@gradient("QuantizeLinear", of=1)
def quantized_scale(node: Node, g: Value) -> Value:
    """Together with the gradient of a DequantizeLinear's scale, this is learned step size quantization."""
    return _collect(node, -straight_through(node, g) * node.x.astype(FLOAT32) / _scale(node, g))


@gradient("DequantizeLinear")
def dequantized_input(node: Node, g: Value) -> Value:
    return g * _scale(node, g)


@gradient("DequantizeLinear", of=1)
def dequantized_scale(node: Node, g: Value) -> Value:
    return _collect(node, g * _centered(node.x, _zero_point(node, g)))


@gradient("QuantizeLinear", "DequantizeLinear", "MatMulInteger", "ConvInteger", of=2)
@gradient("MatMulInteger", "ConvInteger", of=3)
def zero_point_cancels(node: Node, g: Value) -> None:
    """What a quantization adds, its reader subtracts."""


@joint_gradient("DynamicQuantizeLinear")
def dynamic_straight_through(node: Node, cotangents: list[Value | None]) -> Sequence[Value | None]:
    """The scale is (max(0, max(x)) - min(0, min(x))) / 255, so nothing saturates.

    It divides `y`, and multiplies what is computed from `y`. Only rounding noise is left of those two gradients, which
    PyTorch's observers drop too.
    """
    x, (of_y, of_scale, *_) = node.x, cotangents
    if of_y is not None:
        return [of_y / node.outputs[1]]
    if of_scale is None:
        return [None]
    ends = [(x == x.max()) & (x > 0), (x == x.min()) & (x < 0)]
    top, bottom = (where(end, of_scale / (255 * op("Max", end.astype(x.dtype).sum(), 1)), 0) for end in ends)
    return [top - bottom]


def _float_product(node: Node) -> Node:
    """The MatMul or the Conv that gives the numbers of a MatMulInteger or a ConvInteger."""
    (x, w), x_zero, w_zero = node.operands[:2], _nonzero(node.input(2)), _nonzero(node.input(3))
    if node.op == "MatMulInteger":
        product = centered_matrix(x, x_zero, -2) @ centered_matrix(w, w_zero, -1)
    else:
        kernel = _centered(w, None if w_zero is None else _along(w_zero, w, 0))
        product = op("Conv", _centered(x, x_zero), kernel, **node.attrs)
    assert product._node
    return product._node


@gradient("MatMulInteger", "ConvInteger")
def left_integers(node: Node, g: Value) -> Value | None:
    product = _float_product(node)
    return INPUT_RULES[product.op][0](product, g)


@gradient("MatMulInteger", "ConvInteger", of=1)
def right_integers(node: Node, g: Value) -> Value | None:
    product = _float_product(node)
    return INPUT_RULES[product.op][1](product, g)


# Decompositions


@decomposition("QLinearMatMul")
def _qlinear_matmul(node: Node) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.operands
    left = centered_matrix(a, a_zero, -2) * matrix_setting(a_scale.astype(FLOAT32), -2)
    right = centered_matrix(b, b_zero, -1) * matrix_setting(b_scale.astype(FLOAT32), -1)
    return quantized(left @ right, scale.astype(FLOAT32), zero, zero.dtype)


@decomposition("QLinearConv")
def _qlinear_conv(node: Node) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *biases = node.operands
    bias = [each.astype(FLOAT32) * x_scale * w_scale for each in biases]
    y = op("Conv", dequantized(x, x_scale, x_zero), dequantized(w, w_scale, w_zero, axis=0), *bias, **node.attrs)
    return quantized(y, scale, zero, zero.dtype)


# Versions


@down_from(21, "DequantizeLinear")
def dequantize_by_arithmetic(node: Node) -> Rewritten:
    """Before 21 there are no blocks, and no integers of 4 or 16 bits."""
    if node.attr("block_size") or node.x.dtype.name in ("int4", "uint4", "int16", "uint16"):
        return _by_arithmetic(node)
    return None


def _by_arithmetic(node: Node) -> Sequence[Value]:
    return [(_centered(node.x, _zero_point(node, node.x)) * _scale(node, node.x)).astype(node.y.dtype)]


@down_from(21, "QuantizeLinear")
def quantize_each_element(node: Node) -> Rewritten:
    """Before 21 there are no blocks, so each element gets a scale of its own. The zero point gives the dtype."""
    if not (node.attr("block_size") or node.attr("output_dtype")):
        return None
    x, scale, zero = node.x, node.operands[1], node.input(2)
    if zero is None:
        zero = core.shaped_like(core.full(x._graph, core.shape_of(scale), 0, FLOAT32), scale).astype(node.y.dtype)
    gone: dict[str, Any] = {"block_size": None, "output_dtype": None}
    if not node.attr("block_size"):
        return emit_at(20, node, [x, scale, zero], **gone)
    flat = [each.ravel() for each in (x, _spread(node, scale, x), _spread(node, zero, x))]
    return [shapes.reshape_like(emit_at(20, node, flat, axis=0, **gone)[0], x)]


@up_to(13, "QuantizeLinear", "DequantizeLinear")
@down_from(13, "QuantizeLinear", "DequantizeLinear")
def quantize_per_tensor(node: Node) -> Rewritten:
    """Before 13 there is one scale, which some exporters store as a vector."""
    x, *settings = node.operands
    if node.opset >= 13 and settings[0].shape not in ((), (1,)):
        if node.op == "DequantizeLinear":
            return _by_arithmetic(node)
        raise Unsupported("It may have a scale for each slice of an axis.")
    scalars = [each if each.shape == () else each.reshape([]) for each in settings]
    return emit_at(13 if node.opset < 13 else 12, node, [x, *scalars], axis=None)
