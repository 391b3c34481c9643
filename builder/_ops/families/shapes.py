"""Ops that rearrange, repeat, split and join."""

from collections.abc import Sequence

import numpy as np

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import elements, positions_along, tiled
from builder._ops.gradients import gradient, joint_gradient
from builder._ops.scatter_add import by_tracing
from builder._ops.versions import Rewritten, down_from, emit_at, known_input, known_rank, up_to

# Gradients


@gradient("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape_back(node: Node, g: Value) -> Value:
    return shapes.reshape_like(g, node.x)


@gradient("Transpose")
def transpose_back(node: Node, g: Value) -> Value:
    order = node.attr("perm")
    return g.transpose(np.argsort(order).tolist() if order else [])


@joint_gradient("Concat")
def concat(node: Node, cotangents: list[Value | None]) -> Sequence[Value]:
    axis = node.attr("axis")
    sizes = [part.length(axis) if part.shape is None else core.dims(part)[axis] for part in node.operands]
    return node.y._graph.emit("Split", [cotangents[0], sizes], {"axis": axis}, len(sizes))


@joint_gradient("Split")
def split(node: Node, cotangents: list[Value | None]) -> Sequence[Value]:
    parts = [core.full_like(y, 0) if g is None else g for y, g in zip(node.outputs, cotangents, strict=True)]
    return [op("Concat", *parts, axis=node.attr("axis"))]


@gradient("Tile")
def tile(node: Node, g: Value) -> Value:
    x, repeats = node.operands
    if x.shape is None:
        return by_tracing(node, g, repeats=True)
    pairs = zip(elements(repeats, x.ndim), core.dims(x), strict=True)
    return g.reshape([size for pair in pairs for size in pair]).sum(list(range(0, 2 * x.ndim, 2)))


@gradient("Trilu")
def triangle(node: Node, g: Value) -> Value:
    return op("Trilu", g, node.input(1), **node.attrs)


# Versions


@down_from(14, "Reshape")
def reshape_without_allowzero(node: Node) -> Rewritten:
    """Without `allowzero` a 0 copies the input's size, so an empty input must have size 0 along that axis."""
    x, shape = node.operands
    sizes = shape._type.numbers
    if not node.attr("allowzero") or (sizes is not None and 0 not in sizes):
        return emit_at(13, node, [x, shape], allowzero=None)
    if sizes is not None:
        return [core.full(x._graph, sizes, 0, x.dtype)]
    if node.y.shape is None:
        return [_reshaped_to_any_rank(x, shape)]
    wanted = shape._type.contents or [None] * node.y.ndim
    own = dict(enumerate(x._type.shape or ()))
    may_be_zero = [axis for axis, size in enumerate(wanted) if not isinstance(size, int) or size == 0]
    if any(wanted[axis] is None or wanted[axis] != own.get(axis) for axis in may_be_zero):
        x = x.ravel()
        if rest := list(range(1, may_be_zero[-1] + 1)):
            x = _emptied(x, rest)
    return emit_at(13, node, [x, shape], allowzero=None)


def _reshaped_to_any_rank(x: Value, shape: Value) -> Value:
    """Each 0 is first a 1, with zeros to fill that shape, and then broadcast to 0."""
    present = shape.astype("bool").astype("int64")
    filled = shape + 1 - present
    filler = core.full(x._graph, (filled.prod() * (1 - present.prod())).unsqueeze(0), 0, x.dtype)
    return op("Expand", op("Reshape", op("Concat", x.ravel(), filler, axis=0), filled), present)


def _emptied(flat: Value, axes: list[int]) -> Value:
    """`flat` with more `axes`, whose size is 0 if it is empty and else 1."""
    # Old opsets compare only floats, and OpenVINO takes a Cast of a symbolic size to bool for false.
    size = (op("Shape", flat).astype("float32") > 0).astype("int64")
    return op("Tile", flat.unsqueeze(axes), op("Concat", [1], *[size] * len(axes), axis=0))


@up_to(13, "Split")
def split_to_input(node: Node) -> Rewritten:
    return emit_at(13, node, [node.x, node.attr("split")], split=None)


@down_from(13, "Split")
def split_to_attribute(node: Node) -> Rewritten:
    return emit_at(12, node, [node.x], split=known_input(node, 1))


@up_to(18, "Split")
def state_the_count(node: Node) -> Rewritten:
    return None if node.input(1) is not None else emit_at(18, node, [node.x], num_outputs=len(node.outputs))


@down_from(18, "Split")
def state_the_sizes(node: Node) -> Rewritten:
    if node.input(1) is not None:
        return None
    known_rank(node.x)
    total, count = core.dims(node.x)[node.attr("axis")], len(node.outputs)
    each = (total + count - 1) // count
    return emit_at(17, node, [node.x, [each] * (count - 1) + [total - each * (count - 1)]], num_outputs=None)


@down_from(15, "Shape")
def slice_the_shape(node: Node) -> Rewritten:
    if not node.attrs:
        return None
    return [op("Shape", node.x)[node.attr("start") : node.attr("end")]]


@down_from(8, "Expand")
def multiply_by_ones(node: Node) -> Rewritten:
    x, shape = node.operands
    ones = tiled(np.ones(1, x.dtype), shape)
    return [x & ones if x.dtype.kind == "b" else x * ones]


@down_from(14, "Trilu")
def mask_a_triangle(node: Node) -> Rewritten:
    x, given = node.x, node.input(1)
    rank, diagonal = known_rank(x), 0 if given is None else given.reshape([])
    offsets = positions_along(x, rank - 1) - positions_along(x, rank - 2)
    dropped = offsets < diagonal if node.attr("upper") else offsets > diagonal
    return [x & ~dropped if x.dtype.kind == "b" else where(dropped, 0, x)]
