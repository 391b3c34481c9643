"""One trip of a loop, made again inside its backward pass.

The forward loop hands out only what it carried and what it drew at random. The rest is recomputed, so a loop
with fixed carried shapes needs only stacks, whatever its branches and inner loops do.
"""

from collections.abc import Sequence
from functools import cache

from builder._ir import branches, loops
from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Body, Node
from builder._ir.replay import Replay
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops.versions import Unsupported
from verify._exports import BOOL, Type, elem_type, unknown


class Trip(Replay):
    """The values that `outputs` had in trip `index` of `body`. Sequences that it carried are `lost`."""

    def __init__(self, body: Body, outputs: Sequence[Value], index: Value) -> None:
        super().__init__(index._graph, Live(outputs, within=body, rules=True), {body.index: index})
        self.steady = cache(loops.LoopInvariantSizes)
        self.lost: list[Value] = []
        self._body = body
        for leaf in self.live.leaves:
            self[leaf]  # here, and not inside some branch
        self.run(body)

    def outer(self, value: Value) -> Value:
        body = self._body
        if value in body.sources:
            return op("Gather", self[body.sources[value]], self[body.index])
        if value not in body.initial:
            return super().outer(value)
        if body.outputs[body.position[value]] is value:
            return self.graph.assume(body.initial[value], value._type, stop_gradient=True)
        if value._type.containers:
            self.lost.append(self.graph.formal(self.graph.frame, value.name, value._type))
            return self.lost[-1]
        return self._recall(value)

    def copy_node(self, node: Node) -> Sequence[Value]:
        if node.schema.deterministic or node.rule or (node.op == "Dropout" and node.input(2) is None):
            return super().copy_node(node)
        if node.foreign:
            raise Unsupported(
                f"Its backward pass would run {node} again, which may give other results. "
                "If it does not, say so by giving it a rule with b.register_gradient."
            )
        return self._dropout(node) if node.op == "Dropout" else [self._recall(y) for y in node.outputs]

    def _dropout(self, node: Node) -> Sequence[Value]:
        x, ratio, training = (None if value is None else self[value] for value in node.inputs)
        assert x is not None
        if len(node.outputs) == 1:
            node.outputs.append(Value(self.graph, f"{node.y.name}.mask", Type(BOOL, x._type.shape), "result", node))
        dropped = op("Where", training, 0.5 if ratio is None else ratio, 0).astype(x.dtype)
        mask = self._recall(node.outputs[1])
        return [op("Where", mask, x / (1 - dropped), 0), mask]

    def _recall(self, value: Value) -> Value:
        """A value of the body, or of a frame inside it, as the forward pass had it."""
        frame = value._frame
        if not isinstance(frame, Body):
            return self.graph.assume(self._recall(branches.slot(self.graph, value)), value._type)
        kept = tape(value, self.steady(frame))
        kept = kept if frame is self._body else self._recall(kept)
        return self.graph.assume(
            op("SequenceAt" if kept._type.containers else "Gather", kept, self[frame.index]), value._type
        )


def tape(value: Value, steady: loops.LoopInvariantSizes) -> Value:
    """The output of the value's loop that holds it for each trip: a stack, or a sequence if its shape changes."""
    graph, body = value._graph, value._frame
    assert isinstance(body, Body)
    assert body.owner
    node, kept = body.owner, value
    if value in body.slots:
        return body.slots[value]
    if value._type.containers:
        raise Unsupported(
            "A loop inside it draws random numbers of changing shape. Draw them with nn.Dropout, or outside."
        )
    if steady.holds(value._type.shape):
        type_ = loops.stack_type(value._type, unknown())
    else:
        with graph.inside(node.frame):
            (empty,) = graph.emit("SequenceEmpty", [], {"dtype": elem_type(value.dtype)})
        assert empty._node
        empty._node.serial = node.serial - 1
        carried = body.carried_at[len(body.outputs)] = loops.carry(body, empty)
        body.position[carried], type_ = len(body.outputs), empty._type
        with graph.inside(body):
            kept = core.op("SequenceInsert", carried, value)
    body.outputs.append(kept)
    body.slots[value] = Value(graph, f"{value.name}.kept", type_, "result", node)
    node.outputs.append(body.slots[value])
    return body.slots[value]
