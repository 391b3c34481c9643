"""The Array API's linear algebra extension, on stacks of matrices in the last two axes.

A matrix that has no inverse or no Cholesky factor gives NaNs, since a graph cannot raise.
"""

from __future__ import annotations

import math
import typing
from numbers import Integral, Real
from typing import Literal, NamedTuple

from numpy.typing import DTypeLike

from builder._autodiff.custom import custom_gradient_of_result
from builder._ir.array import core, shapes
from builder._ir.array.core import op, stop_gradient, widened
from builder._ir.array.elementwise import where
from builder._ir.array.reductions import floating
from builder._ir.value import Axes, Operand, Value
from builder.xp import _factorizations, _spectra, _statistics
from builder.xp._calls import array_function, as_value, fail, operands, smaller
from builder.xp._dtypes import finfo
from builder.xp._manipulation import roll
from builder.xp._products import matched, matmul, matrix_transpose, tensordot, vecdot
from verify._exports import FLOAT32

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "matmul", "matrix_norm", "matrix_power",
    "matrix_rank", "matrix_transpose", "outer", "pinv", "qr", "slogdet", "solve", "svd", "svdvals", "tensordot",
    "trace", "vecdot", "vector_norm",
]  # fmt: skip


class Eigh(NamedTuple):
    eigenvalues: Value
    eigenvectors: Value


class QR(NamedTuple):
    Q: Value
    R: Value


class Slogdet(NamedTuple):
    sign: Value
    logabsdet: Value


class SVD(NamedTuple):
    U: Value
    S: Value
    Vh: Value


def _matrices(x: Value, *, square: bool = False) -> Value:
    """`x` in float32 or float64."""
    if x.ndim < 2:
        fail(f"{x.name!r} is {x._type}. Give a matrix, or a stack of them.")
    x = widened(floating(x))
    return matched(x, -1, x, -2) if square else x


def _like(x: Value, *results: Value) -> list[Value]:
    return [y.astype(floating(x).dtype) for y in results]


@array_function
def vector_norm(x: Value, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Value:
    """Computes the `ord`-norm over `axis`, by default over all axes, without overflow. Its gradient at 0 is 0."""
    if not isinstance(ord, Real):
        fail(f"ord is {ord!r}. Give a number, or use matrix_norm.")
    sizes = abs(widened(floating(x)))
    if ord in (0, 1):
        norm = (sizes if ord else sizes.astype(bool).astype(sizes.dtype)).sum(axis, keepdims=keepdims)
    elif ord == math.inf:
        norm = sizes.max(axis, keepdims=keepdims).clip(0)  # that of no elements is 0
    elif ord == -math.inf:
        norm = sizes.min(axis, keepdims=keepdims)
    else:
        top = stop_gradient(sizes.max(axis, keepdims=True) if ord > 0 else sizes.min(axis, keepdims=True))
        scale = where((top > 0) & (top < math.inf), top, 1)
        # Powers of the signed elements keep their second derivative at 0.
        total = (((widened(floating(x)) if ord % 2 == 0 else sizes) / scale) ** ord).sum(axis, keepdims=True)
        root = where(total == 0, 1, total) ** (1 / ord)
        norm = where(total == 0, 0 if ord > 0 else math.inf, root * scale)
        norm = norm if keepdims else norm.squeeze(range(x.ndim) if axis is None else axis)
    return _like(x, norm)[0]


@array_function
def matrix_norm(x: Value, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro") -> Value:
    """Computes a norm of each matrix. `ord` is "fro", "nuc", or plus or minus 1, 2 or inf."""
    a = _matrices(x)
    if ord in ("fro", None):
        norm = vector_norm(a, axis=(-2, -1))
    elif ord in ("nuc", 2, -2):
        norm = vector_norm(svdvals(a), axis=-1, ord=1 if ord == "nuc" else ord * math.inf)
    elif isinstance(ord, Real) and abs(ord) in (1, math.inf):
        norm = vector_norm(abs(a).sum(-2 if abs(ord) == 1 else -1), axis=-1, ord=ord * math.inf)
    else:
        fail(f'ord is {ord!r}. Give "fro", "nuc", or plus or minus 1, 2 or inf.')
    return _like(x, norm.unsqueeze([-2, -1]) if keepdims else norm)[0]


@array_function
def cross(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Value:
    """Computes the cross products of the vectors of 3 elements along `axis`. The other axes broadcast."""
    a, b = (shapes.move_axis(x, axis, -1) for x in operands(x1, x2))
    a, b = (matched(x, -1, a.builder.zeros(3), 0) for x in (a, b))
    return shapes.move_axis(roll(a * roll(b, -1, axis=-1) - roll(a, -1, axis=-1) * b, -1, axis=-1), -1, axis)


@array_function
def outer(x1: Operand, x2: Operand, /) -> Value:
    """Computes the outer product of two vectors."""
    a, b = operands(x1, x2)
    if (a.ndim, b.ndim) != (1, 1):
        fail(f"outer got {a._type} and {b._type}. Give two vectors.")
    return a.unsqueeze(1) * b


@array_function
def diagonal(x: Value, /, *, offset: int = 0) -> Value:
    """Gives the diagonal of each matrix that lies `offset` above the main one."""
    _matrices(x)
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    *batch, height, width = core.dims(x)
    places = core.arange(x._graph, smaller(height, width)) * (width + 1)
    return op("Gather", x.reshape([*batch, height * width]), places, axis=-1)


@array_function
def trace(x: Value, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Value:
    """Sums the diagonal of each matrix that lies `offset` above the main one."""
    return _statistics.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


@array_function
def matrix_power(x: Value, n: int, /) -> Value:
    """Raises each matrix to the integer power `n`."""
    if not isinstance(n, Integral):
        fail(f"the power is {n!r:.80}. Give an int.")
    size = core.dims(_matrices(x, square=True))[-1]
    if n == 0:
        return _factorizations.identity(x, size, size)
    power = base = inv(x) if n < 0 else +x
    for digit in f"{abs(n):b}"[1:]:
        power = matmul(matmul(power, power), base) if digit == "1" else matmul(power, power)
    return power


@array_function
def inv(x: Value, /) -> Value:
    """Inverts each matrix."""
    return _like(x, _factorizations.inverse(_matrices(x, square=True)))[0]


@array_function
def solve(x1: Operand, x2: Operand, /) -> Value:
    """Solves `x1 @ y = x2` for `y`. `x2` is one vector, or a stack of matrices."""
    first, second = operands(x1, x2)
    a = _matrices(first, square=True)
    b = matched(_matrices(second.unsqueeze(1) if second.ndim == 1 else second), -2, a, -1)
    batch = core.dims(a.sum((-2, -1)) + b.sum((-2, -1)))
    y = _factorizations.solve(*(x.expand([*batch, *core.dims(x)[-2:]]) for x in (a, b)))
    return _like(first, y.squeeze(-1) if second.ndim == 1 else y)[0]


@array_function
def det(x: Value, /) -> Value:
    """Computes the determinant of each matrix. In float64 its gradient at a singular matrix is NaN."""
    a = _matrices(x, square=True)
    return _like(x, op("Det", a) if a.dtype == FLOAT32 else _factorizations.determinant(a))[0]


@array_function
def slogdet(x: Value, /) -> Slogdet:
    """Computes the `sign` of each determinant, and `logabsdet`, the logarithm of its magnitude."""
    return Slogdet(*_like(x, *_factorizations.log_determinant(_matrices(x, square=True))))


@array_function
def cholesky(x: Value, /, *, upper: bool = False) -> Value:
    """Finds the lower triangular `L` with `L @ L.mT = x`, or with `upper` its transpose, from that triangle."""
    a = _matrices(x, square=True)
    return _like(x, _factorizations.cholesky(a.mT).mT if upper else _factorizations.cholesky(a))[0]


@array_function
def qr(x: Value, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QR:
    """Factors each matrix into `Q`, with orthonormal columns, and the upper triangular `R`."""
    if mode not in ("reduced", "complete"):
        fail(f'the mode is {mode!r}. Give "reduced" or "complete".')
    return QR(*_like(x, *_factorizations.qr(_matrices(x), mode == "complete")))


@array_function
def eigh(x: Value, /) -> Eigh:
    """Finds the ascending `eigenvalues` and the `eigenvectors` of symmetric matrices, from their lower triangles."""
    return Eigh(*_like(x, *_spectra.eigen(_matrices(x, square=True))))


def eigvalsh(x: Value, /) -> Value:
    """Finds the ascending eigenvalues of symmetric matrices, from their lower triangles."""
    return eigh(x).eigenvalues


@array_function
def svdvals(x: Value, /) -> Value:
    """Finds the singular values of each matrix, in descending order."""
    return _like(x, _spectra.singular(_matrices(x))[0])[0]


@array_function
def svd(x: Value, /, *, full_matrices: bool = True) -> SVD:
    """Factors each matrix into `U`, the descending singular values `S`, and `Vh`."""
    values, *sides = _spectra.singular(_matrices(x))
    left, right = (
        _factorizations.orthonormal(vectors, complete=True) if full_matrices else vectors for vectors in sides
    )
    return SVD(*_like(x, left, values, right.mT))


def _significant(x: Value, values: Value, rtol: Operand | None) -> Value:
    """Which singular values of `x` exceed `rtol` times the largest."""
    if rtol is None:
        rtol = op("Max", x.length(-2), x.length(-1)).astype(values.dtype) * float(finfo(values).eps)
    return values > as_value(x._graph, rtol, values.dtype).astype(values.dtype).unsqueeze(-1) * values[..., :1]


@array_function
def matrix_rank(x: Value, /, *, rtol: Operand | None = None) -> Value:
    """Counts the singular values above `rtol` times the largest. By default `rtol` is `max(M, N) * eps`."""
    return _significant(x, svdvals(_matrices(x)), rtol).sum(-1)


@array_function
def pinv(x: Value, /, *, rtol: Operand | None = None) -> Value:
    """Computes the pseudo-inverse, from the singular values that `matrix_rank` counts. Its gradient keeps that rank."""
    a = _matrices(x)
    u, s, vh = svd(stop_gradient(a), full_matrices=False)
    inverse = (vh.mT * where(_significant(a, s, rtol), 1 / s, 0).unsqueeze(-2)) @ u.mT

    def rule(y: Value, g: Value) -> Value:
        left, right = g.mT @ y @ y.mT, y.mT @ y @ g.mT
        return left - a @ (y @ left) + right - right @ y @ a - y.mT @ g @ y.mT

    return _like(x, custom_gradient_of_result(inverse, [a], rule))[0]


if not typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        hints = dict.fromkeys(["eig", "eigvals"], " Its results are complex. For a symmetric matrix use eigh.")
        hints["norm"] = " Use vector_norm or matrix_norm."
        raise AttributeError(f"builder.xp.linalg has no {name!r}.{hints.get(name, '')}")
