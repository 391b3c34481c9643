"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import builtins
from collections.abc import Callable

from builder._ir.array import core, elementwise
from builder._ir.array.reductions import floating
from builder._ir.value import Operand, Value
from builder.xp._calls import array_function, as_value, graph_of, in_any_dtype, operands, promoted
from verify._exports import is_float

__all__ = [
    "abs", "add", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "clip", "conj", "divide", "equal", "floor_divide", "greater", "greater_equal", "imag", "less",
    "less_equal", "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "multiply",
    "negative", "not_equal", "positive", "pow", "real", "reciprocal", "remainder", "sign", "square", "subtract",
    "where",
]  # fmt: skip

Binary = Callable[[Operand, Operand], Value]


def _operator(name: str, symbol: str) -> Binary:
    def apply(x1: Operand, x2: Operand, /) -> Value:
        if symbol not in ("==", "!="):
            for each in (x1, x2):
                graph_of(x1, x2).habits.check_bool_operand(each)
        if isinstance(x1, Value) and isinstance(x2, int | float):  # the operator takes more care of a number
            return elementwise.binary(symbol, x1, x2)
        return elementwise.binary(symbol, *operands(x1, x2))

    apply.__name__ = apply.__qualname__ = name
    apply.__doc__ = f"Computes `x1 {symbol} x2`, with broadcasting."
    return array_function(apply)


def _logical(name: str, op: str) -> Binary:
    def apply(x1: Operand, x2: Operand, /) -> Value:
        graph = graph_of(x1, x2)
        for each in (x1, x2):
            graph.habits.check_bool_operand(each)
        return core.op(op, *(as_value(graph, each).astype(bool) for each in (x1, x2)))

    apply.__name__ = apply.__qualname__ = name
    apply.__doc__ = f"Computes the logical {op.lower()}, with broadcasting. A number other than 0 counts as true."
    return array_function(apply)


add, subtract, multiply = _operator("add", "+"), _operator("subtract", "-"), _operator("multiply", "*")
divide, floor_divide = _operator("divide", "/"), _operator("floor_divide", "//")
remainder, pow = _operator("remainder", "%"), _operator("pow", "**")
equal, not_equal = _operator("equal", "=="), _operator("not_equal", "!=")
less, less_equal = _operator("less", "<"), _operator("less_equal", "<=")
greater, greater_equal = _operator("greater", ">"), _operator("greater_equal", ">=")
bitwise_and, bitwise_or = _operator("bitwise_and", "&"), _operator("bitwise_or", "|")
bitwise_xor = _operator("bitwise_xor", "^")
bitwise_left_shift, bitwise_right_shift = _operator("bitwise_left_shift", "<<"), _operator("bitwise_right_shift", ">>")
logical_and, logical_or = _logical("logical_and", "And"), _logical("logical_or", "Or")
logical_xor = _logical("logical_xor", "Xor")


@array_function
def logical_not(x: Value, /) -> Value:
    """Computes the logical not. A number other than 0 counts as true."""
    return ~operands(x)[0].astype(bool)


@array_function
def bitwise_invert(x: Value, /) -> Value:
    """Computes `~x`."""
    return ~operands(x)[0]


@array_function
def abs(x: Value, /) -> Value:
    """Computes `|x|`."""
    return builtins.abs(operands(x)[0])


@array_function
def negative(x: Value, /) -> Value:
    """Computes `-x`. Unsigned integers wrap around."""
    (x,) = operands(x)
    return 0 - x if x.dtype.kind == "u" else -x


@array_function
def positive(x: Value, /) -> Value:
    """Returns `x`, which is also its own real part and conjugate."""
    return +operands(x)[0]


real = conj = positive


@array_function
def imag(x: Value, /) -> Value:
    """Returns zeros, the imaginary part of real numbers."""
    return core.full_like(operands(x)[0], 0)


@array_function
def sign(x: Value, /) -> Value:
    """Computes -1, 0 or 1, and NaN for a NaN."""
    return operands(x)[0].sign()


@array_function
def square(x: Value, /) -> Value:
    """Computes `x * x`."""
    (x,) = operands(x)
    return x * x


@array_function
def reciprocal(x: Value, /) -> Value:
    """Computes `1 / x`."""
    return core.op("Reciprocal", floating(operands(x)[0]))


@array_function
def maximum(x1: Operand, x2: Operand, /) -> Value:
    """Takes the larger of each pair, or NaN if either is one. A tie shares the gradient."""
    return in_any_dtype(lambda a, b: core.op("Max", a, b), *operands(x1, x2))


@array_function
def minimum(x1: Operand, x2: Operand, /) -> Value:
    """Takes the smaller of each pair, or NaN if either is one. A tie shares the gradient."""
    return in_any_dtype(lambda a, b: core.op("Min", a, b), *operands(x1, x2))


@array_function
def clip(x: Value, /, min: Operand | None = None, max: Operand | None = None) -> Value:
    """Limits each element to the range from `min` to `max`. None leaves that side open, and a NaN gives NaN."""
    x, *bounds = operands(x, *(bound for bound in (min, max) if bound is not None))
    if not is_float(x.dtype):
        x = x if min is None else maximum(x, bounds[0])
        return x if max is None else minimum(x, bounds[-1])
    clipped = x.clip(None if min is None else bounds[0], None if max is None else bounds[-1])
    for bound in bounds:
        if bound._array is None or (bound._array != bound._array).any():
            clipped = elementwise.where(core.op("IsNaN", bound), bound, clipped)
    return clipped


@array_function
def where(condition: Operand, x1: Operand, x2: Operand, /) -> Value:
    """Takes each element from `x1` where `condition` is true, and else from `x2`."""
    graph = graph_of(condition, x1, x2)
    graph.habits.check_bool_operand(condition)
    mask = as_value(graph, condition).astype(bool)
    return in_any_dtype(lambda a, b: core.op("Where", mask, a, b), *promoted(graph, [x1, x2]))
