"""`with b.if_(...)`: conditionals as users write them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, NoReturn

from attrs import Factory, define

from builder._ir import branches
from builder._ir.dim import SizeComparison
from builder._ir.graph import Graph
from builder._ir.literals import is_typed, lift
from builder._ir.node import Frame
from builder._ir.value import Operand, Predicate, Value
from builder._util.errors import BuildError
from builder._util.journal import Undo
from verify._exports import BOOL, FLOAT32, DType, Type

# protobuf cannot read Ifs nested 32 deep, and a gradient may add a level.
MAX_NESTING = 30


@define(eq=False)
class _Block:
    """One `with` block. An `elif_` is an If inside the else branch of the block before it."""

    frame: Frame
    condition: Value | None = None  # None for the else block
    otherwise: Frame | None = None
    results: list[Any] | None = None  # values, and numbers that wait for a dtype
    yielded_at: object = None
    undos: list[Undo] = Factory(list)


class Conditional:
    """The branches of one `b.if_`, and their results. See `Builder.if_` for an example."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._origin = graph.origin()
        self._parent = graph.frame
        self._blocks: list[_Block] = []
        self._results: Sequence[Value] = ()
        self._stage: Literal["waiting", "open", "finished", "rolled back"] = "waiting"

    def elif_(self, condition: Predicate | Callable[[], Predicate]) -> AbstractContextManager[Conditional]:
        """Opens a further branch. If `condition` is a function, its nodes run only if no earlier branch is taken."""
        return self._block(condition if callable(condition) else lambda: condition)

    def else_(self) -> AbstractContextManager[Conditional]:
        """Opens the last branch, which every conditional needs."""
        return self._block(None)

    def yield_(self, *values: Operand) -> None:
        """Sets the results of the open branch. All branches yield the same number of values, with the same dtypes."""
        graph = self._graph
        if self._stage != "open" or graph.frame is not self._blocks[-1].frame:
            self._fail("yield_ is outside its branches. Call it directly inside their `with` blocks")
        block = self._blocks[-1]
        if block.results is not None:
            self._fail(f"this branch has yielded at {block.yielded_at}. Pass all results to one yield_")
        with graph.journal:
            results = [v if isinstance(v, int | float) else lift(graph, v) for v in values]
            self._check_results(results)
        block.results, block.yielded_at = results, graph.origin()

    def results(self) -> tuple[Value, ...]:
        """Returns the values that the taken branch yields. Call it after the `else_` block."""
        if self._stage == "rolled back":
            self._fail("an exception rolled it back. Build it again from b.if_")
        if self._stage != "finished":
            self._fail("it has no finished else_ branch. Add `with cond.else_():`, and ask for results after it")
        return tuple(self._results)

    def result(self) -> Value:
        """Returns the only value that the taken branch yields. Call it after the `else_` block."""
        results = self.results()
        if len(results) != 1:
            self._fail(f"it has {len(results)} results, not one. Use cond.results()")
        return results[0]

    @contextmanager
    def _block(self, test: Callable[[], Predicate] | None) -> Iterator[Conditional]:
        graph = self._graph
        self._check_next_block()
        self._stage = "open"
        for state in self._assigned():
            graph.assignments.undecided.pop(state, None)
        try:
            with graph.journal:
                block = self._open(test)
                with graph.inside(block.frame):
                    yield self
                self._close(block)
                block.undos = graph.journal.recent()
        except BaseException:
            for earlier in reversed(self._blocks):
                for undo in reversed(earlier.undos):
                    undo()
            self._stage = "rolled back"
            raise

    def _check_next_block(self) -> None:
        if self._stage != "waiting":
            problems = {
                "open": "a branch is still open. Start the next one after its `with` block, not inside",
                "finished": "it already has its else_. Put every elif_ before that",
                "rolled back": "an exception rolled it back. Build it again from b.if_",
            }
            self._fail(problems[self._stage])
        if self._graph.frame is not self._parent:
            self._fail("this branch is in another block than its if_. Put them side by side")

    def _open(self, test: Callable[[], Predicate] | None) -> _Block:
        graph = self._graph
        enclosing = self._blocks[-1].otherwise if self._blocks else self._parent
        assert enclosing
        if test is None:
            enclosing.origin = graph.origin()
            block = _Block(enclosing)
        else:
            if len(enclosing.parents) >= MAX_NESTING:
                self._fail(
                    f"this would nest {MAX_NESTING + 1} Ifs, and the limit is {MAX_NESTING} (each elif_ counts as "
                    "one). Split the conditions into a balanced tree, or choose with b.where"
                )
            with graph.inside(enclosing):
                block = _Block(graph.new_frame(), check_condition(graph, test(), self._fail), graph.new_frame())
        self._blocks.append(block)
        return block

    def _check_results(self, results: list[Any]) -> None:
        for earlier in self._blocks[:-1]:
            assert earlier.results is not None
            where = f"the branch at {earlier.yielded_at}"
            if len(results) != len(earlier.results):
                self._fail(
                    f"this branch yields {len(results)} values, but {where} yields {len(earlier.results)}. "
                    "Yield as many from each"
                )
            for position, pair in enumerate(zip(results, earlier.results, strict=True)):
                own, other = (type_.label for type_ in self._types(pair))
                if own != other:
                    self._fail(
                        f"result {position} is {own} here, but {other} in {where}. "
                        f'Give them one dtype, as with .astype("{other}")'
                    )

    def _types(self, column: Sequence[Any]) -> list[Type]:
        return [lift(self._graph, r, _dtype(column))._type if not is_typed(r) else r._type for r in column]

    def _close(self, block: _Block) -> None:
        if block.results is None:
            # A conditional that only assigns state has nothing to yield.
            if not self._assigned() or any(earlier.results for earlier in self._blocks):
                self._fail(f"the branch at {block.frame.origin} has no yield_. End it with cond.yield_(...)")
            block.results, block.yielded_at = [], block.frame.origin
        if block.condition is None:
            self._finish()
            return
        for state in self._assigned():
            self._graph.journal.put(self._graph.assignments.undecided, state, self._origin)
        self._stage = "waiting"

    def _finish(self) -> None:
        graph = self._graph
        for column in zip(*(block.results or () for block in self._blocks), strict=True):
            dtype = _dtype(column)
            for block, result in zip(self._blocks, column, strict=True):
                block.frame.outputs.append(result if is_typed(result) else lift(graph, result, dtype))
        for block in reversed(self._blocks[:-1]):
            assert block.condition is not None
            assert block.otherwise
            assert block.frame.origin
            outer = block.frame.parents[-1]
            with graph.inside(outer), graph.deriving(block.frame.origin):
                self._results = branches.join(graph, block.condition, block.frame, block.otherwise)
            if outer is not self._parent:
                outer.outputs = list(self._results)
        self._stage = "finished"

    def _assigned(self) -> list[Value]:
        frames = [frame for block in self._blocks for frame in (block.frame, block.otherwise) if frame]
        return [state for frame in frames for state in frame.assigned]

    def _fail(self, problem: str) -> NoReturn:
        raise BuildError(f"{self._graph.origin()}: in the conditional at {self._origin}, {problem}.")


def check_condition(graph: Graph, condition: object, fail: Callable[[str], NoReturn]) -> Value:
    """Returns `condition` as a value, or calls `fail` unless it is one boolean."""
    if not isinstance(condition, Value | SizeComparison):
        fail(
            f"the condition is {condition!r:.80}, not a Value. For a choice that is known now use Python's "
            "`if`. To test a size at run time, compare value.length(axis)"
        )
    condition = lift(graph, condition)
    type_ = condition._type
    if type_.dtype != BOOL or type_.containers:
        fail(f"the condition is {type_}, not one bool. Compare it with something, as in `x > 0`")
    if any(size not in (None, 1) for size in condition.shape or ()):
        fail(
            f"the condition is {type_}, not one bool. Reduce it with .any() or .all(), "
            "choose per element with b.where, or write the conditional for one row and map it with b.vmap"
        )
    return condition


def _dtype(column: Sequence[Any]) -> DType | None:
    """The dtype for the Python numbers in `column`, which holds what each branch yields for one result."""
    floats = FLOAT32 if any(isinstance(result, float) for result in column) else None
    return next((result.dtype for result in column if is_typed(result)), floats)


def open_conditional(graph: Graph, condition: Predicate) -> AbstractContextManager[Conditional]:
    conditional = Conditional(graph)
    condition = check_condition(graph, condition, conditional._fail)
    return conditional._block(lambda: condition)
