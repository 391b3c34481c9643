"""Nodes as users see them: to walk a graph, to rewrite it, and in their gradient rules."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnx import helper

from builder._ir import branches
from builder._ir.array import shapes
from builder._ir.copy import Copy, CopyHooks
from builder._ir.graph import Graph
from builder._ir.literals import lift
from builder._ir.node import Node as Inner
from builder._ir.outputs import read_named
from builder._ir.value import MaybeNone, Value
from builder._ir.walk import Live
from builder._util.errors import BuildError
from verify._exports import shapes_differ


class Node:
    """A read-only view of one node, as `b.nodes`, `b.rewrite` and `b.register_gradient` give it."""

    def __init__(self, node: Inner) -> None:
        self._node = node

    @property
    def op_type(self) -> str:
        """The name of the op, such as "MatMul"."""
        return self._node.source.op_type if self._node.source and self._node.foreign else self._node.op

    @property
    def domain(self) -> str:
        """The op's domain, which is empty for a standard op."""
        return self._node.source.domain if self._node.source else ""

    @property
    def name(self) -> str:
        """The node's name in the imported model, or else that of its first output."""
        return (self._node.source and self._node.source.name) or self._node.y.name

    @property
    def module(self) -> str:
        """The path of the module, layer or scope that made the node, such as "layers.0.q_proj". Empty if none."""
        return self._node.y._graph.metadata.module_of(self._node.y)

    @property
    def inputs(self) -> tuple[Value | MaybeNone, ...]:
        """The inputs, with None for an omitted one. A loop's are its count and condition, or what it scans."""
        return self._node.inputs

    @property
    def outputs(self) -> tuple[Value, ...]:
        """The values that the node makes."""
        return tuple(self._node.outputs)

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that are given, without subgraphs."""
        protos = self._node.source.attribute if self._node.source else ()
        return {proto.name: helper.get_attribute_value(proto) for proto in protos} | self._node.attrs

    @property
    def parent(self) -> "Node | None":
        """The If, Loop or Scan that holds the node. None at the top level, and while that block is still open."""
        owner = self._node.frame.owner
        return Node(owner) if owner else None

    def __repr__(self) -> str:
        return f"<Node {self.name!r}: {self._node}>"


Replace = Callable[[Node], Sequence[Value] | Value | None]
ReplaceCopy = Callable[[Inner, Inner], Sequence[Value] | Value | None]  # gets a node and its copy


def nodes(graph: Graph, outputs: Mapping[str, Value] | Sequence[Value] | Value) -> list[Node]:
    values = outputs.values() if isinstance(outputs, Mapping) else [outputs] if isinstance(outputs, Value) else outputs
    return [Node(node) for node in Live([graph.read(value) for value in values]).nodes]


def rewrite(graph: Graph, outputs: Mapping[str, Value], replace: Replace) -> dict[str, Value]:
    """Copies what `outputs` need within `graph`, and calls `replace` with each copied node.

    The assignments to the states that `outputs` read move to the copy, which is the model from then on.
    """
    return rewrite_nodes(graph, outputs, lambda _, copy: replace(Node(copy)))


def rewrite_nodes(
    graph: Graph,
    outputs: Mapping[str, Value],
    replace: ReplaceCopy,
    *,
    inputs: Mapping[Value, Value] | None = None,
    move_assignments: bool = True,
) -> dict[str, Value]:
    """`rewrite`, for a function that must know which node was copied. `inputs` has replacements for inputs."""
    outputs = read_named(graph, outputs, "outputs")
    state_of = graph.assignments.state_of
    read = {state_of[value] for value in Live(outputs.values()).values if value in state_of}
    assigned = {state: value for state, value in graph.root.assigned.items() if move_assignments and state in read}
    with graph.journal:
        copy = Copy(graph, [*outputs.values(), *assigned.values()], [_UserRewrite(replace)])
        for old, new in (inputs or {}).items():
            copy[old] = new
        copy.run(graph.root)
        for state, value in assigned.items():
            branches.set_state(graph, state, copy[value])
        return {name: copy[value] for name, value in outputs.items()}


class _UserRewrite(CopyHooks):
    """Offers each copied node to the user's function, and checks the replacement."""

    def __init__(self, replace: ReplaceCopy) -> None:
        self._replace = replace

    def after_node(self, node: Inner, outputs: Sequence[Value], copies: Sequence[Value]) -> Sequence[Value]:
        graph = self.copy.graph
        made = copies[0]._node
        assert made
        if made.foreign:
            graph.journal.put(graph.metadata.foreign, made, None)
        standing = graph.metadata.provenance.standing
        if outputs[0] in standing:
            graph.journal.put(standing, copies[0], standing[outputs[0]])
        self.copy.keep_states(zip(outputs, copies, strict=True))
        with graph.deriving(None):
            given = self._replace(node, made)
            if given is None:
                return copies
            results = list(given) if isinstance(given, list | tuple) else [given]
            if len(results) != len(copies):
                raise BuildError(f"{made} has {len(copies)} outputs, but got {len(results)}. Return one for each.")
            return [self._checked(made, result, copy) for result, copy in zip(results, copies, strict=True)]

    def _checked(self, node: Inner, result: Any, old: Value) -> Value:
        """Returns `result` with the type of `old`, with which the nodes that follow were verified."""
        new = lift(self.copy.graph, result, old.dtype)
        if new._type.kind != old._type.kind or shapes_differ(new._type.shape, old._type.shape):
            raise BuildError(f"{node} gives {old._type}, but its replacement is {new._type}. Give it the same type.")
        if old._type.contents is not None and new._type.contents != old._type.contents:
            raise BuildError(f"{node} gives sizes on which later shapes rest, so it cannot be replaced. Keep it.")
        return new if new._type.containers else shapes.reshape_like(new, old)
