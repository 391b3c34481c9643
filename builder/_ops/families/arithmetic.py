"""Elementwise arithmetic and the elementary functions."""

import math
import operator
from collections.abc import Callable
from functools import reduce

from builder._ir.array import core
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.broadcast import sum_to
from builder._ops.decompositions import DECOMPOSITIONS, decompose, decomposition
from builder._ops.gradients import PIECEWISE_CONSTANT, ZERO, InputRule, gradient
from builder._ops.versions import Rewritten, down_from, emit_at, refuse_across
from verify._exports import is_float

_Formula = Callable[[Value, Value], Value]

# The slope of each function, from its argument and its result.
_SLOPES: dict[str, _Formula] = {
    "Abs": lambda x, y: x.sign(),
    "Reciprocal": lambda x, y: -y * y,
    "Exp": lambda x, y: y,
    "Expm1": lambda x, y: x.exp(),
    "Erf": lambda x, y: (math.log(2 / math.sqrt(math.pi)) - x * x).exp(),
    "Sin": lambda x, y: x.cos(),
    "Cos": lambda x, y: -x.sin(),
    "Tan": lambda x, y: 1 + y * y,
    "Sinh": lambda x, y: op("Cosh", x),
    "Cosh": lambda x, y: op("Sinh", x),
    "Tanh": lambda x, y: 1 - y * y,
    "Sigmoid": lambda x, y: y * (1 - y),
    "Softplus": lambda x, y: x.sigmoid(),
    "Softsign": lambda x, y: (1 + abs(x)) ** -2,
}
# One over the slope. onnxruntime's optimizer can lose an input when it turns g * (1 / x) into a division itself.
_INVERSE_SLOPES: dict[str, _Formula] = {
    "Sqrt": lambda x, y: 2 * y,
    "Log": lambda x, y: x,
    "Log1p": lambda x, y: 1 + x,
    "Asin": lambda x, y: (1 - x * x).sqrt(),
    "Acos": lambda x, y: -(1 - x * x).sqrt(),
    "Atan": lambda x, y: 1 + x * x,
    "Asinh": lambda x, y: (x * x + 1).sqrt(),
    "Acosh": lambda x, y: (x * x - 1).sqrt(),
    "Atanh": lambda x, y: 1 - x * x,
}


# Gradients


@gradient("Identity", "Add", "Sub", "Mod", "Expand")
@gradient("Add", of=1)
def unchanged(node: Node, g: Value) -> Value:
    return g


@gradient("Neg")
def negated(node: Node, g: Value) -> Value:
    return -g


@gradient("Sub", of=1)
def subtrahend(node: Node, g: Value) -> Value:
    return -_summed(g, node.operands[1])


def _summed(g: Value, like: Value) -> Value:
    """`g`, summed to the shape of `like`. Autodiff would do that after the rule, but doing it early saves work."""
    return g if like.shape is None else core.shaped_like(sum_to(g, like), like)


@gradient("Mul")
def left_factor(node: Node, g: Value) -> Value:
    left, right = node.operands
    return g * 2 * right if left is right else g * right


@gradient("Mul", of=1)
def right_factor(node: Node, g: Value) -> Value | None:
    left, right = node.operands
    return None if left is right else g * left


@gradient("Div")
def dividend(node: Node, g: Value) -> Value:
    _, divisor = node.operands
    return g / divisor


@gradient("Div", of=1)
def divisor(node: Node, g: Value) -> Value:
    _, divisor = node.operands
    return -_summed(g * node.y, divisor) / divisor


@gradient("Mod", of=1)
def modulus(node: Node, g: Value) -> Value:
    dividend, modulus = node.operands
    return -g * ((dividend - node.y) / modulus + 0.5).floor()


@gradient("Pow")
def base(node: Node, g: Value) -> Value | None:
    base, exponent = node.operands
    # A named constant is left in the graph, since a second derivative may be taken with respect to it.
    if exponent._type.numbers and exponent.shape == () and exponent.name not in g._graph.values.taken:
        (power,) = exponent._type.numbers
        return None if power == 0 else g * power * (base if power == 2 else base ** (power - 1))
    exponent = exponent.astype(base.dtype)
    # x ** 0 is flat at x = 0 too, where the formula gives 0 * inf.
    return g * exponent * where((base == 0) & (exponent == 0), 1, base) ** (exponent - 1)


@gradient("Pow", of=1)
def exponent(node: Node, g: Value) -> Value:
    base, exponent = node.operands
    return (g * node.y * where((base == 0) & (exponent >= 0), 1, base).log()).astype(exponent.dtype)


def _chain_rule(apply: Callable[[Value, Value], Value], formula: _Formula) -> InputRule:
    def rule(node: Node, g: Value) -> Value:
        return apply(g, formula(node.x, node.y))

    return rule


for _op, _slope in _SLOPES.items():
    gradient(_op)(_chain_rule(operator.mul, _slope))
for _op, _inverse in _INVERSE_SLOPES.items():
    gradient(_op)(_chain_rule(operator.truediv, _inverse))
ZERO.update(dict.fromkeys(["Floor", "Ceil", "Round", "Sign"], PIECEWISE_CONSTANT))


# Decompositions


@decomposition("Sum")
def _sum(node: Node) -> Value:
    return reduce(lambda a, b: a + b, node.operands)


@decomposition("Mean")
def _mean(node: Node) -> Value:
    return (reduce(lambda a, b: a + b, map(widened, node.operands)) / len(node.operands)).astype(node.y.dtype)


# Versions


@down_from(11, "Round")
def round_by_flooring(node: Node) -> Rewritten:
    """Halves go to the even neighbour. Without a sign, the subtraction is exact."""
    size = abs(node.x)
    low = op("Floor", size)
    rest, odd = size - low, op("Floor", low / 2) * 2 < low
    rounded = low + ((rest > 0.5) | (odd & ~(rest < 0.5))).astype(size.dtype)
    return [rounded * (1 - 2 * (node.x < 0).astype(size.dtype))]


@down_from(28, "Mod")
def take_the_sign_of_the_divisor(node: Node) -> Rewritten:
    """Before 28, floats have only the remainder with the sign of the dividend."""
    a, b = node.operands
    if node.attr("fmod") or not is_float(a.dtype):
        return None
    (rest,) = emit_at(27, node, [a, b], fmod=1)
    sign = 1 - 2 * (b < 0).astype(b.dtype)
    return [abs(where(rest * sign < 0, rest + b, rest)) * sign]


@down_from(10, "Mod")
def subtract_the_multiple(node: Node) -> Rewritten:
    a, b = node.operands
    if is_float(a.dtype):
        return None
    rest = a - op("Div", a, b) * b
    if node.attr("fmod") or a.dtype.kind == "u":
        return [rest]
    return [where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)]


@down_from(28, "BitShift")
def shift_within_the_width(node: Node) -> Rewritten:
    """From 28 on, a shift by the dtype's width or more is defined."""
    x, amount = node.operands
    width = 8 * x.dtype.itemsize
    if x.dtype.kind != "u" or (amount._array is not None and (amount._array < width).all()):
        return None
    within = (amount < width).astype(x.dtype)
    return [emit_at(27, node, [x, amount * within])[0] * within]


def _broadcasts(node: Node) -> bool:
    return not all(core.same_shape(operand, node.x) for operand in node.operands)


@down_from(8, "Sum", "Mean", "Max", "Min")
def broadcast_first(node: Node) -> Rewritten:
    if not _broadcasts(node):
        return None
    if node.op in DECOMPOSITIONS:
        return decompose(node)
    ones: Value = reduce(lambda a, b: a * b, [core.full_like(operand, 1) for operand in node.operands])
    return emit_at(7, node, [operand * ones for operand in node.operands])


refuse_across(7, "Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less", touches=_broadcasts)
