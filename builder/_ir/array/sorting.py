"""Sorting, with ONNX's TopK. Its order is stable, but has no place for a NaN."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from builder._ir.array import core, shapes
from builder._ir.value import Value
from verify._exports import FLOAT32, INT64, DType, is_float


def top(x: Value, count: Any, axis: int, largest: bool) -> tuple[Value, Value]:
    axis = core.normal_axis(x, axis)
    indices = _first(_sort_key(x), count, axis, largest)
    return shapes.gather_elements(x, indices, axis), indices


def argsort(x: Value, axis: int, descending: bool) -> Value:
    axis = core.normal_axis(x, axis)
    count = core.dims(x)[axis]
    order = _first(_sort_key(x), count, axis, descending)
    if is_float(x.dtype):  # a second sort parts the NaNs from the infinities
        is_nan = shapes.gather_elements(core.op("IsNaN", x).astype(FLOAT32), order, axis)
        order = shapes.gather_elements(order, _first(is_nan, count, axis, descending), axis)
    return core.shaped_like(order, x)


def _sort_key(x: Value) -> Value:
    """Numbers in the order of `x`, with a NaN as infinity, of a dtype for which onnxruntime has TopK."""
    if is_float(x.dtype):
        wide = core.widened(core.stop_gradient(x._graph.read(x)))
        return core.op("Where", core.op("IsNaN", wide), math.inf, wide)
    return as_int64(x)


def as_int64(x: Value) -> Value:
    """Integers or bools as int64s of the same order."""
    return x.astype(INT64) + np.iinfo(INT64).min if x.dtype == np.uint64 else x.astype(INT64)  # the sum wraps around


def from_int64(x: Value, dtype: DType) -> Value:
    """Undoes `as_int64`."""
    return (x + np.iinfo(INT64).min if dtype == np.uint64 else x).astype(dtype)


def _first(key: Value, count: Any, axis: int, largest: bool) -> Value:
    if isinstance(count, int) and count == 0:  # which TopK refuses
        return core.full(
            key._graph, [0 if each == axis else size for each, size in enumerate(core.dims(key))], 0, INT64
        )
    count = count.astype(INT64).reshape(1) if isinstance(count, Value) else [count]
    return key._graph.emit("TopK", [key, count], {"axis": axis, "largest": int(largest)}, 2)[1]
