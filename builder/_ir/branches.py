"""Building If nodes. Their outputs carry results, assigned states, and the values that a backward pass needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from attrs import evolve

from builder._ir.node import Body, CustomGradient, Frame, Node, Row
from builder._ir.value import Value
from builder._util.errors import BuildError
from verify._exports import Type, elem_type, find_schema, type_to_proto, unknown

if TYPE_CHECKING:
    from builder._ir.graph import Graph

Branch = Callable[[], Sequence[Value]]


def branch(condition: Value, then: Branch, otherwise: Branch) -> Sequence[Value]:
    """An If whose branches are built by two functions."""
    graph = condition._graph
    frames = graph.new_frame(), graph.new_frame()
    for frame, build in zip(frames, (then, otherwise), strict=True):
        with graph.inside(frame):
            frame.outputs = [graph.read(value) for value in build()]
    return join(graph, condition, *frames)


def choose(condition: Value | bool, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
    """One of two values: by an If, unless the condition is known already, as one on fixed sizes is."""
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    return branch(condition, lambda: [then()], lambda: [otherwise()])[0]


def join(graph: Graph, condition: Value, then: Frame, otherwise: Frame) -> Sequence[Value]:
    """Makes the If of two finished frames, and gives its results. Their assignments become visible outside."""
    count = len(then.outputs)
    states = list({**then.assigned, **otherwise.assigned})
    for frame in (then, otherwise):
        frame.outputs += [current_state(graph, state, frame) for state in states]
    types = [merge(a._type, b._type) for a, b in zip(then.outputs, otherwise.outputs, strict=True)]
    outputs = add_if(graph, graph.read(condition), (then, otherwise), types)
    for state, value in zip(states, outputs[count:], strict=True):
        set_state(graph, state, value)
    return outputs[:count]


def add_if(
    graph: Graph, condition: Value, frames: Sequence[Frame], types: Sequence[Type], names: Sequence[str] = ()
) -> Sequence[Value]:
    schema = find_schema("If", graph.opset)
    assert schema
    node = Node(schema, graph.opset, (condition,), {}, graph.frame, graph.origin(), tuple(frames))
    outputs = graph.add(node, types, names)
    for frame in frames:
        frame.owner = node
        frame.slots = dict(zip(frame.outputs, outputs, strict=True))
    return outputs


def merge(a: Type, b: Type) -> Type:
    """The type of a value that has either the type `a` or the type `b`."""
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Type(a.dtype, None, containers=a.containers)
    shape = tuple(x if x == y else unknown() for x, y in zip(a.shape, b.shape, strict=True))
    return Type(a.dtype, shape, containers=a.containers)


def current_state(graph: Graph, state: Value, frame: Frame) -> Value:
    """The latest value of `state`, as seen from `frame`."""
    if state in graph.assignments.undecided:
        raise BuildError(
            f"{graph.origin()}: the state {state.name!r} is assigned in the conditional at "
            f"{graph.assignments.undecided[state]}, which has no else_ yet. Add `with cond.else_():` before this line. "
            "To read the state in the test of an elif_, pass the test as a lambda."
        )
    value = graph.assignments.stored[state]
    for scope in frame.chain:
        if isinstance(scope, Body) and state not in scope.states:
            # The body may assign the state after this read, so it is carried from iteration to iteration.
            scope.states[state] = graph.formal(scope, state.name, state._type)
            scope.initial[scope.states[state]] = value
            graph.assignments.state_of[scope.states[state]] = state
        value = scope.assigned.get(state, scope.states[state] if isinstance(scope, Body) else value)
    return value


def set_state(graph: Graph, state: Value, value: Value) -> None:
    graph.assignments.state_of[value] = state
    graph.journal.put(graph.frame.assigned, state, value)


def assign(graph: Graph, state: Value, value: Value) -> None:
    current_state(graph, state, graph.frame)  # refuses a state whose last assignment is undecided
    # The Identity keeps reads of the state apart from other uses of the assigned value.
    set_state(graph, state, graph.assume(value, state._type))


def reach_into_branch(graph: Graph, value: Value) -> Value:
    """Makes a value of a closed branch available, through an output of its If. Only the backward pass may do so."""
    mirror = next((frame for frame in graph.frame.chain if frame.mirrors is value._frame), None)
    if mirror is None:
        raise BuildError(f"{graph.origin()}: {_escape_message(value)}")
    if value not in mirror.views:
        with graph.inside(mirror):
            mirror.views[value] = graph.assume(slot(graph, value), value._type)
    return mirror.views[value]


def _escape_message(value: Value) -> str:
    block, fix = "branch", "Pass it out with cond.yield_(...), and use cond.result()"
    if isinstance(value._frame, Body):
        block, fix = "loop", "Carry or collect it with loop.yield_(...), and use loop.results()"
    elif isinstance(value._frame, Row):
        block, fix = "function under vmap", "Return it from the function"
    elif isinstance(value._frame, CustomGradient):
        block, fix = "gradient rule", "Make it before the rule"
    return (
        f"{value.name!r} is used outside its {block}. It was made at {value._origin}, "
        f"in the {block} that opens at {value._frame.origin}. {fix}."
    )


def slot(graph: Graph, value: Value) -> Value:
    """The output of the value's If that carries it when its branch is taken."""
    frame, node = value._frame, value._frame.owner
    assert node
    if value not in frame.slots:
        with graph.inside(node.branches[frame is node.branches[0]]):
            empty = filler(graph, value)
        frame.slots[value] = Value(graph, f"{value.name}.kept", merge(value._type, empty._type), "result", node)
        node.outputs.append(frame.slots[value])
        for side in node.branches:
            side.outputs.append(value if side is frame else empty)
    return frame.slots[value]


def filler(graph: Graph, value: Value) -> Value:
    """A cheap placeholder for `value`, which the other branch gives for the same output of the If."""
    type_ = value._type
    if type_.containers == ("seq",):
        return graph.emit("SequenceEmpty", [], {"dtype": elem_type(value.dtype)})[0]
    if type_.containers:
        return graph.emit("Optional", [], {"type": type_to_proto(evolve(type_, containers=type_.containers[1:]), str)})[
            0
        ]
    # One element is as cheap as none, and lets the slot keep its shape.
    shape = (1,) * len(type_.shape) if type_.shape is not None and set(type_.shape) <= {1} else (0,)
    return graph.constant(np.zeros(shape, value.dtype), "filler")
