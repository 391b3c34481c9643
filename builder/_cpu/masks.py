"""Masks cotangents by a product, which is twenty times faster than a Where."""

from collections.abc import Sequence

from builder._autodiff.custom import custom_gradient
from builder._ir.array import core
from builder._ir.array.elementwise import where
from builder._ir.copy import CopyHooks
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from verify._exports import FLOAT32


def mask_clip_once(node: Node) -> Rewritten:
    """Gives a Clip between two constants a gradient with one mask instead of two: where it has changed nothing."""
    limits = [x._array.item() for x in node.operands[1:] if x._array is not None and x._array.size == 1]
    if node.y.dtype != FLOAT32 or len(limits) != 2 or not limits[0] < limits[1]:
        return None
    return [custom_gradient(node.y._graph, node.y, [node.x], lambda g: where(node.x == node.y, g, 0))]


class MasksAsProducts(CopyHooks):
    """Replaces a Where between zero and one of the `cotangents` by a product, which lets a masked NaN through."""

    def __init__(self, cotangents: set[Value]) -> None:
        self.assumes_finite_gradients = False
        self._cotangents = cotangents

    def before_node(self, node: Node) -> Sequence[Value] | None:
        if node.op != "Where" or node.y.dtype != FLOAT32:
            return None
        condition, then, otherwise = node.operands
        for kept, other in ((then, otherwise), (otherwise, then)):
            if kept in self._cotangents and other.shape == () and other._type.numbers == (0,):
                self.assumes_finite_gradients = True
                if_true = self.copy[kept] * self.copy[condition].astype(FLOAT32)
                return [core.shaped_like(if_true if kept is then else self.copy[kept] - if_true, node.y)]
        return None
