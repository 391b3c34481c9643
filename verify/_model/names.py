"""Each value of a graph is defined once, before it is read."""

from collections.abc import Sequence

from attrs import evolve
from onnx import GraphProto

from verify._catalogue import error
from verify._model.declared import reconcile, sparse_type, stored_type
from verify._model.scope import OMITTED, UNKNOWN, KnownValue, Scope

error("graph.undefined", [], "Each name that a node or an output reads is defined.")
error("graph.repeated", [], "Each name is defined once, in its graph and the graphs around it.")
error("graph.name", [], "The name of a value is UTF-8 text, and not empty.")
error("graph.outer_output", [], "An output of a subgraph is a value of that subgraph.")
error("graph.unlisted", [], "Up to IR version 3, each initializer is also an input.")


def define_inputs(scope: Scope, graph: GraphProto, inputs: Sequence[KnownValue]) -> None:
    """Defines the graph's inputs and initializers."""
    for info, known in zip(graph.input, inputs, strict=True):
        path = scope.place("input", info.name)
        define(scope, path, info.name, reconcile(scope, path, info, known) if scope.parent else known)
    listed, declared = {info.name: info for info in graph.input}, {info.name: info for info in graph.value_info}
    stored = [(t.name, stored_type(scope, scope.place("initializer", t.name), t)) for t in graph.initializer]
    for sparse in graph.sparse_initializer:
        name = sparse.values.name
        stored.append((name, sparse_type(scope, scope.place("initializer", name), sparse)))

    for name, type_ in stored:
        path, known, as_input = (
            scope.place("initializer", name),
            KnownValue(type_, literal=True),
            listed.pop(name, None),
        )
        if stated := as_input or declared.get(name):
            known = reconcile(scope, path, stated, known)
        if as_input is None:
            define(scope, path, name, known)
            if scope.run.ir_version < 4 and not scope.parent:
                problem = f"{name!r} is not among the inputs, which IR version {scope.run.ir_version} demands."
                scope.report(path, "graph.unlisted", problem, "Set ir_version to 4 or more.", once=True)
        elif scope.run.ir_version < 4 or known.misdeclared:  # later, it is only the default of an input
            scope.values[name] = known


def define(scope: Scope, path: str, name: str, known: KnownValue) -> None:
    if not name or isinstance(name, bytes):
        scope.report(path, "graph.name", f"A value has the name {name!r}.", "Give it a name in UTF-8.")
    if name and name in scope.values:
        scope.report(path, "graph.repeated", f"{name!r} is defined twice.", "Give each value a name of its own.")
        known = UNKNOWN
    scope.values[name] = known


def define_result(scope: Scope, path: str, name: str, known: KnownValue) -> None:
    """Defines a node's output. Unlike an input of a subgraph, it may not shadow an outer value."""
    if scope.parent and scope.parent.find(name):
        problem = f"{name!r} is already defined in a graph around this one."
        scope.report(path, "graph.repeated", problem, "Give each value a name of its own.")
    define(scope, path, name, known)


def read(scope: Scope, path: str, name: str) -> KnownValue:
    if not name:
        return OMITTED
    if known := scope.find(name):
        return known
    if not scope.is_node_output(name):  # that would be the cycle, which has its finding
        cause = (scope.function and id(scope.function), name)
        problem = f"{name!r} is no input, initializer or output of a node."
        scope.report(path, "graph.undefined", problem, "Correct the name, or add what defines it.", once=cause)
    return UNKNOWN


def read_output(scope: Scope, path: str, name: str) -> KnownValue:
    if not name:
        scope.report(path, "graph.name", "An output has no name.", "Give it the name of a value.")
    elif name not in scope.values and scope.find(name):
        problem = f"The output {name!r} is a value of an outer graph."
        scope.report(path, "graph.outer_output", problem, "Pass it through an Identity inside the subgraph.")
    return evolve(read(scope, path, name), omitted=False)
