"""MaxPool, AveragePool, the Lp pools and the global pools."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from builder._ir.array import core, reductions, shapes
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.decompositions import decomposition
from builder._ops.families.conv import padding, ranked_input, spread
from builder._ops.gradients import REMARKS, gradient
from builder._ops.scatter_add import scatter_along
from builder._ops.versions import Rewritten, Unsupported, changed_at, down_from, emit_at, up_to
from verify._exports import Window, read_windows

_POOLS = ("MaxPool", "AveragePool", "LpPool")
_FEW_LAYERS = 4  # beyond this many, one scatter that adds is used, where the opset has it


def _windows(node: Node) -> list[Window]:
    return read_windows(node.attr, node.attr("kernel_shape"))


# Gradients


for _pool in _POOLS:
    REMARKS[_pool] = "Refused for flags other than 0 and 1, on which implementations disagree."


def _checked_windows(node: Node) -> list[Window]:
    if {node.attr("ceil_mode"), node.attr("count_include_pad")} - {0, 1, None}:
        raise Unsupported("Implementations disagree on flags other than 0 and 1. Give 0 or 1.")
    return _windows(node)


@gradient("MaxPool")
def max_pool(node: Node, g: Value) -> Value:
    """Each cotangent goes to its window's first maximum. MaxUnpool would not add up where windows overlap."""
    x, graph = node.x, g._graph
    _, winners = graph.emit("MaxPool", [x], {**node.attrs, "storage_order": None}, 2, max(node.opset, 8))
    windows, room = _checked_windows(node), x.size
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
    windows, sizes, counts = _checked_windows(node), core.dims(ranked_input(node))[2:], core.dims(g)[2:]
    for axis, (window, size, count) in enumerate(zip(windows, sizes, counts, strict=True)):
        divisors = op("Max", _tap_counts(g, window, size, count, bool(node.attr("count_include_pad"))), 1)
        g = g / divisors.unsqueeze(list(range(1, len(windows) - axis)))
    return _spread_evenly(node, g)


@gradient("LpPool", "GlobalLpPool")
def lp_pool(node: Node, g: Value) -> Value:
    """The slope is sign(x) * (|x| / y) ** (p - 1), and zero in a window of zeros."""
    x, p = node.x, node.attr("p")
    if p < 1:
        raise Unsupported(f"Its p is {p}, which gives no norm. Use a p of 1 or more.")
    shares = g if p == 1 else g / where(node.y == 0, 1, node.y) ** (p - 1)
    slopes = x.sign() if p == 1 else x if p == 2 else x.sign() * abs(x) ** (p - 1)
    return slopes * (_spread_evenly(node, shares) if node.op == "LpPool" else shares)


def _spread_evenly(node: Node, g: Value) -> Value:
    """Each element of `g`, added to every position of its window."""
    batch, channels, *sizes = core.dims(ranked_input(node))
    ones = core.full(g._graph, [1, 1, *node.attr("kernel_shape")], 1, g.dtype)
    planes = g.reshape(batch * channels, 1, *core.dims(g)[2:])
    return shapes.reshape_like(spread(planes, ones, _checked_windows(node), sizes, 1), node.x)


def _tap_counts(g: Value, window: Window, size: Any, count: Any, include_pad: bool) -> Value:
    """How many taps of each window along one axis count. Those that ceil_mode adds never do."""
    begin, end = padding(window, size)
    if not window.ceil_mode and (include_pad or (begin, end) == (0, 0)):
        return core.full(g._graph, [1], window.kernel, g.dtype)
    starts = core.arange(g._graph, count) * window.stride - begin
    taps = starts.unsqueeze(1) + np.arange(window.kernel) * window.dilation
    counted: Value = taps < size + end if include_pad else (taps > -1) & (taps < size)
    return counted.astype(g.dtype).sum(1)


# Decompositions


@decomposition("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Value:
    name = "max" if node.op == "GlobalMaxPool" else "mean"
    return reductions.reduce(name, node.x, list(range(2, node.x.ndim)), keepdims=True)


# Versions


def _last_window_differs(node: Node) -> bool:
    """From 22 on, a window that would start beyond the input is dropped. onnxruntime always drops it."""
    windows, sizes = _windows(node), node.x._type.shape
    if sizes is None:
        return any(window.may_start_in_padding for window in windows)
    return any(w.count(size) != w.count_all(size) for w, size in zip(windows, sizes[2:], strict=True))


@up_to(22, *_POOLS)
def check_the_last_window(node: Node) -> Rewritten:
    if _last_window_differs(node):
        raise changed_at(22)
    return None


@down_from(22, *_POOLS)
def drop_the_last_window(node: Node) -> Rewritten:
    return _round_down(node, 22) if _last_window_differs(node) else None


@down_from(10, "MaxPool", "AveragePool")
def pad_instead_of_rounding_up(node: Node) -> Rewritten:
    return _round_down(node, 10) if node.attr("ceil_mode") else None


@down_from(18, "LpPool")
def norm_of_plain_windows(node: Node) -> Rewritten:
    if node.attr("ceil_mode"):
        return _round_down(node, 18)
    p = node.attr("p")
    return [_window_sums(node, abs(node.x) ** p) ** (1 / p)] if _is_dilated(node) else None


@down_from(19, "AveragePool")
def average_by_convolving(node: Node) -> Rewritten:
    if not _is_dilated(node):
        return None
    if node.attr("ceil_mode"):
        return _round_down(node, 19)
    if node.attr("count_include_pad"):
        return [_window_sums(node, node.x) / math.prod(node.attr("kernel_shape"))]
    ones = core.full(node.x._graph, [1, 1, *core.dims(node.x)[2:]], 1, node.x.dtype)
    return [_window_sums(node, node.x) / op("Max", _window_sums(node, ones), 1)]


def _is_dilated(node: Node) -> bool:
    return any(window.dilation > 1 for window in _windows(node))


def _window_sums(node: Node, x: Value) -> Value:
    if _windows(node)[0].same:
        raise Unsupported("Implementations disagree on auto_pad with dilations. Give explicit pads.")
    batch, channels, *sizes = core.dims(x)
    ones = core.full(x._graph, [1, 1, *node.attr("kernel_shape")], 1, x.dtype)
    steps = {name: node.attr(name) for name in ("strides", "dilations", "pads")}
    sums = op("Conv", x.reshape(batch * channels, 1, *sizes), ones, **steps)
    return sums.reshape(batch, channels, *core.dims(sums)[2:])


def _round_down(node: Node, version: int) -> Rewritten:
    """The same windows without ceil_mode: more padding at the end, which is never counted, makes room for the last."""
    x, windows = node.x, _windows(node)
    if windows[0].same or all(window.stride == 1 and not window.may_start_in_padding for window in windows):
        return emit_at(node.opset, node, [x], ceil_mode=None)
    if node.attr("auto_pad") != "NOTSET" or node.attr("ceil_mode") != 1:
        raise Unsupported("Implementations disagree on this ceil_mode. Give 0 or 1, and leave auto_pad out.")
    sizes = [None] * len(windows) if x.shape is None else core.dims(x)[2:]
    begins, ends = [window.begin for window in windows], list(map(_room_at_the_end, windows, sizes))
    if node.attr("count_include_pad") and any(pads := node.attr("pads") or ()):
        counted = [min(end, window.end) for end, window in zip(ends, windows, strict=True)]
        x = x.pad([0, 0, *pads[: len(windows)], 0, 0, *counted])
        begins, ends = [0] * len(windows), [end - own for end, own in zip(ends, counted, strict=True)]
    convolves = version in (18, 19) and _is_dilated(node)
    if not convolves and any(end >= window.kernel for end, window in zip(ends, windows, strict=True)):
        raise Unsupported("Without ceil_mode its pads would reach kernel_shape.")
    return emit_at(node.opset, node, [x], ceil_mode=None, count_include_pad=None, pads=begins + ends)


def _room_at_the_end(window: Window, size: Any) -> int:
    if isinstance(size, int):
        return int(max(window.span(window.count(size)) - window.begin - size, 0))
    return int(min(window.end + window.stride, window.extent) - 1)
