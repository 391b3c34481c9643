"""Activations with attributes or branches, Softmax and Dropout.

A flat part selects zero rather than multiplying by it, so that an infinite cotangent stops there.
"""

import math

from builder._array import core
from builder._array.core import op
from builder._array.elementwise import where
from builder._autodiff.registry import REMARKS, gradient
from builder._decompositions.common import widened
from builder._graph.node import Node
from builder._value import Value
from verify._types import BOOL, Type

REMARKS["Celu"] = "An `alpha` of 0 or less is refused."
REMARKS["Dropout"] = (
    "The gradient uses the forward node's mask. One for `ratio`, on which the draw depends, is refused."
)


@gradient("Relu")
def relu(node: Node, g: Value) -> Value:
    return where(node.y > 0, g, 0)


@gradient("LeakyRelu")
def leaky_relu(node: Node, g: Value) -> Value:
    return where(node.x > 0, g, g * node.attr("alpha"))


@gradient("ThresholdedRelu")
def thresholded_relu(node: Node, g: Value) -> Value:
    return where(node.x > node.attr("alpha"), g, 0)


@gradient("PRelu")
def prelu(node: Node, g: Value) -> Value:
    x, slope = node.operands
    return where(x > 0, g, g * slope)


@gradient("PRelu", of=1)
def prelu_slope(node: Node, g: Value) -> Value:
    return where(node.x > 0, 0, g * node.x)


@gradient("Elu")
def elu(node: Node, g: Value) -> Value:
    return where(node.x > 0, g, g * node.attr("alpha") * _exp_of_negative(node.x))


@gradient("Selu")
def selu(node: Node, g: Value) -> Value:
    alpha, gamma = node.attr("alpha"), node.attr("gamma")
    return g * where(node.x > 0, gamma, gamma * alpha * _exp_of_negative(node.x))


def _exp_of_negative(x: Value) -> Value:
    """Not from the result, in which exp(x) - 1 has rounded the tail away."""
    return op("Clip", x, None, 0).exp()


@gradient("Gelu")
def gelu(node: Node, g: Value) -> Value:
    """The slope of x * gate(x) is gate(x) + x * gate'(x)."""
    x = widened(node.x)
    if node.attr("approximate") == "tanh":
        scale, cubic = math.sqrt(2 / math.pi), 0.044715 * x * x
        tanh = (scale * x * (1 + cubic)).tanh()
        slope = (1 + tanh + (1 - tanh * tanh) * scale * x * (1 + 3 * cubic)) / 2
    else:
        u = x * math.sqrt(0.5)
        slope = op("Erf", u) * 0.5 + 0.5 + u * (-math.log(math.pi) / 2 - u * u).exp()
    return g * slope.astype(g.dtype)


@gradient("HardSigmoid")
def hard_sigmoid(node: Node, g: Value) -> Value:
    return where((node.y > 0) & (node.y < 1), g * node.attr("alpha"), 0)


@gradient("Shrink")
def shrink(node: Node, g: Value) -> Value:
    return where(abs(node.x) > node.attr("lambd"), g, 0)


@gradient("Softmax")
def softmax(node: Node, g: Value) -> Value:
    return node.y * (g - (g * node.y).sum(node.attr("axis"), keepdims=True))


@gradient("LogSoftmax")
def log_softmax(node: Node, g: Value) -> Value:
    return g - node.y.exp() * g.sum(node.attr("axis"), keepdims=True)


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
