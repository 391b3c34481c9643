"""Elementwise ops."""

from builder._ir.array.elementwise import clip
from builder._ops import traits
from builder._ops.batching.registry import Call, Results, batching

_OTHERS = "BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast IsInf IsNaN Not RegexFullMatch StringConcat"


@batching(*(traits.UNARY | traits.BROADCASTING | set(_OTHERS.split())) - {"Clip", "PRelu"})
def _broadcast(call: Call) -> Results:
    indices = range(len(call.inputs))
    rank = max(map(call.rank, indices))
    return call.emit(*(call.aligned(index, rank) for index in indices))


@batching("PRelu")
def _prelu(call: Call) -> Results:
    return call.emit(call.stacked(0), call.aligned(1, call.rank()))


@batching("Clip")
def _clip(call: Call) -> Results:
    if call.maps_only(0):
        return call.emit(*call.inputs)
    low, high = (None if call.optional(index) is None else call.aligned(index, call.rank()) for index in (1, 2))
    return clip(call.stacked(0), low, high)


@batching("Identity")
def _identity(call: Call) -> Results:
    x = call[0]
    return x._graph.assume(x, x._type, stop_gradient=True) if call.node.stops_gradient else x


@batching("QuantizeLinear", "DequantizeLinear")
def _quantization(call: Call) -> Results:
    if not call.maps_only(0) or call.node.attrs.get("block_size"):
        return None
    return call.emit(*call.inputs, axis=call.axis() if call.rank(1) else None)
