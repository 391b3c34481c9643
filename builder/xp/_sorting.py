"""Sorting, searching and sets. A NaN sorts last, and differs from every other NaN."""

from __future__ import annotations

from typing import Literal, NamedTuple

from builder._ir.array import core, shapes, sorting
from builder._ir.array.core import op
from builder._ir.value import Operand, Value
from builder.xp._calls import array_function, as_value, fail, operands
from verify._exports import INT64

__all__ = [
    "argsort", "isin", "nonzero", "searchsorted", "sort", "unique_all", "unique_counts", "unique_inverse",
    "unique_values",
]  # fmt: skip


class UniqueAll(NamedTuple):
    values: Value
    indices: Value
    inverse_indices: Value
    counts: Value


class UniqueCounts(NamedTuple):
    values: Value
    counts: Value


class UniqueInverse(NamedTuple):
    values: Value
    inverse_indices: Value


@array_function
def argsort(x: Value, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Value:
    """Gives the indices that sort `x` along `axis`. Equal elements always keep their order."""
    return sorting.argsort(x, axis, descending)


@array_function
def sort(x: Value, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Value:
    """Sorts along `axis`."""
    return shapes.gather_elements(x, sorting.argsort(x, axis, descending), axis)


@array_function
def nonzero(x: Value, /) -> tuple[Value, ...]:
    """Gives the indices of the elements other than 0: one vector for each axis."""
    if not x.ndim:
        fail("a scalar has no indices. Give it an axis with .ravel().")
    return tuple(op("NonZero", x.astype(bool)))


@array_function
def searchsorted(
    x1: Value, x2: Operand, /, *, side: Literal["left", "right"] = "left", sorter: Operand | None = None
) -> Value:
    """Counts the elements of the sorted vector `x1` that are below each of `x2`, or with "right" not above it."""
    table, keys = operands(x1, x2)
    if table.ndim != 1 or side not in ("left", "right"):
        fail(f'searchsorted got {table._type} and side={side!r}. Give a vector, and "left" or "right".')
    table = table if sorter is None else table[as_value(table._graph, sorter)]
    # A stable sort merges the two. Of equal elements, those that are listed first stay first.
    size, count = core.dims(table)[0], keys.size
    order = argsort(op("Concat", *([keys.ravel(), table] if side == "left" else [table, keys.ravel()]), axis=0))
    passed = (order >= count if side == "left" else order < size).cumsum()[_inverse(order)]
    return shapes.reshape_like(passed[:count] if side == "left" else passed[size:], keys)


def _inverse(order: Value) -> Value:
    """The inverse of a permutation."""
    return op("ScatterElements", order, order, core.arange(order._graph, core.dims(order)[0]))


@array_function
def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Value:
    """Tests whether each element of `x1` is among those of `x2`."""
    keys, table = operands(x1, x2)
    table = sort(table.ravel())
    found = (searchsorted(table, keys) < searchsorted(table, keys, side="right")) & (keys == keys)
    return ~found if invert else found


def unique(x: Value, equal_nan: bool) -> UniqueAll:
    flat = x.ravel()
    order = argsort(flat)
    ranked, places = flat[order], core.arange(x._graph, core.dims(flat)[0])
    previous = ranked[places - 1]
    differs = (ranked != previous) & (previous == previous) if equal_nan else ranked != previous
    is_first = differs | (places == 0)
    (starts,) = nonzero(is_first)
    ends = core.shaped_like(op("Concat", starts, [flat.size], axis=0)[1:], starts)
    inverse = (is_first.astype(INT64).cumsum() - 1)[_inverse(order)]
    return UniqueAll(ranked[starts], order[starts], shapes.reshape_like(inverse, x), ends - starts)


@array_function
def unique_all(x: Value, /) -> UniqueAll:
    """Gives the sorted distinct `values`, the `indices` of their first places, `inverse_indices` and `counts`."""
    return unique(x, equal_nan=False)


def unique_counts(x: Value, /) -> UniqueCounts:
    """Gives the sorted distinct `values`, and their `counts`."""
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Value, /) -> UniqueInverse:
    """Gives the sorted distinct `values`, and the `inverse_indices` that rebuild `x` from them."""
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Value, /) -> Value:
    """Gives the distinct elements, sorted."""
    return unique_all(x).values
