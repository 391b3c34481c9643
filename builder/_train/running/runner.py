"""Runs a step, and refuses one that is not finite."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from attrs import define

from builder._cpu.tuning import tune
from builder._ir.graph import Graph
from builder._ir.value import Value
from builder._runtime.feeds import Feeds, check_feeds
from builder._runtime.session import Session
from builder._train.data.batches import Batch
from builder._train.history import Position
from builder._train.state import State
from builder._train.step import subnormals
from builder._train.step.graph import Step
from builder._train.step.update import STEP, slot
from builder._util.errors import ConversionError, NonFiniteError
from verify._exports import Array, is_float

Load = Callable[..., Session]  # from a graph and its outputs, with the trainer's options
Advance = Callable[[float, Mapping[str, Any]], Position]  # the place in a fit after a step with this loss and metrics


@define(eq=False)
class Outcome:
    """What a step has computed. None of it is applied yet."""

    loss: float
    metrics: dict[str, Any]
    after: dict[str, Array]


class Runner:
    """The step of one process, as one graph."""

    def __init__(self, step: Step, state: State, load: Load) -> None:
        self._step, self._state = step, state
        self.providers: list[str] = []
        self.inputs = self._prepare(partial(self._noting_providers, load))

    def step(self, batch: Batch | Feeds, advance: Advance | None = None) -> float:
        """Runs a step, and makes its results the state. The position that `advance` gives is set with them."""
        return self._state.graph.weights.lock.write(lambda: self._apply(batch, advance))

    def _apply(self, batch: Batch | Feeds, advance: Advance | None) -> float:
        outcome = self._compute(batch)
        position = advance(outcome.loss, outcome.metrics) if advance else None
        self._state.commit(outcome.after, metrics=outcome.metrics, position=position, resumes=False)
        return outcome.loss

    def align(self) -> None:
        """Gives every rank the arrays of rank 0, where something other than a step has set them."""

    def _noting_providers(self, load: Load, *args: Any, **options: Any) -> Session:
        session = load(*args, **options)
        self.providers = session.providers
        return session

    def _prepare(self, load: Load) -> list[Value]:
        """Loads the sessions, and gives the inputs that they need."""
        self._session = self._plain_session(load)
        return self._session.inputs

    def _plain_session(self, load: Load) -> Session:
        step = self._step
        return load(step.graph, [step.loss, *step.probes, *step.metrics.values(), *step.after.values()])

    def _compute(self, batch: Batch | Feeds) -> Outcome:
        feeds = self._checked(batch.feeds() if isinstance(batch, Batch) else batch)
        results = self._run(self._session, feeds)
        return self._outcome(results, list(self._step.metrics), lambda: non_finite_names(feeds))

    def _checked(self, feeds: Feeds) -> dict[str, Array]:
        return check_feeds(feeds, self._state.graph.inputs, self.inputs)

    def _run(self, session: Session, given: Mapping[str, Array]) -> list[Array]:
        state = self._state
        return session.run({**given, **{name: state[name] for name in session.weights if name not in given}})

    def _outcome(self, results: list[Array], metrics: Sequence[str], bad_feeds: Callable[[], list[str]]) -> Outcome:
        """From the loss, the probes, the metrics and the new state, in this order."""
        step = self._step
        start = 1 + len(step.probes)
        loss, *probes = map(float, results[:start])
        after = dict(zip(step.after, results[start + len(metrics) :], strict=True))
        if not math.isfinite(loss + sum(probes)) and (fault := self._fault(loss, probes, after)):
            causes = bad_feeds() or non_finite_names(
                {name: self._state[name] for name in self._state.graph.weights.arrays}
            )
            fix = (
                f"There are NaNs or infinities in {causes!s:.400}: remove them."
                if causes
                else "Lower the learning rate, or guard each log, sqrt and division against 0."
            )
            raise NonFiniteError(f"{fault}, so this step was not applied. {fix}")
        if after[STEP] % subnormals.PERIOD == 0:
            subnormals.clear(after[name] for name in subnormals.clearable(step))
        return Outcome(loss, dict(zip(metrics, map(plain, results[start:]), strict=False)), after)

    def _fault(self, loss: float, probes: Sequence[float], after: Mapping[str, Array]) -> str | None:
        if not math.isfinite(loss):
            return f"The loss is {loss}"
        for weight in self._step.trained:
            if non_finite_names(
                {name: after[name] for name in (weight.name, slot(weight.name, "grad")) if name in after}
            ):
                return f"The gradient or update of {weight.name!r} is not finite"
        # The first probe, a sum of finite weights, may overflow and mean nothing.
        return None if math.isfinite(sum(probes[1:])) else "The norm of the gradients overflows"


def load_tuned(load: Load, graph: Graph, outputs: Sequence[Value], cotangents: set[Value]) -> tuple[Session, bool]:
    """The session, and whether it hopes for finite `cotangents`."""
    tuned, assumes_finite_gradients = tune(graph, outputs, cotangents)
    try:
        return load(tuned.graph, tuned.outputs, tuned=True), assumes_finite_gradients
    except ConversionError:  # a model that is tied to an old opset may lack the ops of the tuned forms
        return load(graph, outputs), False


def plain(array: Array) -> Any:
    """A scalar as a Python number."""
    return array.item() if np.shape(array) == () else array


def non_finite_names(arrays: Mapping[str, Array]) -> list[str]:
    return [name for name, array in arrays.items() if is_float(array.dtype) and not np.isfinite(array).all()]


def scalar_names(metrics: Mapping[str, Value]) -> list[str]:
    """The metrics that are one number for any data."""
    return [name for name, value in metrics.items() if value.shape == () and value.dtype.kind not in "Oc"]
