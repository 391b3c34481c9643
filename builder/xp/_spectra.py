"""Eigenvalues and singular values, by Jacobi's rotations in a loop. Their gradients are formulas of the results.

Round r rotates all pairs of axes whose sum is r modulo n, so that n rounds make a sweep over all pairs.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from builder._autodiff.custom import custom_gradient_of_result
from builder._ir.array import core
from builder._ir.array.core import op, stop_gradient
from builder._ir.array.elementwise import where
from builder._ir.value import Value
from builder.xp._creation import tril
from builder.xp._factorizations import identity, largest_magnitude, orthonormal, qr, row_numbers
from builder.xp._manipulation import take_along_axis
from builder.xp._sorting import argsort

_MAX_SWEEPS = 60  # about 10 are needed


def eigen(a: Value) -> tuple[Value, Value]:
    """The ascending eigenvalues and the eigenvectors of the symmetric matrix whose lower triangle `a` has."""
    a = tril(a) + tril(a, k=-1).mT
    values, vectors = _diagonalize(stop_gradient(a))

    def parts(packed: Value) -> tuple[Value, Value]:
        return packed[..., :1, :], core.shaped_like(packed[..., 1:, :], a)

    def rule(y: Value, g: Value) -> Value:
        (values, vectors), (of_values, of_vectors) = parts(y), parts(g)
        inner = _turns(vectors, of_vectors) / _gaps(values - values.mT)
        return vectors @ where(_on_diagonal(a), of_values, inner) @ vectors.mT

    # One tensor holds both, since the gradient of either needs the two.
    packed = take_along_axis(op("Concat", values, vectors, axis=-2), argsort(values))
    values, vectors = parts(custom_gradient_of_result(packed, [a], rule))
    return _with_own_gradient(values, a, vectors, vectors), vectors


def singular(a: Value) -> tuple[Value, Value, Value]:
    """The descending singular values, and their left and right vectors as columns."""
    scale = largest_magnitude(a)
    # Two QR factorizations leave a square matrix of the smaller size.
    outer_left, upper = qr(stop_gradient(a) / scale, complete=False)
    outer_right, square = qr(upper.mT, complete=False)
    size = core.dims(square)[-1]
    columns, turned = _orthogonalize(square.mT.reshape([*core.dims(a)[:-2], size, size]))
    lengths = op("ReduceL2", columns, [-2])
    order = argsort(lengths, descending=True)
    left = outer_left @ orthonormal(take_along_axis(columns, order), complete=False)
    right = outer_right @ take_along_axis(turned, order)
    *batch, height, width = core.dims(a)

    def parts(packed: Value) -> list[Value]:
        pieces = zip(packed.split([1, height, width], -2), (1, height, width), strict=True)
        return [piece.reshape([*batch, rows, size]) for piece, rows in pieces]

    def rule(y: Value, g: Value) -> Value:
        (s, u, v), (of_s, of_u, of_v) = parts(y), parts(g)
        of_left, of_right = _turns(u, of_u), _turns(v, of_v)
        inner = (of_left + of_right) / _gaps(s - s.mT) + (of_left - of_right) / _gaps(s + s.mT)
        beside_u, beside_v = ((of - basis @ (basis.mT @ of)) / s for basis, of in ((u, of_u), (v, of_v)))
        return (u @ where(_on_diagonal(inner), of_s, inner) + beside_u) @ v.mT + u @ beside_v.mT

    packed = op("Concat", take_along_axis(lengths, order) * scale, left, right, axis=-2) + _invalid(a)
    values, left, right = parts(custom_gradient_of_result(packed, [a], rule))
    return _with_own_gradient(values, a, left, right), left, right


def _on_diagonal(a: Value) -> Value:
    return op("Equal", row_numbers(a), row_numbers(a).mT)


def _invalid(a: Value) -> Value:
    """NaN for each matrix that is not finite, and else 0."""
    return stop_gradient(a * 0).sum((-2, -1), keepdims=True)


def _turns(vectors: Value, cotangent: Value) -> Value:
    """How much the result depends on a rotation of each pair of `vectors`."""
    products = vectors.mT @ cotangent
    return (products - products.mT) / 2


def _gaps(gaps: Value) -> Value:
    """`gaps` as divisors. Between equal values they are 0, so that the vectors get no finite gradient."""
    return where(_on_diagonal(gaps), 1, gaps)


def _with_own_gradient(values: Value, a: Value, left: Value, right: Value) -> Value:
    """A row of values as a vector whose gradient divides by no gap, and so exists for equal values too."""
    return custom_gradient_of_result(values, [a], lambda _, g: (left * g) @ right.mT).squeeze(-2)


def _partners(a: Value, step: Value) -> Value:
    return op("Mod", step - row_numbers(a).ravel(), core.dims(a)[-2])


def _rotation(diagonal: Value, coupling: Value, partners: Value) -> Callable[[Value], Value]:
    """The rotation of columns that makes the `coupling` of each axis with its partner 0. All three are rows."""
    gap = op("Gather", diagonal, partners, axis=-1) - diagonal
    side = where(gap == 0, (partners - core.arange(gap._graph, partners.size)).astype(gap.dtype), gap).sign()
    tangent = where(coupling == 0, 0, 2 * side * coupling / (abs(gap) + (gap * gap + 4 * coupling * coupling).sqrt()))
    cosine = (1 + tangent * tangent) ** -0.5
    return lambda x: cosine * (x - tangent * op("Gather", x, partners, axis=-1))


def _diagonalize(a: Value) -> tuple[Value, Value]:
    """A row of the eigenvalues, and the eigenvectors."""
    size, scale, on_diagonal = core.dims(a)[-1], largest_magnitude(a), _on_diagonal(a)
    tolerance = float(np.finfo(a.dtype).eps) / 4

    def unfinished(a: Value) -> Value:
        return (abs(where(on_diagonal, 0, a)) > tolerance).any()

    start = [a / scale, core.shaped_like(identity(a, size, size), a)]
    with a.builder.loop(_MAX_SWEEPS * size, while_=unfinished(start[0]), carry=start) as loop:
        rest, vectors = loop.carried
        partners = _partners(a, loop.index)
        paired = (row_numbers(a) == partners) & ~on_diagonal
        diagonal = where(on_diagonal, rest, 0).sum(-2, keepdims=True)
        coupling = where(paired, rest + rest.mT, 0).sum(-2, keepdims=True) / 2
        rotated = _rotation(diagonal, where(abs(coupling) > tolerance, coupling, 0), partners)
        rest = where(paired, 0, rotated(rotated(rest).mT))
        loop.yield_(rest, rotated(vectors), while_=unfinished(rest))
    rest, vectors = loop.results()
    values = where(on_diagonal, rest, 0).sum(-2, keepdims=True) * scale
    return values + _invalid(a), vectors / op("ReduceL2", vectors, [-2]) + _invalid(a)


def _orthogonalize(a: Value) -> tuple[Value, Value]:
    """`a @ v` with orthogonal columns, and the orthogonal `v`. It stops after a sweep that finds nothing to rotate."""
    size, eps = core.dims(a)[-1], float(np.finfo(a.dtype).eps)
    start: list[Value | int] = [a, core.shaped_like(identity(a, size, size), a), 0]
    with a.builder.loop(_MAX_SWEEPS * size, while_=a.length(-1) > 1, carry=start) as loop:
        columns, vectors, quiet = loop.carried
        partners = _partners(a, loop.index)
        squares = (columns * columns).sum(-2, keepdims=True)
        coupling = (columns * op("Gather", columns, partners, axis=-1)).sum(-2, keepdims=True)
        noise = 4 * eps * (squares * op("Gather", squares, partners, axis=-1)).sqrt() + eps**2 / 16
        turning = (abs(coupling) > noise) & (partners != row_numbers(a).mT)
        rotated = _rotation(squares, where(turning, coupling, 0), partners)
        quiet = where(turning.any(), 0, quiet + 1)
        loop.yield_(rotated(columns), rotated(vectors), quiet, while_=quiet < size)
    columns, vectors, _ = loop.results()
    lengths = op("ReduceL2", vectors, [-2])  # these drift from 1 by rounding, and the columns with them
    return columns / lengths, vectors / lengths
