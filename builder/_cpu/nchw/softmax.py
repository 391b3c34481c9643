"""Softmax along an axis with long runs after it, as that of the classes at each pixel of an image."""

import math

from builder._autodiff.custom import custom_gradient_of_result
from builder._ir.array import core
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from verify._exports import FLOAT32

_MIN_RUN, _MAX_CLASSES = 32, 64


def lower_softmax(node: Node) -> Rewritten:
    """Writes the op out, since onnxruntime would transpose the tensor twice, and then work on very short rows."""
    x, shape = node.x, node.x.shape
    if x.dtype != FLOAT32 or not shape or node.opset < 13:
        return None
    axis = node.attr("axis") % len(shape)
    run = math.prod(size if isinstance(size, int) else core.USUAL_SIZE for size in shape[axis + 1 :])
    if run < _MIN_RUN or shape[axis] not in range(1, _MAX_CLASSES + 1):
        return None
    sizes = core.dims(x)
    rows = x.reshape(math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :]))
    shifted = rows - rows.max(1, keepdims=True)
    powers = shifted.exp()
    total = powers.sum(1, keepdims=True)
    y = powers / total if node.op == "Softmax" else shifted - total.log()

    def rule(y: Value, g: Value) -> Value:
        if node.op == "Softmax":
            return y * (g - (g * y).sum(1, keepdims=True))
        return g - y.exp() * g.sum(1, keepdims=True)

    return [core.shaped_like(custom_gradient_of_result(y, [rows], rule).reshape(sizes), node.y)]
