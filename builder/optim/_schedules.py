"""Schedules: from the number of updates so far, a float scalar in the graph, to a factor of the learning rate."""

import math
from collections.abc import Callable

from attrs import field, frozen

from builder._ir.array.elementwise import where
from builder._ir.literals import lift
from builder._ir.value import Value
from builder._util.arguments import check_fraction, check_int
from builder._util.errors import BuildError

Schedule = Callable[[Value], Value | float]


@frozen
class Warmup:
    """Rises from 1 / `steps` to 1 over the first `steps` updates. The schedule `then` starts after those."""

    steps: int
    then: Schedule | None = field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_int("steps", self.steps, least=0)
        check_schedule("then", self.then)

    def __call__(self, step: Value, /) -> Value:
        after = factor(self.then, (step - self.steps).clip(0))
        return where(step < self.steps, (step + 1) / max(self.steps, 1), after)


@frozen
class Cosine:
    """Falls from 1 to `final` along half a cosine over `steps` updates, and stays there."""

    steps: int
    final: float = field(default=0.0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_int("steps", self.steps)
        check_fraction("final", self.final)

    def __call__(self, step: Value, /) -> Value:
        # (1 + cos) / 2 as a squared sine, which keeps its digits near the end.
        sine = ((self.steps - step).clip(0) * (math.pi / 2 / self.steps)).sin()
        return sine * sine * (1 - self.final) + self.final


@frozen
class StepDecay:
    """Multiplies by `gamma` after every `step_size` updates."""

    step_size: int
    gamma: float = field(default=0.1, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_int("step_size", self.step_size)
        check_fraction("gamma", self.gamma)

    def __call__(self, step: Value, /) -> Value:
        return float(self.gamma) ** (step / self.step_size).floor()


def factor(schedule: Schedule | None, step: Value) -> Value:
    result = lift(step._graph, 1 if schedule is None else schedule(step), step.dtype)
    if result.shape != ():
        raise BuildError(f"The schedule gives {result._type}. Make it give one number, the factor of the lr.")
    return result.astype(step.dtype)


def check_schedule(name: str, schedule: object) -> None:
    if schedule is not None and (isinstance(schedule, type) or not callable(schedule)):
        raise BuildError(f"{name} is {schedule!r:.80}. Give one such as optim.Cosine(1000), or a function of the step.")
