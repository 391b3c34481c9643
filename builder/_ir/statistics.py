"""Updates of running statistics, such as batch norm's. A layer's call updates them only if its result is read.

Like any assignment, an update feeds every later value of its state, so an ordinary walk would find every call live.
The walk here stops at the values of those states. Updates that it does not reach are dropped when the graph is copied.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from builder._ir.node import Frame, StatisticsUpdate
from builder._ir.value import Value
from builder._ir.walk import Live

if TYPE_CHECKING:
    from builder._ir.graph import Graph


def mark_update(result: Value, states: Sequence[Value]) -> None:
    """Makes the assignments to `states`, in the then-branch of `result`'s If, apply only if `result` is read."""
    graph, node = result._graph, result._node
    assert node
    node.update = StatisticsUpdate(tuple(states))
    graph.journal.put(graph.assignments.statistics_updates, node.update, None)


def live_up_to_statistics(graph: Graph, outputs: Iterable[Value], within: Frame | None = None) -> Live:
    """What `outputs` read, without what they read only through running statistics."""
    tracked = {state for update in graph.assignments.statistics_updates for state in update.states}
    readers = [value for value in outputs if value._origin.phase != "update"]
    return Live(
        readers, within=within, ends={value for value, state in graph.assignments.state_of.items() if state in tracked}
    )


def updates_in(live: Live) -> set[StatisticsUpdate]:
    return {node.update for node in live.nodes if node.update}


def after_step(graph: Graph, state: Value, all_updates: bool) -> Value:
    """The value that a step stores in `state`. With `all_updates`, calls whose results are unread update it too."""
    with graph.unlisted():
        with graph.marking("update"):
            value = graph.assume(state, state._type)
        for update in graph.assignments.statistics_updates if all_updates else ():
            if any(state is updated for updated in update.states):
                value = graph.assume(value, state._type)
                assert value._node
                value._node.update = update
    return value
