"""The table of workarounds, which apply to every model that is written: for a session or for export.

A workaround gets a node at the opset of its own, before it is converted to that of its graph. It gives values equal
to the node's outputs, or None if the node is safe, or raises Inexact. It never sees the nodes that it makes itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

from builder._graph.node import Node
from builder._opsets.steps import Rewrite, emit_at
from builder._value import Value

OLDEST_LOADABLE = 7  # onnxruntime runs no older opset, so none needs a workaround

WORKAROUNDS: dict[str, list[Rewrite]] = {}


def workaround(*ops: str) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for op in ops:
            WORKAROUNDS.setdefault(op, []).append(rewrite)
        return rewrite

    return register


def again(node: Node, inputs: Sequence[Any], **changed: Any) -> Sequence[Value]:
    """The node's op on other inputs, with some attributes changed, or removed by None."""
    results = emit_at(node.opset, node, inputs, **changed)
    if (made := results[0]._node) and made.op == node.op:
        made.guards, made.source = node.guards, node.source
    return results
