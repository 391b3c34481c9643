"""Integer kernels that round through float64, or kill the process."""

import numpy as np

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.assertions import runtime_assert
from builder._ops.versions import Rewritten
from builder._ops.workarounds.common import HAS_WHERE, PatternValue
from builder._ops.workarounds.registry import emit_again, workaround
from verify._exports import INT64

_INEXACT = 2.0**53 - 2.0**29  # the last float32 before float64 starts to skip integers
_DIGIT = 2**22  # a sum of 2**31 such digits is exact
_EXPONENT_BITS = 6  # a higher power of any base but -1, 0 and 1 overflows


@workaround("Div", if_imported=False)
def _divide(node: Node) -> Rewritten:
    """The lowest integer divided by -1 raises SIGFPE. Its negation wraps around, as in NumPy."""
    a, b = node.operands
    if a.dtype.kind != "i" or a.dtype.itemsize < 4 or not (_may_hold(a, np.iinfo(a.dtype).min) and _may_hold(b, -1)):
        return None
    sign = 1 - 2 * (b == -1).astype(b.dtype)
    return [emit_again(node, [a, b * sign])[0] * sign]


@workaround("ReduceSum", if_imported=False)
def _sum(node: Node) -> Rewritten:
    """Splits each number into three digits of base _DIGIT, whose sums are exact."""
    if not _may_be_large(node.x):
        return None
    upper, low = _divmod(node.x, _DIGIT)
    high, middle, low = (emit_again(node, [digit, *node.inputs[1:]])[0] for digit in (*_divmod(upper, _DIGIT), low))
    return [(high * _DIGIT + middle) * _DIGIT + low]


@workaround("ReduceProd", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", if_imported=False)
def _refuse_large(node: Node) -> Rewritten:
    if not _may_be_large(node.x):
        return None
    (y,) = emit_again(node, node.inputs)
    meaning = f"this {node.op} of integers reaches 2**53, where onnxruntime rounds it. Cast its input to float64."
    return [runtime_assert((abs(y.astype("float32")) > _INEXACT).any(), meaning, y)]


@workaround("Pow", if_imported=False)
def _power(node: Node) -> Rewritten:
    """By squaring and multiplying."""
    base, exponent = node.operands
    if base.dtype != INT64 or exponent.dtype.kind not in "iu":
        return None
    numbers = exponent._type.numbers
    if numbers and exponent.shape == () and numbers[0] > 0:
        power = base
        for digit in f"{numbers[0]:b}"[1:]:
            power = power * power * base if digit == "1" else power * power
        return [power]
    if base._graph.opset < HAS_WHERE:
        return None
    exponent = exponent.astype(INT64)
    power, square, rest = core.full(base._graph, (), 1, INT64), base, exponent
    for _ in range(_EXPONENT_BITS):
        rest, bit = _divmod(rest, 2)
        power, square = power * (1 + bit * (square - 1)), square * square
    return [op("Where", (exponent > -1) & ((rest == 0) | (abs(base) == 1)), power, emit_again(node, node.inputs)[0])]


def _divmod(x: Value, divisor: int) -> tuple[Value, Value]:
    """Rounds towards zero."""
    quotient = op("Div", x, divisor)
    return quotient, x - quotient * divisor


def _may_hold(x: Value, number: int) -> bool:
    """Whether `x` may contain the negative `number`. A symbolic size cannot."""
    contents = x._type.contents
    return contents is None or any(item is None or (isinstance(item, int) and item == number) for item in contents)


def _may_be_large(x: Value) -> bool:
    """Whether it is int64, and holds neither sizes nor narrow numbers."""
    made = PatternValue(x)
    narrow = made.op == "Cast" and made.node is not None and made.node.x.dtype.itemsize <= 2
    contents = x._type.contents
    sizes = contents is not None and not all(isinstance(item, int) for item in contents) and None not in contents
    return x.dtype == INT64 and not (narrow or sizes or made.op == "Shape")
