"""What a foreign node does inside, for analyses that know only the standard ops."""

from contextlib import suppress

from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops.contrib.registry import contrib_op
from builder._ops.versions import Unsupported


def expansion(node: Node) -> tuple[list[Value], Live] | None:
    """The outputs and the nodes of a node's decomposition, if it has one, in a graph of their own."""
    entry = contrib_op(node)
    if entry is None:
        return None
    graph = Graph(node.y._graph.opset)
    inputs = (None if x is None else Value(graph, x.name, x._type, "input", array=x._array) for x in node.inputs)
    twin = node.moved(tuple(inputs), graph.root)
    twin.outputs = [Value(graph, y.name, y._type, "result", twin) for y in node.outputs]
    with suppress(Unsupported), graph.deriving(node.origin), graph.unlisted():
        outputs = list(entry.decompose(twin))
        return outputs, Live(outputs)
    return None
