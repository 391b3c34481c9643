"""Copies nodes into the open frame of the same graph or of another, with hooks to change them on the way."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from builder._ir import loops
from builder._ir.array import core
from builder._ir.branches import add_if
from builder._ir.graph import Graph
from builder._ir.node import Body, CustomGradient, Frame, Node
from builder._ir.value import Value
from builder._ir.walk import Live


class CopyHooks:
    """The points at which a copy can be changed. A subclass overrides those that it needs.

    Each hook is given a part of the original graph. Where several objects have a hook, the first answer counts.
    """

    copy: Copy  # the copy in progress, which sets this attribute

    def leaf(self, value: Value) -> Value | None:
        """Returns the value to use for an input, a weight, a constant or another value that no copied node makes."""
        return None

    def reordered(self, nodes: list[Node]) -> list[Node]:
        """Returns the nodes of a frame in the order in which to copy them. Each object gets that of the one before."""
        return nodes

    def before_node(self, node: Node) -> Sequence[Value] | None:
        """Returns the values to use instead of a copy of `node`. It is not called for an If or a loop."""
        return None

    def after_node(self, node: Node, outputs: Sequence[Value], copies: Sequence[Value]) -> Sequence[Value]:
        """Returns the values to use for the node's live `outputs`. Each object gets the `copies` of the one before."""
        return copies

    def taken_branch(self, node: Node) -> Frame | None:
        """Returns the branch to copy instead of an If, if that branch is always taken."""
        return None

    def needs_loop(self, body: Body) -> bool:
        """Returns whether a Scan must become a Loop."""
        return False


class Copy:
    """A copy in `graph` of the nodes that `originals` depend on. `run` makes it, and `copy[value]` is a value's copy.

    `within` and `custom_gradients` choose the nodes, as for `Live`.
    """

    current: Node  # the original node that is being copied

    def __init__(
        self,
        graph: Graph,
        originals: Iterable[Value],
        hooks: Sequence[CopyHooks] = (),
        *,
        within: Frame | None = None,
        custom_gradients: bool = True,
    ) -> None:
        self.graph, self.originals = graph, list(originals)
        self.live = Live(self.originals, within=within, custom_gradients=custom_gradients)
        self._copies: dict[Value, Value] = {}
        self._frames: dict[Frame, Frame] = {}
        self._pending_rules: list[tuple[CustomGradient, Node]] = []
        self._hooks = hooks
        for hook in hooks:
            hook.copy = self
        # These run for every value or node, so those that do nothing are left out.
        self._leaf = [hook.leaf for hook in hooks if type(hook).leaf is not CopyHooks.leaf]
        self._before = [hook.before_node for hook in hooks if type(hook).before_node is not CopyHooks.before_node]
        self._after = [hook.after_node for hook in hooks if type(hook).after_node is not CopyHooks.after_node]

    def __getitem__(self, value: Value) -> Value:
        copy = self._copies.get(value)
        if copy is None:
            copy = self._copies[value] = self._copy_leaf(value)
        return copy

    def __setitem__(self, value: Value, copy: Value) -> None:
        self._copies[value] = copy

    @property
    def outputs(self) -> list[Value]:
        """The copies of `originals`."""
        return [self[value] for value in self.originals]

    def copy_leaves(self) -> None:
        """Copies the leaves now, in their order. Otherwise each is copied in the frame that first reads it."""
        for leaf in self.live.leaves:
            self[leaf]

    def run(self, *frames: Frame) -> None:
        """Copies the live nodes of `frames`, and their subgraphs, into the open frame."""
        self._copy_nodes(*frames)
        # Users' gradient rules go last, since one may read values that were made after its node.
        for rule, node in self._pending_rules:
            node.custom_gradient = self._copy_rule(rule, node)

    def inputs_of(self, node: Node) -> tuple[Value | None, ...]:
        """The copies of the inputs of an original node."""
        return tuple([None if value is None else self[value] for value in node.inputs])

    def copy_node(self, node: Node) -> Sequence[Value]:
        """Copies a node that has no subgraphs, without calling `before_node` and `after_node`."""
        copy = node.moved(self.inputs_of(node), self.graph.frame)
        if node.custom_gradient and self.live.custom_gradients:
            self._pending_rules.append((node.custom_gradient, copy))
        for y in node.outputs:
            copy.outputs.append(Value(self.graph, y._name, y._type, "result", copy))
        return self.graph.rewrite(copy) if self.graph.rewrite else tuple(copy.outputs)

    def keep_states(self, pairs: Iterable[tuple[Value, Value]]) -> None:
        """Records that the copy of a state's value is a value of that state too, if both are in one graph."""
        state_of = self.graph.assignments.state_of
        state_of.update({new: state_of[old] for old, new in pairs if old in state_of})

    def _copy_leaf(self, value: Value) -> Value:
        for hook in self._leaf:
            if (copy := hook(value)) is not None:
                return copy
        return self.graph.read(value)

    def _copy_nodes(self, *frames: Frame) -> None:
        graph, copies = self.graph, self._copies
        nodes = self.live.nodes_in(*frames)
        for hooks in self._hooks:
            nodes = hooks.reordered(nodes)
        with graph.deriving(None):
            for node in nodes:
                self.current, graph._derived_from = node, node.origin
                outputs = self.live.outputs_of(node)
                results = self._copy_control_flow(node, outputs) if node.branches or node.body else self._copy_op(node)
                for hook in self._after:
                    results = hook(node, outputs, results)
                if len(outputs) == 1:
                    (copies[outputs[0]],) = results
                else:
                    copies.update(zip(outputs, results, strict=True))

    def _copy_op(self, node: Node) -> Sequence[Value]:
        for hook in self._before:
            if (results := hook(node)) is not None:
                return results
        return self.copy_node(node)

    def _copy_control_flow(self, node: Node, outputs: list[Value]) -> Sequence[Value]:
        for hook in self._hooks if node.branches else ():
            if taken := hook.taken_branch(node):
                return self._copy_frame(node, taken, outputs)
        copies = self._copy_loop(node, node.body, outputs) if node.body else self._copy_if(node, outputs)
        if owner := self._frames[node.frames[0]].owner:
            owner.source, owner.update = node.source, node.update
        self.keep_states(zip(outputs, copies, strict=True))
        return copies

    def _copy_frame(self, owner: Node, frame: Frame, outputs: list[Value]) -> list[Value]:
        self._copy_nodes(frame)
        self.current = owner
        return [self[frame.outputs[y._index]] for y in outputs]

    def _copy_if(self, node: Node, outputs: list[Value]) -> Sequence[Value]:
        frames = [self.graph.new_frame(self._copied_mirror(branch)) for branch in node.branches]
        self._frames.update(zip(node.branches, frames, strict=True))
        for frame, branch in zip(frames, node.branches, strict=True):
            with self.graph.inside(frame):
                frame.outputs = self._copy_frame(node, branch, outputs)
        return add_if(self.graph, self[node.x], frames, [y._type for y in outputs], [y.name for y in outputs])

    def _copied_mirror(self, branch: Frame) -> Frame | None:
        return next((self._frames[forward] for forward in branch.mirrored() if forward in self._frames), None)

    def _copy_loop(self, node: Node, old: Body, outputs: list[Value]) -> Sequence[Value]:
        body = self._frames[old] = loops.open_body(self.graph)
        body.reverse, inputs = old.reverse, list(self.inputs_of(node))
        formals = {old.index: body.index}
        carried_at = {}
        for position, y in enumerate(outputs):
            if (carried := old.carried_at.get(y._index)) is not None:
                formals[carried] = carried_at[position] = loops.carry(body, self[old.initial[carried]], carried._type)
        if old.reverse or not (old.sources and any(hook.needs_loop(old) for hook in self._hooks)):
            formals |= {row: loops.row_of(body, self[source]) for row, source in old.sources.items()}
        else:
            inputs = [core.length(self[node.x], 0), None]
            with self.graph.inside(body):
                formals |= {row: core.op("Gather", self[source], body.index) for row, source in old.sources.items()}
        for formal, copy in formals.items():
            copy._name = formal.name
        self._copies.update(formals)
        self.keep_states(formals.items())
        with self.graph.inside(body):
            body.outputs = self._copy_frame(node, old, outputs)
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
