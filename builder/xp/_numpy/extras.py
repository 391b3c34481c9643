"""NumPy's functions that the Array API lacks, or defines otherwise."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any

from builder import xp
from builder._ir.array import core, reductions, shapes
from builder._ir.value import Axes, Operand, Value
from builder._ops.assertions import runtime_assert
from builder._util.arguments import check_int
from builder.xp import _sorting, linalg
from builder.xp._calls import along, as_value, fail, graph_of, operands, sliced
from builder.xp._products import matched
from verify._exports import is_float


def flattening(function: Callable[..., Value]) -> Callable[..., Value]:
    """`function`, for which `axis=None` means all elements in order."""

    def apply(x: Value, *others: Any, axis: int | None = -1) -> Value:
        return function(x.ravel(), *others) if axis is None else function(x, *others, axis=axis)

    return apply


def running(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, axis=None, dtype=None: function(x.ravel() if axis is None else x, axis=axis, dtype=dtype)


def linspace(
    start: Operand, stop: Operand, num: Any = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Value:
    return shapes.move_axis(xp.linspace(start, stop, num, dtype=dtype, endpoint=endpoint), 0, axis)


def size(x: Value, axis: Axes = None) -> Any:
    return reductions.count_along(x, None if axis is None else shapes.axis_list(x, axis))


def at_least(rank: int, *arrays: Operand) -> Any:
    values = [as_value(graph_of(*arrays), x) for x in arrays]
    results = tuple(x.unsqueeze(range(rank - x.ndim)) for x in values)
    return results[0] if len(results) == 1 else results


def hstack(arrays: Sequence[Operand]) -> Value:
    values = [at_least(1, x) for x in operands(*arrays)]
    return xp.concat(values, axis=min(1, values[0].ndim - 1))


def column_stack(arrays: Sequence[Operand]) -> Value:
    return xp.concat([x if x.ndim > 1 else at_least(1, x).unsqueeze(1) for x in operands(*arrays)], axis=1)


def array_split(x: Value, places: Any, axis: int = 0) -> list[Value]:
    if not isinstance(places, Integral):
        return [sliced(x, axis, start, stop) for start, stop in pairwise([None, *places, None])]
    count, total = check_int("the number of sections", places), size(x, axis)
    return list(x.split([(total + count - 1 - part) // count for part in range(count)], axis))


def split(x: Value, places: Any, axis: int = 0) -> list[Value]:
    if not isinstance(places, Integral):
        return array_split(x, places, axis)
    count, total = check_int("the number of sections", places), size(x, axis)
    problem = f"np.split needs equal parts, but {count} does not divide axis {axis} of {x._type}. Use np.array_split."
    if not isinstance(rest := total % count, int):
        x = runtime_assert(rest > 0, problem, x)
    elif rest:
        fail(problem)
    return list(x.split([total // count] * count, axis))


def dot(x1: Operand, x2: Operand, last: bool = False) -> Value:
    """Sums over the last axis of `x1`, and over the one before the last of `x2`, or with `last` over its last."""
    a, b = operands(x1, x2)
    if not (a.ndim and b.ndim):
        return a * b
    return xp.matmul(a, b) if b.ndim <= 2 and not last else xp.tensordot(a, b, axes=(-1, -1 if last else -2))


def diagonal(x: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    return linalg.diagonal(xp.moveaxis(x, (axis1, axis2), (-2, -1)), offset=offset)


def trace(x: Value, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Value:
    return xp.sum(diagonal(x, offset, axis1, axis2), axis=-1, dtype=dtype)


def diag(x: Value, k: int = 0) -> Value:
    if x.ndim not in (1, 2):
        fail(f"np.diag got {x._type}. Give a vector or a matrix.")
    if x.ndim == 2:
        return diagonal(x, k)
    square = xp.where(x.builder.eye(x.size, dtype=bool), x, x.builder.zeros((), x.dtype))
    return xp.pad(square, [(max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))])


def mean(x: Value, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Value:
    return (
        x.mean(axis, keepdims=keepdims)
        if dtype is None
        else x.astype(dtype).mean(axis, keepdims=keepdims).astype(dtype)
    )


def average(x: Value, axis: Axes = None, weights: Operand | None = None, keepdims: bool = False) -> Value:
    if weights is None:
        return x.mean(axis, keepdims=keepdims)
    x = reductions.floating(as_value(graph_of(x, weights), x))
    shares = xp.asarray(weights, dtype=x.dtype, device=x.device)
    if shares.ndim == 1 and isinstance(axis, int):
        shares = along(matched(shares, 0, x, axis), axis, x.ndim)
    elif shares.ndim != x.ndim:
        fail(f"the weights are {shares._type}. Give them the shape of {x._type}, or give a vector and one axis.")
    return (x * shares).sum(axis, keepdims=keepdims) / shapes.expand_like(shares, x).sum(axis, keepdims=keepdims)


def median(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    axes = list(range(x.ndim)) if axis is None else shapes.axis_list(x, axis)
    kept, count = [n for each, n in enumerate(core.dims(x)) if each not in axes], size(x, axes)
    ranked = xp.sort(xp.moveaxis(reductions.floating(x), axes, range(-len(axes), 0)).reshape([*kept, count]))
    middle = ranked[..., (count - 1) // 2 : count // 2 + 1].mean(-1)
    middle = xp.where(xp.isnan(ranked).any(-1), xp.nan, middle)
    return middle.unsqueeze(axes) if keepdims else middle


def peak_to_peak(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    return xp.max(x, axis=axis, keepdims=keepdims) - xp.min(x, axis=axis, keepdims=keepdims)


def nansum(x: Value, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Value:
    return xp.sum(xp.where(xp.isnan(x), 0, x) if is_float(x.dtype) else x, axis=axis, dtype=dtype, keepdims=keepdims)


def nanmean(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    x = reductions.floating(x)
    total = nansum(core.widened(x), axis, keepdims=keepdims)
    return (total / (~xp.isnan(x)).sum(axis, keepdims=keepdims).astype(total.dtype)).astype(x.dtype)


def nan_to_num(x: Value, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Value:
    if not is_float(x.dtype):
        return x
    largest = float(xp.finfo(x).max)
    y = xp.where(x == xp.inf, largest if posinf is None else posinf, x)
    return xp.where(xp.isnan(x), nan, xp.where(x == -xp.inf, -largest if neginf is None else neginf, y))


def isclose(x1: Operand, x2: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Value:
    first, second = operands(x1, x2)
    a, b = (core.widened(x) if is_float(x.dtype) else x.astype("float64") for x in (first, second))
    close = ((abs(a - b) <= atol + rtol * abs(b)) & xp.isfinite(b)) | (a == b)
    return close | (xp.isnan(a) & xp.isnan(b)) if equal_nan else close


def round_to(x: Value, decimals: int = 0) -> Value:
    if not decimals or (decimals > 0 and not is_float(x.dtype)):
        return xp.round(x)
    wide, scale = core.widened(x) if is_float(x.dtype) else x.astype("float64"), 10.0 ** abs(decimals)
    return ((wide * scale).round() / scale if decimals > 0 else (wide / scale).round() * scale).astype(x.dtype)


def unique(
    x: Value,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    equal_nan: bool = True,
) -> Any:
    values, *others = _sorting.unique(x, equal_nan)
    asked = [part for part, wanted in zip(others, (return_index, return_inverse, return_counts), strict=True) if wanted]
    return (values, *asked) if asked else values


def norm(x: Value, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Value:
    axes = list(range(x.ndim)) if axis is None else shapes.axis_list(x, axis)
    if ord is None or len(axes) == 1:
        return linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        fail(f"the norm of {x._type} needs one axis for vectors, or two for matrices. Give axis=.")
    result = linalg.matrix_norm(xp.moveaxis(x, axes, (-2, -1)), ord=ord)
    return result.unsqueeze(axes) if keepdims else result


def svd(x: Value, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    return linalg.svd(x, full_matrices=full_matrices) if compute_uv else linalg.svdvals(x)
