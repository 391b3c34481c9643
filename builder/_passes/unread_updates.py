"""Leaves out the updates of running statistics by those calls of a layer whose results are not read."""

from collections.abc import Sequence
from functools import cached_property

from builder._ir.copy import CopyHooks
from builder._ir.graph import Graph
from builder._ir.node import Node, StatisticsUpdate
from builder._ir.statistics import live_up_to_statistics, updates_in
from builder._ir.value import Value
from builder._ir.walk import passed_to


class SkipUnreadUpdates(CopyHooks):
    """Routes each state around the unread updates.

    A state also bypasses each If and loop that leaves it unchanged, so that it does not depend on their inputs.
    """

    def __init__(self, source: Graph) -> None:
        self._source = source

    def after_node(self, node: Node, outputs: Sequence[Value], copies: Sequence[Value]) -> Sequence[Value]:
        if not (node.branches or node.body):
            return copies
        return [
            self._state_after(node, y, copy) if y in self._source.assignments.state_of else copy
            for y, copy in zip(outputs, copies, strict=True)
        ]

    @cached_property
    def _read(self) -> set[StatisticsUpdate]:
        if not self._source.assignments.statistics_updates:
            return set()
        return updates_in(live_up_to_statistics(self._source, self.copy.originals))

    def _state_after(self, node: Node, state: Value, copy: Value) -> Value:
        if node.update and node.update not in self._read:
            return self.copy[node.branches[1].outputs[state._index]]
        if copy._node is None or not copy._node.frames:
            return copy
        first, second = passed_to(copy)  # what the branches give, or the next value and the carried one
        if first is not second:
            return copy
        return copy._node.body.initial[first] if copy._node.body else first
