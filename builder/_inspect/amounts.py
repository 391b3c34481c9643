"""Counts that depend on sizes, of which some may be unknown."""

from __future__ import annotations

from collections.abc import Iterable

from attrs import frozen

from builder._ir.value import Value
from verify._exports import Size, Symbolic, product, unknown

_LONGEST = 40


@frozen
class Amount:
    """A count of `known`. If it is `partial`, an unknown number comes on top."""

    known: Size = 0
    partial: bool = False

    @classmethod
    def of(cls, size: Size) -> Amount:
        return cls(0, True) if isinstance(size, Symbolic) and size.anonymous else cls(size)

    @property
    def exact(self) -> int | None:
        return self.known if isinstance(self.known, int) and not self.partial else None

    def __add__(self, other: Amount) -> Amount:
        both = Amount.of(self.known + other.known)
        return Amount(both.known, both.partial or self.partial or other.partial)

    def __mul__(self, factor: Size) -> Amount:
        return Amount.of(self.known * factor) + Amount(0, self.partial)

    def __str__(self) -> str:
        terms = [((), self.known)] if isinstance(self.known, int) else self.known.terms
        parts = ["*".join([f"{n:,}"] * (n != 1 or not symbols) + list(symbols)) for symbols, n in terms if n]
        text = " + ".join(parts + ["?"] * self.partial).replace("+ -", "- ") or "0"
        return text if len(text) <= _LONGEST or isinstance(self.known, int) else "?"


def total(amounts: Iterable[Amount]) -> Amount:
    return sum(amounts, Amount())


def larger(a: Amount, b: Amount) -> Amount:
    """The larger amount, or an unknown one if that depends on the sizes."""
    gap = a.known - b.known
    signs = {n > 0 for _, n in gap.terms} if isinstance(gap, Symbolic) else {gap > 0}
    if len(signs) > 1:
        return Amount(0, True)
    return Amount((a if signs.pop() else b).known, a.partial or b.partial)


def elements(value: Value) -> Size:
    type_ = value._type
    return unknown() if type_.shape is None or "seq" in type_.containers else product(type_.shape)
