"""Float kernels that lose a tail, a limit, a NaN or the digits of a long sum."""

import math

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.decompositions import decompose
from builder._ops.versions import Rewritten
from builder._ops.workarounds.common import HAS_WHERE
from builder._ops.workarounds.registry import emit_again, workaround
from verify._exports import FLOAT32, is_float

_SATURATED = 40  # beyond it a sigmoid rounds to 1 in float64, and its gradient cannot overflow float32
_LONG = 2**16  # elements, from which a float32 sum can drift by 1e-4


@workaround("Sigmoid", if_imported=False)
def _sigmoid(node: Node) -> Rewritten:
    """The kernel is off by 1e-7 everywhere, so that sigmoid(-20) is 0. That is within the rounding of 16 bits."""
    if node.x.dtype.itemsize < 4:
        return None
    growth = _at_most(node.x, _SATURATED).exp()
    return [growth / (growth + 1)]


@workaround("Swish", if_imported=False)
def _swish(node: Node) -> Rewritten:
    return decompose(node)


@workaround("Tanh", if_imported=False)
def _tanh(node: Node) -> Rewritten:
    """The float32 kernel passes 1 between 8.35 and 9."""
    return [op("Clip", emit_again(node, node.inputs)[0], -1, 1)] if node.x.dtype == FLOAT32 else None


@workaround("Sign", if_imported=False)
def _sign(node: Node) -> Rewritten:
    """The float16 kernel gives 0 for a NaN."""
    return [emit_again(node, [node.x.astype(FLOAT32)])[0].astype("float16")] if node.x.dtype == "float16" else None


@workaround("ReduceMax", "ReduceMin", if_imported=False)
def _extreme(node: Node) -> Rewritten:
    """The kernel keeps a NaN only at some places. A sum of magnitudes is NaN if one is there, and else not negative."""
    if not is_float(node.x.dtype):
        return None
    axes = node.attr("axes") if node.input(1) is None else node.input(1)
    settings = {name: value for name, value in node.attrs.items() if name != "axes"}
    return [emit_again(node, node.inputs)[0] - _at_most(op("ReduceSum", abs(node.x), axes, **settings), 0)]


@workaround("ArgMax", "ArgMin", if_imported=False)
def _position_of_extreme(node: Node) -> Rewritten:
    """A NaN is the extreme, as in NumPy."""
    if not is_float(node.x.dtype) or node.x._graph.opset < HAS_WHERE:
        return None
    is_nan = op("IsNaN", node.x).astype(FLOAT32)
    any_nan = op("ReduceSum", is_nan, [node.attr("axis")], keepdims=node.attr("keepdims")) > 0
    return [op("Where", any_nan, op("ArgMax", is_nan, **node.attrs), emit_again(node, node.inputs)[0])]


@workaround("ReduceMean", if_imported=False)
def _mean(node: Node) -> Rewritten:
    """The kernel's mean of no elements is 0."""
    return None if _is_over_pixels(node) else _nan_if_empty(node)


@workaround("ReduceMean", if_exported=False)
def _mean_of_pixels(node: Node) -> Rewritten:
    """An export keeps a global average pool as one node, which runtimes recognize."""
    return _nan_if_empty(node) if _is_over_pixels(node) else None


@workaround("ReduceMean", "ReduceSum", if_exported=False)
def _total_in_float64(node: Node) -> Rewritten:
    """The kernel adds all elements in one run: the mean of 2**25 equal numbers is 4% off."""
    return (
        [emit_again(node, [node.x.astype("float64"), *node.inputs[1:]])[0].astype(FLOAT32)]
        if _is_long_total(node)
        else None
    )


@workaround("ReduceMean", "ReduceSum", if_imported=False)
def _total_by_rows(node: Node) -> Rewritten:
    """Many runtimes lack float64, so an export reduces one axis at a time, which keeps each sum short."""
    if not _is_long_total(node) or node.x.shape is None or node.x.ndim < 2:
        return None
    if core.usual_count(node.x) < _LONG and sum(not isinstance(size, int) for size in node.x.shape) < 2:
        return None
    rows = node.x
    for axis in range(node.x.ndim - 1, 0, -1):
        rows = op(node.op, rows, [axis])
    return emit_again(node, [rows, *node.inputs[1:]])


def _is_long_total(node: Node) -> bool:
    """Whether the user's node reduces all of a float32 tensor that may be large."""
    fixed = core.fixed_shape(node.x)
    large = fixed is None or math.prod(fixed) >= _LONG
    whole = node.y._type.shape is not None and set(node.y._type.shape) <= {1}
    return large and whole and node.x.dtype == FLOAT32 and node.origin.phase == "forward"


def _reduced_axes(node: Node) -> list[int]:
    """The reduced axes: all axes if they are computed at run time, and none if the rank is unknown."""
    listed, rank = node.input(1), len(node.x._type.shape or ())
    axes = node.attr("axes") if listed is None else listed._type.numbers
    return sorted(axis % rank for axis in (rank and axes) or range(rank))


def _is_over_pixels(node: Node) -> bool:
    return _reduced_axes(node) == [2, 3] and node.x.ndim == 4


def _nan_if_empty(node: Node) -> Rewritten:
    shape = node.x._type.shape
    filled = shape is not None and all(isinstance(shape[axis], int) and shape[axis] for axis in _reduced_axes(node))
    if filled or not is_float(node.x.dtype):
        return None
    return [emit_again(node, node.inputs)[0] / op("Size", node.x).astype(bool).astype(node.x.dtype)]


def _at_most(x: Value, limit: int) -> Value:
    """min(x, limit), which keeps a NaN. Clip is faster than Min, but its early kernels have only float32."""
    return op("Clip", x, -math.inf, limit) if x.dtype == FLOAT32 else op("Min", x, limit)
