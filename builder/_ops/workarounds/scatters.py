"""ScatterND, whose reductions lose updates on several threads."""

from builder._ir.node import Node
from builder._ops.decompositions import decompose
from builder._ops.versions import Rewritten
from builder._ops.workarounds.common import PatternValue
from builder._ops.workarounds.registry import workaround
from verify._exports import patterns


@workaround("ScatterND")
def _scatter_elements(node: Node) -> Rewritten:
    return decompose(node) if patterns.racing_scatter(PatternValue(node.y)) else None
