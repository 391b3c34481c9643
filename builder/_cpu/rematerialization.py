"""The forward values that the backward pass computes again, because keeping them would raise the peak of memory."""

from builder._ir.array import core
from builder._ir.node import Node
from builder._ir.value import Value

_VIEWS = "Reshape", "Flatten", "Transpose", "Identity"
_LARGE = 2**20  # elements
_MOST_STEPS = 12  # every operand is traced back, so a long chain of views would cost quadratic time


def steps_to(value: Value) -> list[Node]:
    """The nodes to run again, if constant matrices blow `value` up from a smaller one, as in a tiled convolution."""
    steps, source = list[Node](), value
    while (node := source._node) and node.origin.phase == "forward" and len(steps) < _MOST_STEPS:
        if node.op in _VIEWS:
            source = node.x
        elif node.op in ("MatMul", "Gemm") and node.x._array is not None and len(node.operands) == 2:
            source = node.operands[1]
        else:
            break
        steps.append(node)
    count = core.usual_count(value)
    return steps[::-1] if count >= _LARGE and count > core.usual_count(source) > 0 else []
