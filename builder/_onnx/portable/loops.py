"""Portable forms of Loop and Scan."""

from collections.abc import Container

import numpy as np
from attrs import evolve

from builder._ir import loops
from builder._ir.array import core
from builder._ir.copy import Copy
from builder._ir.node import Body, Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops.versions import Rewritten


def needs_loop(body: Body, live: Live, frozen: Container[str]) -> bool:
    """Whether a Scan cannot stay one. Carrying a table that it picks from would copy all of it in each iteration."""
    inside = Live([y for y in body.outputs if y in live.values], within=body)
    outer = set(_outer_values(body, inside, frozen))
    picks = any(node.op.startswith(("Gather", "Slice")) and node.x in outer for node in inside.nodes)
    return picks or body.index in live.values or any(x._type.containers for x in (*outer, *body.initial))


def carry_outer_values(node: Node, frozen: Container[str]) -> Rewritten:
    """Passes what a Scan's body reads from outside as carried values: OpenVINO's Scan sees only initializers."""
    old, graph = node.body, node.y._graph
    assert old
    copy = Copy(graph, old.outputs, within=old, custom_gradients=False)
    if not (outer := _outer_values(old, copy.live, frozen)):
        return None
    body = loops.open_body(graph)
    for row, source in old.sources.items():
        copy[row] = loops.row_of(body, source)
    for carried, initial in old.initial.items():
        copy[carried] = loops.carry(body, initial, carried._type)
    for value in outer:
        copy[value] = loops.carry(body, value)
    with graph.inside(body):
        copy.run(old)
    body.outputs = [*copy.outputs, *(copy[value] for value in outer)]
    carried_at = {at: copy[value] for at, value in (*old.carried_at.items(), *enumerate(outer, len(old.outputs)))}
    types = [*(y._type for y in node.outputs), *(copy[value]._type for value in outer)]
    return loops.add_loop(body, node.inputs, carried_at, types)[: len(node.outputs)]


def state_condition(node: Node) -> Rewritten:
    """Gives a Loop a condition, without which onnx.reference runs no iteration."""
    if node.input(1) is None:
        node.inputs = node.inputs[0], node.y._graph.constant(np.array(True))
    return None


def portable_loop(node: Node) -> Rewritten:
    body = node.body
    assert body
    state_condition(node)
    return [y if at in body.carried_at else _stack(node, body, at) for at, y in enumerate(list(node.outputs))]


def _outer_values(body: Body, inside: Live, frozen: Container[str]) -> list[Value]:
    outer = [value for value in inside.leaves if value._frame is not body]
    return [value for value in outer if value._node or (value._array is None and value.name not in frozen)]


def _stack(node: Node, body: Body, at: int) -> Value:
    """onnx.reference joins the rows along their first axis, unless they are vectors. So each gets an axis to spare."""
    row, graph = body.outputs[at], node.y._graph
    rank = None if row._type.shape is None else row.ndim
    if rank in (None, 1):
        return node.outputs[at]
    with graph.inside(body):
        body.outputs.append(row.unsqueeze(0))
    type_ = node.outputs[at]._type
    assert type_.shape
    wider = evolve(type_, shape=(type_.shape[0], 1, *type_.shape[1:]), contents=None)
    node.outputs.append(stack := Value(graph, f"{node.outputs[at].name}.rows", wider, "result", node))
    if rank == 0:
        return stack.squeeze(1)
    # The sizes are read from both ends, and at run time, so they are right with or without that axis.
    shape = core.op("Shape", graph.assume(stack, evolve(wider, shape=None)))
    sizes = core.op("Gather", shape, [0, *range(-row.ndim, 0)])
    return graph.assume(core.op("Reshape", stack, sizes, allowzero=1), type_)
