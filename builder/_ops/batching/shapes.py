"""Ops that read shapes, or move elements without looking at them."""

import math
from functools import partial
from typing import Any

import numpy as np

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.branches import branch
from builder._ir.literals import lift
from builder._ir.value import Value
from builder._ops.batching.registry import Call, Results, batching
from verify._exports import INT64


@batching("Shape")
def _shape(call: Call) -> Results:
    start, end, _ = slice(call.node.attr("start"), call.node.attr("end")).indices(call.rank())
    return op("Shape", call[0], start=start + 1, end=max(start, end) + 1)


@batching("Size")
def _size(call: Call) -> Results:
    return lift(call[0]._graph, math.prod(call.dims()), INT64)


def _joined(first: Any, rest: Value) -> Value:
    return op("Concat", lift(rest._graph, [first], INT64), rest, axis=0)


@batching("Reshape")
def _reshape(call: Call) -> Results:
    """The sizes 0 and -1 are worked out for one row, since with no rows -1 could be anything."""
    length = call[1].size
    if not (call.maps_only(0) and isinstance(length, int)):
        return None
    x, request, own = call[0], call[1], call.dims()
    copies_zeros = not call.node.attr("allowzero")
    if request._type.contents and (fixed := core.fixed_shape(call.node.y)) is not None:
        return x.reshape([call.count, *fixed])
    if numbers := request._type.numbers:
        sizes = [own[axis] if size == 0 and copies_zeros else size for axis, size in enumerate(numbers)]
        if -1 in numbers:
            at = numbers.index(-1)
            sizes[at] = math.prod(own) // math.prod(sizes[:at] + sizes[at + 1 :])
        return x.reshape([call.count, *sizes])
    if not length:  # the request is still read, since an assertion may be part of it
        return x.reshape(_joined(call.count, request))
    if copies_zeros:
        request = op("Where", request == 0, [*own, *[0] * length][:length], request)
    given = op("Max", op("ReduceProd", abs(request)), 1)
    return x.reshape(_joined(call.count, op("Where", request < 0, op("Div", math.prod(own), given), request)))


@batching("Flatten")
def _flatten(call: Call) -> Results:
    sizes, axis = call.dims(), call.node.attr("axis")
    return call[0].reshape([call.count, math.prod(sizes[:axis]), math.prod(sizes[axis:])])


@batching("Squeeze")
def _squeeze(call: Call) -> Results:
    if call.optional(1) is None:
        sizes = call.dims()
        fixed = all(isinstance(size, int) for size in sizes)
        return call[0].squeeze([axis for axis, size in enumerate(sizes, 1) if size == 1]) if fixed else None
    return call.emit(call[0], call.axes(1, call.rank())) if call.maps_only(0) and call[1].size != 0 else None


@batching("Unsqueeze")
def _unsqueeze(call: Call) -> Results:
    added = call[1].size
    if not (call.maps_only(0) and isinstance(added, int)):
        return None
    return call.emit(call[0], call.axes(1, call.rank() + added)) if added else call[0]


@batching("Transpose")
def _transpose(call: Call) -> Results:
    order = call.node.attr("perm") or reversed(range(call.rank()))
    return call[0].transpose([0, *(axis + 1 for axis in order)])


@batching("Expand")
def _expand(call: Call) -> Results:
    length = call[1].size
    if not (call.maps_only(0) and isinstance(length, int)):
        return None
    return call.emit(call.aligned(0, max(length, call.rank())), call[1])


@batching("Tile")
def _tile(call: Call) -> Results:
    return call.emit(call[0], _joined(1, call[1])) if call.maps_only(0) else None


@batching("Concat")
def _concat(call: Call) -> Results:
    return call.emit(*map(call.stacked, range(len(call.inputs))), axis=call.axis())


@batching("Slice")
def _slice(call: Call) -> Results:
    length = call[1].size
    if not (call.maps_only(0) and isinstance(length, int)):
        return None
    axes = np.arange(1, length + 1, dtype=call[1].dtype) if call.optional(3) is None else call.axes(3, call.rank())
    return call.emit(*call.inputs[:3], axes, call.optional(4))


@batching("Pad")
def _pad(call: Call) -> Results:
    if not (call.maps_only(0) and call.rank()):
        return None
    axes = list(range(1, call.rank() + 1)) if call.optional(3) is None else call.axes(3, call.rank())
    pad = partial(call.emit, call[0], call[1], call.optional(2), axes)
    if call.node.attr("mode") != "wrap":
        return pad()
    # onnxruntime cannot wrap an empty tensor, whose result is the same in any mode.
    if isinstance(call.count, int):
        return pad() if call.count else pad(mode="constant")
    return branch(call.count > 0, pad, partial(pad, mode="constant"))
