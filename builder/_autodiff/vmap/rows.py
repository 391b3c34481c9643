"""Sets of rows, and the values that stand for a function's values on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from builder._autodiff.custom import custom_gradient
from builder._ir.array import core
from builder._ir.graph import Graph
from builder._ir.value import Value
from builder._ops.batching.registry import repeated
from verify._exports import is_float


class NeedsLoop(Exception):
    """A value's shape may differ from row to row, so its rows cannot be stacked."""


class Rows:
    """The `count` rows that the open frame computes. It gives each value of the function its value for these rows."""

    def __init__(self, graph: Graph, count: Any) -> None:
        self.graph, self.frame, self.count = graph, graph.frame, count
        self.mapped: dict[Value, Value] = {}
        self.shared: dict[Value, Value] = {}

    def is_mapped(self, value: Value) -> bool:
        return value in self.mapped

    def __getitem__(self, value: Value) -> Value:
        return self.mapped[value] if value in self.mapped else self.shared.get(value, value)

    def stacked(self, value: Value) -> Value:
        """The value with one entry for each row, even if it is shared."""
        return self[value] if self.is_mapped(value) else repeated(stackable(self[value]), self.count)

    def put(self, value: Value, result: Value, mapped: bool) -> None:
        (self.mapped if mapped else self.shared)[value] = stackable(result) if mapped else result


class Selection:
    """The rows for which a boolean vector is true."""

    def __init__(self, mask: Value) -> None:
        self.frame = mask._graph.frame
        self.indices = core.op("NonZero", mask).squeeze(0)
        self.count = core.dims(self.indices)[0]
        self._parts: dict[Value, Value] = {}

    def take(self, whole: Value) -> Value:
        """These rows of `whole`."""
        if whole in self._parts:
            return self._parts[whole]
        return _with_gradient(self._gather(whole), [whole], lambda g: [self._scatter(core.full_like(whole, 0), g)])

    def put(self, whole: Value, part: Value) -> Value:
        """`whole`, with `part` in place of these rows."""

        def gradients(g: Value) -> list[Value]:
            return [self._scatter(g, core.full_like(part, 0)), self._gather(g)]

        return _with_gradient(self._scatter(whole, part), [whole, part], gradients)

    def record(self, whole: Value, part: Value) -> None:
        """Notes that these rows of `whole` are `part`, so that a backward pass needs no copy of its intermediates."""
        self._parts[whole] = part

    def _gather(self, whole: Value) -> Value:
        return core.op("Gather", whole, self.indices)

    def _scatter(self, whole: Value, part: Value) -> Value:
        return core.op("ScatterND", whole, self.indices.unsqueeze(1), part)


def _with_gradient(y: Value, xs: Sequence[Value], rule: Callable[[Value], Sequence[Value]]) -> Value:
    """No row repeats, so `rule` copies whole rows where the op's own gradient would add element by element.

    A 16-bit float keeps the op's gradient, which is computed in float32.
    """
    return custom_gradient(y._graph, y, xs, rule) if is_float(y.dtype) and y.dtype.itemsize >= 4 else y


class Subset(Rows):
    """Some of the rows of `parent`. Its values are gathered when they are first read."""

    def __init__(self, parent: Rows, selection: Selection) -> None:
        super().__init__(parent.graph, selection.count)
        self._parent, self._selection = parent, selection

    def twin(self) -> Subset:
        """The same rows, with no values of their own yet."""
        return Subset(self._parent, self._selection)

    def is_mapped(self, value: Value) -> bool:
        return value in self.mapped or (value not in self.shared and self._parent.is_mapped(value))

    def __getitem__(self, value: Value) -> Value:
        if value not in self.mapped and value not in self.shared:
            whole = self._parent[value]
            if not self._parent.is_mapped(value):
                return whole
            with self.graph.inside(self.frame):
                self.mapped[value] = self._selection.take(whole)
        return super().__getitem__(value)


def stackable(value: Value) -> Value:
    """`value`, if it is a tensor of known rank."""
    if value._type.shape is None or value._type.containers:
        raise NeedsLoop
    return value


def blank(like: Value, sizes: Sequence[Any]) -> Value:
    """Zeros or empty strings of the dtype of `like`."""
    if like.dtype.kind == "O":
        return core.op("Expand", like._graph.constant(np.array("", object)), sizes)
    return core.full(like._graph, sizes, 0, like.dtype)
