"""Depthwise convolutions on images in HWNC order, with gradient rules of their own."""

import math
from collections.abc import Sequence

from attrs import evolve

from builder._autodiff.custom import custom_gradient
from builder._cpu.depthwise import blocked, taps
from builder._cpu.layout import Layout, is_image
from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.families.conv import padding
from verify._exports import Window, read_windows

_MIN_SIZE = 512  # elements of one result; below it, starting the extra ops costs more than they save
_MAX_TAPS = 81  # a generated kernel holds no more products


def lowered(node: Node, layout: Layout) -> Value | None:
    """Returns the result of a Conv in which each filter reads one channel, or None if it has no faster form."""
    x, w, *bias = node.operands
    if node.op != "Conv" or not (is_image(x) and is_image(node.y) and core.fixed_shape(w)):
        return None
    if node.attr("group") == 1 or w.shape[1] != 1:
        return None
    windows = _explicit(read_windows(node.attr, w.shape[2:]), x.shape[2:])
    by_taps = layout.native and math.prod(w.shape[2:]) <= _MAX_TAPS
    if math.prod(node.y.shape[1:]) < _MIN_SIZE or not (by_taps or blocked.block_size()):
        return None
    image = _repeat_channels(layout.to_hwnc(x), int(w.shape[0]) // int(x.shape[1]))
    y, rule = (taps if by_taps else blocked).convolve(image, w, windows)
    y = custom_gradient(y._graph, y, [image, w], rule)
    return layout.to_nchw(y + layout.per_channel(bias[0], y) if bias else y, node.y)


def _explicit(windows: Sequence[Window], sizes: core.Dims) -> list[Window]:
    """The windows with `auto_pad` worked out."""
    pads = map(padding, windows, sizes)
    return [evolve(w, begin=begin, end=end, auto_pad="NOTSET") for w, (begin, end) in zip(windows, pads, strict=True)]


def _repeat_channels(image: Value, times: int) -> Value:
    if times == 1:
        return image
    *others, channels = core.dims(image)
    return op("Concat", *[image.unsqueeze(4)] * times, axis=4).reshape(*others, channels * times)
