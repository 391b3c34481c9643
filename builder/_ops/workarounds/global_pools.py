"""GlobalMaxPool, whose kernel drops a NaN."""

from builder._ir.node import Node
from builder._ops.decompositions import decompose
from builder._ops.versions import Rewritten
from builder._ops.workarounds.registry import workaround


@workaround("GlobalMaxPool", if_imported=False)
def _as_reduction(node: Node) -> Rewritten:
    return None if node.x.shape is None else decompose(node)
