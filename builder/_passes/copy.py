"""The copy of a graph's live part, on which every pass is built."""

from collections.abc import Iterable, Sequence

from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.replay import Replay
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._util.collector import collector_paused
from builder._util.errors import BuildError


class Copy(Replay):
    """Copies what `outputs` need into a new `self.graph`, with users' gradient rules if `rules`.

    A pass overrides `rewrite`, which sees every new node, those that it makes itself included. Open
    branches are copied as if they were taken.
    """

    @collector_paused()
    def __init__(self, source: Graph, outputs: Iterable[Value], opset: int, *, rules: bool = False) -> None:
        outputs = list(outputs)
        graph = Graph(opset, source.seed)
        graph.metadata.header, graph.verifier, graph.rewrite = source.metadata.header, source.verifier, self.rewrite
        super().__init__(graph, Live(outputs, rules=rules), {source.random_key: graph.random_key})
        for leaf in self.live.leaves:
            self[leaf]  # in their order, which is that of the model's inputs
        self.run(*source.frame.chain)
        graph.rewrite = None
        self.outputs = [self[value] for value in outputs]

    def rewrite(self, node: Node) -> Sequence[Value]:
        return node.outputs

    def outer(self, value: Value) -> Value:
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
        return Value(self.graph, value._name, value._type, value._kind, None, value._array, value._origin)
