"""Builds a function for one row, and maps it over all."""

from collections.abc import Callable, Sequence

from attrs import evolve

from builder._autodiff.vmap.batcher import MappedFunction
from builder._autodiff.vmap.rows import NeedsLoop
from builder._ir import loops
from builder._ir.array import core
from builder._ir.copy import Copy, CopyHooks
from builder._ir.graph import BASE_OPSET
from builder._ir.node import Node, Row, next_serial
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._util.errors import BuildError
from verify._exports import INT64, Type, find_schema


def vmap(function: Callable[[list[Value]], Sequence[Value]], stacks: Sequence[Value]) -> Sequence[Value]:
    """Applies `function` to each row of the `stacks`, which are equally long, and stacks its results."""
    graph = stacks[0]._graph
    frame = Row(graph.frame.chain, graph.origin())
    frame.index = graph.formal(frame, "row", Type(INT64, ()))
    with graph.inside(frame):
        # As real nodes, these let a gradient that the function takes reach what its arguments were computed from.
        arguments = [core.op("Gather", stack, frame.index) for stack in stacks]
        frame.outputs = [graph.read(y) for y in function(arguments)]
    _check_no_assignments(frame)

    mapped, since = MappedFunction(frame, arguments), next_serial()
    try:
        with graph.journal:
            results = mapped.apply([*stacks, *mapped.captures])
    except NeedsLoop:
        return _by_loop(frame, core.length(stacks[0], 0))
    if any(isinstance(outer, Row) for outer in frame.parents) and _should_wait(Live(results, since, graph.frame)):
        schema = find_schema("Identity", BASE_OPSET)
        assert schema
        inputs = (*stacks, *mapped.captures)
        node = Node(evolve(schema, op="vmap"), BASE_OPSET, inputs, {}, graph.frame, graph.origin(), inline=mapped)
        return graph.add(node, [y._type for y in results])
    return results


def _should_wait(live: Live) -> bool:
    """Whether an inner vmap should stay one node, so that the outer one can split the rows of both at once.

    A backward pass would run that node again, so it must draw no random numbers.
    """
    splits = any(node.op == "NonZero" for node in live.nodes)
    return splits and all(node.frames or node.schema.deterministic for node in live.nodes)


def _check_no_assignments(frame: Row) -> None:
    graph = frame.index._graph
    statistics = {state for update in graph.assignments.statistics_updates for state in update.states}
    for state in frame.assigned:
        fix = (
            "Call batch norm inside `with b.eval_mode():` to use its running statistics, give it "
            "track_running_stats=False to use each row's own, or apply it to the whole batch outside vmap"
            if state in statistics
            else "Return the new values, reduce them over the rows, and assign the result after vmap"
        )
        raise BuildError(
            f"{graph.origin()}: the function under vmap assigns the state {state.name!r}, "
            f"which cannot take a value from each row. {fix}."
        )


def _by_loop(frame: Row, count: Value) -> list[Value]:
    """Maps the whole function by one loop, in which shapes may differ from row to row."""

    def step(index: Value, _: list[Value]) -> loops.BodyResults:
        copy = Copy(count._graph, frame.outputs, [_OneRow()], within=frame)
        copy[frame.index] = index
        copy.run(frame)
        return [], copy.outputs

    return loops.repeat(count, [], step)[1]


class _OneRow(CopyHooks):
    """Writes out the inner vmaps that waited, and lists foreign nodes so that a later gradient rule finds them."""

    def before_node(self, node: Node) -> Sequence[Value] | None:
        if not isinstance(node.inline, MappedFunction):
            return None
        return node.inline.apply([self.copy[x] for x in node.operands])

    def after_node(self, node: Node, outputs: Sequence[Value], copies: Sequence[Value]) -> Sequence[Value]:
        if node.foreign and (twin := copies[0]._node):
            self.copy.graph.journal.put(self.copy.graph.metadata.foreign, twin, None)
        return copies
