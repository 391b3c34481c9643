"""Scatters. Each is written as a ScatterElements, which adds repeated indices exactly on several threads."""

import math
from collections.abc import Callable

from builder._ir.array import core, shapes
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import ranked
from builder._ops.decompositions import decompose, decomposition
from builder._ops.families.products import product_of_others
from builder._ops.gradients import REMARKS, gradient
from builder._ops.versions import Rewritten, Unsupported, down_from, emit_at, known_rank
from verify._exports import INT64, is_float

_MAX_ONE_HOT = 2**28  # elements of a one-hot matrix


# Gradients


for _scatter_op in ("Scatter", "ScatterElements", "ScatterND"):
    REMARKS[_scatter_op] = (
        "Without a reduction, the spec forbids repeated indices. If they occur, only the update that is written last "
        "gets the cotangent."
    )


@gradient("ScatterElements")
def scattered_into(node: Node, g: Value) -> Value:
    data, indices, updates = node.operands
    if node.attr("reduction") in ("none", None):
        return op("ScatterElements", g, indices, core.full_like(updates, 0), axis=node.attr("axis"))
    return _share(node, g, data, lambda totals: totals)


@gradient("ScatterElements", of=2)
def scattered_updates(node: Node, g: Value) -> Value:
    data, indices, updates = node.operands

    def of_own_group(totals: Value) -> Value:
        return core.shaped_like(op("GatherElements", totals, indices, axis=node.attr("axis")), updates)

    if node.attr("reduction") in ("none", None):
        labels = shapes.reshape_like(core.arange(g._graph, core.count(updates)), updates)
        blank = core.full(g._graph, core.shape_of(data), 0, labels.dtype)
        written = op("ScatterElements", blank, indices, labels, axis=node.attr("axis"))
        return where(of_own_group(written) == labels, of_own_group(g), 0)
    return _share(node, g, updates, of_own_group)


def _share(node: Node, g: Value, members: Value, of_own_group: Callable[[Value], Value]) -> Value:
    """The cotangents of `members`, which are the data or the updates."""
    data, indices, updates = node.operands
    axis, reduction = node.attr("axis"), node.attr("reduction")

    def scattered(how: str, into: Value, added: Value) -> Value:
        return op("ScatterElements", into, indices, added, axis=axis, reduction=how)

    def total(how: str, of: Callable[[Value], Value]) -> Value:
        return of_own_group(scattered(how, of(data), of(updates)))

    g = of_own_group(g)
    if reduction == "mul":
        return g * product_of_others(members, total)
    if reduction == "mean":
        return g / total("add", lambda x: core.full_like(x, 1))
    if reduction in ("max", "min"):
        winners = data == node.y, updates == op("GatherElements", node.y, indices, axis=axis)
        ties = scattered("add", *(won.astype(g.dtype) for won in winners))
        return where(members == of_own_group(node.y), g / of_own_group(ties), 0)
    return g


# Decompositions


@decomposition("Scatter")
def _scatter(node: Node) -> Value:
    return op("ScatterElements", *node.operands, **node.attrs)


@decomposition("ScatterND")
def _scatter_tuples(node: Node) -> Value:
    data, indices, updates = node.operands
    positions = shapes.reshape_like(core.arange(data._graph, data.size), data)
    if indices.shape and indices.shape[-1] == 0:  # each empty tuple stands for the whole tensor
        targets = shapes.expand_like(positions, updates)
    else:
        targets = op("GatherND", positions, indices.astype("int64"))
    operands = [data.ravel(), targets.ravel(), updates.ravel()]
    (flat,) = data._graph.emit("ScatterElements", operands, node.attrs, opset=node.opset)  # where its reduction exists
    return shapes.reshape_like(flat, data)


REMARKS["TensorScatter"] = "It needs the rank of its input."


@decomposition("TensorScatter")
def _write_to_cache(node: Node) -> Value:
    cache, starts = ranked(node.x), node.input(2)
    update, axis = ranked(node.operands[1], cache.ndim), core.normal_axis(cache, node.attr("axis"))
    places = core.arange(cache._graph, core.dims(update)[axis]).unsqueeze(list(range(1, cache.ndim - axis)))
    if starts is not None:
        places = places + starts.unsqueeze(list(range(1, cache.ndim)))
    if node.attr("mode") == "circular":
        places = places % core.dims(cache)[axis]
    return op("ScatterElements", cache, shapes.expand_like(places, update), update, axis=axis)


# Versions


@down_from(29, "GatherND", "ScatterND", "ScatterElements")
def scatter_without_means(node: Node) -> Rewritten:
    """Opset 29 brought the mean, and int32 index tuples."""
    data, indices, *updates = node.operands
    indices = indices if node.op == "ScatterElements" else indices.astype(INT64)
    if node.attrs.get("reduction") != "mean":
        return emit_at(28, node, [data, indices, *updates])
    if node.op == "ScatterND":
        return decompose(node)
    if not is_float(data.dtype):
        raise Unsupported("A sum of integers could overflow on the way to their mean.")
    wide = [widened(each) for each in (data, *updates)]
    total, count = (
        emit_at(28, node, [into, indices, added], reduction="add")[0]
        for into, added in (wide, [core.full_like(each, 1) for each in wide])
    )
    return [(total / count).astype(data.dtype)]


@down_from(16, "ScatterElements")
def add_by_one_hot(node: Node) -> Rewritten:
    """A sum over the updates that each position's one-hot row selects."""
    if node.attr("reduction") != "add":
        return None
    data, indices, updates = node.operands
    if data.shape is None or updates.shape is None or not is_float(data.dtype):
        return None
    axis = core.normal_axis(data, node.attr("axis"))
    others = [other for other in range(data.ndim) if other != axis]
    if any(core.dims(data)[i] != core.dims(updates)[i] for i in others):
        return None
    size = core.dims(data)[axis]
    line = _one_line(indices, axis) if others else indices
    if isinstance(cells := (indices if line is None else line).size * size, int) and cells > _MAX_ONE_HOT:
        raise Unsupported(f"Adding by a one-hot matrix would take {cells:,} elements.")
    indices = (indices if line is None else line).astype("int64")
    hot = (indices + (indices < 0).astype("int64") * size).unsqueeze(-1) == core.arange(data._graph, size)
    if line is not None:
        return [data + _sums(updates.swapaxes(axis, -1), hot.astype(data.dtype)).swapaxes(axis, -1)]
    spread = op("Where", hot, updates.unsqueeze(-1), 0).sum(axis, keepdims=True)
    return [data + spread.swapaxes(axis, -1).squeeze(-1)]


def _sums(updates: Value, hot: Value) -> Value:
    """`updates @ hot`, where 0 times an infinity or a NaN is 0. A NaN counts as both infinities."""
    below, above = updates < math.inf, updates > -math.inf
    total = where(below & above, updates, 0) @ hot
    for within, infinity in ((below, math.inf), (above, -math.inf)):
        total = where((~within).astype(hot.dtype) @ hot > 0, total + infinity, total)
    return total


def _one_line(indices: Value, axis: int) -> Value | None:
    """The vector along `axis` that `indices` repeats, if an Expand makes it from one."""
    node = core.behind_identities(indices)._node
    line = [size if other == axis else 1 for other, size in enumerate(core.dims(indices))]
    if node and node.op == "Expand" and node.x.shape is not None and core.dims(node.x) == line:
        return node.x.ravel()
    return None


@down_from(11, "ScatterElements")
def scatter_under_the_old_name(node: Node) -> Rewritten:
    data, indices, updates = node.operands
    if node.attr("reduction") not in (None, "none") or data._graph.opset < 9:  # where Scatter begins
        return None
    axis = node.attr("axis") % known_rank(data)
    indices = indices + (indices < 0).astype(indices.dtype) * core.dims(data)[axis]
    return data._graph.emit("Scatter", [data, indices, updates], {"axis": axis}, opset=10)
