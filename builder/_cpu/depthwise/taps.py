"""A depthwise convolution as a sum over its taps, for generated kernels.

They read the slices in place, so the result and each of the two gradients take one pass over an image.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from builder._autodiff.custom import custom_gradient
from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.value import Value
from verify._exports import Array, Window


def convolve(image: Value, w: Value, windows: Sequence[Window]) -> Value:
    """Convolves an image in HWNC order."""
    counts = [window.count(size) for window, size in zip(windows, image.shape, strict=False)]
    padded = _pad(image, [(window.begin, window.end) for window in windows])
    corners = product(*(range(0, window.extent, window.dilation) for window in windows))
    seen = [_slice(padded, corner, counts, [window.stride for window in windows]) for corner in corners]
    weights = w.flatten(1).T  # [tap, channel]

    def rule(g: Value) -> list[Value]:
        sums = [(g * part).sum([0, 1, 2]).unsqueeze(0) for part in seen]
        return [_spread(g, weights, windows, image), op("Concat", *sums, axis=0).T.reshape(w.shape)]

    y = op("Sum", *(part * weights[tap : tap + 1] for tap, part in enumerate(seen)))
    return custom_gradient(y._graph, y, [image, w], rule)


def _spread(g: Value, weights: Value, windows: Sequence[Window], image: Value) -> Value:
    """The gradient of the image. Position `stride * i + phase` gets `g[i + shift]` times a tap, for a few shifts."""
    batch, channels = core.dims(image)[2:]
    down, across = windows
    lengths = [-(-int(size) // window.stride) for window, size in zip(windows, image.shape, strict=False)]
    rows, columns = map(_taps_by_shift, windows)
    pads = [
        (max(-min(shifts), 0), max(max(shifts) + length - int(count), 0))
        for shifts, length, count in zip((rows, columns), lengths, g.shape, strict=False)
    ]
    padded, table = _pad(g, pads), weights.pad([(0, 1)], axes=[0])
    terms = []
    for (row, first), (column, second) in product(rows.items(), columns.items()):
        part = _slice(padded, [row + pads[0][0], column + pads[1][0]], lengths, [1, 1])
        # A phase without a tap at this shift takes the table's last row, of zeros.
        taps = np.where((first[:, None] < 0) | (second < 0), -1, first[:, None] * across.kernel + second)
        if taps.size == 1:
            terms.append(part * weights[taps.item() : taps.item() + 1])
        else:
            terms.append(part.unsqueeze([1, 3]) * op("Gather", table, taps[:, None, :, None]))
    whole = op("Sum", *terms)
    if whole.ndim > image.ndim:
        whole = whole.reshape(lengths[0] * down.stride, lengths[1] * across.stride, batch, channels)
    return shapes.crop(whole, [0, 1], [0, 0], image.shape[:2])


def _taps_by_shift(window: Window) -> dict[int, Array]:
    """For each shift, the tap of each phase, or -1."""
    found: dict[int, Array] = {}
    for tap in range(window.kernel):
        steps, phase = divmod(tap * window.dilation - window.begin, window.stride)
        found.setdefault(-steps, np.full(window.stride, -1))[phase] = tap
    return found


def _pad(image: Value, pairs: Sequence[tuple[int, int]]) -> Value:
    return image.pad(pairs, axes=[0, 1]) if any(map(any, pairs)) else image


def _slice(image: Value, starts: Sequence[int], counts: Sequence[int], steps: Sequence[int]) -> Value:
    ends = [start + (count - 1) * step + 1 for start, count, step in zip(starts, counts, steps, strict=True)]
    return op("Slice", image, list(starts), ends, [0, 1], list(steps))
