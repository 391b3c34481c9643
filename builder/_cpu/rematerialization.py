"""Recomputes in the backward pass those forward values that would raise the peak of memory if they were kept."""

from builder._ir.array import core
from builder._ir.copy import CopyHooks
from builder._ir.node import Node
from builder._ir.value import Value
from builder._passes.simplify import CommonSubexpressions

_REARRANGING = "Reshape", "Flatten", "Transpose", "Identity"  # what a tiled convolution puts between its products
_LARGE = 2**20  # elements
_MAX_STEPS = 12  # every operand is traced back, so a long chain of reshapes would cost quadratic time


class Rematerialize(CopyHooks):
    """Copies the nodes that make such a value a second time, just before its first backward reader."""

    def __init__(self, subexpressions: CommonSubexpressions) -> None:
        self._subexpressions = subexpressions
        self._recomputed: set[Node] = set()

    def before_node(self, node: Node) -> None:
        copy = self.copy
        if node.origin.phase != "backward" or node.op == "Shape" or copy.graph.frame is not copy.graph.root:
            return
        for steps in map(_steps_to, node.operands):
            if steps and steps[-1] not in self._recomputed:
                self._recomputed.add(steps[-1])
                with self._subexpressions.isolated():  # or the second copies would merge with the first
                    for step in steps:
                        (copy[step.y],) = copy.copy_node(step)


def _steps_to(value: Value) -> list[Node]:
    """The nodes to run again, if constant matrices expand `value` from a smaller one, as in a tiled convolution."""
    steps, source = list[Node](), value
    while (node := source._node) and node.origin.phase == "forward" and len(steps) < _MAX_STEPS:
        if node.op in _REARRANGING:
            source = node.x
        elif node.op in ("MatMul", "Gemm") and node.x._array is not None and len(node.operands) == 2:
            source = node.operands[1]
        else:
            break
        steps.append(node)
    count = core.usual_count(value)
    return steps[::-1] if count >= _LARGE and count > core.usual_count(source) > 0 else []
