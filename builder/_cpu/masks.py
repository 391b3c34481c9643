"""Masks cotangents by a product, which is twenty times faster than a Where."""

from collections.abc import Sequence

import numpy as np

from builder._autodiff.custom import custom_gradient
from builder._ir.array import core
from builder._ir.array.elementwise import where
from builder._ir.copy import CopyHooks
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from verify._exports import FLOAT32

_FEW_CLASSES, _MANY_LABELS = 32, 2**12


def mask_clip_once(node: Node) -> Rewritten:
    """Gives a Clip between two constants a gradient with one mask instead of two: where it has changed nothing."""
    limits = [x._array.item() for x in node.operands[1:] if x._array is not None and x._array.size == 1]
    if node.y.dtype != FLOAT32 or len(limits) != 2 or not limits[0] < limits[1]:
        return None
    return [custom_gradient(node.y._graph, node.y, [node.x], lambda g: where(node.x == node.y, g, 0))]


class MasksAsProducts(CopyHooks):
    """Replaces a node that picks between zero and one of the `cotangents` by a product, which lets a NaN through."""

    def __init__(self, cotangents: set[Value]) -> None:
        self.assumes_finite_gradients = False
        self._cotangents = cotangents

    def before_node(self, node: Node) -> Sequence[Value] | None:
        if node.op not in ("Where", "ScatterElements") or node.y.dtype != FLOAT32:
            return None
        return self._selected(node) if node.op == "Where" else self._one_hot(node)

    def _selected(self, node: Node) -> Sequence[Value] | None:
        condition, then, otherwise = node.operands
        for kept, other in ((then, otherwise), (otherwise, then)):
            if kept in self._cotangents and other.shape == () and other._type.numbers == (0,):
                self.assumes_finite_gradients = True
                if_true = self.copy[kept] * self.copy[condition].astype(FLOAT32)
                return [core.shaped_like(if_true if kept is then else self.copy[kept] - if_true, node.y)]
        return None

    def _one_hot(self, node: Node) -> Sequence[Value] | None:
        """The gradient of picking one of a few classes at each pixel. Scattering takes 30 ns for each label."""
        (zeros, labels, g), shape = node.operands, list(node.y._type.shape or ())
        if not (shape and core.is_filled_with(zeros, 0)):
            return None
        axis = node.attr("axis") % len(shape)
        classes, shape[axis] = shape[axis], 1
        if g not in self._cotangents or not g._type.shape == labels._type.shape == tuple(shape):
            return None
        if classes not in range(1, _FEW_CLASSES + 1) or core.usual_count(g) < _MANY_LABELS:
            return None
        if node.attr("reduction") not in (None, "none", "add") or axis == len(shape) - 1:
            return None
        self.assumes_finite_gradients = True
        picked = self.copy[labels].astype("int32")
        picked = picked + (picked < 0).astype("int32") * classes
        every = np.arange(classes, dtype="int32").reshape(-1, *[1] * (len(shape) - 1 - axis))
        return [core.shaped_like((picked == every).astype(FLOAT32) * self.copy[g], node.y)]
