"""Ops that fill a tensor whose shape they are told."""

import math
from typing import Any

import numpy as np

from verify._bounds import clamped
from verify._catalogue import error, warning
from verify._rules.common import (
    OpCheck,
    Shapes,
    broadcast_shapes,
    check_axes,
    check_positive,
    check_shape,
    described,
    read_scalar,
    read_shape,
    trackable_shape,
)
from verify._rules.settings import as_sizes, check_dtype_attribute, read_sizes
from verify._site import Site
from verify._sizes import Size, differ, unknown, unknowns

error("expand.shape", ["Expand"], "`input` and `shape` broadcast.", since=8)


def _expand(site: Site) -> Shapes:
    data, sizes = site.shape(0), read_sizes(site, 1)
    if data is None or sizes is None:
        return [None]
    return [broadcast_shapes(site, "expand.shape", [("input", data), ("shape", sizes)])]


error("tile.repeats", ["Tile"], "`repeats` has a count for each axis of `input`.", since=6)


def _tile(site: Site) -> Shapes:
    data, repeats = site.shape(0), read_sizes(site, 1) if site.schema.version >= 6 else None
    if data is None or repeats is None:
        known = repeats if data is None else data
        return [known and unknowns(len(known))]
    if len(data) != len(repeats):
        problem = f"repeats has {len(repeats)} values, but input {list(data)} has rank {len(data)}."
        site.fail("tile.repeats", problem, "Give one count for each axis.")
    return [trackable_shape([size * count for size, count in zip(data, repeats, strict=True)])]


error("fill.value", ["ConstantOfShape"], "`value` has one element.", since=9)


def _constant_of_shape(site: Site) -> Shapes:
    value = site.attr("value")
    if value is not None and value.size != 1:
        site.fail("fill.value", f"value has {value.size} elements.", "Give value the shape [1].")
    return [read_sizes(site, 0)]


def _random(site: Site) -> Shapes:
    check_dtype_attribute(site)
    return [as_sizes(site, "shape", site.attr("shape"))]


def _shape(site: Site) -> Shapes:
    data = site.shape(0)
    return [(unknown() if data is None else len(data[site.attr("start", 0) : site.attr("end")]),)]


error("range.scalar", ["Range"], "`start`, `limit` and `delta` are scalars.", since=11)
warning("range.vector", ["Range"], "No vector of one element stands for a scalar.", since=11)
error("range.delta", ["Range"], "`delta` is not 0.", since=11)


def _range(site: Site) -> Shapes:
    start, limit, delta = (_read_bound(site, index) for index in range(3))
    if delta == 0:
        site.fail("range.delta", "delta is 0.", "Give a positive or a negative step.")
    if start is None or limit is None or not isinstance(delta, int | float):
        return [unknowns(1)]
    if isinstance(delta, float):
        return [trackable_shape([_float_count(start, limit, delta)])]
    span = clamped(start - limit if delta < 0 else limit if start == 0 else limit - start)
    return [trackable_shape([span if abs(delta) == 1 else (span + abs(delta) - 1) // abs(delta)])]


def _read_bound(site: Site, index: int) -> Any:
    shape = site.shape(index)
    if not shape or len(shape) > 1 or differ(shape[0], 1):
        return read_scalar(site, "range.scalar", index)
    # No error, since ONNX's own function body of AffineGrid passes such a vector.
    problem = f"{described(site, index)} is not a scalar, which onnxruntime refuses once it knows the value."
    site.warn("range.vector", problem, f"Squeeze {site.name(index)}.")
    return (site.contents(index) or (None,))[0]


def _float_count(start: float, limit: float, delta: float) -> Size:
    """The length of a Range, unless it depends on the precision in which an implementation computes it."""
    with np.errstate(all="ignore"):
        spans = limit - start, float(np.float32(limit) - np.float32(start))
        steps = [spans[0] / delta, spans[1] / delta, float(np.float32(spans[1]) / np.float32(delta))]
    counts = {max(math.ceil(count), 0) if math.isfinite(count) else unknown() for count in steps}
    return counts.pop() if len(counts) == 1 else unknown()


error("onehot.depth", ["OneHot"], "`depth` has one element, which is not negative.", since=9)
error("onehot.values", ["OneHot"], "`values` has the shape [2].", since=9)
error("onehot.axis", ["OneHot"], "`axis` is an axis of the output.", since=9)
error("onehot.indices", ["OneHot"], "Constant `indices` are not negative.", since=9, until=10)
warning("onehot.runtime", ["OneHot"], "`indices` is no scalar, and `depth` is not 0.", since=9)


def _one_hot(site: Site) -> Shapes:
    indices, shape = site.shape(0), site.shape(1)
    if shape and (len(shape) > 1 or differ(shape[0], 1)):
        site.fail("onehot.depth", f"{described(site, 1)} is not one number.", "Give depth a scalar.")
    check_shape(site, "onehot.values", 2, [2], "must hold the off value and the on value")
    (depth,) = site.contents(1) or (None,)
    if isinstance(depth, float):
        depth = int(depth) if math.isfinite(depth) else None
    if isinstance(depth, int) and depth < 0:
        site.fail("onehot.depth", f"depth is {depth}.", "Give the number of classes.")
    if site.opset < 11 and (lowest := min(site.numbers(0) or [0])) < 0:
        site.fail("onehot.indices", f"indices holds {lowest}.", "Use opset 11 or later to count from the back.")
    if depth == 0 or indices == ():
        problem = f"onnxruntime refuses {'a depth of 0' if depth == 0 else 'a scalar for indices'}."
        site.warn("onehot.runtime", problem, "Give at least one class." if depth == 0 else "Give indices one axis.")
    if indices is None:
        return [None]
    (axis,) = check_axes(site, "onehot.axis", "axis", [site.attr("axis")], len(indices) + 1)
    return [trackable_shape((*indices[:axis], unknown() if depth is None else depth, *indices[axis:]))]


error("eyelike.rank", ["EyeLike"], "`input` is a matrix.", since=9)


def _eye_like(site: Site) -> Shapes:
    check_dtype_attribute(site)
    return [read_shape(site, "eyelike.rank", 0, "rows", "columns")]


error("multinomial.shapes", ["Multinomial"], "`input` is a matrix, and `sample_size` is positive.", since=7)


def _multinomial(site: Site) -> Shapes:
    check_dtype_attribute(site)
    check_positive(site, "multinomial.shapes", "sample_size")
    batch, _ = read_shape(site, "multinomial.shapes", 0, "batch_size", "class_size")
    return [(batch, site.attr("sample_size"))]


CHECKS: dict[str, OpCheck] = {
    "Expand": _expand,
    "Tile": _tile,
    "ConstantOfShape": _constant_of_shape,
    "RandomNormal": _random,
    "RandomUniform": _random,
    "Shape": _shape,
    "Range": _range,
    "OneHot": _one_hot,
    "EyeLike": _eye_like,
    "Multinomial": _multinomial,
}
