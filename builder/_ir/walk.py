"""Liveness: the part of a graph that some values depend on."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter

from builder._ir.node import Body, Frame, Node
from builder._ir.value import Value


class Live:
    """The values and nodes that `outputs` depend on. Of an If or a loop, only the outputs that are read count.

    The walk enters neither nodes made before the serial `since` nor those outside the frame `within`, and
    goes no further than `ends`. With `custom_gradients`, it also keeps what users' gradient rules need.
    """

    def __init__(
        self,
        outputs: Iterable[Value],
        since: int = 0,
        within: Frame | None = None,
        *,
        custom_gradients: bool = False,
        ends: Container[Value] = frozenset(),
    ) -> None:
        self.values: dict[Value, None] = {}  # an ordered set
        self.custom_gradients = custom_gradients
        self._ends: list[Value] = []
        nodes: set[Node] = set()
        values = self.values
        self._outputs = list(outputs)
        pending: list[Value | None] = [*self._outputs]
        while pending:
            value = pending.pop()
            if value is None or value in values:
                continue
            values[value] = None
            node = value._node
            maker = node or value._frame.owner
            early = maker and maker.serial < since and not maker.frame.owner  # a loop feeds its early nodes too
            if maker is None or early or value in ends or (within and not maker.frame.sees(within)):
                self._ends.append(value)
                continue
            if node is None or node.branches or node.body:
                pending += passed_to(value)
            if node and node not in nodes:
                nodes.add(node)
                pending += _controls(node) if node.body else node.inputs
                if custom_gradients and node.custom_gradient:
                    pending += node.custom_gradient.targets + node.custom_gradient.outputs
        self.nodes = sorted(nodes, key=attrgetter("serial"))
        self._by_frame: dict[Frame, list[Node]] = {}
        for node in self.nodes:
            self._by_frame.setdefault(node.frame, []).append(node)

    def nodes_in(self, *frames: Frame) -> list[Node]:
        """The nodes of a frame, or of nested frames from the outside in, in an order that can run."""
        return [node for frame in frames for node in self._by_frame.get(frame, ())]

    def outputs_of(self, node: Node) -> list[Value]:
        return [value for value in node.outputs if value in self.values] if node.branches or node.body else node.outputs

    @property
    def leaves(self) -> list[Value]:
        """The values at which the walk ended, in the order in which they were made: inputs, weights and constants."""
        return sorted(self._ends, key=attrgetter("_serial"))

    @property
    def computed(self) -> list[Value]:
        """The values other than the leaves."""
        ends = set(self._ends)
        return [value for value in self.values if value not in ends]

    def dependencies(self) -> Iterator[tuple[Value, Value]]:
        """Each pair of a value and another that depends on it directly: as data, a condition or a count."""
        for value in self.computed:
            for source in (*passed_to(value), *(_controls(value._node) if value._node else ())):
                yield source, value

    @cached_property
    def readers(self) -> Counter[Value]:
        """How often each value is read. Being one of the outputs counts too."""
        return Counter([*self._outputs, *(source for source, _ in self.dependencies())])

    def downstream(self, values: Iterable[Value]) -> set[Value]:
        """`values`, and the live ones that depend on them."""
        return reachable(values, self.dependencies())


def reachable(starts: Iterable[Value], edges: Iterable[tuple[Value, Value]]) -> set[Value]:
    """`starts`, and all that the directed `edges` lead to from them."""
    successors: dict[Value, list[Value]] = {}
    for source, target in edges:
        successors.setdefault(source, []).append(target)
    found, pending = set(), list(starts)
    while pending:
        found.add(value := pending.pop())
        pending += successors.pop(value, ())
    return found


def passed_to(value: Value) -> Sequence[Value]:
    """The values that enter or leave a subgraph as `value`. A carried value and its final one depend on each other."""
    node, body = value._node, value._frame
    if node:
        passed = [frame.outputs[value._index] for frame in node.frames]
        if node.body and value._index in node.body.carried_at:
            passed.append(node.body.carried_at[value._index])
        return passed
    if isinstance(body, Body) and body.owner:
        if value in body.initial:
            return body.initial[value], body.owner.outputs[body.position[value]]
        if value in body.sources:
            return (body.sources[value],)
    return ()


def _controls(node: Node) -> list[Value]:
    """The values that every output of a node depends on: its operands, and a loop's condition."""
    return [*node.operands, node.body.proceed] if node.body and node.body.proceed is not None else node.operands
