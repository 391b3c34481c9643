"""Pools whose windows tile their input. Each is a few passes over long runs of memory."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from builder._autodiff.custom import custom_gradient
from builder._cpu.layout import Layout, is_image
from builder._cpu.nchw.shifts import phases
from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from verify._exports import FLOAT32, Window, read_windows

_MAX_KERNEL = 4
_MIN_SIZE = 4096  # below it, starting the extra ops costs more than they save


def lower_pool(layout: Layout, node: Node) -> Rewritten:
    """Pools without indices, if the windows neither overlap nor leave gaps."""
    x = node.x
    if len(node.outputs) > 1 or x.dtype != FLOAT32 or x.shape is None or node.y.shape is None:
        return None
    kernel = node.attr("kernel_shape")
    windows = list(zip(read_windows(node.attr, kernel), x.shape[2:], strict=True))
    if node.op == "AveragePool" and set(node.y.shape[2:]) == {1} and all(_covers(*axis) for axis in windows):
        return [core.shaped_like(op("GlobalAveragePool", x), node.y)]
    if not all(_tiles(window, size) for window, size in windows):
        return None
    if x in layout and is_image(node.y):
        pool = _max_pool if node.op == "MaxPool" else _average_pool
        return [layout.to_nchw(pool(layout.to_hwnc(x), *kernel), node.y)]
    # The gradient of cropping a symbolic size is a Pad that needs opset 11.
    if core.usual_count(x) < _MIN_SIZE or x._graph.opset < 11:
        return None
    return [core.shaped_like(_pool_nchw(x, kernel, node.op == "MaxPool"), node.y)]


def _covers(window: Window, size: object) -> bool:
    """Whether a window holds a whole axis and no padding. With `ceil_mode` it may be much longer than the axis."""
    is_plain = window.dilation == 1 and not (window.begin or window.end or window.same)
    return is_plain and isinstance(size, int) and 0 < size <= window.kernel


def _tiles(window: Window, size: object) -> bool:
    if not window.extent == window.kernel == window.stride <= _MAX_KERNEL or window.begin or window.end or window.same:
        return False
    return 0 < window.span(window.count(size)) <= size if isinstance(size, int) else not window.ceil_mode


def _pool_nchw(x: Value, kernel: Sequence[int], is_max: bool) -> Value:
    node = x._node
    if is_max and node and node.op == "Relu":
        return _pool_nchw(node.x, kernel, is_max).relu()
    batch, channels, *sizes = core.dims(x)
    counts = [size // length for size, length in zip(sizes, kernel, strict=True)]
    x = shapes.crop(x, range(2, x.ndim), [0] * len(kernel), list(map(operator.mul, counts, kernel)))
    # The last axis goes first, so that the first of equal maxima wins.
    for axis in reversed(range(len(kernel))):
        x = reduce(_larger if is_max else operator.add, phases(x, kernel[axis], math.prod(counts[axis + 1 :])))
    x = x.reshape(batch, channels, *counts)
    return x if is_max else x / math.prod(kernel)


def _windows(image: Value, down: int, across: int) -> Value:
    """Reshapes an image to [row of windows * down, column of windows, across, batch * channels]."""
    height, width, batch, channels = core.dims(image)
    image = shapes.crop(image, [0, 1], [0, 0], [height - height % down, width - width % across])
    return image.reshape(height - height % down, width // across, across, batch * channels)


def _average_pool(image: Value, down: int, across: int) -> Value:
    height, width, batch, channels = core.dims(image)
    rows = _windows(image, down, across).mean(2).reshape(height // down, down, width // across * batch * channels)
    return rows.mean(1).reshape(height // down, width // across, batch, channels)


def _max_pool(image: Value, down: int, across: int) -> Value:
    height, width, batch, channels = core.dims(image)
    node = image._node
    # A Relu can wait until there are fewer elements. A bias cannot, since its rounding makes ties.
    if node and node.op == "Relu":
        return _max_pool(node.x, down, across).relu()
    # Across and then down, so that the first of equal maxima wins, as in MaxPool.
    rows = _first_maximum(_windows(image, down, across), 2)
    rows = rows.reshape(height // down, down, width // across * batch * channels)
    return _first_maximum(rows, 1).reshape(height // down, width // across, batch, channels)


def _first_maximum(x: Value, axis: int) -> Value:
    count = int(x.shape[axis])
    return reduce(_larger, x._graph.emit("Split", [x, [1] * count], {"axis": axis}, count))


def _larger(a: Value, b: Value) -> Value:
    second = b > a  # in the forward pass, so that this mask is kept and not the operands
    return custom_gradient(a._graph, op("Max", a, b), [a, b], lambda g: [where(second, 0, g), where(second, g, 0)])
