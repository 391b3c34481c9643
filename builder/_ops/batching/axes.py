"""Ops that act along some axes, and treat the others alike: reductions, softmax, normalizations and sorting."""

from builder._ops.batching.registry import Call, Results, batching

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"


@batching(*(f"Reduce{name}" for name in _REDUCTIONS.split()))
def _reduce(call: Call) -> Results:
    if not call.maps_only(0):
        return None
    x, axes, rank = call[0], call.optional(1), call.rank()
    length = 0 if axes is None else axes.size
    keeps_all = call.node.attr("noop_with_empty_axes")
    if not (isinstance(length, int) or keeps_all):
        return None
    if length != 0 and rank:
        return call.emit(x, call.axes(1, rank))
    if keeps_all or not rank:
        return call.emit(x.unsqueeze(1), [1], keepdims=0)
    return call.emit(x, list(range(1, rank + 1)))


@batching("ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "LpNormalization", "Softmax", "Split", "TopK")
@batching("LayerNormalization", "RMSNormalization")
def _along_an_axis(call: Call) -> Results:
    return call.emit(*call.inputs, axis=call.axis()) if call.maps_only(0) else None


@batching("CumSum", "CumProd")
def _accumulate(call: Call) -> Results:
    return call.emit(call[0], call.axes(1, call.rank())) if call.maps_only(0) else None


@batching("DFT")
def _fourier(call: Call) -> Results:
    if not call.maps_only(0):
        return None
    return call.emit(call[0], call.optional(1), None if call.optional(2) is None else call.axes(2, call.rank()))


@batching("Det", "Trilu")
def _on_the_last_axes(call: Call) -> Results:
    return call.emit(*call.inputs) if call.maps_only(0) else None
