"""Building Loop and Scan nodes. Their outputs are the carried values, the stacked values and the assigned states."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from attrs import evolve

from builder._ir import branches
from builder._ir.array import core
from builder._ir.node import Body, Node
from builder._ir.statistics import live_up_to_statistics
from builder._ir.value import Value
from builder._ir.walk import Live
from verify._exports import INT64, Shape, Size, Type, find_schema, unknown, unknowns_in

if TYPE_CHECKING:
    from builder._ir.graph import Graph

# Finding the shapes that a loop carries reads its body a few times, and so on for each loop inside it.
MAX_NESTED_LOOPS = 8

# The carried values after the last iteration, and the collected ones, stacked along a new first axis.
Results = tuple[list[Value], list[Value]]
# What one iteration gives: the next carried values, and the values to stack.
BodyResults = tuple[Sequence[Value], Sequence[Value]]


def open_body(graph: Graph) -> Body:
    body = Body(graph.frame.chain, graph.origin())
    body.index = graph.formal(body, "trip", Type(INT64, ()))
    return body


def carry(body: Body, initial: Value, type_: Type | None = None) -> Value:
    """A loop-carried value that starts as `initial`. It always has the type `type_`, by default the initial one."""
    carried = initial._graph.formal(body, "carried", evolve(type_ or initial._type, contents=None))
    body.initial[carried] = initial
    return carried


def row_of(body: Body, source: Value) -> Value:
    """The slice of `source` that one iteration of a Scan sees."""
    shape = source._type.shape
    row = source._graph.formal(body, "row", Type(source.dtype, shape and shape[1:]))
    body.sources[row] = source
    return row


def close(
    body: Body,
    nexts: Mapping[Value, Value],
    collected: Sequence[Value],
    count: Value | None = None,
    condition: Value | None = None,
) -> Results:
    """Makes the node of a finished body: a Scan if it has rows, else a Loop. Assignments become visible outside."""
    graph = body.index._graph
    after = {**nexts, **{carried: body.assigned.get(state, carried) for state, carried in body.states.items()}}
    body.outputs = [*after.values(), *collected]
    inputs = tuple(body.sources.values()) or (count, condition)
    invariant, trips = LoopInvariantSizes(body), trip_count(body, inputs)
    types = [invariant.outside(_final_type(body, carried, value)) for carried, value in after.items()]
    types += [stack_type(invariant.outside(value._type), trips, bool(body.sources)) for value in collected]
    outputs = add_loop(body, inputs, dict(enumerate(after)), types)
    for state, carried in body.states.items():
        if state in body.assigned:
            branches.set_state(graph, state, outputs[body.position[carried]])
    return list(outputs[: len(nexts)]), list(outputs[len(after) :])


def add_loop(
    body: Body,
    inputs: Sequence[Value | None],
    carried_at: dict[int, Value],
    types: Sequence[Type],
    names: Sequence[str] = (),
) -> Sequence[Value]:
    graph = body.index._graph
    opset = max(graph.opset, 9)
    schema = find_schema("Scan" if body.sources else "Loop", opset)
    assert schema
    body.carried_at, body.position = carried_at, {carried: position for position, carried in carried_at.items()}
    body.owner = Node(schema, opset, tuple(inputs), {}, graph.frame, graph.origin(), body=body)
    return graph.add(body.owner, types, names)


def _final_type(body: Body, carried: Value, next_: Value) -> Type:
    """A sequence that starts empty has the shapes that the body appends to it."""
    first, last = body.initial[carried]._node, next_._node
    if first and last and (first.op, last.op) == ("SequenceEmpty", "SequenceInsert") and last.x is carried:
        return evolve(last.operands[1]._type, containers=("seq",))
    return evolve(carried._type, containers=next_._type.containers)


def trip_count(body: Body, inputs: Sequence[Value | None]) -> Size:
    first = inputs[0]
    if first is not None and body.sources:
        return first._type.shape[0] if first._type.shape else unknown()
    if first is None or inputs[1] is not None or body.proceed is not None:
        return unknown()
    (count,) = first._type.contents or (None,)
    if isinstance(count, int):
        return max(count, 0)
    return count if count is not None and all(coefficient > 0 for _, coefficient in count.terms) else unknown()


def stack_type(row: Type, trips: Size, never_empty: bool = False) -> Type:
    if row.shape is None:
        return Type(row.dtype, None)
    # After no iteration, onnxruntime gives 0 for each size that is not fixed.
    known = never_empty or (isinstance(trips, int) and trips > 0)
    return Type(row.dtype, (trips, *(size if known or isinstance(size, int) else unknown() for size in row.shape)))


class LoopInvariantSizes:
    """Finds the sizes in a body that are the same in every iteration: those that values outside it have too."""

    def __init__(self, body: Body) -> None:
        reached = Live(body.outputs, within=body, custom_gradients=True).leaves
        outer = [value for value in reached if value._frame is not body]
        self._body = body
        self._outer = [*body.initial.values(), *body.sources.values(), *outer]
        sizes = [size for value in self._outer for size in (*(value._type.shape or ()), *(value._type.contents or ()))]
        self._symbols = set().union(*map(unknowns_in, sizes))

    def holds(self, shape: Shape | None) -> bool:
        return shape is not None and all(unknowns_in(size) <= self._symbols for size in shape)

    def outside(self, type_: Type) -> Type:
        """`type_`, with an unknown size in place of each that varies between iterations."""
        shape = type_.shape and tuple(size if self.holds((size,)) else unknown() for size in type_.shape)
        return Type(type_.dtype, shape, containers=type_.containers)

    def restore(self, stack: Value, row: Value) -> Value:
        """`stack`, reshaped so that its rows have the symbolic sizes of `row` even after zero iterations."""
        shape = row._type.shape
        if shape is None or (stack._type.shape or ())[1:] == shape:
            return stack
        # Sizes come from what the row reads anyway, if they can, so that the stack needs no other feed.
        read = live_up_to_statistics(stack._graph, [row], within=self._body).values
        outer = sorted(self._outer, key=lambda value: value in read)
        tensors = [value for value in outer if value._type.shape and not value._type.containers]
        dims = {size: dim for x in tensors for size, dim in zip(x._type.shape or (), core.dims(x), strict=True)}
        own, *others = core.dims(stack)
        sizes = [
            size if isinstance(size, int) else dims.get(size, dim) for size, dim in zip(shape, others, strict=True)
        ]
        return core.op("Reshape", stack, [own, *sizes], allowzero=1)


def repeat(count: Value, initials: Sequence[Value], step: Callable[[Value, list[Value]], BodyResults]) -> Results:
    """A Loop. `step(index, carried)` gives the next carried values, which keep their shapes, and those to stack."""
    graph = count._graph
    body = open_body(graph)
    carried = [carry(body, graph.read(value)) for value in initials]
    with graph.inside(body):
        nexts, collected = ([graph.read(value) for value in values] for values in step(body.index, carried))
    return finish(body, dict(zip(carried, nexts, strict=True)), collected, graph.read(count))


def scan(
    sources: Sequence[Value], initials: Sequence[Value], step: Callable[[list[Value], list[Value]], BodyResults]
) -> Results:
    """Like `repeat`, with `step(rows, carried)` for each row of the `sources`, which are equally long."""
    graph = sources[0]._graph
    body = open_body(graph)
    rows, count = open_rows(body, [graph.read(source) for source in sources])
    carried = [carry(body, graph.read(value)) for value in initials]
    with graph.inside(body):
        nexts, collected = ([graph.read(value) for value in values] for values in step(rows, carried))
    return finish(body, dict(zip(carried, nexts, strict=True)), collected, count)


def open_rows(body: Body, sources: Sequence[Value]) -> tuple[list[Value], Value | None]:
    """Each source's row, and a trip count if the node must be a Loop: onnxruntime's Scan fails on zero rows."""
    length = core.dims(sources[0])[0]
    if isinstance(length, int) and length > 0:
        return [row_of(body, source) for source in sources], None
    count = core.length(sources[0], 0)
    with count._graph.inside(body):
        return [core.op("Gather", source, body.index) for source in sources], count


def finish(
    body: Body,
    nexts: Mapping[Value, Value],
    collected: Sequence[Value],
    count: Value | None,
    condition: Value | None = None,
) -> Results:
    """Like `close`, with stacks that keep their symbolic sizes."""
    finals, stacks = close(body, nexts, collected, count, condition)
    invariant = LoopInvariantSizes(body)
    return finals, [invariant.restore(stack, row) for stack, row in zip(stacks, collected, strict=True)]
