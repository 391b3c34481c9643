"""Convolutions. With a kernel for each row, as in a kernel's gradient for each example, they multiply patches."""

import math
from collections.abc import Sequence

from attrs import evolve

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.value import Value
from builder._ops.batching.images import merge_batches
from builder._ops.batching.registry import Call, Results, batching
from builder._ops.families.conv import padding
from verify._exports import Window, read_windows


@batching("Conv", "ConvTranspose")
def _conv(call: Call) -> Results:
    node = call.node
    if call.maps_only(0):
        return merge_batches(call)
    windows = read_windows(node.attr, call.dims(1)[2:])
    if call.maps_only(0, 2):
        y = call.unmerged(call.emit(call.merged(0), call[1])[0]) if 0 in call.mapped else call.emit(call[0], call[1])[0]
    elif node.op == "Conv":
        y = _multiply_patches(call[0], call[1], windows, node.attr("group"))
    elif windows[0].same or node.attr("output_shape"):
        return None
    else:
        y = _transposed(call, windows)
    return y if call.optional(2) is None else y + call.aligned(2, 2).unsqueeze(list(range(2 - call.rank(), 0)))


def _multiply_patches(x: Value, w: Value, windows: Sequence[Window], group: int) -> Value:
    """Convolves `x`, which may be shared, with the mapped kernel `w`."""
    graph, first = x._graph, x.ndim - len(windows)  # the first spatial axis
    (*rows, batch, _), sizes = core.dims(x)[:first], core.dims(x)[first:]
    count, filters, channels, *kernel = core.dims(w)
    pairs = [padding(window, size) for window, size in zip(windows, sizes, strict=True)]
    x = x.pad([pair[side] for side in (0, 1) for pair in pairs], axes=range(first, x.ndim))
    steps = [window.count(size) for window, size in zip(windows, sizes, strict=True)]
    for axis, (window, length) in reversed(list(enumerate(zip(windows, steps, strict=True), first))):
        taps = core.arange(graph, window.kernel).unsqueeze(1) * window.dilation
        x = op("Gather", x, taps + core.arange(graph, length) * window.stride, axis=axis)
    # From [batch, channels, tap, step, tap, step...] to [channels, taps..., batch, steps...].
    x = x.transpose([*range(len(rows)), first - 1, *range(first, x.ndim, 2), first - 2, *range(first + 1, x.ndim, 2)])
    depth = channels * math.prod(kernel)
    patches = x.reshape([*rows, group, depth, batch * math.prod(steps)])
    y = w.reshape([count, group, filters // group, depth]) @ patches
    return y.reshape([count, filters, batch, *steps]).swapaxes(1, 2)


def _transposed(call: Call, windows: Sequence[Window]) -> Value:
    """A ConvTranspose is a Conv of the input, with zeros between its elements, and the reversed kernel."""
    x, group = call[0], call.node.attr("group")
    extras, plain = call.node.attr("output_padding") or [0] * len(windows), []
    for axis, (window, extra) in enumerate(zip(windows, extras, strict=True), x.ndim - len(windows)):
        sizes, gap, reach = core.dims(x), window.stride - 1, window.extent - 1
        if gap:
            sizes[axis] *= window.stride
            x = x.unsqueeze(axis + 1).pad([0, gap], axes=[axis + 1]).reshape(sizes)
        # Padding goes on before any is trimmed, since more may be trimmed than the input has.
        x = x.pad([reach, reach + extra], axes=[axis])
        x = shapes.crop(x, [axis], [window.begin], [core.dims(x)[axis] - gap - window.begin - window.end])
        plain.append(evolve(window, stride=1, begin=0, end=0))
    channels, filters, *kernel = call.dims(1)
    w = shapes.flip(call[1], range(3, call[1].ndim)).reshape([call.count, group, channels // group, filters, *kernel])
    w = w.swapaxes(2, 3).reshape([call.count, group * filters, channels // group, *kernel])
    return _multiply_patches(x, w, plain, group)
