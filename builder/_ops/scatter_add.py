"""Adding elements into zeros at given positions, which is the gradient of picking them.

Every sum over repeated indices is a ScatterElements: onnxruntime's ScatterND loses updates on several threads.
"""

from typing import Any

from builder._ir.array import core, shapes
from builder._ir.array.core import op, widened
from builder._ir.node import Node
from builder._ir.value import Value


def scatter_along(
    g: Value, positions: Value, axis: int, size: Any, *, repeats: bool, failure_message: str | None = None
) -> Value:
    """Zeros with `size` along `axis`, to which each slice of `g` is added at its position."""
    sizes = core.dims(g)
    line = positions.reshape([sizes[axis] if other == axis else 1 for other in range(g.ndim)])
    return scatter_into_zeros(
        [*sizes[:axis], size, *sizes[axis + 1 :]], shapes.expand_like(line, g), g, axis, repeats, failure_message
    )


def place_along(g: Value, start: int | Value, axis: int, size: Any) -> Value:
    """Zeros with `size` along `axis`, in which `g` lies from `start` on. It is far faster than a scatter."""
    return g.pad([start, size - core.dims(g)[axis] - start], axes=[axis])


def scatter_into_zeros(
    shape: Value | core.Dims, indices: Value, g: Value, axis: int, repeats: bool, failure_message: str | None
) -> Value:
    """Zeros of `shape`, to which each element of `g` is added at its index along `axis`.

    Unless an index `repeats`, the scatter needs no reduction, and so is faster and exists from opset 11. Otherwise it
    adds in float32 or wider, since onnxruntime cannot add float16s in a scatter.
    """
    updates = widened(g) if repeats else g
    zeros = core.full(g._graph, shape, 0, updates.dtype)
    summed = op("ScatterElements", zeros, indices, updates, axis=axis, reduction="add" if repeats else None)
    return core.on_failure(summed, failure_message).astype(g.dtype)


def add_at(updates: Value, positions: Value, axis: int, size: Any) -> Value:
    """Like `scatter_along` with repeats, for decompositions, which choose the dtype of the sum themselves."""
    sizes = core.dims(updates)
    line = positions.reshape([sizes[axis] if other == axis else 1 for other in range(len(sizes))])
    zeros = core.full(updates._graph, [*sizes[:axis], size, *sizes[axis + 1 :]], 0, updates.dtype)
    return op("ScatterElements", zeros, op("Expand", line, sizes), updates, axis=axis, reduction="add")


def by_tracing(node: Node, g: Value, *, repeats: bool) -> Value:
    """The gradient of any op that only moves elements. Applied to their positions, the op tells where each went."""
    x = node.x
    positions = shapes.reshape_like(core.arange(g._graph, x.size), x)
    settings = [None if node.op == "Pad" and index == 2 else each for index, each in enumerate(node.inputs)]
    moved = op(node.op, positions, *settings[1:], **node.attrs)
    return shapes.reshape_like(scatter_along(g.ravel(), moved.ravel(), 0, x.size, repeats=repeats), x)
