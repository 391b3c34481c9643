"""The loop of `fit`."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from attrs import define, evolve

from builder._train.data.arrays import Arrays
from builder._train.data.batches import Batch, check_count
from builder._train.data.stream import Stream
from builder._train.distributed.group import SingleProcess
from builder._train.history import History, Position
from builder._train.loop.figures import Running
from builder._train.loop.inference import Inference
from builder._train.loop.progress import Show, progress_display
from builder._train.running.runner import Runner
from builder._train.state import State
from builder._train.step.update import PENDING, STEP
from builder._util.errors import BuildError, CheckpointError, FeedError

Callback = Callable[[int, dict[str, float]], object]


@define(eq=False, kw_only=True)
class Fit:
    """One call of `Trainer.fit`. All that it must remember is in `state.position`, so it can stop at any step."""

    runner: Runner
    state: State
    group: SingleProcess
    data: Arrays | Stream
    names: list[str]  # of the figures: the loss and the scalar metrics
    running: Running
    epochs: int
    validation: tuple[Inference, Arrays | Stream] | None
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
        if self.epochs > 1 and (self.data.once or (self.validation and self.validation[1].once)):
            raise FeedError(
                "An iterator or generator can be read only once, but each epoch reads the data. "
                "Give a list, or an object whose __iter__ starts anew."
            )

    def start(self, resume: bool) -> Position:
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
            if not (self.group.rank and isinstance(self.data, Arrays)):  # rank 0 reads those for all
                position = self.data.resume(position, self._is_over(position))

        self.group.gather("the data of fit", check_data)
        return position

    def run(self, position: Position, progress: bool) -> History:
        total = self.data.length and self.epochs * self.data.length
        self.state.graph.weights.lock.write(self.runner.align)
        stopped, progress = False, progress and self.group.rank == 0
        if progress and position.epochs and self._is_over(position):
            note = f"The checkpoint's fit ended with epoch {position.epochs}. To start a new one, pass resume=False."
            print(note, file=sys.stderr)
        with progress_display(position.steps, total, progress) as show:
            while not stopped and not self._is_over(position):
                position, stopped = self._epoch(position, show)
        if not stopped:
            self.state.note(position=None, resumes=False)
        return History(position.history)

    def _epoch(self, position: Position, show: Show) -> tuple[Position, bool]:
        """Where the epoch ended, and whether a callback stopped the run."""
        state, heading = self.state, f"epoch {position.epochs + 1}/{self.epochs}"
        if not position.order:  # it follows from the counters, so a restored state repeats it
            order = [state.seed, 2, int(state[STEP]), int(state.own.get(PENDING, 0))]
            position = evolve(position, order=order)
        latest = "".join(f"  val_loss {loss:.4g}" for loss in position.history.get("val_loss", [])[-1:])
        for batch in self._in_step(self.data.epoch(position)):
            position, logs = self._step(position, batch)
            show(position.steps, f"{heading}  loss {logs['loss']:<9.4g}{latest}")
            due = self.save_every is not None and position.steps % self.save_every == 0
            if self._pause(position, self.on_step, position.steps, logs, due):
                return position, True

        position = position.after_epoch(self._figures(position) | self._validate())
        state.note(position=position, resumes=False)
        logs = {name: past[-1] for name, past in position.history.items()}
        show(position.steps, "  ".join([heading, *(f"{name} {mean:.4g}" for name, mean in logs.items())]))
        due = not self.save_every or self._is_over(position)
        return position, self._pause(position, self.on_epoch, position.epochs, logs, due)

    def _step(self, position: Position, batch: Batch) -> tuple[Position, dict[str, float]]:
        """The position after a step, and its figures. The state's own may by then be those of another thread's."""
        results = []

        def advance(loss: float, metrics: Mapping[str, Any]) -> Position:
            results.append((self._advance(position, batch, loss, metrics), self._logs(loss, metrics)))
            return results[0][0]

        self.runner.step(batch, advance)
        return results[0]

    def _advance(self, position: Position, batch: Batch, loss: float, metrics: Mapping[str, Any]) -> Position:
        # A checkpoint may lack the totals of the epoch's first batches.
        whole = not position.batches or self.running.fits(position.totals)
        totals = self.running.add(position.totals, {**metrics, "loss": loss}, len(batch)) if whole else []
        return position.after_step(len(batch), self._logs(loss, metrics), totals, batch.checksum)

    def _logs(self, loss: float, metrics: Mapping[str, Any]) -> dict[str, float]:
        return {"loss": loss, **{name: float(metrics[name]) for name in self.names[1:]}}

    def _figures(self, position: Position) -> dict[str, float]:
        """Those of the epoch's steps together."""
        means = {name: total / position.rows for name, total in position.sums.items()}
        joinable = position.batches > 1 and self.running.fits(position.totals)
        return self.running.finish(position.totals, means) if joinable else means

    def _in_step(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """`batches`, which end or fail on every rank if they do on one."""
        batch = None

        def fetch() -> bool:
            nonlocal batch
            batch = next(batches, None)
            return batch is not None

        while any(fetched := self.group.gather("the next batch of fit", fetch)):
            if batch is None or not all(fetched):
                raise FeedError(
                    f"The data ended early on rank {fetched.index(False)}. Give all ranks the same batches."
                )
            yield batch

    def _pause(
        self, position: Position, callback: Callback | None, count: int, logs: dict[str, float], save: bool
    ) -> bool:
        """Calls back, and saves if that is due or the run stops. Gives whether it stops."""

        def asks_to_stop() -> bool:
            answer = callback and callback(count, logs)
            return answer is True or answer is np.True_  # not the count that a callback's last write returns

        stop = any(self.group.gather("the callbacks of fit", asks_to_stop))
        if self.state.position is not position:  # the callback has taken steps of its own
            self.state.note(position=position)
        if self.save and (save or stop):
            self.group.gather("the checkpoint of fit", self.save)
        return stop

    def _validate(self) -> dict[str, float]:
        if self.validation is None:
            return {}
        inference, data = self.validation
        return dict(zip([f"val_{name}" for name in self.names], inference.figures(data, self.group), strict=True))

    def _is_over(self, position: Position) -> bool:
        """Whether the epochs or the patience are used up."""
        losses = position.history["val_loss" if self.validation else "loss"]
        if self.patience and losses:
            best = np.argmin([math.inf if math.isnan(loss) else loss for loss in losses])
            if len(losses) - 1 - best >= self.patience:
                return True
        return position.epochs >= self.epochs
