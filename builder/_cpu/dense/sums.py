"""Forms for sums that save passes over memory."""

import math
from collections.abc import Sequence

from builder._cpu.layout import reduced_axes
from builder._cpu.private_ops import MICROSOFT, private_op
from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.copy import CopyHooks
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from verify._exports import FLOAT32

_MIN_SIZE = 2**13  # elements; below it the plain ops start faster
_MIN_TERMS = 48  # of a sum
_MIN_RUN, _MAX_RUN = 16, 2**16  # elements of a row, which one thread computes


class ScaledSums(CopyHooks):
    """Replaces `x + y * s` and `x - y * s` by onnxruntime's GatedAdd, where `s` is one number or one for each row."""

    def before_node(self, node: Node) -> Sequence[Value] | None:
        if node.op not in ("Add", "Sub") or node.opset < 7 or not _has_long_rows(node.y):
            return None
        for x, term in [node.operands, *[node.operands[::-1]] * (node.op == "Add")]:
            product = term._node
            if not (product and product.op == "Mul" and core.same_shape(x, node.y)):
                continue
            if self.copy.live.readers[term] > 1 or product.frame is not node.frame:
                continue
            for y, scale in (product.operands, product.operands[::-1]):
                if core.same_shape(y, x) and scale._type.shape in ((), (*(x._type.shape or ())[:-1], 1)):
                    x, y, scale = self.copy[x], self.copy[y], self.copy[scale]
                    gate = op("Expand", scale if node.op == "Add" else -scale, [*core.dims(x)[:-1], 1])
                    return [private_op(MICROSOFT, "GatedAdd", [x, y, gate], node.y._type.shape or ())]
        return None


def sum_by_product(node: Node) -> Rewritten:
    """Replaces a sum or a mean over the first axes by a product with ones, which is several times faster."""
    if node.op not in ("ReduceSum", "ReduceMean") or node.y.dtype != FLOAT32 or node.y.shape is None:
        return None
    if core.usual_count(node.x) < _MIN_SIZE or core.usual_count(node.y) < _MIN_RUN:
        return None
    count, sizes = len(axes := reduced_axes(node)), core.dims(node.x)
    terms, kept = math.prod(sizes[:count]), sizes[count:]
    if not axes or axes != set(range(count)) or core.usual_count(node.x) < _MIN_TERMS * core.usual_count(node.y):
        return None
    if node.op == "ReduceMean" and not isinstance(terms, int):
        return None
    # Threads share a batch of products better than they do one.
    batch, rows = math.prod(sizes[: count - 1]), sizes[count - 1]
    if batch == 1 or not isinstance(rows, int) or rows < _MIN_RUN:
        batch, rows = 1, terms
    sums = core.full(node.y._graph, [1, rows], 1, FLOAT32) @ node.x.reshape(batch, rows, math.prod(kept))
    total = (sums if batch == 1 else sums.sum(0)).reshape([*[1] * count * node.attr("keepdims"), *kept])
    return [core.shaped_like(total / terms if node.op == "ReduceMean" else total, node.y)]


def _has_long_rows(x: Value) -> bool:
    width = (x._type.shape or [0])[-1]
    is_long = isinstance(width, int) and _MIN_RUN <= width <= _MAX_RUN
    return is_long and x.dtype == FLOAT32 and core.usual_count(x) >= _MIN_SIZE
