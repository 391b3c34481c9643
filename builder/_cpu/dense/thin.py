"""The gradient of a thin weight, such as one of LoRA's."""

from collections.abc import Sequence

from builder._cpu.dense.operands import as_product
from builder._cpu.private_ops import MICROSOFT, private_op
from builder._ir.copy import CopyHooks
from builder._ir.node import Node
from builder._ir.value import Value

_MIN_HEIGHT, _MAX_WIDTH = 128, 16


class ThinGradients(CopyHooks):
    """Computes the transpose of a tall gradient, whose long rows fill the registers."""

    def before_node(self, node: Node) -> Sequence[Value] | None:
        found = as_product(node)
        if not (found and found.transposes_a and found.sizes[0] >= _MIN_HEIGHT and found.sizes[1] <= _MAX_WIDTH):
            return None
        # Not a Gemm, into which onnxruntime would fold the Transpose again.
        operands = [self.copy[found.b], self.copy[found.a]]
        return [private_op(MICROSOFT, "FusedMatMul", operands, found.sizes[::-1], transA=1).T]
