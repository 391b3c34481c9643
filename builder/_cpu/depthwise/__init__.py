"""Depthwise convolutions, in which each filter reads one channel, with gradient rules of their own."""

from builder._cpu.depthwise import blocked, taps
from builder._cpu.layout import Layout, is_image
from builder._cpu.nchwc import block_size
from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.families.conv import fixed_windows
from builder._ops.families.normalizations import per_channel
from verify._exports import FLOAT32, Window

_MIN_SIZE = 8192  # elements of the result; below it, starting the extra ops costs more than they save
_MAX_TAPS = 81  # a generated kernel holds no more products
_ONE_ROW = Window(1, 1, 1, 0, 0, "NOTSET", False)


def lowered(node: Node, layout: Layout) -> Value | None:
    """Returns the result of a depthwise Conv of a signal or an image, or None if it has no faster form."""
    if not _is_depthwise(node) or core.usual_count(node.y) < _MIN_SIZE or not (windows := fixed_windows(node)):
        return None
    x, w, *bias = node.operands
    multiplier = int(w.shape[0]) // int(x.shape[1])
    by_taps = layout.native and is_image(x) and int(w.size) <= _MAX_TAPS * int(w.shape[0])
    if not (by_taps or block_size()):
        return None
    if is_image(x):
        image = _repeat(layout.to_hwnc(x), 3, multiplier)
        y = taps.convolve(image, w, windows) if by_taps else blocked.convolve(image, w, windows, is_hwnc=True)
        return layout.to_nchw(y + layout.per_channel(bias[0], y) if bias else y, node.y)
    x = _repeat(x, 1, multiplier)
    if len(windows) == 1:
        y = blocked.convolve(x.unsqueeze(2), w.unsqueeze(2), [_ONE_ROW, *windows], is_hwnc=False).squeeze(2)
    else:
        y = blocked.convolve(x, w, windows, is_hwnc=False)
    return core.shaped_like(y + per_channel(bias[0], y) if bias else y, node.y)


def _is_depthwise(node: Node) -> bool:
    kernel, shape, groups = core.fixed_shape(node.operands[1]), node.x.shape, node.attr("group")
    if node.op != "Conv" or node.y.dtype != FLOAT32 or not kernel or not shape or 0 in kernel:
        return False
    return len(kernel) <= 4 and kernel[1] == 1 < groups and isinstance(shape[1], int)


def _repeat(x: Value, axis: int, times: int) -> Value:
    if times == 1:
        return x
    sizes = core.dims(x)
    sizes[axis] *= times
    return op("Concat", *[x.unsqueeze(axis + 1)] * times, axis=axis + 1).reshape(sizes)
