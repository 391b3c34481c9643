"""Portable forms of single ops."""

import math
from collections.abc import Sequence

import numpy as np

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.branches import merge
from builder._ir.node import Node
from builder._ir.value import Value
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


def _state_initial_states(node: Node) -> Rewritten:
    """Gives a recurrent node its zero states, which tract cannot make for a symbolic batch."""
    x, r = node.x, node.operands[2]
    missing = [at for at in ((5, 6) if node.op == "LSTM" else (5,)) if node.input(at) is None]
    if not missing or x.shape is None or r.shape is None:
        return None
    (directions, _, hidden), (first, second, _) = core.dims(r), core.dims(x)
    batch = first if node.attr("layout") else second
    if isinstance(batch, int):
        return None
    sizes = [batch, directions, hidden] if node.attr("layout") else [directions, batch, hidden]
    zeros = core.full(x._graph, sizes, 0, x.dtype)
    count = max(len(node.inputs), missing[-1] + 1)
    return emit_again(node, [zeros if at in missing else node.input(at) for at in range(count)])


def _ungrouped(node: Node) -> Rewritten:
    """In groups, onnx.reference adds the first group's bias to all, and needs as many outputs as inputs."""
    x, w, *bias = node.operands
    group, shape = node.attr("group"), core.fixed_shape(w)
    if group == 1 or not shape:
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


def _ranked_fillers(node: Node) -> Rewritten:
    """Gives an If's placeholders the rank of the other branch's value, since OpenVINO needs every rank.

    It also reads an empty initializer as a scalar, so each empty constant becomes a node.
    """
    graph = node.y._graph
    for own, other in (node.branches, node.branches[::-1]):
        for at, (value, opposite) in enumerate(zip(own.outputs, other.outputs, strict=True)):
            if value._array is None or value._array.size or value.dtype.kind not in "biuf":
                continue
            is_filler = value.name == "filler" and opposite._type.shape
            shape = (0,) * opposite.ndim if is_filler else value._array.shape
            with graph.inside(own):
                own.outputs[at] = op("ConstantOfShape", graph.constant(np.array(shape)), value=np.zeros(1, value.dtype))
    for y, then, otherwise in zip(node.outputs, *(branch.outputs for branch in node.branches), strict=True):
        if y._type.shape is None:
            y._type = merge(then._type, otherwise._type)
    return node.outputs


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
    "ConvTranspose": _ungrouped,
    "If": _ranked_fillers,
    "ScatterElements": _evaluated_indices,
    **dict.fromkeys(["RNN", "GRU", "LSTM"], _state_initial_states),
}
