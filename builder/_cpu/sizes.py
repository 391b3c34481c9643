"""Shapes computed from those of the inputs, so that a tensor need not be kept for its shape alone."""

import operator
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from builder._ir.array.core import op, shaped_like
from builder._ir.copy import CopyHooks
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from verify._exports import INT64, Size, Symbolic, named


class ShapesFromInputs(CopyHooks):
    """Replaces a node that gives sizes by arithmetic on those of the inputs, if they have all of its symbols."""

    def __init__(self) -> None:
        self._built: dict[tuple[Any, ...], Value] = {}
        self._is_building = False

    def __call__(self, node: Node) -> Rewritten:
        if node.op not in ("Shape", "Gather", "Concat") or self._is_building or node.y.dtype != INT64:
            return None
        sizes: Sequence[Any] = node.y._type.contents or ()
        symbols = [s for size in sizes if isinstance(size, Symbolic) for names, _ in size.terms for s in names]
        if None in sizes or not symbols or any(named(symbol) not in self._sources for symbol in symbols):
            return None
        sources = [self._sources[named(symbol)][0] for symbol in symbols]
        if (
            node.failure_message
            or node.y.ndim > 1
            or any(x._node and x._serial > self.copy.current.serial for x in sources)
        ):
            return None
        key = node.y.ndim, *sizes
        if key not in self._built or not node.frame.sees(self._built[key]._frame):
            self._is_building = True
            vector = op("Concat", *map(self._computed, sizes), axis=0)
            self._built[key] = shaped_like(vector if node.y.ndim else vector.squeeze(0), node.y)
            self._is_building = False
        return [self._built[key]]

    @cached_property
    def _sources(self) -> dict[Size, tuple[Value, int]]:
        """Each size, to the first input and axis that has it."""
        sources: dict[Size, tuple[Value, int]] = {}
        live = self.copy.live
        # An empty tensor that has taken the place of an input, as for a decoder's past, costs nothing to keep either.
        empty = [node.y for node in live.nodes if node.op == "Identity" and 0 in (node.x._type.shape or ())]
        for x in [
            *(leaf for leaf in live.leaves if leaf._kind == "input"),
            *(x for x in empty if not x._frame.parents),
        ]:
            for axis, size in enumerate(() if x._type.containers else x._type.shape or ()):
                sources.setdefault(size, (x, axis))
        return sources

    def _computed(self, size: Size) -> Value:
        if isinstance(size, int):
            return self.copy.graph.constant(np.array([size], INT64))
        terms = []
        for symbols, coefficient in size.terms:
            factors = [*map(self._length, symbols)]
            factors += [self._computed(coefficient)] * (coefficient != 1 or not factors)
            terms.append(reduce(operator.mul, factors))
        return reduce(operator.add, terms)

    def _length(self, symbol: str) -> Value:
        fed, axis = self._sources[named(symbol)]
        return op("Gather", op("Shape", self.copy[fed]), [axis])
