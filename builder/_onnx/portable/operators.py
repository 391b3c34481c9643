"""Portable forms of single ops."""

import math

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ops.families.conv import padding
from builder._ops.versions import Rewrite, Rewritten
from builder._ops.workarounds.registry import emit_again
from verify._exports import INT64, read_windows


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
    y = y.reshape(batch, filters, *counts)
    return [y + bias[0].unsqueeze(list(range(1, len(counts) + 1))) if bias else y]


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


FORMS: dict[str, Rewrite] = {"Conv": _conv_as_product, **dict.fromkeys(["RNN", "GRU", "LSTM"], _state_initial_states)}
