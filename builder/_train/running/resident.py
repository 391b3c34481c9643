"""Runs steps on state that stays in onnxruntime's memory. It returns to the builder when something reads it."""

import math
from functools import cached_property

import numpy as np

from builder._ir.value import Value
from builder._ir.walk import Live
from builder._runtime.buffers import Buffers
from builder._runtime.feeds import Feeds
from builder._runtime.session import Session
from builder._train.data.batches import Batch
from builder._train.running.runner import Advance, Load, Runner, load_tuned, plain
from builder._train.step import subnormals
from builder._train.step.graph import Step
from builder._train.step.packing import PackedStep
from verify._exports import Array


def can_reside(step: Step) -> bool:
    """onnxruntime binds only tensors of NumPy's own numbers, and an empty one has no address."""
    outputs = [step.loss, *step.metrics.values(), *step.after.values()]
    bound = [*(leaf for leaf in Live(outputs).leaves if leaf._array is None), *outputs]
    numbers = all(v.dtype.isbuiltin == 1 and v.dtype.kind in "biuf" and not v._type.containers for v in bound)
    return numbers and all(value.size for value in step.before.values())


class ResidentRunner(Runner):
    """A step that is not finite is repeated by the plain runner, which then succeeds or says why it cannot."""

    def _apply(self, batch: Batch | Feeds, advance: Advance | None) -> float:
        state = self._state
        feeds = self._checked_quickly(batch.feeds() if isinstance(batch, Batch) else batch)
        try:
            self._running = True
            if state.graph.weights.sync is not self._recall:
                self._take_arrays()
            results = self._buffers.run(feeds, state.sides)
        finally:
            self._running = False
        loss = float(self._loss)
        if not math.isfinite(sum(map(float, self._probes), loss)):
            return self._step_plainly(batch, advance)
        arrays = iter(results)
        metrics = {name: plain(next(arrays) if bound is None else bound) for name, bound in self._metrics.items()}
        position = advance(loss, metrics) if advance else None
        sides = not state.sides[0], *map(bool.__xor__, state.sides[1:], map(bool, self._flags))
        if int(self._count) % subnormals.PERIOD == 0:
            subnormals.clear(self._buffers.views(set(subnormals.clearable(self._step)), sides))
        state.leave_with(self._recall, sides=sides, metrics=metrics, position=position, resumes=False)
        return loss

    def _prepare(self, load: Load) -> list[Value]:
        self._load, self._packed = load, PackedStep(self._step)
        packed = self._packed
        self._loss, self._count = np.zeros((), self._step.loss.dtype), np.zeros((), np.int64)
        self._probes = [np.zeros((), probe.dtype) for probe in packed.probes]
        self._flags = [np.zeros(flag.shape or (), bool) for flag in packed.flags]
        # Scalars are written to arrays that stay bound, which saves a tenth of a small model's step for each.
        self._metrics = {
            name: np.zeros((), y.dtype) if y.shape == () else None for name, y in self._step.metrics.items()
        }
        self._signature: object = None
        self._recall, self._running = self._hand_back, False
        self._state.sides = (False,) * (1 + len(packed.flags))
        self._open(self._step.cotangents(packed.outputs))
        return [leaf for leaf in Live(packed.outputs).leaves if leaf._kind == "input"]  # tuning may drop some

    def _open(self, cotangents: set[Value]) -> None:
        session, self._assumes_finite_gradients = load_tuned(
            self._load, self._step.graph, self._packed.outputs, cotangents
        )
        outputs = [self._loss, self._count, *self._probes, *self._flags, *self._metrics.values()]
        scalars = {position: array for position, array in enumerate(outputs) if array is not None}
        others = [position for position, array in enumerate(outputs) if array is None]
        self._buffers = Buffers(session, self._packed.regions, scalars, others)

    @cached_property
    def _session(self) -> Session:  # type: ignore[override]
        return self._plain_session(self._load)

    def _step_plainly(self, batch: Batch | Feeds, advance: Advance | None) -> float:
        loss = super()._apply(batch, advance)
        if self._assumes_finite_gradients:  # this model needs its masks to stop NaNs, and would take every step twice
            self._open(set())
        return loss

    def _checked_quickly(self, feeds: Feeds) -> dict[str, Array]:
        """Arrays of the dtypes and shapes that last passed as they were need no second check."""
        signature = type(feeds) is dict and [
            type(array) is np.ndarray and (name, array.dtype, array.shape) for name, array in feeds.items()
        ]
        if signature == self._signature:
            return {value.name: feeds[value.name] for value in self.inputs}  # type: ignore[misc]
        arrays = self._checked(feeds)
        if signature and all(signature) and all(array is feeds[name] for name, array in arrays.items()):
            self._signature = signature
        return arrays

    def _take_arrays(self) -> None:
        state = self._state
        if self._buffers.upload(state.__getitem__, state.sides):
            self._return_arrays()  # which frees the ones that were copied
        state.graph.weights.sync = self._recall

    def _hand_back(self) -> None:
        self._return_arrays()
        if not self._running:  # or a signal handler has interrupted a step, which needs them
            self._buffers.unbind_mapped()

    def _return_arrays(self) -> None:
        self._state.receive(self._buffers.download(self._state.sides))
