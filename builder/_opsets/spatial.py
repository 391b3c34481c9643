"""The versions of pools, ConvTranspose and the ops that sample an image."""

import math
from typing import Any

from builder._array import core
from builder._array.core import op
from builder._decompositions.registry import DECOMPOSITIONS
from builder._graph.node import Node
from builder._opsets.steps import Inexact, Rewritten, down_from, emit_at, up_to
from builder._value import Value
from verify._window import Window, read_windows

_POOLS = ("MaxPool", "AveragePool", "LpPool")
_NEW_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_OLD_MODES = {new: old for old, new in _NEW_MODES.items()}


@up_to(20, "GridSample")
def name_modes_for_any_rank(node: Node) -> Rewritten:
    return emit_at(20, node, node.inputs, mode=_NEW_MODES.get(node.attr("mode"), node.attr("mode")))


@down_from(20, "GridSample")
def name_modes_for_images(node: Node) -> Rewritten:
    ranks = {value.ndim for value in node.operands if value.shape is not None}
    if not ranks:
        raise Inexact("The rank of X is unknown.")
    if ranks != {4}:
        return DECOMPOSITIONS[node.op](node)
    return emit_at(19, node, node.inputs, mode=_OLD_MODES.get(node.attr("mode"), node.attr("mode")))


@up_to(16, "RoiAlign")
def state_the_unshifted_mode(node: Node) -> Rewritten:
    return emit_at(16, node, node.inputs, coordinate_transformation_mode="output_half_pixel")


@down_from(16, "RoiAlign")
def imply_the_unshifted_mode(node: Node) -> Rewritten:
    """Shifting the rois would not do for half_pixel: version 10 also widens those below one pixel."""
    if node.attr("coordinate_transformation_mode") == "half_pixel":
        return DECOMPOSITIONS[node.op](node)
    return emit_at(15, node, node.inputs, coordinate_transformation_mode=None)


@down_from(11, "DepthToSpace")
@down_from(28, "SpaceToDepth")
def reorder_by_reshaping(node: Node) -> Rewritten:
    return DECOMPOSITIONS[node.op](node) if node.attr("mode") == "CRD" else None


@down_from(29, "CausalConvWithState")
def dilate_by_slicing(node: Node) -> Rewritten:
    return DECOMPOSITIONS[node.op](node) if node.attr("dilation") != 1 else None


def transposed_padding(node: Node) -> list[tuple[Any, Any]]:
    """What a ConvTranspose trims before and after each axis, with `auto_pad` and `output_shape` worked out.

    An `output_shape` beyond the natural size adds elements at the end, which is a negative amount here.
    """
    x, w, *_ = node.operands
    windows = read_windows(node.attr, node.attr("kernel_shape") or core.dims(w)[2:])
    extras, shape = node.attr("output_padding") or [0] * len(windows), node.attr("output_shape")
    if not shape and not windows[0].same:
        return [(window.begin, window.end) for window in windows]
    pairs = []
    for axis, (window, extra) in enumerate(zip(windows, extras, strict=True), -len(windows)):
        count = core.dims(x)[axis]
        total = window.span(count) + extra - (shape[axis] if shape else count * window.stride)
        if isinstance(total, int) and total < 0 and window.same and shape:
            raise Inexact("Implementations disagree on auto_pad where it asks for negative pads. Give explicit pads.")
        trimmed = max(total, 0) if isinstance(total, int) else op("Where", total > 0, total, 0)
        begin = trimmed // 2 if window.auto_pad == "SAME_UPPER" else trimmed - trimmed // 2
        pairs.append((begin, total - begin))
    return pairs


@up_to(11, "ConvTranspose")
def check_the_odd_pad(node: Node) -> Rewritten:
    """With `output_shape`, version 1 puts an odd pad on the other side. onnxruntime treats it as version 11."""
    if node.attr("output_shape") and not all(
        isinstance(begin, int) and (begin == end or end < 0) for begin, end in transposed_padding(node)
    ):
        raise Inexact("Implementations disagree on where output_shape puts an odd pad before 11. Give explicit pads.")
    return None


@down_from(11, "ConvTranspose")
def state_the_pads(node: Node) -> Rewritten:
    if not node.attr("output_shape") and not node.attr("auto_pad").startswith("SAME"):
        return None
    begins, ends = zip(*transposed_padding(node), strict=True)
    if not all(isinstance(begin, int) for begin in begins):
        raise Inexact("Its pads depend on sizes that are known only at run time.")
    extras = node.attr("output_padding") or [0] * len(ends)
    extras = [extra + max(-end, 0) for extra, end in zip(extras, ends, strict=True)]
    pads = [*begins, *(max(end, 0) for end in ends)]
    return emit_at(10, node, node.inputs, auto_pad=None, output_shape=None, pads=pads, output_padding=extras)


def _windows(node: Node) -> list[Window]:
    return read_windows(node.attr, node.attr("kernel_shape"))


def _last_window_differs(node: Node) -> bool:
    """From 22 on, a window that would start beyond the input is dropped. onnxruntime always drops it."""
    windows, sizes = _windows(node), node.x._type.shape
    if sizes is None:
        return any(window.may_start_in_padding for window in windows)
    return any(w.count(size) != w.count_all(size) for w, size in zip(windows, sizes[2:], strict=True))


@up_to(22, *_POOLS)
def check_the_last_window(node: Node) -> Rewritten:
    if _last_window_differs(node):
        raise Inexact("Its meaning changed at opset 22.")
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
        raise Inexact("Implementations disagree on auto_pad with dilations. Give explicit pads.")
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
        raise Inexact("Implementations disagree on this ceil_mode. Give 0 or 1, and leave auto_pad out.")
    sizes = [None] * len(windows) if x.shape is None else core.dims(x)[2:]
    begins, ends = [window.begin for window in windows], list(map(_room_at_the_end, windows, sizes))
    if node.attr("count_include_pad") and any(pads := node.attr("pads") or ()):
        counted = [min(end, window.end) for end, window in zip(ends, windows, strict=True)]
        x = x.pad([0, 0, *pads[: len(windows)], 0, 0, *counted])
        begins, ends = [0] * len(windows), [end - own for end, own in zip(ends, counted, strict=True)]
    convolves = version in (18, 19) and _is_dilated(node)
    if not convolves and any(end >= window.kernel for end, window in zip(ends, windows, strict=True)):
        raise Inexact("Without ceil_mode its pads would reach kernel_shape.")
    return emit_at(node.opset, node, [x], ceil_mode=None, count_include_pad=None, pads=begins + ends)


def _room_at_the_end(window: Window, size: Any) -> int:
    if isinstance(size, int):
        return int(max(window.span(window.count(size)) - window.begin - size, 0))
    return int(min(window.end + window.stride, window.extent) - 1)
