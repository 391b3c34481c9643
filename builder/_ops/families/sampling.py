"""Ops that sample an image at computed positions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from attrs import evolve

from builder._ir.array import core
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.literals import lift
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import element, first_int
from builder._ops.decompositions import decompose, decomposition
from builder._ops.families.interpolation import Tap, clamp, corners, cubic_taps, interpolate, linear_taps
from builder._ops.gradients import REMARKS
from builder._ops.scatter_add import add_at
from builder._ops.versions import Rewritten, Unsupported, down_from, emit_at, up_to
from verify._exports import is_float, read_windows

_FAR = 2.0**30  # beyond any image. An infinite offset would give weights of NaN.
_NEW_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_OLD_MODES = {new: old for old, new in _NEW_MODES.items()}


# Decompositions


def _in_wide_floats(compute: Callable[[Node], Value]) -> Callable[[Node], Value]:
    """Computes in float32 or wider: positions need the digits, and onnxruntime cannot scatter float16 sums."""

    def decomposed(node: Node) -> Value:
        inputs = tuple(None if x is None else widened(x) for x in node.inputs)
        return compute(evolve(node, inputs=inputs)).astype(node.y.dtype)

    return decomposed


REMARKS["GridSample"] = "For X and grid. The mode nearest gives zero for grid."


@decomposition("GridSample")
@_in_wide_floats
def _grid_sample(node: Node) -> Value:
    x, grid = node.operands
    if not is_float(x.dtype):
        raise Unsupported(f"X is {x._type.label}. Cast it to a float.")
    batch, _, *sizes = core.dims(x)
    rank = len(sizes)
    # The grid lists the last axis first.
    taps = [_grid_taps(node, grid[..., rank - 1 - axis], size) for axis, size in enumerate(sizes)]
    images = core.arange(x._graph, batch).unsqueeze(list(range(1, rank + 1)))
    sampled = interpolate(x, images, taps, zeros=node.attr("padding_mode") == "zeros")
    return sampled.transpose(0, rank + 1, *range(1, rank + 1))


def _grid_taps(node: Node, unit: Value, size: Any) -> list[Tap]:
    """Nearest rounds the position, so these formulas keep onnxruntime's order of operations."""
    aligned, padding = bool(node.attr("align_corners")), node.attr("padding_mode")
    position = (unit + 1) / 2 * (size - 1) if aligned else ((unit + 1) * size - 1) / 2

    def fold(place: Value) -> Value:
        return _reflect(place, size, aligned) if padding == "reflection" else place

    if node.attr("mode") == "nearest":
        return [Tap(fold(position.round()), core.full(unit._graph, [1], 1, unit.dtype))]
    if node.attr("mode") in ("cubic", "bicubic"):
        return [Tap(fold(pixel), weight) for pixel, weight in cubic_taps(position)]
    # Folding the position instead of the taps gives the same values, and PyTorch's slopes at kinks.
    return linear_taps(position if padding == "zeros" else clamp(fold(position), size - 1))


def _reflect(position: Value, size: Any, aligned: bool) -> Value:
    """Mirrors at the centres of the outer pixels if `aligned`, and else at their edges."""
    edge = 0.0 if aligned else -0.5
    span = op("Max", lift(position._graph, size - aligned, position.dtype), 1)
    distance = abs(position - edge)
    distance = distance - (distance / (2 * span)).floor() * (2 * span)
    return where(distance < span, distance, 2 * span - distance) + edge


REMARKS["AffineGrid"] = "Refused for align_corners along an axis of size 1, on which implementations disagree."


@decomposition("AffineGrid")
@_in_wide_floats
def _affine_grid(node: Node) -> Value:
    theta, size = node.operands
    rank = first_int(core.dims(theta)[1], core.dims(theta)[2] - 1, core.dims(size)[0] - 2)
    if rank is None:
        raise Unsupported("Neither theta nor size tells whether the grid is 2-D or 3-D. Give size a fixed length.")
    columns = [theta[:, :, column].unsqueeze(list(range(1, rank + 1))) for column in range(rank + 1)]
    grid = columns.pop()
    for axis, column in enumerate(reversed(columns)):
        line = _unit_line(theta, element(size, 2 + axis), bool(node.attr("align_corners")))
        grid = grid + column * line.unsqueeze(list(range(1, rank - axis + 1)))
    return grid


def _unit_line(like: Value, count: Any, aligned: bool) -> Value:
    """The centres of `count` pixels, between -1 and 1."""
    if aligned and isinstance(count, int) and count == 1:
        raise Unsupported("Implementations disagree on align_corners along an axis of size 1. Set align_corners=0.")
    steps = core.arange(like._graph, count).astype(like.dtype)
    count = lift(like._graph, count).astype(steps.dtype)
    # Counted from the end, a lone aligned pixel lies at 1, as in onnxruntime.
    line: Value = 1 - 2 * (count - 1 - steps) / op("Max", count - 1, 1) if aligned else (2 * steps + 1) / count - 1
    return line


@decomposition("DeformConv")
@_in_wide_floats
def _deform_conv(node: Node) -> Value:
    """Samples each tap of each window, and multiplies these columns by the filters."""
    (x, w, offset, *_), bias, mask = node.operands, node.input(3), node.input(4)
    (batch, channels, *sizes), (filters, _, *kernel), counts = core.dims(x), core.dims(w), core.dims(offset)[2:]
    group, parts, rank = node.attr("group"), node.attr("offset_group"), len(sizes)
    taps, spots = math.prod(kernel), math.prod(counts)
    # Each offset group is an image of its own.
    shifts = op("Min", op("Max", offset, -_FAR), _FAR).reshape(batch * parts, taps, rank, spots)
    windows = read_windows(node.attr, kernel)
    along = []
    for axis, window in enumerate(windows):
        within = _coordinate(x, kernel, axis).unsqueeze(1) * window.dilation
        regular = within + _coordinate(x, counts, axis) * window.stride - window.begin
        along.append(linear_taps(shifts[:, :, axis] + regular.astype(shifts.dtype)))
    images = core.arange(x._graph, batch * parts).unsqueeze([1, 2])
    columns = interpolate(x.reshape(batch * parts, channels // parts, *sizes), images, along, zeros=True)
    if mask is not None:
        columns = columns * mask.reshape(batch * parts, taps, spots, 1)
    depth = channels // group * taps
    y = w.reshape(group, filters // group, depth) @ columns.transpose(0, 3, 1, 2).reshape(batch, group, depth, spots)
    y = y.reshape(batch, filters, *counts)
    return y if bias is None else y + bias.unsqueeze(list(range(1, rank + 1)))


def _coordinate(like: Value, sizes: core.Dims, axis: int) -> Value:
    """The index along `axis` of each element of a flattened array."""
    flat = core.arange(like._graph, math.prod(sizes))
    return op("Mod", op("Div", flat, math.prod(sizes[axis + 1 :])), sizes[axis])


REMARKS["RoiAlign"] = (
    "For X and rois. The mode max takes the largest weighted corner, as onnxruntime and onnx's reference do."
)


@decomposition("RoiAlign")
@_in_wide_floats
def _roi_align(node: Node) -> Value:
    """Regions differ in their samples per bin. All samples form one list, so no region is padded to the largest."""
    x, rois, images = node.operands
    bins = [node.attr("output_height"), node.attr("output_width")]
    starts, steps, counts = _bins(node, rois, bins)
    is_real = (counts > 0).all(1).astype(x.dtype).unsqueeze([1, 2, 3])
    counts = op("Max", counts, 1)
    totals = counts.prod(1).astype("int64")
    slots = op("Range", 0, op("Concat", totals, [1], axis=0).max(), 1)
    region, slot = op("NonZero", slots < totals.unsqueeze(1))
    across = counts[:, 1].astype("int64")[region]

    taps = []
    for axis, within in enumerate([op("Div", slot, across), slot % across]):
        start, step, count = (each[:, axis][region].unsqueeze(1) for each in (starts, steps, counts))
        first = start + np.arange(bins[axis], dtype=step.dtype) * step
        position = first + (within.astype(step.dtype).unsqueeze(1) + 0.5) * step / count
        taps.append(_region_taps(position.unsqueeze(2 - axis), core.dims(x)[2 + axis]))
    owners = images[region].unsqueeze([1, 2])

    if node.attr("mode") == "avg":
        sums = add_at(interpolate(x, owners, taps, zeros=False), region, 0, core.dims(rois)[0])
        pooled = sums / totals.astype(x.dtype).unsqueeze([1, 2, 3])
    else:
        # Both onnxruntime and onnx's reference take the largest weighted corner, not the largest sample.
        largest = op("Max", *corners(x, owners, taps, zeros=False))
        pooled = largest[(totals.cumsum(0) - totals).unsqueeze(1) + slots % totals.unsqueeze(1)].max(1)
    return (pooled * is_real).transpose(0, 3, 1, 2)


def _bins(node: Node, rois: Value, bins: list[int]) -> tuple[Value, Value, Value]:
    """Where each region starts, the size of its bins, and their number of samples. Each is [regions, (y, x)]."""
    shifted = node.attr("coordinate_transformation_mode") == "half_pixel"
    box = rois * float(np.float32(node.attr("spatial_scale"))) - (0.5 if shifted else 0.0)
    starts, extents = box[:, [1, 0]], box[:, [3, 2]] - box[:, [1, 0]]
    steps = (extents if shifted else op("Max", extents, 1)) / np.array(bins, box.dtype)
    ratio = node.attr("sampling_ratio")
    return starts, steps, core.full_like(steps, ratio) if ratio > 0 else steps.ceil()


def _region_taps(position: Value, size: Any) -> list[Tap]:
    """The edge's pixels reach one pixel beyond it. Further out lie zeros."""
    inside = ((position >= -1) & (position <= size)).astype(position.dtype)
    return [Tap(pixel, weight * inside) for pixel, weight in linear_taps(clamp(position, size - 1))]


# Versions


@up_to(20, "GridSample")
def name_modes_for_any_rank(node: Node) -> Rewritten:
    return emit_at(20, node, node.inputs, mode=_NEW_MODES.get(node.attr("mode"), node.attr("mode")))


@down_from(20, "GridSample")
def name_modes_for_images(node: Node) -> Rewritten:
    ranks = {value.ndim for value in node.operands if value.shape is not None}
    if not ranks:
        raise Unsupported("The rank of X is unknown.")
    if ranks != {4}:
        return decompose(node)
    return emit_at(19, node, node.inputs, mode=_OLD_MODES.get(node.attr("mode"), node.attr("mode")))


@up_to(16, "RoiAlign")
def state_the_unshifted_mode(node: Node) -> Rewritten:
    return emit_at(16, node, node.inputs, coordinate_transformation_mode="output_half_pixel")


@down_from(16, "RoiAlign")
def imply_the_unshifted_mode(node: Node) -> Rewritten:
    """Shifting the rois would not do for half_pixel: version 10 also widens those below one pixel."""
    if node.attr("coordinate_transformation_mode") == "half_pixel":
        return decompose(node)
    return emit_at(15, node, node.inputs, coordinate_transformation_mode=None)
