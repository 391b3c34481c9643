"""Saves memory in a step on quantized weights, where activations take more of it than the weights do.

An activation that a few elementwise ops make from others that are kept anyway, such as `silu(gate)` from `gate`, is
computed again in the backward pass, and so are the weights of attention. That costs some time, so a step on float
weights keeps all of its activations.
"""

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter

from builder._cpu.packed_weights import is_quantized, zero_after
from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.copy import CopyHooks
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops import traits
from verify._exports import INT64

_CHEAP = traits.UNARY | traits.BROADCASTING | traits.VIEWS | {"Cast", "Expand", "IsNaN", "Softmax", "Transpose"}
_LARGE = 2**12  # elements
_MAX_STEPS = 32


class RecomputeActivations(CopyHooks):
    """Copies the nodes that make such an activation a second time, to run once its reader's cotangent is there."""

    def __init__(self, cotangents: set[Value]) -> None:
        self._cotangents = cotangents
        self._activations: set[Value] = set()  # the large values that depend on an input
        self._again: dict[Value, Value] = {}  # the second copies, and their delayed operands

    def before_node(self, node: Node) -> Sequence[Value] | None:
        awaited = [x for x in node.operands if x in self._cotangents and x.shape and not x._type.containers]
        if not awaited or node.frame.parents or not any(x in self._recipes for x in node.operands):
            return None
        steps = frozenset[Node]().union(*(self._recipes.get(x, ()) for x in node.operands))
        steps_left = sorted((step for step in steps if step.y not in self._again), key=attrgetter("serial"))
        zero = zero_after(self.copy[max(awaited, key=attrgetter("_serial"))]).astype(INT64) if steps_left else None
        for step in steps_left:
            for x in step.operands:
                if zero is not None and x not in self._again and x in self._activations:
                    self._again[x] = core.shaped_like(op("Reshape", self.copy[x], zero + [0] * x.ndim), x)
            (self._again[step.y],) = self._copy_with_second_copies(step)
        return self._copy_with_second_copies(node)

    def _copy_with_second_copies(self, node: Node) -> Sequence[Value]:
        copy = self.copy
        firsts = {x: copy[x] for x in node.operands if x in self._again}
        for x in firsts:
            copy[x] = self._again[x]
        results = copy.copy_node(node)
        for x, first in firsts.items():
            copy[x] = first
        return results

    @cached_property
    def _recipes(self) -> dict[Value, frozenset[Node]]:
        """Each activation that need not be kept, to the nodes that make it from those that are."""
        live, recipes = self.copy.live, dict[Value, frozenset[Node]]()
        if not any(map(is_quantized, live.leaves)):
            return recipes
        self._activations = set(filter(_is_large, live.downstream(x for x in live.leaves if x._kind == "input")))
        readers = [node for node in live.nodes if node.origin.phase == "backward" and node.op != "Shape"]
        kept = {x for node in readers for x in node.operands if x._origin.phase == "forward"}
        for node in live.nodes_in(self.copy.originals[0]._graph.root):
            is_attention = node.op == "MatMul" and self._activations.issuperset(node.operands)
            if not (node.op in _CHEAP or is_attention) or node.y in self._cotangents or node.y not in self._activations:
                continue
            if node.origin.phase != "forward" and not any(x in recipes for x in node.operands):
                continue
            count = core.usual_count(node.y)
            sources = [x for x in node.operands if x not in recipes]
            is_free = all(x in kept or x._node is None or 0 < 2 * core.usual_count(x) <= count for x in sources)
            steps = frozenset([node]).union(*(recipes.get(x, ()) for x in node.operands))
            if is_free and len(steps) <= _MAX_STEPS and not self._activations.isdisjoint(node.operands):
                recipes[node.y] = steps
        return recipes


def _is_large(x: Value) -> bool:
    return bool(x.shape) and not x._type.containers and core.usual_count(x) >= _LARGE
