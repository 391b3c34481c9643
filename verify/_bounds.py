"""What can be proved about the order of symbolic sizes, and the sizes that depend on it."""

from __future__ import annotations

import re

from attrs import evolve

from verify._sizes import Size, Symbolic, broadcast, derived

_ENDLESS = 2**62  # exporters write "to the end" as a number near the limit of int64
_HIGHEST_DEGREE = 16


def as_axis_size(size: Size) -> Size:
    """`size`, marked as the size of an axis, which is never negative. The mark is that it is a broadcast of itself."""
    return size if isinstance(size, int) or size.broadcast_of else evolve(size, broadcast_of=frozenset([size]))


def never_negative(size: Size) -> bool:
    if isinstance(size, int):
        return size >= 0
    # The only symbol that can be negative is the rounded quotient of a difference.
    return bool(size.broadcast_of) or all(
        coefficient > 0 and not any(symbol.startswith("floor(") and "-" in symbol for symbol in symbols)
        for symbols, coefficient in size.terms
    )


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` in every run."""
    return (isinstance(a, int) and a <= 0 and never_negative(b)) or never_negative(b - a)


def is_trackable(size: Size) -> bool:
    """Whether a size fits in int64 and is worth following. A chain of products would grow without bound."""
    if isinstance(size, int):
        return -(2**63) <= size < 2**63
    return all(len(symbols) <= _HIGHEST_DEGREE and abs(factor) < 2**63 for symbols, factor in size.terms)


def clamped(size: Size) -> Size:
    """`max(size, 0)`."""
    return size if never_negative(size) else 0 if at_most(size, 0) else derived("max({},0)", size)


def smaller(a: Size, b: Size) -> Size:
    if at_most(a, b) or at_most(b, a):
        return a if at_most(a, b) else b
    return derived("min({},{})", *((b, a) if isinstance(b, int) else (a, b)))


def joint_size(a: Size, b: Size) -> Size | None:
    """Like `broadcast`, and knows that min(n, T) broadcasts with T only if it equals T, as in `table[:T] + x`."""
    if isinstance(a, Symbolic) and isinstance(b, Symbolic) and a != b:
        for part, whole in ((a, b), (b, a)):
            limit = re.match(r"min\((\d{1,19}),", part.terms[0][0][0])
            if limit and int(limit[1]) > 1 and part == smaller(int(limit[1]), whole):
                return whole
    return broadcast(a, b)


def slice_range(size: int, start: int, end: int, step: int) -> range:
    """The positions that a Slice takes."""
    # Unlike Python, ONNX starts a backward slice at the first element if its start lies before it.
    return range(size)[max(start, -size) : end : step]


def slice_length(size: Size, start: Size, end: Size, step: Size) -> Size:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
        return len(slice_range(size, start, end, step))
    if (start, step) == (-1, -1) and isinstance(end, int) and end <= -_ENDLESS:
        return size
    if isinstance(step, int) and step > 0 and (span := _span(size, start, end)) is not None:
        return span if step == 1 else (span + step - 1) // step
    return derived("{0}[{1}:{2}]" if step == 1 else "{0}[{1}:{2}:{3}]", size, start, end, step)


def _span(size: Size, start: Size, end: Size) -> Size | None:
    """The length of a forward slice with step 1, if it is known from which end each bound counts."""
    if end == size or (isinstance(end, int) and end >= _ENDLESS):
        if isinstance(start, int) and start < 0:
            return smaller(-start, as_axis_size(size))
        end = as_axis_size(size)
    elif isinstance(end, int) and end < 0:
        end = size + end
    elif never_negative(end):
        end = smaller(as_axis_size(size), end)
    else:
        return None
    return clamped(end if start == 0 else end - start) if never_negative(start) else None
