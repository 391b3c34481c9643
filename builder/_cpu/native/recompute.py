"""Lets a kernel compute a cheap value again, where storing it would take a pass over memory and save none.

So a batch norm with its activation stores only its result, and the kernels of its gradient start from its input.
"""

from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter

from builder._cpu.native.expressions import data_of, shape_of
from builder._cpu.native.groups import Group
from builder._ir.array import core
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops import traits

_CHEAP = (traits.BROADCASTING - {"Div", "Pow"}) | {"Abs", "Cast", "Clip", "Identity", "Neg", "Not", "Relu"}
_MAX_NODES = 16  # to compute one value again
_SMALL = 4  # an operand this many times smaller than the loop costs next to nothing to read


class Plan:
    """The nodes and the outputs of a kernel for each of the `groups`, which are in an order that can run."""

    def __init__(self, groups: Sequence[Group], users: Mapping[Value, Collection[Node | None]]) -> None:
        group_of: dict[Node | None, Group] = {node: group for group in groups for node in group.nodes}
        self._nodes = {group: set(group.nodes) for group in groups}
        self._stored = set[Value]()
        for group in groups:
            for node in group.nodes:
                readers = {group_of.get(user) for user in users[node.y]} - {group}
                if readers and not self._recompute(node, group, readers):
                    self._stored.add(node.y)

    def outputs(self, group: Group) -> list[Value]:
        return [node.y for node in group.nodes if node.y in self._stored]

    def nodes(self, group: Group) -> list[Node]:
        """Those that the outputs need."""
        needed, nodes = set(self.outputs(group)), []
        for node in sorted(self._nodes[group], key=attrgetter("serial"), reverse=True):
            if node.y in needed:
                needed.update(data_of(node))
                nodes.append(node)
        return nodes[::-1]

    def _recompute(self, node: Node, group: Group, readers: Collection[Group | None]) -> bool:
        """Gives the `readers` the nodes that make a value, unless they would then read more than the value."""
        kernels = [reader for reader in readers if reader and reader.shape == group.shape]
        steps = self._steps_to(node, group) if len(kernels) == len(readers) else None
        if not steps:
            return False
        sources = {x for step in steps for x in step.operands if x._node not in steps}
        large = {x for x in sources if _SMALL * core.usual_count(x) > core.usual_count(node.y)}
        extra = {x for reader in kernels for x in large.difference(*map(data_of, self._nodes[reader]))}
        if sum(x.dtype.itemsize for x in extra) > node.y.dtype.itemsize:
            return False
        for reader in kernels:
            self._nodes[reader] |= steps
        return True

    def _steps_to(self, last: Node, group: Group) -> set[Node] | None:
        """The nodes of the group's kernel that lead from tensors in memory to `last`, if they are few and cheap."""
        steps, pending = {last}, [last]
        while pending:
            node = pending.pop()
            if node.op not in _CHEAP or shape_of(node.y) != group.shape or len(steps) > _MAX_NODES:
                return None
            new = {x._node for x in node.operands if x._node in self._nodes[group] and x not in self._stored} - steps
            steps |= new
            pending += new
        return steps
