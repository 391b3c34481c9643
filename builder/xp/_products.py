"""Products of vectors, matrices and tensors."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from string import ascii_letters

from builder._ir.array import core, shapes
from builder._ir.value import Operand, Value
from builder._ops.decompositions import decompose
from builder.xp._calls import array_function, fail, operands, with_wide_integers
from verify._exports import differ

__all__ = ["einsum", "matmul", "matrix_transpose", "tensordot", "vecdot"]


@array_function
def matmul(x1: Operand, x2: Operand, /) -> Value:
    """Computes `x1 @ x2`."""
    return with_wide_integers(lambda a, b: a @ b, *operands(x1, x2))


@array_function
def matrix_transpose(x: Value, /) -> Value:
    """Exchanges the last two axes."""
    return x.mT


@array_function
def einsum(subscripts: str, /, *arrays: Operand) -> Value:
    """Sums products over the axes that an equation such as "bik,bkj->bij" names, as `np.einsum` does."""
    if not isinstance(subscripts, str):
        fail('einsum takes its equation first, as a string such as "ik,kj->ij".')

    def as_matrix_products(*values: Value) -> Value:
        checked = core.op("Einsum", *values, equation=subscripts)
        assert checked._node
        return core.shaped_like(decompose(checked._node)[0], checked)  # these are faster, and every runtime has them

    return with_wide_integers(as_matrix_products, *operands(*arrays))


@array_function
def tensordot(x1: Operand, x2: Operand, /, *, axes: int | Sequence[int | Sequence[int]] = 2) -> Value:
    """Sums products over the last `axes` axes of `x1` and the first of `x2`, or over two lists of axes."""
    a, b = operands(x1, x2)
    named = (range(-int(axes), 0), range(int(axes))) if isinstance(axes, Integral | int) else axes
    left, right = (shapes.axis_list(x, each) for x, each in zip((a, b), named, strict=True))
    if not len(left) == len(set(left)) == len(right) == len(set(right)):
        fail(f"axes is {axes}. Name as many distinct axes of x1 as of x2.")
    first, second = ascii_letters[: a.ndim], list(ascii_letters[a.ndim : a.ndim + b.ndim])
    for ours, theirs in zip(left, right, strict=True):
        b, second[theirs] = matched(b, theirs, a, ours), first[ours]
    kept = "".join(letter for letter in (*first, *second) if (letter in first) != (letter in second))
    return einsum(f"{first},{''.join(second)}->{kept}", a, b)


@array_function
def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Value:
    """Computes the dot products of the vectors along `axis`. The other axes broadcast."""
    a, b = (shapes.move_axis(x, axis, -1) for x in operands(x1, x2))
    return with_wide_integers(
        lambda a, b: (core.widened(a) * core.widened(b)).sum(-1), a, matched(b, -1, a, -1)
    ).astype(a.dtype)


def matched(x: Value, axis: int, other: Value, other_axis: int) -> Value:
    """`x`, whose `axis` must have the size of that of `other`. A summed axis does not broadcast."""
    sizes, size = core.dims(x), core.dims(other)[core.normal_axis(other, other_axis)]
    if differ(sizes[core.normal_axis(x, axis)], size):
        fail(f"axis {other_axis} of {other._type} and axis {axis} of {x._type} differ. Give them the same size.")
    if sizes[axis] == size:
        return x
    sizes[axis] = size
    return core.op("Reshape", x, sizes, allowzero=1)  # fails at run time for another size
