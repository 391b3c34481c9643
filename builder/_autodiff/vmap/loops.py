"""Maps a Loop or a Scan. If the trip counts differ by row, each iteration runs on the rows that have not finished."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import TYPE_CHECKING

import numpy as np

from builder._autodiff.vmap.rematerialization import rematerialize
from builder._autodiff.vmap.rows import NeedsLoop, Rows, Selection, Subset, stackable
from builder._ir import loops
from builder._ir.array import core
from builder._ir.branches import branch
from builder._ir.dim import size_of
from builder._ir.node import Body, Node
from builder._ir.value import Value
from verify._exports import BOOL, Type

if TYPE_CHECKING:
    from builder._autodiff.vmap.batcher import Batcher


def map_loop(batcher: Batcher, node: Node, outputs: Sequence[Value], rows: Rows) -> Sequence[Value]:
    graph, old = batcher.graph, node.body
    assert old
    body = loops.open_body(graph)
    carried = {y: old.carried_at[y._index] for y in outputs if y._index in old.carried_at}
    collected = [y for y in outputs if y not in carried]
    rows.put(old.index, body.index, mapped=False)
    for x in carried.values():
        if x in batcher.varying:
            type_ = Type(x.dtype, (size_of(rows.count), *(stackable(x)._type.shape or ())))
            rows.put(x, loops.carry(body, rows.stacked(old.initial[x]), type_), mapped=True)
        else:
            rows.put(x, loops.carry(body, rows[old.initial[x]], x._type), mapped=False)
    if not old.sources and any(x in batcher.varying for x in (*node.operands, old.proceed)):
        if collected:
            raise NeedsLoop
        return _until_all_finish(batcher, node, body, list(carried.values()), rows)

    for x, source in old.sources.items():
        mapped = rows.is_mapped(source)
        rows.put(x, loops.row_of(body, rows[source].swapaxes(0, 1) if mapped else rows[source]), mapped)
    with graph.inside(body):
        batcher.run(old, rows)
        given = {
            y: (rows.stacked if y in batcher.varying else rows.__getitem__)(old.outputs[y._index]) for y in outputs
        }
        body.proceed = None if old.proceed is None else rows[old.proceed]
    count, condition = (None, None) if old.sources else (None if x is None else rows[x] for x in node.inputs)
    nexts = {rows[x]: given[y] for y, x in carried.items()}
    finals, stacks = loops.close(body, nexts, [given[y] for y in collected], count, condition)
    results = dict(zip(carried, finals, strict=True))
    for y, stack in zip(collected, stacks, strict=True):
        results[y] = _rows_first(stack, rows) if y in batcher.varying else stack
    return [results[y] for y in outputs]


def _rows_first(stack: Value, rows: Rows) -> Value:
    trips, count, *sizes = core.dims(stackable(stack))
    if size_of(count) != size_of(rows.count):  # after no iteration, the number of rows is lost
        stack = core.op("Reshape", stack, [trips, rows.count, *sizes], allowzero=1)
    return stack.swapaxes(0, 1)


def _until_all_finish(batcher: Batcher, node: Node, body: Body, carried: Sequence[Value], rows: Rows) -> list[Value]:
    graph, old, (count, condition) = batcher.graph, node.body, node.inputs
    assert old
    changing = [x for x in carried if old.outputs[old.position[x]] is not x]
    if any(
        not x._type.shape == old.initial[x]._type.shape == old.outputs[old.position[x]]._type.shape for x in changing
    ):
        raise NeedsLoop

    def continuing(own: Rows, trips: Value | int, wish: Value | None) -> Value:
        """For each of the `own` rows, whether it goes on after that many `trips`."""
        tests = [] if wish is None else [own.stacked(wish).reshape([own.count])]
        tests += [] if count is None else [own.stacked(count).reshape([own.count]) > trips]
        everyone = core.full(graph, [own.count], True, BOOL)
        return reduce(and_, tests) if tests else everyone

    first = continuing(rows, 0, condition)
    active = loops.carry(body, first)
    with graph.inside(body):
        selection = Selection(active)
        subset = Subset(rows, selection)
        rematerialize(batcher, old, subset)
        batcher.run(old, subset)
        nexts = {rows[x]: rows[x] for x in carried}
        nexts |= {rows[x]: selection.put(rows[x], subset.stacked(old.outputs[old.position[x]])) for x in changing}
        nexts[active] = selection.put(active, continuing(subset, body.index + 1, old.proceed))
        body.proceed = _any(nexts[active])
    return loops.close(body, nexts, [], None, _any(first))[0][:-1]


def _any(active: Value) -> Value:
    """Whether any row goes on. It passes through an If, which tells the trainer that it mixes no rows' data."""
    yes, no = (active._graph.constant(np.array(truth)) for truth in (True, False))
    return branch(active.any(), lambda: [yes], lambda: [no])[0]
