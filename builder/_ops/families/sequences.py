"""Sequences and optionals."""

from collections.abc import Sequence

import numpy as np

from builder._ir import loops
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.cotangents import zeros_like
from builder._ops.gradients import REFUSED, REMARKS, gradient, joint_gradient
from builder._ops.versions import Rewritten, Unsupported, down_from

# Gradients


# Autodiff differentiates a Loop itself. Its one limit concerns sequences.
REMARKS["Loop"] = "Refused for a body that reads a sequence that it carries. See [Loops](loops.md#gradients)."


def _from_the_front(node: Node, index: int) -> Value:
    """The position in the node's input sequence. An omitted one is the last element."""
    position, length = node.input(index), op("SequenceLength", node.x)
    if position is None:
        return length - 1
    position = position.astype("int64")
    return position + (position < 0).astype("int64") * length


def _inserted_at(node: Node) -> Value | int:
    """The new element's position in the longer sequence."""
    position = node.input(2)
    return -1 if position is None else position - (position < 0).astype(position.dtype)


@joint_gradient("SequenceConstruct")
def construct(node: Node, cotangents: list[Value | None]) -> Sequence[Value]:
    return [op("SequenceAt", cotangents[0], index) for index in range(len(node.inputs))]


@gradient("SequenceInsert")
def inserted_into(node: Node, g: Value) -> Value:
    return op("SequenceErase", g, _inserted_at(node))


@gradient("SequenceInsert", of=1)
def inserted(node: Node, g: Value) -> Value:
    return op("SequenceAt", g, _inserted_at(node))


@gradient("SequenceErase")
def erased_from(node: Node, g: Value) -> Value:
    position = _from_the_front(node, 1)
    return op("SequenceInsert", g, zeros_like(op("SequenceAt", node.x, position)), position)


REMARKS["SequenceAt"] = "Each read costs a pass over the whole sequence."


@gradient("SequenceAt")
def read_from(node: Node, g: Value) -> Value:
    position = _from_the_front(node, 1)
    return op("SequenceInsert", op("SequenceErase", zeros_like(node.x), position), g, position)


REMARKS["SplitToSequence"] = (
    "Refused for keepdims=0 beside a scalar `split`, on which implementations disagree. In a model that is read, a "
    "`split` of 1 then drops the axis, as in onnxruntime and PyTorch's `unbind`."
)


@gradient("SplitToSequence")
def split(node: Node, g: Value) -> Value:
    sizes, squeezed = node.input(1), not node.attr("keepdims")
    if squeezed and sizes is not None and not sizes.shape:
        raise Unsupported("Implementations disagree on keepdims=0 beside a scalar split. Leave out one of the two.")
    return op("ConcatFromSequence", g, axis=node.attr("axis"), new_axis=squeezed and sizes is None)


@gradient("ConcatFromSequence")
def concat(node: Node, g: Value) -> Value:
    axis = node.attr("axis")
    if node.attr("new_axis"):
        return op("SplitToSequence", g, axis=axis, keepdims=0)

    def measure(index: Value, _: list[Value]) -> loops.BodyResults:
        return [], [op("SequenceAt", node.x, index).length(axis)]

    _, (lengths,) = loops.repeat(op("SequenceLength", node.x), [], measure)
    return op("SplitToSequence", g, lengths, axis=axis)


REFUSED["Optional"] = "An optional value has no cotangent. Pass the tensor itself."
REMARKS["OptionalGetElement"] = "Only of a plain tensor or sequence."


@gradient("OptionalGetElement")
def unwrapped(node: Node, g: Value) -> Value:
    if "optional" in node.x._type.containers:
        raise Unsupported(REFUSED["Optional"])
    return g


# Versions


@down_from(18, "OptionalGetElement")
def pass_a_plain_value(node: Node) -> Rewritten:
    return None if "optional" in node.x._type.containers else [node.x]


@down_from(18, "OptionalHasElement")
def answer_for_a_plain_value(node: Node) -> Rewritten:
    if node.operands and "optional" in node.x._type.containers:
        return None
    return [node.y._graph.constant(np.array(bool(node.operands)))]
