"""The order in which a graph's nodes can run, and their names in findings."""

from collections import Counter
from collections.abc import Iterator, Sequence

from onnx import GraphProto, NodeProto

from verify._catalogue import error, warning
from verify._model.scope import Scope
from verify._protos import as_text, subgraphs

error("graph.order", [], "Each node comes after the nodes whose outputs it reads.")
error("graph.cycle", [], "No node depends on its own output.")
warning("graph.node_name", [], "No two nodes of a graph have the same name.")


def node_paths(scope: Scope, nodes: Sequence[NodeProto]) -> list[str]:
    """Each node's label in findings: its name if that is unique, else with its position too, as in `Conv#3(y)`."""
    counts = Counter(node.name for node in nodes)
    paths = []
    for index, node in enumerate(nodes):
        name = node.name
        if name and counts[name] == 1:
            paths.append(scope.prefix + as_text(name))
            continue
        made = as_text(next(filter(None, node.output), ""))
        paths.append(f"{scope.prefix}{as_text(name or node.op_type)}#{index}({made})")
        if name:
            problem = f"{counts[name]} nodes are named {name!r}, which onnxruntime refuses."
            fix = "Give each a name of its own, or none."
            scope.report(paths[-1], "graph.node_name", problem, fix, once=(scope.prefix[scope.caller_length :], name))
    return paths


def topological_order(scope: Scope, nodes: Sequence[NodeProto], paths: Sequence[str]) -> list[int]:
    """The nodes' positions in topological order, so that a wrong order hides no other fault."""
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in node.output:
            if name and scope.find(name) is None:
                makers.setdefault(name, index)

    def needs(index: int) -> Iterator[tuple[str, int]]:
        return ((name, makers[name]) for name in _reads(nodes[index]) if name in makers)

    order: list[int] = []
    heights: dict[int, int] = {}  # on the stack, or -1 once done
    early: tuple[int, str] | None = None
    cyclic, open_cycle = False, None
    for root in range(len(nodes)):
        stack = [] if root in heights else [(root, needs(root))]
        heights.setdefault(root, 0)
        while stack:
            index, pending = stack[-1]
            name, maker = next(pending, ("", None))
            if maker is None:
                order.append(stack.pop()[0])
                heights[index] = -1
                open_cycle = None if open_cycle == index else open_cycle
            elif maker not in heights:
                early = early or (index, name)
                heights[maker] = len(stack)
                stack.append((maker, needs(maker)))
            elif heights[maker] >= 0:
                if open_cycle is None:
                    _report_cycle(scope, [paths[entry] for entry, _ in stack[heights[maker] :]], name)
                if open_cycle is None or heights[maker] < heights[open_cycle]:
                    cyclic, open_cycle = True, maker
    if early and not cyclic:
        problem = f"It reads {early[1]!r}, which the later node {paths[makers[early[1]]]} makes."
        scope.report(paths[early[0]], "graph.order", problem, "Sort the graph's nodes topologically.")
    return order


def outer_names(graph: GraphProto) -> set[str]:
    """The names that a subgraph, or one inside it, reads from around it."""
    outer: set[str] = set()
    pending: list[tuple[GraphProto, tuple[set[str], ...]]] = [(graph, ())]
    while pending:
        graph, around = pending.pop()
        defined = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer} | {""}
        defined.update((t.values.name for t in graph.sparse_initializer), *(node.output for node in graph.node))
        read = {name for node in graph.node for name in node.input} | {value.name for value in graph.output}
        outer.update(name for name in read - defined if not any(name in names for names in around))
        pending += ((inner, (defined, *around)) for node in graph.node for inner in subgraphs(node))
    return outer


def _reads(node: NodeProto) -> list[str]:
    return [*node.input, *(name for graph in subgraphs(node) for name in sorted(outer_names(graph), key=str))]


def _report_cycle(scope: Scope, paths: Sequence[str], name: str) -> None:
    others = ", ".join(path[len(scope.prefix) :] for path in paths[:0:-1][:6]) + (", ..." if len(paths) > 7 else "")
    problem = f"Its output {name!r} comes back to it" + (f" through {others}." if others else " as an input.")
    scope.report(paths[0], "graph.cycle", problem, "Break the cycle. A recurrence needs a Loop or a Scan.")
