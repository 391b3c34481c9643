"""The arrays of a graph's params and states."""

from collections.abc import Callable
from typing import Any

from attrs import frozen

from builder._ir.lock import WeightsLock
from builder._util.journal import Journal, Names
from verify._exports import Array


@frozen
class Average:
    """A moving average, by the names of the weight, of the array that holds the average, and of its update count."""

    weight: str
    name: str
    count: str
    decay: float | Callable[[Any], Any]


class Weights:
    """A builder's arrays by name, and the names of the layers that own them. Its trainers share them."""

    def __init__(self, journal: Journal) -> None:
        self.layer_names = Names(journal)
        # For each outermost module, a function that pairs its weights' paths with their names.
        self.aliases: dict[int, Callable[[], list[tuple[str, str]]]] = {}
        self.tied: dict[str, str] = {}  # the other names of an imported module's tied params
        # For that module's other tensors, a function that checks an array and gives the weights that follow from it.
        self.loaders: dict[str, Callable[[Array], dict[str, Array]]] = {}
        self.averages: dict[str, Average] = {}  # those that the graph reads, by name
        self.trainers = 0  # how many have been made, so that each gets its own random numbers
        self.lock = WeightsLock()
        self.sync: Callable[[], None] | None = None  # fetches the arrays from the trainer that has the latest
        self._arrays: dict[str, Array] = {}

    @property
    def arrays(self) -> dict[str, Array]:
        """The current arrays. Replace one, and never write to it; copy one to keep it past a step."""
        if self.sync:
            self.lock.read(self._fetch)
        return self._arrays

    def _fetch(self) -> None:
        if sync := self.sync:
            sync()
            self.sync = None
