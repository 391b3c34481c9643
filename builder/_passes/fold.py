"""Fixes the training switch, and removes what that, the constants and the static shapes settle.

It also writes out two ops that onnxruntime gets silently wrong.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from builder._ir.array import core
from builder._ir.graph import Graph
from builder._ir.node import Frame, Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops.families.normalizations import batch_normalization
from builder._ops.versions import Rewritten
from builder._passes.unread import WithoutUnreadUpdates
from verify._exports import FLOAT32, Array, elem_type

_MOST_FOLDED = 2**22  # elements
Evaluate = Callable[[Value, Mapping[str, Array]], Array | None]


class Folding(WithoutUnreadUpdates):
    """`frozen` holds the weights that the model will carry as constants."""

    def __init__(
        self,
        source: Graph,
        outputs: Iterable[Value],
        training: bool,
        evaluate: Evaluate,
        frozen: Mapping[str, Array] | None = None,
    ) -> None:
        self._evaluate = evaluate
        self._switch, self._training, self._frozen = source.training, training, frozen or {}
        self._settled: set[Value] = set()  # the results that are the same in every run
        self._taken: dict[Frame, bool | None] = {}  # by then-branch
        super().__init__(source, outputs, source.opset, rules=training)

    def outer(self, value: Value) -> Value:
        return self.graph.constant(np.array(self._training)) if value is self._switch else super().outer(value)

    def taken_branch(self, node: Node) -> Frame | None:
        """A backward If goes with its forward one, or its dead branch would be left reading fillers."""
        then, otherwise = node.branches
        forward = next((frame for frame in then.mirrored() if frame in self._taken), None)
        truth = self._taken[then] = self._taken[forward] if forward else self._decide(self[node.x])
        return None if truth is None else then if truth else otherwise

    def rewrite(self, node: Node) -> Sequence[Value]:
        if node.inline and self._training:  # or its gradient would run it again
            return node.inline(node)
        type_ = node.outputs[0]._type
        if type_.contents is not None and len(node.outputs) == 1 and (array := type_.array) is not None:
            return [self.graph.constant(array)]
        for value in node.inputs:
            if value is not None and not self._is_settled(value):
                break
        else:
            self._settled.update(node.outputs if node.schema.deterministic else ())
        fold = _FOLDS.get(node.op)
        return (fold and fold(node)) or node.outputs

    def _is_settled(self, value: Value) -> bool:
        if value._node is None:
            return value._kind == "constant" or (value._kind != "formal" and value.name in self._frozen)
        return value in self._settled

    def _decide(self, condition: Value) -> bool | None:
        """A settled If cannot be left to onnxruntime, which folds the forward one and trips over the backward."""
        if condition._array is not None or not self._is_settled(condition):
            return _truth(condition)
        if not _is_cheap(condition):
            return None
        array = self._evaluate(condition, self._frozen)
        return bool(array.item()) if array is not None and array.size == 1 else None


def _is_cheap(value: Value) -> bool:
    """Whether all that computing it makes has known sizes, and is small beside what is stored."""
    live = Live([value])
    shapes = [core.fixed_shape(y) for y in live.computed]
    stored = sum(math.prod(core.fixed_shape(leaf) or ()) for leaf in live.leaves)
    return None not in shapes and sum(math.prod(shape or ()) for shape in shapes) <= _MOST_FOLDED + 4 * stored


def _truth(value: Value | None) -> bool | None:
    """The only element of a constant."""
    array = None if value is None else value._array
    return bool(array.item()) if array is not None and array.size == 1 else None


def _identity(node: Node) -> Rewritten:
    tells_nothing = node.y._type.shape in (None, node.x._type.shape)
    return [node.x] if tells_nothing and not node.stops_gradient else None


def _not(node: Node) -> Rewritten:
    array = node.x._array
    return None if array is None else [node.x._graph.constant(np.asarray(~array))]


def _and_or(node: Node) -> Rewritten:
    for fixed, other in (node.operands, node.operands[::-1]):
        if (truth := _truth(fixed)) is not None:
            decisive = truth == (node.op == "Or")
            return _if_same_shape(fixed if decisive else other, node)
    return None


def _where(node: Node) -> Rewritten:
    truth = _truth(node.x)
    return None if truth is None else _if_same_shape(node.operands[1 if truth else 2], node)


def _if_same_shape(value: Value, node: Node) -> Rewritten:
    return [value] if core.same_shape(value, node.y) else None


def _dropout(node: Node) -> Rewritten:
    training = node.input(2)
    if node.opset < 7 or not (training is None or _truth(training) is False):
        return None
    if node.opset < 12:  # the spec is silent on this mask, and onnxruntime gives zeros
        return [node.x, *node.outputs[1:]]
    return [node.x, *(core.full_like(node.x, 1).astype(mask.dtype) for mask in node.outputs[1:])]


def _bernoulli(node: Node) -> Rewritten:
    # onnxruntime runs the spec's function body, which gives 1 with probability 1 - p.
    uniform = core.op("RandomUniformLike", node.x, dtype=elem_type(FLOAT32), seed=node.attr("seed"))
    return [(uniform < node.x.astype(FLOAT32)).astype(node.y.dtype)]


def _batch_normalization(node: Node) -> Rewritten:
    # In training mode onnxruntime writes the running statistics over its inputs, the caller's arrays too.
    return batch_normalization(node) if node.attr("training_mode") else None


_FOLDS: dict[str, Callable[[Node], Rewritten]] = {
    "Identity": _identity,
    "Not": _not,
    "And": _and_or,
    "Or": _and_or,
    "Where": _where,
    "Dropout": _dropout,
    "Bernoulli": _bernoulli,
    "BatchNormalization": _batch_normalization,
}
