"""The layers that change a shape: Flatten, Unflatten, Upsample and PixelShuffle."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.literals import lift
from builder._ir.value import Value
from builder._util.arguments import check_int
from builder.nn._layer import WeightlessLayer
from verify._exports import FLOAT32, INT64

# Each mode's name in ONNX, and the number of spatial axes that it is for.
_MODES = {
    "nearest": ("nearest", None),
    "linear": ("linear", None),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
}


class Flatten(WeightlessLayer):
    """Joins the axes from `start_dim` to `end_dim` into one.

    Example:
        >>> nn.Flatten()(Builder().input("x", "float32", ["N", 3, 4, 4])).shape
        ('N', 48)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._axes = start_dim, end_dim

    def _forward(self, x: Value) -> Value:
        (start, end), sizes = (core.normal_axis(x, axis) for axis in self._axes), core.dims(x)
        if start > end:
            self._fail(f"has start_dim={start} after end_dim={end} of {x._type}. Swap them")
        if (start, end) == (1, x.ndim - 1):
            return op("Flatten", x)
        return x.reshape(*sizes[:start], math.prod(sizes[start : end + 1]), *sizes[end + 1 :])


class Unflatten(WeightlessLayer):
    """Splits the axis `dim` into axes of the sizes `unflattened_size`, of which one may be -1.

    Example:
        >>> nn.Unflatten(1, (3, -1))(Builder().input("x", "float32", ["N", 12])).shape
        ('N', 3, 4)
    """

    def __init__(self, dim: int, unflattened_size: Sequence[int], *, name: str | None = None) -> None:
        super().__init__(name=name)
        if not isinstance(unflattened_size, Sequence) or list(unflattened_size).count(-1) > 1:
            self._fail(f"has unflattened_size={unflattened_size!r}. Give a tuple of sizes, with at most one -1")
        self._axis = dim
        self._sizes = [size if size == -1 else check_int("unflattened_size", size) for size in unflattened_size]

    def _forward(self, x: Value) -> Value:
        axis, sizes = core.normal_axis(x, self._axis), core.dims(x)
        parts = [sizes[axis] // -math.prod(self._sizes) if size == -1 else size for size in self._sizes]
        return x.reshape(*sizes[:axis], *parts, *sizes[axis + 1 :])


class PixelShuffle(WeightlessLayer):
    """Turns `[batch, channels * r * r, height, width]` into `[batch, channels, height * r, width * r]`.

    Args:
        upscale_factor: `r`.

    Example:
        >>> nn.PixelShuffle(2)(Builder().input("x", "float32", ["N", 12, 4, 4])).shape
        ('N', 3, 8, 8)
    """

    def __init__(self, upscale_factor: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._factor = check_int("upscale_factor", upscale_factor)

    def _forward(self, x: Value) -> Value:
        return op("DepthToSpace", x, blocksize=self._factor, mode="CRD")


class Upsample(WeightlessLayer):
    """Resizes the spatial axes of `[batch, channels, *spatial]`, up or down.

    Args:
        size: The new sizes: one int for all spatial axes, or one for each.
        scale_factor: In place of `size`, what the sizes are multiplied by. The products are rounded down.
        mode: How to interpolate. "linear" serves any number of axes.
        align_corners: Whether the first and last elements keep their places. Not for "nearest".

    Example:
        >>> nn.Upsample(scale_factor=2)(Builder().input("x", "float32", ["N", 3, 4, 4])).shape
        ('N', 3, 8, 8)
    """

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: Literal["nearest", "linear", "bilinear", "trilinear", "bicubic"] = "nearest",
        align_corners: bool | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if (size is None) == (scale_factor is None):
            self._fail("needs one of size= and scale_factor=. Give exactly one")
        if mode not in _MODES:
            self._fail(f"has mode={mode!r}. Choose one of {list(_MODES)}")
        if mode == "nearest" and align_corners is not None:
            self._fail("has align_corners=, which means nothing for 'nearest'. Leave it out")
        self._size, self._factor, self._mode, self._align_corners = size, scale_factor, mode, align_corners

    def _forward(self, x: Value) -> Value:
        rank, (mode, wanted) = self._spatial_rank(x), _MODES[self._mode]
        if wanted not in (None, rank):
            self._fail(f"has mode={self._mode!r}, which is for {wanted} spatial axes, not {x._type}. Use 'linear'")
        old = core.dims(x)[2:]
        if self._size is None:
            factors = self._factors(rank)
            sizes = [_scaled(x, size, factor) for size, factor in zip(old, factors, strict=True)]
        else:
            sizes = self._per_axis("size", self._size, rank)
            factors = [
                new / size if isinstance(size, int) and size else math.nan for new, size in zip(sizes, old, strict=True)
            ]
        is_whole = all(float(factor).is_integer() for factor in factors)
        if mode == "nearest" and not is_whole:
            return self._nearest(x, sizes, factors)
        if mode == "nearest":
            attrs = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        else:
            attrs = {"coordinate_transformation_mode": "align_corners" if self._align_corners else "half_pixel"}
        if is_whole:
            return op("Resize", x, None, np.array([1, 1, *factors], FLOAT32), mode=mode, **attrs)
        if self._size is not None or self._align_corners:
            return op("Resize", x, None, None, [*core.dims(x)[:2], *sizes], mode=mode, **attrs)
        for axis, (size, factor) in enumerate(zip(sizes, factors, strict=True), 2):
            x = _interpolate(x, axis, size, factor, mode)
        return x

    def _factors(self, rank: int) -> list[float]:
        factors: Any = self._factor if isinstance(self._factor, Sequence) else [self._factor] * rank
        if len(factors) != rank or not all(
            isinstance(factor, Real) and 0 < float(factor) < math.inf for factor in factors
        ):
            self._fail(f"has scale_factor={self._factor!r}. Give one number above 0, or one for each of {rank} axes")
        return [float(factor) for factor in factors]

    def _nearest(self, x: Value, sizes: Sequence[Any], factors: Sequence[float]) -> Value:
        """Picks the elements with PyTorch's float32 arithmetic. Resize rounds otherwise at some positions."""
        graph = x._graph
        for axis, (size, factor) in enumerate(zip(sizes, factors, strict=True), 2):
            length = core.length(x, axis)
            step = 1 / factor if self._size is None else length.astype(FLOAT32) / size
            positions = (_positions(x, size).astype(FLOAT32) * lift(graph, step, FLOAT32)).astype(INT64)
            x = op("Gather", x, op("Min", positions, length - 1), axis=axis)
        return x


def _scaled(x: Value, size: Any, factor: float) -> Any:
    """`floor(size * factor)`, as an int, a symbolic size or a value."""
    if isinstance(size, int):
        return math.floor(size * factor)
    numerator, denominator = factor.as_integer_ratio()
    if denominator <= 2**10:
        return size * numerator // denominator
    return (lift(x._graph, size, INT64).astype("float64") * factor).astype(INT64)


def _positions(x: Value, size: Any) -> Value:
    return x._graph.emit("Range", [0, size, 1], {})[0]


def _interpolate(x: Value, axis: int, size: Any, factor: float, mode: str) -> Value:
    """Resizes one axis by a fractional factor. Resize rounds the size in float32."""
    wide, last = core.widened(x), core.length(x, axis) - 1
    step = lift(x._graph, 1 / factor, wide.dtype)
    if mode == "linear":  # as in PyTorch, an axis that keeps its size is copied
        step = where(last + 1 == size, 1, step)
    places = (_positions(x, size).astype(wide.dtype) + 0.5) * step - 0.5
    below = op("Floor", places)
    terms = []
    for offset in (0, 1) if mode == "linear" else (-1, 0, 1, 2):
        d = abs(places - below - offset)
        near, far = (1.25 * d - 2.25) * d * d + 1, ((-0.75 * d + 3.75) * d - 6) * d + 3  # Keys' kernel, a = -0.75
        weight = 1 - d if mode == "linear" else near if offset in (0, 1) else far
        taps = op("Gather", wide, op("Min", op("Max", below.astype(INT64) + offset, 0), last), axis=axis)
        terms.append(taps * (weight.unsqueeze(list(range(1, x.ndim - axis))) if axis < x.ndim - 1 else weight))
    return sum(terms[1:], terms[0]).astype(x.dtype)
