"""Users' own gradients and ops. A rule is built once, in a frame of its own, and copied into each backward pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from attrs import evolve

from builder._ir.array import shapes
from builder._ir.copy import Copy
from builder._ir.foreign import UNKNOWN, foreign_node, qualified
from builder._ir.graph import Graph
from builder._ir.literals import lift
from builder._ir.node import CustomGradient, Node
from builder._ir.public_nodes import Node as NodeView
from builder._ir.value import Value
from builder._ops.cotangents import cast, is_integer, zeros_like
from builder._util.errors import BuildError
from builder._util.journal import check_name
from verify._exports import FLOAT32, Type, shapes_differ

# One for each target, or None for one that gets no gradient.
Gradients: TypeAlias = Sequence[Value | None] | Value


def custom_gradient(graph: Graph, y: Value, xs: Sequence[Value], rule: Callable[[Value], Gradients]) -> Value:
    with graph.journal:
        return custom_gradient_of_result(graph.read(y), xs, lambda _, g: rule(g))


def custom_gradient_of_result(y: Value, xs: Sequence[Value], rule: Callable[[Value, Value], Gradients]) -> Value:
    """Gives `rule` the result as well as the cotangent, so that higher derivatives pass through the rule again."""
    graph = y._graph
    with graph.journal:
        marked = graph.assume(y, evolve(y._type, contents=None), stop_gradient=True)
        assert marked._node
        _attach(graph, marked._node, [graph.read(x) for x in xs], lambda g: rule(marked, g))
        return marked


def register_gradient(graph: Graph, domain: str, op_type: str, rule: Callable[..., Gradients]) -> None:
    op = qualified(_check_domain(domain, "b.custom_gradient"), check_name(op_type))
    with graph.journal:
        graph.journal.put(graph.metadata.gradient_rules, op, rule)
        for node in [node for node in graph.metadata.foreign if node.op == op]:
            _attach_registered(graph, node)


def custom_op(
    graph: Graph,
    domain: str,
    op_type: str,
    inputs: Sequence[Any],
    attrs: Mapping[str, Any],
    types: Sequence[Type],
    version: int,
) -> Sequence[Value]:
    tensors = {name: onnx.numpy_helper.from_array(a) for name, a in attrs.items() if isinstance(a, np.ndarray)}
    proto = onnx.helper.make_node(
        check_name(op_type), [], [], domain=_check_domain(domain, "b.emit"), **{**attrs, **tensors}
    )
    stated = next((entry.version for entry in graph.metadata.header.opset_import if entry.domain == domain), None)
    if stated not in (None, version) or not types:
        raise BuildError(
            f"{graph.origin()}: {op_type} needs an output, and the model's version of {domain!r}, which is "
            f"{stated or version}. Give outputs=[(dtype, shape)] and that version=."
        )
    with graph.journal:
        if stated is None:
            graph.metadata.header.opset_import.append(onnx.helper.make_opsetid(domain, version))
            graph.journal.record(graph.metadata.header.opset_import.pop)
        values = [None if item is None else lift(graph, item) for item in inputs]
        node = foreign_node(graph, proto, values, graph.opset, pure=False)
        results = graph.add(node, types)
        if node.op in graph.metadata.gradient_rules:
            _attach_registered(graph, node)
        return results


def apply_rule(node: Node, rule: CustomGradient, cotangents: Mapping[Value, Value]) -> list[tuple[Value, Value]]:
    """Copies a user's rule into the open frame. Returns each of the rule's targets with its gradient."""
    copy = Copy(node.y._graph, rule.outputs, within=rule)
    for y, formal in zip(node.outputs, rule.cotangents, strict=True):
        if formal in copy.live.values:
            copy[formal] = cast(cotangents[y] if y in cotangents else zeros_like(y), formal.dtype)
    copy.run(rule)
    return list(zip(rule.targets, copy.outputs, strict=True))


def _check_domain(domain: str, instead: str) -> str:
    if domain in ("", "ai.onnx"):
        raise BuildError(f"The domain {domain!r} is ONNX's own. For a standard op use {instead}.")
    return check_name(domain)


def _attach_registered(graph: Graph, node: Node) -> None:
    if any(value.dtype is UNKNOWN for value in (*node.operands, *node.outputs)):
        raise BuildError(f"{node} has an input or output of unknown dtype. Declare it in the model's value_info.")
    _attach(
        graph,
        node,
        node.inputs,
        lambda *cotangents: graph.metadata.gradient_rules[node.op](NodeView(node), *cotangents),
    )


def _attach(graph: Graph, node: Node, xs: Sequence[Value | None], build: Callable[..., Gradients]) -> None:
    rule = CustomGradient(node.frame.chain, graph.origin())
    rule.cotangents = [graph.formal(rule, "cotangent", _gradient_type(y)) for y in node.outputs]
    with graph.inside(rule), graph.unlisted(), graph.marking("backward"):
        given = build(*rule.cotangents)
        gradients = list(given) if isinstance(given, list | tuple) else [given]
        if len(gradients) != len(xs) or rule.assigned:
            raise BuildError(
                f"{graph.origin()}: the rule gives {len(gradients)} gradients for {len(xs)} values. "
                "Return one, or None, for each, and assign no state."
            )
        for x, gradient in zip(xs, gradients, strict=True):
            if x is not None and gradient is not None:
                rule.targets.append(x)
                rule.outputs.append(_checked(lift(graph, gradient, _gradient_type(x).dtype), x))
    previous, node.custom_gradient, rule.owner = node.custom_gradient, rule, node
    graph.journal.record(lambda: setattr(node, "custom_gradient", previous))


def _gradient_type(x: Value) -> Type:
    """The type in which a user's rule takes or gives the gradient of `x`."""
    return evolve(x._type, dtype=FLOAT32 if is_integer(x.dtype) else x.dtype, contents=None)


def _checked(gradient: Value, x: Value) -> Value:
    if gradient._type.kind != _gradient_type(x).kind or shapes_differ(gradient._type.shape, x._type.shape):
        raise BuildError(
            f"{x._graph.origin()}: the rule gives {gradient._type} for {x.name!r}, which is {x._type}. "
            "Give a gradient the dtype and shape of its value, or float32 for an integer."
        )
    return shapes.reshape_like(gradient, x)
