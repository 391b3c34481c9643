"""The gradient of a convolution's kernel as a product of shifted copies of its input and its cotangent, in NCHW order.

For 3 x 3 taps, three copies of the input, a column apart, are multiplied with three of the cotangent, a row apart. That
gives all nine taps in one product, which is three times as high and wide as that of one tap.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from builder._autodiff.custom import custom_gradient
from builder._ir import loops
from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.branches import choose
from builder._ir.dim import size_of
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.families import conv
from verify._exports import FLOAT32, Window

_LARGE_IMAGE, _LARGE_BATCH = 2**17, 2**23  # elements of the input and the cotangent together
_FEW_PIXELS = 256  # assumed for a symbolic size: deep in a network, many channels come with small images
_MAX_ROWS = 7  # shifted copies of the cotangent
_MAX_COPIES = 2  # the input's copies in one product take about this many times the input's and the cotangent's memory


def with_shifted_gradient(node: Node) -> Value | None:
    """Returns the result of a Conv or a ConvTranspose, with this gradient for its kernel if that is the faster one."""
    x, w, *bias = node.operands
    is_transposed = node.op == "ConvTranspose"
    if x.dtype != FLOAT32 or x._graph.opset < 11 or node.attr("group") != 1 or not core.fixed_shape(w):
        return None
    if not w.size or x.shape is None or node.y.shape is None or not isinstance(x.shape[1], int):
        return None
    windows = conv.fixed_windows(node)
    if windows is None or not gains(x if is_transposed else node.y, w):
        return None

    def rule(g: Value) -> list[Value]:
        dx = conv.transposed_input(node, g) if is_transposed else conv.conv_input(node, g)
        dw = _in_little_memory(*((g, x) if is_transposed else (x, g)), w.shape, windows)
        return [dx, dw, *(conv.bias(node, g) for _ in bias)]

    return custom_gradient(x._graph, node.y, node.operands, rule)


def phases(x: Value, rows: Any, count: int, run: Any, strided: bool = False) -> Sequence[Value]:
    """Splits `x`, as [rows, count, run], along the middle axis. That is faster than Slices with a step.

    Single elements are transposed first, unless a generated kernel will read them `strided`.
    """
    if count == 1:
        return [x]
    if size_of(run) == 1 and not strided:
        return x.reshape(rows, count).T.split(1, 0)
    return x.reshape(rows, count, run).split(1, 1)


def gains(result: Value, w: Value) -> bool:
    """Whether this form is faster. Each image gives a product of the kernel's size, which must be small beside it."""
    area = math.prod(result.shape[2:])
    pixels = area if isinstance(area, int) else _FEW_PIXELS
    return bool(w.size <= 2 * pixels * (w.shape[0] + w.shape[1]))


def _in_little_memory(x: Value, g: Value, shape: Sequence[Any], windows: Sequence[Window]) -> Value:
    """Takes a large batch of large images one at a time, since the copies would otherwise be a step's peak."""
    graph, batch = x._graph, core.dims(x)[0]
    size = math.prod(core.dims(x)[1:]) + math.prod(core.dims(g)[1:])

    def at_once() -> Value:
        return _kernel_gradient(x, g, shape, windows)

    def one_by_one() -> Value:
        body = loops.open_body(graph)
        image, cotangent = (loops.row_of(body, each.unsqueeze(1)) for each in (x, g))
        total = loops.carry(body, core.full(graph, shape, 0, FLOAT32))
        with graph.inside(body):
            updated = total + _kernel_gradient(image, cotangent, shape, windows)
        return loops.close(body, {total: updated}, [])[0][0]

    if isinstance(size, int) and size < _LARGE_IMAGE:
        return at_once()
    is_large = batch * size >= _LARGE_BATCH
    return choose(is_large if isinstance(size, int) else is_large & (size >= _LARGE_IMAGE), one_by_one, at_once)


def _kernel_gradient(x: Value, g: Value, shape: Sequence[Any], windows: Sequence[Window]) -> Value:
    """Flattens each channel, so that a shift along any axis is a number of zeros before it.

    Each axis but the first gets a margin of zeros. A tap that reads past either end of a row finds them.
    """
    filters, channels, *kernel = shape
    lengths = [(size + w.stride - 1) // w.stride for w, size in zip(windows, core.dims(x)[2:], strict=True)]
    pitches = [n + math.ceil(max(w.begin, w.end) / w.stride) for w, n in zip(windows, lengths, strict=True)]
    parts, g = _flat_phases(x, [lengths[0], *pitches[1:]], windows), _flat(_extended(g, pitches[1:]))

    # For each axis and tap: how far it reads ahead in the flat channel, and from which phase.
    steps = [math.prod(pitches[axis + 1 :]) for axis in range(len(windows))]
    first, *others = [
        [(place // w.stride * step, place % w.stride) for place in range(-w.begin, w.extent - w.begin, w.dilation)]
        for w, step in zip(windows, steps, strict=True)
    ]
    shifts_g = windows[0].stride == 1 and kernel[0] <= _MAX_ROWS and filters < math.prod(kernel[1:]) * channels
    g_taps, x_axes = (first, others) if shifts_g else ([(0, 0)], [first, *others])
    start = sum(taps[-1][0] for taps in x_axes) - g_taps[0][0]
    length = start + math.prod(pitches) - sum(taps[0][0] for taps in others)
    x_copies = [
        (parts[tuple(phase for _, phase in [(0, 0)] * shifts_g + list(tap))], start - sum(ahead for ahead, _ in tap))
        for tap in itertools.product(*x_axes)
    ]

    g = _stacked([(g, start + ahead) for ahead, _ in g_taps], length)
    count = math.ceil(len(x_copies) / max(_MAX_COPIES * (channels + filters) // channels, 3))
    ends = [len(x_copies) * k // count for k in range(count + 1)]
    products = [
        (_stacked(x_copies[begin:end], length) @ g.swapaxes(1, 2)).sum(0).reshape(channels, end - begin, -1)
        for begin, end in itertools.pairwise(ends)
    ]
    taps = op("Concat", *products, axis=1) if count > 1 else products[0]
    return taps.reshape(channels, len(x_copies), filters, len(g_taps)).transpose(2, 0, 3, 1).reshape(shape)


def _flat_phases(x: Value, lengths: core.Dims, windows: Sequence[Window]) -> dict[tuple[int, ...], Value]:
    """Splits `x` by its positions modulo the strides, into parts of the `lengths`."""
    batch, channels = core.dims(x)[:2]
    sizes = [n * window.stride for n, window in zip(lengths, windows, strict=True)]
    parts = {tuple[int, ...](): _extended(x, sizes)}
    for axis in reversed(range(len(windows))):
        rows = batch * channels * math.prod(sizes[:axis]) * lengths[axis]
        split = partial(phases, rows=rows, count=windows[axis].stride, run=math.prod(lengths[axis + 1 :]))
        parts = {(phase, *key): each for key, part in parts.items() for phase, each in enumerate(split(part))}
    return {key: part.reshape(batch, channels, math.prod(lengths)) for key, part in parts.items()}


def _flat(x: Value) -> Value:
    batch, channels, *sizes = core.dims(x)
    return x.reshape(batch, channels, math.prod(sizes))


def _extended(x: Value, sizes: core.Dims) -> Value:
    """Appends zeros to the last axes, up to the `sizes`. Unlike a Pad, a Concat runs on several threads."""
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        x = _joined([x, size - core.dims(x)[axis]], x, axis)
    return x


def _stacked(copies: Sequence[tuple[Value, Any]], length: Any) -> Value:
    """Returns [batch, channel * copy, `length`]. Each copy has a number of zeros before it, and the rest after it."""
    batch, channels, size = core.dims(copies[0][0])
    pieces, rest = [], 0
    for x, before in copies:
        pieces += [rest + before, x]
        rest = length - before - size
    return _joined([*pieces, rest], copies[0][0], 2).reshape(batch, channels * len(copies), length)


def _joined(pieces: Sequence[Any], like: Value, axis: int) -> Value:
    """Concatenates values, and runs of zeros that are given by their lengths."""
    sizes = core.dims(like)
    values = [
        x if isinstance(x, Value) else core.full(like._graph, [*sizes[:axis], x, *sizes[axis + 1 :]], 0, FLOAT32)
        for x in pieces
        if not isinstance(x, int) or x
    ]
    return op("Concat", *values, axis=axis) if len(values) > 1 else values[0]
