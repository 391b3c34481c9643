"""Reductions, whose axes may arrive at run time."""

import math
from collections.abc import Callable

from builder._ir.array import core, reductions, shapes
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.decompositions import decomposition
from builder._ops.families.products import product_of_others
from builder._ops.gradients import gradient

# Gradients


def _with_axes(node: Node, reduced: Value) -> Value:
    """A tensor of the output's shape, with the reduced axes back in place so that it broadcasts."""
    axes = node.input(1)
    if node.attr("keepdims") or axes is None or reduced.shape == () or axes.shape == (0,):
        return reduced
    return op("Unsqueeze", reduced, _distinct_axes(node) or axes)


def _distinct_axes(node: Node) -> list[int] | None:
    """The reduced axes, if they are known. A node may name one twice."""
    axes = node.input(1)
    if axes is None or not axes._type.numbers or node.x.shape is None:
        return None
    return sorted({axis % node.x.ndim for axis in axes._type.numbers})


def _reduce_alike(name: str, node: Node, x: Value) -> Value:
    return op(name, x, node.input(1), keepdims=1, noop_with_empty_axes=node.attr("noop_with_empty_axes"))


@gradient("ReduceSum")
def reduce_sum(node: Node, g: Value) -> Value:
    return shapes.expand_like(_with_axes(node, g), node.x)


@gradient("ReduceMean")
def reduce_mean(node: Node, g: Value) -> Value:
    x, axes = node.x, _distinct_axes(node)
    if node.y.shape == ():
        share = g / x.size
    elif axes:
        share = g / reductions.count_along(x, axes)
    else:
        share = g * op("Size", g).astype(g.dtype) / op("Size", x).astype(g.dtype)
    return reduce_sum(node, share)


@gradient("ReduceMax", "ReduceMin")
def reduce_extreme(node: Node, g: Value) -> Value:
    """Elements that tie share the cotangent evenly."""
    winners = node.x == _with_axes(node, node.y)
    return where(winners, _with_axes(node, g) / _reduce_alike("ReduceSum", node, winners.astype(g.dtype)), 0)


@gradient("ReduceProd")
def reduce_product(node: Node, g: Value) -> Value:
    def total(how: str, of: Callable[[Value], Value]) -> Value:
        return _reduce_alike("ReduceSum" if how == "add" else "ReduceProd", node, of(node.x))

    return _with_axes(node, g) * product_of_others(node.x, total)


@gradient("ReduceL2")
def reduce_norm(node: Node, g: Value) -> Value:
    return node.x * _with_axes(node, g / where(node.y == 0, 1, node.y))


@gradient("ReduceLogSumExp")
def reduce_log_sum_exp(node: Node, g: Value) -> Value:
    """A softmax, shifted by the maximum: a large result has lost digits. A row of -inf gets zeros."""
    top = core.stop_gradient(_reduce_alike("ReduceMax", node, node.x))
    masked = top == -math.inf
    weights = (node.x - where(masked, 0, top)).exp()
    return weights * (_with_axes(node, g) / where(masked, 1, _reduce_alike("ReduceSum", node, weights)))


@gradient("CumSum")
def cumulative_sum(node: Node, g: Value) -> Value:
    return op("CumSum", g, node.input(1), exclusive=node.attr("exclusive"), reverse=not node.attr("reverse"))


# Decompositions


def _sum_of(node: Node, terms: Value) -> Value:
    """`terms`, summed as `node` reduces."""
    return op("ReduceSum", terms, node.input(1), **node.attrs)


@decomposition("ReduceL1")
def _sum_of_magnitudes(node: Node) -> Value:
    return _sum_of(node, abs(node.x))


@decomposition("ReduceSumSquare")
def _sum_of_squares(node: Node) -> Value:
    return _sum_of(node, node.x * node.x)


@decomposition("ReduceLogSum")
def _log_of_sum(node: Node) -> Value:
    return _sum_of(node, node.x).log()
