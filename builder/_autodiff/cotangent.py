"""Cotangents that the backward pass may not reach, because the branch that would send them is not taken."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from attrs import frozen

from builder._ir.branches import branch
from builder._ir.value import Value
from builder._ops.cotangents import add, zeros_like


@frozen(eq=False)
class Cotangent:
    """A cotangent, with a run-time flag that says whether the backward pass reached it.

    One that was not reached starts as zeros, but a rule may turn those into NaN (0 * inf).
    """

    value: Value
    reached: Value | None = None  # None if it always is
    is_masked: bool = True  # whether `value` is sure to be zeros if it was not reached
    unmasked: Value | None = None  # equal to `value` if that was reached, and else anything, which saves the zeros

    def masked(self) -> Value:
        """Returns the value if it was reached, and else zeros."""
        if self.reached is None or self.is_masked:
            return self.value
        return branch(self.reached, lambda: [self.value], lambda: [zeros_like(self.value)])[0]

    def only_if(self, reached: Value | None) -> Cotangent:
        """Adds the flag of the cotangent that this one was computed from."""
        if reached is None:
            return self
        return Cotangent(self.value, reached if self.reached is None else reached & self.reached, is_masked=False)

    def __add__(self, other: Cotangent) -> Cotangent:
        a, b = align([self, other])
        return Cotangent(add(a.value, b.value), a.reached, a.is_masked and b.is_masked)


def align(cotangents: Sequence[Cotangent]) -> Sequence[Cotangent]:
    """Gives `cotangents` one flag, which holds if any of them is reached."""
    flags = list(dict.fromkeys(g.reached for g in cotangents))
    if len(flags) == 1:
        return cotangents
    present = [flag for flag in flags if flag is not None]
    reached = reduce(lambda a, b: a | b, present) if len(present) == len(flags) else None
    return [Cotangent(g.masked(), reached) for g in cotangents]
