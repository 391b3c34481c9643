"""Divides the nodes of a frame into the groups that each become one kernel.

A group loops over one shape. Its nodes have that shape, or have one number for each row, which is a run along the
last axis. A sum along the rows can be read inside the group. Any other sum is complete only after the loop, and so is
a Concat, whose equal pieces the loop writes side by side.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from itertools import pairwise
from operator import attrgetter

from attrs import Factory, define

from builder._cpu.native.expressions import RESHAPING, SUMS, data_of, shape_of, summed_axes
from builder._ir.node import Node
from builder._ir.value import Value
from verify._exports import Shape

_MAX_NODES = 96  # of a group: the compiler's time grows faster than a loop's body
_MAX_SEARCH = 128  # groups visited to rule out a cycle, which keeps the pass linear
_POSITION = attrgetter("position")


@define(eq=False)
class Group:
    """Nodes that run together. `shape` is None for one node that onnxruntime runs."""

    nodes: list[Node]
    shape: Shape | None
    position: int  # in an order that can run
    before: dict[Group, None] = Factory(dict)  # ordered sets, so that a graph always gives the same kernels
    after: dict[Group, None] = Factory(dict)


def row_shape(shape: Shape) -> Shape | None:
    """The shape of one number for each row, if there can be several rows, of several elements."""
    return (*shape[:-1], 1) if any(size != 1 for size in shape[:-1]) and shape[-1] != 1 else None


def is_row_sum(node: Node) -> bool:
    shape = shape_of(node.x)
    return node.op in SUMS and shape_of(node.y) == row_shape(shape) and summed_axes(node) == {len(shape) - 1}


def find_groups(nodes: Sequence[Node], fusible: Container[Node], needs: Mapping[Node, Iterable[Node]]) -> list[Group]:
    """Returns the groups in an order that can run. `needs` gives the nodes of the frame that each node depends on."""
    group_of = {node: Group([node], _loop_shape(node) if node in fusible else None, k) for k, node in enumerate(nodes)}
    readers: dict[Value, list[Node]] = {}
    for node, group in group_of.items():
        for needed in needs.get(node, ()):
            group.before[group_of[needed]] = group_of[needed].after[group] = None
        for x in data_of(node) if group.shape is not None else ():
            readers.setdefault(x, []).append(node)

    def join(a: Node, b: Node) -> None:
        first, second = sorted((group_of[a], group_of[b]), key=_POSITION)
        # A node of the backward pass that joined the forward one would keep its result in memory until it is needed.
        same_pass = (a.origin.phase == "forward") == (b.origin.phase == "forward")
        shape = _joint_shape(first, second) if first is not second and same_pass else None
        if shape is not None and _bring_together(first, second):
            group_of.update(dict.fromkeys(second.nodes, first))
            _absorb(first, second, shape)

    for node in reversed(nodes):
        for reader in readers.get(node.y, ()) if node in fusible else ():
            join(node, reader)
    # Nodes that read the same tensor share a pass over it.
    for x, siblings in readers.items():
        whole = [node for node in siblings if shape_of(x) == group_of[node].shape]
        for a, b in pairwise(whole):
            join(a, b)
    return sorted(set(group_of.values()), key=_POSITION)


def _loop_shape(node: Node) -> Shape:
    return shape_of(node.x if node.op in RESHAPING else node.y)


def _joint_shape(first: Group, second: Group) -> Shape | None:
    if first.shape is None or second.shape is None or len(first.nodes) + len(second.nodes) > _MAX_NODES:
        return None
    late = {node.y for node in first.nodes if node.op in RESHAPING and not is_row_sum(node)}
    if late and any(x in late for node in second.nodes for x in node.operands):
        return None
    for wide, narrow in ((first, second), (second, first)):
        if narrow.shape == row_shape(wide.shape or ()) and not any(node.op in RESHAPING for node in narrow.nodes):
            return wide.shape
    return first.shape if first.shape == second.shape else None


def _bring_together(first: Group, second: Group) -> bool:
    """Moves other groups from between the two, unless one lies on a path from `first` to `second`.

    This is Pearce and Kelly's update of a topological order.
    """
    low, high = first.position, second.position
    later = _between(first, attrgetter("after"), low, high)
    if later is None or any(second in group.after for group in later):
        return False
    earlier = _between(second, attrgetter("before"), low, high)
    if earlier is None:
        return False
    moved = [*earlier, first, second, *later]
    for group, position in zip(moved, sorted(map(_POSITION, moved)), strict=True):
        group.position = position
    return True


def _between(start: Group, neighbours: Callable[[Group], dict[Group, None]], low: int, high: int) -> list[Group] | None:
    """The groups between two positions that `start` leads to, in their order, or None if there are too many."""
    found, pending = set[Group](), [start]
    while pending:
        edges = neighbours(pending.pop())
        if len(found) > _MAX_SEARCH or len(edges) > 8 * _MAX_SEARCH:
            return None
        new = [group for group in edges if low < group.position < high and group not in found]
        found.update(new)
        pending += new
    return sorted(found, key=_POSITION)


def _absorb(group: Group, other: Group, shape: Shape) -> None:
    group.nodes, group.shape = sorted(group.nodes + other.nodes, key=attrgetter("serial")), shape
    for earlier in other.before:
        del earlier.after[other]
        if earlier is not group:
            earlier.after[group] = group.before[earlier] = None
    for later in other.after:
        del later.before[other]
        later.before[group] = group.after[later] = None
