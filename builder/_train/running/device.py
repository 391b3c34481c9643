"""The runner for providers other than the CPU's, whose state stays on the device until something reads it."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from builder._ir.value import Value
from builder._runtime.device import DeviceSession
from builder._runtime.feeds import Feeds
from builder._runtime.ort_values import from_ort_value, is_narrow
from builder._runtime.session import Session
from builder._train.data.batches import Batch
from builder._train.running.resident import why_not_resident
from builder._train.running.runner import Advance, Reload, Runner, to_python
from builder._train.state import State
from builder._train.step.compiler import Load
from builder._train.step.graph import StepGraph
from builder._train.step.log import log_slow_path
from verify._exports import Array, map_of


def device_runner(step: StepGraph, state: State, load: Load) -> Runner:
    """Returns the device runner, or the plain one if onnxruntime cannot bind the step's tensors."""
    if reason := why_not_resident(step):
        log_slow_path("The step copies its state to the device at every run", reason)
        return Runner(step, state, load)
    return DeviceRunner(step, state, load)


class DeviceRunner(Runner):
    """Runs the plain runner's graph on values in the device's memory, and keeps its results there.

    A step fills the back one of two tables of values, and commits by swapping them. A step that is not finite is
    repeated as the plain runner's, which says what is not finite.
    """

    def dry_step(self, feeds: Feeds, reload: Reload) -> Callable[[], object]:
        session = reload(self._plain)
        device = self._on_device(session)
        values = {name: device.upload(name, array) for name, array in self._host_arrays(session).items()}
        return partial(device.run, self._checked(feeds), values)

    def _prepare(self) -> list[Value]:
        step = self._step
        self._first_state = 1 + len(step.finite_checks) + len(step.metrics)  # among the outputs
        self._session = self._plain.session
        self._device = self._on_device(self._session)
        self._tables: list[dict[str, Any]] = [{}, {}]
        self._mirrored: dict[str, Array] = {}  # the host's arrays that were last uploaded or downloaded
        self._sync = self._download  # bound once, so that `is` tells whether this runner has the latest weights
        self._state.fronts = (False,)
        return self._session.inputs

    def _on_device(self, session: Session) -> DeviceSession:
        # onnxruntime's Python API can download only NumPy's own dtypes.
        return DeviceSession(
            session, [False] * self._first_state + [not is_narrow(y.dtype) for y in self._step.after.values()]
        )

    def _apply(self, batch: Batch | Feeds, advance: Advance | None) -> float:
        step, state = self._step, self._state
        feeds = self._checked(batch.feeds() if isinstance(batch, Batch) else batch)
        if state.graph.weights.sync is not self._sync:
            self._upload()
        (front,) = state.fronts
        outputs = self._device.run(feeds, self._tables[front])
        loss, *checks = (float(from_ort_value(y)) for y in outputs[: 1 + len(step.finite_checks)])
        if not math.isfinite(loss + sum(checks)):
            del outputs
            log_slow_path("A step is repeated from the host", "its loss or a sum of its results is not finite.")
            return super()._apply(batch, advance)
        metrics = {
            name: to_python(from_ort_value(y))
            for name, y in zip(step.metrics, outputs[1 + len(checks) :], strict=False)
        }
        position = advance(loss, metrics) if advance else None
        self._tables[not front] = self._tables[front] | dict(zip(step.after, outputs[self._first_state :], strict=True))
        state.commit_resident(self._sync, fronts=(not front,), metrics=metrics, position=position, resumes=False)
        self._tables[front] = {}
        return loss

    def _host_arrays(self, session: Session) -> Mapping[str, Array]:
        constants: dict[str, Any] = {name: value._array for name, value in session.constants.items()}
        return constants | {name: self._state[name] for name in session.weights}

    def _upload(self) -> None:
        """Uploads the arrays that were replaced since the last download."""
        table = self._tables[self._state.fronts[0]]
        for name, array in self._host_arrays(self._session).items():
            if array is not self._mirrored.get(name):
                self._mirrored.pop(name, None)  # in case Ctrl-C comes between the next two lines
                table[name] = self._device.upload(name, array if map_of(array) is None else array.copy())
                if map_of(array) is None:  # a save must be able to close a mapped file
                    self._mirrored[name] = array

    def _download(self) -> None:
        table = self._tables[self._state.fronts[0]]
        arrays = {name: from_ort_value(table[name]) for name in self._step.after}
        self._mirrored |= arrays
        self._state.receive(arrays)
