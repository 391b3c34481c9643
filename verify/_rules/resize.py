"""Resize, and Upsample, which it replaced at opset 10."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from verify._catalogue import error, warning
from verify._rules.common import OpCheck, Shapes, check_axes, described, read_shape, read_vector, trackable_shape
from verify._rules.settings import check_choices, read_list, read_sizes
from verify._site import Site
from verify._sizes import Shape, Size, derived, unknown, unknowns

_OPS = ["Resize", "Upsample"]

error(
    "resize.target",
    ["Resize"],
    "Just one of `scales` and `sizes` has values. `keep_aspect_ratio_policy` goes with `sizes`.",
    since=11,
)
error("resize.axes", ["Resize"], "`axes` names axes of `X`, each once.", since=18)
error(
    "resize.length", _OPS, "`scales` or `sizes` has a value for each axis of `X`, or of `axes`. To crop, `roi` has two."
)
error("resize.scales", _OPS, "Each scale is finite and above 0. In Upsample it is at least 1.")


def _resize(site: Site) -> Shapes:
    check_choices(site)
    name, values = _read_target(site)
    x, axes = site.shape(0), site.attr("axes") or None
    if name == "scales":
        _check_scales(site, values or ())
    if x is None:
        if axes or values is None:
            return [None]
        x = unknowns(len(values))
    axes = check_axes(site, "resize.axes", "axes", axes, len(x)) if axes else list(range(len(x)))
    _check_lengths(site, name, values, len(axes))
    old = [x[axis] for axis in axes]
    if values is None:
        new = unknowns(len(axes))
    elif name == "scales":
        new = tuple(_scaled(site, size, scale) for size, scale in zip(old, values, strict=True))
    else:
        new = _fitted(site, old, values)
    changed = dict(zip(axes, new, strict=True))
    result = trackable_shape([changed.get(axis, size) for axis, size in enumerate(x)])
    scales = dict(zip(axes, values or (), strict=False)) if name == "scales" else {}
    _check_runtime(site, name, [scales.get(axis) or _ratio(size, result[axis]) for axis, size in enumerate(x)])
    return [result]


def _read_target(site: Site) -> tuple[str, tuple[Any, ...] | None]:
    """Which of scales and sizes sets the output's shape, and its values as far as they are known."""
    if site.schema.version == 1:
        read_shape(site, "resize.length", 0, "N", "C", "H", "W")
        return "scales", (1.0, 1.0, site.attr("height_scale"), site.attr("width_scale"))
    if site.schema.version < 11:
        return "scales", read_list(site, "scales", 1)
    scales = read_vector(site, "shape.vector", 2) if site.input(2) else ()
    sizes = read_sizes(site, 3) if site.input(3) else ()
    if scales and sizes:
        fix = "Leave one out." if site.opset >= 13 else "Give scales no elements, or leave sizes out."
        site.fail("resize.target", "Both scales and sizes have values.", fix)
    if scales == sizes == ():
        site.fail("resize.target", "Neither scales nor sizes has values.", "Give one of them.")
    if scales and (policy := site.attr("keep_aspect_ratio_policy", "stretch")) != "stretch":
        problem = f"keep_aspect_ratio_policy is {policy!r}, which does not apply to scales."
        site.fail("resize.target", problem, "Give sizes, or leave the policy out.")
    return ("scales", scales) if scales or sizes == () else ("sizes", sizes)


def _check_scales(site: Site, scales: Sequence[float | None]) -> None:
    name = "height_scale or width_scale" if site.schema.version == 1 else "scales"
    for scale in scales:
        if scale is not None and not 0 < scale < math.inf:
            site.fail("resize.scales", f"{name} holds {scale:g}.", "Give finite scales above 0.")
        if scale is not None and scale < 1 and site.op == "Upsample":
            problem = f"{name} holds {scale:g}, but Upsample only enlarges."
            site.fail("resize.scales", problem, "Use Resize, at opset 10 or later.")


def _check_lengths(site: Site, name: str, values: Sequence[Any] | None, count: int) -> None:
    resized = f"axes names {count}" if site.attr("axes") else f"{described(site, 0)} has {count} axes"
    if values is not None and len(values) != count:
        problem = f"{name} has {len(values)} values, but {resized}."
        site.fail(
            "resize.length", problem, "Give one for each axis, batch and channels too, or name the axes (opset 18)."
        )
    if site.attr("coordinate_transformation_mode") == "tf_crop_and_resize":
        roi = read_vector(site, "shape.vector", 1) if site.input(1) else ()
        if roi is not None and len(roi) != 2 * count:
            problem = f"roi has {len(roi)} values for tf_crop_and_resize, but {resized}."
            site.fail("resize.length", problem, f"Give {2 * count} values: all starts, then all ends.")


warning("resize.rounding", _OPS, "A size does not depend on the precision in which it is computed.")


def _scaled(site: Site, size: Size, scale: float | None) -> Size:
    if scale is None or scale >= 2**63:
        return unknown()
    exact = Fraction(scale)
    if isinstance(size, int):
        with np.errstate(over="ignore"):
            single = min(float(np.float32(size) * np.float32(scale)), 2.0**63)
        return _agreed(site, "scales", math.floor(size * exact), int(single))
    # Small whole numbers and halves, quarters... multiply without rounding.
    if exact.numerator <= 64 and exact.denominator <= 64:
        return size * exact.numerator // exact.denominator
    return derived(f"floor({{}}*{scale!r})", size)


def _fitted(site: Site, old: Sequence[Size], sizes: Shape) -> Shape:
    policy = site.attr("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return sizes
    if min(site.attr("axes") or [0]) < 0:
        problem = f"With keep_aspect_ratio_policy {policy!r}, onnxruntime ignores the negative ones of axes."
        site.warn("resize.runtime", problem, "Count axes from the front.")
        return unknowns(len(sizes))
    pairs = [(a, b) for a, b in zip(old, sizes, strict=True) if isinstance(a, int) and isinstance(b, int) and a]
    if len(pairs) < len(sizes):
        return unknowns(len(sizes))
    scale = (min if policy == "not_larger" else max)(Fraction(b, a) for a, b in pairs)
    single = np.float32(float(scale))
    return tuple(
        _agreed(site, "sizes", math.floor(a * scale + Fraction(1, 2)), int(min(float(single * a), 2.0**63) + 0.5))
        for a, _ in pairs
    )


def _agreed(site: Site, name: str, exact: int, single: int) -> Size:
    if exact == single:
        return exact
    problem = f"{name} gives an axis the size {exact}, but {single} in onnxruntime, which computes in float32."
    site.warn("resize.rounding", problem, "Give the output's shape in sizes (opset 11 or later), with no policy.")
    return unknown()


def _ratio(old: Size, new: Size) -> float | None:
    return 1 if old == new else new / old if isinstance(old, int) and isinstance(new, int) and old else None


warning(
    "resize.runtime",
    _OPS,
    "`linear` resizes 2 or 3 axes and `cubic` 2, with batch and channels beside them. `antialias` and "
    "`exclude_outside` suit the mode. `sizes` empties no axis. "
    "To keep the aspect ratio, `axes` counts from the front.",
)


def _check_runtime(site: Site, name: str, scales: Sequence[float | None]) -> None:
    mode, antialias = site.attr("mode"), site.attr("antialias")
    if antialias and mode == "nearest":
        site.warn("resize.runtime", "onnxruntime refuses antialias with mode 'nearest'.", "Leave antialias out.")
    if site.attr("exclude_outside") and mode != "cubic" and not antialias:
        site.warn("resize.runtime", f"onnxruntime refuses exclude_outside with mode {mode!r}.", "Leave it out.")
    if 0 in scales or not scales:
        problem = f"{name} leaves {described(site, 0)} no axis, or an empty one, which onnxruntime refuses."
        site.warn("resize.runtime", problem, "Give sizes above 0.")
    if mode != "nearest" and not _interpolates(mode == "cubic", bool(antialias), scales):
        most = "2" if mode == "cubic" else "2 or 3"
        site.warn(
            "resize.runtime",
            f"onnxruntime has no mode {mode!r} for the axes of {described(site, 0)} that {name} changes.",
            f"Resize only the last {most} axes of a tensor [N, C, ...], or use mode 'nearest'.",
        )


def _interpolates(cubic: bool, antialias: bool, scales: Sequence[float | None]) -> bool:
    """Whether onnxruntime may have a kernel. An unknown scale may be 1."""
    rank, kept = len(scales), [scale in (1, None) for scale in scales]
    if rank == 2 or (rank == 3 and not cubic):
        return True
    if rank == 4 and kept[0] and kept[3] and not kept[1]:
        return not cubic or (not antialias and all(scale is None or scale >= 1 for scale in scales))
    return (rank == 4 or (rank == 5 and not cubic)) and kept[0] and kept[1]


CHECKS: dict[str, OpCheck] = dict.fromkeys(_OPS, _resize)
