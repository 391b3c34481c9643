"""RotaryEmbedding."""

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import ranked
from builder._ops.decompositions import decomposition
from builder._ops.gradients import REMARKS

REMARKS["RotaryEmbedding"] = "With `num_heads` it needs the rank of X."


@decomposition("RotaryEmbedding")
def _rotary_embedding(node: Node) -> Value:
    x, positions = ranked(node.x, None if node.attr("num_heads") else 4), node.input(3)
    heads_axis = 1 if x.ndim == 4 else 2
    if x.ndim == 3:
        batch, length, hidden = core.dims(x)
        x = x.reshape(batch, length, node.attr("num_heads"), hidden // node.attr("num_heads"))
    cos, sin = (
        ranked(cache if positions is None else op("Gather", cache, positions), 3).unsqueeze(heads_axis)
        for cache in node.operands[1:3]
    )
    *outer, width = core.dims(x)
    rotated = node.attr("rotary_embedding_dim") or width
    pair_axis, pair_shape = (4, [rotated // 2, 2]) if node.attr("interleaved") else (3, [2, rotated // 2])
    pairs = shapes.crop(x, [3], [0], [rotated]).reshape(*outer, *pair_shape)
    real, imaginary = x._graph.emit("Split", [pairs, [1, 1]], {"axis": pair_axis}, 2)
    cos, sin = cos.unsqueeze(pair_axis), sin.unsqueeze(pair_axis)
    y = op("Concat", cos * real - sin * imaginary, sin * real + cos * imaginary, axis=pair_axis).reshape(
        *outer, rotated
    )
    return shapes.reshape_like(y if rotated == width else op("Concat", y, x[..., rotated:], axis=3), node.x)
