"""The table of batching rules.

A *mapped* value holds one value for each row, stacked along a new first axis. A *shared* one is the same for all rows.
A rule gets a node of opset 21 or later on such values, all of known rank, and gives its outputs for all rows. If it
returns None, the node is mapped through its decomposition, or else by a loop.
If it raises Unsupported, the node goes straight to the loop.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from attrs import frozen

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value

Results = Value | Sequence[Value] | None


@frozen(eq=False)
class Call:
    """A `node` that was built for one row, and its `inputs` for `count` rows."""

    node: Node
    inputs: Sequence[Value | None]
    mapped: frozenset[int]  # the positions of the mapped inputs
    count: Any  # an int or a Dim

    def __getitem__(self, index: int) -> Value:
        value = self.inputs[index]
        assert value is not None
        return value

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def maps_only(self, *indices: int) -> bool:
        """Whether all inputs but these are shared."""
        return self.mapped <= set(indices)

    def dims(self, index: int = 0) -> list[Any]:
        """The sizes of an input for one row."""
        return core.dims(self[index])[index in self.mapped :]

    def rank(self, index: int = 0) -> int:
        """The rank of an input for one row."""
        return self[index].ndim - (index in self.mapped)

    def stacked(self, index: int) -> Value:
        """An input as a mapped value."""
        return self[index] if index in self.mapped else repeated(self[index], self.count)

    def aligned(self, index: int, rank: int) -> Value:
        """An input that broadcasts against mapped values whose rows have the rank `rank`."""
        missing = rank - self.rank(index) if index in self.mapped else 0
        return self[index].unsqueeze(list(range(1, 1 + missing)))

    def axis(self, name: str = "axis") -> int:
        """The axis of the mapped first input that an attribute names."""
        axis: int = self.node.attr(name)
        return axis + 1 if axis >= 0 else axis + self.rank() + 1

    def axes(self, index: int, rank: int) -> Any:
        """The axes of a mapped value that a shared input names in one row of the rank `rank`."""
        axes = self[index]
        if axes._type.numbers is None:
            return op("Where", axes < 0, axes + rank, axes) + 1
        return (np.array(axes._type.numbers, axes.dtype) % rank + 1).reshape([-1] * axes.ndim)

    def emit(self, *inputs: Any, **changed: Any) -> Sequence[Value]:
        """The node's op on other inputs, with some attributes changed, or removed by None."""
        node, graph = self.node, self.node.y._graph
        results = graph.emit(node.op, inputs, node.attrs | changed, len(node.outputs), max(node.opset, 21))
        core.on_failure(results[0], node.failure_message)
        return results

    def merged(self, index: int) -> Value:
        """An input with its own first axis merged with the rows."""
        batch, *others = self.dims(index)
        return self.stacked(index).reshape([self.count * batch, *others])

    def unmerged(self, y: Value, like: int = 0) -> Value:
        """Undoes `merged` for a result that has the first axis of the input `like`."""
        return y.reshape([self.count, self.dims(like)[0], *core.dims(y)[1:]])


def repeated(x: Value, count: Any) -> Value:
    """A shared value as a mapped one."""
    return op("Expand", x, [count, *core.dims(x)])


Rule = TypeVar("Rule", bound=Callable[[Call], Results])

RULES: dict[str, Callable[[Call], Results]] = {}


def batching(*ops: str) -> Callable[[Rule], Rule]:
    """Registers a function as the batching rule of `ops`."""

    def register(rule: Rule) -> Rule:
        assert RULES.keys().isdisjoint(ops), f"two batching rules for one of {ops}"
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register
