"""The table of decompositions.

A decomposition writes an op in simpler ops. That gives the op its gradient, and its form at opsets that lack it.
It gets a node of opset 21 or later and gives values equal to its outputs, or raises Unsupported. It draws no random
numbers, since the backward pass runs it in addition to the node.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from builder._ir.node import Node
from builder._ir.value import Value

Decomposition = TypeVar("Decomposition", bound=Callable[[Node], Value | Sequence[Value]])

DECOMPOSITIONS: dict[str, Callable[[Node], Sequence[Value]]] = {}


def decomposition(*ops: str) -> Callable[[Decomposition], Decomposition]:
    """Registers a function as the decomposition of `ops`."""

    def register(function: Decomposition) -> Decomposition:
        def each_output(node: Node) -> Sequence[Value]:
            results = function(node)
            return [results] if isinstance(results, Value) else results[: len(node.outputs)]

        assert DECOMPOSITIONS.keys().isdisjoint(ops), f"two decompositions for one of {ops}"
        DECOMPOSITIONS.update(dict.fromkeys(ops, each_output))
        return function

    return register


def decompose(node: Node) -> Sequence[Value]:
    """The outputs of `node`, computed by simpler ops."""
    return DECOMPOSITIONS[node.op](node)
