"""Shapes computed from those of the inputs, so that a tensor need not be kept for its shape alone."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from builder._ir.array.core import op
from builder._ir.graph import Graph
from builder._ir.value import Value
from verify._exports import INT64, Size, Symbolic, named


class InputSizes:
    def __init__(self) -> None:
        self._sources: dict[Size, tuple[Value, int]] = {}  # each size, to an input and the axis that has it

    def learn(self, fed: Value) -> None:
        for axis, size in enumerate(() if fed._type.containers else fed._type.shape or ()):
            self._sources.setdefault(size, (fed, axis))

    def vector(self, graph: Graph, sizes: Sequence[Any] | None) -> Value | None:
        """None unless the inputs have every symbol in `sizes`."""
        symbols = [s for size in sizes or () if isinstance(size, Symbolic) for names, _ in size.terms for s in names]
        if not sizes or None in sizes or not symbols or any(named(symbol) not in self._sources for symbol in symbols):
            return None
        return op("Concat", *(self._computed(graph, size) for size in sizes), axis=0)

    def _computed(self, graph: Graph, size: Size) -> Value:
        if isinstance(size, int):
            return graph.constant(np.array([size], INT64))
        terms = []
        for symbols, coefficient in size.terms:
            factors = [*map(self._length, symbols)]
            factors += [self._computed(graph, coefficient)] * (coefficient != 1 or not factors)
            terms.append(reduce(operator.mul, factors))
        return reduce(operator.add, terms)

    def _length(self, symbol: str) -> Value:
        fed, axis = self._sources[named(symbol)]
        return op("Gather", op("Shape", fed), [axis])
