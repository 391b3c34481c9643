"""A convolution along one axis as three matrices, by Winograd's minimal filtering.

Two outputs of a filter with `r` taps take `r + 1` products instead of `2 * r`. A stride splits the taps into phases,
each of which is such a filter on its own subset of the input, and a long filter is the sum of short ones.

A tile has at most two outputs, since each then takes only products of inputs in its own receptive field. In a larger
tile the other inputs cancel only up to rounding, which turns an exact zero into noise and lets a fill value leak out.
"""

import math
from collections.abc import Iterator

import numpy as np
from attrs import frozen

from verify._exports import Array, Window

# For two outputs, by the number of taps: the matrices for the inputs, the taps and the outputs. Those for the inputs
# hold powers of two, so that equal inputs give equal outputs, and halve each sum, so that none overflows.
_PAIRS = {
    1: ([[1, 0], [0, 1]], [[1], [1]], [[1, 0], [0, 1]]),
    2: ([[0.5, -0.5, 0], [0, 1, 0], [0, -0.5, 0.5]], [[2, 0], [1, 1], [0, 2]], [[1, 1, 0], [0, 1, 1]]),
    3: (
        [[0.5, 0, -0.5, 0], [0, 0.5, 0.5, 0], [0, -0.5, 0.5, 0], [0, -0.5, 0, 0.5]],
        [[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]],
        [[1, 1, 1, 0], [0, 1, -1, 1]],
    ),
}
_MAX_TAPS = max(_PAIRS)


@frozen(eq=False)
class Tiling:
    """In each tile, y = outputs @ ((taps @ w) * (inputs @ x)), where the product is one for each point."""

    inputs: Array  # [point, tile, input position]
    taps: Array  # [point, tap]
    outputs: Array  # [output position, point, tile]

    @property
    def points(self) -> int:
        return len(self.taps)

    @property
    def tiles(self) -> int:
        return int(self.inputs.shape[1])


def tilings(window: Window, size: int, in_pairs: bool = True) -> Iterator[Tiling]:
    """Tiles of one output, which take the convolution's own products, and tiles of two if those take fewer."""
    phases: dict[int, list[int]] = {}
    for tap in range(window.kernel):
        phases.setdefault(tap * window.dilation % window.stride, []).append(tap)
    runs = [taps[first : first + _MAX_TAPS] for taps in phases.values() for first in range(0, len(taps), _MAX_TAPS)]
    yield _tiling(window, size, runs, 1)
    if in_pairs and len(runs) < window.kernel:
        yield _tiling(window, size, runs, 2)


def _tiling(window: Window, size: int, runs: list[list[int]], length: int) -> Tiling:
    count = window.count(size)
    spacing = window.dilation // math.gcd(window.dilation, window.stride)  # of the outputs that share inputs
    firsts = np.array([first for first in range(count) if first // spacing % length == 0])
    parts = []
    for taps in runs:
        inputs, filters, outputs = tile_matrices(length, len(taps))
        steps = firsts[:, None] + spacing * np.arange(len(inputs))  # [tile, step]
        reads = steps * window.stride + taps[0] * window.dilation - window.begin
        parts.append(
            (
                np.einsum("ps,tsi->pti", inputs, reads[..., None] == np.arange(size)),
                filters @ np.eye(window.kernel)[taps],
                np.einsum("op,toi->pit", outputs, steps[:, :length, None] == np.arange(count)),
            )
        )
    inputs, filters, outputs = map(np.concatenate, zip(*parts, strict=True))
    return Tiling(inputs, filters, outputs.swapaxes(0, 1))


def tile_matrices(outputs: int, taps: int) -> list[Array]:
    """The matrices for the inputs, the taps and the outputs of one tile."""
    if outputs == 1:
        return [np.eye(taps), np.eye(taps), np.ones((1, taps))]
    return [np.array(matrix, float) for matrix in _PAIRS[taps]]
