"""Directional derivatives, Jacobians and Hessians. All are built from the backward pass, so they need no rules."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from attrs import evolve

from builder._autodiff.grad import checked_like, grad, gradients
from builder._ir.array import core, shapes
from builder._ir.graph import Graph
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._util.errors import BuildError, MissingGradientError

Linear = Callable[[Value], Value]
_FORWARD_COST = 4  # a column of the Jacobian costs about this many rows, at worst


def jvp(graph: Graph, y: Value, xs: Sequence[Value], tangents: Sequence[Any]) -> Value:
    if len(xs) != len(tangents):
        raise BuildError(f"{graph.origin()}: there are {len(tangents)} tangents for {len(xs)} values. Give one each.")
    with graph.journal:
        push = _pushforward(graph, y, xs)
        return push([checked_like(x, tangent, "tangent") for x, tangent in zip(xs, tangents, strict=True)])


def jacobian(graph: Graph, y: Value, x: Value) -> Value:
    with graph.journal:
        grad(graph, y, [x], None)  # for its checks
        return _jacobian(graph, graph.read(y), x)


def hessian(graph: Graph, y: Value, x: Value) -> Value:
    with graph.journal:
        (slope,) = grad(graph, y, [x], None)
        if y.size != 1:
            raise BuildError(
                f"{graph.origin()}: {y.name!r} is {y._type}, but a Hessian is that of one number. "
                "Reduce it, as with .sum(). For a Hessian of each row, use b.vmap."
            )
        return _jacobian(graph, slope, x)


def _pushforward(graph: Graph, y: Value, xs: Sequence[Value]) -> Callable[[Sequence[Value]], Value]:
    """The gradient `u J` is linear in the cotangent `u`, so its own gradient for the cotangent `t` is `J t`."""
    graph.check_own(y)
    with graph.marking("backward"):
        zeros = core.full_like(y, 0)
        cotangent = graph.assume(zeros, evolve(zeros._type, contents=None))
    pulled = grad(graph, y, xs, cotangent)
    return lambda tangents: gradients(graph, list(zip(pulled, tangents, strict=True)), [cotangent])[0]


def _jacobian(graph: Graph, y: Value, x: Value) -> Value:
    """Builds it row by row, or column by column if there are far fewer of those."""
    start = graph.assignments.stored[x] if x._kind == "state" else graph.read(x)
    sizes = [*core.dims(y), *core.dims(start)]
    with graph.marking("backward"):
        if core.usual_count(start) * _FORWARD_COST < core.usual_count(y) and not _has_custom_gradients(y, start):
            with suppress(MissingGradientError), graph.journal:  # a gradient may have no gradient of its own
                push = _pushforward(graph, y, [x])
                columns = _on_basis(lambda tangent: push([tangent]), start)
                return shapes.move_axis(columns, 0, -1).astype(x.dtype).reshape(sizes)
        return _on_basis(lambda cotangent: gradients(graph, [(y, cotangent)], [start])[0], y).reshape(sizes)


def _has_custom_gradients(y: Value, x: Value) -> bool:
    """A user's rule need not be linear in the cotangent, as one that clips it is not. Only the rows then follow it."""
    return any(node.custom_gradient for node in Live([y], since=x._serial).nodes)


def _on_basis(function: Linear, like: Value) -> Value:
    """Stacks the results of a linear function for each one-hot tensor of the shape of `like`."""
    from builder._autodiff.vmap.driver import vmap  # with its rules, which few programs need

    indices = core.arange(like._graph, core.count(like))
    positions = shapes.reshape_like(indices, like)
    return vmap(lambda index: [function((positions == index[0]).astype(like.dtype))], [indices])[0]
