"""Recomputes one iteration of a loop inside its backward pass.

The forward loop saves only its carried values and its random numbers. The rest is recomputed, unless the loop collects
it anyway. So a loop with fixed carried shapes needs only stacks, whatever its branches and inner loops do.
"""

from collections.abc import Sequence
from functools import cache

from builder._ir import branches, loops
from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.copy import Copy, CopyHooks
from builder._ir.node import Body, Node
from builder._ir.value import Value
from builder._ops.versions import Unsupported
from verify._exports import BOOL, Type, elem_type


def recompute(body: Body, outputs: Sequence[Value], index: Value) -> "Iteration":
    """Copies `outputs` into the open frame, with the values that they had in iteration `index` of `body`."""
    reader = Iteration(body)
    copy = Copy(index._graph, outputs, [reader], within=body)
    copy[body.index] = index
    copy.copy_leaves()  # here, and not inside some branch
    copy.run(body)
    return reader


class Iteration(CopyHooks):
    """Replaces the carried values and the random numbers of an iteration by those that the forward loop saved.

    The sequences that the loop carried cannot be recovered, and become `placeholders`.
    """

    def __init__(self, body: Body) -> None:
        self.placeholders: list[Value] = []
        self._body = body
        self._invariant_sizes = cache(loops.LoopInvariantSizes)
        self._stacks = _collected(body, self._invariant_sizes(body))
        self._rows: dict[Value, Value] = {}

    def read_collected(self) -> None:
        """Makes each copy of a collected value a row of its stack. Its own node must be differentiated first."""
        for original, row in self._rows.items():
            value = self.copy[original]
            assert row._node
            value._node, row._node.outputs = row._node, [value]

    def leaf(self, value: Value) -> Value | None:
        body, copy, graph = self._body, self.copy, self.copy.graph
        if value in body.sources:
            return op("Gather", copy[body.sources[value]], copy[body.index])
        if value not in body.initial:
            return None
        if body.outputs[body.position[value]] is value:
            return graph.assume(body.initial[value], value._type, stop_gradient=True)
        if value._type.containers:
            self.placeholders.append(graph.formal(graph.frame, value.name, value._type))
            return self.placeholders[-1]
        return self._saved(value)

    def before_node(self, node: Node) -> Sequence[Value] | None:
        if node.y in self._stacks:
            row = op("Gather", self._stacks[node.y], self.copy[self._body.index])
            self._rows[node.y] = row._graph.assume(row, node.y._type)
        if node.schema.deterministic or node.custom_gradient or (node.op == "Dropout" and node.input(2) is None):
            return None
        if node.foreign:
            raise Unsupported(
                f"Its backward pass would run {node} again, which may give other results. "
                "If it does not, say so by giving it a rule with b.register_gradient."
            )
        return self._dropout(node) if node.op == "Dropout" else [self._saved(y) for y in node.outputs]

    def _dropout(self, node: Node) -> Sequence[Value]:
        x, ratio, training = self.copy.inputs_of(node)
        assert x is not None
        if len(node.outputs) == 1:
            node.outputs.append(Value(x._graph, f"{node.y.name}.mask", Type(BOOL, x._type.shape), "result", node))
        dropped = op("Where", training, 0.5 if ratio is None else ratio, 0).astype(x.dtype)
        mask = self._saved(node.outputs[1])
        return [op("Where", mask, x / (1 - dropped), 0), mask]

    def _saved(self, value: Value) -> Value:
        """A value of the body, or of a frame inside it, as the forward pass had it."""
        frame, graph = value._frame, self.copy.graph
        if not isinstance(frame, Body):
            return graph.assume(self._saved(branches.slot(graph, value)), value._type)
        kept = tape(value, self._invariant_sizes(frame))
        kept = kept if frame is self._body else self._saved(kept)
        row = op("SequenceAt" if kept._type.containers else "Gather", kept, self.copy[frame.index])
        return graph.assume(row, value._type)


def _collected(body: Body, invariant: loops.LoopInvariantSizes) -> dict[Value, Value]:
    """The results of the body's nodes that the loop stacks, each with its stack."""
    assert body.owner
    stacks = {}
    for value, stack in zip(body.outputs, body.owner.outputs, strict=True):
        while value._frame is body and value._node and value._node.op == "Identity":
            value = value._node.x
        alone = value._frame is body and value._node and len(value._node.outputs) == 1
        if alone and stack._index not in body.carried_at and invariant.holds(value._type.shape):
            stacks[value] = stack
    return stacks


def tape(value: Value, invariant: loops.LoopInvariantSizes) -> Value:
    """Makes a loop save `value` in each iteration. Returns the new output: a stack, or a sequence if shapes vary."""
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
    if invariant.holds(value._type.shape):
        type_ = loops.stack_type(value._type, loops.trip_count(body, node.inputs), bool(body.sources))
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
