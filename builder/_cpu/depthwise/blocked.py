"""A depthwise convolution by onnxruntime's NCHWc kernels, which are five times as fast as its Conv.

A kernel is laid out in blocks as one image is.
"""

from collections.abc import Callable, Sequence

from attrs import evolve

from builder._autodiff.custom import custom_gradient
from builder._cpu.nchwc import block_size, emit, from_hwnc, to_hwnc, window_attributes
from builder._ir import loops
from builder._ir.array import core, shapes
from builder._ir.branches import choose
from builder._ir.value import Value
from verify._exports import FLOAT32, Window

Reorder = Callable[[Value], Value]


def convolve(image: Value, w: Value, windows: Sequence[Window], is_hwnc: bool) -> Value:
    """Convolves an image in HWNC or NCHW order, and gives the result in the same order."""
    axis, to_blocks, from_blocks = (3, from_hwnc, to_hwnc) if is_hwnc else (1, _from_nchw, _to_nchw)
    channels = int(w.shape[0])
    if missing := -channels % block_size():
        image, w = image.pad([(0, missing)], axes=[axis]), w.pad([(0, missing)], axes=[0])
    x = _reorder(image, to_blocks, from_blocks)
    kernel = w.reshape(-1, block_size(), w[0].size).swapaxes(1, 2).reshape(w.shape)

    def rule(g: Value) -> list[Value]:
        return [_spread(g, kernel, windows, x), _kernel_gradient(x, g, windows).reshape(w.shape)]

    y = custom_gradient(x._graph, _conv(x, kernel, windows), [x, kernel], rule)
    return shapes.crop(_reorder(y, from_blocks, to_blocks), [axis], [0], [channels])


def _spread(g: Value, kernel: Value, windows: Sequence[Window], x: Value) -> Value:
    """The gradient of `x`: `g` with zeros in the gaps of its stride, convolved with the flipped kernel."""
    batch, channels, height, width = core.dims(g)
    down, across = (window.stride for window in windows)
    if down * across > 1:
        g = g.reshape(batch * (channels // block_size()) * height, 1, width, block_size())
        g = g.pad([(0, (across - 1) * block_size())], axes=[3]).pad([(0, down - 1)], axes=[1])
        g = g.reshape(batch, channels, height * down, width * across)
    back = []
    for window, size, length in zip(windows, core.dims(x)[2:], core.dims(g)[2:], strict=True):
        end = size + window.begin - length if isinstance(size, int) else window.extent - 1 - window.end
        back.append(evolve(window, stride=1, begin=window.extent - 1 - window.begin, end=max(end, 0)))
    flipped = shapes.flip(kernel.reshape(channels // block_size(), -1, block_size()), [1]).reshape(kernel.shape)
    return core.shaped_like(_crop(_conv(g, flipped, back), core.dims(x)[2:]), x)


def _kernel_gradient(x: Value, g: Value, windows: Sequence[Window]) -> Value:
    """Convolves each image with its own cotangent, with stride and dilation exchanged, and adds up the results."""
    graph, (_, channels, *counts) = x._graph, g._type.shape or ()
    sizes = [window.kernel for window in windows]
    zeros = core.full(graph, [1, channels, *sizes], 0, FLOAT32)
    swapped = [
        evolve(window, kernel=count, stride=window.dilation, dilation=window.stride)
        for window, count in zip(windows, counts, strict=True)
    ]

    def scan() -> Value:
        body = loops.open_body(graph)
        image, cotangent = loops.row_of(body, x.unsqueeze(1)), loops.row_of(body, g.unsqueeze(2))
        total = loops.carry(body, zeros)
        with graph.inside(body):
            updated = total + _crop(_conv(image, cotangent, swapped), sizes)
        return loops.close(body, {total: updated}, [])[0][0]

    return choose(core.dims(x)[0] > 0, scan, lambda: zeros)  # onnxruntime's Scan fails on zero rows


def _conv(x: Value, kernel: Value, windows: Sequence[Window]) -> Value:
    batch, channels, *sizes = x._type.shape or ()
    return emit(
        "Conv",
        [x._graph.read(x), x._graph.read(kernel)],
        (batch, channels, *(window.count(size) for window, size in zip(windows, sizes, strict=True))),
        group=channels,
        **window_attributes(windows),
    )


def _crop(x: Value, sizes: core.Dims) -> Value:
    batch, channels, height, width = core.dims(x)
    blocks = x.reshape(batch, channels // block_size(), height, width, block_size())
    cropped = shapes.crop(blocks, [2, 3], [0, 0], sizes)
    return x if cropped is blocks else cropped.reshape(batch, channels, *sizes)


def _reorder(x: Value, there: Reorder, back: Reorder) -> Value:
    return custom_gradient(x._graph, there(x), [x], back)


def _from_nchw(x: Value) -> Value:
    return emit("ReorderInput", [x], x._type.shape or ())


def _to_nchw(x: Value) -> Value:
    return emit("ReorderOutput", [x], x._type.shape or (), channels=x.shape[1])
