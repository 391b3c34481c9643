"""Constant folding: fixes the training switch, and removes what the switch, constants and static shapes decide.

It also decomposes two ops that onnxruntime gets silently wrong.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from builder._ir.array import core
from builder._ir.copy import CopyHooks
from builder._ir.graph import Graph
from builder._ir.node import Frame, Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops.families.normalizations import batch_normalization
from builder._ops.versions import Rewritten
from builder._passes.driver import by_op
from verify._exports import FLOAT32, Array, elem_type

# Computes a value from constants and the given weights, or returns None if that fails.
Evaluate = Callable[[Value, Mapping[str, Array]], Array | None]

_MAX_EVALUATED = 2**22  # elements


class FixTrainingSwitch(CopyHooks):
    """Replaces the graph's training switch by a constant."""

    def __init__(self, source: Graph, training: bool) -> None:
        self._switch, self._training = source.training, training

    def leaf(self, value: Value) -> Value | None:
        return self.copy.graph.constant(np.array(self._training)) if value is self._switch else None


def inline_call(node: Node) -> Rewritten:
    """Replaces a call of a local function by the function's nodes."""
    return node.inline(node) if node.inline else None


def fold_known_contents(node: Node) -> Rewritten:
    """Replaces a node by a constant if type inference knows its result, as for the Shape of a static tensor."""
    type_ = node.outputs[0]._type
    if type_.contents is not None and len(node.outputs) == 1 and (array := type_.array) is not None:
        return [node.y._graph.constant(array)]
    return None


class FoldBranches(CopyHooks):
    """Replaces an If whose condition depends only on constants and `frozen` weights by the branch that it takes.

    Such an If cannot be left to onnxruntime, which folds the forward If and then fails on the backward one.
    """

    def __init__(self, evaluate: Evaluate, frozen: Mapping[str, Array]) -> None:
        self._evaluate, self._frozen = evaluate, frozen
        self._constants: set[Value] = set()  # the results that are the same in every run
        self._truths: dict[Frame, bool | None] = {}  # the condition of each If, by its then-branch

    def __call__(self, node: Node) -> None:
        """Records whether the node's results are constant."""
        for value in node.inputs:
            if value is not None and not self._is_constant(value):
                return
        self._constants.update(node.outputs if node.schema.deterministic else ())

    def taken_branch(self, node: Node) -> Frame | None:
        then, otherwise = node.branches
        # A backward If follows its forward If, or its dead branch would be left reading fillers.
        forward = next((frame for frame in then.mirrored() if frame in self._truths), None)
        truth = self._truths[then] = self._truths[forward] if forward else self._decide(self.copy[node.x])
        return None if truth is None else then if truth else otherwise

    def _is_constant(self, value: Value) -> bool:
        if value._node is None:
            return value._kind == "constant" or (value._kind != "formal" and value.name in self._frozen)
        return value in self._constants

    def _decide(self, condition: Value) -> bool | None:
        if condition._array is not None or not self._is_constant(condition):
            return _truth(condition)
        array = self._evaluate(condition, self._frozen) if _is_cheap(condition) else None
        return bool(array.item()) if array is not None and array.size == 1 else None


def _is_cheap(value: Value) -> bool:
    """Whether the intermediate results of `value` have known sizes, and are small beside the weights that it reads."""
    live = Live([value])
    shapes = [core.fixed_shape(y) for y in live.computed]
    stored = sum(math.prod(core.fixed_shape(leaf) or ()) for leaf in live.leaves)
    return None not in shapes and sum(math.prod(shape or ()) for shape in shapes) <= _MAX_EVALUATED + 4 * stored


def _truth(value: Value | None) -> bool | None:
    """The only element of a constant."""
    array = None if value is None else value._array
    return bool(array.item()) if array is not None and array.size == 1 else None


def _identity(node: Node) -> Rewritten:
    adds_no_shape = node.y._type.shape in (None, node.x._type.shape)
    return [node.x] if adds_no_shape and not node.stops_gradient else None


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


fold_op = by_op(
    {
        "Identity": _identity,
        "Not": _not,
        "And": _and_or,
        "Or": _and_or,
        "Where": _where,
        "Dropout": _dropout,
        "Bernoulli": _bernoulli,
        "BatchNormalization": _batch_normalization,
    }
)
