"""Loops as Scans. onnxruntime's Scan reads its rows and writes its stacks in place, where a Loop copies both."""

from collections.abc import Sequence

import numpy as np

from builder._ir import branches, loops
from builder._ir.array import core, shapes
from builder._ir.copy import Copy, CopyHooks
from builder._ir.node import Body, Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops.versions import Rewritten
from builder._passes.driver import shaped_like_outputs
from builder._passes.simplify import Identities
from verify._exports import Size


def loop_as_scan(identities: Identities, node: Node) -> Rewritten:
    """Replaces a Loop that takes one row of some tensors in each iteration, first to last or last to first."""
    body = node.body
    if body is None or body.sources or node.y._graph.opset < 9:
        return None
    count, live = loops.trip_count(body, node.inputs), Live(body.outputs, within=body)
    forward, backward = _row_gathers(identities, body, live, count)
    if count == 0 or not (forward or backward) or not _can_scan(body, live):
        return None
    reverse = len(backward) > len(forward)
    rows = {gather.y: gather.x for gather in (backward if reverse else forward)}
    if isinstance(count, int):
        results = _scan(body, rows, reverse)
    else:  # onnxruntime's Scan fails on zero rows
        results = branches.branch(node.x > 0, lambda: _scan(body, rows, reverse), lambda: _without_iterations(body))
    outputs = list(results)
    for k, y in enumerate(body.outputs):
        if k not in body.carried_at:
            stack = rows.get(identities.source(y), results[k])  # a row that is stacked again gives its tensor
            outputs[k] = shapes.flip(stack) if reverse else stack
    return shaped_like_outputs(outputs, node)


def cancel_flips(identities: Identities, node: Node) -> Rewritten:
    """Replaces a tensor that is reversed twice along its first axis by itself."""
    inner = identities.producer(node.x, "Slice") if node.op == "Slice" else None
    return shaped_like_outputs([inner.x], node) if inner and _is_flip(inner) and _is_flip(node) else None


def _is_flip(node: Node) -> bool:
    return [x._type.numbers for x in node.operands[1:]] == [(-1,), (-shapes.END - 1,), (0,), (-1,)]


def _row_gathers(identities: Identities, body: Body, live: Live, count: Size) -> tuple[list[Node], list[Node]]:
    """The Gathers that go through all rows of an outer value: those from its start, and those from its end."""
    forward, backward = [], []
    for node in live.nodes_in(body):
        if node.op != "Gather" or node.attr("axis"):
            continue
        source, index = node.x, identities.source(node.operands[1])
        if source._frame is body or (source._type.shape or ())[:1] != (count,) or index.shape != ():
            continue
        difference = identities.producer(index, "Sub")
        if index is body.index:
            forward.append(node)
        elif difference and difference.operands[1] is body.index and difference.x._type.contents == (count - 1,):
            backward.append(node)
    return forward, backward


def _can_scan(body: Body, live: Live) -> bool:
    """A Scan keeps its shapes, and has no iteration number to draw random numbers from."""
    invariant = loops.LoopInvariantSizes(body)
    return (
        all(invariant.holds(y._type.shape) and not y._type.containers for y in body.outputs)
        and all(core.same_shape(x, y) for k, x in body.carried_at.items() for y in (body.outputs[k], body.initial[x]))
        and all(node.frames or node.schema.deterministic for node in live.nodes)
    )


class _Rows(CopyHooks):
    def __init__(self, rows: dict[Value, Value]) -> None:
        self._rows = rows

    def before_node(self, node: Node) -> Sequence[Value] | None:
        return [core.shaped_like(self._rows[node.y], node.y)] if node.y in self._rows else None


def _scan(old: Body, sources: dict[Value, Value], reverse: bool) -> Sequence[Value]:
    """The outputs of a Scan for the loop `old`. `sources` maps each value that is a row to its tensor."""
    assert old.owner
    graph = old.index._graph
    body = loops.open_body(graph)
    body.reverse = reverse
    row_of = {source: loops.row_of(body, source) for source in dict.fromkeys(sources.values())}
    copy = Copy(graph, old.outputs, [_Rows({y: row_of[x] for y, x in sources.items()})], within=old)
    copy[old.index] = body.index
    if old.index in Live(old.outputs, within=old, ends=sources).values:
        indices = core.arange(graph, core.dims(next(iter(row_of)))[0])
        copy[old.index] = loops.row_of(body, shapes.flip(indices) if reverse else indices)
    carried_at = {k: loops.carry(body, old.initial[x], x._type) for k, x in old.carried_at.items()}
    for k, carried in carried_at.items():
        copy[old.carried_at[k]] = carried
    with graph.inside(body):
        copy.run(old)
        body.outputs = copy.outputs
    return loops.add_loop(body, list(body.sources.values()), carried_at, [y._type for y in old.owner.outputs])


def _without_iterations(body: Body) -> list[Value]:
    """The outputs of a Loop that does not run: its initial values, and stacks that keep only their fixed sizes."""

    def empty(row: Value) -> Value:
        sizes = [size if isinstance(size, int) else 0 for size in row._type.shape or ()]
        return row._graph.constant(np.empty([0, *sizes], row.dtype))

    return [body.initial[body.carried_at[k]] if k in body.carried_at else empty(y) for k, y in enumerate(body.outputs)]
