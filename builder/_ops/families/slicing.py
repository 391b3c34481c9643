"""Slice and Pad."""

import math
from typing import Any

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import elements, fits_an_attribute
from builder._ops.decompositions import decomposition
from builder._ops.gradients import gradient
from builder._ops.scatter_add import by_tracing, place_along, scatter_along
from builder._ops.versions import Rewritten, Unsupported, down_from, emit_at, known_input, known_rank, up_to
from verify._exports import INT64

# Gradients


def _fixed_axes(node: Node, default_count: Any) -> list[int] | None:
    """The axes of a Slice or a Pad, unless they are known only at run time."""
    given = node.input(3)
    if node.x.shape is None or (given is None and not isinstance(default_count, int)):
        return None
    axes = range(default_count) if given is None else given._type.numbers
    return None if axes is None else [axis % node.x.ndim for axis in axes]


@gradient("Slice")
def slice_(node: Node, g: Value) -> Value:
    x, starts, ends, *_ = node.operands
    axes, steps = _fixed_axes(node, starts.size), node.input(4)
    if axes is None:
        return by_tracing(node, g, repeats=False)
    count = len(axes)
    cuts = (elements(starts, count), elements(ends, count), [1] * count if steps is None else elements(steps, count))
    for axis, start, end, step in zip(axes, *cuts, strict=True):
        size = core.dims(x)[axis]
        if all(isinstance(number, int) for number in (start, end, step, size)) and step == 1:
            g = place_along(g, range(size)[start:end].start, axis, size)
            continue
        positions = op("Slice", core.arange(g._graph, size), [start], [end], [0], [step])
        if isinstance(step, int) and step == 1:
            g = place_along(g, positions[:1].sum(), axis, size)
        elif isinstance(step, int) and step == -1:
            g = place_along(shapes.flip(g, [axis]), positions[-1:].sum(), axis, size)
        else:
            g = scatter_along(g, positions, axis, size, repeats=False)
    return g


@gradient("Pad")
def pad(node: Node, g: Value) -> Value:
    x, pads, *_ = node.operands
    if node.attr("mode") == "constant":
        opposite = -pads if pads._type.numbers is None else [-amount for amount in pads._type.numbers]
        return op("Pad", g, opposite, None, node.input(3))
    axes = _fixed_axes(node, x.shape and x.ndim)
    if axes is None:
        return by_tracing(node, g, repeats=True)
    amounts = elements(pads, 2 * len(axes))
    for position, axis in enumerate(axes):
        pair, size = amounts[position :: len(axes)], core.dims(x)[axis]
        if pads._type.numbers is None or any(pair):
            positions = op("Pad", core.arange(g._graph, size), pair, mode=node.attr("mode"))
            g = scatter_along(g, positions, axis, size, repeats=True)
    return g


@gradient("Pad", of=2)
def pad_value(node: Node, g: Value) -> Value | None:
    x, pads, value, *_ = node.operands
    if node.attr("mode") != "constant":
        return None
    is_padding = op("Pad", core.full_like(x, 1), pads, None, node.input(3)) == 0
    return shapes.reshape_like(where(is_padding, g, 0).sum(), value)


# Decompositions


@decomposition("CenterCropPad")
def _center_crop_pad(node: Node) -> Value:
    x, shape = node.operands
    axes = shapes.axis_list(x, node.attr("axes") or range(x.ndim))
    known, sizes = shape._type.numbers, [core.dims(x)[axis] for axis in axes]
    # Whether it crops or pads, the odd element is at the end. So halves round towards zero, as Div does.
    if known is not None and all(isinstance(size, int) for size in sizes):
        totals = [new - old for new, old in zip(known, sizes, strict=True)]
        halves = [math.trunc(total / 2) for total in totals]
        return x.pad(halves + [total - half for total, half in zip(totals, halves, strict=True)], axes=axes)
    growth = shape.astype("int64") - sizes
    before = op("Div", growth, 2)
    return x.pad(op("Concat", before, growth - before, axis=0), axes=axes)


# Versions


@up_to(10, "Slice")
def bounds_to_inputs(node: Node) -> Rewritten:
    return [op("Slice", node.x, node.attr("starts"), node.attr("ends"), node.attr("axes"))]


@down_from(11, "Slice")
def count_sliced_axes_from_the_front(node: Node) -> Rewritten:
    axes = known_input(node, 3)
    if not axes or min(axes) >= 0:
        return None
    return emit_at(10, node, [*node.inputs[:3], [axis % known_rank(node.x) for axis in axes], node.input(4)])


@down_from(10, "Slice")
def bounds_to_attributes(node: Node) -> Rewritten:
    starts, ends, axes, steps = (known_input(node, index) for index in (1, 2, 3, 4))
    if set(steps or ()) - {1}:
        raise Unsupported("It has steps other than 1.")
    return emit_at(9, node, [node.x], starts=starts, ends=ends, axes=axes)


@up_to(11, "Pad")
def pads_to_inputs(node: Node) -> Rewritten:
    pads = node.attr("paddings" if node.schema.version == 1 else "pads")
    return [op("Pad", node.x, pads, node.attr("value"), mode=node.attr("mode"))]


@down_from(11, "Pad")
def pads_to_attributes(node: Node) -> Rewritten:
    (value,) = known_input(node, 2) or [None]
    if value is not None and not fits_an_attribute(value):
        raise Unsupported(f"An attribute is a float32, which cannot hold {value}.")
    return emit_at(10, node, [node.x], pads=known_input(node, 1), value=None if value is None else float(value))


@down_from(18, "Pad")
def pad_every_axis(node: Node) -> Rewritten:
    if known_input(node, 3) is None:
        return None
    known_rank(node.x)
    return emit_at(17, node, [node.x, pads_of_every_axis(node), node.input(2)])


def pads_of_every_axis(node: Node) -> Any:
    """For a Pad with `axes`."""
    x, given, axes = node.x, node.operands[1], node.operands[-1]
    if x.shape is None or axes._type.numbers is None:
        zeros = core.full(x._graph, op("Concat", [2], op("Shape", op("Shape", x)), axis=0), 0, INT64)
        rows = op("Concat", *[axes.unsqueeze(0)] * 2, axis=0)
        return op("ScatterElements", zeros, rows, given.reshape(op("Shape", rows)), axis=1).ravel()
    pads: list[Any] = [0] * (2 * x.ndim)
    places = [side * x.ndim + axis % x.ndim for side in (0, 1) for axis in axes._type.numbers]
    for place, amount in zip(places, given._type.numbers or given.reshape(len(places)), strict=True):
        pads[place] = amount
    return pads
