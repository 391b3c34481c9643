"""Comparisons, and the ops that choose by one: Where, Max, Min and Clip."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from builder._ir.array import shapes
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import fits_an_attribute, fixed_number, largest
from builder._ops.decompositions import decomposition
from builder._ops.gradients import gradient, joint_gradient
from builder._ops.versions import Rewritten, down_from, emit_at, up_to
from verify._exports import FLOAT32, is_float

# Gradients


@gradient("Where", of=1)
def chosen_if_true(node: Node, g: Value) -> Value:
    return where(node.x, g, 0)


@gradient("Where", of=2)
def chosen_if_false(node: Node, g: Value) -> Value:
    return where(node.x, 0, g)


@joint_gradient("Max", "Min")
def extremes(node: Node, cotangents: list[Value | None]) -> Sequence[Value]:
    """Operands that tie share the cotangent evenly."""
    (g,) = cotangents
    assert g is not None
    winners = [operand == node.y for operand in node.operands]
    share = g / reduce(lambda a, b: a + b, (winner.astype(g.dtype) for winner in winners))
    return [where(winner, share, 0) for winner in winners]


@gradient("Clip")
def unclipped(node: Node, g: Value) -> Value:
    low, high = node.input(1), node.input(2)
    g = g if low is None else where(node.x >= low, g, 0)
    return g if high is None else where(node.x <= high, g, 0)


@gradient("Clip", of=1)
def lower_limit(node: Node, g: Value) -> Value:
    low, high = node.operands[1], node.input(2)
    raised = node.x < low if high is None else (node.x < low) & (low <= high)
    return shapes.reshape_like(where(raised, g, 0).sum(), low)


@gradient("Clip", of=2)
def upper_limit(node: Node, g: Value) -> Value:
    low, high = node.input(1), node.operands[-1]
    lowered = node.x > high if low is None else (node.x > high) | (low > high)
    return shapes.reshape_like(where(lowered, g, 0).sum(), high)


# Decompositions


@decomposition("GreaterOrEqual", "LessOrEqual")
def _strict_or_equal(node: Node) -> Value:
    return op(node.op.removesuffix("OrEqual"), *node.operands) | op("Equal", *node.operands)


# Versions


@down_from(11, "Equal")
def equal_floats(node: Node) -> Rewritten:
    a, b = node.operands
    if not is_float(a.dtype):
        return None
    return [~((a < b) | (a > b) | op("IsNaN", a) | op("IsNaN", b))]


@down_from(9, "Less", "Greater")
def compare_integers_as_floats(node: Node) -> Rewritten:
    """Rounding keeps the order of any integer and a small one."""
    small = any(x._array is not None and (abs(x._array.astype(float)) < 2**24).all() for x in node.operands)
    if is_float(node.x.dtype) or not small:
        return None
    return emit_at(8, node, [x.astype(FLOAT32) for x in node.operands])


@down_from(9, "IsNaN")
def compare_with_both_infinities(node: Node) -> Rewritten:
    x = widened(node.x)
    return [~((x < math.inf) | (x > -math.inf))]


@down_from(20, "IsInf")
def widen_narrow_floats(node: Node) -> Rewritten:
    return emit_at(19, node, [widened(node.x)])


@down_from(10, "IsInf")
def compare_with_the_largest(node: Node) -> Rewritten:
    x, end = node.x, largest(node.x.dtype)
    high, low = (end if node.attr(f"detect_{side}") else math.inf for side in ("positive", "negative"))
    return [(x > high) | (x < -low)]


@down_from(12, "Max", "Min")
def select_integers(node: Node) -> Rewritten:
    if is_float(node.x.dtype):
        return None
    return [reduce(lambda a, b: where(a < b if node.op == "Max" else a > b, b, a), node.operands)]


@down_from(12, "Clip")
def clip_integers(node: Node) -> Rewritten:
    if is_float(node.x.dtype):
        return None
    x, low, high = (node.x, node.input(1), node.input(2))
    x = x if low is None else op("Max", x, low)
    return [x if high is None else op("Min", x, high)]


@up_to(11, "Clip")
def limits_to_inputs(node: Node) -> Rewritten:
    """An omitted limit was the end of float32's range, and is now that of the input's dtype."""
    read = node.attr if node.x.dtype == np.float64 else node.attrs.get
    return [op("Clip", node.x, read("min"), read("max"))]


@down_from(11, "Clip")
def limits_to_attributes(node: Node) -> Rewritten:
    x, limits = node.x, [node.input(1), node.input(2)]
    if not is_float(x.dtype):
        return None
    ends = [-largest(x.dtype), largest(x.dtype)]
    low, high = (end if limit is None else fixed_number(limit) for limit, end in zip(limits, ends, strict=True))
    if all(isinstance(limit, float) and fits_an_attribute(limit) for limit in (low, high)):
        return emit_at(10, node, [x], min=min(low, high), max=high)
    return [op("Min", op("Max", x, low), high)]
