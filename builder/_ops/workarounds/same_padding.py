"""Explicit pads for a SAME `auto_pad`, where onnxruntime works out wrong ones.

It overlooks dilations. Where strides are so long that the windows end before the input does, it shifts them inwards,
and it makes a ConvTranspose too short. SAME never crops: such an axis gets no padding, as in TensorFlow.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from builder._ops.workarounds.registry import emit_again, workaround
from verify._exports import PLAIN_CONVS, POOLS, Window, is_float, read_windows


@workaround(*PLAIN_CONVS)
def _convolution(node: Node) -> Rewritten:
    # onnxruntime reads a convolution's total of -1 as 0.
    pads = _mended_pads(node, least=-1)
    if pads is None:
        return None
    if _are_fixed(pads):
        return emit_again(node, node.inputs, auto_pad=None, pads=pads)
    zero = None if node.op == "Conv" else node.input(2)
    padded = _padded(node.x, pads, None if zero is None else zero.reshape([]))
    return emit_again(node, [padded, *node.inputs[1:]], auto_pad=None)


@workaround(*POOLS)
def _pool(node: Node) -> Rewritten:
    pads = _mended_pads(node, least=0)
    if pads is None:
        return None
    if _are_fixed(pads) and all(pad < kernel for pad, kernel in zip(pads, node.attr("kernel_shape") * 2, strict=True)):
        return emit_again(node, [node.x], auto_pad=None, ceil_mode=None, pads=pads)
    if node.op == "MaxPool":
        return _max_of_padded(node, pads)

    def pooled(x: Value) -> Value:
        # The optimizer would fuse a Pad of +0.0 into the pool, which then refuses pads as large as its kernel.
        return emit_again(node, [_padded(x, pads, -0.0)], auto_pad=None, ceil_mode=None)[0]

    if node.op == "LpPool" or node.attr("count_include_pad"):
        return [pooled(node.x)]
    shares = pooled(core.full(node.x._graph, [1, 1, *_sizes(node.x, len(pads) // 2)], 1, node.x.dtype))
    return [pooled(node.x) / op("Where", shares > 0, shares, 1)]


def _max_of_padded(node: Node, pads: Sequence[Any]) -> Sequence[Value]:
    x, rank = node.x, len(pads) // 2
    padded = _padded(x if is_float(x.dtype) else x.astype("float32"), pads, -np.inf)
    y, *indices = emit_again(node, [padded], auto_pad=None, ceil_mode=None, storage_order=None)
    if not indices:
        return [y.astype(x.dtype)]
    sizes, positions = _sizes(x, rank), op("Range", 0, op("Size", x), 1)
    if node.attr("storage_order"):
        positions = positions.reshape(x.length(0), x.length(1), *sizes[::-1]).transpose([0, 1, *range(rank + 1, 1, -1)])
    else:
        positions = positions.reshape(op("Shape", x))
    return [y.astype(x.dtype), op("Gather", _padded(positions, pads, 0).ravel(), indices[0])]


@workaround("ConvTranspose")
def _transposed_convolution(node: Node) -> Rewritten:
    """Shape inference also adds `output_padding` to the size, which the kernel does not."""
    if not node.attr("auto_pad").startswith("SAME") or node.attr("output_shape") or not node.attr("strides"):
        return None
    windows = _windows(node)
    extras = node.attr("output_padding") or [0] * len(windows)
    if not any(extras) and all(_least_total(window) >= 0 for window in windows):
        return None
    totals = [window.extent + extra - window.stride for window, extra in zip(windows, extras, strict=True)]
    begins, ends = zip(*map(_split, windows, totals), strict=True)
    if _are_fixed(totals):
        extras = [extra + max(-total, 0) for extra, total in zip(extras, totals, strict=True)]
        return emit_again(node, node.inputs, auto_pad=None, pads=begins + ends, output_padding=extras)
    (full,) = emit_again(node, node.inputs, auto_pad=None, output_padding=[window.stride - 1 for window in windows])
    sizes = _sizes(node.x, len(windows))
    stops = [begin + size * window.stride for begin, size, window in zip(begins, sizes, windows, strict=True)]
    return [op("Slice", full, begins, stops, list(range(2, 2 + len(windows))))]


def _mended_pads(node: Node, least: int) -> list[Any] | None:
    """All starts and then all ends, or None if the node has no dilation and no total that may be below `least`."""
    steps = [*(node.attr("strides") or ()), *(node.attr("dilations") or ())]
    if not node.attr("auto_pad").startswith("SAME") or max(steps, default=1) == 1:
        return None
    windows = _windows(node)
    totals = list(map(_total, windows, _sizes(node.x, len(windows))))
    if all(
        window.dilation == 1 and (total if isinstance(total, int) else _least_total(window)) >= least
        for window, total in zip(windows, totals, strict=True)
    ):
        return None
    begins, ends = zip(*map(_split, windows, totals), strict=True)
    return [*begins, *ends]


def _total(window: Window, size: Any) -> Any:
    """A kernel of 1 is never padded, so its worst case stands for every symbolic size."""
    if not isinstance(size, int) and isinstance(window.kernel, int) and window.kernel == 1:
        return _least_total(window)
    return window.same_padding(size)


def _least_total(window: Window) -> int:
    """The lowest total of padding that SAME asks for, over all sizes of the input and of a symbolic kernel."""
    return (window.extent if isinstance(window.extent, int) else 1) - window.stride


def _split(window: Window, total: Any) -> tuple[Any, Any]:
    return window.split_padding(max(total, 0) if isinstance(total, int) else op("Where", total > 0, total, 0))


def _windows(node: Node) -> list[Window]:
    rank = len(node.attr("strides") or node.attr("dilations"))
    kernel = node.attr("kernel_shape") or _sizes(node.operands[3 if node.op == "QLinearConv" else 1], rank)
    return read_windows(node.attr, kernel)


def _sizes(x: Value, rank: int) -> list[Any]:
    """The sizes of the `rank` spatial axes."""
    return [x.length(2 + axis) for axis in range(rank)] if x.shape is None else core.dims(x)[2:]


def _are_fixed(amounts: Sequence[Any]) -> bool:
    return all(isinstance(amount, int) for amount in amounts)


def _padded(x: Value, pads: Sequence[Any], fill: Value | float | None) -> Value:
    rank = len(pads) // 2
    return x.pad([0, 0, *pads[:rank], 0, 0, *pads[rank:]], fill)
