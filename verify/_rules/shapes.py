"""Ops that give the same elements another shape."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from verify._bounds import at_most
from verify._catalogue import error, warning
from verify._rules.common import OpCheck, Shapes, check_axes, check_positive, read_shape, trackable_shape
from verify._rules.settings import check_choices, check_flags, is_given, read_list
from verify._site import Site
from verify._sizes import Shape, Size, differ, product, unknown, unknowns

error(
    "reshape.shape",
    ["Reshape"],
    "`shape` has at most one -1, and no size below it. A 0 copies an axis that exists. No axis beside a -1 is empty.",
)
error("reshape.size", ["Reshape"], "`shape` holds as many elements as `data`.")


def _reshape(site: Site) -> Shapes:
    data, wanted = site.shape(0), read_list(site, "shape", 1)
    if wanted is None:
        return [None]
    if wanted.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in wanted):
        site.fail("reshape.shape", f"shape is {list(wanted)}.", "Give sizes of 0 or more, and at most one -1.")
    if not check_flags(site, "allowzero"):
        return [unknowns(len(wanted))]
    # A symbolic size that is never positive can only be a 0 or a -1, which stand for other sizes.
    sizes = [unknown() if size is None or (size != 0 and at_most(size, 0)) else size for size in wanted]
    for axis, size in enumerate(wanted):
        if size == 0 and not site.attr("allowzero"):
            if data is not None and axis >= len(data):
                problem = f"The 0 in shape {list(wanted)} copies axis {axis}, which data {list(data)} lacks."
                site.fail("reshape.shape", problem, "Write the size out, or set allowzero=1 for an empty axis.")
            sizes[axis] = unknown() if data is None else data[axis]
    if -1 in wanted:
        if 0 in sizes:
            problem = f"shape {list(wanted)} has a -1 beside an empty axis, so any size would fit."
            site.fail("reshape.shape", problem, "Write the size out.")
        axis = wanted.index(-1)
        if data is not None:
            have, used = _uncommon_factors(data, sizes[:axis] + sizes[axis + 1 :])
            sizes[axis] = have // used
    if data is not None:
        _check_count(site, data, sizes, wanted)
    return [trackable_shape(sizes)]


def _uncommon_factors(a: Sequence[Size], b: Sequence[Size]) -> tuple[Size, Size]:
    left, right = Counter(a), Counter(b)
    return product((left - right).elements()), product((right - left).elements())


def _check_count(site: Site, data: Shape, sizes: list[Size], wanted: tuple[Any, ...]) -> None:
    have = product(data)
    # [N, 4] fills [N, 3] only if N is 0, which is never what was meant.
    if have != product(sizes) and (differ(have, product(sizes)) or differ(*_uncommon_factors(data, sizes))):
        site.fail(
            "reshape.size",
            f"data {list(data)} has {have} elements, which do not fill shape {list(wanted)}.",
            f"Choose sizes whose product is {have}.",
        )


error("transpose.perm", ["Transpose"], "`perm` names each axis of `data` once, counting from 0.")


def _transpose(site: Site) -> Shapes:
    data, order = site.shape(0), site.attr("perm")
    if order is None:
        return [data and data[::-1]]
    data = unknowns(len(order)) if data is None else data
    if sorted(order) != list(range(len(data))):
        problem = f"perm {list(order)} does not order the {len(data)} axes of data {list(data)}."
        site.fail("transpose.perm", problem, f"Name each axis from 0 to {len(data) - 1} once.")
    return [tuple(data[axis] for axis in order)]


error("flatten.axis", ["Flatten"], "`axis` is at most the rank. From opset 11 it may count from the back.")


def _flatten(site: Site) -> Shapes:
    data, axis = site.shape(0), site.attr("axis")
    if data is None:
        return [unknowns(2)]
    lowest = -len(data) if site.opset >= 11 else 0
    if not lowest <= axis <= len(data):
        problem = f"axis is {axis}, but input {list(data)} has rank {len(data)}."
        site.fail("flatten.axis", problem, f"Choose from {lowest} to {len(data)}.")
    return [trackable_shape((product(data[:axis]), product(data[axis:])))]


error("squeeze.axes", ["Squeeze"], "`axes` names axes of `data`. Before opset 11 none is negative.")
error("squeeze.size", ["Squeeze"], "Each axis in `axes` has the size 1.")
warning("squeeze.ambiguous", ["Squeeze"], "`axes` is not empty, and names no axis twice.")


def _squeeze(site: Site) -> Shapes:
    data, axes = site.shape(0), read_list(site, "axes", 1)
    _check_counted_from_front(site, "squeeze.axes")
    if data is None:
        return [None]
    fixed = all(isinstance(size, int) for size in data)
    if not is_given(site, "axes", 1):
        return [tuple(size for size in data if size != 1) if fixed else None]
    if axes == () and (1 in data or not fixed):
        problem = "axes is empty. onnxruntime then drops every axis of size 1, and other implementations none."
        site.warn("squeeze.ambiguous", problem, "Name the axes, or leave axes out to drop them all.")
        return [None]
    if axes is None or not _are_numbers(axes):
        return [unknowns(len(data) - len(axes)) if axes and len(axes) <= len(data) else None]
    dropped = {check_axes(site, "squeeze.axes", "axes", [axis], len(data))[0] for axis in axes}
    if len(dropped) < len(axes):
        problem = f"axes {list(axes)} names an axis twice, which only some implementations accept."
        site.warn("squeeze.ambiguous", problem, "Name each axis once.")
    for axis in sorted(dropped):
        if differ(data[axis], 1):
            problem = f"axes names axis {axis} of data {list(data)}, whose size is {data[axis]}."
            site.fail("squeeze.size", problem, "Name only axes of size 1.")
    return [tuple(size for axis, size in enumerate(data) if axis not in dropped)]


error("unsqueeze.axes", ["Unsqueeze"], "`axes` names axes of the output, each once. Before opset 11 none is negative.")


def _unsqueeze(site: Site) -> Shapes:
    _check_counted_from_front(site, "unsqueeze.axes")
    # Every implementation takes a scalar for one axis, and ONNX's own function bodies pass one.
    axes = (site.contents(1) or (None,)) if site.shape(1) == () else read_list(site, "axes", 1)
    data = site.shape(0)
    if data is None or axes is None:
        return [None]
    rank = len(data) + len(axes)
    if not _are_numbers(axes):
        return [unknowns(rank)]
    added, kept = set(check_axes(site, "unsqueeze.axes", "axes", axes, rank)), iter(data)
    return [tuple(1 if axis in added else next(kept) for axis in range(rank))]


def _are_numbers(axes: Sequence[Any]) -> bool:
    return all(isinstance(axis, int) for axis in axes)


def _check_counted_from_front(site: Site, rule: str) -> None:
    if site.opset < 11 and min(site.attr("axes") or [0]) < 0:
        problem = f"axes is {list(site.attr('axes'))}, but opset {site.opset} has no negative axes."
        site.fail(rule, problem, "Count from the front, or use opset 11 or later.")


_BLOCKS = ["DepthToSpace", "SpaceToDepth"]

error("blocks.rank", _BLOCKS, "`input` has the axes [N, C, H, W].")
error(
    "blocks.size",
    _BLOCKS,
    "`blocksize` is positive. Its square divides the channels in DepthToSpace, and it divides the height and the width "
    "in SpaceToDepth.",
)


def _move_blocks(site: Site) -> Shapes:
    check_choices(site)
    check_positive(site, "blocks.size", "blocksize")
    batch, channels, height, width = data = read_shape(site, "blocks.rank", 0, "N", "C", "H", "W")
    block = site.attr("blocksize")

    def divided(size: Size, name: str, divisor: int) -> Size:
        if isinstance(size, int) and size % divisor:
            problem = (
                f"The {name} of input {list(data)} is {size}, but blocksize={block} needs a multiple of {divisor}."
            )
            site.fail("blocks.size", problem, "Change blocksize, or pad input.")
        return size // divisor

    if site.op == "DepthToSpace":
        return [trackable_shape((batch, divided(channels, "depth", block**2), height * block, width * block))]
    return [
        trackable_shape((batch, channels * block**2, divided(height, "height", block), divided(width, "width", block)))
    ]


CHECKS: dict[str, OpCheck] = {
    "Reshape": _reshape,
    "Transpose": _transpose,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    **dict.fromkeys(_BLOCKS, _move_blocks),
}
