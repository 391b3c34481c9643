"""Peak memory, from how long each value lives when the nodes run in the order in which they were made."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate

from attrs import define

from builder._inspect.amounts import elements
from builder._inspect.pinning import known_branch
from builder._ir.foreign import UNKNOWN
from builder._ir.node import Body, Frame, Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops import traits


def nbytes(value: Value) -> int | None:
    count = elements(value)
    fixed = value.dtype is not UNKNOWN and value.dtype.kind != "O"
    return count * value.dtype.itemsize if fixed and isinstance(count, int) else None


@define
class Peak:
    """The peak memory of computed values, and the node where it occurs. Values in `unsized` are not counted."""

    bytes: int
    at: Node | None
    unsized: list[Value]


@define(eq=False)
class _Buffer:
    value: Value
    first: int
    last: int


class Liveness:
    """Estimates peak memory. Each If is taken to run the branch that, with its backward pass, needs more."""

    def __init__(self, live: Live) -> None:
        self.live = live
        self._captures: dict[Node, set[Value]] = {}
        self._sides: dict[Node, int] = {}
        self._backward: dict[Frame, list[Frame]] = {}
        for branch in (branch for node in live.nodes for branch in node.branches):
            self._backward.setdefault([branch, *branch.mirrored()][-1], []).append(branch)

    def peak(self, frame: Frame, outputs: Iterable[Value]) -> Peak:
        run = _Run(self)
        run.visit(frame)
        run.keep(outputs)
        return run.peak()

    def results(self, node: Node, frame: Frame) -> list[Value]:
        return [frame.outputs[y._index] for y in self.live.outputs_of(node)]

    def captures(self, node: Node) -> set[Value]:
        """The outer values that any subgraph of `node` reads."""
        if node not in self._captures:
            read = {y for frame in node.frames for y in self.results(node, frame)}
            if node.body:
                read.update(first for carried, first in node.body.initial.items() if carried in self.live.values)
            for inner in self.live.nodes_in(*node.frames):
                read.update(inner.operands, self.captures(inner) if inner.frames else ())
            self._captures[node] = {value for value in read if node.frame.sees(value._frame)}
        return self._captures[node]

    def heavier(self, node: Node) -> Frame:
        forward = [node.branches[0], *node.branches[0].mirrored()][-1].owner
        assert forward
        if forward not in self._sides:
            then, otherwise = (sum(map(self._need, self._backward[branch])) for branch in forward.branches)
            self._sides[forward] = int(otherwise > then)
        return node.branches[self._sides[forward]]

    def _need(self, branch: Frame) -> int:
        assert branch.owner
        return self.peak(branch, self.results(branch.owner, branch)).bytes


class _Run:
    """One path through the graph, with the interval of nodes over which each buffer is live."""

    def __init__(self, liveness: Liveness) -> None:
        self._liveness, self._live = liveness, liveness.live
        self._schedule: list[Node] = []
        self._buffers: dict[Value, _Buffer] = {}
        self._shared: dict[Value, Value] = {}  # each value without memory of its own, to the one that has it

    def visit(self, frame: Frame) -> None:
        for node in self._live.nodes_in(frame):
            self._schedule.append(node)
            if node.body:
                self._loop(node, node.body)
            elif node.branches:
                self._if(node)
            elif node.op in traits.VIEWS:
                self._view(node)
            else:
                self._allocate(y for y in node.outputs if y.name)
            self.keep([*node.operands, *(self._liveness.captures(node) if node.frames else ())])

    def keep(self, values: Iterable[Value]) -> None:
        """Extends the lifetimes of `values` to the current node."""
        for value in values:
            if buffer := self._buffers.get(self._owner(value)):
                buffer.last = len(self._schedule) - 1

    def peak(self) -> Peak:
        changes = [0] * (len(self._schedule) + 1)
        for buffer in self._buffers.values():
            size = nbytes(buffer.value) or 0
            changes[buffer.first] += size
            changes[buffer.last + 1] -= size
        held = list(accumulate(changes))
        highest = max(held)
        unsized = [buffer.value for buffer in self._buffers.values() if nbytes(buffer.value) is None]
        return Peak(highest, self._schedule[held.index(highest)] if highest else None, unsized)

    def _view(self, node: Node) -> None:
        self._shared[node.y] = self._owner(node.x)
        buffer = self._buffers.get(self._owner(node.x))
        if buffer and nbytes(buffer.value) is None and nbytes(node.y) is not None:
            buffer.value = node.y  # it tells the size

    def _if(self, node: Node) -> None:
        branch = known_branch(node, self._owner(node.x)) or self._liveness.heavier(node)
        self.visit(branch)
        results = self._liveness.results(node, branch)
        self.keep(results)
        for y, result in zip(self._live.outputs_of(node), results, strict=True):
            owner = self._owner(result)
            if owner._frame.sees(branch) or owner._kind == "constant":
                self._shared[y] = owner
            else:  # a branch gives a copy of an outer value
                self._allocate([y], like=owner)

    def _loop(self, node: Node, body: Body) -> None:
        """Visits one iteration, while the stacks, the carried values and their successors are all live."""
        outputs = self._live.outputs_of(node)
        held = [y for y in outputs if y._index not in body.carried_at]
        held += [value for value in (*body.initial, *body.sources) if value in self._live.values]
        self._allocate(held)
        self.visit(body)
        self.keep([*held, *self._liveness.results(node, body)])
        self._shared |= {y: body.carried_at[y._index] for y in outputs if y._index in body.carried_at}

    def _allocate(self, values: Iterable[Value], like: Value | None = None) -> None:
        now = len(self._schedule) - 1
        self._buffers |= {value: _Buffer(value if like is None else like, now, now) for value in values}

    def _owner(self, value: Value) -> Value:
        return self._shared.get(value, value)
