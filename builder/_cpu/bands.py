"""A convolution of stride 1 in HWNC order, which runs with both of its gradients on onnxruntime's NCHWc kernel.

The kernel's gradient is a convolution too: of the input, with the cotangent as its kernel. It sums over bands of a
few rows, which take the place of the channels. A band of the cotangent stays in the cache while all taps read it.
"""

from collections.abc import Sequence

import numpy as np
from attrs import evolve

from builder._autodiff.custom import custom_gradient
from builder._cpu.nchwc import (
    block_size,
    emit,
    flipped,
    from_hwnc,
    kernel_from_blocks,
    kernel_in_blocks,
    swap_blocks,
    to_hwnc,
    window_attributes,
)
from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.branches import choose
from builder._ir.value import Value
from verify._exports import FLOAT32, Window

FILTER_SET = 4  # the blocks of filters that onnxruntime computes together
_MAX_BAND = 2**13  # elements of a band of the cotangent, for one such set
_GROUPS = 2  # each sums its own bands, which gives the threads more tasks


def fits(w: Value, windows: Sequence[Window]) -> bool:
    is_plain = all(each.stride == each.dilation == 1 and max(each.begin, each.end) < each.kernel for each in windows)
    return is_plain and block_size() > 0 and not any(size % block_size() for size in core.dims(w)[:2])


def band_height(filters: int, height: int, width: int) -> int:
    """The rows of a band, for a result of these sizes. An image has several, so that a small batch fills a block."""
    most = min(_MAX_BAND // (width * min(filters, FILTER_SET * block_size())), height // 2)
    return max((rows for rows in range(1, most + 1) if height % rows == 0), default=1)


def convolve(image: Value, w: Value, bias: Sequence[Value], windows: Sequence[Window]) -> Value:
    down, across = windows
    # The last row is always zeros, for the spare bands to read.
    x = from_hwnc(image.pad([(down.begin, max(down.end, 1)), (across.begin, across.end)], axes=[0, 1]))
    y = to_hwnc(_conv(x, w, bias, [evolve(each, begin=0, end=0) for each in windows]))

    def rule(g: Value) -> list[Value]:
        blocks, (kernel, back) = from_hwnc(g), flipped(w, windows)
        dx = core.shaped_like(to_hwnc(_conv(blocks, kernel, [], back)), image)
        dw = choose(  # with no bands to sum, the Conv would leave its result unwritten
            core.dims(g)[2] > 0,
            lambda: _kernel_gradient(x, blocks, core.dims(w)),
            lambda: core.full(g._graph, w.shape, 0, FLOAT32),
        )
        return [dx, dw, *(g.sum([0, 1]).sum(0) for _ in bias)]

    return custom_gradient(y._graph, shapes.crop(y, [0], [0], [down.count(image.shape[0])]), [image, w, *bias], rule)


def _conv(x: Value, w: Value, bias: Sequence[Value], windows: Sequence[Window]) -> Value:
    batch, _, *sizes = core.dims(x)
    counts = [window.count(size) for window, size in zip(windows, sizes, strict=True)]
    return emit("Conv", [x, kernel_in_blocks(w), *bias], (batch, w.shape[0], *counts), **window_attributes(windows))


def _kernel_gradient(x: Value, g: Value, shape: core.Dims) -> Value:
    """`x` is padded, and both are in blocks.

    Each block of input channels is an image whose pixels are single channels. So the cotangent's pixels lie a block
    apart in it, and the result has a pixel for each tap and channel.
    """
    block, (filters, channels, *kernel) = block_size(), shape
    (batch, _, x_height, x_width), (height, width) = core.dims(x), core.dims(g)[2:]
    rows = band_height(filters, height, width)
    count, x_rows = height // rows, rows + kernel[0] - 1

    # Spare bands fill the last block. They pair zeros with rows of the first image's cotangent.
    share = (batch * count + _GROUPS * block - 1) // (_GROUPS * block) * block
    bands = core.arange(x._graph, _GROUPS * share).reshape(_GROUPS, 1, share, 1)
    is_used = (bands < batch * count).astype("int64")
    images, tops = bands // count * is_used, bands % count * rows
    reads = (tops + np.arange(x_rows)) * is_used + (1 - is_used) * (x_height - 1)

    x_shape = channels // block, _GROUPS * share, x_rows, x_width * block
    x = emit("ReorderInput", [_gather(x, _places(x, images, reads).swapaxes(0, 1)).reshape(x_shape)], x_shape)
    g = _gather(g, _places(g, images, tops + np.arange(rows))).reshape(-1, block, 1, rows * width * block)
    g = swap_blocks(g).reshape(_GROUPS * filters, share, rows, width)
    sums_shape = channels // block, _GROUPS * filters, kernel[0], kernel[1] * block
    sums = emit("Conv", [x, g], sums_shape, group=_GROUPS, dilations=[1, block])
    total = op("Sum", *sums.reshape(channels // block, _GROUPS, -1).split(1, 1))
    return kernel_from_blocks(total.reshape(channels // block, filters // block, -1).swapaxes(0, 1), shape)


def _places(x: Value, images: Value, rows: Value) -> Value:
    """Numbers the `rows` of the `images` in each block of channels, as [group, block of channels, band, row]."""
    _, channels, height, _ = core.dims(x)
    count = channels // block_size()
    planes: Value = images * count + np.arange(count)[:, None, None]
    return planes * int(height) + rows


def _gather(x: Value, places: Value) -> Value:
    return op("Gather", x.reshape(-1, x.shape[3] * block_size()), places)
