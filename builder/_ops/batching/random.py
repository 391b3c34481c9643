"""Random ops. Each row gets its own draw, even if all inputs are shared."""

from builder._ir.array import core
from builder._ops.batching.registry import Call, Results, batching
from verify._exports import FLOAT32


@batching("RandomNormal", "RandomUniform")
def _sample(call: Call) -> Results:
    node = call.node
    like = core.full(node.y._graph, [call.count, *node.attr("shape")], 0, FLOAT32)
    return core.op(f"{node.op}Like", like, **{**node.attrs, "shape": None, "dtype": node.attr("dtype")})


@batching("Bernoulli", "Dropout", "RandomNormalLike", "RandomUniformLike")
def _sample_like(call: Call) -> Results:
    return call.emit(call.stacked(0), *call.inputs[1:]) if call.maps_only(0) else None


@batching("Multinomial")
def _multinomial(call: Call) -> Results:
    return call.unmerged(call.emit(call.merged(0))[0])
