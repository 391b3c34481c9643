"""Pad: `paddings` at version 1, `pads` from 2, an input from 11, `axes` from 18, `wrap` from 19."""

from collections.abc import Sequence
from typing import Any

from verify._catalogue import error, warning
from verify._rules.common import OpCheck, Shapes, check_axes, check_choice, check_kernel_exists, read_vector
from verify._site import Site
from verify._sizes import Size, differ, product, unknown, unknowns
from verify._types import INT64

_RUNTIME_DTYPES = ["float16", "float32", "float64", "bool", "int8", "int32", "int64", "uint8", "uint32", "uint64"]


error("pad.constant_value", ["Pad"], "`constant_value` is a single value.", since=11)
warning(
    "pad.runtime",
    ["Pad"],
    "onnxruntime has a CPU kernel for this version and dtype. It needs an axis, and elements to wrap.",
)


def _pad(site: Site) -> Shapes:
    _check_mode(site)
    value = site.shape(2)
    if value is not None and differ(product(value), 1):
        site.fail("pad.constant_value", f"constant_value has the shape {list(value)}.", "Give it a scalar.")
    data = site.shape(0)
    axes = _axes(site, None if data is None else len(data))
    pads = _pads(site, axes)
    dtypes = [*_RUNTIME_DTYPES, "bfloat16"] if site.schema.version >= 21 else _RUNTIME_DTYPES
    check_kernel_exists(site, "pad.runtime", dtypes, since=2)
    if data is None and pads and not site.input(3):
        data, axes = unknowns(len(pads) // 2), range(len(pads) // 2)
    if data is None:
        return [None]
    if not data:
        site.warn("pad.runtime", "data is a scalar, which onnxruntime cannot pad.", "Leave this node out.")
    if 0 in data and site.attr("mode") == "wrap":
        site.warn("pad.runtime", f"onnxruntime refuses mode 'wrap' for data {list(data)}.", "Use mode 'constant'.")
    if axes is None or None in axes:
        return [unknowns(len(data))]
    result = list(data)
    for position, axis in enumerate(axes):
        begin, end = (None, None) if pads is None else pads[position :: len(axes)]
        result[axis] = unknown() if begin is None or end is None else _padded(site, axis, data[axis], begin, end)
    return [tuple(result)]


error("pad.pads", ["Pad"], "`pads` is a vector with a start and an end for each padded axis.")
error("pad.paddings", ["Pad"], "`paddings` are 0 or more.", until=1)


def _pads(site: Site, axes: Sequence[Any] | None) -> Sequence[Any] | None:
    name = "paddings" if site.schema.version == 1 else "pads"
    pads: Sequence[Any] | None = site.attr(name) if site.schema.version < 11 else read_vector(site, "pad.pads", 1)
    if pads is None:
        return None
    if axes is not None and len(pads) != 2 * len(axes):
        padded = f"axes has {len(axes)} values" if site.input(3) else f"data has rank {len(axes)}"
        problem = f"{name} has {len(pads)} values, but {padded}."
        site.fail("pad.pads", problem, f"Give {2 * len(axes)} values: all starts, then all ends.")
    if len(pads) % 2:
        site.fail("pad.pads", f"{name} has {len(pads)} values.", "Give two for each axis: all starts, then all ends.")
    if site.schema.version == 1 and min(pads, default=0) < 0:
        site.fail("pad.paddings", f"paddings is {list(pads)}.", "Use opset 2 or later to crop with negative pads.")
    return pads


error("pad.mode", ["Pad"], "`mode` is constant, reflect or edge, or from opset 19 wrap.")


def _check_mode(site: Site) -> None:
    if site.attr("mode") == "wrap" and site.schema.version < 19:
        site.fail("pad.mode", f"Opset {site.opset} does not have mode 'wrap'.", "Use opset 19 or later.")
    check_choice(site, "pad.mode", "mode", ["constant", "reflect", "edge", "wrap"])


error("pad.axes", ["Pad"], "`axes` is a vector of distinct axes of `data`.", since=18)


def _axes(site: Site, rank: int | None) -> Sequence[Any] | None:
    given = site.input(3)
    if given is None:
        return None if rank is None else range(rank)
    if given.dtype != INT64 and given.numbers is not None:
        site.warn("pad.runtime", f"onnxruntime refuses constant axes of {given.label}.", "Make axes int64.")
    axes = read_vector(site, "pad.axes", 3)
    if given.numbers is None or rank is None:
        return axes and [None] * len(axes)
    return check_axes(site, "pad.axes", "axes", given.numbers, rank)


error("pad.crop", ["Pad"], "Negative `pads` leave each axis a size of 0 or more.", since=2)
warning("pad.crop_first", ["Pad"], "Negative `pads` crop no more than the axis has before it is padded.", since=2)
warning("pad.reflect", ["Pad"], "Mode reflect adds fewer elements than the axis keeps after cropping.")
error("pad.empty", ["Pad"], "Only mode constant extends an empty axis.")
warning("pad.cropped_away", ["Pad"], "Negative `pads` leave an element for the other modes to copy.", since=2)


def _padded(site: Site, axis: int, size: Size, begin: Size, end: Size) -> Size:
    result, mode = size + begin + end, site.attr("mode")
    if size == 0 and mode != "constant" and any(isinstance(amount, int) and amount > 0 for amount in (begin, end)):
        problem = f"pads extend axis {axis} of data, which is empty, so mode {mode!r} has no element to copy."
        site.fail("pad.empty", problem, "Use mode 'constant'.")
    if not (isinstance(size, int) and isinstance(begin, int) and isinstance(end, int)):
        return result
    described = f"pads of {begin} and {end} on axis {axis}"
    if size + begin + end < 0:
        site.fail("pad.crop", f"{described} crop more than its {size} elements.", "Crop less.")
    kept, added = size + min(begin, 0) + min(end, 0), max(begin, end, 0)
    if kept < 0:
        problem = f"{described} crop more than its {size} elements before they pad. Implementations disagree."
        site.warn("pad.crop_first", problem, "Pad and crop in two nodes.")
    elif mode == "reflect" and added and added >= kept:
        problem = f"{described} reflect {added} elements, but only {max(kept - 1, 0)} lie beside the edge."
        site.warn("pad.reflect", problem, "Pad by less than the axis' size, or pad twice.")
    elif mode != "constant" and not kept and (begin or end):
        problem = f"{described} leave mode {mode!r} no element to copy."
        site.warn("pad.cropped_away", problem, "Use mode 'constant'.")
    return result


CHECKS: dict[str, OpCheck] = {"Pad": _pad}
