"""onnxruntime's RotaryEmbedding, which differs from the standard op in its inputs and its defaults."""

from builder._ir.array import core, shapes
from builder._ir.value import Value
from builder._ops.common import ranked, size_value
from builder._ops.contrib.registry import contrib
from builder._ops.versions import Unsupported

_HAS_ROTARY_EMBEDDING = 23


def rotated(x: Value, positions: Value, cos: Value, sin: Value, interleaved: int, heads: int | None = None) -> Value:
    """Rotates as much of each head as the caches cover. `x` has `heads` in its last axis, or else in its second."""
    graph = x._graph
    attrs = {"interleaved": int(interleaved == 1), "num_heads": heads, "rotary_embedding_dim": 2 * _pairs(cos)}
    inputs = [x, ranked(cos, 2), ranked(sin, 2), positions]
    return graph.emit("RotaryEmbedding", inputs, attrs, opset=max(graph.opset, _HAS_ROTARY_EMBEDDING))[0]


def _pairs(cache: Value) -> int:
    if not isinstance(pairs := core.dims(ranked(cache, 2))[1], int):
        raise Unsupported("The width of its cos cache is unknown. Give it a fixed one with .reshape(...).")
    return pairs


@contrib("RotaryEmbedding", typed_by=0)
def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,  # no kernel applies it
) -> Value:
    if is_packed_batching:
        raise Unsupported("Packed batches are not supported.")
    if rotary_embedding_dim:  # the caches may be as wide as the whole head needs
        cos, sin = (shapes.crop(ranked(cache, 2), [1], [0], [rotary_embedding_dim // 2]) for cache in (cos, sin))
    batch, *_, length, hidden = core.dims(x)
    if positions.ndim < 2:  # the position of the first token
        counted = core.arange(x._graph, length) + size_value(x, positions)
        positions = core.op("Expand", counted, [batch, length])
    if x.ndim == 3 and not num_heads:
        if not isinstance(hidden, int):
            raise Unsupported("The size of its input's last axis is unknown. Give it one with .reshape(...).")
        num_heads = hidden // (2 * _pairs(cos))
    return rotated(x, positions, cos, sin, interleaved, num_heads if x.ndim == 3 else None)
