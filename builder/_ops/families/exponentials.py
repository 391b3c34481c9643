"""Exponentials and logarithms that must keep the digits which the plain formula loses."""

import math

from builder._ir.array import core
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import expm1_formula, log1p_formula, log_add_exp, where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import ranked
from builder._ops.decompositions import decomposition
from builder._ops.gradients import REMARKS

_LONGEST_AXIS = 2**31


@decomposition("Log1p")
def _log1p(node: Node) -> Value:
    return log1p_formula(node.x)


@decomposition("Expm1")
def _expm1(node: Node) -> Value:
    return expm1_formula(node.x)


REMARKS["LogCumSumExp"] = "It needs the rank of X. An axis of symbolic size may have up to 2³¹ elements."


@decomposition("LogCumSumExp")
def _log_cumulative_sum_exp(node: Node) -> Value:
    """A parallel prefix sum, whose reach doubles in each pass. No single shift keeps every prefix from underflowing."""
    y, axis = widened(ranked(node.x)), node.attr("axis")
    length = core.dims(y)[axis]
    reach = 1
    while reach < (length if isinstance(length, int) else _LONGEST_AXIS):
        earlier = core.arange(y._graph, length) - reach
        exists = (earlier > -1).unsqueeze(list(range(1, y.ndim - core.normal_axis(y, axis))))
        y = log_add_exp(y, where(exists, op("Gather", y, where(earlier < 0, 0, earlier), axis=axis), -math.inf))
        reach *= 2
    return y.astype(node.x.dtype)
