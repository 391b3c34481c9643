"""NumPy's reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from builder._ir import literals
from builder._ir.array import core, shapes
from builder._ir.value import Value
from verify._exports import FLOAT32, INT64, is_float


def reduce(name: str, x: Value, axis: Any, keepdims: bool) -> Value:
    if name in ("argmax", "argmin"):
        return _position_of(name, x, axis, keepdims)
    if name == "any":
        return reduce("sum", x.astype(bool), axis, keepdims) > 0
    if name == "all":
        return ~reduce("any", ~x.astype(bool), axis, keepdims)
    if x.dtype.kind == "b" and name in ("max", "min"):
        return reduce("any" if name == "max" else "all", x, axis, keepdims)
    if name == "mean":
        x = floating(x)
    elif name in ("sum", "prod"):
        x = summable(x)
    axes = None if axis is None else shapes.axis_list(x, axis)
    if axes == []:
        return x._graph.read(x)
    operand = x if name in ("max", "min") else core.widened(x)
    return core.op(f"Reduce{name.title()}", operand, axes, keepdims=keepdims).astype(x.dtype)


def variance(x: Value, axis: Any, ddof: float, keepdims: bool) -> Value:
    x = floating(x)
    return _wide_variance(x, axis, ddof, keepdims).astype(x.dtype)


def standard_deviation(x: Value, axis: Any, ddof: float, keepdims: bool) -> Value:
    """The root of the variance. Its gradient on equal numbers is 0, as in PyTorch."""
    x = floating(x)
    wide = core.widened(x)
    # The mean of equal numbers may be rounded. That of their distances from it is not, so the variance is exactly 0.
    squares = _wide_variance(wide - core.stop_gradient(wide.mean(axis, keepdims=True)), axis, ddof, keepdims)
    varies = (abs(squares) > 0).astype(squares.dtype)  # a factor, since opsets below 9 have no Where
    return ((squares + (1 - varies)).sqrt() * varies).astype(x.dtype)


def _wide_variance(x: Value, axis: Any, ddof: float, keepdims: bool) -> Value:
    # Centring first keeps the digits that E[x²] - E[x]² would cancel.
    x = core.widened(x)
    centred = x - x.mean(axis, keepdims=True)
    squares = centred * centred
    if not ddof:
        return squares.mean(axis, keepdims=keepdims)
    count = count_along(x, None if axis is None else shapes.axis_list(x, axis))
    freedom = literals.lift(x._graph, count, x.dtype) - ddof
    positive = (freedom > 0).astype(x.dtype)  # if not, the variance is 0 / 0
    return squares.sum(axis, keepdims=keepdims) * positive / (freedom * positive)


def count_along(x: Value, axes: Sequence[int] | None) -> Any:
    """The number of elements that a reduction over `axes` joins into one."""
    return core.count(x) if axes is None else math.prod(core.dims(x)[axis] for axis in axes)


def cumulative_sum(x: Value, axis: int | None) -> Value:
    x = summable(x.ravel() if axis is None else x)
    return core.op("CumSum", core.widened(x), shapes.axis_list(x, axis or 0)[0]).astype(x.dtype)


def _position_of(name: str, x: Value, axis: int | None, keepdims: bool) -> Value:
    op = "ArgMax" if name == "argmax" else "ArgMin"
    x = x.astype(np.int32) if x.dtype.kind == "b" else x
    if axis is not None:
        return core.op(op, x, axis=axis if x.shape is None else core.normal_axis(x, axis), keepdims=keepdims)
    flat = core.op(op, x.ravel(), axis=0, keepdims=0)
    return flat.reshape([1] * x.ndim) if keepdims else flat


def floating(x: Value) -> Value:
    return x if is_float(x.dtype) else x.astype(FLOAT32)


def summable(x: Value) -> Value:
    narrow = x.dtype.kind == "b" or (x.dtype.kind in "iu" and x.dtype.itemsize < 8)
    return x.astype(INT64) if narrow else x


def log_sum_exp(x: Value, axis: Any, keepdims: bool) -> Value:
    x = floating(x)
    axes = None if axis is None else shapes.axis_list(x, axis)
    if axes == []:
        return x._graph.read(x)
    return core.op("ReduceLogSumExp", core.widened(x), axes, keepdims=keepdims).astype(x.dtype)
