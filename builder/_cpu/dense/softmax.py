"""Softmax of masked scores. In onnxruntime their powers underflow, which makes the op five times slower."""

from builder._autodiff.custom import custom_gradient_of_result
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ops.versions import Rewritten
from verify._exports import FLOAT32


def expand_masked_softmax(node: Node) -> Rewritten:
    """Writes out a Softmax that may follow a mask. All of it but the maximum then becomes one generated kernel."""
    x, mask = node.x, node.x._node
    if x.dtype != FLOAT32 or len(x.shape or ()) < 3 or node.opset < 13 or node.attr("axis") % x.ndim != x.ndim - 1:
        return None
    if not mask or mask.op not in ("Add", "Where"):
        return None
    powers = (x - op("ReduceMax", x, [-1], keepdims=1)).exp()
    y = powers * op("Reciprocal", powers.sum(-1, keepdims=True))
    return [custom_gradient_of_result(y, [x], lambda y, g: y * (g - (g * y).sum(-1, keepdims=True)))]
