"""GlobalMaxPool, whose kernel drops a NaN."""

from builder._decompositions.registry import DECOMPOSITIONS
from builder._graph.node import Node
from builder._opsets.steps import Rewritten
from builder._workarounds.registry import workaround


@workaround("GlobalMaxPool", if_imported=False)
def _as_reduction(node: Node) -> Rewritten:
    return None if node.x.shape is None else DECOMPOSITIONS[node.op](node)
