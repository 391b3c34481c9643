"""The history that `fit` returns, and the position from which an unfinished `fit` resumes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from attrs import field, frozen

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class History(dict[str, list[float]]):
    """What `Trainer.fit` returns: a dict from a name to a list with one number for each epoch.

    The names are "loss" and those of the scalar metrics. With validation data, each is there with "val_" before it too.
    """

    def plot(self, *names: str, ax: Axes | None = None) -> Axes:
        """Plots metrics against the epoch, each beside its validation curve.

        Args:
            names: The metrics to plot. By default, the loss.
            ax: The matplotlib axes to draw on. By default, those of a new figure.

        Returns:
            The axes.

        Raises:
            ValueError: A name is not in the history.
            ImportError: matplotlib is not installed.
        """
        if unknown := [name for name in names if name not in self]:
            raise ValueError(f"The history has no {unknown}. Choose from {list(self)}.")
        try:
            from matplotlib import pyplot, ticker
        except ImportError as error:
            raise ImportError("Plots need matplotlib: pip install matplotlib") from error
        ax = ax or pyplot.subplots()[1]
        shown = {key: self[key] for name in names or ["loss"] for key in (name, f"val_{name}") if key in self}
        lines = [ax.plot(range(1, len(means) + 1), means, marker=".")[0] for means in shown.values()]
        for label in ax.legend(lines, shown).get_texts():
            label.set_parse_math(False)
        ax.set_xlabel("epoch")
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        return ax


@frozen
class Position:
    """How far a run of `fit` has come. Checkpoints hold these fields by name, so they cannot be renamed."""

    plan: dict[str, Any]  # how the data is cut: rows, batch_size and shuffle
    history: dict[str, list[float]]
    steps: int = 0  # since the start of the run
    # Of the current epoch:
    order: list[int] = field(factory=list)  # the seed of its shuffle
    batches: int = 0
    rows: int = 0
    sums: dict[str, float] = field(factory=dict)  # over its rows
    totals: list[list[float]] = field(factory=list)  # of the sums and means in the metrics: each with its weight
    checksum: int | None = None  # of the rows that an iterable has given
    # Of the whole run:
    data: list[int] = field(factory=list)  # the checksum of the arrays, or of an iterable's last two epochs

    @property
    def epochs(self) -> int:
        """The number of finished epochs."""
        return len(self.history["loss"])

    def after_step(
        self, rows: int, logs: Mapping[str, float], totals: list[list[float]], checksum: int | None
    ) -> Position:
        checksum = None if checksum is None else checksum + (self.checksum or 0)
        sums = {name: self.sums.get(name, 0.0) + rows * mean for name, mean in logs.items()}
        steps, batches, rows = self.steps + 1, self.batches + 1, self.rows + rows
        return Position(self.plan, self.history, steps, self.order, batches, rows, sums, totals, checksum, self.data)

    def after_epoch(self, metrics: Mapping[str, float]) -> Position:
        history = {name: [*past, metrics[name]] for name, past in self.history.items()}
        data = self.data if self.checksum is None else [*self.data[-1:], self.checksum]
        return Position(self.plan, history, self.steps, data=data)
