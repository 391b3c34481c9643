"""Attention before opset 25, for which onnxruntime has a kernel of its own in float16 and float32.

That kernel takes the lowest finite number for -inf. So it gives that number as a hidden key's score, and zeros for a
query whose mask holds nothing else, where the spec and PyTorch average the values. It also ignores `is_causal` for one
query with a past.
"""

import numpy as np

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.decompositions import decompose
from builder._ops.versions import Rewritten
from builder._ops.workarounds.registry import emit_again, workaround
from verify._exports import find_schema

_KERNEL_OPSETS = 23, 24
_MASKED_SCORES = 2  # as a qk_matmul_output_mode


@workaround("Attention", if_imported=False)
def _attention(node: Node) -> Rewritten:
    if node.y._graph.opset not in _KERNEL_OPSETS or node.x.dtype not in (np.float16, np.float32):
        return None
    if _gives_masked_scores(node) or _may_ignore_causality(node):
        return decompose(node)
    mask = node.input(3)
    if mask is None or mask.dtype.kind != "f" or not _may_hold_lowest(mask):
        return None
    if node.attr("is_causal") and node.x.dtype == np.float16:  # a masked score could round to that of a later key
        return decompose(node)
    lowest, raised = _two_lowest(mask)
    return emit_again(node, [*node.inputs[:3], op("Where", mask == lowest, raised, mask), *node.inputs[4:]])


@workaround("Attention")
def _converted_attention(node: Node) -> Rewritten:
    """Applies the same workaround to an imported node, if conversion changes its version."""
    return None if find_schema(node.op, node.y._graph.opset) is node.schema else _attention(node)


def _gives_masked_scores(node: Node) -> bool:
    masks = node.attr("is_causal") or node.input(3) is not None or node.input(6) is not None
    return bool(masks and len(node.outputs) > 3 and node.attr("qk_matmul_output_mode") == _MASKED_SCORES)


def _may_ignore_causality(node: Node) -> bool:
    """Whether the kernel may skip the causal mask. That is harmless for one query with one new key, which sees all."""
    if not node.attr("is_causal") or node.input(4) is None:
        return False
    queries, keys = (None if x.shape is None else core.dims(x)[-2] for x in node.operands[:2])
    return queries is None or (queries != keys and (queries == 1 or not isinstance(queries, int)))


def _two_lowest(mask: Value) -> tuple[float, float]:
    lowest = np.finfo(mask.dtype).min
    return float(lowest), float(np.nextafter(lowest, -lowest))


def _may_hold_lowest(mask: Value) -> bool:
    lowest, raised = _two_lowest(mask)
    if mask._array is not None:
        return bool((mask._array == lowest).any())
    maker = mask._node
    return not (maker and maker.op == "Where" and maker.operands[1]._type.numbers == (raised,))
