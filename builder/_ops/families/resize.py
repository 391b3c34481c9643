"""Resize, and Upsample, which it replaced at opset 10."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from builder._ir.array import core, shapes
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.branches import branch
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import element
from builder._ops.decompositions import decomposition
from builder._ops.families.resize_inputs import (
    OMITTED,
    ROI,
    SCALES,
    SIZES,
    TRANSFORM,
    integer_scales,
    keeps_ratio,
    known_scales,
    repeats,
    resized_axes,
    setting,
)
from builder._ops.gradients import REMARKS, gradient
from builder._ops.scatter_add import scatter_along
from builder._ops.versions import Rewritten, Unsupported, down_from, emit_at, known_input, up_to
from verify._exports import FLOAT32

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_LONGEST_DENSE = 1024  # up to here a dense matrix is faster than a scatter
_MAX_AXIS_LENGTH = 2**22  # a float32 quotient still tells so many apart


# Gradients
#
# Resize is one linear map for each axis, in which an output reads a few neighbouring inputs. The rule does not
# derive their weights, but measures them by resizing a small probe. So every mode needs the same code, and ties
# round just as they did in the forward pass.
#
# Row p of the probe is a comb, with ones at p, p + period, p + 2 * period... No output reads two teeth of one comb,
# so the resized comb holds the weight of a single tooth. A second comb, whose teeth are numbered, tells which.


REMARKS["Resize"] = (
    f"For X only, along axes of up to {_MAX_AXIS_LENGTH:,} elements. Refused where onnxruntime departs from the spec: "
    "some cubic or antialiased resizes with the channels last."
)


@gradient("Resize")
def resized(node: Node, g: Value) -> Value:
    factors = repeats(node)
    if factors and factors[:2] == [1, 1] and 3 <= len(factors) <= 5:
        return op("AveragePool", g, kernel_shape=factors[2:], strides=factors[2:]) * math.prod(factors)
    scales = known_scales(node)
    g = g if g.shape is not None else g.reshape([g.length(axis) for axis in range(len(scales))])
    _check_channels_last(node, g, scales)
    reshapes = (core.shape_of(node.x) != core.shape_of(g)).any()
    g = widened(g)
    for axis in resized_axes(node):
        if scales[axis] != 1 or setting(node, ROI) is not None:
            g = _gradient_along(node, g, axis, reshapes)
    return g.astype(node.x.dtype)


def _check_channels_last(node: Node, g: Value, scales: list[float | None]) -> None:
    """onnxruntime's kernel for channels last misplaces a roi, and skips an axis that keeps its size."""
    axes = resized_axes(node)
    if len(scales) != 4 or not (scales[1] not in (1, None) or (1 in axes and 3 not in axes)):
        return
    cubic, smoothed = node.attr("mode") == "cubic", node.attr("antialias")
    pairs = zip(core.dims(node.x), core.dims(g), scales, strict=True)
    skips = any(old == new and scale not in (1, None) for old, new, scale in pairs)
    if (setting(node, ROI) is not None and (cubic or smoothed)) or (skips and cubic and not smoothed):
        raise Unsupported("onnxruntime gets it wrong with the channels last. Transpose X to [N, C, H, W] first.")


def _gradient_along(node: Node, g: Value, axis: int, reshapes: Value) -> Value:
    """The gradient of resizing one axis: `g`, brought to the input's size along `axis`."""
    size, count = core.dims(node.x)[axis], core.dims(g)[axis]
    if isinstance(size, int) and size > _MAX_AXIS_LENGTH:
        raise Unsupported(f"Axis {axis} of X has {size:,} elements. Resize pieces of at most {_MAX_AXIS_LENGTH:,}.")
    period = _TAPS[node.attr("mode")]
    if node.attr("antialias"):
        # The filter widens by 1 / scale, and `count` is at most half an element above size * scale.
        period += 1 + 2 * period * size // (2 * count - 1)
    positions, weights = _taps(node, axis, period, count, reshapes)
    weights, room = weights.astype(g.dtype), size + period
    before, after = core.dims(g)[:axis], core.dims(g)[axis + 1 :]

    def by_matrix() -> list[Value]:
        matrix = op("ScatterElements", core.full(g._graph, [room, count], 0, g.dtype), positions, weights)
        matrix = shapes.crop(matrix, [0], [0], [size])
        sent = matrix @ g.reshape(math.prod(before), count, math.prod(after)) if after else g @ matrix.T
        return [sent.reshape(*before, size, *after)]

    def by_scatter() -> list[Value]:
        shares = g.unsqueeze(axis) * weights.reshape(period, count, *[1] * len(after))
        sent = scatter_along(shares.reshape(*before, period * count, *after), positions, axis, room, repeats=True)
        return [shapes.crop(sent, [axis], [0], [size]).reshape(*before, size, *after)]

    is_short = size <= _LONGEST_DENSE
    if isinstance(is_short, Value):
        return branch(is_short, by_matrix, by_scatter)[0].reshape(*before, size, *after)
    return (by_matrix if is_short else by_scatter)()[0]


def _taps(node: Node, axis: int, period: Any, count: Any, reshapes: Value) -> tuple[Value, Value]:
    """The positions that each output reads, below size + period, and their weights. Both are [period, count]."""
    graph, size = node.y._graph, core.dims(node.x)[axis]
    line, phases = core.arange(graph, size), core.arange(graph, period).unsqueeze(1)
    combs = (line % period == phases).astype(FLOAT32)
    probe = op("Concat", combs, combs * op("Div", line, period).astype(FLOAT32), axis=0)
    seen = core.stop_gradient(_resize_rows(node, axis, probe, count, reshapes))
    seen = op("Gather", seen, 0, axis=2).reshape(2, period, count)
    weights, numbered = seen[0], seen[1]
    teeth = where(weights == 0, 0, numbered / weights).round().clip(0, (size - 1) // period)
    return teeth.astype("int64") * period + phases, weights


def _resize_rows(node: Node, axis: int, rows: Value, count: Any, reshapes: Value) -> Value:
    """Does to each of `rows` what `node` does along `axis`, with zero as the extrapolation. Gives [1, rows, ?, count].

    onnxruntime skips a Resize that keeps the shape, whatever its scales. So a spare axis of the probe grows just if
    the node `reshapes` its input.
    """
    axes = resized_axes(node)
    place, (height, width) = axes.index(axis), core.dims(rows)
    roi, scales, sizes = (setting(node, index) for index in (ROI, SCALES, SIZES))
    image = rows.reshape(1, height, 1, width)
    box = None if roi is None else [0.0] * 3 + [element(roi, place)] + [1.0] * 3 + [element(roi, len(axes) + place)]
    if sizes is not None and keeps_ratio(node):
        # The scale may come from another axis, so the spare axis stands in for the one that could set it.
        old, new = _competing_sizes(node, sizes, place)
        box = box and box[2:4] + box[6:]
        inputs = [op("Expand", image, [1, 1, old, 1]), box, None, [new, element(sizes, place)]]
        return emit_at(node.opset, node, inputs, axes=[2, 3], extrapolation_value=None)[0]
    omitted: Any = OMITTED if node.opset < 13 else None
    spare = reshapes.astype("int64" if scales is None else scales.dtype) + 1
    target = [omitted, [1, height, spare, count]] if scales is None else [[1.0, 1.0, spare, element(scales, place)]]
    inputs = [image, box or omitted, *target]
    return emit_at(node.opset, node, inputs, axes=None, keep_aspect_ratio_policy=None, extrapolation_value=None)[0]


def _competing_sizes(node: Node, sizes: Value, place: int) -> tuple[Value, Value]:
    """The size and the requested size of the other axis whose scale the policy would choose."""
    axes = resized_axes(node)
    others = [other for other in range(len(axes)) if other != place]
    old, new = core.shape_of(node.x)[[axes[other] for other in others]], sizes[others]
    chosen = (new / old).argmin() if node.attr("keep_aspect_ratio_policy") == "not_larger" else (new / old).argmax()
    return old[chosen], new[chosen]


# Decompositions


REMARKS["Upsample"] = "For X only, from opset 7."


@decomposition("Upsample")
def _as_resize(node: Node) -> Sequence[Value]:
    return upsample_to_resize(node) or ()


@decomposition("Resize")
def _as_upsample(node: Node) -> Sequence[Value]:
    """For opsets below 10. The gradient has a rule of its own."""
    old = node.schema.version == 10
    known = node.operands[1]._type.numbers if old else known_scales(node)
    if not known or any(scale is None or scale < 1 for scale in known):
        raise Unsupported("Upsample needs scales that are known to be 1 or more.")
    scales = node.operands[1] if old else _old_scales(node)
    return node.y._graph.emit("Upsample", [node.x, scales], {"mode": node.attr("mode")}, opset=9)


# Versions
#
# Before 11 the spec is silent on where a sample lies. onnxruntime takes `position / scale`, and for the nearest
# element rounds down along an axis that grows, and up along one that shrinks.


@up_to(9, "Upsample")
def scales_to_input(node: Node) -> Rewritten:
    return emit_at(9, node, [node.x, _stated_scales(node)], scales=None)


@down_from(9, "Upsample")
def scales_to_attribute(node: Node) -> Rewritten:
    return emit_at(8, node, [node.x], scales=known_input(node, 1))


@down_from(7, "Upsample")
def refuse_experimental(node: Node) -> Rewritten:
    raise Unsupported("It is experimental before opset 7.")


def _stated_scales(node: Node) -> Any:
    if node.schema.version < 7:
        refuse_experimental(node)
    return node.operands[1] if node.schema.version >= 9 else np.array(node.attr("scales"), np.float32)


@up_to(10, "Upsample")
def upsample_to_resize(node: Node) -> Rewritten:
    graph, scales, mode = node.y._graph, _stated_scales(node), node.attr("mode")
    if graph.opset == 10:
        return graph.emit("Resize", [node.x, scales], {"mode": mode}, opset=10)
    return [_asymmetric(node.x, scales, mode, "floor")]


def _asymmetric(x: Value, scales: Any, mode: str, rounding: str) -> Value:
    attrs = {"mode": mode, TRANSFORM: "asymmetric", "nearest_mode": rounding if mode == "nearest" else None}
    return op("Resize", x, None, scales, **attrs)


@up_to(11, "Resize")
def state_the_rounding(node: Node) -> Rewritten:
    (x, scales), mode = node.operands, node.attr("mode")
    known = scales._type.array
    if mode != "nearest" or (known is not None and known.min() >= 1):
        return [_asymmetric(x, scales, mode, "floor")]
    if known is not None and known.max() <= 1:
        return [_asymmetric(x, scales, mode, "ceil")]
    # onnxruntime skips a Resize that keeps the shape. A spare axis keeps it from skipping just the second of these.
    shrunk = _asymmetric(x, op("Min", scales, 1), mode, "ceil").unsqueeze(0)
    spare = (scales.min(keepdims=True) < 1).astype(scales.dtype) + 1
    return [op("Gather", _asymmetric(shrunk, op("Concat", spare, op("Max", scales, 1), axis=0), mode, "floor"), 0)]


@down_from(11, "Resize")
def imply_the_rounding(node: Node) -> Rewritten:
    return node.y._graph.emit("Resize", [node.x, _old_scales(node)], {"mode": node.attr("mode")}, opset=10)


def _old_scales(node: Node) -> Any:
    """The scales with which Resize-10 computes what a later node does."""
    known, mode = known_scales(node), node.attr("mode")
    if mode == "nearest":
        wanted = {"floor" if scale > 1 else "ceil" for scale in known if scale is not None and scale != 1}
        expressible = None not in known and wanted <= {node.attr("nearest_mode")}
    else:
        expressible = mode == "linear" and not node.attr("antialias") and not node.attr("exclude_outside")
    if not (repeats(node) or (expressible and node.attr(TRANSFORM) == "asymmetric")):
        raise Unsupported(f"Older versions cannot say its mode, nearest_mode and {TRANSFORM}.")
    sizes = setting(node, SIZES)
    if sizes is None and not node.attr("axes"):
        return setting(node, SCALES)
    if None in known or (sizes is not None and not _scales_give_sizes(node, known)):
        raise Unsupported("No fixed scales give its sizes.")
    return np.array(known, np.float32)


def _scales_give_sizes(node: Node, scales: list[Any]) -> bool:
    """A quotient that was rounded down to a float32 gives one element too few."""
    triples = zip(scales, core.dims(node.x), core.dims(node.y), strict=True)
    return all(scale.is_integer() or math.floor(scale * old) == new for scale, old, new in triples)


@up_to(13, "Resize")
def omit_empty_settings(node: Node) -> Rewritten:
    """13 drops tf_half_pixel_for_nn. Other modes round alike only where no sample lies near a tie."""
    inputs = [node.x, *(setting(node, index) for index in (ROI, SCALES, SIZES))]
    if node.attr(TRANSFORM) != "tf_half_pixel_for_nn":
        return emit_at(13, node, inputs)
    return emit_at(13, node, inputs, **{TRANSFORM: "asymmetric"}) if repeats(node) else None


@down_from(13, "Resize")
def give_empty_settings(node: Node) -> Rewritten:
    roi, scales = (OMITTED if (value := setting(node, index)) is None else value for index in (ROI, SCALES))
    return emit_at(12, node, [node.x, roi, scales, setting(node, SIZES)])


@down_from(18, "Resize")
def list_every_axis(node: Node) -> Rewritten:
    if node.attr("antialias") and node.attr("mode") != "nearest":
        raise Unsupported("It has antialias.")
    if keeps_ratio(node):
        raise Unsupported("It has a keep_aspect_ratio_policy.")
    settings: list[Any] = [setting(node, index) for index in (ROI, SCALES, SIZES)]
    if node.attr("axes"):
        axes, rank = resized_axes(node), node.x.ndim
        places = ([*axes, *(rank + axis for axis in axes)], axes, axes)
        neutral = ([0.0] * rank + [1.0] * rank, [1.0] * rank, core.dims(node.x))
        settings = list(map(_spread, settings, places, neutral))
    return emit_at(17, node, [node.x, *settings], axes=None, antialias=None, keep_aspect_ratio_policy=None)


def _spread(vector: Value | None, places: list[int], neutral: list[Any]) -> list[Any] | None:
    if vector is None:
        return None
    return [
        element(vector, places.index(place)) if place in places else default for place, default in enumerate(neutral)
    ]


@down_from(19, "Resize")
def drop_the_symmetry(node: Node) -> Rewritten:
    """half_pixel_symmetric makes up for an output's size that was rounded."""
    if node.attr(TRANSFORM) != "half_pixel_symmetric":
        return None
    stretched = setting(node, SIZES) is not None and not keeps_ratio(node)
    if not (integer_scales(node) or (stretched and node.attr("mode") != "nearest")):
        raise Unsupported(f"Its {TRANSFORM} is 'half_pixel_symmetric'.")
    return emit_at(18, node, node.inputs, **{TRANSFORM: "half_pixel"})
