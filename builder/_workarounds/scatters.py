"""ScatterND, whose reductions lose updates on several threads."""

from builder._decompositions.registry import DECOMPOSITIONS
from builder._graph.node import Node
from builder._opsets.steps import Rewritten
from builder._workarounds.common import Result
from builder._workarounds.registry import workaround
from verify import _patterns as patterns


@workaround("ScatterND")
def _scatter_elements(node: Node) -> Rewritten:
    return DECOMPOSITIONS["ScatterND"](node) if patterns.racing_scatter(Result(node.y)) else None
