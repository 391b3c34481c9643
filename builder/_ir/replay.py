"""Copies of nodes, in the open frame of the same graph or of another."""

from collections.abc import Iterable, Mapping, Sequence

from builder._ir import loops
from builder._ir.array import core
from builder._ir.branches import add_if
from builder._ir.graph import Graph
from builder._ir.node import Body, CustomGradient, Frame, Node
from builder._ir.value import Value
from builder._ir.walk import Live


class Replay:
    """Makes live nodes again in `graph`. `self[value]` is the copy of a value, or else what `outer` gives for it."""

    def __init__(self, graph: Graph, live: Live, copies: Mapping[Value, Value]) -> None:
        self.graph, self.live = graph, live
        self._copies = dict(copies)
        self._frames: dict[Frame, Frame] = {}
        self._ruled: list[tuple[CustomGradient, Node]] = []

    def __getitem__(self, value: Value) -> Value:
        copy = self._copies.get(value)
        if copy is None:
            copy = self._copies[value] = self.outer(value)
        return copy

    def run(self, *frames: Frame) -> None:
        self._copy_nodes(*frames)
        # Rules go last, since one may read values that were made after its node.
        for rule, node in self._ruled:
            node.rule = self._copy_rule(rule, node)

    def outer(self, value: Value) -> Value:
        return self.graph.read(value)

    def taken_branch(self, node: Node) -> Frame | None:
        """The branch of an If to copy in its place, if it is known which is taken."""
        return None

    def keeps_scan(self, body: Body) -> bool:
        """Whether a Scan stays one. If not, it becomes a Loop."""
        return True

    def copy_node(self, node: Node) -> Sequence[Value]:
        copy = node.moved(tuple([None if value is None else self[value] for value in node.inputs]), self.graph.frame)
        if node.rule and self.live.rules:
            self._ruled.append((node.rule, copy))
        for y in node.outputs:
            copy.outputs.append(Value(self.graph, y._name, y._type, "result", copy))
        return self.graph.rewrite(copy) if self.graph.rewrite else tuple(copy.outputs)

    def copy(self, node: Node, outputs: list[Value]) -> Sequence[Value]:
        """The copies of the node's live `outputs`."""
        if not (node.branches or node.body):
            return self.copy_node(node)
        if node.branches and (taken := self.taken_branch(node)):
            return self._copy_frame(taken, outputs)
        copies = self._copy_loop(node, node.body, outputs) if node.body else self._copy_if(node, outputs)
        if owner := self._frames[node.frames[0]].owner:
            owner.source, owner.update = node.source, node.update
        self._keep_states(zip(outputs, copies, strict=True))
        return copies

    def _keep_states(self, pairs: Iterable[tuple[Value, Value]]) -> None:
        """Within one graph, the copy of a state's value is a value of that state too."""
        state_of = self.graph.assignments.state_of
        state_of.update({new: state_of[old] for old, new in pairs if old in state_of})

    def _copy_nodes(self, *frames: Frame) -> None:
        graph, copies = self.graph, self._copies
        with graph.deriving(None):
            for node in self.live.nodes_in(*frames):
                graph._derived_from = node.origin
                outputs = self.live.outputs_of(node)
                results = self.copy(node, outputs)
                if len(outputs) == 1:
                    (copies[outputs[0]],) = results
                else:
                    copies.update(zip(outputs, results, strict=True))

    def _copy_frame(self, frame: Frame, outputs: list[Value]) -> list[Value]:
        self._copy_nodes(frame)
        return [self[frame.outputs[y._index]] for y in outputs]

    def _copy_if(self, node: Node, outputs: list[Value]) -> Sequence[Value]:
        frames = [self.graph.new_frame(self._copied_mirror(branch)) for branch in node.branches]
        self._frames.update(zip(node.branches, frames, strict=True))
        for frame, branch in zip(frames, node.branches, strict=True):
            with self.graph.inside(frame):
                frame.outputs = self._copy_frame(branch, outputs)
        return add_if(self.graph, self[node.x], frames, [y._type for y in outputs], [y.name for y in outputs])

    def _copied_mirror(self, branch: Frame) -> Frame | None:
        return next((self._frames[forward] for forward in branch.mirrored() if forward in self._frames), None)

    def _copy_loop(self, node: Node, old: Body, outputs: list[Value]) -> Sequence[Value]:
        body = self._frames[old] = loops.open_body(self.graph)
        inputs = [None if value is None else self[value] for value in node.inputs]
        formals = {old.index: body.index}
        carried_at = {}
        for position, y in enumerate(outputs):
            if (carried := old.carried_at.get(y._index)) is not None:
                formals[carried] = carried_at[position] = loops.carry(body, self[old.initial[carried]], carried._type)
        if self.keeps_scan(old):
            formals |= {row: loops.row_of(body, self[source]) for row, source in old.sources.items()}
        elif old.sources:
            inputs = [core.length(self[node.x], 0), None]
            with self.graph.inside(body):
                formals |= {row: core.op("Gather", self[source], body.index) for row, source in old.sources.items()}
        for formal, copy in formals.items():
            copy._name = formal.name
        self._copies.update(formals)
        self._keep_states(formals.items())
        with self.graph.inside(body):
            body.outputs = self._copy_frame(old, outputs)
            body.proceed = None if old.proceed is None else self[old.proceed]
        return loops.add_loop(body, inputs, carried_at, [y._type for y in outputs], [y.name for y in outputs])

    def _copy_rule(self, old: CustomGradient, node: Node) -> CustomGradient:
        rule = CustomGradient(
            node.frame.chain, old.origin, owner=node, targets=[self[target] for target in old.targets]
        )
        rule.cotangents = [self.graph.formal(rule, g.name, g._type) for g in old.cotangents]
        self._copies.update(zip(old.cotangents, rule.cotangents, strict=True))
        with self.graph.inside(rule):
            self._copy_nodes(old)
            rule.outputs = [self[value] for value in old.outputs]
        return rule
