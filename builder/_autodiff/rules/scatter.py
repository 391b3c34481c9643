"""ScatterElements, in which the other scatters are written. An element and its updates form a group."""

from collections.abc import Callable

from builder._array import core, shapes
from builder._array.core import op
from builder._array.elementwise import where
from builder._autodiff.registry import REMARKS, gradient
from builder._autodiff.rules.products import product_of_others
from builder._graph.node import Node
from builder._value import Value

REMARKS.update(
    dict.fromkeys(
        ["Scatter", "ScatterElements", "ScatterND"],
        "Without a reduction, the spec forbids repeated indices. If they occur, only the update that is written last "
        "gets the cotangent.",
    )
)


@gradient("ScatterElements")
def scattered_into(node: Node, g: Value) -> Value:
    data, indices, updates = node.operands
    if node.attr("reduction") in ("none", None):
        return op("ScatterElements", g, indices, core.full_like(updates, 0), axis=node.attr("axis"))
    return _share(node, g, data, lambda totals: totals)


@gradient("ScatterElements", of=2)
def scattered_updates(node: Node, g: Value) -> Value:
    data, indices, updates = node.operands

    def of_own_group(totals: Value) -> Value:
        return core.shaped_like(op("GatherElements", totals, indices, axis=node.attr("axis")), updates)

    if node.attr("reduction") in ("none", None):
        labels = shapes.reshape_like(core.arange(g._graph, core.count(updates)), updates)
        blank = core.full(g._graph, core.shape_of(data), 0, labels.dtype)
        written = op("ScatterElements", blank, indices, labels, axis=node.attr("axis"))
        return where(of_own_group(written) == labels, of_own_group(g), 0)
    return _share(node, g, updates, of_own_group)


def _share(node: Node, g: Value, members: Value, of_own_group: Callable[[Value], Value]) -> Value:
    """The cotangents of `members`, which are the data or the updates."""
    data, indices, updates = node.operands
    axis, reduction = node.attr("axis"), node.attr("reduction")

    def scattered(how: str, into: Value, added: Value) -> Value:
        return op("ScatterElements", into, indices, added, axis=axis, reduction=how)

    def total(how: str, of: Callable[[Value], Value]) -> Value:
        return of_own_group(scattered(how, of(data), of(updates)))

    g = of_own_group(g)
    if reduction == "mul":
        return g * product_of_others(members, total)
    if reduction == "mean":
        return g / total("add", lambda x: core.full_like(x, 1))
    if reduction in ("max", "min"):
        winners = data == node.y, updates == op("GatherElements", node.y, indices, axis=axis)
        ties = scattered("add", *(won.astype(g.dtype) for won in winners))
        return where(members == of_own_group(node.y), g / of_own_group(ties), 0)
    return g
