"""Winograd's 3 x 3 convolution with its transforms written as sums of slices, which one kernel computes.

As matrices they take two passes each way, and mostly multiply by zeros. Here each of a tile's 16 points is a tensor of
its own, [tiles * batch, channels], with a matrix product of its own.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import compress, product

import numpy as np

from builder._autodiff.custom import custom_gradient
from builder._cpu.winograd import tile_matrices
from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.dim import Dim
from builder._ir.value import Value
from verify._exports import FLOAT32, Array, Window

_HALVES, _TAPS, _OUTPUTS = tile_matrices(2, 3)
_INPUTS = 2 * _HALVES
_KERNEL = np.kron(_TAPS, _TAPS).astype(FLOAT32)  # [point, tap]


def fits(windows: Sequence[Window]) -> bool:
    return all(w.kernel == w.extent == 3 and w.stride == 1 and max(w.begin, w.end) <= 2 for w in windows)


def convolve(image: Value, w: Value, windows: Sequence[Window]) -> Value:
    """Convolves an image in HWNC order."""
    sizes, batch = core.dims(image)[:2], core.dims(image)[2]
    counts = [window.count(size) for window, size in zip(windows, sizes, strict=True)]

    def rule(g: Value) -> list[Value]:
        # The image's gradient is g convolved with the flipped kernel, and the kernel's gradient shares g's transform.
        points, flipped = _transform(g, _INPUTS, [2 - window.begin for window in windows], sizes), _KERNEL[:, ::-1]
        dx = _untransform([v @ u for v, u in zip(points, _kernels(w, flipped), strict=True)], sizes, batch)
        pairs = zip(points, _transform(image, _OUTPUTS.T, [0, 0], sizes), strict=True)
        sums = op("Concat", *(op("Gemm", v, x, transA=1) for v, x in pairs), axis=0).reshape(len(points), -1)
        return [dx, op("Gemm", sums, 4 * flipped, transA=1).reshape(w.shape)]

    points = _transform(image, _INPUTS, [window.begin for window in windows], counts)
    products = [op("Gemm", v, u, transB=1) for v, u in zip(points, _kernels(w, _KERNEL), strict=True)]
    return custom_gradient(w._graph, _untransform(products, counts, batch), [image, w], rule)


def _kernels(w: Value, matrix: Array) -> Sequence[Value]:
    """For each point, [filters, channels]."""
    return op("Gemm", matrix, w.flatten(2), transB=1).reshape(-1, w.shape[1]).split(int(w.shape[0]), 0)


def _transform(image: Value, signs: Array, begins: Sequence[int], counts: Sequence[int]) -> list[Value]:
    """Applies `signs / 2` to both axes of the tiles that give `counts` outputs. Halves keep sums from overflowing."""
    steps, spans = range(signs.shape[1]), [count + count % 2 - 1 for count in counts]
    pads = [(b, span + steps[-1] - b - size) for b, span, size in zip(begins, spans, core.dims(image), strict=False)]
    padded = image.pad(pads, axes=[0, 1])
    parts = [
        [op("Slice", padded, [i, j], [i + spans[0], j + spans[1]], [0, 1], [2, 2]) * 0.25 for j in steps] for i in steps
    ]
    return [point.flatten(3) for point in _both_axes(signs, parts)]


def _both_axes(signs: Array, grid: Sequence[Sequence[Value]]) -> list[Value]:
    """The entries of `signs @ grid @ signs.T`."""
    halfway = [[_signed_sum(row, column) for column in zip(*grid, strict=True)] for row in signs]
    return [_signed_sum(row, half) for half, row in product(halfway, signs)]


def _signed_sum(signs: Array, parts: Sequence[Value]) -> Value:
    added = reduce(Value.__add__, compress(parts, signs > 0))
    return reduce(Value.__sub__, compress(parts, signs < 0), added)


def _untransform(points: Sequence[Value], counts: Sequence[int], batch: int | Dim) -> Value:
    down, across = (-(-count // 2) for count in counts)
    channels = points[0].shape[1]
    points = [point.reshape(down, 1, across, 1, batch * channels) for point in points]
    a, b, c, d = _both_axes(_OUTPUTS, [points[k : k + len(_INPUTS)] for k in range(0, len(points), len(_INPUTS))])
    image = op("Concat", op("Concat", a, b, axis=3), op("Concat", c, d, axis=3), axis=1)
    return shapes.crop(image.reshape(2 * down, 2 * across, batch, channels), [0, 1], [0, 0], counts)
