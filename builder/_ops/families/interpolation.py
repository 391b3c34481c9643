"""Reading an image between its pixels, in ops that are differentiable in both the image and the position.

Positions are floats that count pixels. Along each axis a position has a few taps, and a sample is the weighted sum
over the corners that they span.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.value import Value

_CUBIC_A = -0.75


class Tap(NamedTuple):
    pixel: Value  # a whole number, though a float
    weight: Value


def linear_taps(position: Value) -> list[Tap]:
    low = position.floor()
    fraction = position - low
    return [Tap(low, 1 - fraction), Tap(low + 1, fraction)]


def cubic_taps(position: Value) -> list[Tap]:
    """Keys's kernel. With t the distance from a tap, and s = 1 - t, it is factored so that its zeros are exact."""
    (low, s), (high, t) = linear_taps(position)
    inner = [near * (1 + far - (_CUBIC_A + 2) * far * far) for near, far in ((s, t), (t, s))]
    outer = _CUBIC_A * s * t
    return [Tap(low - 1, outer * s), Tap(low, inner[0]), Tap(high, inner[1]), Tap(high + 1, outer * t)]


def clamp(position: Value, last: Any) -> Value:
    """Within 0 and `last`, even if it was NaN. As in PyTorch, the slope at either end is zero."""
    return where(position > 0, where(position < last, position, last), 0)


def corners(x: Value, images: Value, taps: Sequence[Sequence[Tap]], *, zeros: bool) -> Iterator[Value]:
    """Each corner's pixels of `x` [N, C, *sizes], times its weight, with the channels last.

    `images` index the batch, and broadcast with the taps of each axis. Beyond the edge lie zeros, or its copies.
    """
    rank, margin = len(taps), int(zeros)
    x = x.transpose(0, *range(2, x.ndim), 1)
    x = x.pad([margin] * 2 * rank, axes=range(1, rank + 1)) if zeros else x
    sizes = core.dims(x)[1:-1]
    pixels = x.flatten(rank + 1)
    indexed = [
        [(clamp(tap.pixel + margin, size - 1).astype("int64"), tap.weight.astype(x.dtype)) for tap in along]
        for along, size in zip(taps, sizes, strict=True)
    ]
    for corner in itertools.product(*indexed):
        row = images
        for (index, _), size in zip(corner, sizes, strict=True):
            row = row * size + index
        weight = reduce(lambda a, b: a * b, (weight for _, weight in corner))
        yield op("Gather", pixels, row) * weight.unsqueeze(-1)


def interpolate(x: Value, images: Value, taps: Sequence[Sequence[Tap]], *, zeros: bool) -> Value:
    return reduce(lambda a, b: a + b, corners(x, images, taps, zeros=zeros))
