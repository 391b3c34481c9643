"""Checks the shapes of a loss's targets and weights, at run time where the declared sizes leave them open.

Unchecked, [N] would broadcast against [N, 1] and pair every row with every other.
"""

from collections import Counter
from typing import NoReturn

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.dim import size_of
from builder._ir.literals import lift
from builder._ir.value import Value
from builder._ops.assertions import checked_zero
from builder._util.errors import BuildError
from verify._exports import INT64, Shape, Size, differ, shapes_differ


def require_shape(value: Value, sizes: core.Dims | Value, problem: str) -> Value:
    """Returns `value`. Unless it has the shape `sizes`, the build or the run fails with `problem`."""
    own, wanted = value._type.shape, None if isinstance(sizes, Value) else tuple(map(size_of, sizes))
    if own is not None and own == wanted:
        return value
    if own is not None and wanted is not None:
        if shapes_differ(own, wanted) or Counter(own) == Counter(wanted):  # as for [T, N] in place of [N, T]
            fail(value, problem)
        if sum(a != b for a, b in zip(own, wanted, strict=True)) == 1:  # then the reshape is check enough
            return shapes.reshape(value, sizes)
    # Joined both ways, the two shapes have one length whatever their ranks.
    a, b = op("Shape", value), lift(value._graph, sizes, INT64)
    return shapes.reshape(_assert_none(value, op("Concat", a, b, axis=0) != op("Concat", b, a, axis=0), problem), sizes)


def require_broadcastable(name: str, weight: Value, input: Value) -> Value:
    """Returns `weight`. Unless it broadcasts to the shape of `input`, the build or the run fails."""
    problem = (
        f"{name} is {weight._type}, and the input is {input._type}. From the last axis back, give {name} the input's "
        f"sizes or 1: for one number per row of a matrix, {name}[:, None]"
    )
    own, input_shape = weight._type.shape, input._type.shape
    if own == ():
        return weight
    if own is not None and input_shape is not None:
        pairs = [(a, b) for a, b in zip(own[::-1], input_shape[::-1], strict=False) if a not in (1, b)]
        if len(own) > len(input_shape) or any(differ(a, b) or names_other_axis(a, b, input_shape) for a, b in pairs):
            fail(weight, problem)
        if not pairs:
            return weight
    sizes, input_sizes = op("Shape", weight), op("Shape", input)
    # The input's size for each axis of the weight, or -1 for an axis that the input lacks.
    aligned = op(
        "Slice", op("Concat", core.full_like(sizes, -1), input_sizes, axis=0), op("Shape", input_sizes), [shapes.END]
    )
    return _assert_none(weight, (aligned == -1) | ((sizes != 1) & (sizes != aligned)), problem)


def names_other_axis(size: Size, wanted: Size, shape: Shape) -> bool:
    """Whether `size` names another axis of `shape`, and so would equal `wanted` only by chance."""
    return size != wanted and not isinstance(size, int) and size in shape


def _assert_none(value: Value, mismatches: Value, problem: str) -> Value:
    """Returns `value`, with a run-time check that fails if any of `mismatches` is true."""
    zero = checked_zero(mismatches.sum() > 0, f"{problem}.")
    return op("Where", zero == 0, value, 0)


def fail(value: Value, problem: str) -> NoReturn:
    raise BuildError(f"{value._graph.origin()}: {problem}.")
