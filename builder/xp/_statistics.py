"""Reductions, and running sums, products and differences."""

from __future__ import annotations

import builtins

from numpy.typing import DTypeLike

from builder._ir.array import core, reductions, shapes, sorting
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.literals import to_dtype
from builder._ir.value import Axes, Operand, Value
from builder._util.arguments import check_int
from builder.xp._calls import along, array_function, fail, in_any_dtype, operands, sliced
from builder.xp._manipulation import pad
from verify._exports import is_float

__all__ = [
    "all", "any", "argmax", "argmin", "count_nonzero", "cumulative_prod", "cumulative_sum", "diff", "max", "mean",
    "min", "prod", "std", "sum", "var",
]  # fmt: skip


def _accumulated(x: Value, dtype: DTypeLike | None) -> tuple[Value, DTypeLike]:
    """The terms of a sum or a product in a dtype that has its kernel, and the dtype of the result."""
    if dtype is None:
        dtype = x.dtype if is_float(x.dtype) else "uint64" if x.dtype.kind == "u" else "int64"
    x = x.astype(dtype)
    return core.widened(x) if is_float(x.dtype) else x.astype("int64"), to_dtype(dtype)


@array_function
def sum(x: Value, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Value:
    """Computes the sum over `axis`, by default over all axes. Integers and bools give 64 bits."""
    terms, dtype = _accumulated(x, dtype)
    return terms.sum(axis, keepdims=keepdims).astype(dtype)


@array_function
def prod(x: Value, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Value:
    """Computes the product over `axis`, by default over all axes. Integers and bools give 64 bits."""
    factors, dtype = _accumulated(x, dtype)
    return factors.prod(axis, keepdims=keepdims).astype(dtype)


@array_function
def mean(x: Value, /, *, axis: Axes = None, keepdims: bool = False) -> Value:
    """Computes the mean over `axis`, by default over all axes."""
    return x.mean(axis, keepdims=keepdims)


@array_function
def var(x: Value, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Value:
    """Computes the variance over `axis`. The divisor is the count minus `correction`; if that is not positive, NaN."""
    return reductions.variance(x, axis, correction, keepdims)


@array_function
def std(x: Value, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Value:
    """Computes the standard deviation over `axis`, which is the square root of `var`."""
    return reductions.standard_deviation(x, axis, correction, keepdims)


@array_function
def max(x: Value, /, *, axis: Axes = None, keepdims: bool = False) -> Value:
    """Computes the maximum over `axis`, by default over all axes."""
    return in_any_dtype(lambda x: x.max(axis, keepdims=keepdims), x)


@array_function
def min(x: Value, /, *, axis: Axes = None, keepdims: bool = False) -> Value:
    """Computes the minimum over `axis`, by default over all axes."""
    return in_any_dtype(lambda x: x.min(axis, keepdims=keepdims), x)


@array_function
def argmax(x: Value, /, *, axis: int | None = None, keepdims: bool = False) -> Value:
    """Finds the index of the first maximum along `axis`, by default among all elements."""
    return (x if is_float(x.dtype) else sorting.as_int64(x)).argmax(axis, keepdims=keepdims)


@array_function
def argmin(x: Value, /, *, axis: int | None = None, keepdims: bool = False) -> Value:
    """Finds the index of the first minimum along `axis`, by default among all elements."""
    return (x if is_float(x.dtype) else sorting.as_int64(x)).argmin(axis, keepdims=keepdims)


@array_function
def all(x: Value, /, *, axis: Axes = None, keepdims: bool = False) -> Value:
    """Tests whether all elements are true along `axis`, by default along all axes."""
    return x.all(axis, keepdims=keepdims)


@array_function
def any(x: Value, /, *, axis: Axes = None, keepdims: bool = False) -> Value:
    """Tests whether any element is true along `axis`, by default along all axes."""
    return x.any(axis, keepdims=keepdims)


@array_function
def count_nonzero(x: Value, /, *, axis: Axes = None, keepdims: bool = False) -> Value:
    """Counts the elements other than 0 along `axis`, by default along all axes."""
    return x.astype(bool).sum(axis, keepdims=keepdims)


def _running(x: Value, axis: int | None, dtype: DTypeLike | None, initial: int | None) -> tuple[Value, int, DTypeLike]:
    """The terms of a running sum or product after any `initial` one, their axis, and the dtype of the result."""
    if axis is None and x.ndim > 1:
        fail(f"{x.name!r} is {x._type}. Name an axis, or flatten it with .ravel().")
    terms, dtype = _accumulated(x.ravel() if axis is None else x, dtype)
    axis = core.normal_axis(terms, axis or 0)
    if initial is not None:
        terms = pad(terms, [(int(each == axis), 0) for each in range(terms.ndim)], constant_values=initial)
    return terms, axis, dtype


@array_function
def cumulative_sum(
    x: Value, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Value:
    """Computes the running sum along `axis`, which only a vector may omit. `include_initial` puts a 0 first."""
    terms, axis, dtype = _running(x, axis, dtype, 0 if include_initial else None)
    return terms.cumsum(axis).astype(dtype)


@array_function
def cumulative_prod(
    x: Value, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Value:
    """Computes the running product along `axis`, which only a vector may omit. `include_initial` puts a 1 first."""
    y, axis, dtype = _running(x, axis, dtype, 1 if include_initial else None)
    size = core.dims(y)[axis]
    places = core.arange(y._graph, size)

    # CumProd needs opset 26. This is a parallel prefix product, whose reach doubles in each pass.
    def extended(y: Value, reach: Value | int) -> Value:
        earlier = op("Gather", y, op("Max", places - reach, 0), axis=axis)
        return y * where(along(places < reach, axis, y.ndim), 1, earlier)

    if isinstance(size, int):
        for level in range(builtins.max(size - 1, 0).bit_length()):
            y = extended(y, 2**level)
        return y.astype(dtype)
    with y.builder.loop(while_=size > 1, carry=[y, 1]) as loop:
        y, reach = loop.carried
        loop.yield_(extended(y, reach), 2 * reach, while_=2 * reach < size)
    return loop.results()[0].astype(dtype)


@array_function
def diff(
    x: Value, /, *, axis: int = -1, n: int = 1, prepend: Operand | None = None, append: Operand | None = None
) -> Value:
    """Takes the differences of neighbours along `axis`, `n` times. `prepend` and `append` are joined to `x` first."""
    axis = core.normal_axis(x, axis)
    edge = [1 if each == axis else size for each, size in enumerate(core.dims(x))]
    parts = operands(*(part for part in (prepend, x, append) if part is not None))
    if len(parts) > 1 and n:
        x = op("Concat", *(part if part.ndim else shapes.expand(part, edge) for part in parts), axis=axis)
    for _ in range(check_int("n", n, 0)):
        earlier, later = sliced(x, axis, None, -1), sliced(x, axis, 1)
        earlier = core.shaped_like(earlier, later)
        x = later != earlier if x.dtype.kind == "b" else later - earlier
    return x
