"""Reductions that each batch computes, and how they are joined."""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from attrs import frozen

from builder._ir.array import core
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops import traits
from verify._exports import FLOAT32, Array, Symbolic, is_float, product

ReduceOp = Literal["sum", "mean", "max", "min"]
_REDUCTIONS: dict[str, ReduceOp] = {
    "ReduceSum": "sum",
    "ReduceSumSquare": "sum",
    "ReduceL1": "sum",
    "Size": "sum",
    "MatMul": "sum",
    "ReduceMean": "mean",
    "ReduceMax": "max",
    "ReduceMin": "min",
}


def reduce_op_of(node: Node) -> ReduceOp | None:
    """Says how to combine the node's results for several batches, supposing that it reduces over the rows."""
    reduce_op = node.attr("reduction") if node.op in traits.LOSSES else _REDUCTIONS.get(node.op)
    return None if reduce_op == "none" or (reduce_op == "mean" and not is_float(node.y.dtype)) else reduce_op


def weight_of_mean(node: Node) -> Value | None:
    """Builds the count that a mean divides by. Returns None if that count is in proportion to the rows."""
    graph = node.y._graph
    with graph.inside(node.frame), graph.unlisted(), graph.deriving(node.origin):
        if node.op in traits.LOSSES and not counts_every_label(node):
            labels, weights, ignored = node.operands[1].astype("int64"), node.input(2), node.attr("ignore_index")
            counted = core.full_like(labels, 1) if ignored is None else (labels != ignored).astype("int64")
            if weights is None:
                return counted.sum()
            return (core.op("Gather", weights.astype(FLOAT32), labels * counted) * counted.astype(FLOAT32)).sum()
        averaged = node.operands[1] if node.op in traits.LOSSES else node.x
        count = None if averaged._type.shape is None else product(averaged._type.shape)
        if isinstance(count, Symbolic) and (count.anonymous or len(count.terms[0][0]) > 1):
            count = None
        return core.op("Size", averaged) if count is None else None


def counts_every_label(node: Node) -> bool:
    return node.input(2) is None and node.attr("ignore_index") is None


@frozen(eq=False)
class Reduction:
    """A reduction over a batch. Its running total is a pair of a number or an array, and a weight."""

    value: Value
    reduce_op: ReduceOp | Literal["same"]  # "same" gives NaN if the batches differ
    weight: Value | None = None  # of a mean, in place of the rows

    def add(self, total: Sequence[Any] | None, part: Any, weight: float) -> list[Any]:
        if self.reduce_op == "mean":
            part = part * weight if weight else np.zeros_like(part)  # the mean of nothing is NaN
        return [part, weight] if total is None else [_JOINS[self.reduce_op](total[0], part), total[1] + weight]

    def finish(self, total: Sequence[Any]) -> Array:
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.asarray(np.divide(*total) if self.reduce_op == "mean" else total[0])


_JOINS: dict[str, Any] = {
    "sum": operator.add,
    "mean": operator.add,
    "max": np.maximum,
    "min": np.minimum,
    "same": lambda a, b: np.where(a == b, a, np.nan),
}
