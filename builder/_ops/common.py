"""What several families need."""

import math
from typing import Any

import numpy as np

from builder._ir.array import core, shapes
from builder._ir.literals import lift
from builder._ir.value import Value
from builder._ops.versions import Unsupported
from verify._exports import FLOAT32, INT64, DType, Type, at_least_float32, unknowns


def widened(x: Value) -> Value:
    return x.astype(at_least_float32(x.dtype))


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


def unless_above(size: Value, limit: Value, problem: str) -> Value:
    """Zero. If `size` exceeds `limit` the node is refused: at once if both are known, and else at run time."""
    if size._type.numbers and limit._type.numbers:
        if size._type.numbers > limit._type.numbers:
            raise Unsupported(problem)
        return size_value(size, 0)
    return core.guard(core.op("Gather", [0], (size > limit).astype(INT64)), problem)


def fixed_number(scalar: Value) -> Any:
    """As a float, if it is known."""
    numbers = scalar._type.numbers
    return float(numbers[0]) if numbers else scalar


def fits_an_attribute(number: float) -> bool:
    return not math.isfinite(number) or (abs(number) <= largest(FLOAT32) and float(np.float32(number)) == number)


def shifted_slices(padded: Value, axis: int, shifts: range, length: Any) -> list[Value]:
    return [shapes.crop(padded, [axis], [shift], [length]) for shift in shifts]


def largest(dtype: DType) -> float:
    """The largest finite number of a float dtype."""
    return float(np.nextafter(np.array(math.inf, dtype), np.array(0, dtype)))
