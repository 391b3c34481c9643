"""Leaves out the updates of running statistics by calls whose results are not read."""

from collections.abc import Iterable, Sequence

from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.statistics import live_up_to_statistics, updates_in
from builder._ir.value import Value
from builder._ir.walk import passed_to
from builder._passes.copy import Copy


class WithoutUnreadUpdates(Copy):
    """A state also skips each If and loop that leaves it as it was, so that it needs none of their feeds."""

    def __init__(self, source: Graph, outputs: Iterable[Value], opset: int, *, rules: bool = False) -> None:
        outputs = list(outputs)
        self._state_of = source.assignments.state_of
        self._read = (
            updates_in(live_up_to_statistics(source, outputs)) if source.assignments.statistics_updates else set()
        )
        super().__init__(source, outputs, opset, rules=rules)

    def copy(self, node: Node, outputs: list[Value]) -> Sequence[Value]:
        copies = super().copy(node, outputs)
        if not (node.branches or node.body):
            return copies
        return [
            self._state_after(node, y, copy) if y in self._state_of else copy
            for y, copy in zip(outputs, copies, strict=True)
        ]

    def _state_after(self, node: Node, state: Value, copy: Value) -> Value:
        if node.update and node.update not in self._read:
            return self[node.branches[1].outputs[state._index]]
        if copy._node is None or not copy._node.frames:
            return copy
        first, second = passed_to(copy)  # what the branches give, or the next value and the carried one
        if first is not second:
            return copy
        return copy._node.body.initial[first] if copy._node.body else first
