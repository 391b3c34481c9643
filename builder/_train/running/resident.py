"""The resident runner, whose state stays in onnxruntime's memory until something reads the builder's weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from builder._ir.value import Value
from builder._ir.walk import Live
from builder._runtime.buffers import Buffers
from builder._runtime.feeds import Feeds, by_name
from builder._runtime.ort_values import is_narrow
from builder._train.data.batches import Batch
from builder._train.running.runner import Advance, Reload, Runner, to_python
from builder._train.state import State
from builder._train.step import subnormals
from builder._train.step.compiler import MASKS_SELECT, Level, Load
from builder._train.step.graph import StepGraph
from builder._train.step.log import log_slow_path
from builder._train.step.packing import PackedStep
from verify._exports import Array, elem_type, element_bits


def single_process_runner(step: StepGraph, state: State, load: Load) -> Runner:
    """Returns the resident runner, or the plain one if onnxruntime cannot bind the step's tensors."""
    if reason := why_not_resident(step):
        log_slow_path("The step is not tuned, and copies its state at every run", reason)
        return Runner(step, state, load)
    return ResidentRunner(step, state, load)


def why_not_resident(step: StepGraph) -> str | None:
    outputs = [step.loss, *step.metrics.values(), *step.after.values()]
    for value in (*(leaf for leaf in Live(outputs).leaves if leaf._array is None), *outputs):
        if not (value.dtype.kind in "biuf" or is_narrow(value.dtype)) or value._type.containers:
            return f"{value.name!r} is {value._type}, and onnxruntime binds only tensors of bools, ints and floats."
    if (packed := next((y for y in outputs if element_bits(elem_type(y.dtype)) < 8), None)) is not None:
        return f"{packed.name!r} is {packed._type}, whose elements have no addresses to bind."
    empty = next((name for name, value in step.before.items() if not value.size), None)
    return None if empty is None else f"{empty!r} is empty, so it has no address to bind."


class ResidentRunner(Runner):
    """Runs the packed and tuned step on double buffers.

    A step that is not finite is repeated as the plain runner's, which succeeds or says what is not finite.
    """

    def dry_step(self, feeds: Feeds, reload: Reload) -> Callable[[], object]:
        arrays, fronts = self._checked(feeds), self._state.fronts
        buffers = Buffers(reload(self._compiled), self._packed.regions, {}, range(len(self._host_outputs)))
        buffers.upload(self._state.__getitem__, fronts)
        return partial(buffers.run, arrays, fronts)

    def updated_weights(self) -> Mapping[Value, Sequence[Value]]:
        return self._packed.updated_weights

    def _prepare(self) -> list[Value]:
        self._packed = packed = PackedStep(self._step)
        self._loss, self._count = np.zeros((), self._step.loss.dtype), np.zeros((), np.int64)
        self._checks = [np.zeros((), check.dtype) for check in packed.finite_checks]
        self._swap_flags = [np.zeros(flag.shape or (), bool) for flag in packed.swap_flags]
        # Scalars are written to arrays that stay bound, which saves a tenth of a small model's step for each.
        self._metrics = {
            name: np.zeros((), y.dtype) if y.shape == () else None for name, y in self._step.metrics.items()
        }
        self._host_outputs = [self._loss, self._count, *self._checks, *self._swap_flags, *self._metrics.values()]
        self._signature: object = None
        self._sync = self._sync_weights  # bound once, so that `is` tells whether this runner has the latest weights
        self._running = False
        self._state.fronts = (False,) * (1 + len(packed.swap_flags))
        self._open("finite_math")
        return [leaf for leaf in Live(packed.outputs).leaves if leaf._kind == "input"]  # tuning may drop some

    def _open(self, level: Level) -> None:
        compiled = self._compile(self._packed.outputs, level)
        scalars = {position: array for position, array in enumerate(self._host_outputs) if array is not None}
        others = [position for position, array in enumerate(self._host_outputs) if array is None]
        self._buffers, self._compiled = Buffers(compiled.session, self._packed.regions, scalars, others), compiled

    def _apply(self, batch: Batch | Feeds, advance: Advance | None) -> float:
        state = self._state
        feeds = self._checked_with_cache(batch.feeds() if isinstance(batch, Batch) else batch)
        try:
            self._running = True
            if state.graph.weights.sync is not self._sync:
                self._upload()
            results = self._buffers.run(feeds, state.fronts)
        finally:
            self._running = False
        loss = float(self._loss)
        if not math.isfinite(sum(map(float, self._checks), loss)):
            return self._repeat_untuned(batch, advance)
        arrays = iter(results)
        metrics = {name: to_python(next(arrays) if bound is None else bound) for name, bound in self._metrics.items()}
        position = advance(loss, metrics) if advance else None
        fronts = not state.fronts[0], *map(bool.__xor__, state.fronts[1:], map(bool, self._swap_flags))
        if int(self._count) % subnormals.PERIOD == 0:
            subnormals.clear(self._buffers.views(set(subnormals.clearable(self._step)), fronts))
        state.commit_resident(self._sync, fronts=fronts, metrics=metrics, position=position, resumes=False)
        return loss

    def _repeat_untuned(self, batch: Batch | Feeds, advance: Advance | None) -> float:
        log_slow_path("A step is repeated on the untuned graph", "its loss or a sum of its results is not finite.")
        loss = super()._apply(batch, advance)
        if self._compiled.assumes_finite_gradients:  # or this model would take every step twice
            log_slow_path(MASKS_SELECT, "a step was finite only when its masks selected.")
            self._open("tuned")
        return loss

    def _checked_with_cache(self, feeds: Feeds) -> dict[str, Array]:
        """Checks the feeds, unless their dtypes and shapes are those that last passed without a conversion."""
        if type(feeds) is not dict:
            return self._checked(feeds)
        feeds = by_name(feeds, self._state.graph.inputs)
        signature = [type(array) is np.ndarray and (name, array.dtype, array.shape) for name, array in feeds.items()]
        if signature == self._signature:
            return {value.name: feeds[value.name] for value in self.inputs}
        arrays = self._checked(feeds)
        if all(signature) and all(array is feeds[name] for name, array in arrays.items()):
            self._signature = signature
        return arrays

    def _upload(self) -> None:
        state = self._state
        if self._buffers.upload(state.__getitem__, state.fronts):
            self._download()  # views of the buffers replace the uploaded arrays, which frees those
        state.graph.weights.sync = self._sync

    def _sync_weights(self) -> None:
        self._download()
        if not self._running:  # a step that a signal handler has interrupted still needs the mapped arrays
            self._buffers.unbind_mapped()

    def _download(self) -> None:
        self._state.receive(self._buffers.download(self._state.fronts))
