"""Keeps a NaN that was computed before a conditional out of the gradients of the rows that do not use it.

Such rows send back a zero cotangent, and zero times NaN is NaN. So a branch reads the value that all rows computed,
but its gradient goes to a second computation of that value, on the branch's own rows. Inference never runs that one.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

from builder._autodiff.custom import custom_gradient
from builder._autodiff.flow import sources
from builder._autodiff.vmap.rows import Subset
from builder._ir.array.core import widened
from builder._ir.node import Body, Frame, Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops import traits
from verify._exports import is_float

if TYPE_CHECKING:
    from builder._autodiff.vmap.batcher import Batcher

# Two sets of results, as bits: those that some rows compute from a value, and those that all rows do.
Reach = tuple[int, int]
_NOWHERE: Reach = (0, 0)
# Of loops and earlier splits. With no limit, each link of a long chain of them would repeat all the links before it.
_MAX_REPEATED_BLOCKS = 2
# Only these are repeated in each iteration of a loop that they precede, since they cost no more than reading a value.
_ELEMENTWISE = traits.UNARY | traits.BROADCASTING | traits.VIEWS | {"Cast"}
_MAY_LEAVE_DOMAIN = frozenset(["Acos", "Acosh", "Asin", "Atanh", "Div", "Exp", "Log", "Pow", "Reciprocal", "Sqrt"])


def partly_used(live: Live, frame: Frame, outputs: Sequence[Value]) -> set[Value]:
    """The values that only some rows may use for one of the `outputs` of `frame`."""
    found: set[Value] = set()

    def walk(frame: Frame, seeds: Sequence[tuple[Value, Reach]]) -> dict[Value, Reach]:
        totals: dict[Value, Reach] = {}

        def add(value: Value, reach: Reach) -> None:
            totals[value] = _union([totals.get(value, _NOWHERE), reach])

        for value, reach in seeds:
            add(value, reach)
        for node in reversed(live.nodes_in(frame)):
            arrived = {y: totals.pop(y) for y in node.outputs if y in totals and is_float(y.dtype)}
            found.update(y for y, (some, every) in arrived.items() if some != every)
            if node.branches:
                a, b = (walk(side, [(side.outputs[y._index], r) for y, r in arrived.items()]) for side in node.branches)
                for x in {**a, **b}:
                    first, second = a.get(x, _NOWHERE), b.get(x, _NOWHERE)
                    add(x, (first[0] | second[0], first[1] & second[1]))
            elif arrived:
                body, reach = node.body, _union(list(arrived.values()))
                for x in (*_differentiated(node), *(body.initial.values() if body else ())):
                    add(x, reach)
                for x in walk(body, _each_its_own(body.outputs)) if body else ():
                    add(x, (reach[0], 0))  # a row may make no trip, or never take the branch that reads it
        return totals

    walk(frame, _each_its_own(outputs))
    return found


def _each_its_own(outputs: Sequence[Value]) -> list[tuple[Value, Reach]]:
    return [(y, (1 << at, 1 << at)) for at, y in enumerate(outputs)]


def _union(reaches: Sequence[Reach]) -> Reach:
    some = every = 0
    for reach in reaches:
        some, every = some | reach[0], every | reach[1]
    return some, every


def _differentiated(node: Node) -> Sequence[Value]:
    """The inputs that get a gradient, apart from those that only the node's subgraphs read."""
    return node.operands if node.frames else [x for y in node.outputs for x in sources(y)]


def rematerialize(batcher: Batcher, branch: Frame, subset: Subset) -> None:
    """Gives the partly used values that a branch or a body reads a gradient that involves only the rows of `subset`."""
    read = [x for x in _inside(batcher, branch).leaves if x in batcher.partly_used and x in batcher.varying]
    nodes = _makers(batcher, branch, read, _MAX_REPEATED_BLOCKS)
    if nodes is None:
        nodes = _makers(batcher, branch, read, 0) or set()
    again = subset.twin()
    for node in sorted(nodes, key=attrgetter("serial")):
        batcher.map_node(node, again)
    for x in read:
        if x._node in nodes:
            # The rule of a 16-bit float would round its float32 cotangent.
            wide = custom_gradient(batcher.graph, widened(subset[x]), [widened(again[x])], lambda g: g)
            subset.put(x, wide.astype(x.dtype), mapped=True)


def _makers(batcher: Batcher, branch: Frame, values: Sequence[Value], blocks: int) -> set[Node] | None:
    """The nodes to compute `values` again: none that is random, and only a few from outside a loop around `branch`.

    With `blocks` of 0 it leaves out loops and splits. Otherwise it gives None if it meets more of them than that.
    """
    loop = next((frame for frame in reversed(branch.chain) if isinstance(frame, Body)), None)
    found: set[Node] = set()
    seen: set[Node] = set()
    before_loop: list[Node] = []
    pending, met = list(values), 0
    while pending:
        value = pending.pop()
        node = value._node
        if node is None or node in seen or value not in batcher.partly_used or value not in batcher.varying:
            continue
        seen.add(node)
        insides = [_inside(batcher, frame) for frame in node.frames]
        nodes = [node, *(each for live in insides for each in live.nodes)]
        if not all(each.frames or each.schema.deterministic for each in nodes):
            continue
        if loop and not node.frame.sees(loop):
            if node.op not in _ELEMENTWISE:
                continue
            before_loop.append(node)
        if any(each.body or (each.branches and each.x in batcher.varying) for each in nodes):
            if not blocks:
                continue
            if (met := met + 1) > blocks:
                return None
        found.add(node)
        pending += [*_differentiated(node), *(x for live in insides for x in live.leaves)]
        pending += node.body.initial.values() if node.body else ()
    for node in sorted(before_loop, key=attrgetter("serial")):
        if node.op not in _MAY_LEAVE_DOMAIN and not any(x._node in found for x in node.operands):
            found.remove(node)
    return found


def _inside(batcher: Batcher, frame: Frame) -> Live:
    return Live(filter(batcher.live.values.__contains__, frame.outputs), within=frame, custom_gradients=True)
