"""Softmax, LogSoftmax and Hardmax."""

from builder._ir.array import shapes
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.gradients import PIECEWISE_CONSTANT, ZERO, gradient
from builder._ops.versions import Rewritten, down_from, emit_at, known_rank, up_to

# Gradients


@gradient("Softmax")
def softmax(node: Node, g: Value) -> Value:
    return node.y * (g - (g * node.y).sum(node.attr("axis"), keepdims=True))


@gradient("LogSoftmax")
def log_softmax(node: Node, g: Value) -> Value:
    return g - node.y.exp() * g.sum(node.attr("axis"), keepdims=True)


ZERO["Hardmax"] = PIECEWISE_CONSTANT


# Versions


@up_to(13, "Softmax", "LogSoftmax", "Hardmax")
def normalize_flattened(node: Node) -> Rewritten:
    """Before 13 these ops treat all axes from `axis` on as one."""
    if _is_last_axis(node):
        return emit_at(13, node, [node.x], axis=-1)
    (rows,) = emit_at(13, node, [node.x.flatten(node.attr("axis"))], axis=-1)
    return [shapes.reshape_like(rows, node.x)]


@down_from(13, "Softmax", "LogSoftmax", "Hardmax")
def normalize_last_axis(node: Node) -> Rewritten:
    if _is_last_axis(node):
        return emit_at(12, node, [node.x], axis=-1)
    known_rank(node.x)
    (moved,) = emit_at(12, node, [node.x.swapaxes(node.attr("axis"), -1)], axis=-1)
    return [moved.swapaxes(node.attr("axis"), -1)]


def _is_last_axis(node: Node) -> bool:
    axis: int = node.attr("axis")
    return axis == -1 or (node.x.shape is not None and axis == node.x.ndim - 1)
