"""Ops that join or cut tensors along an axis."""

from verify._bounds import slice_length
from verify._catalogue import error, warning
from verify._rules.common import (
    OpCheck,
    Shapes,
    check_axes,
    check_axis,
    described,
    most_specific,
    replaced,
    trackable_shape,
)
from verify._rules.settings import as_sizes, is_given, read_list
from verify._site import Site
from verify._sizes import Shape, Size, differ, exact_quotient, unknown, unknowns

error("concat.axis", ["Concat"], "`axis` is an axis of the inputs.")
error("concat.shapes", ["Concat"], "The inputs have one rank, and equal sizes on all axes but `axis`.")


def _concat(site: Site) -> Shapes:
    shapes = [shape for index in range(len(site.inputs)) if (shape := site.shape(index)) is not None]
    if not shapes:
        return [None]
    result = shapes[0]
    (axis,) = check_axes(site, "concat.axis", "axis", [site.attr("axis", 1)], len(result))
    for shape in shapes[1:]:
        others = (other for other in range(len(result)) if other != axis)
        if len(shape) != len(result) or any(differ(result[other], shape[other]) for other in others):
            first = replaced(result, axis, shapes[0][axis])
            problem = f"The inputs {list(first)} and {list(shape)} do not join along axis {axis}."
            site.fail("concat.shapes", problem, "Give them the same rank, and equal sizes on the other axes.")
        result = replaced(tuple(map(most_specific, result, shape)), axis, result[axis] + shape[axis])
    return [trackable_shape(result) if len(shapes) == len(site.inputs) else replaced(result, axis, unknown())]


error("split.axis", ["Split"], "`axis` is an axis of `input`.")
error(
    "split.count",
    ["Split"],
    "`split` has a size for each output, and `num_outputs` is their number. From opset 18 just one of them is given.",
)
error(
    "split.sizes",
    ["Split"],
    "The sizes in `split` add up to that of the axis. Without it the parts are equal, but from opset 18 the last may "
    "be smaller.",
)


def _split(site: Site) -> Shapes:
    data, count, given = site.shape(0), site.outputs, is_given(site, "split", 1)
    _check_num_outputs(site, given)
    # In version 1 the input has the dtype of the data, so it holds floats.
    floats = site.schema.version == 1 and site.input(1)
    sizes = None if floats else as_sizes(site, "split", read_list(site, "split", 1))
    if sizes is not None and len(sizes) != count:
        problem = f"split has {len(sizes)} sizes, but the node has {count} outputs."
        site.fail("split.count", problem, f"Give one size for each output, or ask for outputs={len(sizes)}.")
    axis = check_axis(site, "split.axis")
    if data is None or axis is None:
        return [None] * count
    if sizes is None:
        sizes = unknowns(count) if given else _equal_parts(site, axis, data[axis])
    elif differ(total := sum(sizes), data[axis]):
        problem = f"split {list(sizes)} adds up to {total}, but axis {axis} of input {list(data)} has {data[axis]}."
        site.fail("split.sizes", problem, f"Give sizes that add up to {data[axis]}.")
    return [replaced(data, axis, size) for size in sizes]


def _check_num_outputs(site: Site, has_split: bool) -> None:
    stated = site.attr("num_outputs")
    if site.opset >= 18 and has_split == (stated is not None):
        if has_split:
            site.fail("split.count", "Both split and num_outputs are given.", "Leave one of them out.")
        site.fail("split.count", "Neither split nor num_outputs is given.", f"Set num_outputs={site.outputs}.")
    if stated not in (None, site.outputs):
        problem = f"num_outputs is {stated}, but the node has {site.outputs} outputs."
        site.fail("split.count", problem, "Make the two equal.")


def _equal_parts(site: Site, axis: int, size: Size) -> Shape:
    count = site.outputs
    if (each := exact_quotient(size, count)) is not None:
        return (each,) * count
    problem = f"Axis {axis} of {described(site, 0)} has {size} elements"
    if site.opset < 18:
        if isinstance(size, int):
            fix = "Give the sizes in split, or use num_outputs at opset 18 or later."
            site.fail("split.sizes", f"{problem}, which do not make {count} equal parts.", fix)
        return (size // count,) * count
    each = (size + count - 1) // count
    last = size - each * (count - 1)
    if isinstance(last, int) and last < 0:
        problem += f", but num_outputs={count} takes {count - 1} parts of {each} before the last."
        site.fail("split.sizes", problem, "Give the sizes in split.")
    return (*[each] * (count - 1), last)


error("slice.lengths", ["Slice"], "`starts`, `ends`, `axes` and `steps` have the same length.")
error("slice.axes", ["Slice"], "`axes` names axes of `data`, each once.")
error("slice.steps", ["Slice"], "No step is 0.", since=10)
warning("slice.runtime", ["Slice"], "`data` is no scalar, and no backward slice ends at the largest int32 or int64.")


def _slice(site: Site) -> Shapes:
    names = ("starts", "ends", "axes", "steps")
    lists = {name: read_list(site, name, index) for index, name in enumerate(names, 1) if is_given(site, name, index)}
    lengths = {name: len(values) for name, values in lists.items() if values is not None}
    if len(set(lengths.values())) > 1:
        problem = f"{', '.join(lengths)} have the lengths {', '.join(map(str, lengths.values()))}."
        site.fail("slice.lengths", problem, "Give each one value for every sliced axis.")
    if 0 in (steps := lists.get("steps") or ()):
        site.fail("slice.steps", f"steps is {list(steps)}.", "Give positive or negative steps, not 0.")
    data, count = site.shape(0), max(lengths.values(), default=None)
    if data is None:
        return [None]
    axes = lists.get("axes", None if count is None else range(count))
    if count is None or axes is None or not all(isinstance(axis, int) for axis in axes):
        return [unknowns(len(data))]
    positive = check_axes(site, "slice.axes", "axes" if "axes" in lists else "starts", axes, len(data))
    if not data:
        site.warn("slice.runtime", "data is a scalar, which onnxruntime cannot slice.", "Leave this node out.")
    bounds = [lists.get(name, (1,) * count) or (None,) * count for name in ("starts", "ends", "steps")]
    result = list(data)
    for axis, start, end, step in zip(positive, *bounds, strict=True):
        if end in (2**31 - 1, 2**63 - 1) and isinstance(step, int) and step < 0:
            problem = f"ends holds {end} for a step of {step}. onnxruntime slices to the front, and the spec nothing."
            site.warn("slice.runtime", problem, f"End at {-(2**31)} to slice to the front.")
            end = None
        result[axis] = unknown() if None in (start, end, step) else slice_length(data[axis], start, end, step)
    return [trackable_shape(result)]


CHECKS: dict[str, OpCheck] = {"Concat": _concat, "Split": _split, "Slice": _slice}
