"""Helpers that several families of ops share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.literals import lift
from builder._ir.value import Value
from builder._ops.versions import Unsupported
from verify._exports import FLOAT32, INT64, DType, Type, unknowns


def ranked(x: Value, rank: int | None = None) -> Value:
    """`x` with a known rank. `rank` is the one that the op's spec demands, if it demands one."""
    if x.shape is not None:
        return x
    if rank is None:
        raise Unsupported(f"The rank of {x.name!r} is unknown. Give it one with .reshape(...).")
    return x._graph.assume(x, Type(x.dtype, unknowns(rank)))


def size_value(x: Value, size: Any) -> Value:
    """An int, a dim or an integer tensor of one element, as an int64 scalar in the graph of `x`."""
    value = lift(x._graph, size).astype(INT64)
    return value if value.shape == () else value.reshape([])


def first_int(*sizes: Any) -> int | None:
    """The first of `sizes` that is fixed."""
    return next((size for size in sizes if isinstance(size, int)), None)


def element(vector: Value, index: int) -> Any:
    """One element of `vector`: a number where it is known, and else a scalar value."""
    numbers = vector._type.numbers
    return op("Gather", vector, index) if numbers is None else numbers[index]


def elements(vector: Value, count: int) -> Sequence[Any]:
    """The `count` elements of `vector`: ints where they are known, and else scalar values."""
    return vector._type.numbers or [vector.astype("int64")[index] for index in range(count)]


def fixed_number(scalar: Value) -> Any:
    """`scalar` as a float if it is known, and else as it is."""
    numbers = scalar._type.numbers
    return float(numbers[0]) if numbers else scalar


def fits_an_attribute(number: float) -> bool:
    """Whether a float attribute, which is a float32, holds `number` exactly."""
    return not math.isfinite(number) or (abs(number) <= largest(FLOAT32) and float(np.float32(number)) == number)


def positions_along(x: Value, axis: int) -> Value:
    """0, 1, 2... along one axis of `x`, shaped to broadcast against it."""
    return core.arange(x._graph, core.dims(x)[axis]).unsqueeze(list(range(1, x.ndim - axis)))


def tiled(fill: np.ndarray, shape: Value) -> Value:
    """A tensor of `shape`, filled with the one element of `fill`, for opsets that lack ConstantOfShape."""
    if shape.shape is None or not isinstance(rank := shape.shape[0], int):
        raise Unsupported("The length of its shape is unknown.")
    one = shape._graph.constant(fill.reshape([1] * rank))
    return op("Tile", one, shape) if rank else one


def shifted_slices(padded: Value, axis: int, shifts: range, length: Any) -> list[Value]:
    """The slice of `length` along `axis` that starts at each of `shifts`."""
    return [shapes.crop(padded, [axis], [shift], [length]) for shift in shifts]


def largest(dtype: DType) -> float:
    """The largest finite number of a float dtype."""
    return float(np.nextafter(np.array(math.inf, dtype), np.array(0, dtype)))
