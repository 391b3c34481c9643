"""Everything that training changes, with updates that Ctrl-C cannot leave half done."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from builder._ir.graph import Graph
from builder._runtime.buffers import Fronts
from builder._train.history import Position
from verify._exports import Array


class State:
    """The builder's weights, the optimizer's arrays, the latest metrics and the position in an unfinished `fit`."""

    def __init__(self, graph: Graph, optimizer_arrays: dict[str, Array]) -> None:
        self.graph = graph
        self._optimizer_arrays = optimizer_arrays
        self.seed = graph.seed  # of the shuffling
        self.metrics: dict[str, Any] = {}
        self.position: Position | None = None
        self.resumes = False  # whether `position` came from a checkpoint, so that the next `fit` starts there
        self.fronts: Fronts = ()  # which of the resident runner's double buffers hold the current arrays

    @property
    def optimizer_arrays(self) -> dict[str, Array]:
        """The arrays whose names start with `optim.`."""
        _ = self.graph.weights.arrays  # syncing the weights from the runner syncs these too
        return self._optimizer_arrays

    def __getitem__(self, name: str) -> Array:
        return self.optimizer_arrays[name] if name in self._optimizer_arrays else self.graph.weights.arrays[name]

    def arrays(self) -> dict[str, Array]:
        """Returns the builder's arrays and the optimizer's, without copying them."""
        return self.graph.weights.arrays | self.optimizer_arrays

    def commit(self, arrays: Mapping[str, Array], **attributes: object) -> None:
        """Replaces arrays and attributes atomically."""
        weights = dict(arrays)
        attributes["_optimizer_arrays"] = {name: weights.pop(name, old) for name, old in self.optimizer_arrays.items()}
        # Python handles signals between bytecodes, and no bytecode runs between these two updates.
        list(map(operator.ior, (self.graph.weights.arrays, vars(self)), (weights, attributes)))

    def update(self, **attributes: object) -> None:
        """Replaces attributes atomically."""
        vars(self).update(attributes)

    def commit_resident(self, sync: Callable[[], None], **attributes: object) -> None:
        """Atomically replaces attributes and marks the arrays as stale, so that the next reader calls `sync`.

        Every step marks them again, because a signal handler may have synced them during that step.
        """
        list(map(operator.ior, (vars(self.graph.weights), vars(self)), ({"sync": sync}, attributes)))

    def receive(self, arrays: Mapping[str, Array]) -> None:
        """Stores the arrays that the resident runner has downloaded."""
        for name, array in arrays.items():
            (self._optimizer_arrays if name in self._optimizer_arrays else self.graph.weights._arrays)[name] = array
