"""`b.grad`: the checks around the backward pass."""

from collections.abc import Sequence
from typing import Any

from builder._autodiff.backward import backward
from builder._ir.array import core, shapes
from builder._ir.graph import Graph
from builder._ir.literals import lift
from builder._ir.node import Body
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops.cotangents import cast, zeros_like
from builder._util.errors import BuildError
from verify._exports import is_float, shapes_differ


def grad(graph: Graph, y: Value, xs: Sequence[Value], cotangent: Any) -> list[Value]:
    for value in (y, *xs):
        graph.check_own(value)
        if not is_float(value.dtype) or value._type.containers:
            raise BuildError(
                f"{graph.origin()}: {value.name!r} is {value._type}, but only float tensors have gradients. "
                'Cast it with .astype("float32") first.'
            )
    with graph.journal, graph.marking("backward"):
        y = graph.read(y)
        xs = [graph.assignments.stored[x] if x._kind == "state" else graph.read(x) for x in xs]
        _check_open_loops(graph, y, xs)
        _check_reached(graph, y, xs)
        seed = core.full_like(y, 1) if cotangent is None else checked_like(y, cotangent, "cotangent")
        return gradients(graph, [(y, seed)], xs)


def gradients(graph: Graph, seeds: Sequence[tuple[Value, Value]], xs: Sequence[Value]) -> list[Value]:
    found = backward(graph, seeds, xs, since=min((x._serial for x in xs), default=0))
    with graph.marking("backward"):
        return [cast(found[x].masked() if x in found else zeros_like(x), x.dtype) for x in xs]


def _check_open_loops(graph: Graph, y: Value, xs: Sequence[Value]) -> None:
    """Refuses an `x` from outside an open loop: a carried value may depend on it through iterations not yet built."""
    for body in graph.frame.chain:
        outer = [x for x in xs if not x._frame.sees(body)] if isinstance(body, Body) else []
        if outer and any(x._frame is body and is_float(x.dtype) for x in Live([y], within=body).leaves):
            raise BuildError(
                f"{graph.origin()}: {outer[0].name!r} comes from outside the loop at {body.origin}, so its gradient "
                "would have to pass through earlier trips. Take it after the loop, or for this trip alone use a "
                "copy made in the body: `here = +value`."
            )


def _check_reached(graph: Graph, y: Value, xs: Sequence[Value]) -> None:
    """Refuses a computed `x` that `y` does not depend on. Zeros would hide that the user chose the wrong value."""
    computed = [x for x in xs if x._kind == "result"]
    reached = Live([y], min(x._serial for x in computed), custom_gradients=True).values if computed else {}
    for x in computed:
        if x not in reached:
            raise BuildError(
                f"{graph.origin()}: {y.name!r} does not depend on {x.name!r}, which was computed at {x._origin}. "
                "Give a value that it was computed from. For a part of one, take the whole gradient and index that: "
                "b.grad(y, [x])[0][:, 0]."
            )


def checked_like(y: Value, given: Any, what: str) -> Value:
    """A user's tangent or cotangent for `y`, with its dtype and shape. A number fills that shape."""
    value = lift(y._graph, given, y.dtype)
    if isinstance(given, int | float):
        return shapes.expand_like(value, y)
    if value._type.kind != y._type.kind or shapes_differ(value._type.shape, y._type.shape):
        raise BuildError(
            f"{y._graph.origin()}: the {what} is {value._type}, but {y.name!r} is {y._type}. "
            "Give it the same dtype and shape."
        )
    return shapes.reshape_like(value, y)
