"""Ops that read or write at indices."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np

from verify._catalogue import error, warning
from verify._rules.common import (
    OpCheck,
    Shapes,
    check_axis,
    check_rank,
    check_shape,
    check_within,
    described,
    read_shape,
    replaced,
    same_shape,
)
from verify._rules.settings import check_choices
from verify._site import Site
from verify._sizes import Shape, differ, unknown

_ELEMENTS = ["GatherElements", "Scatter", "ScatterElements"]
_TUPLES = ["GatherND", "ScatterND"]

error("index.axis", ["Gather", *_ELEMENTS, "Compress"], "`axis` is an axis of the data.")
error("index.range", ["Gather", *_ELEMENTS, *_TUPLES], "Constant `indices` lie within their axes.")


def _check_indices(site: Site, data: Shape, axes: Sequence[int]) -> None:
    """The indices address `axes` in turn."""
    for index, axis in zip(site.contents(1) or (), cycle(axes)):
        size = data[axis]
        if isinstance(index, int) and isinstance(size, int) and not -size <= index < size:
            problem = f"indices holds {index}, but axis {axis} of data {list(data)} has {size} elements."
            fix = f"Use indices from {-size} to {size - 1}." if size else "An empty axis takes no index."
            site.fail("index.range", problem, fix)


def _gather(site: Site) -> Shapes:
    data, indices, axis = site.shape(0), site.shape(1), check_axis(site, "index.axis")
    if data is None or axis is None or indices is None:
        return [None]
    _check_indices(site, data, [axis])
    return [replaced(data, axis, *indices)]


error("index.shape", _ELEMENTS, "`indices` has the rank of `data`, and is no larger on any axis but `axis`.", since=9)


def _check_elements(site: Site) -> int | None:
    data, indices, axis = site.shape(0), site.shape(1), check_axis(site, "index.axis")
    if data is None or axis is None or indices is None:
        return None
    if len(indices) != len(data):
        problem = f"indices {list(indices)} has rank {len(indices)}, but data {list(data)} has rank {len(data)}."
        site.fail("index.shape", problem, "Give them the same rank.")
    for other, (own, full) in enumerate(zip(indices, data, strict=True)):
        if other != axis and isinstance(own, int) and isinstance(full, int) and own > full:
            problem = f"indices {list(indices)} is larger than data {list(data)} on axis {other}."
            site.fail("index.shape", problem, f"Only axis {axis} may be larger. Expand data first.")
    _check_indices(site, data, [axis])
    return axis


def _gather_elements(site: Site) -> Shapes:
    _check_elements(site)
    data, indices = site.shape(0), site.shape(1)
    return [data and tuple(unknown() for _ in data) if indices is None else indices]


_SCATTERS = ["Scatter", "ScatterElements", "ScatterND"]

error("scatter.updates", _SCATTERS, "`updates` has the shape of what `indices` addresses.", since=9)
warning("scatter.repeats", _SCATTERS, "Without a reduction, constant `indices` address no place twice.", since=9)


def _scatter_elements(site: Site) -> Shapes:
    check_choices(site)
    axis, data, indices = _check_elements(site), site.shape(0), site.shape(1)
    if indices is not None:
        check_shape(site, "scatter.updates", 2, indices, f"must match indices {list(indices)}")
    if axis is not None and data and indices and (numbers := _overwriting(site)):
        places = np.indices([size for size in indices if isinstance(size, int)]).reshape(len(indices), -1)
        places[axis] = numbers
        _check_distinct(site, data, places.T.tolist())
    return same_shape(site)


def _overwriting(site: Site) -> tuple[int, ...] | None:
    return site.numbers(1) if site.attr("reduction", "none") == "none" else None


def _check_distinct(site: Site, data: Shape, places: Sequence[Sequence[int]]) -> None:
    seen = set()
    for place in places:
        key = tuple(index + size if index < 0 else index for index, size in zip(place, data, strict=False))
        if key in seen:
            problem = f"indices addresses {list(key)} twice, so the result depends on the order of the updates."
            site.warn("scatter.repeats", problem, "Name each place once, or set a reduction (opset 16 or later).")
        seen.add(key)


error(
    "index.tuples",
    _TUPLES,
    "Neither `data` nor `indices` is a scalar. The last axis of `indices` is no longer than `data` has axes to index, "
    "and in GatherND not empty.",
    since=11,
)
error("index.batch", ["GatherND"], "`batch_dims` is below both ranks, and the batch axes have equal sizes.", since=12)


def _addressed(site: Site) -> Shape | None:
    """The shape of all the slices of `data` that the tuples in `indices` address."""
    check_rank(site, "index.tuples", 0, "that indices addresses", 1)
    check_rank(site, "index.tuples", 1, "[..., length of an index]", 1)
    data, indices, batch = site.shape(0), site.shape(1), site.attr("batch_dims", 0)
    if batch < 0 or any(batch >= len(shape) for shape in (data, indices) if shape):
        problem = f"batch_dims is {batch}, for {described(site, 0)} and {described(site, 1)}."
        site.fail("index.batch", problem, "Give batch_dims a value of 0 or more, and below both ranks.")
    if data is None or indices is None:
        return None
    if any(map(differ, data[:batch], indices[:batch])):
        problem = f"With batch_dims={batch}, data {list(data)} and indices {list(indices)} must start alike."
        site.fail("index.batch", problem, f"Start indices with the sizes {list(data[:batch])}.")
    length, fewest = indices[-1], int(site.op == "GatherND")
    if not isinstance(length, int):
        return None
    if not fewest <= length <= len(data) - batch:
        problem = f"indices {list(indices)} addresses {length} axes, but data {list(data)} has {len(data) - batch}"
        problem += f" after batch_dims={batch}." if batch else "."
        site.fail("index.tuples", problem, f"Give the last axis of indices a size from 1 to {len(data) - batch}.")
    _check_indices(site, data, range(batch, batch + length))
    return indices[:-1] + data[batch + length :]


def _scatter_tuples(site: Site) -> Shapes:
    check_choices(site)
    if (addressed := _addressed(site)) is not None:
        reason = f"{described(site, 1)} addresses {list(addressed)} of {described(site, 0)}"
        check_shape(site, "scatter.updates", 2, addressed, reason)
    data, indices = site.shape(0), site.shape(1)
    if data and indices and (numbers := _overwriting(site)) and isinstance(indices[-1], int):
        _check_distinct(site, data, np.reshape(numbers, (-1, indices[-1])).tolist())
    return same_shape(site)


error(
    "scatter.cache",
    ["TensorScatter"],
    "`axis` is not the batch axis. `update` is `past_cache`, cut on that axis, and fits at each of `write_indices`.",
    since=24,
)


def _tensor_scatter(site: Site) -> Shapes:
    check_choices(site)
    cache, axis = site.shape(0), check_axis(site, "scatter.cache")
    if cache is None or axis is None:
        return [None]
    if axis == 0:
        site.fail("scatter.cache", f"axis is the batch axis of {described(site, 0)}.", "Name the sequence axis.")
    update = site.shape(1)
    length = update[axis] if update and len(update) == len(cache) else unknown()
    check_shape(site, "scatter.cache", 1, replaced(cache, axis, length), f"goes into {described(site, 0)}")
    check_shape(site, "scatter.cache", 2, cache[:1], f"past_cache has {cache[0]} sequences")
    room, steps = cache[axis] - length, f"update has {length} steps, and past_cache {cache[axis]}"
    if isinstance(room, int) and room < 0:
        site.fail("scatter.cache", f"On axis {axis}, {steps}.", "Give past_cache more room.")
    check_within(site, "scatter.cache", 2, room if site.attr("mode") == "linear" else unknown(), steps)
    return same_shape(site)


error("compress.condition", ["Compress"], "`condition` has one axis, and `input` at least one.", since=9)


def _compress(site: Site) -> Shapes:
    read_shape(site, "compress.condition", 1, "length")
    check_rank(site, "compress.condition", 0, "to select along", 1)
    if "axis" not in site.attrs:
        return [(unknown(),)]
    data, axis = site.shape(0), check_axis(site, "index.axis")
    return [None if data is None or axis is None else replaced(data, axis, unknown())]


def _non_zero(site: Site) -> Shapes:
    data = site.shape(0)
    # For a scalar the spec has no row, and onnxruntime one.
    return [(len(data) if data else unknown(), unknown())]


CHECKS: dict[str, OpCheck] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": lambda site: [_addressed(site)],
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_tuples,
    "TensorScatter": _tensor_scatter,
    "Compress": _compress,
    "NonZero": _non_zero,
}
