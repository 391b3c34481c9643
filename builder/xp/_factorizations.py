"""Elimination, Cholesky and QR, as loops over whole-matrix updates. ONNX has no op for any of them.

Each function takes a stack of float32 or float64 matrices of any size, fixed or symbolic.
"""

from __future__ import annotations

import math

from builder._autodiff.custom import custom_gradient_of_result
from builder._ir.array import core
from builder._ir.array.core import op, stop_gradient
from builder._ir.array.elementwise import where
from builder._ir.value import Value
from builder.xp._calls import at_least_one, smaller
from builder.xp._creation import triu
from builder.xp._manipulation import take_along_axis


def identity(like: Value, rows: int | Value, columns: int | Value) -> Value:
    """An identity matrix for each matrix of `like`."""
    return like.builder.eye(rows, columns, dtype=like.dtype).expand([*core.dims(like)[:-2], rows, columns])


def _row(x: Value, index: Value) -> Value:
    return op("Gather", x, index.unsqueeze(0), axis=-2)


def _column(x: Value, index: Value) -> Value:
    return op("Gather", x, index.unsqueeze(0), axis=-1)


def row_numbers(x: Value) -> Value:
    return core.arange(x._graph, core.dims(x)[-2]).unsqueeze(1)


def _eliminate(a: Value, b: Value) -> tuple[Value, Value]:
    """Gauss-Jordan elimination with partial pivoting. It has no gradient.

    Returns the solution of `a @ x = b`, NaN if `a` is singular, and a column of pivots whose product is `det(a)`.
    """
    size, rows = core.dims(a)[-1], row_numbers(a)
    both = stop_gradient(op("Concat", a, b, axis=-1))
    with a.builder.loop(size, carry=[both, core.full(a._graph, [*core.dims(a)[:-1], 1], 1, a.dtype)]) as loop:
        (both, pivots), step = loop.carried, loop.index
        best = where(rows < step, -1, abs(_column(both, step))).argmax(-2, keepdims=True)
        both = take_along_axis(both, where(rows == step, best, where(rows == best, step, rows)), axis=-2)
        pivot = _column(_row(both, step), step)
        row = _row(both, step) / where(pivot == 0, 1, pivot)
        pivots = where(rows == step, where(best == step, pivot, -pivot), pivots)
        loop.yield_(where(rows == step, row, both - _column(both, step) * row), pivots)
    both, pivots = loop.results()
    singular = (pivots == 0).any(-2, keepdims=True)
    return core.shaped_like(where(singular, math.nan, both[..., size:]), b), pivots


def inverse(a: Value) -> Value:
    size = core.dims(a)[-1]
    y = core.shaped_like(_eliminate(a, identity(a, size, size))[0], a)
    return custom_gradient_of_result(y, [a], lambda y, g: -(y.mT @ g @ y.mT))


def solve(a: Value, b: Value) -> Value:
    """`a` and `b` have the same batch axes."""
    inverted = inverse(a)  # only a gradient computes it

    def rule(y: Value, g: Value) -> list[Value]:
        back = inverted.mT @ g
        return [-(back @ y.mT), back]

    return custom_gradient_of_result(_eliminate(a, b)[0], [a, b], rule)


def _pivots(a: Value) -> Value:
    return _eliminate(a, a[..., :0])[1].squeeze(-1)


def determinant(a: Value) -> Value:
    inverted = inverse(a)
    return custom_gradient_of_result(_pivots(a).prod(-1), [a], lambda y, g: (g * y).unsqueeze([-2, -1]) * inverted.mT)


def log_determinant(a: Value) -> tuple[Value, Value]:
    pivots, inverted = _pivots(a), inverse(a)
    magnitude = abs(pivots).log().sum(-1)
    return pivots.sign().prod(-1), custom_gradient_of_result(
        magnitude, [a], lambda y, g: g.unsqueeze([-2, -1]) * inverted.mT
    )


def cholesky(a: Value) -> Value:
    """Column by column. It reads the lower triangle, and gives NaNs if the matrix is not positive definite."""
    rows = row_numbers(a)
    with a.builder.loop(core.dims(a)[-1], carry=[core.full_like(a, 0)]) as loop:
        (lower,), step = loop.carried, loop.index
        column = where(rows < step, 0, _column(a, step) - lower @ _row(lower, step).mT)
        loop.yield_(where(rows.mT == step, column / _row(column, step).sqrt(), lower))
    return loop.result()


def qr(a: Value, complete: bool) -> tuple[Value, Value]:
    """By Householder reflections. Each is kept as its unit normal, and Q is made from them in reverse."""
    height, width = core.dims(a)[-2:]
    rank, rows = smaller(height, width), row_numbers(a)
    steps = smaller(at_least_one(height) - 1, width)  # the last row needs no reflection
    scale = largest_magnitude(a)
    with a.builder.loop(steps, carry=[a / scale, core.full_like(a, 0)]) as loop:
        (upper, normals), step = loop.carried, loop.index
        column = where(rows < step, 0, _column(upper, step))
        length = op("ReduceL2", column, [-2])
        normal = column + where(rows == step, where(_row(column, step) < 0, -length, length), 0)
        normal = normal / where(length == 0, 1, op("ReduceL2", normal, [-2]))
        normals = where(core.arange(a._graph, width) == step, normal, normals)
        loop.yield_(upper - 2 * normal * (normal.mT @ upper), normals)
    upper, normals = loop.results()
    with a.builder.loop(steps, carry=[identity(a, height, height if complete else rank)]) as loop:
        (q,), normal = loop.carried, _column(normals, steps - 1 - loop.index)
        loop.yield_(q - 2 * normal * (normal.mT @ q))
    return loop.result(), triu(upper if complete else upper[..., :rank, :]) * scale


def largest_magnitude(x: Value) -> Value:
    """A divisor that keeps the squares of each matrix in range: 1 if its largest magnitude is 0 or not finite."""
    top = stop_gradient(abs(x).max((-2, -1), keepdims=True))
    return where((top > 0) & (top < math.inf), top, 1)


def orthonormal(vectors: Value, complete: bool) -> Value:
    """Orthonormal columns in the directions of `vectors`, as far as those are independent."""
    q, r = qr(vectors, complete)
    flipped = (where(row_numbers(r) == row_numbers(r.mT).mT, r, 0) < 0).any(-1)
    return core.shaped_like(where(flipped.unsqueeze(-2), -q, q), q)
