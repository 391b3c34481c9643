"""The normalizations."""

from verify._catalogue import error, warning
from verify._rules.common import (
    OpCheck,
    Shapes,
    check_axes,
    check_axis,
    check_broadcasts_to,
    check_choice,
    check_positive,
    check_rank,
    check_shape,
    described,
    same_shape,
)
from verify._rules.settings import check_dtype_attribute
from verify._site import Site
from verify._sizes import Size, unknown

_BATCH, _INSTANCE, _GROUP = _PER_CHANNEL = ["BatchNormalization", "InstanceNormalization", "GroupNormalization"]
_TRAILING = ["LayerNormalization", "RMSNormalization"]

error(
    "norm.rank",
    [*_PER_CHANNEL, "LRN"],
    "The input has the axes [N, C, ...], and four of them before opset 6 (in LRN, any number). From opset 9 "
    "BatchNormalization also takes [N].",
)
error("norm.channels", _PER_CHANNEL, "The scale, the bias and the statistics have one value for each channel.")
warning(
    "norm.runtime",
    [_INSTANCE, *_TRAILING, "LRN"],
    "InstanceNormalization has a spatial axis. LRN has two, an odd `size`, and a positive `alpha` and `beta`. "
    "The others normalize no empty axis.",
)


def _channels(site: Site) -> Size:
    if site.opset < 6 and site.op != "LRN":
        check_rank(site, "norm.rank", 0, "[N, C, H, W]", 4, 4)
    check_rank(site, "norm.rank", 0, "[N, C, ...]", 1 if site.op == _BATCH and site.opset >= 9 else 2)
    x = site.shape(0)
    return unknown() if x is None else x[1] if len(x) > 1 else 1


def _check_per_channel(site: Site, channels: Size) -> None:
    for index in range(1, len(site.inputs)):
        check_shape(site, "norm.channels", index, [channels], f"{described(site, 0)} has {channels} channels")


error("batchnorm.outputs", [_BATCH], "There is one output, or in training all: five before opset 14, and then three.")


def _batch(site: Site) -> Shapes:
    x, channels = site.shape(0), _channels(site)
    if site.schema.version != 7 or site.attr("spatial"):
        _check_per_channel(site, channels)
    elif x is not None:
        for index in range(1, 5):
            check_shape(site, "norm.channels", index, x[1:], f"spatial=0 needs a value for each feature of X {list(x)}")
    if site.opset >= 14 and site.outputs != (3 if site.attr("training_mode") else 1):
        problem = f"training_mode is {site.attr('training_mode')}, but the node has {site.outputs} outputs."
        site.fail("batchnorm.outputs", problem, "Ask for 3 outputs with training_mode=1, and for 1 without.")
    if site.opset < 14 and site.outputs not in (1, 5):
        problem = f"The node has {site.outputs} outputs."
        site.fail("batchnorm.outputs", problem, "Ask for Y alone, or for all 5 outputs in training.")
    return [x, *[site.shape(3)] * (site.outputs - 1)]


def _instance(site: Site) -> Shapes:
    _check_per_channel(site, _channels(site))
    if len(site.shape(0) or ()) == 2:
        problem = f"{described(site, 0)} has no spatial axis, which onnxruntime refuses."
        site.warn("norm.runtime", problem, "Give input the axes [N, C, D1, ...].")
    return same_shape(site)


error("groupnorm.groups", [_GROUP], "`num_groups` is positive, and divides the channels.", since=18)
warning("groupnorm.runtime", [_GROUP], "`X` is not empty.", since=18)


def _group(site: Site) -> Shapes:
    check_dtype_attribute(site)
    check_positive(site, "groupnorm.groups", "num_groups")
    channels, groups = _channels(site), site.attr("num_groups")
    if isinstance(channels, int) and channels % groups:
        problem = f"num_groups is {groups}, but {described(site, 0)} has {channels} channels."
        site.fail("groupnorm.groups", problem, f"Choose a divisor of {channels}.")
    if 0 in (site.shape(0) or ()):
        site.warn("groupnorm.runtime", f"onnxruntime refuses the empty {described(site, 0)}.", "Give sizes above 0.")
    if site.opset >= 21:
        _check_per_channel(site, channels)
    else:
        for index in (1, 2):
            check_shape(site, "norm.channels", index, [groups], f"before opset 21 each of num_groups={groups} has one")
    return same_shape(site)


error(
    "norm.axis", [*_TRAILING, "LpNormalization", "MeanVarianceNormalization"], "`axis` or `axes` are axes of the input."
)
error("norm.scale", _TRAILING, "The scale and the bias broadcast to `X` without widening it.", since=17)


def _trailing(site: Site) -> Shapes:
    check_dtype_attribute(site)
    x, axis = site.shape(0), check_axis(site, "norm.axis")
    for index in (1, 2):
        check_broadcasts_to(site, "norm.scale", index, x, "X")
    if x and 0 in x[axis:]:
        problem = f"X {list(x)} has no elements from axis {axis} on, which onnxruntime refuses."
        site.warn("norm.runtime", problem, "Normalize axes with elements.")
    statistics = None if x is None or axis is None else x[:axis] + (1,) * (len(x) - axis)
    return [x, statistics, statistics][: site.outputs]


error("lpnorm.p", ["LpNormalization"], "`p` is 1 or 2.")


def _lp(site: Site) -> Shapes:
    check_choice(site, "lpnorm.p", "p", [1, 2])
    check_axis(site, "norm.axis")
    return same_shape(site)


def _mean_variance(site: Site) -> Shapes:
    if (x := site.shape(0)) is not None:
        for axis in site.attr("axes"):
            check_axes(site, "norm.axis", "axes" if "axes" in site.attrs else "The default of axes", [axis], len(x))
    return same_shape(site)


error("lrn.size", ["LRN"], "`size` is positive.")


def _lrn(site: Site) -> Shapes:
    check_positive(site, "lrn.size", "size")
    _channels(site)
    if (x := site.shape(0)) is not None and len(x) != 4:
        site.warn("norm.runtime", f"X {list(x)} has rank {len(x)}, but onnxruntime needs 4.", "Reshape X.")
    if site.attr("size") % 2 == 0:
        site.warn("norm.runtime", f"size is {site.attr('size')}, but onnxruntime needs an odd one.", "Change size.")
    for name in ("alpha", "beta"):
        if not site.attr(name) > 0:
            problem = f"{name} is {site.attr(name):g}, which onnxruntime refuses."
            site.warn("norm.runtime", problem, f"Give {name} a value above 0.")
    return same_shape(site)


CHECKS: dict[str, OpCheck] = {
    _BATCH: _batch,
    _INSTANCE: _instance,
    _GROUP: _group,
    **dict.fromkeys(_TRAILING, _trailing),
    "LpNormalization": _lp,
    "MeanVarianceNormalization": _mean_variance,
    "LRN": _lrn,
}
