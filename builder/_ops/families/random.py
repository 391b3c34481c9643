"""Dropout and the random ops."""

from builder._ir.array import core
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.gradients import NO_FLOAT_INPUT, ONLY_SHAPE, PIECEWISE_CONSTANT, REMARKS, ZERO, gradient
from builder._ops.versions import Rewritten, changed_at, up_to
from verify._exports import BOOL, Type

# Gradients


REMARKS["Dropout"] = (
    "The gradient uses the forward node's mask. One for `ratio`, on which the draw depends, is refused."
)


@gradient("Dropout")
def dropout(node: Node, g: Value) -> Value:
    ratio, training = node.input(1), node.input(2)
    if training is None:
        return g
    # A second Dropout would draw another mask, so the forward node hands out its own.
    if len(node.outputs) == 1:
        node.outputs.append(Value(g._graph, f"{node.y.name}.mask", Type(BOOL, node.y._type.shape), "result", node))
    kept = 0.5 if ratio is None else 1 - ratio.astype(g.dtype)
    return where(node.outputs[1], g / where(training, kept, core.full(g._graph, (), 1, g.dtype)), 0)


ZERO["Bernoulli"] = PIECEWISE_CONSTANT
ZERO.update(dict.fromkeys(["RandomUniformLike", "RandomNormalLike"], ONLY_SHAPE))
ZERO.update(dict.fromkeys(["RandomNormal", "RandomUniform"], NO_FLOAT_INPUT))


# Versions


@up_to(12, "Dropout")
def drop_nothing(node: Node) -> Rewritten:
    """Before 12 a model cannot ask for training mode."""
    if len(node.outputs) > 1 or node.opset < 7:
        raise changed_at(12)
    return [node.x]
