"""Learning-rate schedules. Each maps the number of updates so far, a float scalar value, to a factor of the rate."""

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
    """A schedule that rises linearly from 1 / `steps` to 1. Pass it as `Trainer(schedule=...)`.

    Args:
        steps: The number of updates over which it rises.
        then: A schedule that starts after those. By default the factor stays 1.

    Example:
        >>> b = Builder()
        >>> b.run(optim.Warmup(4)(b.constant([0.0, 1.0, 9.0]))).astype(float).round(3).tolist()
        [0.25, 0.5, 1.0]
    """

    steps: int
    then: Schedule | None = field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_int("steps", self.steps, least=0)
        check_schedule("then", self.then)

    def __call__(self, step: Value, /) -> Value:
        """Returns the factor of the learning rate after `step` updates."""
        after = factor(self.then, (step - self.steps).clip(0))
        return where(step < self.steps, (step + 1) / max(self.steps, 1), after)


@frozen
class Cosine:
    """A schedule that falls from 1 along half a cosine. Pass it as `Trainer(schedule=...)`.

    Args:
        steps: The number of updates over which it falls.
        final: The factor that it ends at and then keeps.

    Example:
        >>> b = Builder()
        >>> b.run(optim.Cosine(10, final=0.2)(b.constant([0.0, 5.0, 20.0]))).astype(float).round(3).tolist()
        [1.0, 0.6, 0.2]
    """

    steps: int
    final: float = field(default=0.0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_int("steps", self.steps)
        check_fraction("final", self.final)

    def __call__(self, step: Value, /) -> Value:
        """Returns the factor of the learning rate after `step` updates."""
        # (1 + cos) / 2 as a squared sine, which keeps its digits near the end.
        sine = ((self.steps - step).clip(0) * (math.pi / 2 / self.steps)).sin()
        return sine * sine * (1 - self.final) + self.final


@frozen
class StepDecay:
    """A schedule that falls in steps, like PyTorch's `StepLR`. Pass it as `Trainer(schedule=...)`.

    Args:
        step_size: The number of updates between two falls.
        gamma: What each fall multiplies the factor by.

    Example:
        >>> b = Builder()
        >>> b.run(optim.StepDecay(10, gamma=0.5)(b.constant([9.0, 10.0, 20.0]))).astype(float).round(3).tolist()
        [1.0, 0.5, 0.25]
    """

    step_size: int
    gamma: float = field(default=0.1, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_int("step_size", self.step_size)
        check_fraction("gamma", self.gamma)

    def __call__(self, step: Value, /) -> Value:
        """Returns the factor of the learning rate after `step` updates."""
        return float(self.gamma) ** (step / self.step_size).floor()


def factor(schedule: Schedule | None, step: Value) -> Value:
    """Applies `schedule` to `step`, and returns a scalar of the dtype of `step`. No schedule gives 1."""
    result = lift(step._graph, 1 if schedule is None else schedule(step), step.dtype)
    if result.shape != ():
        raise BuildError(f"The schedule gives {result._type}. Make it give one number, the factor of the lr.")
    return result.astype(step.dtype)


def check_schedule(name: str, schedule: object) -> None:
    if schedule is not None and (isinstance(schedule, type) or not callable(schedule)):
        raise BuildError(f"{name} is {schedule!r:.80}. Give one such as optim.Cosine(1000), or a function of the step.")
