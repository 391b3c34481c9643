"""Undoing a broadcast."""

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.value import Value
from verify._exports import INT64


def sum_to(g: Value, like: Value) -> Value:
    """`g`, summed over the axes along which `like` was broadcast to its shape."""
    wide, narrow = g._type.shape, like._type.shape
    if narrow == ():
        return g if wide == () else g.sum()
    if wide is None or narrow is None:
        return _sum_at_run_time(g, like)
    added = len(wide) - len(narrow)
    stretched = [axis for axis, size in enumerate(narrow, added) if size != wide[axis]]
    if any(not isinstance(narrow[axis - added], int) for axis in stretched):
        return _sum_at_run_time(g, like)
    ones = [axis for axis in stretched if narrow[axis - added] == 1]
    if not ones:
        return g.sum(list(range(added)))
    return g.sum([*range(added), *ones], keepdims=True).squeeze(list(range(added)))


def _sum_at_run_time(g: Value, like: Value) -> Value:
    """A symbolic size may turn out to be 1, and only then is its axis summed."""
    shape = op("Shape", like)
    added = op("Shape", op("Shape", g)) - op("Shape", shape)
    aligned = op("Concat", core.full(g._graph, added, 1, INT64), shape, axis=0)
    axes = op("NonZero", aligned == 1).ravel()
    return shapes.reshape(op("ReduceSum", g, axes, keepdims=1, noop_with_empty_axes=1), shape)
