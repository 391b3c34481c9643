"""Ops that make a tensor from a few numbers."""

import numpy as np

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import tiled
from builder._ops.gradients import NO_FLOAT_INPUT, ONLY_SHAPE, ZERO, gradient
from builder._ops.versions import Rewritten, down_from, emit_at, known_rank
from verify._exports import FLOAT32, INT64, is_float

# Gradients


@gradient("OneHot")
@gradient("OneHot", "Range", of=1)
def piecewise_constant(node: Node, g: Value) -> None:
    """Indices, depth and limit only decide whole numbers."""


@gradient("OneHot", of=2)
def off_and_on(node: Node, g: Value) -> Value:
    indices, depth, values = node.operands
    hot = op("OneHot", indices, depth, values._graph.constant(np.array([0, 1], values.dtype)), **node.attrs) == 1
    return op("Concat", *(part.sum().unsqueeze(0) for part in (where(hot, 0, g), where(hot, g, 0))), axis=0)


@gradient("Range")
def start(node: Node, g: Value) -> Value:
    return shapes.reshape_like(g.sum(), node.x)


@gradient("Range", of=2)
def delta(node: Node, g: Value) -> Value:
    return shapes.reshape_like((g * core.arange(g._graph, g.size).astype(g.dtype)).sum(), node.operands[2])


ZERO["EyeLike"] = ONLY_SHAPE
ZERO.update(dict.fromkeys(["Constant", "ConstantOfShape", "TfIdfVectorizer"], NO_FLOAT_INPUT))


# Versions


@down_from(11, "OneHot")
def count_classes_from_the_front(node: Node) -> Rewritten:
    indices, depth, values = node.operands
    integers, axis = indices.astype(INT64), node.attr("axis")
    axis = axis if axis >= -1 else axis + known_rank(indices) + 1
    wrapped = where(integers < 0, integers + depth.astype(INT64).reshape([]), integers).astype(indices.dtype)
    return emit_at(10, node, [wrapped, depth, values], axis=axis)


@down_from(9, "ConstantOfShape")
def tile_one_element(node: Node) -> Rewritten:
    return [tiled(np.asarray(node.attrs.get("value", np.float32(0))), node.x)]


@down_from(11, "Range")
def number_the_positions(node: Node) -> Rewritten:
    """Runtimes differ in how they round a range of floats, so only integers are rebuilt."""
    start, limit, delta = (each.reshape([1]).astype(INT64) for each in node.operands)
    if is_float(node.x.dtype):
        return None
    count = op("Div", limit - start + delta - where(delta < 0, -1, core.full_like(delta, 1)), delta)
    positions = op("NonZero", core.full(start._graph, where(count < 0, 0, count), 1, FLOAT32)).squeeze(0)
    return [(start + positions * delta).astype(node.x.dtype)]
