"""onnxruntime's ops for the NCHWc layout, in which a block of channels fills a register.

An image lies as [batch, channels / block, height, width, block], but its tensor declares the shape of NCHW.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from attrs import evolve
from onnx import helper

from builder._cpu.private_ops import private_op
from builder._ir.array import core, shapes
from builder._ir.foreign import qualified
from builder._ir.node import Node
from builder._ir.value import Value
from builder._runtime.session import open_session, session_options
from verify._exports import Window

_DOMAIN = helper.make_opsetid("com.microsoft.nchwc", 1)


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


def emit(op_type: str, inputs: Sequence[Value], shape: Sequence[Any], **attrs: Any) -> Value:
    """Adds one of the NCHWc ops."""
    return private_op(_DOMAIN.domain, op_type, inputs, shape, **attrs)


def producer(x: Value, op_type: str) -> Node | None:
    """The node that makes `x`, behind any Identity nodes, if it is this NCHWc op."""
    node = core.behind_identities(x)._node
    return node if node and node.op == qualified(_DOMAIN.domain, op_type) else None


def attributes_of(node: Node) -> dict[str, Any]:
    assert node.source
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.source.attribute}


def swap_blocks(x: Value) -> Value:
    """Transposes a matrix whose elements are blocks. Unlike a Transpose, this op runs on several threads.

    `x` is [batch, rows, 1, columns * block], and the result declares [batch, columns * block, rows, 1].
    """
    batch, rows, _, length = x._type.shape or ()
    return emit("ReorderInput", [x], (batch, length, rows, 1), channels_last=1)


def from_hwnc(image: Value) -> Value:
    height, width, batch, channels = core.dims(image)
    return swap_blocks(image.reshape(1, height * width, 1, batch * channels)).reshape(batch, channels, height, width)


def to_hwnc(x: Value) -> Value:
    batch, channels, height, width = core.dims(x)
    rows = x.reshape(1, batch * (channels // block_size()), 1, height * width * block_size())
    return swap_blocks(rows).reshape(height, width, batch, channels)


def kernel_in_blocks(w: Value) -> Value:
    """Lays a kernel out as [filter block, channel block, tap, channel, filter], by two transposes that are fast."""
    block, (filters, _, *taps) = block_size(), core.dims(w)
    by_filters = w.reshape(filters // block, block, -1).swapaxes(1, 2)
    return by_filters.reshape(-1, block, math.prod(taps), block).swapaxes(1, 2).reshape(w.shape)


def kernel_from_blocks(w: Value, shape: core.Dims) -> Value:
    """The inverse of `kernel_in_blocks`."""
    block, (filters, _, *taps) = block_size(), shape
    by_filters = w.reshape(-1, math.prod(taps), block, block).swapaxes(1, 2)
    return by_filters.reshape(filters // block, -1, block).swapaxes(1, 2).reshape(shape)


def flipped(w: Value, windows: Sequence[Window]) -> tuple[Value, list[Window]]:
    """The kernel and the windows of the Conv that equals a ConvTranspose of stride 1."""
    back = [evolve(each, begin=each.extent - 1 - each.begin, end=each.extent - 1 - each.end) for each in windows]
    return shapes.flip(w.flatten(2), [1]).reshape(w.shape).swapaxes(0, 1), back


def window_attributes(windows: Sequence[Window]) -> dict[str, list[int]]:
    pads = [window.begin for window in windows] + [window.end for window in windows]
    return {"strides": [w.stride for w in windows], "dilations": [w.dilation for w in windows], "pads": pads}
