"""Runs a pass: copies a graph in one traversal, and offers each new node to a list of rewrites."""

from collections.abc import Iterable, Mapping, Sequence

from builder._ir.array import core
from builder._ir.copy import Copy, CopyHooks
from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewrite
from builder._util.collector import collector_paused
from builder._util.errors import BuildError

# An item is a function from a node to its replacement or None, an object with hooks, or an object that is both.
Rewrites = Sequence[Rewrite | CopyHooks]


@collector_paused()
def run_pass(
    source: Graph,
    outputs: Iterable[Value],
    rewrites: Rewrites,
    *,
    opset: int | None = None,
    custom_gradients: bool = False,
) -> Copy:
    """Copies what `outputs` depend on into a new graph, and applies `rewrites` on the way.

    Each node of the new graph is offered to the rewrites in their order, and the first replacement counts. The nodes of
    a replacement are offered too, so a rewrite must not match its own result. Returning `node.outputs` keeps the node,
    and hides it from the later rewrites.

    Users' gradient rules are copied only with `custom_gradients`. Branches that are still open are copied as if they
    were taken.
    """
    graph = Graph(opset or source.opset, source.seed)
    graph.metadata.header, graph.verifier = source.metadata.header, source.verifier
    functions = [item for item in rewrites if callable(item)]
    hooks = [item for item in rewrites if isinstance(item, CopyHooks)]

    def rewrite(node: Node) -> Sequence[Value]:
        for function in functions:
            if (results := function(node)) is not None:
                return results
        return node.outputs

    copy = Copy(graph, outputs, [*hooks, _NewLeaves()], custom_gradients=custom_gradients)
    copy[source.random_key] = graph.random_key
    graph.rewrite = rewrite
    copy.copy_leaves()  # their order is that of the model's inputs
    copy.run(*source.frame.chain)
    graph.rewrite = None
    return copy


def by_op(table: Mapping[str, Rewrite]) -> Rewrite:
    """Combines rewrites for different ops into one."""
    return lambda node: table[node.op](node) if node.op in table else None


def shaped_like_outputs(results: Sequence[Value], node: Node) -> list[Value]:
    """Gives a replacement the shapes of the node's outputs, which may be better known than inference finds."""
    return list(map(core.shaped_like, results, node.outputs))


class _NewLeaves(CopyHooks):
    """Gives the new graph inputs, weights and constants of its own."""

    def leaf(self, value: Value) -> Value:
        if value._discarded:
            raise BuildError(
                f"{value.name!r}, made at {value._origin}, is gone: an exception rolled back the block "
                "that it was made in. Make it again, and the values that use it."
            )
        if value._kind == "formal":
            raise BuildError(
                f"This needs a value that exists only while the block at {value._frame.origin} runs. "
                "Finish the block, and use its results."
            )
        return Value(self.copy.graph, value._name, value._type, value._kind, None, value._array, value._origin)
