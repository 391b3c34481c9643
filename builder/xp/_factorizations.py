"""Matrix factorizations, as loops over whole-matrix updates. ONNX has no op for any of them.

Each function takes a stack of float32 or float64 matrices of any size, fixed or symbolic.
"""

from __future__ import annotations

import math

import numpy as np

from builder._autodiff.custom import custom_gradient_of_result
from builder._ir.array import core
from builder._ir.array.core import op, stop_gradient
from builder._ir.array.elementwise import where
from builder._ir.value import Value
from builder.xp._calls import at_least_one, smaller
from builder.xp._creation import tril, triu
from builder.xp._manipulation import take_along_axis
from builder.xp._sorting import argsort

_MAX_SWEEPS = 60  # Jacobi's method takes about 10


def identity(like: Value, rows: int | Value, columns: int | Value) -> Value:
    """An identity matrix for each matrix of `like`."""
    return like.builder.eye(rows, columns, dtype=like.dtype).expand([*core.dims(like)[:-2], rows, columns])


def _row(x: Value, index: Value) -> Value:
    return op("Gather", x, index.unsqueeze(0), axis=-2)


def _column(x: Value, index: Value) -> Value:
    return op("Gather", x, index.unsqueeze(0), axis=-1)


def _row_numbers(x: Value) -> Value:
    return core.arange(x._graph, core.dims(x)[-2]).unsqueeze(1)


def _eliminate(a: Value, b: Value) -> tuple[Value, Value]:
    """Gauss-Jordan elimination with partial pivoting. It has no gradient.

    Returns the solution of `a @ x = b`, NaN if `a` is singular, and a column of pivots whose product is `det(a)`.
    """
    size, rows = core.dims(a)[-1], _row_numbers(a)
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


def _of_pivots(a: Value) -> Value:
    return _eliminate(a, a[..., :0])[1].squeeze(-1)


def determinant(a: Value) -> Value:
    inverted = inverse(a)
    return custom_gradient_of_result(
        _of_pivots(a).prod(-1), [a], lambda y, g: (g * y).unsqueeze([-2, -1]) * inverted.mT
    )


def log_determinant(a: Value) -> tuple[Value, Value]:
    pivots, inverted = _of_pivots(a), inverse(a)
    magnitude = abs(pivots).log().sum(-1)
    return pivots.sign().prod(-1), custom_gradient_of_result(
        magnitude, [a], lambda y, g: g.unsqueeze([-2, -1]) * inverted.mT
    )


def cholesky(a: Value) -> Value:
    """Column by column. It reads the lower triangle, and gives NaNs if the matrix is not positive definite."""
    rows = _row_numbers(a)
    with a.builder.loop(core.dims(a)[-1], carry=[core.full_like(a, 0)]) as loop:
        (lower,), step = loop.carried, loop.index
        column = where(rows < step, 0, _column(a, step) - lower @ _row(lower, step).mT)
        loop.yield_(where(rows.mT == step, column / _row(column, step).sqrt(), lower))
    return loop.result()


def qr(a: Value, complete: bool) -> tuple[Value, Value]:
    """By Householder reflections. Each is kept as its unit normal, and Q is made from them in reverse."""
    height, width = core.dims(a)[-2:]
    rank, rows = smaller(height, width), _row_numbers(a)
    steps = smaller(at_least_one(height) - 1, width)  # the last row needs no reflection
    scale = largest_magnitude(a, (-2, -1))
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


def largest_magnitude(x: Value, axis: tuple[int, ...] | None) -> Value:
    """A divisor that keeps the squares of `x` in range. It is 1 where the largest magnitude is 0 or not finite."""
    top = stop_gradient(abs(x).max(axis, keepdims=True))
    return where((top > 0) & (top < math.inf), top, 1)


def eigen(a: Value) -> tuple[Value, Value]:
    """The ascending eigenvalues and the eigenvectors of the symmetric matrix whose lower triangle `a` has."""
    a = tril(a) + tril(a, k=-1).mT
    values, vectors = _jacobi(stop_gradient(a))
    order = argsort(values).unsqueeze(-2)
    # One tensor holds both, since the gradient of either needs the two.
    both = take_along_axis(op("Concat", values.unsqueeze(-2), vectors, axis=-2), order)

    def parts(both: Value) -> tuple[Value, Value]:
        return both[..., 0, :], core.shaped_like(both[..., 1:, :], a)

    def rule(y: Value, g: Value) -> Value:
        (values, vectors), (of_values, of_vectors) = parts(y), parts(g)
        on_diagonal = _row_numbers(a) == _row_numbers(a).mT
        turns, gaps = vectors.mT @ of_vectors, values.unsqueeze(-2) - values.unsqueeze(-1)
        turns = (turns - turns.mT) / 2
        # Equal eigenvalues give an infinite gradient, but only if the result depends on their vectors.
        inner = turns / where(on_diagonal | ((gaps == 0) & (turns == 0)), 1, gaps)
        return vectors @ where(on_diagonal, of_values.unsqueeze(-1), inner) @ vectors.mT

    return parts(custom_gradient_of_result(both, [a], rule))


def _jacobi(a: Value) -> tuple[Value, Value]:
    """Jacobi's method. Round r rotates all pairs of axes whose sum is r modulo n, so n rounds make a sweep."""
    size, rows = core.dims(a)[-1], _row_numbers(a)
    line, scale = rows.ravel(), largest_magnitude(a, (-2, -1))
    on_diagonal, tolerance = rows == line, float(np.finfo(a.dtype).eps) / 4

    def unfinished(a: Value) -> Value:
        return (abs(where(on_diagonal, 0, a)) > tolerance).any()

    start = a / scale
    carried = [start, core.shaped_like(identity(a, size, size), a)]
    with a.builder.loop(_MAX_SWEEPS * size, while_=unfinished(start), carry=carried) as loop:
        rest, vectors = loop.carried
        partners = (loop.index - line) % size
        paired = (rows == partners) & ~on_diagonal
        diagonal, coupling = where(on_diagonal, rest, 0).sum(-2), where(paired, rest + rest.mT, 0).sum(-2)
        gap = op("Gather", diagonal, partners, axis=-1) - diagonal
        side = where(gap == 0, (partners - line).astype(a.dtype), gap).sign()
        tangent = where(abs(coupling) > tolerance, side * coupling / (abs(gap) + (gap**2 + coupling**2).sqrt()), 0)
        cosine = ((1 + tangent**2) ** -0.5).unsqueeze(-2)

        def rotated(x: Value) -> Value:
            return cosine * (x - tangent.unsqueeze(-2) * op("Gather", x, partners, axis=-1))

        rest = where(paired, 0, rotated(rotated(rest).mT))
        loop.yield_(rest, rotated(vectors), while_=unfinished(rest))
    rest, vectors = loop.results()
    invalid = (a - a).sum((-2, -1), keepdims=True)  # NaN for a matrix that is not finite, and else 0
    values = where(on_diagonal, rest, 0).sum(-2, keepdims=True) * scale + invalid
    return values.squeeze(-2), vectors / op("ReduceL2", vectors, [-2]) + invalid


def singular(a: Value) -> tuple[Value, Value, Value]:
    """The descending singular values, with their left and right vectors as columns.

    They come from the eigenvalues ±s of [[0, aᵀ], [a, 0]], since aᵀa would lose half of the digits. The vectors are
    not of unit length, and those of a singular value 0 are not orthogonal.
    """
    height, width = core.dims(a)[-2:]
    values, vectors = eigen(a.pad([(width, 0), (0, height)], axes=[-2, -1]))
    rank = smaller(height, width)
    largest = height + width - 1 - core.arange(a._graph, rank)
    vectors = op("Gather", vectors, largest, axis=-1)
    parts = [
        op("Gather", vectors, start + core.arange(a._graph, n), axis=-2) for start, n in ((width, height), (0, width))
    ]
    return abs(op("Gather", values, largest, axis=-1)), parts[0], parts[1]
