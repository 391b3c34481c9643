"""Convolutions on onnxruntime's own kernels for the NCHWc layout, in which a block of channels fills a register.

They are about twice as fast as its Conv, but it chooses them only for a constant kernel. So here the graph reorders the
kernel at each step.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from builder._cpu.nchwc import attributes_of, block_size, emit, flipped, kernel_in_blocks, producer, window_attributes
from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.copy import CopyHooks
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.families.conv import fixed_windows
from builder._ops.versions import Rewritten
from verify._exports import FLOAT32, Window

_MAX_WASTE = 1.5  # how many times the products may grow when the channels are padded to whole blocks
_MIN_WORK = 2**20  # multiply-adds
_MIN_PIXELS = 256  # of a batch: with fewer, reordering the kernel costs more than it saves


def blocked_convolution(node: Node) -> Rewritten:
    """Replaces a Conv, or a ConvTranspose of stride 1, if the processor has the kernels and they are faster."""
    if node.op not in ("Conv", "ConvTranspose") or node.attr("group") != 1 or node.y.dtype != FLOAT32:
        return None
    x, w, *bias = node.operands
    # The kernels check no number of channels, so those must be known to agree.
    known = all(map(core.fixed_shape, [w, *bias])) and all(v.shape and isinstance(v.shape[1], int) for v in (x, node.y))
    windows = fixed_windows(node) if known else None
    if windows is None or not w.size:
        return None
    if node.op == "ConvTranspose":
        y = _as_conv(node, windows)
    elif not gains(node.y, w.shape):
        return None
    elif len(windows) == 1:
        flat = Window(1, 1, 1, 0, 0, "NOTSET", False)
        y = _convolve(x.unsqueeze(2), w, bias, [flat, *windows], [1, node.y.shape[2]]).squeeze(2)
    else:
        y = (_convolve if len(windows) == 2 else _by_planes)(x, w, bias, windows, core.dims(node.y)[2:])
    return None if y is None else [core.shaped_like(y, node.y)]


class ChainedConvolutions(CopyHooks):
    """Leaves a Relu to the blocked Conv before it, whose result the next one then reads in blocks."""

    def before_node(self, node: Node) -> Sequence[Value] | None:
        reorder = self._read_only_here(node.x, "ReorderOutput") if node.op == "Relu" else None
        conv = reorder and self._read_only_here(reorder.x, "Conv")
        if not (reorder and conv and conv.frame is node.frame):
            return None
        y = emit("Conv", [self.copy[x] for x in conv.operands], conv.y.shape, **attributes_of(conv), activation="Relu")
        return [core.shaped_like(emit("ReorderOutput", [y], reorder.y.shape, **attributes_of(reorder)), node.y)]

    def __call__(self, node: Node) -> Rewritten:
        reorder = producer(node.x, "ReorderOutput") if producer(node.y, "ReorderInput") is node else None
        is_inverse = reorder and not attributes_of(node) and core.same_shape(reorder.x, reorder.y)
        return [core.shaped_like(reorder.x, node.y)] if reorder and is_inverse else None

    def _read_only_here(self, x: Value, op_type: str) -> Node | None:
        while self.copy.live.readers[x] == 1 and x._node and x._node.op == "Identity":
            x = x._node.x
        return producer(x, op_type) if self.copy.live.readers[x] == 1 else None


def gains(y: Value, shape: Sequence[Any]) -> bool:
    """Whether the blocked form is faster, for a Conv's result and the shape of its kernel."""
    if len(shape) > 5 or not _is_large(y, shape) or not block_size():
        return False
    filters, channels = shape[0], shape[1] * math.prod(shape[2:-2])
    return bool(_whole_blocks(filters) * _whole_blocks(channels) <= _MAX_WASTE * filters * channels)


def _is_large(y: Value, shape: Sequence[Any]) -> bool:
    """A kernel of one tap does not count, since it is a matrix product already."""
    pixels = core.usual_count(y) // int(y.shape[1])
    return bool(math.prod(shape[2:]) > 1 and pixels >= _MIN_PIXELS and pixels * math.prod(shape) >= _MIN_WORK)


def _whole_blocks(channels: int) -> int:
    return channels + -channels % block_size()


def _as_conv(node: Node, windows: Sequence[Window]) -> Value | None:
    """A ConvTranspose as a Conv with the flipped kernel. With one tap or few inputs that wins even without blocks."""
    x, w, *bias = node.operands
    channels, filters, *kernel = core.dims(w)
    if any(node.attr("output_padding") or ()) or any(window.stride > 1 for window in windows):
        return None
    is_cheaper = math.prod(kernel) == 1 or (channels < filters and _is_large(node.y, w.shape))
    if not (is_cheaper or gains(node.y, [filters, channels, *kernel])):
        return None
    w, back = flipped(w, windows)
    return op("Conv", x, w, *bias, **window_attributes(back))


def _by_planes(x: Value, w: Value, bias: Sequence[Value], windows: Sequence[Window], counts: core.Dims) -> Value:
    """Convolves a volume as a batch of images, whose channels are the planes under one window along the depth."""
    (batch, channels, _, *sizes), filters, (deep, *flat) = core.dims(x), w.shape[0], windows
    reads = core.arange(x._graph, counts[0]).unsqueeze(1) * deep.stride + np.arange(deep.kernel) * deep.dilation
    planes = op("Gather", x.swapaxes(1, 2).pad([(deep.begin, deep.end)], axes=[1]), reads, axis=1)
    planes = planes.reshape(batch * counts[0], deep.kernel * channels, *sizes)
    y = _convolve(planes, w.swapaxes(1, 2).reshape(filters, deep.kernel * channels, -1), bias, flat, counts[1:])
    return y.reshape(batch, counts[0], filters, *counts[1:]).swapaxes(1, 2)


def _convolve(x: Value, w: Value, bias: Sequence[Value], windows: Sequence[Window], counts: Sequence[Any]) -> Value:
    (filters, channels, *_), (batch, _, *sizes) = core.dims(w), x.shape
    wide, deep, kernel = _whole_blocks(filters), _whole_blocks(channels), [window.kernel for window in windows]
    w = kernel_in_blocks(_padded(_padded(w, 0, wide - filters), 1, deep - channels))
    x = emit("ReorderInput", [_padded(x, 1, -channels % 4)], (batch, deep, *sizes))
    bias = [_padded(vector, 0, wide - filters) for vector in bias]
    y = emit("Conv", [x, w.reshape(wide, deep, *kernel), *bias], (batch, wide, *counts), **window_attributes(windows))
    return emit("ReorderOutput", [y], (batch, filters, *counts), channels=filters)


def _padded(x: Value, axis: int, amount: int) -> Value:
    return x.pad([(0, amount)], axes=[axis]) if amount else x
