"""Pools whose windows tile an image in HWNC order. Each is a few passes over long runs of memory."""

from functools import reduce

from builder._autodiff.custom import custom_gradient
from builder._cpu.layout import Layout, is_image
from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from verify._exports import read_windows

_MAX_KERNEL = 4


def lower_pool(layout: Layout, node: Node) -> Rewritten:
    """Pools an image that is already in HWNC order, if the windows neither overlap nor leave gaps."""
    if node.x not in layout or len(node.outputs) > 1 or not is_image(node.y):
        return None
    kernel = node.attr("kernel_shape")
    for window, size, count in zip(read_windows(node.attr, kernel), node.x.shape[2:], node.y.shape[2:], strict=True):
        tiles = window.extent == window.kernel == window.stride and not (window.begin or window.end or window.same)
        if not tiles or window.span(count) > size or window.kernel > _MAX_KERNEL:
            return None
    pool = _max_pool if node.op == "MaxPool" else _average_pool
    return [layout.to_nchw(pool(layout.to_hwnc(node.x), *kernel), node.y)]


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
    def rule(g: Value) -> list[Value]:
        second = b > a
        return [where(second, 0, g), where(second, g, 0)]

    return custom_gradient(a._graph, op("Max", a, b), [a, b], rule)
