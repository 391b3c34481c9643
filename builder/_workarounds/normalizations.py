"""MeanVarianceNormalization, which onnxruntime computes with no epsilon, and by squaring before it centres."""

from builder._decompositions.registry import DECOMPOSITIONS
from builder._graph.node import Node
from builder._opsets.steps import Rewritten
from builder._workarounds.registry import workaround


@workaround("MeanVarianceNormalization", if_imported=False)
def _centre_first(node: Node) -> Rewritten:
    return DECOMPOSITIONS[node.op](node)
