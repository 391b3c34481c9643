"""Sizes of axes: ints, or polynomials in symbols, such as `4*N*T`.

Equal sizes are equal in every run. Unequal ones may still coincide, unless both are ints.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

from attrs import evolve, field, frozen

Size: TypeAlias = "int | Symbolic"
Shape: TypeAlias = tuple[Size, ...]
_Term: TypeAlias = tuple[tuple[str, ...], int]  # the sorted symbols of a product, and its coefficient

_ANONYMOUS = "\0"
_LONGEST_NAME = 120
_MAX_TERMS = 16
# Shared by all graphs, so that a size keeps its meaning when it is copied from one into another.
_anonymous_ids = itertools.count()


@frozen(repr=False)
class Symbolic:
    """A size that is known only at run time."""

    terms: tuple[_Term, ...]
    broadcast_of: frozenset[Symbolic] = field(default=frozenset(), eq=False)  # if it is a broadcast: of these sizes

    @property
    def anonymous(self) -> bool:
        return any(_ANONYMOUS in symbol for symbols, _ in self.terms for symbol in symbols)

    def __add__(self, other: Size) -> Size:
        return _polynomial([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        pairs = itertools.product(self.terms, _terms(other))
        return _polynomial((tuple(sorted(a + b)), m * n) for (a, m), (b, n) in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        exact = exact_quotient(self, other)
        return derived("floor({}/{})", self, other) if exact is None else exact

    def __rfloordiv__(self, other: Size) -> Size:
        return derived("floor({}/{})", other, self)

    def __repr__(self) -> str:
        return "?" if self.anonymous else _format(self)


def named(name: str) -> Symbolic:
    return Symbolic((((name,), 1),))


def unknown() -> Symbolic:
    """A size that equals no other."""
    return named(f"{_ANONYMOUS}{next(_anonymous_ids)}{_ANONYMOUS}")


def unknowns(rank: int) -> Shape:
    return tuple(unknown() for _ in range(rank))


def unknowns_in(size: object) -> set[str]:
    """The anonymous symbols that a size is a function of."""
    return set(re.findall(f"{_ANONYMOUS}[0-9]+{_ANONYMOUS}", _format(size))) if isinstance(size, Symbolic) else set()


def derived(template: str, *operands: Size) -> Symbolic:
    """A symbol for a function that is no polynomial. The same operands give the same symbol."""
    name = template.format(*map(_bracketed, operands))
    return named(name) if len(name) <= _LONGEST_NAME else unknown()


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, if the division provably leaves no remainder."""
    if divisor == 0:
        return None
    if dividend == divisor:
        return 1
    (symbols, coefficient), *others = _terms(divisor)
    terms = _terms(dividend)
    if others or any(n % coefficient or Counter(symbols) - Counter(term) for term, n in terms):
        return None
    return _polynomial((tuple((Counter(term) - Counter(symbols)).elements()), n // coefficient) for term, n in terms)


def differ(a: Size, b: Size) -> bool:
    """Whether two sizes are certain to differ."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def shapes_differ(a: Shape | None, b: Shape | None) -> bool:
    return a is not None and b is not None and (len(a) != len(b) or any(map(differ, a, b)))


def broadcast(a: Size, b: Size) -> Size | None:
    """The size that two axes broadcast to, or None if they cannot."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int):
        return None if isinstance(b, int) else a
    if isinstance(b, int):
        return b
    # As a set, so that a residual sum which meets the same size at every layer keeps one name.
    sizes = (a.broadcast_of or frozenset([a])) | (b.broadcast_of or {b})
    joint = derived(f"broadcast({','.join(['{}'] * len(sizes))})", *sorted(sizes, key=_format))
    return evolve(joint, broadcast_of=sizes) if len(sizes) <= _MAX_TERMS else joint


def _terms(size: Size) -> tuple[_Term, ...]:
    return (((), size),) if isinstance(size, int) else size.terms


def _polynomial(terms: Iterable[_Term]) -> Size:
    sums: dict[tuple[str, ...], int] = {}
    for symbols, coefficient in terms:
        sums[symbols] = sums.get(symbols, 0) + coefficient
    kept = sorted((term for term in sums.items() if term[1]), key=lambda term: (-len(term[0]), term[0]))
    if not any(symbols for symbols, _ in kept):
        return sums.get((), 0)
    return Symbolic(tuple(kept)) if len(kept) <= _MAX_TERMS else unknown()


def _bracketed(size: Size) -> str:
    plain = isinstance(size, int) or (len(size.terms) == len(size.terms[0][0]) == size.terms[0][1] == 1)
    return _format(size) if plain else f"({_format(size)})"


def _format(size: Size) -> str:
    if isinstance(size, int):
        return str(size)
    text = ""
    for symbols, coefficient in size.terms:
        factors = symbols if symbols and abs(coefficient) == 1 else (str(abs(coefficient)), *symbols)
        text += ("-" if coefficient < 0 else "+") + "*".join(factors)
    return text.removeprefix("+")
