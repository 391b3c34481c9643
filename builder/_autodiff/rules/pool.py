"""MaxPool, AveragePool and the Lp pools."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from builder._array import core, shapes
from builder._array.core import op
from builder._array.elementwise import where
from builder._autodiff.registry import REMARKS, gradient
from builder._autodiff.rules.conv import padding, spread
from builder._autodiff.rules.gather import scatter_along
from builder._graph.node import Node
from builder._opsets.steps import Inexact
from builder._value import Value
from verify._window import Window, read_windows

_FEW_LAYERS = 4

for _pool in ("MaxPool", "AveragePool", "LpPool"):
    REMARKS[_pool] = "Refused for flags other than 0 and 1, on which implementations disagree."


def _windows(node: Node) -> list[Window]:
    if {node.attr("ceil_mode"), node.attr("count_include_pad")} - {0, 1, None}:
        raise Inexact("Implementations disagree on flags other than 0 and 1. Give 0 or 1.")
    return read_windows(node.attr, node.attr("kernel_shape"))


@gradient("MaxPool")
def max_pool(node: Node, g: Value) -> Value:
    """Each cotangent goes to its window's first maximum. MaxUnpool would not add up where windows overlap."""
    x, graph = node.x, g._graph
    _, winners = graph.emit("MaxPool", [x], {**node.attrs, "storage_order": None}, 2, max(node.opset, 8))
    windows, room = _windows(node), x.size
    if any(window.dilation > 1 and (window.begin or window.end or window.same) for window in windows):
        # A window whose taps all miss a short input gets an arbitrary index. Send it to a spare position.
        for axis, (window, size, count) in enumerate(zip(windows, core.dims(x)[2:], core.dims(g)[2:], strict=True)):
            has_taps = _tap_counts(g, window, size, count, include_pad=False) > 0
            winners = op("Where", has_taps.unsqueeze(list(range(1, len(windows) - axis))), winners, x.size)
        room += 1
    periods = [-(-window.extent // window.stride) for window in windows]
    layers = math.prod(periods)
    if layers == 1 or (layers > _FEW_LAYERS and graph.opset >= 16):
        flat = scatter_along(g.ravel(), winners.ravel(), 0, room, repeats=layers > 1)
    else:
        # A scatter cannot add below opset 16. Windows a period apart never overlap, so they share a layer.
        positions = winners + _layer_of_each_window(g, periods) * room
        flat = scatter_along(g.ravel(), positions.ravel(), 0, layers * room, repeats=False)
        flat = flat.reshape(layers, room).sum(0)
    return shapes.reshape_like(shapes.crop(flat, [0], [0], [x.size]), x)


def _layer_of_each_window(g: Value, periods: Sequence[int]) -> Value:
    layer = g._graph.constant(np.array(0))
    for count, period in zip(core.dims(g)[2:], periods, strict=True):
        layer = layer.unsqueeze(-1) * period + core.arange(g._graph, count) % period
    return layer


@gradient("AveragePool")
def average_pool(node: Node, g: Value) -> Value:
    """A convolution of each channel with ones, divided by the number of elements in each window."""
    windows, sizes, counts = _windows(node), core.dims(node.x)[2:], core.dims(g)[2:]
    for axis, (window, size, count) in enumerate(zip(windows, sizes, counts, strict=True)):
        divisors = op("Max", _tap_counts(g, window, size, count, bool(node.attr("count_include_pad"))), 1)
        g = g / divisors.unsqueeze(list(range(1, len(windows) - axis)))
    return _spread_evenly(node, g)


@gradient("LpPool", "GlobalLpPool")
def lp_pool(node: Node, g: Value) -> Value:
    """The slope is sign(x) * (|x| / y) ** (p - 1), and zero in a window of zeros."""
    x, p = node.x, node.attr("p")
    if p < 1:
        raise Inexact(f"Its p is {p}, which gives no norm. Use a p of 1 or more.")
    shares = g if p == 1 else g / where(node.y == 0, 1, node.y) ** (p - 1)
    slopes = x.sign() if p == 1 else x if p == 2 else x.sign() * abs(x) ** (p - 1)
    return slopes * (_spread_evenly(node, shares) if node.op == "LpPool" else shares)


def _spread_evenly(node: Node, g: Value) -> Value:
    """Each element of `g`, added to every position of its window."""
    batch, channels, *sizes = core.dims(node.x)
    ones = core.full(g._graph, [1, 1, *node.attr("kernel_shape")], 1, g.dtype)
    planes = g.reshape(batch * channels, 1, *core.dims(g)[2:])
    return shapes.reshape_like(spread(planes, ones, _windows(node), sizes, 1), node.x)


def _tap_counts(g: Value, window: Window, size: Any, count: Any, include_pad: bool) -> Value:
    """How many taps of each window along one axis count. Those that ceil_mode adds never do."""
    begin, end = padding(window, size)
    if not window.ceil_mode and (include_pad or (begin, end) == (0, 0)):
        return core.full(g._graph, [1], window.kernel, g.dtype)
    starts = core.arange(g._graph, count) * window.stride - begin
    taps = starts.unsqueeze(1) + np.arange(window.kernel) * window.dilation
    counted: Value = taps < size + end if include_pad else (taps > -1) & (taps < size)
    return counted.astype(g.dtype).sum(1)
