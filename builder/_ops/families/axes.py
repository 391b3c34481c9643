"""The versions of ops that take axes: older opsets take them as attributes, and allow no negative ones."""

import numpy as np

from builder._ir.node import Node
from builder._ops.versions import Rewritten, Unsupported, down_from, emit_at, known_input, known_rank, up_to

# All but ReduceSum, whose axes became an input earlier.
_REDUCTIONS = [
    f"Reduce{name}" for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
]


def _axes_version(node: Node) -> int:
    return 18 if node.op in _REDUCTIONS else 13


@up_to(18, *_REDUCTIONS)
@up_to(13, "ReduceSum", "Squeeze", "Unsqueeze")
def axes_to_input(node: Node) -> Rewritten:
    return emit_at(_axes_version(node), node, [node.x, node.attr("axes") or None], axes=None)


@down_from(18, *_REDUCTIONS)
@down_from(13, "ReduceSum")
def reduced_axes_to_attribute(node: Node) -> Rewritten:
    version = _axes_version(node)
    axes = known_input(node, 1)
    if not axes and node.attr("noop_with_empty_axes"):
        return emit_at(version - 1, node, [node.x.unsqueeze(0)], axes=[0], keepdims=0, noop_with_empty_axes=None)
    return emit_at(version - 1, node, [node.x], axes=axes or None, noop_with_empty_axes=None)


@down_from(13, "Squeeze", "Unsqueeze")
def axes_to_attribute(node: Node) -> Rewritten:
    axes = known_input(node, 1)
    if axes == () and node.op == "Squeeze":
        raise Unsupported("Implementations disagree on an empty list of axes. Name the axes.")
    return [node.x] if axes == () else emit_at(12, node, [node.x], axes=axes)


@down_from(11, *_REDUCTIONS, "ReduceSum", "Squeeze", "Unsqueeze", "ArgMax", "ArgMin", "Concat", "Flatten")
@down_from(11, "Split", "Softmax", "LogSoftmax", "Hardmax", "Compress")
def count_axes_from_the_front(node: Node) -> Rewritten:
    name = "axes" if "axes" in node.schema.attributes else "axis"
    axes = np.array(node.attrs.get(name, 0))
    if (axes >= 0).all():
        return None
    rank = known_rank(node.y if node.op == "Unsqueeze" else node.x)
    return emit_at(10, node, node.inputs, **{name: np.where(axes < 0, axes + rank, axes).tolist()})
