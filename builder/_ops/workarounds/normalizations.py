"""MeanVarianceNormalization, which onnxruntime computes with no epsilon, and by squaring before it centres."""

from builder._ir.node import Node
from builder._ops.decompositions import decompose
from builder._ops.versions import Rewritten
from builder._ops.workarounds.registry import workaround


@workaround("MeanVarianceNormalization", if_imported=False)
def _centre_first(node: Node) -> Rewritten:
    return decompose(node)
