"""Activations."""

import math

from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.decompositions import decomposition
from builder._ops.gradients import REMARKS, gradient
from builder._ops.versions import Rewritten, Unsupported, down_from, refuse_across
from verify._exports import is_float

# Gradients
#
# A flat part selects zero rather than multiplying by it, so that an infinite cotangent stops there.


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
    """exp(min(x, 0)). It cannot be had from the node's output, where exp(x) - 1 has rounded small values away."""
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


# Decompositions


@decomposition("Gelu")
def _gelu(node: Node) -> Value:
    x = node.x
    if node.attr("approximate") == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


@decomposition("SwiGLU", "GeGLU")
def _gated(node: Node) -> Value:
    gate, linear = map(widened, node.operands)
    activated = op("Gelu", gate, **node.attrs) if node.op == "GeGLU" else _scaled_silu(gate, node.attr("alpha"))
    return (activated * linear).astype(node.x.dtype)


@decomposition("Swish")
def _swish(node: Node) -> Value:
    return _scaled_silu(node.x, node.attr("alpha"))


def _scaled_silu(x: Value, alpha: float) -> Value:
    return x * (x * alpha).sigmoid()


REMARKS["Celu"] = "An `alpha` of 0 or less is refused."


@decomposition("Celu")
def _celu(node: Node) -> Value:
    alpha: float = node.attr("alpha")
    if alpha <= 0:
        raise Unsupported(f"Its alpha is {alpha}. Use a positive one.")
    x, positive = node.x, node.x > 0  # not Elu, which onnxruntime lacks for float64
    return where(positive, x, ((where(positive, 0, x) / alpha).exp() - 1) * alpha)


@decomposition("HardSwish")
def _hard_swish(node: Node) -> Value:
    return node.x * op("HardSigmoid", node.x, alpha=1 / 6, beta=0.5)


@decomposition("Mish")
def _mish(node: Node) -> Value:
    return node.x * node.x.softplus().tanh()


# Versions


@down_from(10, "ThresholdedRelu")
def select_above(node: Node) -> Rewritten:
    return [where(node.x > node.attr("alpha"), node.x, 0)]


@down_from(9, "Shrink")
def shift_beyond_the_threshold(node: Node) -> Rewritten:
    x, limit, bias = node.x, node.attr("lambd"), node.attr("bias")
    return [where(x < -limit, x + bias, where(x > limit, x - bias, 0))] if is_float(x.dtype) else None


refuse_across(6, "Selu")
refuse_across(7, "PRelu")
