"""Functions that make a value. Where no argument is one, `device=` names the builder."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from builder._api.builder import Builder
from builder._api.creation import Shape, Size
from builder._ir import literals
from builder._ir.array import core, creation, shapes
from builder._ir.graph import Graph
from builder._ir.value import Operand, Value
from builder.xp._calls import (
    along,
    array_function,
    as_value,
    at_least_one,
    fail,
    graph_of,
    with_wide_integers,
)
from verify._exports import FLOAT32, at_least_float32, is_float

__all__ = [
    "arange", "asarray", "empty", "empty_like", "eye", "from_dlpack", "full", "full_like", "linspace", "meshgrid",
    "ones", "ones_like", "tril", "triu", "zeros", "zeros_like",
]  # fmt: skip


def _graph(device: Builder | None, *arguments: Any) -> Graph:
    if not (device is None or isinstance(device, Builder)):
        fail(f"the device is {device!r:.80}. Give a builder, such as x.device.")
    return graph_of(device, *arguments)


@array_function
def asarray(
    obj: Any, /, *, dtype: DTypeLike | None = None, device: Builder | None = None, copy: bool | None = None
) -> Value:
    """Makes a value of an array, a number, a size, or a nested list of these and of values."""
    graph = _graph(device, obj)
    if copy is False and not (isinstance(obj, Value) and (dtype is None or obj.dtype == dtype)):
        fail("this needs a copy. Leave copy=False out.")
    like = literals.to_dtype(dtype) if dtype is not None else obj.dtype if isinstance(obj, np.generic) else None
    value = as_value(graph, obj, like)
    return value if dtype is None else value.astype(dtype)


@array_function
def from_dlpack(x: Any, /, *, device: Builder | None = None, copy: bool | None = None) -> Value:
    """Makes a constant from a copy of another library's array, such as a PyTorch tensor."""
    return asarray(x if isinstance(x, Value) else np.from_dlpack(x), device=device, copy=copy)


@array_function
def full(shape: Shape, fill_value: Operand, *, dtype: DTypeLike | None = None, device: Builder | None = None) -> Value:
    """Makes a tensor of one number or value."""
    return creation.full(_graph(device, shape, fill_value), shape, fill_value, dtype)


def zeros(shape: Shape, *, dtype: DTypeLike | None = None, device: Builder | None = None) -> Value:
    """Makes a tensor of zeros, by default of float32."""
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: Shape, *, dtype: DTypeLike | None = None, device: Builder | None = None) -> Value:
    """Makes a tensor of ones, by default of float32."""
    return full(shape, 1.0, dtype=dtype, device=device)


@array_function
def full_like(
    x: Value, /, fill_value: Operand, *, dtype: DTypeLike | None = None, device: Builder | None = None
) -> Value:
    """Makes a tensor of one number or value, with the shape and by default the dtype of `x`."""
    x = as_value(_graph(device, x, fill_value), x)
    shape = core.shape_of(x) if x._type.shape is None else core.dims(x)
    return core.shaped_like(creation.full(x._graph, shape, fill_value, x.dtype if dtype is None else dtype), x)


def zeros_like(x: Value, /, *, dtype: DTypeLike | None = None, device: Builder | None = None) -> Value:
    """Makes zeros with the shape and by default the dtype of `x`."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Value, /, *, dtype: DTypeLike | None = None, device: Builder | None = None) -> Value:
    """Makes ones with the shape and by default the dtype of `x`."""
    return full_like(x, 1, dtype=dtype, device=device)


empty, empty_like = zeros, zeros_like


@array_function
def arange(
    start: Size | float,
    /,
    stop: Size | float | None = None,
    step: Size | float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: Builder | None = None,
) -> Value:
    """Counts from `start` to below `stop`, or from 0 to below the only bound."""
    return creation.arange(_graph(device, start, stop, step), start, stop, step, dtype)


@array_function
def eye(
    n_rows: Size,
    n_cols: Size | None = None,
    /,
    *,
    k: int = 0,
    dtype: DTypeLike | None = None,
    device: Builder | None = None,
) -> Value:
    """Makes a matrix with ones on the `k`th diagonal above the main one, and zeros elsewhere."""
    return creation.eye(_graph(device, n_rows, n_cols), n_rows, n_cols, k, FLOAT32 if dtype is None else dtype)


@array_function
def linspace(
    start: Operand,
    stop: Operand,
    /,
    num: Size,
    *,
    dtype: DTypeLike | None = None,
    device: Builder | None = None,
    endpoint: bool = True,
) -> Value:
    """Makes `num` evenly spaced numbers from `start` to `stop`, along a new first axis."""
    graph = _graph(device, start, stop, num)
    (num,) = creation.sizes_of(graph, [num])
    floats = [end.dtype for end in (start, stop) if isinstance(end, Value) and is_float(end.dtype)]
    dtype = literals.to_dtype(next(iter(floats), FLOAT32) if dtype is None else dtype)
    if not is_float(dtype):
        fail("linspace gives floats. Round and cast its result.")
    wide = at_least_float32(dtype)
    first, last = (as_value(graph, end, wide).astype(wide) for end in (start, stop))
    steps = literals.lift(graph, at_least_one(num - endpoint), wide).astype(wide)
    share = along(core.arange(graph, num).astype(wide), 0, 1 + max(first.ndim, last.ndim)) / steps
    return (first * (1 - share) + last * share).astype(dtype)  # this form meets both ends exactly


@array_function
def meshgrid(*arrays: Value, indexing: Literal["xy", "ij"] = "xy") -> tuple[Value, ...]:
    """Broadcasts vectors against each other, each along its own axis. With "xy" the first two axes change places."""
    if indexing not in ("xy", "ij"):
        fail(f'indexing is {indexing!r}. Give "xy" or "ij".')
    graph, axes = graph_of(*arrays), list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = [along(as_value(graph, x).ravel(), axis, len(axes)) for x, axis in zip(arrays, axes, strict=True)]
    return tuple(shapes.broadcast_together(*lines))


@array_function
def tril(x: Value, /, *, k: Size = 0) -> Value:
    """Sets the elements above the `k`th diagonal of each matrix to zero."""
    return with_wide_integers(lambda x: core.op("Trilu", x, k, upper=0), as_value(graph_of(x, k), x))


@array_function
def triu(x: Value, /, *, k: Size = 0) -> Value:
    """Sets the elements below the `k`th diagonal of each matrix to zero."""
    return with_wide_integers(lambda x: core.op("Trilu", x, k), as_value(graph_of(x, k), x))
