"""The plain runner, which feeds the state to onnxruntime at every step. The other runners extend it."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from attrs import define

from builder._ir.value import Value
from builder._runtime.feeds import Feeds, check_feeds
from builder._runtime.session import Session
from builder._train.data.batches import Batch
from builder._train.history import Position
from builder._train.state import State
from builder._train.step import subnormals
from builder._train.step.compiler import CompiledStep, Level, Load, compile_step
from builder._train.step.graph import StepGraph
from builder._train.step.update import STEP, slot
from builder._util.errors import NonFiniteError
from verify._exports import Array

Advance = Callable[[float, Mapping[str, Any]], Position]  # from a step's loss and metrics to the next position in `fit`
Explain = Callable[[Value], str | None]  # says why a value of the step is not finite, if it can
Reload = Callable[[CompiledStep], Session]  # opens a second session for the same graph

_UNEXPLAINED = "Check the feeds and the weights for NaNs, and guard each log, sqrt and division against 0."


@define(eq=False)
class StepResult:
    """What a step has computed, before it is committed to the state."""

    loss: float
    metrics: dict[str, Any]
    after: dict[str, Array]


class Runner:
    """Runs the untuned step in one process, and refuses a step that is not finite."""

    def __init__(self, step: StepGraph, state: State, load: Load) -> None:
        self._step, self._state, self._load = step, state, load
        self.providers: list[str] = []
        self.inputs = self._prepare()

    def step(self, batch: Batch | Feeds, advance: Advance | None = None) -> float:
        """Runs a step and commits its results, together with the position that `advance` returns."""
        return self._state.graph.weights.lock.write(lambda: self._apply(batch, advance))

    def dry_step(self, feeds: Feeds, reload: Reload) -> Callable[[], object]:
        """Returns a function that runs the graphs of `step` in sessions from `reload`, and commits nothing."""
        return partial(self._run, reload(self._plain), self._checked(feeds))

    def updated_weights(self) -> Mapping[Value, Sequence[Value]]:
        """Maps each output that holds new weights to the weights that it replaces."""
        return {self._step.after[weight.name]: [weight] for weight in self._step.trained}

    def broadcast_state(self) -> None:
        """Gives every rank the arrays of rank 0, if something other than a step has set them."""

    def _prepare(self) -> list[Value]:
        """Compiles the step, and returns the inputs that it needs."""
        return self._plain.session.inputs

    def _compile(self, outputs: Sequence[Value], level: Level) -> CompiledStep:
        compiled = compile_step(self._step, outputs, self._load, level)
        self.providers = compiled.session.providers
        return compiled

    @cached_property
    def _plain(self) -> CompiledStep:
        step = self._step
        return self._compile([step.loss, *step.finite_checks, *step.metrics.values(), *step.after.values()], "untuned")

    def _apply(self, batch: Batch | Feeds, advance: Advance | None) -> float:
        result = self._compute(batch)
        position = advance(result.loss, result.metrics) if advance else None
        self._state.commit(result.after, metrics=result.metrics, position=position, resumes=False)
        return result.loss

    def _compute(self, batch: Batch | Feeds) -> StepResult:
        feeds = self._checked(batch.feeds() if isinstance(batch, Batch) else batch)
        outputs = self._run(self._plain.session, feeds)
        return self._result(outputs, list(self._step.metrics), partial(self._explain, feeds))

    def _checked(self, feeds: Feeds) -> dict[str, Array]:
        return check_feeds(feeds, self._state.graph.inputs, self.inputs)

    def _run(self, session: Session, given: Mapping[str, Array]) -> list[Array]:
        state = self._state
        return session.run({**given, **{name: state[name] for name in session.weights if name not in given}})

    def _result(self, outputs: list[Array], metrics: Sequence[str], explain: Explain) -> StepResult:
        """Checks and unpacks `outputs`: the loss, the finite checks, the metrics and the new state, in this order."""
        step = self._step
        start = 1 + len(step.finite_checks)
        loss, *checks = map(float, outputs[:start])
        after = dict(zip(step.after, outputs[start + len(metrics) :], strict=True))
        if not math.isfinite(loss + sum(checks)) and (fault := self._fault(loss, checks, after)):
            problem, value = fault
            # The search for the cause needs a step's memory, so the session and its results give theirs back first.
            del outputs[:], after
            vars(self).pop("_plain", None)
            cause = "Scale the loss down." if value is None else explain(value) or _UNEXPLAINED
            raise NonFiniteError(f"{problem}, so this step was not applied. {cause}")
        if after[STEP] % subnormals.PERIOD == 0:
            subnormals.clear(after[name] for name in subnormals.clearable(step))
        return StepResult(loss, dict(zip(metrics, map(to_python, outputs[start:]), strict=False)), after)

    def _fault(
        self, loss: float, checks: Sequence[float], after: Mapping[str, Array]
    ) -> tuple[str, Value | None] | None:
        """Says what is not finite, and gives its value if that needs explaining. Returns None for a false alarm."""
        step = self._step
        if not math.isfinite(loss):
            return f"The loss is {loss}", step.loss
        for weight in step.trained:
            for name in (slot(weight.name, "grad"), weight.name):
                if name in after and not np.isfinite(after[name]).all():
                    return f"The gradient or update of {weight.name!r} is not finite", step.after[name]
        # The first check is the sum of the weights, which can overflow although each weight is finite.
        return None if math.isfinite(sum(checks[1:])) else ("The norm of the gradients overflows", None)

    def _explain(self, given: Mapping[str, Array], value: Value) -> str | None:
        from builder._runtime.non_finite.report import explain  # a healthy run never loads it

        def array_of(name: str) -> Array:
            return given[name] if name in given else self._state[name]

        return explain(value, array_of, is_first_step=not self._state[STEP], is_loss=value is self._step.loss)


def to_python(array: Array) -> Any:
    """Returns a scalar as a Python number, and any other array as it is."""
    return array.item() if np.shape(array) == () else array
