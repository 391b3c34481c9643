"""The table of workarounds, which apply to every model that is written: for a session or for export.

A workaround gets a node at the node's own opset, before it is converted to that of its graph. It gives values equal
to the node's outputs, or None if the node is safe, or raises Unsupported. It never sees the nodes that it makes itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewrite, emit_at

OLDEST_LOADABLE = 7  # onnxruntime runs no older opset, so none needs a workaround

WORKAROUNDS: dict[str, list[Rewrite]] = {}
NOT_FOR_IMPORTED: set[Rewrite] = set()
NOT_FOR_EXPORT: set[Rewrite] = set()


def workaround(*ops: str, if_imported: bool = True, if_exported: bool = True) -> Callable[[Rewrite], Rewrite]:
    """Registers a workaround. Without `if_imported`, an export keeps the node if it came from a file.

    That is for kernels that are wrong only at the edge of their range: the file gives what it always gave, and does not
    grow each time that it is read and written. Without `if_exported`, only our own sessions get the form.
    """

    def register(rewrite: Rewrite) -> Rewrite:
        if not if_imported:
            NOT_FOR_IMPORTED.add(rewrite)
        if not if_exported:
            NOT_FOR_EXPORT.add(rewrite)
        for op in ops:
            WORKAROUNDS.setdefault(op, []).append(rewrite)
        return rewrite

    return register


def emit_again(node: Node, inputs: Sequence[Any], **changed: Any) -> Sequence[Value]:
    """The node's op on other inputs, with some attributes changed, or removed by None."""
    results = emit_at(node.opset, node, inputs, **changed)
    if (made := results[0]._node) and made.op == node.op:
        made.failure_message, made.source = node.failure_message, node.source
    return results
