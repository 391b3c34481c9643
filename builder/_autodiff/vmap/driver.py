"""Builds a function for one row, and maps it over all."""

from collections.abc import Callable, Sequence

from builder._autodiff.vmap.batcher import Batcher
from builder._autodiff.vmap.rows import NeedsLoop, Rows
from builder._ir import loops
from builder._ir.array import core
from builder._ir.copy import Copy
from builder._ir.node import Row
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._util.errors import BuildError
from verify._exports import INT64, Type


def vmap(function: Callable[[list[Value]], Sequence[Value]], stacks: Sequence[Value]) -> list[Value]:
    """Applies `function` to each row of the `stacks`, which are equally long, and stacks its results."""
    graph = stacks[0]._graph
    frame = Row(graph.frame.chain, graph.origin())
    frame.index = graph.formal(frame, "row", Type(INT64, ()))
    with graph.inside(frame):
        # As real nodes, these let a gradient that the function takes reach what its arguments were computed from.
        arguments = [core.op("Gather", stack, frame.index) for stack in stacks]
        frame.outputs = [graph.read(y) for y in function(arguments)]
    _check_no_assignments(frame)

    count = core.dims(stacks[0])[0]
    given = {frame.index: core.arange(graph, count), **dict(zip(arguments, stacks, strict=True))}
    live = Live(frame.outputs, within=frame, custom_gradients=True, ends=given)
    try:
        with graph.journal:
            rows = Rows(graph, count, given)
            Batcher(graph, live, frame.outputs, given).run(frame, rows)
            return [rows.stacked(y) for y in frame.outputs]
    except NeedsLoop:
        return _by_loop(frame, core.length(stacks[0], 0))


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
    graph = count._graph

    def step(index: Value, _: list[Value]) -> loops.BodyResults:
        copy = Copy(graph, frame.outputs, within=frame)
        copy[frame.index] = index
        copy.run(frame)
        for node in copy.live.nodes:
            if node.foreign and (twin := copy[node.y]._node):
                graph.journal.put(graph.metadata.foreign, twin, None)  # so that a later gradient rule finds it
        return [], copy.outputs

    return loops.repeat(count, [], step)[1]
