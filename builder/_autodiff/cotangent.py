"""Cotangents that may not arrive, because the branch that would send them is not taken."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from attrs import frozen

from builder._ir.branches import branch
from builder._ir.value import Value
from builder._ops.cotangents import add, zeros_like


@frozen(eq=False)
class Cotangent:
    """A cotangent, and a run-time flag that says whether it arrived. None means that it always does.

    One that did not arrive starts as zeros, but a rule may turn those into NaN (0 * inf), after which it
    is no longer `is_masked`. `unmasked` is the same cotangent if it arrived, and else anything: it costs no zeros.
    """

    value: Value
    reached: Value | None = None
    is_masked: bool = True
    unmasked: Value | None = None

    def masked(self) -> Value:
        """The cotangent, with zeros if it did not arrive."""
        if self.reached is None or self.is_masked:
            return self.value
        return branch(self.reached, lambda: [self.value], lambda: [zeros_like(self.value)])[0]

    def only_if(self, reached: Value | None) -> Cotangent:
        """This flow, which was computed from one that may not have arrived."""
        if reached is None:
            return self
        return Cotangent(self.value, reached if self.reached is None else reached & self.reached, is_masked=False)

    def __add__(self, other: Cotangent) -> Cotangent:
        a, b = align([self, other])
        return Cotangent(add(a.value, b.value), a.reached, a.is_masked and b.is_masked)


def align(flows: Sequence[Cotangent]) -> Sequence[Cotangent]:
    """`flows` under one flag, which holds if any of them arrives."""
    flags = list(dict.fromkeys(flow.reached for flow in flows))
    if len(flags) == 1:
        return flows
    present = [flag for flag in flags if flag is not None]
    reached = reduce(lambda a, b: a | b, present) if len(present) == len(flags) else None
    return [Cotangent(flow.masked(), reached) for flow in flows]
