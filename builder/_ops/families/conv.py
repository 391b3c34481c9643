"""Conv and ConvTranspose. A tap is one position of the kernel."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from attrs import evolve

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import ranked
from builder._ops.gradients import REMARKS, gradient
from builder._ops.versions import Rewritten, Unsupported, down_from, emit_at, up_to
from verify._exports import Window, read_windows

# The weight gradient takes a matrix product for each tap on images this large, with kernels this small.
_MAX_TAPS, LARGE_IMAGE = 27, 4096


def ranked_input(node: Node) -> Value:
    """A convolution's or a pool's data. If its rank is unknown, as after an If that may squeeze, it is the result's."""
    return ranked(node.x, ranked(node.y).ndim)


def windows_of(node: Node) -> list[Window]:
    return read_windows(node.attr, node.attr("kernel_shape") or core.dims(node.operands[1])[2:])


def padding(window: Window, size: Any) -> tuple[Any, Any]:
    """The padding before and after an axis, with `auto_pad` worked out."""
    if not window.same:
        return window.begin, window.end
    total = window.same_padding(size)
    if isinstance(window.extent, int) and window.extent >= window.stride:
        return window.split_padding(total)
    # SAME never crops. The quotient is -1 for a negative total, and else 0.
    return window.split_padding(total * (1 + total // (window.stride + window.extent)))


def fixed_windows(node: Node) -> list[Window] | None:
    """A convolution's windows with explicit pads, if those are fixed and no window lies wholly in them."""
    windows = windows_of(node)
    if node.op == "Conv":
        pairs = list(map(padding, windows, core.dims(ranked_input(node))[2:]))
        windows = [evolve(w, begin=b, end=e, auto_pad="NOTSET") for w, (b, e) in zip(windows, pairs, strict=True)]
    elif node.attr("output_shape") or windows[0].same:
        return None
    fit = all(isinstance(pad, int) and pad < window.extent for window in windows for pad in (window.begin, window.end))
    return windows if fit else None


def _transposed_padding(node: Node) -> list[tuple[Any, Any]]:
    """What a ConvTranspose trims before and after each axis, with `auto_pad` and `output_shape` worked out.

    An `output_shape` beyond the natural size adds elements at the end, which is a negative amount here.
    """
    x, windows = ranked_input(node), windows_of(node)
    extras, shape = node.attr("output_padding") or [0] * len(windows), node.attr("output_shape")
    if not shape and not windows[0].same:
        return [(window.begin, window.end) for window in windows]
    pairs = []
    for axis, (window, extra) in enumerate(zip(windows, extras, strict=True), -len(windows)):
        count = core.dims(x)[axis]
        total = window.span(count) + extra - (shape[axis] if shape else count * window.stride)
        if isinstance(total, int) and total < 0 and window.same and shape:
            raise Unsupported(
                "Implementations disagree on auto_pad where it asks for negative pads. Give explicit pads."
            )
        trimmed = max(total, 0) if isinstance(total, int) else op("Where", total > 0, total, 0)
        begin = trimmed // 2 if window.auto_pad == "SAME_UPPER" else trimmed - trimmed // 2
        pairs.append((begin, total - begin))
    return pairs


# Gradients
#
# Conv computes y[n, m, i] = sum over c and k of x[n, c, i * stride + k * dilation] * w[m, c, k].
# Its gradient for x sends each y back through the same taps, which is a ConvTranspose. Its gradient for
# w sums over n and i instead: a Conv of x with g, in which batch and channels trade places, and so do
# stride and dilation. On large inputs a matrix product for each tap is faster. ConvTranspose is the same
# sum with x and y exchanged.


def spread(g: Value, w: Value, windows: Sequence[Window], sizes: core.Dims, group: int) -> Value:
    """Each element of `g`, added through `w` to the input positions that its window covered."""
    begins, ends, extras, starts = [], [], [], []
    for window, size, count in zip(windows, sizes, core.dims(g)[2:], strict=True):
        begin, _ = padding(window, size)
        surplus = window.span(count) - begin - size
        # ConvTranspose trims by attributes. Amounts known only at run time are left to a Slice.
        fixed = isinstance(begin, int) and isinstance(surplus, int)
        begins.append(begin if fixed else 0)
        ends.append(max(surplus, 0) if fixed else 0)
        extras.append(max(-surplus, 0) if fixed else window.stride - 1)
        starts.append(0 if fixed else begin)
    full = op("ConvTranspose", g, w, group=group, pads=begins + ends, output_padding=extras, **_steps(windows))
    return shapes.crop(full, range(2, g.ndim), starts, sizes)


def _kernel_gradient(x: Value, g: Value, windows: Sequence[Window], group: int) -> Value:
    batch, channels, *sizes = core.dims(x)
    pairs = [padding(window, size) for window, size in zip(windows, sizes, strict=True)]
    pads: Any = [pair[side] for side in (0, 1) for pair in pairs]
    if _is_faster_by_taps(x, g, windows):
        return _by_taps(x.pad(pads, axes=range(2, x.ndim)), g, windows, group)
    if not all(isinstance(amount, int) for amount in pads):
        x, pads = x.pad(pads, axes=range(2, x.ndim)), None
    if group == 1:
        x = x.swapaxes(0, 1)
    else:
        sizes = core.dims(x)[2:]
        x = x.reshape(batch, group, channels // group, *sizes).swapaxes(0, 2)
        x = x.reshape(channels // group, group * batch, *sizes)
    steps = _steps(windows)
    taps = op(
        "Conv", x, g.swapaxes(0, 1), group=group, pads=pads, strides=steps["dilations"], dilations=steps["strides"]
    )
    return shapes.crop(taps.swapaxes(0, 1), range(2, x.ndim), [0] * len(windows), [w.kernel for w in windows])


def _is_faster_by_taps(x: Value, g: Value, windows: Sequence[Window]) -> bool:
    """Whether a product for each tap beats a Conv, which is slow for a window as large as `g`. It needs opset 10."""
    taps, size = math.prod(window.kernel for window in windows), math.prod(core.dims(x)[1:])
    few = isinstance(taps, int) and taps <= _MAX_TAPS and isinstance(x.shape[1], int) and isinstance(g.shape[1], int)
    return few and g._graph.opset >= 10 and (not isinstance(size, int) or size >= LARGE_IMAGE)


def _by_taps(padded: Value, g: Value, windows: Sequence[Window], group: int) -> Value:
    batch, filters, *counts = core.dims(g)
    channels, length = padded.shape[1] // group, batch * math.prod(counts)
    padded, rows = padded.swapaxes(0, 1), g.swapaxes(0, 1).reshape(group, filters // group, length)
    products = []
    for taps in itertools.product(*(range(window.kernel) for window in windows)):
        starts = [tap * window.dilation for tap, window in zip(taps, windows, strict=True)]
        ends = [start + (n - 1) * window.stride + 1 for start, n, window in zip(starts, counts, windows, strict=True)]
        seen = op("Slice", padded, starts, ends, list(range(2, g.ndim)), _steps(windows)["strides"])
        seen = seen.reshape(group, channels, length)
        product = (rows * seen).sum(2) if channels == 1 and filters == group else rows @ seen.swapaxes(1, 2)
        products.append(product.reshape(filters, channels, 1))
    return op("Concat", *products, axis=2).reshape(filters, channels, *(window.kernel for window in windows))


def _steps(windows: Sequence[Window]) -> dict[str, list[int]]:
    return {"strides": [w.stride for w in windows], "dilations": [w.dilation for w in windows]}


def _untrimmed(node: Node, g: Value) -> tuple[Value, list[Window]]:
    """A ConvTranspose's cotangent, and the windows with fixed pads that lead from there back to its input."""
    pairs = _transposed_padding(node)
    if not all(isinstance(amount, int) for pair in pairs for amount in pair):
        g, pairs = g.pad(pairs, axes=range(2, 2 + len(pairs))), [(0, 0)] * len(pairs)
    trims = zip(windows_of(node), pairs, strict=True)
    return g, [evolve(window, begin=begin, end=max(end, 0), auto_pad="NOTSET") for window, (begin, end) in trims]


@gradient("Conv")
def conv_input(node: Node, g: Value) -> Value:
    x, w = ranked_input(node), node.operands[1]
    return spread(g, w, windows_of(node), core.dims(x)[2:], node.attr("group"))


@gradient("Conv", of=1)
def conv_weight(node: Node, g: Value) -> Value:
    return _kernel_gradient(ranked_input(node), g, windows_of(node), node.attr("group"))


REMARKS["ConvTranspose"] = (
    "Refused where implementations disagree: an output_shape that asks a SAME auto_pad for negative pads, or that "
    "before opset 11 may need an odd pad."
)


@gradient("ConvTranspose")
def transposed_input(node: Node, g: Value) -> Value:
    x, w = ranked_input(node), node.operands[1]
    g, windows = _untrimmed(node, g)
    pads = [window.begin for window in windows] + [window.end for window in windows]
    full = op("Conv", g, w, group=node.attr("group"), pads=pads, **_steps(windows))
    return shapes.crop(full, range(2, x.ndim), [0] * (x.ndim - 2), core.dims(x)[2:])


@gradient("ConvTranspose", of=1)
def transposed_weight(node: Node, g: Value) -> Value:
    g, windows = _untrimmed(node, g)
    return _kernel_gradient(g, ranked_input(node), windows, node.attr("group"))


@gradient("Conv", "ConvTranspose", of=2)
def bias(node: Node, g: Value) -> Value:
    return g.sum([0, *range(2, g.ndim)])


# Versions


@up_to(11, "ConvTranspose")
def check_the_odd_pad(node: Node) -> Rewritten:
    """With `output_shape`, version 1 puts an odd pad on the other side. onnxruntime treats it as version 11."""
    if node.attr("output_shape") and not all(
        isinstance(begin, int) and (begin == end or end < 0) for begin, end in _transposed_padding(node)
    ):
        raise Unsupported(
            "Implementations disagree on where output_shape puts an odd pad before 11. Give explicit pads."
        )
    return None


@down_from(11, "ConvTranspose")
def state_the_pads(node: Node) -> Rewritten:
    if not node.attr("output_shape") and not node.attr("auto_pad").startswith("SAME"):
        return None
    begins, ends = zip(*_transposed_padding(node), strict=True)
    if not all(isinstance(begin, int) for begin in begins):
        raise Unsupported("Its pads depend on sizes that are known only at run time.")
    extras = node.attr("output_padding") or [0] * len(ends)
    extras = [extra + max(-end, 0) for extra, end in zip(extras, ends, strict=True)]
    pads = [*begins, *(max(end, 0) for end in ends)]
    return emit_at(10, node, node.inputs, auto_pad=None, output_shape=None, pads=pads, output_padding=extras)
