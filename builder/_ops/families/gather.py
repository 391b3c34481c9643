"""Gathers, and other ops that pick elements."""

import math
from typing import Any

import numpy as np

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops import traits
from builder._ops.common import positions_along, ranked
from builder._ops.gradients import gradient
from builder._ops.scatter_add import by_tracing, place_along, scatter_along, scatter_into_zeros
from builder._ops.versions import Rewritten, Unsupported, down_from, emit_at, known_input, known_rank, up_to

# Gradients


def _may_repeat(indices: Value, size: Any) -> bool:
    known = indices._array
    if known is not None and isinstance(size, int) and size:
        return np.unique(known % size).size < known.size
    return bool(indices.size != 1)


def _counts_up(node: Node) -> bool:
    """Whether the node is a Range of consecutive numbers, none of them negative."""
    return node.op == "Range" and node.operands[2]._type.numbers == (1,) and min(node.x._type.numbers or [-1]) >= 0


def _start_of_range(node: Node, size: Any) -> int | Value | None:
    """The first position that a Gather picks, if it is known to pick a range, as a slice does."""
    indices = source = node.operands[1]
    while source._node and source._node.op in traits.VIEWS:
        source = source._node.x
    known, made = indices._type.numbers if source._array is None else source._array.ravel(), source._node
    if known is not None and len(known):
        if (np.diff(known) != 1).any() or known[0] < 0 <= known[-1]:
            return None
        if isinstance(size, int) and -size <= known[0] and known[-1] < size:
            return int(known[0]) % size
    elif not (made and _counts_up(made)):
        return None
    # This Gather fails on an index that is out of range, as the node would.
    positions = op("Gather", core.arange(indices._graph, size), indices.ravel())
    return core.on_failure(positions, node.failure_message)[:1].sum()


@gradient("Gather")
def gather(node: Node, g: Value) -> Value:
    data, indices = node.operands
    if data.shape is None:
        return by_tracing(node, g, repeats=True)
    axis, sizes = core.normal_axis(data, node.attr("axis")), core.dims(data)
    if indices.shape is None or indices.ndim != 1:
        g = g.reshape([*sizes[:axis], indices.size, *sizes[axis + 1 :]])
    if (start := _start_of_range(node, sizes[axis])) is not None:
        return place_along(g, start, axis, sizes[axis])
    repeats = _may_repeat(indices, sizes[axis])
    return scatter_along(g, indices, axis, sizes[axis], repeats=repeats, failure_message=node.failure_message)


@gradient("GatherElements")
def gather_elements(node: Node, g: Value) -> Value:
    data, indices = node.operands
    axis = node.attr("axis")
    repeats = indices.shape is None or indices.shape[axis] != 1
    return scatter_into_zeros(core.shape_of(data), indices, g, axis, repeats, node.failure_message)


@gradient("GatherND")
def gather_tuples(node: Node, g: Value) -> Value:
    data, indices = node.operands
    if data.shape is None or indices.shape is None or not isinstance(indices.shape[-1], int):
        return by_tracing(node, g, repeats=True)
    sizes, indexed = core.dims(data), node.attrs.get("batch_dims", 0) + indices.shape[-1]
    rows, width = math.prod(sizes[:indexed]), math.prod(sizes[indexed:])
    picked = op("GatherND", core.arange(g._graph, rows).reshape(sizes[:indexed]), indices, **node.attrs)
    summed = scatter_along(g.reshape(picked.size, width), picked, 0, rows, repeats=True)
    return shapes.reshape_like(summed, data)


@gradient("Compress")
def compress(node: Node, g: Value) -> Value:
    return by_tracing(node, g, repeats=False)


@gradient("ReverseSequence")
def reverse_again(node: Node, g: Value) -> Value:
    return op("ReverseSequence", g, node.input(1), **node.attrs)


@gradient("TopK")
def top_k(node: Node, g: Value) -> Value:
    return op("ScatterElements", core.full_like(node.x, 0), node.outputs[1], g, axis=node.attr("axis"))


@gradient("Unique")
def unique(node: Node, g: Value) -> Value:
    """Equal elements share the cotangent evenly."""
    _, _, inverse, counts = g._graph.emit("Unique", [node.x], node.attrs, 4)
    axis = 0 if node.attr("axis") is None else core.normal_axis(ranked(g), node.attr("axis"))
    shares = g / counts.astype(g.dtype).unsqueeze(list(range(1, ranked(g, 1).ndim - axis)))
    return shapes.reshape_like(op("Gather", shares, inverse, axis=axis), node.x)


# Versions


@up_to(10, "TopK")
def count_to_input(node: Node) -> Rewritten:
    return emit_at(10, node, [node.x, [node.attr("k")]], k=None)


@down_from(10, "TopK")
def count_to_attribute(node: Node) -> Rewritten:
    (count,) = known_input(node, 1) or ()
    return emit_at(9, node, [node.x], k=count)


@down_from(11, "TopK")
def take_the_largest(node: Node) -> Rewritten:
    """Before 11 the result is always sorted, which an unsorted one may be too."""
    if not node.attr("largest"):
        raise Unsupported("It takes the smallest elements.")
    axis = node.attr("axis")
    return emit_at(10, node, node.inputs, axis=axis if axis >= -1 else axis + known_rank(node.x), sorted=None)


@down_from(11, "Gather")
def count_indices_from_the_front(node: Node) -> Rewritten:
    data, indices = node.operands
    axis = node.attr("axis") % known_rank(data)
    if indices._array is None or (indices._array < 0).any():
        size = core.dims(data)[axis]
        if indices._array is not None and isinstance(size, int):
            indices = data._graph.constant(np.where(indices._array < 0, indices._array + size, indices._array))
        else:
            indices = indices + (indices < 0).astype(indices.dtype) * size
    return emit_at(10, node, [data, indices], axis=axis)


@down_from(11, "GatherElements")
def gather_from_the_flat_tensor(node: Node) -> Rewritten:
    data, indices = node.operands
    axis = node.attr("axis") % min(known_rank(data), known_rank(indices))
    sizes = core.dims(data)
    # This Gather fails on an index that is out of range, as the node would.
    along = op("Gather", core.arange(data._graph, sizes[axis]), indices)
    first, *rest = (along if other == axis else positions_along(indices, other) for other in range(data.ndim))
    for size, position in zip(sizes[1:], rest, strict=True):
        first = first * size + position
    return [op("Gather", data.ravel(), first)]
