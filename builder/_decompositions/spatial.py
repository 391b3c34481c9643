"""Ops that move blocks of an image, or sum over a few neighbours."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from builder._array import core, shapes
from builder._array.core import op
from builder._decompositions.interpolation import add_at
from builder._decompositions.registry import decomposition
from builder._graph.node import Node
from builder._opsets.resize import element
from builder._opsets.steps import Inexact
from builder._value import Value
from verify._types import at_least_float32
from verify._window import read_windows


@decomposition("DepthToSpace")
def _depth_to_space(node: Node) -> Value:
    (batch, channels, height, width), block = core.dims(node.x), node.attr("blocksize")
    depth = channels // block**2
    if node.attr("mode") == "CRD":
        blocks = node.x.reshape(batch, depth, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    else:
        blocks = node.x.reshape(batch, block, block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    return blocks.reshape(batch, depth, height * block, width * block)


@decomposition("SpaceToDepth")
def _space_to_depth(node: Node) -> Value:
    (batch, channels, height, width), block = core.dims(node.x), node.attr("blocksize")
    blocks = node.x.reshape(batch, channels, height // block, block, width // block, block)
    blocks = blocks.transpose((0, 1, 3, 5, 2, 4) if node.attr("mode") == "CRD" else (0, 3, 5, 1, 2, 4))
    return blocks.reshape(batch, channels * block**2, height // block, width // block)


@decomposition("CenterCropPad")
def _center_crop_pad(node: Node) -> Value:
    x, shape = node.operands
    axes = shapes.axis_list(x, node.attr("axes") or range(x.ndim))
    known, sizes = shape._type.numbers, [core.dims(x)[axis] for axis in axes]
    # Whether it crops or pads, the odd element is at the end. So halves round towards zero, as Div does.
    if known is not None and all(isinstance(size, int) for size in sizes):
        totals = [new - old for new, old in zip(known, sizes, strict=True)]
        halves = [math.trunc(total / 2) for total in totals]
        return x.pad(halves + [total - half for total, half in zip(totals, halves, strict=True)], axes=axes)
    growth = shape.astype("int64") - sizes
    before = op("Div", growth, 2)
    return x.pad(op("Concat", before, growth - before, axis=0), axes=axes)


@decomposition("Col2Im")
def _col_to_im(node: Node) -> Value:
    """Adds up the blocks one axis at a time."""
    x, image_shape, block_shape = node.operands
    rank = next((size for size in (image_shape.size, block_shape.size) if isinstance(size, int)), None)
    if rank is None:
        raise Inexact("The number of spatial axes is unknown. Give image_shape a fixed length.")
    sizes, kernel = ([element(vector, axis) for axis in range(rank)] for vector in (image_shape, block_shape))
    windows = read_windows(node.attr, kernel)
    counts = [window.count(size) for window, size in zip(windows, sizes, strict=True)]
    batch, depth, _ = core.dims(x)
    channels = depth // math.prod(kernel)
    x = x.astype(at_least_float32(x.dtype)).reshape(batch, channels, *kernel, *counts)
    x = x.transpose(0, 1, *(2 + axis + side for axis in range(rank) for side in (0, rank)))
    x = x.reshape(batch, channels, *(taps * count for taps, count in zip(kernel, counts, strict=True)))
    for axis, (window, size, count) in enumerate(zip(windows, sizes, counts, strict=True), 2):
        within = core.arange(x._graph, window.kernel).unsqueeze(1) * window.dilation
        positions = within + core.arange(x._graph, count) * window.stride
        padded = add_at(x, positions, axis, window.begin + size + window.end)
        x = op("Slice", padded, [window.begin], [window.begin + size], [axis])
    return x.astype(node.x.dtype)


def _shifted(padded: Value, axis: int, shifts: range, length: Any) -> list[Value]:
    return [shapes.crop(padded, [axis], [shift], [length]) for shift in shifts]


@decomposition("LRN")
def _local_response(node: Node) -> Value:
    x, size = node.x.astype(at_least_float32(node.x.dtype)), node.attr("size")
    squares = (x * x).pad([(size - 1) // 2, size // 2], axes=[1])
    total = op("Sum", *_shifted(squares, 1, range(size), core.dims(x)[1]))
    y: Value = x * (node.attr("bias") + node.attr("alpha") / size * total) ** -node.attr("beta")
    return y.astype(node.x.dtype)


@decomposition("CausalConvWithState")
def _causal_conv(node: Node) -> Sequence[Value]:
    (x, w, *_), bias, past = node.operands, node.input(2), node.input(3)
    length, taps, dilation = core.dims(x)[2], core.dims(w)[2], node.attr("dilation") or 1
    history = (taps - 1) * dilation
    whole = x.pad([history, 0], axes=[2]) if past is None else op("Concat", past, x, axis=2)
    if isinstance(taps, int):
        shifted = _shifted(whole, 2, range(0, history + 1, dilation), length)
        y = reduce(lambda a, b: a + b, (part * w[:, :, tap] for tap, part in enumerate(shifted)))
    else:
        positions = core.arange(x._graph, taps).unsqueeze(1) * dilation + core.arange(x._graph, length)
        y = (whole[:, :, positions] * w.swapaxes(1, 2)).sum(2)
    y = y if bias is None else y + bias.unsqueeze(1)
    return [y if node.attr("activation") == "none" else y * y.sigmoid(), whole[:, :, length:]]
