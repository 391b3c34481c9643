"""CausalConvWithState."""

from collections.abc import Sequence
from functools import reduce

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import shifted_slices
from builder._ops.decompositions import decompose, decomposition
from builder._ops.versions import Rewritten, down_from

# Decompositions


@decomposition("CausalConvWithState")
def _causal_conv(node: Node) -> Sequence[Value]:
    (x, w, *_), bias, past = node.operands, node.input(2), node.input(3)
    length, taps, dilation = core.dims(x)[2], core.dims(w)[2], node.attr("dilation") or 1
    history = (taps - 1) * dilation
    extended = x.pad([history, 0], axes=[2]) if past is None else op("Concat", past, x, axis=2)
    if isinstance(taps, int):
        shifted = shifted_slices(extended, 2, range(0, history + 1, dilation), length)
        y = reduce(lambda a, b: a + b, (part * w[:, :, tap] for tap, part in enumerate(shifted)))
    else:
        positions = core.arange(x._graph, taps).unsqueeze(1) * dilation + core.arange(x._graph, length)
        y = (extended[:, :, positions] * w.swapaxes(1, 2)).sum(2)
    y = y if bias is None else y + bias.unsqueeze(1)
    return [y if node.attr("activation") == "none" else y * y.sigmoid(), extended[:, :, length:]]


# Versions


@down_from(29, "CausalConvWithState")
def dilate_by_slicing(node: Node) -> Rewritten:
    return decompose(node) if node.attr("dilation") != 1 else None
