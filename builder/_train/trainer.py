"""The Trainer."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, overload

import onnx

from builder._ir.array import core
from builder._ir.lock import reads_weights, writes_weights
from builder._ir.outputs import read_named
from builder._ir.value import Value
from builder._models.export import checked_model, export
from builder._runtime.feeds import Feeds, check_arrays
from builder._runtime.session import Session, check_providers, is_cpu
from builder._train.checkpoints import checkpoint as checkpoints
from builder._train.checkpoints.tensor_files import Path, check_writable
from builder._train.data.batches import check_count
from builder._train.data.rows import Rows, find_layout
from builder._train.data.sources import Data, batches_of, is_table
from builder._train.distributed.group import MpiGroup, SingleProcess, group_of
from builder._train.distributed.runner import SharedRunner
from builder._train.distributed.step import check_rows_are_apart
from builder._train.history import History
from builder._train.loop.figures import Figures, Running
from builder._train.loop.fit import Callback, Fit
from builder._train.loop.inference import Inference
from builder._train.profile import Profile, profile
from builder._train.running.resident import ResidentRunner, can_reside
from builder._train.running.runner import Runner, scalar_names
from builder._train.state import State
from builder._train.step.graph import Step
from builder._train.step.selection import Params, Selection
from builder._train.step.update import Recipe
from builder._util.collector import collector_paused
from builder._util.errors import BuildError
from builder.optim._optimizers import Optimizer
from builder.optim._schedules import Schedule
from verify._exports import Array, is_float

_MOST_SESSIONS = 4


class Trainer:
    """Minimizes `loss` on onnxruntime. The graph is fixed here; the weights stay with the builder.

    `params` lists values, globs of names, and groups such as `{"params": "*.bias", "weight_decay": 0}`; by
    default all that reach the loss. `metrics` names values to compute in the same forward pass. `updates`
    lists states to assign although the loss and the metrics do not read them.

    `schedule` scales the learning rate at each update. `clip_norm` limits the norm of all gradients together.
    With `accumulate=k`, every k-th step updates the weights, by the mean gradient of those k. With
    `comm`, a communicator of mpi4py, its ranks share each batch. `rows` says which axis of the feeds holds the rows,
    as for `fit`, `evaluate` and `predict`, whose default it is.
    """

    @collector_paused()
    def __init__(
        self,
        loss: Value,
        optimizer: Optimizer,
        params: Params | None = None,
        metrics: Mapping[str, Value] | None = None,
        updates: Selection | None = None,
        threads: int | None = None,
        providers: Sequence[Any] | None = None,
        *,
        schedule: Schedule | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        comm: Any = None,
        rows: Rows | None = None,
    ) -> None:
        self._graph = graph = core.graph_of(loss)
        loss = _check_loss(read_named(graph, {"loss": loss}, "loss")["loss"])
        named = read_named(graph, {} if metrics is None else metrics, "metrics")
        if "loss" in named:
            raise BuildError("The history of `fit` keeps the name 'loss' for the loss. Rename that metric.")
        if threads is not None:
            check_count("threads", threads, least=1)
        providers = check_providers(providers)
        self._recipe = Recipe(optimizer, schedule, clip_norm, accumulate)
        self._group = group = group_of(comm)
        self._load = partial(Session, threads=threads or group.threads, providers=providers)
        self._metrics, self._rows = named, rows
        self._figures = Figures({"loss": loss} | {name: named[name] for name in scalar_names(named)}, self._load)
        self._layout = partial(find_layout, [loss], list(named.values()), graph.inputs)
        layout = self._layout(rows) if isinstance(group, MpiGroup) or rows is not None else None
        if layout and isinstance(group, MpiGroup):
            check_rows_are_apart(list(self._figures.values.values()), layout)
        metrics = named | self._figures.extras
        self._step = Step(graph, loss, self._recipe, params, metrics, updates, is_cpu(providers))
        self._state = State(graph, self._step.initial())
        self._profile = partial(profile, threads=threads or group.threads, providers=providers)
        parts = self._step, self._state, self._load
        alone = ResidentRunner if can_reside(self._step) else Runner
        self._runner = (
            SharedRunner(*parts, group, layout, named) if layout and isinstance(group, MpiGroup) else alone(*parts)
        )
        self._inferences: dict[tuple[int, ...], Inference] = {}
        graph.weights.trainers += 1

    @property
    def metrics(self) -> dict[str, Any]:
        """The metrics of the latest step. Scalars are Python numbers."""
        return {name: value for name, value in self._state.metrics.items() if name in self._metrics}

    @property
    def providers(self) -> list[str]:
        """The providers that the step runs on. onnxruntime gives each node to the first of them that has a kernel."""
        return list(self._runner.providers)

    def step(self, feeds: Feeds) -> float:
        """One update. Gives the loss before it, and sets `metrics`. If it fails, nothing changes."""
        return self._runner.step(feeds)

    def fit(
        self,
        data: Data,
        epochs: int = 1,
        batch_size: int | None = None,
        *,
        rows: Rows | None = None,
        shuffle: bool = True,
        validation: Data | None = None,
        patience: int | None = None,
        on_step: Callback | None = None,
        on_epoch: Callback | None = None,
        checkpoint: Path | None = None,
        checkpoint_every: int | None = None,
        resume: bool = True,
        progress: bool = True,
    ) -> History:
        """Steps through `data`: a dict of arrays, taken `batch_size` (32) rows at a time, or an iterable of batches.

        The graph tells which axis holds the rows. Where it does not, `rows` names that size, as "N", or gives the
        axis of each feed, as {"x": 1, "table": None}. With {} all the data is one batch.

        Gives each epoch's loss and scalar metrics over all its rows, and under `val_` those on `validation`.
        Stops early after `patience` epochs with no new lowest loss, or when a callback returns True. Callbacks
        take the number of the step or epoch, from 1, and a dict of its figures.

        Saves to `checkpoint` after each epoch, or after every `checkpoint_every` steps and at the end. After
        `load_checkpoint`, goes on with the run that was saved, unless `resume` is false.
        """
        rows = self._rows if rows is None else rows
        batches = batches_of(
            data, self._graph.inputs, self._runner.inputs, self._layout(rows), batch_size, bool(shuffle)
        )
        validating = None
        if validation is not None:
            inference = self._evaluation()
            validating = inference, inference.batches(validation, batch_size if is_table(validation) else None, rows)
        fit = Fit(
            runner=self._runner,
            state=self._state,
            group=self._group,
            data=batches,
            names=list(self._figures.values),
            running=Running(self._figures, batches.axes),
            epochs=epochs,
            validation=validating,
            patience=patience,
            on_step=on_step,
            on_epoch=on_epoch,
            save=None if checkpoint is None else partial(self.save_checkpoint, checkpoint),
            save_every=checkpoint_every,
        )
        if checkpoint is not None:
            self._group.gather("the start of fit", lambda: None if self._group.rank else check_writable(checkpoint))
        return fit.run(fit.start(resume), progress)

    def evaluate(self, data: Data, batch_size: int | None = None, *, rows: Rows | None = None) -> dict[str, float]:
        """The loss and each scalar metric of `data` as a whole, in inference mode. `rows` is as for `fit`."""
        inference = self._evaluation()
        batches = inference.batches(data, batch_size, self._rows if rows is None else rows)
        figures = inference.at_one_step(batches, lambda: inference.figures(batches, SingleProcess()))
        return dict(zip(self._figures.values, figures, strict=True))

    @overload
    def predict(
        self, values: Value, data: Data, batch_size: int | None = None, *, rows: Rows | None = None
    ) -> Array: ...
    @overload
    def predict(
        self, values: Mapping[str, Value], data: Data, batch_size: int | None = None, *, rows: Rows | None = None
    ) -> dict[str, Array]: ...
    @overload
    def predict(
        self, values: Sequence[Value], data: Data, batch_size: int | None = None, *, rows: Rows | None = None
    ) -> list[Array]: ...
    def predict(self, values: Any, data: Data, batch_size: int | None = None, *, rows: Rows | None = None) -> Any:
        """A value, or a list or dict of them, for every row of `data`, in inference mode. `rows` is as for `fit`."""
        if isinstance(values, Mapping):
            return dict(zip(values, self.predict(list(values.values()), data, batch_size, rows=rows), strict=True))
        if not isinstance(values, list | tuple):
            return self.predict([values], data, batch_size, rows=rows)[0]
        if not values:
            return []
        inference = self._inference([self._graph.read(value) for value in values])
        batches = inference.batches(data, batch_size, self._rows if rows is None else rows)
        return inference.at_one_step(batches, lambda: inference.rows(batches))

    @reads_weights
    def profile(self, feeds: Feeds, runs: int = 5) -> Profile:
        """The time of a step by layer and by source line, as the median of `runs`. Changes nothing."""
        check_count("runs", runs, least=1)
        return self._profile(self._step, self._state, feeds, runs)

    @reads_weights
    def state(self) -> dict[str, Array]:
        """Copies of what a step changes: weights, assigned state, and under `optim.` the optimizer's own."""
        return {name: self._state[name].copy() for name in self._step.after}

    @writes_weights
    def load_state(self, arrays: Feeds, *, strict: bool = True) -> None:
        """Replaces everything that `state()` gives. With `strict=False`, names may be missing or unknown."""
        self._state.commit(check_arrays(arrays, {name: self._state[name] for name in self._step.after}, strict))

    @reads_weights
    def save_checkpoint(self, path: Path) -> None:
        """Writes the builder's weights, the optimizer's state and the place in an unfinished `fit` to one file."""
        if self._group.rank == 0:
            checkpoints.save(path, self._step, self._state)

    @writes_weights
    def load_checkpoint(self, path: Path, *, missing_ok: bool = False) -> None:
        """Restores what `save_checkpoint` wrote. A file that does not fit is refused, and nothing changes."""
        checkpoints.restore(path, missing_ok, self._step, self._state, self._group)

    @writes_weights
    def load_weights(self, path: Path, *, strict: bool = True) -> None:
        """Sets the builder's weights by name from a safetensors file: a checkpoint, or one of PyTorch's."""
        self._state.commit(checkpoints.load_weights(path, self._graph.weights.arrays, strict))

    @reads_weights
    def export(self, outputs: Mapping[str, Value], opset: int | None = None) -> onnx.ModelProto:
        """The inference model of `outputs`, with the trained weights."""
        return export(self._graph, outputs, opset)

    @reads_weights
    def step_model(self, opset: int | None = None) -> onnx.ModelProto:
        """The step as a standard model, from the feeds and `state()` to `loss`, `metric.*` and `next.*`."""
        step = self._step
        outputs = {"loss": step.loss} | {f"metric.{name}": step.metrics[name] for name in self._metrics}
        outputs |= {f"next.{name}": value for name, value in step.after.items()}
        frozen = {name: array for name, array in self._graph.weights.arrays.items() if name not in step.before}
        return checked_model(step.graph, outputs, opset, frozen, list(step.before.values()))

    def _evaluation(self) -> Inference:
        loss, *metrics = self._figures.values.values()
        return self._inference([loss], metrics)

    @reads_weights
    def _inference(self, values: Sequence[Value], others: Sequence[Value] = ()) -> Inference:
        key = len(values), *(value._serial for value in (*values, *others))
        if key not in self._inferences:
            self._inferences[key] = Inference(self._graph, values, others, self._load)
            if len(self._inferences) > _MOST_SESSIONS:
                del self._inferences[next(iter(self._inferences))]
        return self._inferences[key]


def _check_loss(loss: Value) -> Value:
    if not is_float(loss.dtype) or loss._type.containers or loss.size != 1:
        raise BuildError(f"The loss is {loss._type}, but must be one float. Reduce it, as with .mean().")
    return loss
