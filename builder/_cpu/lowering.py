"""The pass that picks these forms, for the nodes that will be differentiated."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from builder._cpu import convolution, gelu, pooling
from builder._cpu.layout import Layout
from builder._ir.array import core
from builder._ir.graph import BASE_OPSET, Graph
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.decompositions import DECOMPOSITIONS
from builder._ops.versions import Unsupported, step_towards
from builder._passes.copy import Copy
from builder._passes.fold import Folding
from builder._passes.keyed_random import keyed
from builder._runtime.folding import evaluate_constant
from builder._util.errors import BuildError

# Their gradients go through their decompositions, which would otherwise be computed beside the node.
_COMPOSITE = frozenset(
    ["Attention", *(f"{kind}Normalization" for kind in ["Batch", "Group", "Instance", "Layer", "RMS"])]
)


def lower(graph: Graph, outputs: Iterable[Value], trained: Collection[Value]) -> Copy:
    """Folds a forward pass for training, and picks faster forms for the nodes that depend on `trained`."""
    return Lowering(graph, outputs, trained)


class Lowering(Folding):
    """With no `trained` weights, it only folds."""

    def __init__(self, source: Graph, outputs: Iterable[Value], trained: Collection[Value]) -> None:
        self._trained, self._varying, self._layout = set(trained), set[Value](), Layout()
        self._weights = source.weights.arrays
        super().__init__(source, outputs, True, evaluate_constant)

    def outer(self, value: Value) -> Value:
        copy = super().outer(value)
        if value in self._trained:
            self._varying.add(copy)
        return copy

    def rewrite(self, node: Node) -> Sequence[Value]:
        results = super().rewrite(node)
        if results is node.outputs:
            results = keyed(node) or results
        if results is not node.outputs or not self._trained:
            return results
        if node.frames or any(x in self._varying or x._kind == "formal" for x in node.operands):
            self._varying.update(node.outputs)
            if not (node.frames or node.foreign or node.opset < 7):
                with suppress(Unsupported, BuildError):  # if the node needs a gradient, its rule says why it has none
                    results = self._lowered(node) or results
        return results

    def _lowered(self, node: Node) -> Sequence[Value] | None:
        if node.op in _COMPOSITE:
            results = step_towards(node, max(node.opset, BASE_OPSET)) or DECOMPOSITIONS[node.op](node)
            return list(map(core.shaped_like, results, node.outputs))
        if node.op in ("Softmax", "LogSoftmax"):  # the gradient of an old one reads the result of its newer version
            lifted = step_towards(node, max(node.opset, BASE_OPSET))
            return lifted and [core.shaped_like(lifted[0], node.y)]
        result = None
        if node.op == "Conv":
            # A NaN spreads further in a matrix product. That is harmless only if it spoils the step anyway.
            if (kernel := node.operands[1]) in self._varying:
                input_varies = node.x in self._varying or node.x._kind == "formal"
                stored = self._weights[kernel.name] if kernel._kind == "param" else None
                result = convolution.lowered(node, self._layout, input_varies, stored)
        elif node.op == "Mul" and (result := gelu.fused(node)) is not None:
            return [result]
        elif any(x in self._layout for x in node.operands):
            is_pool = node.op in ("MaxPool", "AveragePool")
            result = pooling.lowered(node, self._layout) if is_pool else self._layout.through(node)
        return None if result is None else [core.shaped_like(result, node.y)]
