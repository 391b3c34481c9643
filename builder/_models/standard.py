"""Replaces the nodes outside the standard domain by their decompositions."""

from collections.abc import Mapping, Sequence

from builder._ir.copy import Copy, CopyHooks
from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.contrib.registry import contrib_op
from builder._ops.versions import Unsupported
from builder._passes.driver import shaped_like_outputs
from builder._util.errors import ConversionError

_MAX_LISTED = 20


def standard_form(graph: Graph, outputs: Mapping[str, Value]) -> dict[str, Value]:
    """Copies of `outputs` that only standard ops and local functions compute."""
    hooks = _Decompose()
    copy = Copy(graph, outputs.values(), [hooks])
    with graph.unlisted():
        copy.run(graph.root)
    if hooks.problems:
        raise ConversionError("\n  ".join(["These nodes have no standard form:", *hooks.problems[:_MAX_LISTED]]))
    return dict(zip(outputs, copy.outputs, strict=True))


class _Decompose(CopyHooks):
    def __init__(self) -> None:
        self.problems: list[str] = []

    def after_node(self, node: Node, outputs: Sequence[Value], copies: Sequence[Value]) -> Sequence[Value]:
        made = copies[0]._node
        if not (made and node.source and node.source.domain) or node.inline:
            return copies
        try:
            if (entry := contrib_op(node)) is None:
                raise Unsupported("There is no decomposition of this op. Replace or leave out the node with b.rewrite.")
            results = entry.decompose(made)
        except Unsupported as error:
            self.problems.append(f"{node}: {error}")
            return copies
        for new, old in zip(results, copies, strict=True):
            if old.name and new._serial > old._serial:
                new._name = old.name
        return shaped_like_outputs(results, made)
