"""Values that each batch computes, how they are joined, and the graph that goes on from the joint ones."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from attrs import frozen

from builder._array import core
from builder._graph.graph import Graph
from builder._graph.node import Node
from builder._passes.copy import Copy
from builder._train.axes import LOSSES
from builder._value import Value
from verify._sizes import Symbolic, product
from verify._types import FLOAT32, Array, Type, is_float

How = Literal["sum", "mean", "max", "min"]
_REDUCTIONS: dict[str, How] = {
    "ReduceSum": "sum",
    "ReduceSumSquare": "sum",
    "ReduceL1": "sum",
    "Size": "sum",
    "MatMul": "sum",
    "ReduceMean": "mean",
    "ReduceMax": "max",
    "ReduceMin": "min",
}


def how_joined(node: Node) -> How | None:
    """How the results for several batches give the one for all, if the node reduces over the rows."""
    how = node.attr("reduction") if node.op in LOSSES else _REDUCTIONS.get(node.op)
    return None if how == "none" or (how == "mean" and not is_float(node.y.dtype)) else how


def weight_of_mean(node: Node) -> Value | None:
    """What a mean divides by, unless that is in proportion to the rows. It makes new nodes."""
    graph = node.y._graph
    with graph.inside(graph.root), graph.unlisted(), graph.deriving(node.origin):
        if node.op in LOSSES and not counts_every_label(node):
            labels, weights, ignored = node.operands[1].astype("int64"), node.input(2), node.attr("ignore_index")
            counted = core.full_like(labels, 1) if ignored is None else (labels != ignored).astype("int64")
            if weights is None:
                return counted.sum()
            return (core.op("Gather", weights.astype(FLOAT32), labels * counted) * counted.astype(FLOAT32)).sum()
        averaged = node.operands[1] if node.op in LOSSES else node.x
        count = None if averaged._type.shape is None else product(averaged._type.shape)
        if isinstance(count, Symbolic) and (count.anonymous or len(count.terms[0][0]) > 1):
            count = None
        return core.op("Size", averaged) if count is None else None


def counts_every_label(node: Node) -> bool:
    return node.input(2) is None and node.attr("ignore_index") is None


@frozen(eq=False)
class Part:
    """A reduction over a batch. Its running total is a pair of a number or an array, and a weight."""

    value: Value
    how: How | Literal["same"]  # the last is NaN if the batches differ
    weight: Value | None = None  # of a mean, in place of the rows

    def add(self, total: Sequence[Any] | None, part: Any, weight: float) -> list[Any]:
        if self.how == "mean":
            part = part * weight if weight else np.zeros_like(part)  # the mean of nothing is NaN
        if total is None:
            return [part, weight]
        with np.errstate(invalid="ignore", over="ignore"):
            return [_JOINS[self.how](total[0], part), total[1] + weight]

    def finish(self, total: Sequence[Any]) -> Array:
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.asarray(np.divide(*total) if self.how == "mean" else total[0])


_JOINS: dict[str, Any] = {
    "sum": np.add,
    "mean": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "same": lambda a, b: np.where(a == b, a, np.nan),
}


def as_feed(array: Array, value: Value) -> Array:
    """A joint total, in the dtype of the value that it stands for."""
    with np.errstate(invalid="ignore", over="ignore"):
        exact = is_float(value.dtype) or array.dtype.kind != "f"
        return np.asarray(array if exact else np.rint(array), value.dtype, order="C")


class Rest(Copy):
    """Computes `outputs` from the values `given`, each of which becomes an input. `names` holds the name of each."""

    def __init__(self, source: Graph, outputs: Iterable[Value], given: Iterable[Value]) -> None:
        self.names = {value: f"<part {index}>" for index, value in enumerate(given)}
        super().__init__(source, outputs, source.opset)

    def outer(self, value: Value) -> Value:
        return self._input(value) if value in self.names else super().outer(value)

    def copy(self, node: Node, outputs: list[Value]) -> Sequence[Value]:
        copies = zip(outputs, super().copy(node, outputs), strict=True)
        return [self._input(y) if y in self.names else copy for y, copy in copies]

    def _input(self, value: Value) -> Value:
        return Value(self.graph, self.names[value], Type(value.dtype, value._type.shape), "input")
