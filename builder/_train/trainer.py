"""The Trainer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, overload

import onnx

from builder._cpu.native.toolchain import find_compiler
from builder._ir.array import core
from builder._ir.lock import reads_weights, writes_weights
from builder._ir.outputs import read_named
from builder._ir.value import Value
from builder._models.export import export
from builder._runtime.feeds import Feeds, check_arrays
from builder._runtime.providers import check_providers, is_cpu, uses_webgpu
from builder._runtime.session import Session
from builder._runtime.tensor_files import Path
from builder._train.checkpoints import checkpoint as checkpoints
from builder._train.data.batches import check_count
from builder._train.data.rows import Rows, find_layout
from builder._train.data.sources import Data, batches_of, is_table
from builder._train.distributed.runner import DataParallelRunner
from builder._train.distributed.step import check_rows_are_independent
from builder._train.distributed.world import MpiWorld, SingleProcess, world_of
from builder._train.history import History
from builder._train.loop.averaged import averaged_weights
from builder._train.loop.fit import Callback, Fit
from builder._train.loop.inference import Inference
from builder._train.loop.metrics import MetricAccumulator, ScalarMetrics, scalar_names
from builder._train.profile import Profile, profile
from builder._train.running.device import device_runner
from builder._train.running.resident import single_process_runner
from builder._train.running.runner import Runner
from builder._train.state import State
from builder._train.step.graph import StepGraph
from builder._train.step.selection import Params, Selection, check_roles, listed_params
from builder._train.step.update import UpdateConfig
from builder._util.atomic import check_writable
from builder._util.collector import collector_paused
from builder._util.errors import BuildError
from builder.optim._average import Decay
from builder.optim._base import Optimizer
from builder.optim._schedules import Schedule
from verify._exports import Array, is_float

_MAX_SESSIONS = 4


class Trainer:
    """Trains a builder's weights to minimize `loss`, on onnxruntime.

    The forward pass, the backward pass and the update are compiled here, so later changes to the graph have no
    effect. The builder keeps the weights, and the trainer only the optimizer's state. If the step must take a slower
    path, the logger "builder.trainer" says why at the level INFO.

    Args:
        loss: A value that holds one float.
        optimizer: An optimizer, such as `optim.Adam(lr=1e-3)`.
        params: The weights to train: values, globs of names, and parameter groups such as
            `{"params": "*.bias", "weight_decay": 0}`. By default, all for which the loss has a gradient. A glob
            after a "!" leaves weights out.
        metrics: Values by name, to compute in the same forward pass.
        updates: States to assign although the loss and the metrics do not read them.
        threads: The number of onnxruntime's threads. By default, the cores that the process may use.
        providers: onnxruntime's execution providers. By default, the CPU's.
        schedule: A factor of the learning rates, as a function of the number of updates so far.
        clip_norm: The largest norm of all gradients together. Larger ones are scaled down to it.
        accumulate: With k, every k-th step updates the weights, by the mean gradient of those k steps.
        ema: The decay of a moving average of the trained weights and the running statistics, such as 0.999, or a
            function of the number of updates so far. `evaluate`, `predict` and `export` use it with `ema=True`.
        comm: An mpi4py communicator for data-parallel training. Its ranks split each batch.
        rows: Which axis of the feeds holds the rows, as for `fit`. It is used by the ranks, and is the default of
            `fit`, `evaluate` and `predict`.
        compile: Whether to fuse elementwise ops and their sums into native kernels, which needs a C compiler.

    Raises:
        BuildError: The loss is not one float, `params` selects nothing, no weight has a gradient, or the role of an
            imported tensor is in doubt.
        ValueError: Another option is invalid.
        RunError: A provider or the C compiler is missing, or onnxruntime cannot load the step.

    Example:
        >>> from builder import Builder, Trainer, losses, nn, optim
        >>> b = Builder()
        >>> x = b.input("x", "float32", ["N", 1])
        >>> trainer = Trainer(losses.mse_loss(nn.Linear(1)(x), 2 * x), optim.SGD(lr=0.1))
        >>> history = trainer.fit({"x": [[1.0], [2.0]]}, epochs=100, progress=False)
        >>> history["loss"][-1] < 0.01
        True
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
        ema: Decay | None = None,
        comm: Any = None,
        rows: Rows | None = None,
        compile: bool = False,
    ) -> None:
        self._graph = graph = core.graph_of(loss)
        loss = _check_loss(read_named(graph, {"loss": loss}, "loss")["loss"])
        named = read_named(graph, {} if metrics is None else metrics, "metrics")
        if "loss" in named:
            raise BuildError("The history of `fit` keeps the name 'loss' for the loss. Rename that metric.")
        if threads is not None:
            check_count("threads", threads, least=1)
        providers = check_providers(providers)
        if compile and not is_cpu(providers):
            raise BuildError("compile=True makes kernels for the CPU. Leave out either it or `providers`.")
        if compile:
            find_compiler()
        config = UpdateConfig(optimizer, schedule, clip_norm, accumulate, ema, selects=uses_webgpu(providers))
        self._world = world = world_of(comm)
        self._load = partial(Session, threads=threads or world.threads, providers=providers)
        self._metrics, self._rows = named, rows
        self._scalars = ScalarMetrics({"loss": loss} | {name: named[name] for name in scalar_names(named)}, self._load)
        self._layout = partial(find_layout, [loss], list(named.values()), graph.inputs)
        layout = self._layout(rows) if isinstance(world, MpiWorld) or rows is not None else None
        if layout and isinstance(world, MpiWorld):
            check_rows_are_independent(list(self._scalars.values.values()), layout)
        metrics = named | self._scalars.extras
        params, updates = listed_params(params), listed_params(updates)
        self._make_step = partial(StepGraph, graph, loss, config, params, metrics, updates, is_cpu(providers), compile)
        self._check_roles = partial(check_roles, graph, loss, params)
        self._make_runner: Callable[..., Runner] = (
            partial(DataParallelRunner, world=world, layout=layout, metrics=named)
            if layout and isinstance(world, MpiWorld)
            else (single_process_runner if is_cpu(providers) else device_runner)
        )
        self._profile = partial(profile, threads=threads or world.threads, providers=providers)
        self._build()
        graph.weights.trainers += 1

    def _build(self) -> State:
        """Builds the step and a fresh state. That happens again if a checkpoint unties an imported model's weights."""
        step = self._make_step()
        self._check_roles([weight.name for weight in step.trained])
        state = State(self._graph, step.initial())
        self._runner, self._step, self._state = self._make_runner(step, state, self._load), step, state
        self._inferences: dict[tuple[int, ...], Inference] = {}
        return state

    @property
    def metrics(self) -> dict[str, Any]:
        """The metrics of the latest step, by name. Scalars are Python numbers, and the others arrays."""
        return {name: value for name, value in self._state.metrics.items() if name in self._metrics}

    @property
    def providers(self) -> list[str]:
        """The providers that the step runs on. onnxruntime gives each node to the first of them that has a kernel."""
        return list(self._runner.providers)

    def step(self, feeds: Feeds) -> float:
        """Runs one training step on a batch, and sets `metrics`. A step that fails changes nothing.

        Args:
            feeds: An array, or anything that converts to one, for each input that the step reads.

        Returns:
            The loss before the update.

        Raises:
            FeedError: A feed is missing, or does not fit its input.
            NonFiniteError: The loss, a gradient or a new weight is not finite.
            RunError: onnxruntime cannot run a node.

        Example:
            >>> from builder import Builder, Trainer, optim
            >>> b = Builder()
            >>> y = b.param("w", 1.0) * b.input("x", "float32", ["N"])
            >>> trainer = Trainer(y.mean(), optim.SGD(lr=0.25))
            >>> trainer.step({"x": [1.0, 3.0]})
            2.0
            >>> float(b.get_weights()["w"])
            0.5
        """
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
        """Trains on `data` for a number of epochs.

        Args:
            data: A dict of arrays, a DataFrame with a column for each input, or an iterable of batches.
            epochs: The number of passes over the data, counted from the start of the run if that is resumed.
            batch_size: The rows in a batch, by default 32. Leave it out for an iterable.
            rows: Which axis holds the rows, if the graph does not tell: the name of a size, such as "N", or an axis
                for each feed, such as `{"x": 1, "table": None}`. With `{}` all the data is one batch.
            shuffle: Whether each epoch takes the arrays' rows in a new order.
            validation: Data to evaluate after each epoch.
            patience: Stops after this many epochs with no new lowest loss. With `validation`, its loss counts.
            on_step: Called with the number of each step, from 1, and a dict of its loss and scalar metrics.
                Returning True stops the run.
            on_epoch: The same for each epoch.
            checkpoint: A file to save to after each epoch.
            checkpoint_every: Saves after every so many steps and at the end, instead of after each epoch.
            resume: Whether to continue the run that `load_checkpoint` has loaded, if there is one.
            progress: Whether to show the loss and the time left on stderr.

        Returns:
            Each epoch's loss and scalar metrics over all its rows. Those on `validation` start with "val_".

        Raises:
            FeedError: The data does not fit the inputs, or the axis of its rows is unclear.
            NonFiniteError: A step is not finite. The earlier steps stand.
            CheckpointError: The run to resume had other data or another batching.
            ValueError: An option is invalid.

        Example:
            >>> from builder import Builder, Trainer, optim
            >>> b = Builder()
            >>> y = b.param("w", 1.0) * b.input("x", "float32", ["N"])
            >>> trainer = Trainer(y.mean(), optim.SGD(lr=0.25))
            >>> trainer.fit({"x": [1.0, 3.0]}, epochs=2, progress=False)
            {'loss': [2.0, 1.0]}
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
            world=self._world,
            data=batches,
            names=list(self._scalars.values),
            accumulator=MetricAccumulator(self._scalars, batches.axes),
            epochs=epochs,
            validation=validating,
            patience=patience,
            on_step=on_step,
            on_epoch=on_epoch,
            save=None if checkpoint is None else partial(self.save_checkpoint, checkpoint),
            save_every=checkpoint_every,
        )
        if checkpoint is not None:
            self._world.all_gather("the start of fit", lambda: None if self._world.rank else check_writable(checkpoint))
        return fit.run(fit.start(resume), progress)

    def evaluate(
        self, data: Data, batch_size: int | None = None, *, rows: Rows | None = None, ema: bool = False
    ) -> dict[str, float]:
        """Computes the loss and the scalar metrics in inference mode, as if all of `data` were one batch.

        Args:
            data: A dict of arrays, a DataFrame or an iterable of batches, as for `fit`.
            batch_size: The rows to compute at a time, by default 32.
            rows: Which axis holds the rows, as for `fit`.
            ema: Whether to use the moving average of the weights.

        Returns:
            A number for "loss" and for each scalar metric.

        Raises:
            FeedError: The data does not fit the inputs, or the axis of its rows is unclear.

        Example:
            >>> from builder import Builder, Trainer, optim
            >>> b = Builder()
            >>> y = b.param("w", 1.0) * b.input("x", "float32", ["N"])
            >>> trainer = Trainer(y.mean(), optim.SGD(lr=0.25))
            >>> trainer.evaluate({"x": [1.0, 2.0, 6.0]}, batch_size=2)
            {'loss': 3.0}
        """
        inference = self._evaluation(ema)
        batches = inference.batches(data, batch_size, self._rows if rows is None else rows)
        results = inference.with_same_weights(batches, lambda: inference.evaluate(batches, SingleProcess()))
        return dict(zip(self._scalars.values, results, strict=True))

    @overload
    def predict(
        self, values: Value, data: Data, batch_size: int | None = None, *, rows: Rows | None = None, ema: bool = False
    ) -> Array: ...
    @overload
    def predict(
        self,
        values: Mapping[str, Value],
        data: Data,
        batch_size: int | None = None,
        *,
        rows: Rows | None = None,
        ema: bool = False,
    ) -> dict[str, Array]: ...
    @overload
    def predict(
        self,
        values: Sequence[Value],
        data: Data,
        batch_size: int | None = None,
        *,
        rows: Rows | None = None,
        ema: bool = False,
    ) -> list[Array]: ...
    def predict(
        self, values: Any, data: Data, batch_size: int | None = None, *, rows: Rows | None = None, ema: bool = False
    ) -> Any:
        """Computes values for every row of `data`, in inference mode.

        Args:
            values: A value, or a list or dict of values.
            data: A dict of arrays, a DataFrame or an iterable of batches, as for `fit`.
            batch_size: The rows to compute at a time, by default 32.
            rows: Which axis holds the rows, as for `fit`.
            ema: Whether to use the moving average of the weights.

        Returns:
            An array for each value, arranged like `values`.

        Raises:
            FeedError: The data does not fit the inputs, or a value has no axis for the rows.

        Example:
            >>> from builder import Builder, Trainer, optim
            >>> b = Builder()
            >>> y = b.param("w", 1.0) * b.input("x", "float32", ["N"])
            >>> trainer = Trainer(y.mean(), optim.SGD(lr=0.25))
            >>> trainer.predict(2 * y, {"x": [1.0, 2.0, 6.0]}, batch_size=2).tolist()
            [2.0, 4.0, 12.0]
        """
        if isinstance(values, Mapping):
            return dict(
                zip(values, self.predict(list(values.values()), data, batch_size, rows=rows, ema=ema), strict=True)
            )
        if not isinstance(values, list | tuple):
            return self.predict([values], data, batch_size, rows=rows, ema=ema)[0]
        if not values:
            return []
        inference = self._inference([self._graph.read(value) for value in values], ema=ema)
        batches = inference.batches(data, batch_size, self._rows if rows is None else rows)
        return inference.with_same_weights(batches, lambda: inference.predict(batches))

    @reads_weights
    def profile(self, feeds: Feeds, runs: int = 5) -> Profile:
        """Times the graph that `step` runs, by layer and by source line. It changes nothing.

        Args:
            feeds: A batch, as for `step`.
            runs: The number of timed runs, after one to warm up. Each node's time is their median.

        Returns:
            The times, which print as two tables.

        Raises:
            FeedError: A feed is missing, or does not fit its input.
            RunError: The runs have more nodes than onnxruntime's profiler holds.
        """
        check_count("runs", runs, least=1)
        return self._profile(self._step, self._runner, feeds, runs)

    @reads_weights
    def state(self) -> dict[str, Array]:
        """Returns copies of what a step changes: trained weights, assigned state, and the `optim.` arrays."""
        return {name: self._state[name].copy() for name in self._step.after}

    @writes_weights
    def load_state(self, arrays: Feeds, *, strict: bool = True) -> None:
        """Replaces the arrays that `state()` returns.

        Args:
            arrays: The new arrays, by name.
            strict: If false, names may be missing or unknown.

        Raises:
            FeedError: A name, a shape or a dtype does not fit. Nothing changes then.

        Example:
            >>> from builder import Builder, Trainer, optim
            >>> b = Builder()
            >>> y = b.param("w", 1.0) * b.input("x", "float32", ["N"])
            >>> trainer = Trainer(y.mean(), optim.SGD(lr=0.25))
            >>> trainer.load_state({"optim.lr": 0.5}, strict=False)
            >>> float(trainer.state()["optim.lr"])
            0.5
        """
        self._state.commit(check_arrays(arrays, {name: self._state[name] for name in self._step.after}, strict))

    @reads_weights
    def save_checkpoint(self, path: Path) -> None:
        """Saves the builder's weights, the optimizer's state and the position in an unfinished `fit`.

        The file is replaced atomically. Another thread or a signal handler may call this during a step. With `comm`,
        only rank 0 writes.

        Args:
            path: The safetensors file to write.

        Raises:
            CheckpointError: A weight or a state holds strings.
            OSError: The file cannot be written. An earlier one stays as it was.

        Example:
            >>> import os, tempfile
            >>> from builder import Builder, Trainer, optim
            >>> b = Builder()
            >>> y = b.param("w", 1.0) * b.input("x", "float32", ["N"])
            >>> trainer = Trainer(y.mean(), optim.SGD(lr=0.25))
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     path = os.path.join(folder, "run.safetensors")
            ...     trainer.save_checkpoint(path)
            ...     os.listdir(folder)
            ['run.safetensors']
        """
        if self._world.rank == 0:
            checkpoints.save(path, self._step, self._state)

    @writes_weights
    def load_checkpoint(self, path: Path, *, missing_ok: bool = False) -> None:
        """Restores what `save_checkpoint` saved. If that was during a `fit`, the next `fit` continues that run.

        Args:
            path: The checkpoint.
            missing_ok: If true, a file that does not exist is no error, and nothing changes.

        Raises:
            CheckpointError: The file is damaged, or is of another model or trainer. Nothing changes then.
            FileNotFoundError: The file does not exist.

        Example:
            >>> import os, tempfile
            >>> from builder import Builder, Trainer, optim
            >>> b = Builder()
            >>> y = b.param("w", 1.0) * b.input("x", "float32", ["N"])
            >>> trainer = Trainer(y.mean(), optim.SGD(lr=0.25))
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     path = os.path.join(folder, "run.safetensors")
            ...     trainer.save_checkpoint(path)
            ...     first = trainer.step({"x": [2.0]})
            ...     trainer.load_checkpoint(path)
            >>> trainer.step({"x": [2.0]}) == first
            True
        """
        checkpoints.restore(path, missing_ok, self._step, self._state, self._world, self._build)

    @writes_weights
    def load_weights(self, path: Path, *, strict: bool = True) -> None:
        """Sets the builder's weights and state by name, and leaves the optimizer's state as it is.

        Args:
            path: A safetensors file: a checkpoint, or a `state_dict` of PyTorch's.
            strict: If false, names may be missing or unknown, as long as one matches.

        Raises:
            CheckpointError: The file is damaged, or its names or shapes do not fit. Nothing changes then.
            FileNotFoundError: The file does not exist.

        Example:
            >>> import os, tempfile
            >>> from builder import Builder, Trainer, optim
            >>> b = Builder()
            >>> y = b.param("w", 1.0) * b.input("x", "float32", ["N"])
            >>> trainer = Trainer(y.mean(), optim.SGD(lr=0.25))
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     path = os.path.join(folder, "run.safetensors")
            ...     trainer.save_checkpoint(path)
            ...     loss = trainer.step({"x": [2.0]})
            ...     trainer.load_weights(path)
            >>> float(b.get_weights()["w"]), int(trainer.state()["optim.step"])
            (1.0, 1)
        """
        checkpoints.load_weights(path, self._state, strict, self._build)

    @reads_weights
    def export(self, outputs: Mapping[str, Value], opset: int | None = None, *, ema: bool = False) -> onnx.ModelProto:
        """Exports an inference model with the trained weights, as `Builder.to_onnx` does.

        Args:
            outputs: The model's outputs, by name.
            opset: The model's opset. By default, the builder's.
            ema: Whether to use the moving average of the weights.

        Raises:
            ConversionError: A node has no exact form at that opset.
        """
        return export(self._graph, outputs, opset, arrays=averaged_weights(self._state) if ema else None)

    @reads_weights
    def ema_weights(self) -> dict[str, Array]:
        """Returns what `b.get_weights` does, with the moving average in place of each array that has one."""
        return {name: array.copy() for name, array in averaged_weights(self._state).items()}

    @reads_weights
    def step_model(self, opset: int | None = None) -> onnx.ModelProto:
        """Exports the training step as a standard ONNX model, in forms that other runtimes compute right too.

        Args:
            opset: The model's opset. By default, the builder's.

        Returns:
            A model whose inputs are the feeds and the arrays of `state()`. Its outputs are "loss", "metric.<name>" for
            each metric, and "next.<name>" for each of those arrays.

        Raises:
            ConversionError: A node has no exact form at that opset.
        """
        return self._step.model(self._metrics, opset)

    def _evaluation(self, ema: bool = False) -> Inference:
        loss, *metrics = self._scalars.values.values()
        return self._inference([loss], metrics, ema)

    @reads_weights
    def _inference(self, values: Sequence[Value], others: Sequence[Value] = (), ema: bool = False) -> Inference:
        key = bool(ema), len(values), *(value._serial for value in (*values, *others))
        if key not in self._inferences:
            weights = partial(averaged_weights, self._state) if ema else None
            self._inferences[key] = Inference(self._graph, values, others, self._load, weights)
            if len(self._inferences) > _MAX_SESSIONS:
                del self._inferences[next(iter(self._inferences))]
        return self._inferences[key]


def _check_loss(loss: Value) -> Value:
    if not is_float(loss.dtype) or loss._type.containers or loss.size != 1:
        raise BuildError(f"The loss is {loss._type}, but must be one float. Reduce it, as with .mean().")
    return loss
