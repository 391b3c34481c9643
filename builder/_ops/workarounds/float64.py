"""Elementwise functions that have no float64 kernel, written in those that have one, to float64's accuracy.

Gradients come from the ops' own rules, which run before these forms are made.
"""

import math
from collections.abc import Callable
from functools import reduce

from builder._ir.array.core import op
from builder._ir.array.elementwise import expm1, log1p, where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.decompositions import decompose
from builder._ops.versions import Rewritten
from builder._ops.workarounds.common import HAS_WHERE
from builder._ops.workarounds.registry import workaround

_STEP = 0.5  # of the quadrature for erfc, whose relative error is exp(-(pi / _STEP) ** 2)
# Pi / 2 in three parts. The first two have 33 bits, so that their multiples are exact.
_QUARTER_TURN = 1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21
_KEEP_ZEROS = {"Asin", "Asinh", "Atan", "Atanh", "Sinh"}  # their forms would turn -0 into 0
_HUGE = 1e9  # from here on, x * x + 1 rounds to x * x


def _erfc(x: Value) -> Value:
    """The midpoint rule for the integral of exp(-t²) / (t² + x²), plus the residue at its pole. `x` is not negative."""
    x = op("Min", x, 30)
    square, points = x * x, [(n + 0.5) * _STEP for n in range(12, -1, -1)]
    integral = reduce(lambda a, b: a + b, (math.exp(-t * t) / (square + t * t) for t in points))
    residue = 2 * (x < math.pi / _STEP).astype(x.dtype) / (1 + (x * (math.tau / _STEP)).exp())
    return x * (2 * _STEP / math.pi) * (-square).exp() * integral + residue


def _erf(x: Value) -> Value:
    """Near 0, where 1 - erfc cancels, by the Taylor series."""
    near = abs(x) < 0.5
    square = where(near, x * x, 0)
    last, *others = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(12, -1, -1)]
    series = reduce(lambda total, factor: (total + factor) * square, others[:-1], square * last) + others[-1]
    return where(~near, (1 - _erfc(abs(x))) * x.sign(), x * series)


def _gelu(x: Value) -> Value:
    tail = _erfc(abs(x) * math.sqrt(0.5)) / 2
    return x * where(x < 0, tail, 1 - tail)


def _atan(x: Value) -> Value:
    """Corrects the float32 result by the tangent of its error, which is so small that it equals the error."""
    x = op("Min", op("Max", x, -1e30), 1e30)
    rough = op("Atan", x.astype("float32")).astype(x.dtype)
    sine, cosine = rough.sin(), rough.cos()
    return rough + (x * cosine - sine) / (cosine + x * sine)


def _tan(x: Value) -> Value:
    """Sin and Cos are off by 1e-16 near their zeros, so the quarter turns are taken off first."""
    turns = where(abs(x) < 1e6, (x * (2 / math.pi) + 0.5).floor(), 0)
    rest = reduce(lambda rest, part: rest - turns * part, _QUARTER_TURN, x)
    return where((turns / 2).floor() * 2 < turns, -rest.cos() / rest.sin(), rest.sin() / rest.cos())


def _sinh(x: Value) -> Value:
    growth = expm1(op("Min", abs(x), 30))
    return where(abs(x) > 20, _cosh(x), (growth + growth / (growth + 1)) / 2) * x.sign()


def _cosh(x: Value) -> Value:
    root = (abs(x) / 2).exp()  # exp(x) overflows before cosh(x) does
    return root * (root * 0.5) + 0.5 / (root * root)


def _asinh(x: Value) -> Value:
    size = abs(x)
    moderate = log1p(size + size * size / (1 + (1 + size * size).sqrt()))
    return where(size > _HUGE, op("Max", size, 1).log() + math.log(2), moderate) * x.sign()


def _acosh(x: Value) -> Value:
    return where(x > _HUGE, x.log() + math.log(2), log1p(x - 1 + (x - 1).sqrt() * (x + 1).sqrt()))


def _softplus(x: Value) -> Value:
    return where(x > 0, x, 0) + log1p(where(x > 0, -x, x).exp())


def _elu(x: Value, alpha: float) -> Value:
    return where(x > 0, x, expm1(where(x > 0, 0, x)) * alpha)


_FORMS: dict[str, Callable[[Value, Node], Value]] = {
    "Acos": lambda x, node: 2 * _atan(((1 - x) / (1 + x)).sqrt()),
    "Acosh": lambda x, node: _acosh(x),
    "Asin": lambda x, node: _atan(x / ((1 - x) * (1 + x)).sqrt()),
    "Asinh": lambda x, node: _asinh(x),
    "Atan": lambda x, node: _atan(x),
    "Atanh": lambda x, node: log1p(2 * abs(x) / (1 - abs(x))) / 2 * x.sign(),
    "Celu": lambda x, node: _elu(x / node.attr("alpha"), 1) * node.attr("alpha"),
    "Cosh": lambda x, node: _cosh(x),
    "Elu": lambda x, node: _elu(x, node.attr("alpha")),
    "Erf": lambda x, node: _erf(x),
    "Gelu": lambda x, node: decompose(node)[0] if node.attr("approximate") == "tanh" else _gelu(x),
    "HardSigmoid": lambda x, node: op("Min", op("Max", x * node.attr("alpha") + node.attr("beta"), 0), 1),
    "HardSwish": lambda x, node: x * op("Min", op("Max", x + 3, 0), 6) / 6,
    "LeakyRelu": lambda x, node: where(x > 0, x, x * node.attr("alpha")),
    "Mean": lambda x, node: decompose(node)[0],
    "Mish": lambda x, node: x * _softplus(x).tanh(),
    "PRelu": lambda x, node: where(x > 0, x, x * node.operands[1]),
    "Selu": lambda x, node: _elu(x, node.attr("alpha")) * node.attr("gamma"),
    "Sinh": lambda x, node: _sinh(x),
    "Softplus": lambda x, node: _softplus(x),
    "Softsign": lambda x, node: x / (1 + abs(x)),
    "Tan": lambda x, node: _tan(x),
    "ThresholdedRelu": lambda x, node: where(x > node.attr("alpha"), x, 0),
}


@workaround(*_FORMS, if_imported=False)
def _without_float64_kernel(node: Node) -> Rewritten:
    if node.x.dtype != "float64" or node.x._graph.opset < HAS_WHERE:
        return None
    y = _FORMS[node.op](node.x, node)
    return [where(abs(node.x) > 0, y, node.x) if node.op in _KEEP_ZEROS else y]
