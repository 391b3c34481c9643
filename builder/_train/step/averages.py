"""Moving averages of weights and running statistics: the trainer's own, and those that the graph reads."""

from collections.abc import Mapping

from attrs import frozen

from builder._ir.literals import lift
from builder._ir.value import Value
from builder._ir.weights import Average
from builder.optim._average import current
from builder.optim._schedules import factor
from verify._exports import DType

EMA, EMA_STEP = "ema", "optim.ema_step"  # the kind of slot of the trainer's average, and its number of updates


@frozen(eq=False)
class Mixing:
    """The scalars of one update of the averages that share a count."""

    started: Value
    rate: Value

    @classmethod
    def of(cls, average: Average, before: Mapping[str, Value], dtype: DType) -> "Mixing":
        count, decay = before[average.count], average.decay
        rate = 1 - factor(decay, count.astype(dtype)) if callable(decay) else 1 - float(decay)
        return cls(count > 0, lift(count._graph, rate, dtype))

    def apply(self, average: Value, old: Value, new: Value) -> Value:
        """Returns the next value of the `average` of a weight that goes from `old` to `new`."""
        start = current(average, old, self.started)
        # As a difference, since a decay near 1 and its complement do not add up to 1 once they are rounded.
        return start + (new.astype(start.dtype) - start) * self.rate.astype(start.dtype)
