"""Gathers and scatters. Where the indices are mapped, each is paired with the number of its row."""

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.value import Value
from builder._ops.batching.registry import Call, Results, batching
from builder._ops.common import positions_along
from verify._exports import INT64


def _with_positions(tuples: Value, axes: int) -> Value:
    """Index tuples, each of which starts with its own position along the first `axes` axes."""
    column = [*core.dims(tuples)[:-1], 1]
    positions = [op("Expand", positions_along(tuples, axis), column) for axis in range(axes)]
    return op("Concat", *positions, tuples.astype(INT64), axis=-1)


@batching("Gather")
def _gather(call: Call) -> Results:
    data, indices, axis = call[0], call[1], call.axis() - 1
    if call.maps_only(0):
        return call.emit(data, indices, axis=axis + 1)
    if call.maps_only(1):
        return shapes.move_axis(call.emit(data, indices, axis=axis)[0], axis, 0)
    picked = op("GatherND", shapes.move_axis(data, axis + 1, 1), _with_positions(indices.unsqueeze(-1), 1))
    own, first = range(1, indices.ndim), indices.ndim
    order = [0, *range(first, first + axis), *own, *range(first + axis, picked.ndim)]
    return core.on_failure(picked, call.node.failure_message).transpose(order)


@batching("GatherElements", "ScatterElements")
def _elements(call: Call) -> Results:
    return call.emit(*map(call.stacked, range(len(call.inputs))), axis=call.axis())


@batching("GatherND")
def _gather_tuples(call: Call) -> Results:
    batch_axes = call.node.attr("batch_dims")
    if call.maps_only(1) and not batch_axes:
        return call.emit(*call.inputs)
    return call.emit(call.stacked(0), _with_positions(call.stacked(1), batch_axes + 1), batch_dims=None)


@batching("ScatterND")
def _scatter_tuples(call: Call) -> Results:
    return call.emit(call.stacked(0), _with_positions(call.stacked(1), 1), call.stacked(2))


@batching("Compress")
def _compress(call: Call) -> Results:
    if not call.maps_only(0):
        return None
    if call.node.attr("axis") is None:
        return call.emit(call[0].flatten(1), call[1], axis=1)
    return call.emit(*call.inputs, axis=call.axis())


@batching("OneHot")
def _one_hot(call: Call) -> Results:
    axis = call.node.attr("axis") % (call.rank() + 1)
    return call.emit(*call.inputs, axis=axis + 1) if call.maps_only(0) else None
