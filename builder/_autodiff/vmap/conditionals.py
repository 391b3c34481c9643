"""Maps an If. If its condition differs by row, each branch runs once on its own rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from builder._autodiff.vmap.rematerialization import rematerialize
from builder._autodiff.vmap.rows import NeedsLoop, Rows, Selection, Subset, blank, stackable
from builder._autodiff.vmap.variation import kept_side
from builder._ir import branches
from builder._ir.array.core import op
from builder._ir.dim import size_of
from builder._ir.node import Frame, Node
from builder._ir.value import Value
from builder._ir.walk import passed_to
from verify._exports import Type

if TYPE_CHECKING:
    from builder._autodiff.vmap.batcher import Batcher


def map_if(batcher: Batcher, node: Node, outputs: Sequence[Value], rows: Rows) -> Sequence[Value]:
    if rows.is_mapped(node.x):
        return _split(batcher, node, outputs, rows)
    graph = batcher.graph
    frames = [
        graph.new_frame(batcher.frames.get(old.mirrors, old.mirrors) if old.mirrors else None) for old in node.branches
    ]
    batcher.frames.update(zip(node.branches, frames, strict=True))
    for frame, old in zip(frames, node.branches, strict=True):
        with graph.inside(frame):
            batcher.run(old, rows)
    for side, frame in enumerate(frames):
        with graph.inside(frame):
            frame.outputs = [
                _yielded(y, side, rows) if y in batcher.varying else rows[passed_to(y)[side]] for y in outputs
            ]
    return _join(rows[node.x], frames, outputs)


def _yielded(y: Value, side: int, rows: Rows) -> Value:
    """What one branch gives for a mapped output. In place of a filler, that is one empty entry for each row."""
    if kept_side(y) != 1 - side:
        return rows.stacked(passed_to(y)[side])
    return _zeros(rows[passed_to(y)[1 - side]], rows.count, empty=True)


def _zeros(like: Value, count: Any, empty: bool = False) -> Value:
    """Zeros for `count` rows, with the rank and the fixed sizes of `like`, unless they are to be `empty`."""
    sizes = [size if isinstance(size, int) and not empty else 0 for size in (like._type.shape or ())[1:]]
    return blank(like, [count, *sizes])


def _join(condition: Value, frames: Sequence[Frame], outputs: Sequence[Value]) -> Sequence[Value]:
    """An If of two finished frames. Its outputs keep their names, which tell those that a backward pass added."""
    types = [branches.merge(a._type, b._type) for a, b in zip(*(frame.outputs for frame in frames), strict=True)]
    return branches.add_if(condition._graph, condition, frames, types, [y.name for y in outputs])


def _split(batcher: Batcher, node: Node, outputs: Sequence[Value], rows: Rows) -> Sequence[Value]:
    graph, condition = batcher.graph, rows[node.x]
    mask = condition if condition.ndim == 1 else condition.reshape([rows.count])
    selections = batcher.splits.get(condition)
    if selections is None or not graph.frame.sees(selections[0].frame):
        selections = batcher.splits[condition] = Selection(mask), Selection(~mask)
    # With no rows at all the else branch runs, so that the results get their sizes.
    taken = mask.any()
    runs = taken, (~mask).any() | ~taken
    sides = [_run_branch(batcher, node, side, outputs, rows, selections[side], runs[side]) for side in (0, 1)]
    results = []
    for y in outputs:
        parts = [(selection, side[y]) for selection, side in zip(selections, sides, strict=True) if y in side]
        if y in batcher.varying:
            results.append(_merge(parts, rows))
        else:
            results.append(parts[0][1][0] if parts else rows[passed_to(y)[0]])
    return results


def _run_branch(
    batcher: Batcher, node: Node, side: int, outputs: Sequence[Value], rows: Rows, selection: Selection, runs: Value
) -> dict[Value, tuple[Value, Type]]:
    """Adds an If that `runs` one branch on its rows. Gives each output's part, and the type that it has if it ran."""
    graph, old = batcher.graph, node.branches[side]
    given = [y for y in outputs if kept_side(y) == side or (kept_side(y) is None and y in batcher.varying)]
    run, skip = graph.new_frame(), graph.new_frame()
    with graph.inside(run):
        subset = Subset(rows, selection)
        rematerialize(batcher, old, subset)
        batcher.run(old, subset)
        own = [old.outputs[y._index] for y in given]
        run.outputs = [
            subset.stacked(x) if y in batcher.varying else subset[x] for y, x in zip(given, own, strict=True)
        ]
    with graph.inside(skip):
        pairs = zip(given, run.outputs, strict=True)
        skip.outputs = [_zeros(x, 0) if y in batcher.varying else branches.filler(graph, x) for y, x in pairs]
    parts = _join(runs, (run, skip), given) if given else ()
    return {y: (part, x._type) for y, part, x in zip(given, parts, run.outputs, strict=True)}


def _merge(parts: Sequence[tuple[Selection, tuple[Value, Type]]], rows: Rows) -> Value:
    """Puts the rows of both branches back in order. Rows that neither gives are zeros."""
    shape, *others = ((type_.shape or ())[1:] for _, (_, type_) in parts)
    if others and others[0] != shape:
        raise NeedsLoop
    values = [stackable(part) for _, (part, _) in parts]
    # A branch that is skipped gives 0 for each size that is not fixed.
    sizes = [
        size if isinstance(size, int) else op("Max", *(part.length(axis) for part in values))
        for axis, size in enumerate(shape, 1)
    ]
    whole = blank(values[0], [rows.count, *sizes])
    whole = rows.graph.assume(whole, Type(whole.dtype, (size_of(rows.count), *shape)))
    fitted = []
    for (selection, _), part in zip(parts, values, strict=True):
        if not all(isinstance(size, int) for size in shape):
            part = part.reshape([selection.count, *sizes])
        fitted.append(rows.graph.assume(part, Type(part.dtype, (size_of(selection.count), *shape))))
        whole = selection.put(whole, fitted[-1])
    for (selection, _), part in zip(parts, fitted, strict=True):
        selection.record(whole, part)
    return whole
