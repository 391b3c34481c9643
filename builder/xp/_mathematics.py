"""Elementwise functions of floats. An integer or a bool is cast to float32 first."""

from __future__ import annotations

import math
from collections.abc import Callable

from builder._ir.array import core, elementwise
from builder._ir.array.core import op, stop_gradient, widened
from builder._ir.array.elementwise import where
from builder._ir.array.reductions import floating
from builder._ir.value import Operand, Value
from builder.xp._calls import array_function, operands
from builder.xp._dtypes import finfo
from verify._exports import is_float

__all__ = [
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "ceil", "copysign", "cos", "cosh", "exp", "expm1",
    "floor", "hypot", "isfinite", "isinf", "isnan", "log", "log1p", "log2", "log10", "logaddexp", "nextafter", "round",
    "signbit", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
]  # fmt: skip


def _floats(*items: Operand) -> list[Value]:
    return [floating(x) for x in operands(*items)]


def _function(op_type: str, result: str, *, keeps_integers: bool = False) -> Callable[[Value], Value]:
    def apply(x: Value, /) -> Value:
        (x,) = operands(x)
        return x if keeps_integers and not is_float(x.dtype) else op(op_type, floating(x))

    apply.__name__ = apply.__qualname__ = op_type.lower()
    apply.__doc__ = f"Computes {result} of each element."
    return array_function(apply)


sqrt, exp = _function("Sqrt", "the square root"), _function("Exp", "the exponential")
log = _function("Log", "the natural logarithm")
sin, cos, tan = _function("Sin", "the sine"), _function("Cos", "the cosine"), _function("Tan", "the tangent")
asin, acos = _function("Asin", "the inverse sine"), _function("Acos", "the inverse cosine")
atan, atanh = _function("Atan", "the inverse tangent"), _function("Atanh", "the inverse hyperbolic tangent")
sinh, asinh = _function("Sinh", "the hyperbolic sine"), _function("Asinh", "the inverse hyperbolic sine")
cosh, acosh = _function("Cosh", "the hyperbolic cosine"), _function("Acosh", "the inverse hyperbolic cosine")
tanh = _function("Tanh", "the hyperbolic tangent")
floor, ceil = (
    _function("Floor", "the floor", keeps_integers=True),
    _function("Ceil", "the ceiling", keeps_integers=True),
)
round = _function("Round", "the nearest integer (the even one at a tie)", keeps_integers=True)


@array_function
def trunc(x: Value, /) -> Value:
    """Rounds towards zero."""
    (x,) = operands(x)
    return abs(x).floor() * _signs(x) if is_float(x.dtype) else x


@array_function
def isnan(x: Value, /) -> Value:
    """Tests each element for NaN."""
    return op("IsNaN", widened(*_floats(x)))


@array_function
def isinf(x: Value, /) -> Value:
    """Tests each element for an infinity."""
    return op("IsInf", widened(*_floats(x)))


@array_function
def isfinite(x: Value, /) -> Value:
    """Tests whether each element is neither NaN nor an infinity."""
    return abs(widened(*_floats(x))) < math.inf


@array_function
def signbit(x: Value, /) -> Value:
    """Tests whether each element is negative or -0. The sign of a NaN cannot be read, and counts as positive."""
    x = widened(*_floats(x))
    return (x < 0) | (op("Reciprocal", x) < 0)


def _signs(x: Value) -> Value:
    """-1 or 1, for zeros too."""
    return 1 - 2 * signbit(x).astype(x.dtype)


@array_function
def copysign(x1: Operand, x2: Operand, /) -> Value:
    """Gives the magnitude of `x1` the sign of `x2`."""
    a, b = _floats(x1, x2)
    return abs(a) * _signs(b)


@array_function
def log1p(x: Value, /) -> Value:
    """Computes `log(1 + x)`, accurately near 0."""
    return elementwise.log1p(*_floats(x))


@array_function
def expm1(x: Value, /) -> Value:
    """Computes `exp(x) - 1`, accurately near 0."""
    return elementwise.expm1(*_floats(x))


@array_function
def logaddexp(x1: Operand, x2: Operand, /) -> Value:
    """Computes `log(exp(x1) + exp(x2))`, without overflow or underflow."""
    a, b = _floats(x1, x2)
    return elementwise.log_add_exp(widened(a), widened(b)).astype(a.dtype)


@array_function
def log2(x: Value, /) -> Value:
    """Computes the logarithm to base 2, which is exact for a power of 2."""
    return _logarithm(_floats(x)[0], 2)


@array_function
def log10(x: Value, /) -> Value:
    """Computes the logarithm to base 10, which is exact for a power of 10."""
    return _logarithm(_floats(x)[0], 10)


def _logarithm(x: Value, base: int) -> Value:
    wide = widened(x)
    rough = wide.log() / math.log(base)
    whole = rough.round()
    is_power = (base**whole == wide) & (abs(whole - rough) < abs(whole) * (4 * float(finfo(wide).eps)))
    return (rough + stop_gradient(where(is_power, whole - rough, 0))).astype(x.dtype)


@array_function
def hypot(x1: Operand, x2: Operand, /) -> Value:
    """Computes `sqrt(x1**2 + x2**2)`, without overflow or underflow. Its gradient at the origin is 0."""
    first, second = _floats(x1, x2)
    a, b = widened(first), widened(second)
    scale = stop_gradient(op("Max", abs(a), abs(b)))
    at_origin = scale == 0
    a, b = (x / where(at_origin, 1, scale) for x in (a, b))
    length = where(at_origin, 1, a * a + b * b).sqrt() * scale
    return where(isinf(first) | isinf(second), math.inf, length).astype(first.dtype)


@array_function
def atan2(x1: Operand, x2: Operand, /) -> Value:
    """Computes the angle of the point (`x2`, `x1`), from -pi to pi. Its gradient at the origin is 0."""
    first, second = _floats(x1, x2)
    y, x = widened(first), widened(second)
    up, across = y * _signs(y), x * _signs(x)  # unlike abs, these have a slope at 0
    steep = up > across
    low, high = where(steep, across, up), where(steep, up, across)
    at_origin, at_infinity = (high == 0) & (low == 0), (high == math.inf) & (low == math.inf)
    special = at_origin | at_infinity
    angle = op("Atan", where(special, at_infinity.astype(x.dtype), low) / where(special, 1, high))
    angle = where(steep, math.pi / 2 - angle, angle)
    return (where(signbit(x), math.pi - angle, angle) * _signs(y)).astype(first.dtype)


@array_function
def nextafter(x1: Operand, x2: Operand, /) -> Value:
    """Gives the float next to `x1` in the direction of `x2`. Its gradient is that of `x1`."""
    first, second = _floats(x1, x2)
    limits = finfo(first)
    unit, least, largest = float(limits.eps) / 2, float(limits.smallest_subnormal), float(limits.max)
    x, target = widened(first), widened(second)
    start = stop_gradient(x)
    direction = (target > start).astype(x.dtype) - (target < start).astype(x.dtype)
    # A step of a little over half the spacing rounds to the neighbour. Small numbers are scaled so that it is exact.
    scale = where(abs(start) < least / unit**2, 1 / unit, core.full(x._graph, (), 1, x.dtype))
    scaled = start * scale
    step = op("Max", abs(scaled) * (unit * (1 + 2 * unit)), scale * least)
    moved = where(
        isinf(start), where(direction == 0, start, start.sign() * largest), (scaled + direction * step) / scale
    )
    return (where(isnan(target), target, moved) + where(isfinite(x), x - start, 0)).astype(first.dtype)
