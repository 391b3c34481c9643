"""The record of a graph's states, and of the assignments to them."""

from attrs import Factory, define

from builder._ir.node import StatisticsUpdate
from builder._ir.value import Value
from builder._util.origin import Origin


@define(eq=False)
class Assignments:
    """The facts that hold in every frame. The latest value of a state does not, and is in `Frame.assigned`."""

    stored: dict[Value, Value] = Factory(dict)  # each state, to its value at the start of a step
    state_of: dict[Value, Value] = Factory(dict)  # each value that a state takes, to the state
    undecided: dict[Value, Origin] = Factory(dict)  # states assigned by a conditional that lacks its else
    by_user: dict[Value, None] = Factory(dict)  # an ordered set of the states that `b.assign` was called on
    statistics_updates: dict[StatisticsUpdate, None] = Factory(dict)  # an ordered set

    def add_state(self, state: Value) -> None:
        self.stored[state] = Value(state._graph, state.name, state._type, "stored")
        self.state_of[self.stored[state]] = state
