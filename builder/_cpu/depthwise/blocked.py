"""A depthwise convolution by onnxruntime's NCHWc kernels, which are five times as fast as its Conv.

They take images in blocks: [batch, channels / block, height, width, block], where a block fills a register. Their
tensors declare the shapes of NCHW all the same. A kernel is laid out as one image is.
"""

import platform
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from attrs import evolve
from onnx import helper

from builder._ir import loops
from builder._ir.array import core, shapes
from builder._ir.branches import branch
from builder._ir.foreign import foreign_node
from builder._ir.graph import BASE_OPSET, Graph
from builder._ir.value import Value
from builder._runtime.session import Session
from builder._util.errors import RunError
from verify._exports import FLOAT32, Shape, Type, Window

_DOMAIN = "com.microsoft.nchwc"


@cache
def block_size() -> int:
    """The channels in a block on this processor, or 0 if it has no such kernels."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return 0
    graph = Graph(BASE_OPSET, 0)
    pixel = graph.constant(np.zeros((1, 1, 1, 4), FLOAT32))
    padded = _emit("ReorderInput", [pixel], None, channels_last=1)
    try:
        return Session(graph, [padded], threads=1).run({})[0].size
    except RunError:
        return 0


def convolve(image: Value, w: Value, windows: Sequence[Window]) -> tuple[Value, Callable[[Value], list[Value]]]:
    """Returns the result, and the rule that gives the gradients of `image` and `w`."""
    channels = int(w.shape[0])
    x, kernel = _to_blocks(image), _to_blocks(w.transpose(2, 3, 1, 0))

    def rule(g: Value) -> list[Value]:
        taps = _from_blocks(_kernel_gradient(x, _to_blocks(g), windows), channels)
        taps = shapes.crop(taps, [0, 1], [0, 0], w.shape[2:]).transpose(3, 2, 0, 1)
        return [_spread(g, w, windows, image), taps]

    return _from_blocks(_conv(x, kernel, windows), channels), rule


def _spread(g: Value, w: Value, windows: Sequence[Window], image: Value) -> Value:
    """The gradient of the image: `g` with zeros in the gaps of its stride, convolved with the flipped kernel."""
    height, width, batch, channels = core.dims(g)
    down, across = (window.stride for window in windows)
    if down * across > 1:
        g = g.reshape(height, 1, width, 1, batch * channels).pad([(0, down - 1), (0, across - 1)], axes=[1, 3])
        g = g.reshape(height * down, width * across, batch, channels)
    back, starts = [], []
    for window, size, length in zip(windows, core.dims(image), core.dims(g), strict=False):
        begin, end = window.extent - 1 - window.begin, size + window.begin - length
        back.append(evolve(window, stride=1, begin=max(begin, 0), end=max(end, 0)))
        starts.append(max(-begin, 0))
    flipped = _to_blocks(shapes.flip(w.transpose(2, 3, 1, 0), [0, 1]))
    return shapes.crop(_from_blocks(_conv(_to_blocks(g), flipped, back), channels), [0, 1], starts, image.shape[:2])


def _kernel_gradient(x: Value, g: Value, windows: Sequence[Window]) -> Value:
    """Convolves each image with its own cotangent, with stride and dilation exchanged, and adds up the results."""
    batch, channels, *counts = core.dims(g)
    swapped = [
        evolve(window, kernel=count, stride=window.dilation, dilation=window.stride)
        for window, count in zip(windows, counts, strict=True)
    ]
    sizes = [window.count(size) for window, size in zip(swapped, x.shape[2:], strict=True)]
    zeros = core.full(x._graph, [1, channels, *sizes], 0, FLOAT32)

    def scan() -> list[Value]:
        body = loops.open_body(x._graph)
        images, cotangents = (loops.row_of(body, each.unsqueeze(1)) for each in (x, g))
        total = loops.carry(body, zeros)
        with x._graph.inside(body):
            updated = total + _conv(images, cotangents, swapped)
        return loops.close(body, {total: updated}, [])[0]

    if isinstance(batch, int):
        return scan()[0] if batch else zeros
    return branch(core.length(x, 0) > 0, scan, lambda: [zeros])[0]  # onnxruntime's Scan fails on zero rows


def _conv(x: Value, kernel: Value, windows: Sequence[Window]) -> Value:
    batch, channels, *sizes = x._type.shape or ()
    return _emit(
        "Conv",
        [x, kernel.reshape(channels, 1, *kernel.shape[2:])],
        (batch, channels, *(window.count(size) for window, size in zip(windows, sizes, strict=True))),
        group=channels,
        strides=[window.stride for window in windows],
        dilations=[window.dilation for window in windows],
        pads=[window.begin for window in windows] + [window.end for window in windows],
    )


def _to_blocks(image: Value) -> Value:
    if missing := -int(image.shape[3]) % block_size():
        image = image.pad([(0, missing)], axes=[3])
    height, width, batch, channels = core.dims(image)
    return _transposed(image.reshape(1, height * width, 1, batch * channels)).reshape(batch, channels, height, width)


def _from_blocks(x: Value, channels: int) -> Value:
    batch, padded, height, width = core.dims(x)
    rows = x.reshape(1, batch * (padded // block_size()), 1, height * width * block_size())
    return shapes.crop(_transposed(rows).reshape(height, width, batch, padded), [3], [0], [channels])


def _transposed(x: Value) -> Value:
    """Transposes a matrix whose elements are blocks, and which is shaped [1, rows, 1, columns * block]."""
    _, rows, _, length = x._type.shape or ()
    return _emit("ReorderInput", [x], (1, length, rows, 1), channels_last=1)


def _emit(op_type: str, inputs: Sequence[Value], shape: Shape | None, **attrs: Any) -> Value:
    graph, proto = inputs[0]._graph, helper.make_node(op_type, [], [], domain=_DOMAIN, **attrs)
    if all(entry.domain != _DOMAIN for entry in graph.metadata.header.opset_import):
        header = onnx.ModelProto(opset_import=[helper.make_opsetid(_DOMAIN, 1)])
        header.MergeFrom(graph.metadata.header)  # a copy, since the builder's graph has the same one
        graph.metadata.header = header
    node = foreign_node(graph, proto, [*map(graph.read, inputs)], graph.opset, pure=True)
    return graph.add(node, [Type(FLOAT32, shape)])[0]
