"""Quantizations that onnxruntime's optimizer changes when it copies or merges them."""

from builder._ir.array import core
from builder._ir.node import Node
from builder._ops.versions import Rewritten
from builder._ops.workarounds.common import PatternValue, opaque, with_opaque_input
from builder._ops.workarounds.registry import emit_again, workaround
from verify._exports import patterns

_HAS_OUTPUT_DTYPE = 21


@workaround(*patterns.MOVES)
def _move_floats(node: Node) -> Rewritten:
    breaks = node.y._graph.opset >= _HAS_OUTPUT_DTYPE and patterns.moved_int8(PatternValue(node.y))
    return with_opaque_input(node, 0) if breaks else None


@workaround("Add")
def _add_apart(node: Node) -> Rewritten:
    fused = patterns.biased_int8_products(PatternValue(node.y)) if node.y._graph.opset >= _HAS_OUTPUT_DTYPE else []
    inputs = [opaque(x) if index in fused else x for index, x in enumerate(node.operands)]
    return emit_again(node, inputs) if fused else None


@workaround("QuantizeLinear")
def _dtype_by_zero_point(node: Node) -> Rewritten:
    if not patterns.stated_int8(PatternValue(node.y)):
        return None
    scale, zero = node.operands[1], node.input(2)
    if zero is None:
        zero = core.full(scale._graph, core.dims(scale), 0, node.y.dtype)
    return emit_again(node, [node.x, scale, zero], output_dtype=None)


@workaround("QuantizeLinear")
def _quantize_only_its_input(node: Node) -> Rewritten:
    y = PatternValue(node.y)
    return with_opaque_input(node, 0) if patterns.spreading_quantization(y) or patterns.quantized_move(y) else None
