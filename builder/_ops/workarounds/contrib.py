"""Faults in the kernels of onnxruntime's own ops."""

from collections.abc import Sequence

from builder._ir.array.core import op
from builder._ir.foreign import UNTYPED
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.assertions import runtime_assert
from builder._ops.versions import Rewritten
from builder._ops.workarounds.registry import workaround


def _add_again(node: Node, inputs: Sequence[Value | None], extra_outputs: Sequence[str] = ()) -> Sequence[Value]:
    """A foreign node on other inputs, with further outputs of these names, which nothing reads."""
    graph, outputs = node.y._graph, [(y._type, y.name) for y in node.outputs]
    types, names = zip(*outputs, *((UNTYPED, name) for name in extra_outputs), strict=True)
    return graph.add(node.moved(tuple(inputs), graph.frame), types, names)[: len(outputs)]


@workaround("com.microsoft.GroupQueryAttention", if_exported=False)
def _empty_batch(node: Node) -> Rewritten:
    """The kernel ends the process on a batch of no sequences. The assertion goes on the smallest input."""
    lengths = node.input(5)
    if lengths is None or lengths.dtype.kind != "i":
        return None
    problem = "GroupQueryAttention cannot run on an empty batch. Give it at least one sequence."
    checked = runtime_assert(op("Size", lengths) == 0, problem, lengths)
    return _add_again(node, [*node.inputs[:5], checked, *node.inputs[6:]])


@workaround("com.microsoft.MultiHeadAttention")
def _past_without_present(node: Node) -> Rewritten:
    """The kernel attends to the past only if it has outputs for the present keys and values."""
    if node.input(6) is None or len(node.outputs) > 1:
        return None
    return _add_again(node, node.inputs, [f"{node.y.name}.present_{kind}" for kind in ("key", "value")])


@workaround("com.microsoft.MatMulNBits")
def _float_zero_points(node: Node) -> Rewritten:
    """With `g_idx`, the CPU's kernel takes 8 for every packed zero point."""
    packed, scales = node.input(3), node.input(2)
    if node.input(4) is None or packed is None or scales is None or packed.dtype != "uint8":
        return None
    assert node.source
    sizes = {"bits": 4} | {attribute.name: attribute.i for attribute in node.source.attribute}
    if min(sizes.get(name, 0) for name in ("K", "N", "block_size")) < 1:
        return None
    from builder._ops.contrib.packed_weights import unpacked_zero_points

    zeros = unpacked_zero_points(packed, sizes["N"], -(-sizes["K"] // sizes["block_size"]), sizes["bits"])
    return _add_again(node, [*node.inputs[:3], zeros.astype(scales.dtype), *node.inputs[4:]])
