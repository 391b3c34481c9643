"""A layer norm that keeps onnxruntime's kernel, with a gradient rule of its own."""

from builder._autodiff.custom import custom_gradient
from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.broadcast import sum_to
from builder._ops.versions import Rewritten
from verify._exports import FLOAT32


class LayerNorms:
    """A rewrite that centres the rows before the kernel, which then loses nothing to a large mean."""

    def __init__(self) -> None:
        self._shifted: set[Value] = set()

    def __call__(self, node: Node) -> Rewritten:
        if node.x in self._shifted:
            return node.outputs
        if not _is_along_rows(node):
            return None
        x, scale, *bias = node.operands
        shifted = x - op("ReduceMean", x, [-1], keepdims=1)
        self._shifted.add(shifted)
        attrs = {"axis": -1, "epsilon": node.attr("epsilon")}
        y, rest, inverse = x._graph.emit(node.op, [shifted, scale, *bias], attrs, 3, node.opset)

        def rule(g: Value) -> list[Value]:
            """The sums along the rows are products with the scale, so they share their terms with its gradient."""
            centred, weighted, column = shifted - rest, g * inverse, (scale / x.shape[-1]).unsqueeze(1)
            terms = weighted * centred
            dx = weighted * scale - centred * (terms @ column * inverse * inverse) - weighted @ column
            return [dx, sum_to(terms, scale), *(sum_to(g, each) for each in bias)]

        return [custom_gradient(x._graph, core.shaped_like(y, node.y), node.operands, rule)]


def _is_along_rows(node: Node) -> bool:
    shape = node.x._type.shape or ()
    if len(node.outputs) > 1 or node.x.dtype != FLOAT32 or len(shape) < 2 or node.attr("stash_type") != 1:
        return False
    is_last = node.attr("axis") in (-1, len(shape) - 1) and isinstance(shape[-1], int) and shape[-1] > 1
    return is_last and all(vector._type.shape == shape[-1:] for vector in node.operands[1:])
