"""Everything that training changes, and the one way to change it."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from builder._ir.graph import Graph
from builder._runtime.buffers import Sides
from builder._train.history import Position
from verify._exports import Array


class State:
    """The builder's arrays and the trainer's `own`, with the latest metrics and the place in an unfinished `fit`."""

    def __init__(self, graph: Graph, own: dict[str, Array]) -> None:
        self.graph = graph
        self._own = own
        self.seed = graph.seed  # of the shuffling
        self.metrics: dict[str, Any] = {}
        self.position: Position | None = None
        self.resumes = False  # whether `position` came from a checkpoint, for the next `fit` to go on from
        self.sides: Sides = ()  # which of a runner's buffers hold the arrays

    @property
    def own(self) -> dict[str, Array]:
        _ = self.graph.weights.arrays  # they come back from the runner together
        return self._own

    def __getitem__(self, name: str) -> Array:
        return self.own[name] if name in self._own else self.graph.weights.arrays[name]

    def arrays(self) -> dict[str, Array]:
        return self.graph.weights.arrays | self.own

    def commit(self, arrays: Mapping[str, Array], **attributes: object) -> None:
        """Replaces arrays and attributes, all or none, whenever Ctrl-C comes."""
        weights = dict(arrays)
        attributes["_own"] = {name: weights.pop(name, old) for name, old in self.own.items()}
        # Python handles signals between bytecodes, and none runs between these two updates.
        list(map(operator.ior, (self.graph.weights.arrays, vars(self)), (weights, attributes)))

    def note(self, **attributes: object) -> None:
        """Replaces attributes, all or none."""
        vars(self).update(attributes)

    def leave_with(self, sync: Callable[[], None], **attributes: object) -> None:
        """Replaces attributes, and says that `sync` has the latest arrays, though a signal handler fetched some."""
        list(map(operator.ior, (vars(self.graph.weights), vars(self)), ({"sync": sync}, attributes)))

    def receive(self, arrays: Mapping[str, Array]) -> None:
        """Takes the current arrays back from the runner."""
        for name, array in arrays.items():
            (self._own if name in self._own else self.graph.weights._arrays)[name] = array
