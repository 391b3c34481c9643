"""The gradient of a convolution's kernel as a product of shifted copies of its input and its cotangent, in NCHW order.

For 3 x 3 taps, three copies of the input, a column apart, are multiplied with three of the cotangent, a row apart. That
gives all nine taps in one product, which is three times as high and wide as that of one tap.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import evolve

from builder._autodiff.custom import custom_gradient
from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.families import conv
from verify._exports import FLOAT32, Array, Window

_MAX_COPIES = 4  # one product's shifted copies are at most this many times the size of the input and the cotangent


def with_shifted_gradient(node: Node) -> Value | None:
    """Returns the result of a Conv or a ConvTranspose, with this gradient for its kernel if that is the faster one."""
    x, w, *bias = node.operands
    is_transposed = node.op == "ConvTranspose"
    if x.dtype != FLOAT32 or x._graph.opset < 11 or node.attr("group") != 1 or not core.fixed_shape(w):
        return None
    image, result = (node.y, x) if is_transposed else (x, node.y)
    if w.ndim > 4 or not w.size or image.shape is None or result.shape is None:
        return None
    windows = _explicit_windows(node, image)
    if windows is None or not _has_small_products(result, w):
        return None

    def rule(g: Value) -> list[Value]:
        dx = conv.transposed_input(node, g) if is_transposed else conv.conv_input(node, g)
        dw = _kernel_gradient(*((g, x) if is_transposed else (x, g)), w.shape, windows)
        return [dx, dw, *(conv.bias(node, g) for _ in bias)]

    return custom_gradient(x._graph, node.y, node.operands, rule)


def phases(x: Value, count: int) -> Sequence[Value]:
    """Splits the elements of `x` into flat rows, by their position modulo `count`. It is faster than strided Slices."""
    return x.reshape(-1, count).T.split(1, 0) if count > 1 else [x]


def _explicit_windows(node: Node, image: Value) -> list[Window] | None:
    """The windows on `image`, if their pads are fixed and none of them lies wholly in the padding."""
    windows = conv.windows_of(node)
    if node.op == "ConvTranspose":
        if node.attr("output_shape") or windows[0].same:
            return None
    else:
        pairs = map(conv.padding, windows, core.dims(image)[2:])
        windows = [evolve(w, begin=b, end=e, auto_pad="NOTSET") for w, (b, e) in zip(windows, pairs, strict=True)]
    fit = all(isinstance(pad, int) and pad < window.extent for window in windows for pad in (window.begin, window.end))
    return windows if fit else None


def _has_small_products(result: Value, w: Value) -> bool:
    """Each image gives a product of the kernel's size. That must be small beside the image itself."""
    pixels = math.prod(size if isinstance(size, int) else 2 * core.USUAL_SIZE for size in result.shape[2:])
    return bool(w.size <= 2 * pixels * (w.shape[0] + w.shape[1]))


def _kernel_gradient(x: Value, g: Value, shape: Sequence[Any], windows: Sequence[Window]) -> Value:
    filters, channels = shape[:2]
    if len(windows) == 1:
        x, g, windows = x.unsqueeze(2), g.unsqueeze(2), [Window(1, 1, 1, 0, 0, "NOTSET", False), *windows]
    down, across = windows
    (*_, height, width), (*_, rows, columns) = core.dims(x), core.dims(g)
    margin = (across.extent - 1) // across.stride
    x_pads, g_pads = (across.begin, (margin + columns) * across.stride - across.begin - width), (margin, 0)
    taps, last = np.arange(down.kernel) * down.dilation, down.extent - 1
    shifts_input = down.stride > 1 or (across.kernel + 1) * channels <= 2 * filters
    if shifts_input:
        x, g = _rows(_padded(x, (down.begin, down.end), x_pads), taps, down.stride, rows), _padded(g, (0, 0), g_pads)
        channels *= down.kernel
    else:
        g = _rows(_padded(g, (last - down.begin, last - down.end), g_pads), last - taps, 1, height)
        x, rows, filters = _padded(x, (0, 0), x_pads), height, filters * down.kernel
    batch, area = core.dims(g)[0], rows * (margin + columns)
    products = _column_products(x, g.reshape(batch, filters, area), channels, across)
    if shifts_input:
        return products.transpose(2, 1, 0).reshape(shape)
    return products.reshape(across.kernel, channels, shape[0], down.kernel).transpose(2, 1, 3, 0).reshape(shape)


def _padded(image: Value, *pads: tuple[Any, Any]) -> Value:
    return image if pads == ((0, 0), (0, 0)) else image.pad(pads, axes=[2, 3])


def _rows(image: Value, firsts: Array, step: int, count: Any) -> Value:
    """For each channel and each of the `firsts`, the `count` rows from there on, `step` apart."""
    if len(firsts) == step == 1:
        return image
    return op("Gather", image, core.arange(image._graph, count) * step + firsts[:, None], axis=2)


def _column_products(x: Value, g: Value, channels: int, window: Window) -> Value:
    """Returns [tap, channel, filter]. Each row of `g` starts with a margin of zeros, as wide as the largest shift.

    One Concat makes all the copies: a zero between two of them shifts the later one. What that pushes over the end of a
    row meets the margin of the next, and the end of the last copy makes a spare channel.
    """
    batch, filters, area = core.dims(g)
    if window.kernel == window.stride == 1:
        return _product(x.reshape(batch, channels, area), g).unsqueeze(0)
    parts = [part.reshape(batch, channels * area) for part in phases(x, window.stride)]
    places = [divmod(tap * window.dilation, window.stride) for tap in reversed(range(window.kernel))]
    margin, most = places[0][0], _MAX_COPIES * (channels + filters) // channels
    products = []
    for first in range(0, len(places), most):
        chunk, pieces, shift = places[first : first + most], [], 0
        for column, phase in chunk:
            pieces += [*_zeros(g, margin - column - shift), parts[phase]]
            shift = margin - column
        pieces += _zeros(g, area - shift) if shift else []
        length = len(chunk) * channels
        copies = op("Concat", *pieces, axis=1).reshape(batch, length + bool(shift), area)
        products.append(shapes.crop(_product(copies, g), [0], [0], [length]))
    return shapes.flip(op("Concat", *products, axis=0).reshape(window.kernel, channels, filters))


def _zeros(like: Value, count: Any) -> list[Value]:
    is_empty = isinstance(count, int) and count == 0
    return [] if is_empty else [core.full(like._graph, [core.dims(like)[0], count], 0, FLOAT32)]


def _product(x: Value, g: Value) -> Value:
    return (x @ g.swapaxes(1, 2)).sum(0)
