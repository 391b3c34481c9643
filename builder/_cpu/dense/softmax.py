"""Forms for the Softmax of attention."""

from builder._autodiff.custom import custom_gradient_of_result
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from verify._exports import FLOAT32


def expand_masked_softmax(node: Node) -> Rewritten:
    """Writes out a Softmax that may follow a mask. All of it but the maximum then becomes one generated kernel.

    In onnxruntime the powers of masked scores underflow, which makes the op five times slower.
    """
    x, mask = node.x, node.x._node
    if not _is_of_scores(node) or not mask or mask.op not in ("Add", "Where"):
        return None
    powers = (x - op("ReduceMax", x, [-1], keepdims=1)).exp()
    y = powers * op("Reciprocal", powers.sum(-1, keepdims=True))
    return [custom_gradient_of_result(y, [x], lambda y, g: y * (g - (g * y).sum(-1, keepdims=True)))]


def shorten_softmax_gradient(node: Node) -> Rewritten:
    """Gives a Softmax a gradient that ends in a scaled sum, which is one pass."""

    def rule(y: Value, g: Value) -> Value:
        terms = g * y
        return terms - y * terms.sum(-1, keepdims=True)

    return [custom_gradient_of_result(node.y, [node.x], rule)] if _is_of_scores(node) else None


def _is_of_scores(node: Node) -> bool:
    rank = len(node.x.shape or ())
    return node.x.dtype == FLOAT32 and rank >= 3 and node.opset >= 13 and node.attr("axis") % rank == rank - 1
