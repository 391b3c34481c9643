"""`with b.loop(...)` and `with b.scan(...)`: loops as users write them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from builder._api.conditional import MAX_NESTING, check_condition
from builder._ir import loops
from builder._ir.array import core, shapes
from builder._ir.declared import Dims, declared_shape
from builder._ir.graph import Graph
from builder._ir.literals import lift
from builder._ir.node import Body
from builder._ir.value import Operand, Predicate, Value
from builder._util.errors import BuildError
from verify._exports import INT64, Type, differ, shapes_differ


class Loop:
    """The body of one `b.loop` or `b.scan`, and its results. See `Builder.loop` and `Builder.scan` for examples.

    Attributes:
        index: The number of the iteration, from 0, as an int64 scalar.
        carried: The values that the previous iteration yielded, or at first those of `carry=`.
        slices: In a scan, this iteration's slice of each source.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._body = graph, loops.open_body(graph)
        self.index: Value = self._body.index
        self.carried: tuple[Value, ...] = ()
        self.slices: tuple[Value, ...] = ()
        self._has_while = False
        self._yielded: tuple[dict[Value, Value], list[Value]] | None = None
        self._results: tuple[Value, ...] | None = None
        nested = sum(isinstance(frame, Body) for frame in self._body.chain)
        if nested > loops.MAX_NESTED_LOOPS or len(self._body.parents) > MAX_NESTING:
            self._fail(
                f"the nesting is too deep: the limits are {loops.MAX_NESTED_LOOPS} loops, and {MAX_NESTING} loops and "
                "Ifs together. Join two loops into one"
            )

    def yield_(
        self, *carried: Operand, collect: Sequence[Operand] | Value = (), while_: Predicate | None = None
    ) -> None:
        """Sets the results of an iteration.

        Args:
            *carried: The next value of each carried one.
            collect: Values to stack over all iterations.
            while_: Whether another iteration follows. Give it if and only if `b.loop` got `while_`.
        """
        graph = self._graph
        if graph.frame is not self._body:
            self._fail("yield_ is outside its body. Call it directly inside the loop's `with` block")
        if self._yielded:
            self._fail("the body has yielded already. Pass all results to one yield_")
        if len(carried) != len(self.carried):
            self._fail(
                f"yield_ has {len(carried)} values, but the loop carries {len(self.carried)}. "
                "Yield the next value of each, and pass what is to be stacked as collect=[...]"
            )
        if self._has_while != (while_ is not None):
            self._fail(
                "while_= is given only once. Give it to b.loop for the first iteration, and to yield_ for the next"
            )
        with graph.journal:
            nexts = {old: self._next_carried(old, new) for old, new in zip(self.carried, carried, strict=True)}
            collected = [lift(graph, value) for value in _as_list(collect)]
            if any(value._type.containers for value in collected):
                self._fail("a sequence cannot be stacked. Carry it instead")
            self._body.proceed = None if while_ is None else check_condition(graph, while_, self._fail).reshape(())
        self._yielded = nexts, collected

    def results(self) -> tuple[Value, ...]:
        """Returns the carried values after the last iteration, followed by the stacks of the collected ones."""
        if self._results is None:
            self._fail("there are no results. Ask for them after its `with` block has ended without an exception")
        return self._results

    def result(self) -> Value:
        """Returns the result of a loop that has exactly one."""
        if len(results := self.results()) != 1:
            self._fail(f"there are {len(results)} results, not one. Use loop.results()")
        return results[0]

    def _carry(self, initials: Sequence[Operand] | Value, declared: Sequence[Dims | None] | None) -> None:
        values = [lift(self._graph, value) for value in _as_list(initials)]
        if declared is not None and len(declared) != len(values):
            self._fail(f"shapes has {len(declared)} entries, but the loop carries {len(values)}. Give one for each")
        for position, value in enumerate(values):
            type_ = value._type
            if declared is not None:
                type_ = Type(value.dtype, declared_shape(value.name, declared[position]), None, type_.containers)
                if shapes_differ(type_.shape, value._type.shape):
                    self._fail(f"carried value {position} starts as {value._type}, not {type_}. Correct its shape")
            self.carried += (loops.carry(self._body, value, type_),)

    def _next_carried(self, old: Value, operand: Operand) -> Value:
        """Returns `operand` as the next value of the carried value `old`, whose dtype and shape it must keep."""
        new, initial = lift(self._graph, operand, old.dtype), self._body.initial[old]._type
        if isinstance(operand, int | float):
            new = shapes.expand_like(new, old)
        position = next(index for index, value in enumerate(self.carried) if value is old)
        if new._type.kind != old._type.kind:
            self._fail(f"carried value {position} starts as {initial}, but becomes {new._type}. Cast it with .astype")
        if old._type.shape is None or old._type.containers:
            return new
        if shapes_differ(new._type.shape, old._type.shape):
            self._fail(self._shape_change_message(position, old, new))
        kept = [
            isinstance(size, int) or size in (initial.shape or ()) or not size.anonymous for size in old._type.shape
        ]
        pairs = list(zip(old._type.shape, new._type.shape or (), kept, strict=False))
        if new._type.shape is not None and all(before == after for before, after, keeps in pairs if keeps):
            return new
        if any(keeps and differ(after - before, 0) for before, after, keeps in pairs):
            self._fail(self._shape_change_message(position, old, new))
        # Sizes that inference cannot show to be equal are checked by a Reshape at run time.
        return new.reshape([dim if kept[axis] else new.length(axis) for axis, dim in enumerate(core.dims(old))])

    @staticmethod
    def _shape_change_message(position: int, old: Value, new: Value) -> str:
        return (
            f"carried value {position} is {old._type}, but becomes {new._type}. Keep its shape, or give b.loop "
            "shapes=[...] with None for each size that changes"
        )

    @contextmanager
    def _block(
        self, count: Value | None, condition: Value | None, place: Callable[[Value], Value] = lambda stack: stack
    ) -> Iterator[Loop]:
        graph, body = self._graph, self._body
        with graph.inside(body):
            yield self
        # A loop that only assigns state has nothing to yield.
        if not self._yielded and (self.carried or self._has_while or not body.assigned):
            self._fail("the body has no yield_. End it with loop.yield_(...)")
        if unfinished := [
            graph.assignments.undecided[state] for state in body.states if state in graph.assignments.undecided
        ]:
            self._fail(f"the conditional at {unfinished[0]} has no else_. Add it inside the loop")
        assert body.origin
        with graph.deriving(body.origin):
            finals, stacks = loops.finish(body, *(self._yielded or ({}, [])), count, condition)
            self._results = (*finals, *map(place, stacks))

    def _fail(self, problem: str) -> NoReturn:
        raise BuildError(f"{self._graph.origin()}: in the loop at {self._body.origin}, {problem}.")


@contextmanager
def open_loop(
    graph: Graph,
    count: Operand | None,
    condition: Predicate | None,
    initials: Sequence[Operand],
    declared: Sequence[Dims | None] | None,
) -> Iterator[Loop]:
    with graph.journal:
        loop = Loop(graph)
        if count is None and condition is None:
            loop._fail("nothing ends it. Give a count, while_=, or both")
        limit = None if count is None else lift(graph, count)
        if limit is not None and (limit.dtype.kind not in "iu" or limit._type.containers or limit.size != 1):
            loop._fail(f"the count is {limit._type}. Give one integer")
        first = None if condition is None else check_condition(graph, condition, loop._fail).reshape(())
        loop._has_while = first is not None
        loop._carry(initials, declared)
        with loop._block(None if limit is None else limit.astype(INT64).reshape(()), first):
            yield loop


@contextmanager
def open_scan(
    graph: Graph, sources: Sequence[Operand] | Value, initials: Sequence[Operand], axis: int, reverse: bool
) -> Iterator[Loop]:
    def ordered(x: Value) -> Value:
        return shapes.flip(x) if reverse else x

    with graph.journal:
        loop = Loop(graph)
        given = [lift(graph, source) for source in _as_list(sources)]
        if not given:
            loop._fail("there is nothing to scan. Give at least one value, or use b.loop")
        first, *others = [ordered(shapes.move_axis(x, core.normal_axis(x, axis), 0)) for x in given]
        length = core.dims(first)[0]
        for position, x in enumerate(others):
            if differ(core.dims(x)[0], length):
                loop._fail(
                    f"{given[0]._type} and {given[position + 1]._type} differ along axis {axis}. Make them equal"
                )
            if core.dims(x)[0] != length:
                others[position] = x.reshape([length, *core.dims(x)[1:]])  # fails at run time for another length
        rows, count = loops.open_rows(loop._body, [first, *others])
        loop.slices = tuple(rows)
        loop._carry(initials, None)
        with loop._block(count, None, lambda stack: shapes.move_axis(ordered(stack), 0, axis)):
            yield loop


def _as_list(values: Any) -> Sequence[Operand]:
    return values if isinstance(values, list | tuple) else [values]
