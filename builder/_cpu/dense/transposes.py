"""Removes the Transposes that exporters leave around attention. Each is a copy, and its gradient is another."""

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from verify._exports import Shape, Size


def gather_before_transpose(node: Node) -> Rewritten:
    """Takes a part, such as q, k or v, from the input of a Transpose that moves only the axis of the parts."""
    index, squeeze = node.operands[1], _producer(node.x, "Squeeze")
    transpose = _producer(squeeze.x if squeeze else node.x, "Transpose")
    if not transpose or index.shape != () or index._array is None or _sizes(node.x) != _sizes(transpose.y):
        return None
    x, axis = transpose.x, node.attr("axis") % node.x.ndim
    count = _shape(node.x)[axis]
    if not isinstance(count, int) or count == 1 or not -count <= index._array.item() < count:
        return None
    order = [each for each in transpose.attr("perm") or () if _shape(x)[each] != 1]
    if len(order) < 2:
        return None
    source = order.pop(sum(size != 1 for size in _shape(node.x)[:axis]))
    if order != sorted(order) or source > order[-1]:  # the parts of the last axis are slow to copy
        return None
    sizes = [size for each, size in enumerate(core.dims(x)) if each in order]
    shape = [1 if size == 1 else sizes.pop(0) for size in _shape(node.y)]
    return [core.shaped_like(op("Gather", x, index, axis=source).reshape(shape), node.y)]


def _producer(x: Value, op_type: str) -> Node | None:
    """The node that makes `x`, if it has that op and known ranks, and a rewrite may skip it."""
    node = x._node
    if not node or node.op != op_type or node.foreign or node.custom_gradient or node.failure_message:
        return None
    return None if x.shape is None or node.x.shape is None else node


def _shape(x: Value) -> Shape:
    return x._type.shape or ()


def _sizes(x: Value) -> list[Size]:
    return [size for size in _shape(x) if size != 1]
