"""Reads the nodes that have subgraphs into frames."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from builder._ir import branches, loops
from builder._ir.array.core import op
from builder._ir.array.shapes import flip, move_axis
from builder._ir.value import Value
from verify import VerifyError
from verify._exports import Type, elem_type, unknown, unknowns

if TYPE_CHECKING:
    from builder._onnx.reader import Reader

Attrs = Mapping[str, Any]


class _ReadAgain(Exception):
    """A loop's body was read with shapes that do not hold in every iteration."""


def _if(reader: Reader, inputs: Any, attrs: Attrs) -> Sequence[Value]:
    def read(name: str) -> Callable[[], list[Value]]:
        return lambda: reader.subgraph(attrs[name], ())

    then, otherwise = read("then_branch"), read("else_branch")
    if known := inputs[0]._type.numbers:
        # The other branch need not fit the shapes: exporters guard a Squeeze in this way.
        return then() if known[0] else otherwise()
    return branches.branch(inputs[0], then, otherwise)


def _loop(reader: Reader, inputs: Any, attrs: Attrs) -> Sequence[Value]:
    graph, proto = reader.graph, attrs["body"]
    count, condition, initials = inputs[0], inputs[1] if len(inputs) > 1 else None, inputs[2:]
    types = [Type(x.dtype, x._type.shape, containers=x._type.containers) for x in initials]
    loose = [Type(t.dtype, t.shape and unknowns(len(t.shape)), containers=t.containers) for t in types]
    index_rank, going_rank = (len(info.type.tensor_type.shape.dim) for info in proto.input[:2])
    going = graph.constant(np.ones((1,) * going_rank, bool))  # an iteration runs only if its condition holds
    while True:
        with suppress(_ReadAgain), graph.journal:
            body = loops.open_body(graph)
            carried = [loops.carry(body, *pair) for pair in zip(initials, types, strict=True)]
            with graph.inside(body):
                index = body.index.unsqueeze(0) if index_rank else body.index
                try:
                    proceed, *results = reader.subgraph(proto, [index, going, *carried])
                except VerifyError:
                    if types is loose:
                        raise
                    types = loose  # a branch may fit only the shapes of a later iteration
                    raise _ReadAgain from None
            nexts = dict(zip(carried, results, strict=False))
            wider = [
                _widen(old._type, new._type, x._type) for (old, new), x in zip(nexts.items(), initials, strict=True)
            ]
            if any(new is not old._type for new, old in zip(wider, carried, strict=True)):
                types = wider
                raise _ReadAgain
            body.proceed = None if proceed._type.numbers == (True,) else proceed
            if count is not None and condition is not None and condition._type.numbers == (True,):
                condition = None if body.proceed is None else condition
            finals, stacks = loops.close(body, nexts, results[len(carried) :], count, condition)
            return finals + stacks


def _widen(assumed: Type, found: Type, initial: Type) -> Type:
    """Widens the `assumed` type of a carried value to cover the one `found` after an iteration, or gives it back."""
    if assumed.shape is None or initial.shape is None:
        return assumed
    if found.shape is None or len(found.shape) != len(assumed.shape):
        return Type(assumed.dtype, None, containers=assumed.containers)
    sizes = zip(assumed.shape, found.shape, initial.shape, strict=True)
    shape = tuple(unknown() if old == first and old != new else old for old, new, first in sizes)
    return assumed if shape == assumed.shape else Type(assumed.dtype, shape, containers=assumed.containers)


def _scan(reader: Reader, inputs: Any, attrs: Attrs) -> Sequence[Value]:
    """Reads any Scan as one that runs forwards along the first axis, by moving and flipping axes around it."""
    if reader.opset < 9:
        return _batched_scan(reader, inputs, attrs)
    count = attrs["num_scan_inputs"]
    axes, backwards = (attrs.get(f"scan_input_{name}") or [0] * count for name in ("axes", "directions"))
    sources = [move_axis(x, axis, 0) for x, axis in zip(inputs[-count:], axes, strict=True)]
    sources = [flip(x) if back else x for x, back in zip(sources, backwards, strict=True)]
    finals, stacks = _forward_scan(reader, attrs["body"], inputs[:-count], sources)
    axes, backwards = (attrs.get(f"scan_output_{name}") or [0] * len(stacks) for name in ("axes", "directions"))
    placed = zip(stacks, axes, backwards, strict=True)
    return finals + [move_axis(flip(y) if back else y, 0, axis) for y, axis, back in placed]


def _forward_scan(
    reader: Reader, proto: onnx.GraphProto, initials: Sequence[Value], sources: Sequence[Value]
) -> loops.Results:
    body = loops.open_body(reader.graph)
    carried = [loops.carry(body, x) for x in initials]
    with reader.graph.inside(body):
        results = reader.subgraph(proto, [*carried, *(loops.row_of(body, x) for x in sources)])
    return loops.close(body, dict(zip(carried, results, strict=False)), results[len(carried) :])


def _batched_scan(reader: Reader, inputs: Any, attrs: Attrs) -> Sequence[Value]:
    """Scan-8 scans each item of a batch on its own, up to that item's length."""
    (lengths, *batched), count = inputs, attrs["num_scan_inputs"]

    def scan_item(rows: list[Value], _: list[Value]) -> loops.BodyResults:
        initials, sources = rows[: len(batched) - count], rows[len(batched) - count : len(batched)]
        cut = sources if lengths is None else [x[: rows[-1]] for x in sources]
        backwards = attrs.get("directions") or [0] * count
        ordered = [flip(x) if back else x for x, back in zip(cut, backwards, strict=True)]
        finals, stacks = _forward_scan(reader, attrs["body"], initials, ordered)
        if lengths is not None:
            stacks = [op("Pad", y, [0, sources[0].length(0) - rows[-1]], None, [0]) for y in stacks]
        return [], finals + stacks

    return loops.scan(batched if lengths is None else [*batched, lengths], [], scan_item)[1]


def _sequence_map(reader: Reader, inputs: Any, attrs: Attrs) -> Sequence[Value]:
    graph = reader.graph
    body = loops.open_body(graph)
    with graph.inside(body):
        items = [op("SequenceAt", x, body.index) if x._type.containers else x for x in inputs]
        results = reader.subgraph(attrs["body"], items)
    empties = [graph.emit("SequenceEmpty", [], {"dtype": elem_type(y.dtype)})[0] for y in results]
    carried = [loops.carry(body, empty) for empty in empties]
    with graph.inside(body):
        nexts = {mapped: op("SequenceInsert", mapped, y) for mapped, y in zip(carried, results, strict=True)}
    return loops.close(body, nexts, [], op("SequenceLength", inputs[0]))[0]


SUBGRAPH_READERS: dict[str, Callable[[Reader, Any, Attrs], Sequence[Value]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
