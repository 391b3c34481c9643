"""Convolutions on onnxruntime's own kernels for the NCHWc layout, in which a block of channels fills a register.

They are about twice as fast as its Conv, but it chooses them only for a constant kernel. So here the graph reorders the
kernel at each step.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from attrs import evolve
from onnx import helper

from builder._ir.array import core, shapes
from builder._ir.dim import size_of
from builder._ir.foreign import foreign_node
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from builder._runtime.session import open_session, session_options
from verify._exports import FLOAT32, Type, Window, read_windows

_DOMAIN = helper.make_opsetid("com.microsoft.nchwc", 1)
_MAX_WASTE = 1.5  # how many times the products may grow when the channels are padded to whole blocks
_MIN_WORK = 2**20  # multiply-adds
_MIN_PIXELS = 256  # of a batch: with fewer, reordering the kernel costs more than it saves


def blocked_convolution(node: Node) -> Rewritten:
    """Replaces a Conv, or a ConvTranspose of stride 1, if the processor has the kernels and they are faster."""
    if node.op not in ("Conv", "ConvTranspose") or node.attr("group") != 1 or node.y.dtype != FLOAT32:
        return None
    x, w, *bias = node.operands
    shape = core.fixed_shape(w)
    if not shape or len(shape) > 4 or x.shape is None or node.y.shape is None or node.y.shape[1] not in shape[:2]:
        return None
    windows = _windows(node, shape[2:])
    if windows is None or not gains(node.y, shape):
        return None
    if node.op == "ConvTranspose":
        w = shapes.flip(w.flatten(2), [1]).reshape(shape).swapaxes(0, 1)
    if len(windows) == 1:
        x, windows = x.unsqueeze(2), [Window(1, 1, 1, 0, 0, "NOTSET", False), *windows]
    y = _convolve(x, w, bias, windows, [1, *node.y.shape[2:]][-2:])
    return [core.shaped_like(y.squeeze(2) if len(shape) == 3 else y, node.y)]


@cache
def block_size() -> int:
    """The channels in a block, which depend on the processor. It is 0 if onnxruntime has no such kernels for it."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph([helper.make_node("ReorderInput", "x", "y", domain=_DOMAIN.domain)], "probe", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21), _DOMAIN], ir_version=10)
    try:
        (block,) = open_session(model, session_options(1), None, False).run(None, {"x": np.zeros((1, 4, 1, 1), "f")})
    except Exception:  # onnxruntime's errors have no base class of their own
        return 0
    return int(block.shape[1]) if block.shape[1] > 4 else 0


def _windows(node: Node, kernel: Sequence[int]) -> list[Window] | None:
    """The windows of an equal Conv, if none lies wholly in the padding. A ConvTranspose's kernel must be flipped."""
    windows = read_windows(node.attr, kernel)
    if windows[0].same:
        return None
    if node.op == "ConvTranspose":
        if node.attr("output_shape") or any(node.attr("output_padding") or ()) or any(w.stride > 1 for w in windows):
            return None
        windows = [evolve(w, begin=w.extent - 1 - w.begin, end=w.extent - 1 - w.end) for w in windows]
    return windows if all(0 <= pad < w.extent for w in windows for pad in (w.begin, w.end)) else None


def gains(y: Value, shape: Sequence[Any]) -> bool:
    """Whether the blocked form is faster for a result and a kernel's shape. One tap is a matrix product already."""
    size, pixels = math.prod(shape), core.usual_count(y) // max(int(y.shape[1]), 1)
    if math.prod(shape[2:]) == 1 or pixels < _MIN_PIXELS or pixels * size < _MIN_WORK or not block_size():
        return False
    return _whole_blocks(shape[0]) * _whole_blocks(shape[1]) <= _MAX_WASTE * shape[0] * shape[1]


def _whole_blocks(channels: int) -> int:
    return channels + -channels % block_size()


def _convolve(x: Value, w: Value, bias: Sequence[Value], windows: Sequence[Window], counts: Sequence[Any]) -> Value:
    block, (filters, channels, *_), (batch, _, *sizes) = block_size(), core.dims(w), x.shape
    wide, deep, kernel = _whole_blocks(filters), _whole_blocks(channels), [window.kernel for window in windows]
    w = _padded(_padded(w, 0, wide - filters), 1, deep - channels)
    # To [filter block, channel block, tap, channel, filter], by two transposes that onnxruntime has fast kernels for.
    w = w.reshape(wide // block, block, -1).swapaxes(1, 2).reshape(-1, block, math.prod(kernel), block).swapaxes(1, 2)
    x = emit("ReorderInput", [_padded(x, 1, -channels % 4)], (batch, deep, *sizes))
    y = emit(
        "Conv",
        [x, w.reshape(wide, deep, *kernel), *(_padded(vector, 0, wide - filters) for vector in bias)],
        (batch, wide, *counts),
        strides=[window.stride for window in windows],
        dilations=[window.dilation for window in windows],
        pads=[window.begin for window in windows] + [window.end for window in windows],
    )
    return emit("ReorderOutput", [y], (batch, filters, *counts), channels=filters)


def _padded(x: Value, axis: int, amount: int) -> Value:
    return x.pad([(0, amount)], axes=[axis]) if amount else x


def emit(op_type: str, inputs: Sequence[Value], shape: tuple[Any, ...], **attrs: Any) -> Value:
    """Adds one of onnxruntime's NCHWc ops. A blocked tensor declares its shape in NCHW order."""
    graph = inputs[0]._graph
    if _DOMAIN not in graph.metadata.header.opset_import:
        header = onnx.ModelProto(opset_import=[_DOMAIN])  # a new one, since passes share theirs
        header.MergeFrom(graph.metadata.header)
        graph.metadata.header = header
    proto = helper.make_node(op_type, [], [], domain=_DOMAIN.domain, **attrs)
    return graph.add(
        foreign_node(graph, proto, [*map(graph.read, inputs)], graph.opset, pure=True),
        [Type(FLOAT32, tuple(map(size_of, shape)))],
    )[0]
