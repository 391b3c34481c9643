"""Tensors that are made from a shape or from a few numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from builder._ir import literals
from builder._ir.array import core
from builder._ir.dim import Dim
from builder._ir.graph import Graph
from builder._ir.value import Value
from builder._util.errors import BuildError
from verify._exports import FLOAT32, INT64, DType, at_least_float32, dtype_name, is_float


def sizes_of(graph: Graph, shape: Any) -> Any:
    """A user's shape as a list of ints, Dims and int64 scalars, or as the int64 vector that it is."""
    if isinstance(shape, Value) and shape._type.shape != ():
        return shape
    many = isinstance(shape, Sequence | np.ndarray) and not isinstance(shape, str)
    return [_size(graph, size) for size in (shape if many else [shape])]


def _size(graph: Graph, size: Any) -> Any:
    if isinstance(size, Integral) and int(size) >= 0:
        return int(size)
    if isinstance(size, Dim):
        return size
    if isinstance(size, Value) and size.dtype.kind in "iu" and size._type.shape == ():
        return size.astype(INT64)
    if isinstance(size, str):
        known = (dim for x in graph.inputs.values() if x._type.shape for dim in core.dims(x) if str(dim) == size)
        if (dim := next(known, None)) is not None:
            return dim
    raise BuildError(
        f"{graph.origin()}: {size!r:.80} is not a size. Give an int of 0 or more, an entry of x.shape, the name of an "
        "input's size, or an integer scalar."
    )


def _dtype(graph: Graph, dtype: Any) -> DType:
    if isinstance(dtype, Integral | Dim):
        raise BuildError(f"{graph.origin()}: the dtype is {dtype}. Give the sizes as one tuple, as in ((2, 3)).")
    return literals.to_dtype(dtype)


def full(graph: Graph, shape: Any, fill: Any, dtype: Any) -> Value:
    sizes, dtype = sizes_of(graph, shape), None if dtype is None else _dtype(graph, dtype)
    if isinstance(fill, Real | np.generic):
        number = literals.to_array(fill, dtype)
        return core.full(graph, sizes, number.item(), number.dtype)
    value = literals.lift(graph, fill, dtype)
    value = value if dtype is None else value.astype(dtype)
    return value.expand(sizes)


def arange(graph: Graph, start: Any, stop: Any, step: Any, dtype: Any) -> Value:
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = [_size(graph, each) if isinstance(each, str) else each for each in (start, stop, step)]
    if isinstance(step, Real) and step == 0:
        raise BuildError(f"{graph.origin()}: the step of arange is 0. Give a positive or a negative one.")
    if all(
        isinstance(each, Integral | Dim) or (isinstance(each, Value) and each.dtype.kind in "iu") for each in bounds
    ):
        numbers = graph.emit("Range", [literals.lift(graph, each, INT64).astype(INT64) for each in bounds], {})[0]
        return numbers if dtype is None else numbers.astype(dtype)
    # Range adds the step up, and its rounding errors with it.
    floats = [each.dtype for each in bounds if isinstance(each, Value) and is_float(each.dtype)]
    dtype = literals.to_dtype(next(iter(floats), FLOAT32) if dtype is None else dtype)
    wide = at_least_float32(dtype) if is_float(dtype) else FLOAT32
    if all(isinstance(each, Real) for each in bounds):
        count: Any = max(0, math.ceil((stop - start) / step))
    else:
        first, last, stride = (literals.lift(graph, each, np.dtype(float)).astype(float) for each in bounds)
        count = ((last - first) / stride).ceil().astype(INT64)
    first, _, stride = (literals.lift(graph, each, wide).astype(wide) for each in bounds)
    return (core.arange(graph, count).astype(wide) * stride + first).astype(dtype)


def eye(graph: Graph, rows: Any, columns: Any, offset: Any, dtype: Any) -> Value:
    rows, columns = sizes_of(graph, [rows, rows if columns is None else columns])
    return core.op("Equal", core.arange(graph, rows).unsqueeze(1) + offset, core.arange(graph, columns)).astype(dtype)


def uniform(graph: Graph, shape: Any, dtype: Any) -> Value:
    numbers, dtype = _draw("RandomUniformLike", graph, shape, dtype)
    if dtype.itemsize < 4:  # rounding to the nearest could give 1
        levels = 2**11 if dtype == "float16" else 2**8
        numbers = (numbers * levels).floor() / levels
    return numbers.astype(dtype)


def normal(graph: Graph, shape: Any, dtype: Any) -> Value:
    numbers, dtype = _draw("RandomNormalLike", graph, shape, dtype)
    return numbers.astype(dtype)


def _draw(op: str, graph: Graph, shape: Any, dtype: Any) -> tuple[Value, DType]:
    dtype = _dtype(graph, dtype)
    if not is_float(dtype):
        raise BuildError(f"{graph.origin()}: random numbers are floats, not {dtype_name(dtype)}. Scale and cast them.")
    return core.op(op, core.full(graph, sizes_of(graph, shape), 0, FLOAT32)), dtype
