"""Rearranges a step's copies, so that generated kernels take them over or read their sources in place."""

from collections.abc import Sequence

from builder._cpu.native.views import is_view
from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.copy import CopyHooks
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import emit_at
from builder._passes.driver import shaped_like_outputs
from verify._exports import FLOAT32, product

_MIN_SIZE = 2**13  # elements


class CopiesAsKernels(CopyHooks):
    """Makes one pass of the copies that split attention's heads, and one of those that join them."""

    def before_node(self, node: Node) -> Sequence[Value] | None:
        rewrite = {"Transpose": self._with_kernel, "Concat": self._join_first, "Split": self._add_last}.get(node.op)
        is_large = rewrite and max(map(core.usual_count, (node.x, node.y))) >= _MIN_SIZE
        return rewrite(node) if rewrite and is_large and node.y.dtype == FLOAT32 else None

    def _with_kernel(self, transpose: Node) -> Sequence[Value] | None:
        """The Identity's kernel reads in place what the Transpose and the slices before it would copy."""
        if not is_view(transpose.y):
            return None
        return [self.copy.graph.assume(self.copy.copy_node(transpose)[0], transpose.y._type)]

    def _join_first(self, concat: Node) -> Sequence[Value] | None:
        """Moves a Concat before the Reshapes of its pieces, where their kernel can write it."""
        sources = [x._node.x for x in concat.operands if x._node and x._node.op == "Reshape"]
        shape, piece = sources[0]._type.shape if sources else None, concat.x._type.shape
        if not (shape and piece) or len(sources) < len(concat.operands) or product(shape) != product(piece):
            return None
        if not all(core.same_shape(x, group[0]) for group in (sources, concat.operands) for x in group):
            return None
        axis = concat.attr("axis") % len(piece)
        start = next((k for k in range(len(shape)) if product(shape[:k]) == product(piece[:axis])), None)
        if start is None:
            return None
        sizes = core.dims(self.copy[concat.x])
        sizes[axis] *= len(sources)
        joined = op("Concat", *(self.copy[x] for x in sources), axis=start)
        return shaped_like_outputs([joined.reshape(sizes)], concat)

    def _add_last(self, split: Node) -> Sequence[Value] | None:
        """Adds a Gemm's third operand after the Split into gates. The Gemm would first copy it, on one thread."""
        gemm = split.x._node
        if not (gemm and gemm.op == "Gemm" and gemm.attr("beta") == 1) or self.copy.live.readers[split.x] > 1:
            return None
        if gemm.frame is not split.frame or len(gemm.operands) < 3 or not core.same_shape(gemm.operands[2], gemm.y):
            return None
        (a, b, addend), (_, *lengths) = self.copy.inputs_of(gemm), self.copy.inputs_of(split)
        parts = (emit_at(split.opset, split, [x, *lengths]) for x in (op("Gemm", a, b, **gemm.attrs), addend))
        return shaped_like_outputs([first + second for first, second in zip(*parts, strict=True)], split)
