"""Nodes that onnxruntime's optimizer fuses into something else than they are."""

from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from builder._ops.workarounds.common import PatternValue, opaque, with_opaque_input
from builder._ops.workarounds.registry import emit_again, workaround
from verify._exports import patterns


@workaround("Gather")
def _gather_a_range(node: Node) -> Rewritten:
    return with_opaque_input(node, 1) if patterns.gather_of_a_range(PatternValue(node.y)) else None


@workaround("Div")
def _no_normalization(node: Node) -> Rewritten:
    return with_opaque_input(node, 1) if patterns.false_layer_normalization(PatternValue(node.y)) else None


@workaround("Mul")
def _no_fused_product(node: Node) -> Rewritten:
    y = PatternValue(node.y)
    if node.y.dtype.kind != "f" or not (
        patterns.product_by_an_inverse(y) or patterns.normalization_scaled_in_float32(y)
    ):
        return None
    return emit_again(node, [opaque(x) for x in node.operands])


@workaround("Add", "Sub", "Mul", "Div", "Pow")
def _equal_ranks(node: Node) -> Rewritten:
    a, b = node.inputs
    if not (_has_only_ones(a) or _has_only_ones(b)) or not patterns.adds_axes(PatternValue(node.y)):
        return None
    rank = node.y.ndim
    return emit_again(node, [x if x.ndim == rank else x.unsqueeze(list(range(rank - x.ndim))) for x in node.operands])


def _has_only_ones(x: Value | None) -> bool:
    """Whether it has axes, all of size 1. That rules out most nodes quickly."""
    shape = None if x is None else x._type.shape
    return bool(shape) and shape == (1,) * len(shape or ())
