"""Max and average pooling, by windows of a given size or to a given size of the result."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence

from builder._ir.array import core
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.dim import size_of
from builder._ir.literals import lift
from builder._ir.value import Value
from builder._util.arguments import check_int
from builder.nn._layer import WeightlessLayer
from verify._exports import INT64

PerAxis = int | Sequence[int]


class _Pool(WeightlessLayer):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None,
        padding: PerAxis,
        dilation: PerAxis,
        ceil_mode: bool,
        name: str | None,
    ) -> None:
        super().__init__(name=name)
        self._kernel_size, self._stride = kernel_size, kernel_size if stride is None else stride
        self._padding, self._dilation, self._ceil_mode = padding, dilation, ceil_mode

    def _windows(self, x: Value) -> tuple[list[int], ...]:
        """Returns the kernel, strides, dilations, and the padding before and after each spatial axis."""
        rank = self._spatial_rank(x)
        kernel, strides = (
            self._per_axis("kernel_size", self._kernel_size, rank),
            self._per_axis("stride", self._stride, rank),
        )
        dilations, pads = (
            self._per_axis("dilation", self._dilation, rank),
            self._per_axis("padding", self._padding, rank, 0),
        )
        if any(2 * pad > size for pad, size in zip(pads, kernel, strict=True)):
            self._fail(f"has padding={self._padding}. Give at most half of kernel_size={self._kernel_size}")
        # With this much padding at the end, rounding down gives the windows of PyTorch's ceil_mode for any size.
        # Runtimes disagree about ONNX's own ceil_mode.
        ends = [min(p + s - 1, (k - 1) * d) for k, s, d, p in zip(kernel, strides, dilations, pads, strict=True)]
        return kernel, strides, dilations, pads, ends if self._ceil_mode else pads


class MaxPool(_Pool):
    """Takes the largest element of each window of `[batch, channels, *spatial]`, over all the spatial axes.

    Args:
        kernel_size: One int for all spatial axes, or one for each, as for `stride`, `padding` and `dilation`.
        stride: The distance between windows. By default `kernel_size`.
        padding: How far the windows reach past both ends of an axis.
        dilation: The distance between the elements of a window.
        ceil_mode: Whether to keep a last window that is not full.

    Example:
        >>> nn.MaxPool(2)(Builder().input("x", "float32", ["N", 3, 8, 8])).shape
        ('N', 3, 4, 4)
    """

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        *,
        ceil_mode: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode, name)

    def _forward(self, x: Value) -> Value:
        kernel, strides, dilations, starts, ends = self._windows(x)
        pads = starts + ends
        if any(end >= size for end, size in zip(ends, kernel, strict=True)):  # which onnxruntime's MaxPool refuses
            x, pads = op("Pad", x, pads, -math.inf, list(range(2, x.ndim))), [0] * len(pads)
        return x.max_pool(kernel, strides=strides, pads=pads, dilations=dilations if max(dilations) > 1 else None)


class AvgPool(_Pool):
    """Takes the mean of each window of `[batch, channels, *spatial]`, over all the spatial axes.

    Args:
        count_include_pad: Whether the padding counts as zeros in the mean, rather than not at all.

    The other arguments are as for `MaxPool`.

    Example:
        >>> nn.AvgPool(3, 2, 1)(Builder().input("x", "float32", ["N", 3, 8, 8])).shape
        ('N', 3, 4, 4)
    """

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        *,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, 1, ceil_mode, name)
        self._counts_padding = count_include_pad

    def _forward(self, x: Value) -> Value:
        kernel, strides, _, starts, ends = self._windows(x)
        counts_padding = bool(self._counts_padding and any(starts))
        if counts_padding and starts != ends:  # the padding counts, but what ceil_mode adds to it does not
            x, counts_padding = op("Pad", x, starts * 2, None, list(range(2, x.ndim))), False
            starts, ends = [0] * len(starts), [end - start for start, end in zip(starts, ends, strict=True)]
        return x.avg_pool(kernel, strides=strides, pads=starts + ends, count_include_pad=int(counts_padding))


class _AdaptivePool(WeightlessLayer):
    def __init__(self, output_size: int | Sequence[int | None], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._output_size = output_size

    def _targets(self, x: Value) -> dict[int, int]:
        """Maps each axis whose size changes to its new size, the last axis first."""
        rank, given = self._spatial_rank(x), self._output_size
        sizes = given if isinstance(given, Sequence) else [given] * rank
        if len(sizes) != rank:
            self._fail(f"has output_size={given}, but its input has {rank} spatial axes. Give one int, or {rank}")
        targets = {axis: check_int("output_size", size) for axis, size in enumerate(sizes, 2) if size is not None}
        return {axis: size for axis, size in reversed(targets.items()) if size_of(core.dims(x)[axis]) != size}

    def _forward(self, x: Value) -> Value:
        targets, y = self._targets(x), widened(x)
        for axis, size in targets.items():
            y = self._reduce(*_windows(y, axis, size), axis + 1)
        return y.astype(x.dtype)

    @abstractmethod
    def _reduce(self, windows: Value, inside: Value | None, axis: int) -> Value:
        """Reduces `axis` of the results of `_windows`."""


class AdaptiveAvgPool(_AdaptivePool):
    """Averages `[batch, channels, *spatial]` to given spatial sizes, whatever those of the input.

    Of `n` elements and `size` windows, window `i` reaches from `floor(i * n / size)` to `ceil((i + 1) * n / size)`.

    Args:
        output_size: One int for all spatial axes, or one for each. None keeps the size of an axis.

    Example:
        >>> nn.AdaptiveAvgPool(1)(Builder().input("x", "float32", ["N", 3, "H", "W"])).shape
        ('N', 3, 1, 1)
    """

    def _forward(self, x: Value) -> Value:
        targets = self._targets(x)
        return x.mean(sorted(targets), keepdims=True) if set(targets.values()) == {1} else super()._forward(x)

    def _reduce(self, windows: Value, inside: Value | None, axis: int) -> Value:
        if inside is None:
            return windows.mean(axis)
        return where(inside, windows, 0).sum(axis) / inside.astype(windows.dtype).sum(1)


class AdaptiveMaxPool(_AdaptivePool):
    """Like `AdaptiveAvgPool`, with the largest element of each window.

    Example:
        >>> nn.AdaptiveMaxPool((2, None))(Builder().input("x", "float32", ["N", 3, "H", "W"])).shape
        ('N', 3, 2, 'W')
    """

    def _reduce(self, windows: Value, inside: Value | None, axis: int) -> Value:
        # By position, so that the first of equal elements gets the whole gradient, as in MaxPool.
        first = where(op("IsNaN", windows), math.inf, windows).argmax(axis, keepdims=True)
        return op("GatherElements", windows, first, axis=axis).squeeze(axis)


def _windows(x: Value, axis: int, size: int) -> tuple[Value, Value | None]:
    """Splits `axis` into `size` windows and their elements. Also returns which elements count, if not all do.

    A window that is shorter than others repeats its last element.
    """
    graph, sizes = x._graph, core.dims(x)
    length = sizes[axis]
    if size == 1:
        return x.unsqueeze(axis), None
    if isinstance(length, int) and length % size == 0:
        return x.reshape(*sizes[:axis], size, length // size, *sizes[axis + 1 :]), None
    places, count = core.arange(graph, size).unsqueeze(1), lift(graph, length, INT64)
    starts, ends = places * count // size, ((places + 1) * count + (size - 1)) // size
    positions = starts + core.arange(graph, length // size + 2)
    windows = op("Gather", x, where(positions < ends, positions, ends - 1), axis=axis)
    return windows, (positions < ends).unsqueeze(
        list(range(2, x.ndim - axis + 1))
    ) if axis < x.ndim - 1 else positions < ends
