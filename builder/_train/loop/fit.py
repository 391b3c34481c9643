"""The loop of `fit`."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from attrs import define, evolve

from builder._train.data.arrays import ArraySource
from builder._train.data.batches import Batch, check_count
from builder._train.data.stream import IterableSource
from builder._train.distributed.world import World
from builder._train.history import History, Position
from builder._train.loop.inference import Inference
from builder._train.loop.metrics import MetricAccumulator
from builder._train.loop.progress import Show, progress_display
from builder._train.running.runner import Runner
from builder._train.state import State
from builder._train.step.update import PENDING, STEP
from builder._util.errors import BuildError, CheckpointError, FeedError

Callback = Callable[[int, dict[str, float]], object]


@define(eq=False, kw_only=True)
class Fit:
    """One call of `Trainer.fit`. Its whole progress is in `state.position`, so it can resume after any step."""

    runner: Runner
    state: State
    world: World
    data: ArraySource | IterableSource
    names: list[str]  # of the loss and the scalar metrics
    accumulator: MetricAccumulator
    epochs: int
    validation: tuple[Inference, ArraySource | IterableSource] | None
    patience: int | None
    on_step: Callback | None
    on_epoch: Callback | None
    save: Callable[[], None] | None
    save_every: int | None

    def __attrs_post_init__(self) -> None:
        check_count("epochs", self.epochs, least=0)
        for name, count in (("patience", self.patience), ("checkpoint_every", self.save_every)):
            check_count(name, 1 if count is None else count, least=1)
        if self.save_every and not self.save:
            raise ValueError("checkpoint_every needs a file to save to. Pass checkpoint=path too.")
        for name, callback in (("on_step", self.on_step), ("on_epoch", self.on_epoch)):
            if callback is not None and not callable(callback):
                raise ValueError(f"{name} is {callback!r:.80}. Give a function of a number and a dict.")
        if self.epochs > 1 and (self.data.single_pass or (self.validation and self.validation[1].single_pass)):
            raise FeedError(
                "An iterator or generator can be read only once, but each epoch reads the data. "
                "Give a list, or an object whose __iter__ starts anew."
            )

    def start(self, resume: bool) -> Position:
        """Returns the position to start from: a loaded checkpoint's, or else the beginning."""
        names = list(self.names)
        names += [f"val_{name}" for name in names] if self.validation else []
        if len(set(names)) < len(names):
            raise BuildError(f"The history would have a name twice: {names}. Rename the metric that starts with val_.")
        stored = self.state.position if resume and self.state.resumes else None
        if stored and (stored.plan != self.data.plan or set(stored.history) != set(names)):
            raise CheckpointError(
                f"The checkpoint was made during a fit of {stored.plan or 'an iterable'} that records "
                f"{list(stored.history)}, but this is one of {self.data.plan or 'an iterable'} that records {names}. "
                "Call fit as then, or pass resume=False to start a new one from the loaded state."
            )
        position = stored or Position(self.data.plan, {name: [] for name in names})

        def check_data() -> None:
            nonlocal position
            if not (self.world.rank and isinstance(self.data, ArraySource)):  # rank 0 reads those for all
                position = self.data.resume(position, self._is_over(position))

        self.world.all_gather("the data of fit", check_data)
        return position

    def run(self, position: Position, progress: bool) -> History:
        total = self.data.length and self.epochs * self.data.length
        self.state.graph.weights.lock.write(self.runner.broadcast_state)
        stopped, progress = False, progress and self.world.rank == 0
        if progress and position.epochs and self._is_over(position):
            note = f"The checkpoint's fit ended with epoch {position.epochs}. To start a new one, pass resume=False."
            print(note, file=sys.stderr)
        with progress_display(position.steps, total, progress) as show:
            while not stopped and not self._is_over(position):
                position, stopped = self._epoch(position, show)
        if not stopped:
            self.state.update(position=None, resumes=False)
        return History(position.history)

    def _epoch(self, position: Position, show: Show) -> tuple[Position, bool]:
        """Runs an epoch. Returns the position after it, and whether a callback stopped the run."""
        state, heading = self.state, f"epoch {position.epochs + 1}/{self.epochs}"
        if not position.order:  # the shuffle's seed follows from the counters, so a restored state repeats it
            order = [state.seed, 2, int(state[STEP]), int(state.optimizer_arrays.get(PENDING, 0))]
            position = evolve(position, order=order)
        latest = "".join(f"  val_loss {loss:.4g}" for loss in position.history.get("val_loss", [])[-1:])
        for batch in self._synchronized(self.data.epoch(position)):
            position, logs = self._step(position, batch)
            show(position.steps, f"{heading}  loss {logs['loss']:<9.4g}{latest}")
            due = self.save_every is not None and position.steps % self.save_every == 0
            if self._call_back_and_save(position, self.on_step, position.steps, logs, due):
                return position, True

        position = position.after_epoch(self._epoch_metrics(position) | self._validate())
        state.update(position=position, resumes=False)
        logs = {name: past[-1] for name, past in position.history.items()}
        show(position.steps, "  ".join([heading, *(f"{name} {mean:.4g}" for name, mean in logs.items())]))
        due = not self.save_every or self._is_over(position)
        return position, self._call_back_and_save(position, self.on_epoch, position.epochs, logs, due)

    def _step(self, position: Position, batch: Batch) -> tuple[Position, dict[str, float]]:
        """Runs a step. Returns the position after it and its metrics, since another thread may change the state's."""
        results = []

        def advance(loss: float, metrics: Mapping[str, Any]) -> Position:
            results.append((self._advance(position, batch, loss, metrics), self._logs(loss, metrics)))
            return results[0][0]

        self.runner.step(batch, advance)
        return results[0]

    def _advance(self, position: Position, batch: Batch, loss: float, metrics: Mapping[str, Any]) -> Position:
        # A checkpoint may lack the totals of the epoch's first batches.
        complete = not position.batches or self.accumulator.fits(position.totals)
        totals = self.accumulator.add(position.totals, {**metrics, "loss": loss}, len(batch)) if complete else []
        return position.after_step(len(batch), self._logs(loss, metrics), totals, batch.checksum)

    def _logs(self, loss: float, metrics: Mapping[str, Any]) -> dict[str, float]:
        return {"loss": loss, **{name: float(metrics[name]) for name in self.names[1:]}}

    def _epoch_metrics(self, position: Position) -> dict[str, float]:
        """Returns the loss and the scalar metrics over all the epoch's steps."""
        means = {name: total / position.rows for name, total in position.sums.items()}
        joinable = position.batches > 1 and self.accumulator.fits(position.totals)
        return self.accumulator.finish(position.totals, means) if joinable else means

    def _synchronized(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yields `batches`. If they end or fail on one rank, they do so on all."""
        batch = None

        def fetch() -> bool:
            nonlocal batch
            batch = next(batches, None)
            return batch is not None

        while any(fetched := self.world.all_gather("the next batch of fit", fetch)):
            if batch is None or not all(fetched):
                raise FeedError(
                    f"The data ended early on rank {fetched.index(False)}. Give all ranks the same batches."
                )
            yield batch

    def _call_back_and_save(
        self, position: Position, callback: Callback | None, count: int, logs: dict[str, float], save: bool
    ) -> bool:
        """Calls the callback, and saves if `save` is true or the run stops. Returns whether the run stops."""

        def asks_to_stop() -> bool:
            answer = callback and callback(count, logs)
            return answer is True or answer is np.True_  # not the count that a callback's last write returns

        stop = any(self.world.all_gather("the callbacks of fit", asks_to_stop))
        if self.state.position is not position:  # the callback has taken steps of its own
            self.state.update(position=position)
        if self.save and (save or stop):
            self.world.all_gather("the checkpoint of fit", self.save)
        return stop

    def _validate(self) -> dict[str, float]:
        if self.validation is None:
            return {}
        inference, data = self.validation
        return dict(zip([f"val_{name}" for name in self.names], inference.evaluate(data, self.world), strict=True))

    def _is_over(self, position: Position) -> bool:
        """Whether the epochs or the patience are used up."""
        losses = position.history["val_loss" if self.validation else "loss"]
        if self.patience and losses:
            best = np.argmin([math.inf if math.isnan(loss) else loss for loss in losses])
            if len(losses) - 1 - best >= self.patience:
                return True
        return position.epochs >= self.epochs
