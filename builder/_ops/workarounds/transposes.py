"""Nodes that onnxruntime's optimizer breaks when it moves or fuses a Transpose."""

from collections.abc import Sequence

from builder._ir.array import core, shapes
from builder._ir.node import Node
from builder._ops.families.slicing import pads_of_every_axis
from builder._ops.versions import Rewritten
from builder._ops.workarounds.common import PatternValue, opaque, with_opaque_input
from builder._ops.workarounds.registry import emit_again, workaround
from verify._exports import patterns


@workaround("MatMul")
def _by_a_column(node: Node) -> Rewritten:
    if not patterns.transposed_matrix_by_vector(PatternValue(node.y)):
        return None
    matrix, vector = node.operands
    return [emit_again(node, [matrix, vector.unsqueeze(1)])[0].squeeze(-1)]


@workaround("MatMul")
def _cast_of_a_batch_transpose(node: Node) -> Rewritten:
    """Fusing a Transpose of the first axis through a Cast crashes the process."""
    crashes = [_is_cast_batch_transpose(PatternValue(x)) for x in node.operands]
    if not any(crashes):
        return None
    return emit_again(node, [opaque(x) if bad else x for x, bad in zip(node.operands, crashes, strict=True)])


def _is_cast_batch_transpose(x: PatternValue) -> bool:
    source = x.inputs[0] if x.op == "Cast" else None
    perm: Sequence[int] = source.attrs.get("perm", ()) if source and source.op == "Transpose" else ()
    return len(perm) > 2 and perm[0] == 1


@workaround("Resize")
def _resize_after_flattening(node: Node) -> Rewritten:
    """No Transpose moves past a Flatten, which copies nothing."""
    if not patterns.transposed_resize(PatternValue(node.y)):
        return None
    return emit_again(node, [shapes.reshape_like(core.op("Flatten", node.x, axis=0), node.x), *node.inputs[1:]])


@workaround("Transpose")
def _keep_the_gemm(node: Node) -> Rewritten:
    return with_opaque_input(node, 0) if patterns.transposed_output_of_gemm(PatternValue(node.y)) else None


@workaround("Pad")
def _pad_every_axis(node: Node) -> Rewritten:
    return None if node.input(3) is None else emit_again(node, [node.x, pads_of_every_axis(node), node.input(2)])
