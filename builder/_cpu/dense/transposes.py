"""Removes the Transposes that exporters leave around attention. Each is a copy, and its gradient is another."""

from builder._autodiff.custom import custom_gradient
from builder._cpu.peepholes import swaps_last_axes
from builder._cpu.private_ops import MICROSOFT, private_op
from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from builder._passes.simplify import Identities
from verify._exports import FLOAT32, Shape, Size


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


def multiply_by_rows(node: Node) -> Rewritten:
    """Gives a batched product, such as that of queries and keys, its second operand with the last axis unmoved."""
    a, b = node.operands
    if len(_shape(a)) < 3 or len(_shape(a)) != len(_shape(b)) or _shape(a)[:-2] != _shape(b)[:-2]:
        return None
    rows = None if _is_swap(_producer(b, "Transpose")) else _swapped_back(b)
    if rows is None:
        return None
    y = core.shaped_like(a @ rows.mT, node.y)
    return [custom_gradient(y._graph, y, [a, rows], lambda g: [g @ rows, g.mT @ a])]


def fuse_transposes(identities: Identities, node: Node) -> Rewritten:
    """Lets a batched product swap the last two axes, so that a Transpose before it only moves whole rows."""
    if node.op != "MatMul" or node.y.dtype != FLOAT32 or min(len(_shape(x)) for x in (node.y, *node.operands)) < 3:
        return None
    sources = [identities.source(x) for x in node.operands]
    if any(identities.producer(x, "Cast") for x in sources):
        return None  # onnxruntime may crash on one after a Transpose, and the workaround for that knows only MatMul
    transposes = [_producer(x, "Transpose") for x in sources]
    rows = [_swapped_back(x) if t and not _is_swap(t) else None for x, t in zip(sources, transposes, strict=True)]
    if all(x is None for x in rows):
        return None
    inputs = [x if swapped is None else swapped for x, swapped in zip(node.operands, rows, strict=True)]
    flags = {name: int(x is not None) for name, x in zip(["transA", "transB"], rows, strict=True)}
    return [private_op(MICROSOFT, "FusedMatMul", inputs, _shape(node.y), **flags)]


def _swapped_back(x: Value, steps: int = 4) -> Value | None:
    """`x.mT`, if a Transpose has moved the last axis there, and only a few reshapes and factors have followed."""
    if node := _producer(x, "Transpose"):
        order = list(node.attr("perm") or ())
        return node.x.transpose(*order[:-2], order[-1], order[-2]) if order[-2:-1] == [len(order) - 1] else None
    node = _producer(x, "Reshape", "Identity", "Mul", "Div")
    if not (node and steps) or _shape(node.x)[-2:] != _shape(x)[-2:]:
        return None
    if node.op in ("Mul", "Div") and (node.opset < 7 or node.operands[1]._type.shape not in ((), (1,))):
        return None
    rows = _swapped_back(node.x, steps - 1)
    if rows is None or node.op in ("Mul", "Div"):
        return rows if rows is None else op(node.op, rows, node.operands[1])
    *batch, height, width = core.dims(x)
    return rows.reshape(*batch, width, height)


def _is_swap(transpose: Node | None) -> bool:
    return transpose is not None and swaps_last_axes(transpose)


def _producer(x: Value, *ops: str) -> Node | None:
    """The node that makes `x`, if it has one of the ops and known ranks, and a rewrite may skip it."""
    node = x._node
    if not node or node.op not in ops or node.stops_gradient or node.custom_gradient or node.failure_message:
        return None
    return None if x.shape is None or node.x.shape is None else node


def _shape(x: Value) -> Shape:
    return x._type.shape or ()


def _sizes(x: Value) -> list[Size]:
    return [size for size in _shape(x) if size != 1]
