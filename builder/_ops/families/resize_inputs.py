"""Reading the inputs and attributes of a Resize, for its gradient, its versions and its workarounds."""

from typing import Any

import numpy as np

from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Unsupported
from verify._exports import exact_quotient

ROI, SCALES, SIZES = 1, 2, 3
TRANSFORM = "coordinate_transformation_mode"
OMITTED = np.zeros(0, np.float32)  # before 13, an omitted roi or scales
_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")


def resized_axes(node: Node) -> list[int]:
    """The axes that roi, scales and sizes refer to."""
    if node.x.shape is None:
        raise Unsupported("The rank of X is unknown. Give it one with a reshape.")
    return [axis % node.x.ndim for axis in node.attr("axes") or range(node.x.ndim)]


def setting(node: Node, index: int) -> Value | None:
    """The roi, scales or sizes, unless it is omitted, empty or ignored."""
    value = node.input(index)
    ignored = {
        ROI: node.attr(TRANSFORM) != "tf_crop_and_resize",
        SCALES: index == SCALES and setting(node, SIZES) is not None,
    }
    return None if value is None or value.shape == (0,) or ignored.get(index) else value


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
    exact = None if new is None else exact_quotient(new, old)
    return float(exact) if isinstance(exact, int) else None


def integer_scales(node: Node) -> list[int] | None:
    scales = known_scales(node)
    exact = [int(scale) for scale in scales if scale is not None and scale.is_integer()]
    return exact if len(exact) == len(scales) else None


def repeats(node: Node) -> list[int] | None:
    """How often the node repeats each element along each axis, if that is all it does."""
    transform, rounding = node.attr(TRANSFORM), node.attr("nearest_mode")
    if rounding == "floor":
        even = transform in ("asymmetric", "tf_half_pixel_for_nn")
    else:
        even = transform in _CENTRED and rounding != "ceil"
    return integer_scales(node) if even and node.attr("mode") == "nearest" else None
