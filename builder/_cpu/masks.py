"""Masks cotangents by a product, which is twenty times faster than a Where."""

from collections.abc import Sequence

from builder._ir.array import core
from builder._ir.copy import CopyHooks
from builder._ir.node import Node
from builder._ir.value import Value
from verify._exports import FLOAT32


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
