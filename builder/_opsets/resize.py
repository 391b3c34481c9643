"""The versions of Resize and Upsample, and the reading of Resize's settings.

Before 11 the spec is silent on where a sample lies. onnxruntime takes `position / scale`, and for the nearest
element rounds down along an axis that grows, and up along one that shrinks.
"""

import math
from typing import Any

import numpy as np

from builder._array import core
from builder._array.core import op
from builder._graph.node import Node
from builder._opsets.steps import Inexact, Rewritten, down_from, emit_at, fixed, up_to
from builder._value import Value
from verify._sizes import exact_quotient

ROI, SCALES, SIZES = 1, 2, 3
TRANSFORM = "coordinate_transformation_mode"
NOTHING = np.zeros(0, np.float32)  # before 13, an omitted roi or scales

_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")


def resized_axes(node: Node) -> list[int]:
    """The axes that roi, scales and sizes speak of."""
    if node.x.shape is None:
        raise Inexact("The rank of X is unknown. Give it one with a reshape.")
    return [axis % node.x.ndim for axis in node.attr("axes") or range(node.x.ndim)]


def setting(node: Node, index: int) -> Value | None:
    """The roi, scales or sizes, unless it is omitted, empty or ignored."""
    value = node.input(index)
    ignored = {
        ROI: node.attr(TRANSFORM) != "tf_crop_and_resize",
        SCALES: index == SCALES and setting(node, SIZES) is not None,
    }
    return None if value is None or value.shape == (0,) or ignored.get(index) else value


def element(vector: Value, index: int) -> Any:
    """A number where it is known, and else a scalar value."""
    numbers = vector._type.numbers
    return op("Gather", vector, index) if numbers is None else numbers[index]


def keeps_ratio(node: Node) -> bool:
    """Whether a keep_aspect_ratio_policy ties several axes to one scale."""
    if node.attr("keep_aspect_ratio_policy") in (None, "stretch") or setting(node, SIZES) is None:
        return False
    return len(resized_axes(node)) > 1


def known_scales(node: Node) -> list[float | None]:
    """The scale of every axis of X, or None where only a run can tell."""
    scales, sizes = setting(node, SCALES), setting(node, SIZES)
    axes, shape = resized_axes(node), node.x._type.shape or ()
    given: Any = None if scales is None else scales._type.numbers
    if sizes is not None and sizes._type.contents and not keeps_ratio(node):
        given = [_ratio(new, shape[axis]) for axis, new in zip(axes, sizes._type.contents, strict=True)]
    by_axis = dict(zip(axes, given or [None] * len(axes), strict=True))
    return [by_axis.get(axis, 1.0) for axis in range(len(shape))]


def _ratio(new: Any, old: Any) -> float | None:
    if isinstance(new, int) and isinstance(old, int) and old:
        return float(np.float32(new) / np.float32(old))
    whole = None if new is None else exact_quotient(new, old)
    return float(whole) if isinstance(whole, int) else None


def _whole_scales(node: Node) -> list[int] | None:
    scales = known_scales(node)
    whole = [int(scale) for scale in scales if scale is not None and scale.is_integer()]
    return whole if len(whole) == len(scales) else None


def repeats(node: Node) -> list[int] | None:
    """How often the node repeats each element along each axis, if that is all it does."""
    transform, rounding = node.attr(TRANSFORM), node.attr("nearest_mode")
    if rounding == "floor":
        even = transform in ("asymmetric", "tf_half_pixel_for_nn")
    else:
        even = transform in _CENTRED and rounding != "ceil"
    return _whole_scales(node) if even and node.attr("mode") == "nearest" else None


@up_to(9, "Upsample")
def scales_to_input(node: Node) -> Rewritten:
    return emit_at(9, node, [node.x, _stated_scales(node)], scales=None)


@down_from(9, "Upsample")
def scales_to_attribute(node: Node) -> Rewritten:
    return emit_at(8, node, [node.x], scales=fixed(node, 1))


@down_from(7, "Upsample")
def refuse_experimental(node: Node) -> Rewritten:
    raise Inexact("It is experimental before opset 7.")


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
    return node.y._graph.emit("Resize", [node.x, old_scales(node)], {"mode": node.attr("mode")}, opset=10)


def old_scales(node: Node) -> Any:
    """The scales with which Resize-10 computes what a later node does."""
    known, mode = known_scales(node), node.attr("mode")
    if mode == "nearest":
        wanted = {"floor" if scale > 1 else "ceil" for scale in known if scale is not None and scale != 1}
        expressible = None not in known and wanted <= {node.attr("nearest_mode")}
    else:
        expressible = mode == "linear" and not node.attr("antialias") and not node.attr("exclude_outside")
    if not (repeats(node) or (expressible and node.attr(TRANSFORM) == "asymmetric")):
        raise Inexact(f"Older versions cannot say its mode, nearest_mode and {TRANSFORM}.")
    sizes = setting(node, SIZES)
    if sizes is None and not node.attr("axes"):
        return setting(node, SCALES)
    if None in known or (sizes is not None and not _scales_give_sizes(node, known)):
        raise Inexact("No fixed scales give its sizes.")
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
    roi, scales = (NOTHING if (value := setting(node, index)) is None else value for index in (ROI, SCALES))
    return emit_at(12, node, [node.x, roi, scales, setting(node, SIZES)])


@down_from(18, "Resize")
def speak_of_every_axis(node: Node) -> Rewritten:
    if node.attr("antialias") and node.attr("mode") != "nearest":
        raise Inexact("It has antialias.")
    if keeps_ratio(node):
        raise Inexact("It has a keep_aspect_ratio_policy.")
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
    return [element(vector, places.index(place)) if place in places else idle for place, idle in enumerate(neutral)]


@down_from(19, "Resize")
def drop_the_symmetry(node: Node) -> Rewritten:
    """half_pixel_symmetric makes up for an output's size that was rounded."""
    if node.attr(TRANSFORM) != "half_pixel_symmetric":
        return None
    stretched = setting(node, SIZES) is not None and not keeps_ratio(node)
    if not (_whole_scales(node) or (stretched and node.attr("mode") != "nearest")):
        raise Inexact(f"Its {TRANSFORM} is 'half_pixel_symmetric'.")
    return emit_at(18, node, node.inputs, **{TRANSFORM: "half_pixel"})
