"""Rewrites nodes that were built for one row into nodes for many."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from builder._autodiff.vmap.conditionals import map_if
from builder._autodiff.vmap.loops import map_loop
from builder._autodiff.vmap.rematerialization import partly_used
from builder._autodiff.vmap.rows import NeedsLoop, Rows, Selection, blank, stackable
from builder._autodiff.vmap.variation import is_assertion, varying
from builder._ir import loops
from builder._ir.array import core
from builder._ir.branches import branch
from builder._ir.dim import size_of
from builder._ir.graph import BASE_OPSET, Graph
from builder._ir.literals import lift
from builder._ir.node import CustomGradient, Frame, Node, Row
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops.batching.registry import RULES, Call
from builder._ops.decompositions import DECOMPOSITIONS, decompose
from builder._ops.versions import Unsupported, step_towards
from verify._exports import Type, unknowns_in


class MappedFunction:
    """A function that was built for one row in `frame`. Its inputs are its arguments' stacks, then its `captures`."""

    def __init__(self, frame: Row, arguments: Sequence[Value]) -> None:
        self._frame, self._arguments = frame, arguments
        own = {frame.index, *arguments}
        self._live = Live(frame.outputs, within=frame, custom_gradients=True, ends=own)
        self.captures = [x for x in self._live.leaves if x not in own and x._kind != "constant"]

    def __call__(self, node: Node) -> Sequence[Value]:
        """Writes out a node that stands for this function."""
        return self.apply(node.operands)

    def apply(self, inputs: Sequence[Value]) -> list[Value]:
        """The stacked results."""
        graph, count = inputs[0]._graph, core.dims(inputs[0])[0]
        rows = Rows(graph, count)
        rows.put(self._frame.index, core.arange(graph, count), mapped=True)
        for at, (x, value) in enumerate(zip([*self._arguments, *self.captures], inputs, strict=True)):
            rows.put(x, value, mapped=at < len(self._arguments))
        return self._run(rows)

    def apply_to_pairs(self, call: Call) -> list[Value]:
        """The results under an outer vmap. Each pair of an outer and an inner row counts as one row."""
        graph, count = call[0]._graph, call.dims()[0]
        rows = Rows(graph, call.count * count)
        outer, inner = core.arange(graph, call.count).unsqueeze(1), core.arange(graph, count)
        outer, inner = (core.op("Expand", each, [call.count, count]).reshape([rows.count]) for each in (outer, inner))
        rows.put(self._frame.index, inner, mapped=True)
        for at, x in enumerate(self._arguments):
            rows.put(x, call.merged(at), mapped=True)
        for at, x in enumerate(self.captures, len(self._arguments)):
            rows.put(x, core.op("Gather", call[at], outer) if at in call.mapped else call[at], at in call.mapped)
        return [call.unmerged(y) for y in self._run(rows)]

    def _run(self, rows: Rows) -> list[Value]:
        frame = self._frame
        Batcher(rows.graph, self._live, frame, frame.outputs, rows.mapped).run(frame, rows)
        return [rows.stacked(y) for y in frame.outputs]


class Batcher:
    """Maps the `live` nodes behind some `outputs` of `frame`, given which values that they start from are `mapped`."""

    def __init__(
        self, graph: Graph, live: Live, frame: Frame, outputs: Sequence[Value], mapped: Iterable[Value]
    ) -> None:
        self.graph, self.live, self._frame, self._outputs = graph, live, frame, outputs
        self.varying = varying(live, mapped)
        self.frames: dict[Frame, Frame] = {}  # each branch of an If that all rows take together, to its copy
        self.splits: dict[Value, Sequence[Selection]] = {}  # each mapped condition, to the rows of its two branches

    @cached_property
    def partly_used(self) -> set[Value]:
        return partly_used(self.live, self._frame, self._outputs)

    def run(self, frame: Frame, rows: Rows) -> None:
        """Adds the nodes of `frame`, for `rows`, to the open frame."""
        for node in self.live.nodes_in(frame):
            self.map_node(node, rows)

    def map_node(self, node: Node, rows: Rows) -> None:
        graph, outputs = self.graph, self.live.outputs_of(node)
        with graph.deriving(node.origin), graph.prefixed(node.origin.layer and f"{node.origin.layer}."):
            if node.frames:
                results = (map_loop if node.body else map_if)(self, node, outputs, rows)
            else:
                results = self._map_op(node, rows)
            for y, result in zip(outputs, results, strict=True):
                mapped = y in self.varying
                rows.put(y, _retyped(result, y, rows) if mapped else result, mapped)
            if node.custom_gradient:
                self._map_rule(node, node.custom_gradient, rows)

    def _map_op(self, node: Node, rows: Rows) -> Sequence[Value]:
        inputs = [None if x is None else rows[x] for x in node.inputs]
        mapped = frozenset(index for index, x in enumerate(node.inputs) if x is not None and rows.is_mapped(x))
        call = Call(node, inputs, mapped, rows.count)
        if isinstance(node.inline, MappedFunction):
            return node.inline.apply_to_pairs(call) if mapped else node.inline.apply([rows[x] for x in node.operands])
        if not mapped and node.y not in self.varying:
            return _copy(node, inputs)
        if is_assertion(node):
            return _copy(node, [inputs[0], (call[1] != 0).any().astype("int64")])
        if node.custom_gradient:
            if node.foreign:
                raise NeedsLoop
            return [core.stop_gradient(rows.stacked(node.x))]
        try:
            return self._by_rule(call, rows) or _by_loop(call)
        except Unsupported:
            return _by_loop(call)

    def _by_rule(self, call: Call, rows: Rows) -> Sequence[Value] | None:
        """Maps the node's newer version, or else applies its rule, or else maps its decomposition."""
        node, graph = call.node, self.graph
        with graph.inside(node.frame), graph.unlisted():
            equal = node.inline(node) if node.inline else step_towards(node, max(node.opset, BASE_OPSET))
        ranked = all(x is None or (x._type.shape is not None and not x._type.containers) for x in call.inputs)
        if equal is None and ranked and node.op in RULES and (results := RULES[node.op](call)) is not None:
            return [results] if isinstance(results, Value) else results
        if equal is None and node.op in DECOMPOSITIONS:
            with graph.inside(node.frame), graph.unlisted():
                equal = decompose(node)
        if equal is None:
            return None
        live = Live(equal, within=node.frame, custom_gradients=True, ends=set(node.operands))
        Batcher(graph, live, node.frame, equal, filter(rows.is_mapped, node.operands)).run(node.frame, rows)
        return [
            rows.stacked(new) if y in self.varying else rows[new] for y, new in zip(node.outputs, equal, strict=True)
        ]

    def _map_rule(self, node: Node, old: CustomGradient, rows: Rows) -> None:
        """Gives the mapped node the user's gradient rule. A shared target gets the sum of the rows' gradients."""
        graph, mapped = self.graph, node.y in self.varying
        if mapped:
            rows.put(node.y, core.stop_gradient(rows[node.y]), mapped)
        twin = rows[node.y]._node
        assert twin
        rule = CustomGradient(graph.frame.chain, old.origin, owner=twin, targets=[rows[x] for x in old.targets])
        for y, g in zip(twin.outputs, old.cotangents, strict=True):
            rule.cotangents.append(graph.formal(rule, g.name, Type(y.dtype, y._type.shape)))
            rows.put(g, rule.cotangents[-1], mapped)
        with graph.inside(rule):
            self.run(old, rows)
            for x, g in zip(old.targets, old.outputs, strict=True):
                gradient = rows.stacked(g) if mapped else rows[g]
                rule.outputs.append(gradient.sum(0) if mapped and not rows.is_mapped(x) else gradient)
        twin.custom_gradient = rule


def _copy(node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
    graph = node.y._graph
    twin = node.moved(tuple(inputs), graph.frame)
    if node.foreign:
        graph.journal.put(graph.metadata.foreign, twin, None)  # so that a later gradient rule finds it
    return graph.add(twin, [y._type for y in node.outputs], [y.name for y in node.outputs])


def _by_loop(call: Call) -> Sequence[Value]:
    """Maps one node by a loop over the rows. Its results must have sizes that are the same in every row."""
    node, graph = call.node, call.node.y._graph
    sizes = [size for x in node.operands for size in (*(x._type.shape or ()), *(x._type.contents or ()))]
    known = set().union(*map(unknowns_in, sizes))
    if any(not unknowns_in(size) <= known for y in node.outputs for size in stackable(y)._type.shape or ()):
        raise NeedsLoop

    def on_row(row: Callable[[int], Value]) -> Sequence[Value]:
        return _copy(node, [row(at) if at in call.mapped else x for at, x in enumerate(call.inputs)])

    def loop() -> Sequence[Value]:
        return loops.repeat(count, [], lambda i, _: ([], on_row(lambda at: core.op("Gather", call[at], i))))[1]

    def no_rows() -> Sequence[Value]:
        """Only a run tells the sizes, so the node gets a row of zeros."""
        return [blank(y, [0, *core.dims(y)]) for y in on_row(lambda at: blank(call[at], call.dims(at)))]

    count = lift(graph, call.count)
    results = loop()
    if all((stack._type.shape or ())[1:] == y._type.shape for stack, y in zip(results, node.outputs, strict=True)):
        return results
    return branch(count > 0, loop, no_rows)


def _retyped(result: Value, y: Value, rows: Rows) -> Value:
    """The mapped `result`, with the sizes that are known for one row of it, `y`."""
    own, row = result._type.shape, y._type.shape
    if row is None or result._type.containers or (own is not None and len(own) != len(row) + 1):
        return result
    sizes = [
        found if not isinstance(size, int) and size.anonymous and not unknowns_in(found) else size
        for size, found in zip(row, row if own is None else own[1:], strict=True)
    ]
    shape = (size_of(rows.count), *sizes)
    return result if shape == own else rows.graph.assume(result, Type(result.dtype, shape))
