"""The pass that prepares a forward graph for training: it picks the forms whose gradients are fastest on a CPU."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial

from builder._cpu import convolution, depthwise
from builder._cpu.batch_norm import BatchNorms
from builder._cpu.dense import dense_forms
from builder._cpu.layout import Layout
from builder._cpu.masks import mask_clip_once
from builder._cpu.nchw.softmax import lower_softmax
from builder._cpu.pooling import lower_pool
from builder._ir.array import core
from builder._ir.copy import Copy, CopyHooks
from builder._ir.graph import BASE_OPSET, Graph
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops import traits
from builder._ops.decompositions import decompose
from builder._ops.versions import Rewrite, Rewritten, Unsupported, emit_at, step_towards
from builder._passes.contrib import StandardOps
from builder._passes.driver import by_op, run_pass, shaped_like_outputs
from builder._passes.keyed_random import keyed_random
from builder._runtime.folding import folding
from builder._util.errors import BuildError
from verify._exports import Array

# Their gradients go through their decompositions, which would otherwise be computed beside the node.
_COMPOSITE = ["Attention", *(f"{kind}Normalization" for kind in ["Batch", "Group", "Instance", "Layer", "RMS"])]


def lower(graph: Graph, outputs: Iterable[Value], trained: Collection[Value], native: bool = False) -> Copy:
    """Folds a forward pass for training, and picks faster forms for the nodes that depend on a `trained` weight.

    With `native` they are the forms that suit generated kernels.
    """
    rewrites = [*folding(graph, training=True), keyed_random]
    if trained:
        differentiated, layout = _Differentiated(trained), Layout(native)
        forms: dict[str, Rewrite] = {
            **dict.fromkeys(_COMPOSITE, _decompose),
            **dict.fromkeys(traits.RECURRENT, _decompose_recurrent),
            **dict.fromkeys(["Softmax", "LogSoftmax"], lambda node: _upgrade(node) or lower_softmax(node)),
            **dict.fromkeys(["MaxPool", "AveragePool"], partial(lower_pool, layout)),
            **dict.fromkeys(
                ["Conv", "ConvTranspose"], partial(_lower_conv, layout, differentiated, graph.weights.arrays)
            ),
        }
        rewrites += [differentiated, _DifferentiatedStandardOps(differentiated)]
        rewrites += [differentiated.only(dense_forms(native))]
        rewrites += [differentiated.only(by_op(forms)), differentiated.only(BatchNorms(layout))]
        rewrites += [differentiated.only(layout.propagate)]
        if not native:  # a generated kernel makes both masks from the input, and so need not read the result
            rewrites.append(differentiated.only(by_op({"Clip": mask_clip_once})))
    return run_pass(graph, outputs, rewrites, custom_gradients=True)


class _Differentiated(CopyHooks):
    """Records the values that may depend on a trained weight. The values of loops and Ifs always count."""

    def __init__(self, trained: Collection[Value]) -> None:
        self._trained = trained

    @cached_property
    def values(self) -> set[Value]:
        return {self.copy[weight] for weight in self._trained}

    def __call__(self, node: Node) -> None:
        if node.frames or any(x in self.values or x._kind == "formal" for x in node.operands):
            self.values.update(node.outputs)

    def only(self, rewrite: Rewrite) -> Rewrite:
        """Restricts a rewrite to the standard nodes that make such values."""

        def restricted(node: Node) -> Rewritten:
            if node.y in self.values and not (node.frames or node.foreign or node.opset < 7):
                # If the node needs a gradient, its rule says why it has none.
                with suppress(Unsupported, BuildError), self.copy.graph.deriving(node.origin.part_of(node.op)):
                    return rewrite(node)
            return None

        return restricted


class _DifferentiatedStandardOps(StandardOps):
    """Leaves onnxruntime's faster kernel to a node that needs no gradient."""

    def __init__(self, differentiated: _Differentiated) -> None:
        self._differentiated = differentiated

    def __call__(self, node: Node) -> Rewritten:
        return super().__call__(node) if node.y in self._differentiated.values else None


def _decompose(node: Node) -> Rewritten:
    return _upgrade(node) or shaped_like_outputs(decompose(node), node)


def _decompose_recurrent(node: Node) -> Rewritten:
    """A clipped LSTM stays: its decomposition refuses some states, which matters only if it needs a gradient."""
    return None if node.op == "LSTM" and node.attr("clip") is not None else _decompose(node)


def _upgrade(node: Node) -> Rewritten:
    """Replaces an old node by its newer version, whose result the gradient reads."""
    results = step_towards(node, max(node.opset, BASE_OPSET))
    return results and shaped_like_outputs(results, node)


def _lower_conv(layout: Layout, differentiated: _Differentiated, weights: Mapping[str, Array], node: Node) -> Rewritten:
    x, kernel, *bias = node.operands
    if bias and _is_zero(bias[0]):  # as PyTorch's exporter writes for a layer without one
        return emit_at(node.opset, node, [x, kernel])
    # A NaN spreads further in a matrix product. That is harmless only with a trained kernel: the step fails anyway.
    if kernel not in differentiated.values:
        return None
    input_needs_gradient = x in differentiated.values or x._kind == "formal"
    stored = weights[kernel.name] if kernel._kind == "param" else None
    y = depthwise.lowered(node, layout)
    if y is None:
        y = convolution.lowered(node, layout, input_needs_gradient, stored)
    return None if y is None else [y]


def _is_zero(x: Value) -> bool:
    """Whether `x` is a constant of zeros, which may be expanded. A user's gradient rule hides one."""
    while (node := x._node) and node.op in ("Expand", "Cast", "Identity") and not node.stops_gradient:
        x = node.x
    return core.is_filled_with(x, 0) or (x._array is not None and not x._array.any())
