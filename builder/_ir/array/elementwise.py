"""Operators, where NumPy's meaning takes more than one ONNX op or depends on the dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

from builder._ir import literals
from builder._ir.array import core
from builder._ir.dim import Dim
from builder._ir.value import Value
from verify._exports import FLOAT32, INT64, NEWEST_OPSET, dtype_name, is_float

_HAS_LOG1P = 29  # the first opset with Log1p and Expm1. Older ones get their decompositions.


def binary(symbol: str, a: Any, b: Any) -> Value:
    graph = core.graph_of(a, b)
    dtype = (a if isinstance(a, Value) else b).dtype
    if symbol not in ("==", "!="):
        graph.habits.check_bool_operand(b if isinstance(a, Value) else a)
    with graph.journal:
        if symbol in ("*", "/") and dtype == "float16" and any(map(_may_exceed_float16, (a, b))):
            return binary(symbol, *(x.astype(FLOAT32) if isinstance(x, Value) else x for x in (a, b))).astype(dtype)
        return _OPERATORS[symbol](literals.lift(graph, a, dtype), literals.lift(graph, b, dtype))


def _may_exceed_float16(factor: Any) -> bool:
    """Whether it is a size, or a number that float16 would round to infinity or to a few digits, such as 1 / size."""
    return isinstance(factor, Dim) or (isinstance(factor, Real) and not 2**-14 <= abs(float(factor)) <= 65504)


def where(condition: Any, a: Any, b: Any) -> Value:
    graph = core.graph_of(condition, a, b)
    condition = literals.lift(graph, condition)
    chosen = core.op("Where", condition, a, b)
    if chosen.dtype.kind != "b":
        return chosen
    # onnxruntime has no Where for bools.
    return core.op("Or", core.op("And", condition, a), core.op("And", ~condition, b))


def clip(x: Value, low: Any, high: Any) -> Value:
    if is_float(x.dtype):  # an omitted bound is the largest finite number, which would clip an infinity
        low, high = -math.inf if low is None else low, math.inf if high is None else high
    bounds = [None if bound is None else literals.lift(x._graph, bound, x.dtype) for bound in (low, high)]
    if all(bound is None or bound._type.shape == () for bound in bounds):
        return core.op("Clip", x, *bounds)
    low, high = bounds
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def log1p(x: Value) -> Value:
    if NEWEST_OPSET < _HAS_LOG1P:
        return _with_slope_of((1 + x).log(), log1p_formula(x))
    return x._graph.emit("Log1p", [x], {}, opset=max(x._graph.opset, _HAS_LOG1P))[0]


def expm1(x: Value) -> Value:
    if NEWEST_OPSET < _HAS_LOG1P:
        return _with_slope_of(x.exp() - 1, expm1_formula(x))
    return x._graph.emit("Expm1", [x], {}, opset=max(x._graph.opset, _HAS_LOG1P))[0]


def _with_slope_of(plain: Value, exact: Value) -> Value:
    """`exact`, with the gradient of the `plain` formula, which loses no digits. For an onnx that lacks the op."""
    corrected = core.stop_gradient(exact) - (core.stop_gradient(plain) - plain)
    return where(abs(plain) > 1, plain, corrected)


def log1p_formula(given: Value) -> Value:
    """The rounding of 1 + x enters the logarithm and the divisor alike, and cancels."""
    x = core.widened(given)
    rounded = 1 + x
    changed = (abs(rounded - 1) > 0) & (x < math.inf)
    rounded = where(changed, rounded, 2)
    # x comes last, since onnxruntime's Where turns a -0 in its first choice into 0.
    return where(changed, rounded.log() * (x / (rounded - 1)), x).astype(given.dtype)


def expm1_formula(given: Value) -> Value:
    """Near 0, x / log(exp(x)) undoes the rounding of exp(x)."""
    x = core.widened(given)
    rounded = x.exp()
    near = (abs(x) < 1) & (rounded != 1)
    correction = where(near, x / where(near, rounded, 2).log(), 1)
    return where(abs(rounded - 1) > 0, (rounded - 1) * correction, x).astype(given.dtype)


def log_add_exp(a: Value, b: Value) -> Value:
    swapped = a < b
    high, low = where(swapped, b, a), where(swapped, a, b)
    gap = where((low == high) & (abs(low) == math.inf), -math.inf, low - high)
    return high + log1p(gap.exp())


def leaky_relu(x: Value, slope: float) -> Value:
    if x.dtype == "float64":  # an attribute has only float32's digits
        return where(x > 0, x, x * slope)
    return core.op("LeakyRelu", x, alpha=float(slope))


def elu(x: Value, alpha: float) -> Value:
    if x.dtype == "float64" and alpha != 1:  # an attribute has only float32's digits
        return leaky_relu(core.op("Elu", x), alpha)
    return core.op("Elu", x, alpha=float(alpha))


def _node(name: str, a: Value, b: Value, **attrs: Any) -> Value:
    return a._graph.emit(name, (a, b), attrs)[0]


def _true_divide(a: Value, b: Value) -> Value:
    if a.dtype.kind in "iu" and a.dtype == b.dtype:
        a, b = a.astype(FLOAT32), b.astype(FLOAT32)
    return core.op("Div", a, b)


def _remainder(a: Value, b: Value) -> Value:
    if not is_float(a.dtype):
        return core.op("Mod", a, b)
    truncated = core.op("Mod", a, b, fmod=1)
    return where(truncated.sign() * b.sign() < 0, truncated + b, truncated)


def _floor_divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "i" and not (a.dtype == INT64 and a._type.contents):  # a - a % b may overflow, but for a size
        toward_zero = core.op("Div", a, b)
        return toward_zero - (a - toward_zero * b != _remainder(a, b)).astype(a.dtype)
    if not is_float(a.dtype):
        return core.op("Div", a - _remainder(a, b), b)
    # Unlike floor(a / b), this agrees with the remainder: 1 // 0.1 is 9.
    truncated = core.op("Mod", a, b, fmod=1)
    quotient = (a - truncated) / b - (truncated.sign() * b.sign() < 0).astype(a.dtype)
    return (where((b == 0) | (abs(a) == math.inf), a / b, quotient) + 0.5).floor()


def _shift(direction: str, a: Value, b: Value) -> Value:
    if a.dtype.kind != "i" or a.dtype != b.dtype:
        return _node("BitShift", a, b, direction=direction)
    # Before opset 28 only unsigned integers shift. A negative number shifts right as its complement does.
    negative = (a < 0).astype(a.dtype) if direction == "RIGHT" else None

    def complement(x: Value) -> Value:
        return x if negative is None else x * (1 - 2 * negative) - negative

    inputs = [complement(a).astype("uint64"), b.astype("uint64")]
    shifted = a._graph.emit("BitShift", inputs, {"direction": direction}, opset=max(a._graph.opset, 28))[0]
    return complement(shifted.astype(a.dtype))


def _power(a: Value, b: Value) -> Value:
    if a.dtype != b.dtype:
        cast, kept = ("Y", a) if is_float(a.dtype) else ("X", b)
        problem = f"X is {a._type.label} and Y is {b._type.label}, but they must have the same dtype."
        core.refuse(a, "Pow", "op.dtype_mix", problem, f'Cast {cast} with .astype("{dtype_name(kept.dtype)}").')
    if a.dtype.kind == "i" and min(b._type.numbers or [0]) < 0:
        problem = f"X is {a._type.label}, which cannot hold a negative power."
        core.refuse(a, "Pow", "op.dtype", problem, 'Cast X with .astype("float32").')
    if a.dtype.kind in "iu" and a.dtype != INT64:  # the others lack Pow, or do not wrap around
        return core.op("Pow", a.astype(INT64), b.astype(INT64)).astype(a.dtype)
    return core.op("Pow", a, b)


def _logical(name: str, a: Value, b: Value) -> Value:
    return core.op(name if a.dtype.kind == "b" else f"Bitwise{name}", a, b)


_OPERATORS: dict[str, Callable[[Value, Value], Value]] = {
    "+": partial(_node, "Add"),
    "-": partial(_node, "Sub"),
    "*": partial(_node, "Mul"),
    "/": _true_divide,
    "//": _floor_divide,
    "%": _remainder,
    "**": _power,
    "@": partial(_node, "MatMul"),
    "&": partial(_logical, "And"),
    "|": partial(_logical, "Or"),
    "^": partial(_logical, "Xor"),
    "<<": partial(_shift, "LEFT"),
    ">>": partial(_shift, "RIGHT"),
    "<": partial(_node, "Less"),
    "<=": partial(_node, "LessOrEqual"),
    ">": partial(_node, "Greater"),
    ">=": partial(_node, "GreaterOrEqual"),
    "==": partial(_node, "Equal"),
    "!=": lambda a, b: ~core.op("Equal", a, b),
}
