"""Normalizations. Each centres before it squares: E[x²] - E[x]² is off by 0.5 at a mean of 1,000."""

import math
from collections.abc import Sequence
from typing import Any

from builder._ir.array import core, shapes
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import shifted_slices
from builder._ops.decompositions import decompose, decomposition
from builder._ops.gradients import REMARKS
from builder._ops.versions import Rewritten, down_from, refuse_across

# Decompositions


def per_channel(vector: Value, x: Value) -> Value:
    """`vector`, shaped to broadcast along axis 1 of `x`."""
    return vector.unsqueeze(list(range(1, x.ndim - 1)))


def _mean(x: Value, axes: Any) -> Value:
    return op("ReduceMean", x, axes, keepdims=1)


def inverse_root_mean_square(x: Value, axes: Any, epsilon: float) -> Value:
    return op("Reciprocal", (_mean(x * x, axes) + epsilon).sqrt())


def centre(x: Value, axes: Any) -> tuple[Value, Value]:
    """`x` less its mean, and that mean. A second mean takes up the rounding of the first, so equal numbers give 0."""
    mean = _mean(x, axes)
    shifted = x - core.stop_gradient(mean)
    return shifted - _mean(shifted, axes), mean


def _standardized(node: Node, x: Value, axes: Any) -> tuple[Value, Value, Value]:
    """`x` at mean 0 and variance 1, with the mean and the inverse deviation that it had."""
    centred, mean = centre(widened(x), axes)
    inverse = inverse_root_mean_square(centred, axes, node.attr("epsilon"))
    return (centred * inverse).astype(x.dtype), mean, inverse


def _with_channels(x: Value) -> Value:
    """`x` with a known rank: the axes after the channels can be taken as one."""
    return op("Reshape", x, [0, 0, -1]) if x.shape is None else x


def _restored(y: Value, x: Value) -> Value:
    return shapes.reshape_like(y, x) if x.shape is None else y


def _scaled_by_channel(node: Node, x: Value) -> Value:
    _, scale, bias = node.operands
    return x * per_channel(scale, x) + per_channel(bias, x)


@decomposition("BatchNormalization")
def batch_normalization(node: Node) -> Sequence[Value]:
    x = widened(_with_channels(node.x))
    scale, bias, mean, var = (vector.astype(x.dtype) for vector in node.operands[1:])
    statistics = []
    if node.attr("training_mode"):
        others = [axis for axis in range(x.ndim) if axis != 1]
        mean, var = x.mean(others), x.var(others)
        keep = node.attr("momentum")
        pairs = zip(node.operands[3:], (mean, var), strict=True)
        statistics = [old * keep + new.astype(old.dtype) * (1 - keep) for old, new in pairs]
    factor = scale / (var + node.attr("epsilon")).sqrt()
    y = (x - per_channel(mean, x)) * per_channel(factor, x) + per_channel(bias, x)
    return [_restored(y.astype(node.x.dtype), node.x), *statistics]


@decomposition("InstanceNormalization")
def _instance_normalization(node: Node) -> Value:
    x = _with_channels(node.x)
    standard, _, _ = _standardized(node, x, list(range(2, x.ndim)))
    return _restored(_scaled_by_channel(node, standard), node.x)


REMARKS["GroupNormalization"] = "From opset 21. onnx has withdrawn the version of opset 18, and its checker refuses it."


@decomposition("GroupNormalization")
def _group_normalization(node: Node) -> Value:
    x, groups = _with_channels(node.x), node.attr("num_groups")
    batch, channels, *sizes = core.dims(x)
    standard, _, _ = _standardized(node, x.reshape(batch, groups, channels // groups * math.prod(sizes)), [2])
    return _restored(_scaled_by_channel(node, shapes.reshape_like(standard, x)), node.x)


def _trailing_axes(node: Node) -> Any:
    x, axis = node.x, node.attr("axis")
    if x.shape is not None:
        return list(range(core.normal_axis(x, axis), x.ndim))
    return list(range(axis, 0)) if axis < 0 else op("Range", axis, op("Size", op("Shape", x)), 1)


@decomposition("LayerNormalization")
def _layer_normalization(node: Node) -> Sequence[Value]:
    x, scale, *bias = node.operands
    standard, mean, inverse = _standardized(node, x, _trailing_axes(node))
    results = [standard * scale + bias[0] if bias else standard * scale, mean, inverse]
    return [new.astype(old.dtype) for new, old in zip(results, node.outputs, strict=False)]


@decomposition("RMSNormalization")
def _rms_normalization(node: Node) -> Value:
    x, scale = widened(node.x), node.operands[1]
    inverse = inverse_root_mean_square(x, _trailing_axes(node), node.attr("epsilon"))
    return ((x * inverse).astype(scale.dtype) * scale).astype(node.y.dtype)


@decomposition("MeanVarianceNormalization")
def _mean_variance_normalization(node: Node) -> Value:
    x, axes = widened(node.x), list(node.attr("axes")) or None
    centred, _ = centre(x, axes)
    # The Relu changes no value. It stops the root's infinite slope at a variance of 0.
    deviation = _mean(centred * centred, axes).relu().sqrt()
    epsilon: float = node.attrs.get("epsilon", 1e-9)
    return (centred / (deviation + epsilon)).astype(node.x.dtype)


@decomposition("LpNormalization")
def _lp_normalization(node: Node) -> Value:
    x = widened(node.x)
    norm = op(f"ReduceL{node.attr('p')}", x, [node.attr("axis")], keepdims=1)
    return (x / where(norm == 0, math.inf, norm)).astype(node.x.dtype)


@decomposition("LRN")
def _local_response(node: Node) -> Value:
    x, size = widened(node.x), node.attr("size")
    squares = (x * x).pad([(size - 1) // 2, size // 2], axes=[1])
    total = op("Sum", *shifted_slices(squares, 1, range(size), core.dims(x)[1]))
    y: Value = x * (node.attr("bias") + node.attr("alpha") / size * total) ** -node.attr("beta")
    return y.astype(node.x.dtype)


# Versions


@down_from(29, "MeanVarianceNormalization")
def write_in_primitive_ops(node: Node) -> Rewritten:
    return decompose(node)


refuse_across(7, "BatchNormalization")
refuse_across(9, "BatchNormalization", touches=lambda node: node.attr("spatial") == 0)
refuse_across(14, "BatchNormalization", touches=lambda node: len(node.outputs) > 1)
