"""Ops that work along axes: reductions, sorting, running totals and Softmax."""

from verify._catalogue import error, warning
from verify._rules.common import (
    OpCheck,
    Shapes,
    check_axes,
    check_axis,
    check_choice,
    check_shape,
    described,
    read_scalar,
    replaced,
    same_shape,
)
from verify._rules.settings import REDUCTIONS, check_flags, is_given, read_list
from verify._site import Site
from verify._sizes import product, unknown, unknowns

error("reduce.axes", REDUCTIONS, "`axes` names axes of `data`.")
warning("reduce.repeats", REDUCTIONS, "`axes` names no axis twice.")


def _reduce(site: Site) -> Shapes:
    data, keep = site.shape(0), site.attr("keepdims")
    axes = read_list(site, "axes", 1) if is_given(site, "axes", 1) else ()
    known = axes is not None and all(isinstance(axis, int) for axis in axes)
    reduced = set()
    if axes and known and data is not None:
        reduced = {check_axes(site, "reduce.axes", "axes", [axis], len(data))[0] for axis in axes}
        if len(reduced) < len(axes):
            problem = f"axes {list(axes)} names an axis twice, which only some implementations accept."
            site.warn("reduce.repeats", problem, "Name each axis once.")
    if not check_flags(site, "keepdims", "noop_with_empty_axes"):
        return [None]
    if axes == ():
        return [data if site.attr("noop_with_empty_axes") else data and (1,) * len(data) if keep else ()]
    if data is None:
        return [None]
    if known:
        return [tuple(1 if axis in reduced else size for axis, size in enumerate(data) if keep or axis not in reduced)]
    if keep:
        return [tuple(1 if size == 1 else unknown() for size in data)]
    return [unknowns(len(data) - len(axes)) if axes and len(axes) <= len(data) else None]


_ARG = ["ArgMax", "ArgMin"]

error("argmax.axis", _ARG, "`axis` is an axis of `data`.")
warning("argmax.empty", _ARG, "The axis has an element to choose.")


def _arg_extreme(site: Site) -> Shapes:
    data, axis = site.shape(0), check_axis(site, "argmax.axis")
    if not check_flags(site, "keepdims") or data is None or axis is None:
        return [None]
    if data[axis] == 0:
        problem = f"axis {axis} of data {list(data)} is empty, which onnxruntime refuses."
        site.warn("argmax.empty", problem, "Choose an axis with elements.")
    return [replaced(data, axis, 1) if site.attr("keepdims") else replaced(data, axis)]


error("topk.axis", ["TopK"], "`axis` is an axis of `X`.")
error("topk.k", ["TopK"], "`K` has the shape [1]. It is positive, and at most the size of the axis.")


def _top_k(site: Site) -> Shapes:
    check_flags(site, "largest", "sorted")
    check_shape(site, "topk.k", 1, [1], "must be a vector of one number")
    name, (k,) = ("k", [site.attr("k")]) if site.opset < 10 else ("K", site.contents(1) or [unknown()])
    data, axis = site.shape(0), check_axis(site, "topk.axis")
    if isinstance(k, int) and k < 1:
        site.fail("topk.k", f"{name} is {k}.", f"Give {name} a value above 0.")
    if data is None or axis is None:
        return [None, None]
    if isinstance(k, int) and isinstance(size := data[axis], int) and k > size:
        problem = f"{name} is {k}, but axis {axis} of X {list(data)} has {size} elements."
        site.fail("topk.k", problem, f"Ask for at most {size}.")
    return [replaced(data, axis, unknown() if k is None else k)] * 2


error("unique.settings", ["Unique"], "`axis` is an axis of `X`, and `sorted` is 0 or 1.", since=11)


def _unique(site: Site) -> Shapes:
    check_choice(site, "unique.settings", "sorted", [0, 1])
    data, count = site.shape(0), unknown()
    if "axis" not in site.attrs:
        values, length = (count,), unknown() if data is None else product(data)
        return [values, (count,), (length,), (count,)][: site.outputs]
    axis = check_axis(site, "unique.settings")
    if data is None or axis is None:
        return [None, (count,), unknowns(1), (count,)][: site.outputs]
    return [replaced(data, axis, count), (count,), (data[axis],), (count,)][: site.outputs]


_SOFTMAXES = ["Softmax", "LogSoftmax", "Hardmax"]

error("softmax.axis", _SOFTMAXES, "`axis` is an axis of `input`. It is 1 by default before opset 13, and then -1.")


def _softmax(site: Site) -> Shapes:
    data = site.shape(0)
    if site.opset < 11 and data is not None and site.attr("axis") == len(data):
        problem = f"axis is {len(data)}, the rank of {described(site, 0)}, which onnxruntime refuses."
        site.warn("softmax.runtime", problem, f"Choose an axis below {len(data)}.")
    else:
        check_axis(site, "softmax.axis")
    return same_shape(site)


warning("softmax.runtime", _SOFTMAXES, "`axis` is below the rank, though version 1 does not demand it.", until=10)
error(
    "cumulative.axis", ["CumSum", "CumProd", "LogCumSumExp"], "`axis` is a scalar, and an axis of the data.", since=11
)
warning("cumulative.vector", ["CumSum"], "No vector of one element stands for `axis`.", since=11)


def _cumulative(site: Site) -> Shapes:
    check_flags(site, "exclusive", "reverse")
    if site.op == "CumSum" and site.shape(1) == (1,):
        # No error, since PyTorch's exporters write such a vector, and onnxruntime takes it.
        problem = f"{described(site, 1)} is not a scalar, which onnx's reference refuses."
        site.warn("cumulative.vector", problem, "Squeeze axis.")
        (axis,) = site.contents(1) or (None,)
    else:
        axis = site.attr("axis", read_scalar(site, "cumulative.axis", 1))
    data = site.shape(0)
    if data is not None and isinstance(axis, int):
        check_axes(site, "cumulative.axis", "axis", [axis], len(data))
    return same_shape(site)


CHECKS: dict[str, OpCheck] = {
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(_ARG, _arg_extreme),
    **dict.fromkeys(_SOFTMAXES, _softmax),
    **dict.fromkeys(["CumSum", "CumProd", "LogCumSumExp"], _cumulative),
    "TopK": _top_k,
    "Unique": _unique,
}
