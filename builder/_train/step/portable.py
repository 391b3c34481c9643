"""The step for other runtimes: the model's ops as they were written, under the trainer's own update."""

from collections.abc import Mapping, Sequence

import numpy as np

from builder._autodiff.backward import backward
from builder._autodiff.cotangent import Cotangent
from builder._ir.array import core
from builder._ir.copy import Copy, CopyHooks
from builder._ir.graph import Graph
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._passes.contrib import StandardOps
from builder._passes.driver import run_pass
from builder._passes.keyed_random import keyed_random
from builder._runtime.folding import folding


def plain_forward(source: Graph, outputs: Sequence[Value]) -> Copy:
    """Folds a forward pass for training, and picks no form that suits only onnxruntime."""
    rewrites = [*folding(source, training=True), keyed_random, StandardOps()]
    return run_pass(source, outputs, rewrites, custom_gradients=True)


def without_lowering(
    values: Sequence[Value], plain: Copy, lowered: Mapping[Value, Value], loss: Value, grads: Mapping[Value, Cotangent]
) -> list[Value]:
    """Copies `values` of a lowered step into the graph of `plain`, with that graph's forward and backward pass.

    `lowered` maps the originals of `plain` to their values in the step, and `grads` the weights among them to their
    gradients there. The update is copied and not built again, since users' optimizers and schedules may have changed.
    """
    graph = plain.graph
    twins = {value: core.shaped_like(plain[original], value) for original, value in lowered.items()}
    with graph.marking("backward"):
        scalar = plain[loss].reshape(())
        found = backward(graph, [(scalar, core.full_like(scalar, 1))], [plain[weight] for weight in grads])
        for weight, old in grads.items():
            new = found[plain[weight]]
            twins[old.value] = new.masked() if old.reached is None else new.value
            if old.reached is not None:
                twins[old.reached] = graph.constant(np.array(True)) if new.reached is None else new.reached
    update = Copy(graph, values, [_Twins(twins, plain)], custom_gradients=False)
    update.live = Live(values, ends=twins)
    update.copy_leaves()
    update.run(values[0]._graph.root)
    return update.outputs


class _Twins(CopyHooks):
    """Gives each leaf of the update its counterpart in the plain graph. The optimizer's state is new there."""

    def __init__(self, twins: Mapping[Value, Value], plain: Copy) -> None:
        self._twins = twins
        self._named = {leaf.name: plain[leaf] for leaf in plain.live.leaves if leaf._array is None}
        self._named[plain.graph.random_key.name] = plain.graph.random_key

    def leaf(self, value: Value) -> Value:
        if value in self._twins:
            return self._twins[value]
        if value._array is None and value.name in self._named:
            return self._named[value.name]
        return Value(self.copy.graph, value._name, value._type, value._kind, None, value._array, value._origin)
