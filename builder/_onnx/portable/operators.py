"""Portable forms of single ops."""

import math
from collections.abc import Sequence

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.assertions import runtime_assert
from builder._ops.common import size_value
from builder._ops.families.conv import padding
from builder._ops.versions import Rewrite, Rewritten
from builder._ops.workarounds.registry import emit_again
from verify._exports import INT64, read_windows

_MAX_SPLIT_GROUPS = 32


def _conv_as_product(node: Node) -> Rewritten:
    """Convolves by im2col if the kernel's size is symbolic, as in a kernel's gradient. OpenVINO and tract need that."""
    x, w, *bias = node.operands
    if x.shape is None or w.shape is None or core.fixed_shape(w):
        return None
    graph, group, (filters, _, *kernel) = x._graph, node.attr("group"), core.dims(w)
    if node.origin.phase == "forward" and not all(isinstance(size, int) for size in kernel):
        is_empty = size_value(w, math.prod(kernel)) == 0
        w = runtime_assert(is_empty, "Conv cannot run on an empty W. Give W spatial sizes of 1 or more.", w)
    windows = read_windows(node.attr, kernel)
    x = x.pad(list(map(padding, windows, core.dims(x)[2:])), axes=range(2, x.ndim))
    batch, channels, *sizes = core.dims(x)
    counts, positions = [], core.full(graph, [1, 1], 0, INT64)  # in a flat image, for each tap and each window
    for window, size in zip(windows, sizes, strict=True):
        counts.append(count := (size - window.extent) // window.stride + 1)
        taps, starts = core.arange(graph, window.kernel) * window.dilation, core.arange(graph, count) * window.stride
        rows, columns = core.dims(positions)
        positions = positions.unsqueeze([1, 3]) * size + (taps.unsqueeze(1) + starts).unsqueeze(1)
        positions = positions.reshape(rows * window.kernel, columns * count)
    length = channels // group * math.prod(kernel)
    patches = op("Gather", x.reshape(batch, channels, math.prod(sizes)), positions, axis=2)
    y = w.reshape(group, filters // group, length) @ patches.reshape(batch, group, length, math.prod(counts))
    return [_with_bias(y.reshape(batch, filters, *counts), bias, w.ndim)]


def _recurrent(node: Node) -> Rewritten:
    """tract runs a reversed node forwards, and cannot make zero states for a symbolic batch."""
    x, r = node.x, node.operands[2]
    if x.shape is None or r.shape is None or node.attr("layout"):
        return None
    (directions, _, hidden), batch = core.dims(r), core.dims(x)[1]
    inputs = [node.input(at) for at in range(max(len(node.inputs), 7 if node.op == "LSTM" else 6))]
    if not isinstance(batch, int) and isinstance(directions, int):
        zeros = core.full(x._graph, [1, batch, hidden], 0, x.dtype)
        zeros = op("Concat", *[zeros] * directions, axis=0) if directions > 1 else zeros  # or tract slices them wrongly
        inputs[5:7] = [zeros if given is None else given for given in inputs[5:7]]
    elif node.attr("direction") != "reverse":
        return None
    if node.attr("direction") != "reverse" or inputs[4] is not None:
        return emit_again(node, inputs)
    y, *states = emit_again(node, [shapes.flip(x), *inputs[1:]], direction=None)
    return [shapes.flip(y), *states]


def _conv_transpose(node: Node) -> Rewritten:
    return _with_a_spare_channel(node) if node.attr("group") == 1 else _ungrouped(node)


def _with_a_spare_channel(node: Node) -> Rewritten:
    """tract takes a uniform kernel for one channel, as in a pool's gradient, for a scalar, and then fails to load."""
    x, w, *bias = node.operands
    is_constant = w._array is not None or (w._node is not None and w._node.op == "ConstantOfShape")
    if not (is_constant and core.fixed_shape(x) and x.shape[1] == 1):
        return None
    return emit_again(node, [x.pad([0, 1], axes=[1]), w.pad([0, 1], axes=[0]), *bias])


def _ungrouped(node: Node) -> Rewritten:
    """In groups, onnx.reference adds the first group's bias to all, and needs as many outputs as inputs."""
    x, w, *bias = node.operands
    group, shape = node.attr("group"), core.fixed_shape(w)
    if not shape:
        return None
    if shape[0] != shape[1] * group and group <= _MAX_SPLIT_GROUPS:
        sizes = [shape[0] // group] * group
        xs, ws = (x._graph.emit("Split", [whole, sizes], {"axis": axis}, group) for whole, axis in ((x, 1), (w, 0)))
        y = op("Concat", *(emit_again(node, pair, group=None)[0] for pair in zip(xs, ws, strict=True)), axis=1)
    else:
        (y,) = emit_again(node, [x, w])
    return [_with_bias(y, bias, w.ndim)]


def _with_bias(y: Value, bias: Sequence[Value], rank: int) -> Value:
    return y + bias[0].unsqueeze(list(range(1, rank - 1))) if bias else y


def _crop_by_slicing(node: Node) -> Rewritten:
    """tract aborts on a Pad by a negative amount, which a Pad's gradient is."""
    if node.opset < 11 or node.attr("mode") != "constant":
        return None
    amounts, given = node.operands[1]._type.numbers, node.input(3)
    if not amounts or max(amounts) > 0 or not any(amounts):
        return None
    count = len(amounts) // 2
    starts, ends = [-amount for amount in amounts[:count]], [amount or shapes.END for amount in amounts[count:]]
    return [op("Slice", node.x, starts, ends, None if given is None else given.astype(INT64))]


def _evaluated_indices(node: Node) -> Rewritten:
    """tract keeps indices that are computed from a symbolic size as formulas, until a Cast to another type."""
    data, indices, updates = node.operands
    if core.fixed_shape(data) or indices.dtype != INT64 or not _is_offset(indices):
        return None
    return emit_again(node, [data, indices.astype("uint64").astype(INT64), updates])


def _is_offset(indices: Value) -> bool:
    while indices._node and indices._node.op in ("Reshape", "Expand", "Identity"):
        indices = indices._node.x
    return bool(indices._node and indices._node.op in ("Add", "Where"))


FORMS: dict[str, Rewrite] = {
    "Conv": _conv_as_product,
    "ConvTranspose": _conv_transpose,
    "Pad": _crop_by_slicing,
    "ScatterElements": _evaluated_indices,
    **dict.fromkeys(["RNN", "GRU", "LSTM"], _recurrent),
}
