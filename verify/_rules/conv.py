"""Conv, DeformConv, and the weights of every convolution. Versions differ only in dtypes and in wording."""

from verify._catalogue import error, warning
from verify._rules.common import OpCheck, Shapes, check_kernel_exists
from verify._rules.window import CONVS, check_data_rank, check_list, check_windows, count_windows, spatial_rank
from verify._site import Site
from verify._sizes import Shape, Size, differ, product, shapes_differ, unknowns
from verify._window import Window

warning("conv.runtime", CONVS, "onnxruntime has a CPU kernel for these dtypes, this rank and this quantization.")


def _conv(site: Site) -> Shapes:
    y = convolve(site, weight=1, bias=2)
    check_kernel_exists(site, "conv.runtime", ["float32", "float16"])
    return [y]


def convolve(site: Site, weight: int, bias: int | None) -> Shape | None:
    """Checks a forward convolution whose weight and bias are these inputs, and gives its output's shape."""
    operands = read_operands(site, weight)
    if operands is None:
        return None
    x, w, windows = operands
    _check_channels(site, x[1], w, site.name(weight))
    if bias is not None:
        check_bias(site, bias, w[0], f"{site.name(weight)} {list(w)} has {w[0]} filters")
    kernel_name = f"{site.name(weight)}'s kernel"
    counts = [count_windows(site, axis, window, x[axis], kernel_name) for axis, window in enumerate(windows, 2)]
    return (x[0], w[0], *counts)


error("conv.rank", CONVS, "The weight has the rank of the data.")
error("conv.group", CONVS, "`group` is 1 or more, and divides the numbers of input and output channels.")


def read_operands(site: Site, weight: int) -> tuple[Shape, Shape, list[Window]] | None:
    """The shapes of the data and the weight, and the windows. None if nothing tells their rank."""
    check_data_rank(site)
    if (group := site.attr("group")) < 1:
        site.fail("conv.group", f"group is {group}.", "Give a group of 1 or more.")
    x, w, x_name, w_name = site.shape(0), site.shape(weight), site.name(0), site.name(weight)
    if w is not None and (len(w) < 3 or (x is not None and len(x) != len(w))):
        layout = "channels, filters / group" if site.op == "ConvTranspose" else "filters, channels / group"
        site.fail(
            "conv.rank",
            f"{w_name} {list(w)} has rank {len(w)}" + (f", but {x_name} {list(x)} has rank {len(x)}." if x else "."),
            f"Give {w_name} the layout [{layout}, *kernel], with the rank of {x_name}.",
        )
    rank = spatial_rank(site, x, w)
    if rank is None:
        check_windows(site, ())
        return None
    x, w = x or unknowns(2 + rank), w or unknowns(2 + rank)
    return x, w, check_windows(site, _kernel(site, w, w_name))


def check_group_divides(site: Site, count: Size, described: str) -> None:
    if isinstance(count, int) and count % site.attr("group"):
        problem = f"{described}, which group={site.attr('group')} does not divide."
        site.fail("conv.group", problem, "Choose a group that divides both the channels and the filters.")


error("conv.kernel", CONVS, "The weight's spatial sizes are 1 or more, and equal `kernel_shape` if that is given.")


def _kernel(site: Site, w: Shape, name: str) -> Shape:
    check_list(site, "kernel_shape", len(w) - 2, 1)
    stated: Shape | None = site.attr("kernel_shape")
    if 0 in w[2:]:
        site.fail("conv.kernel", f"{name} {list(w)} has an empty kernel.", f"Give {name} spatial sizes of 1 or more.")
    if stated and shapes_differ(stated, w[2:]):
        problem = f"kernel_shape is {list(stated)}, but {name} {list(w)} has the kernel {list(w[2:])}."
        site.fail("conv.kernel", problem, f"Leave kernel_shape out: {site.op} takes it from {name}.")
    return stated or w[2:]


error("conv.channels", CONVS, "The data has `W.shape[1] * group` channels, or `W.shape[0]` in a ConvTranspose.")


def _check_channels(site: Site, channels: Size, w: Shape, name: str) -> None:
    group, has_channels = site.attr("group"), f"{site.name(0)} has {channels} channels"
    check_group_divides(site, channels, has_channels)
    check_group_divides(site, w[0], f"{name} {list(w)} has {w[0]} filters")
    if differ(channels, w[1] * group):
        site.fail(
            "conv.channels",
            f"{has_channels}, but {name} {list(w)} with group={group} expects {w[1]} * {group} = {w[1] * group}.",
            f"Give {name} the shape {[w[0], channels // group, *w[2:]]}.",
        )


error("conv.bias", [op for op in CONVS if op != "ConvInteger"], "`B` has one axis, as long as the output's channels.")


def check_bias(site: Site, index: int, filters: Size, described: str) -> None:
    bias = site.shape(index)
    if bias is not None and shapes_differ(bias, (filters,)):
        site.fail("conv.bias", f"B has the shape {list(bias)}, but {described}.", f"Give B the shape {[filters]}.")


error("conv.offset_group", ["DeformConv"], "`offset_group` is 1 or more, and divides the channels.", since=19)
error("conv.offset", ["DeformConv"], "`offset` has a value for each output position, tap and spatial axis.", since=19)
error("conv.mask", ["DeformConv"], "`mask` has a value for each output position and tap.", since=19)


def _deform_conv(site: Site) -> Shapes:
    y = convolve(site, weight=1, bias=3)
    groups, channels = site.attr("offset_group"), (site.shape(0) or unknowns(2))[1]
    if groups < 1 or (isinstance(channels, int) and channels % groups):
        problem = f"offset_group is {groups}, but X has {channels} channels."
        site.fail("conv.offset_group", problem, "Give an offset_group of 1 or more that divides the channels.")
    check_kernel_exists(site, "conv.runtime", ["float32", "float16", "float64"])
    if y is None:
        return [None]
    rank = len(y) - 2
    taps = product(site.attr("kernel_shape") or (site.shape(1) or unknowns(len(y)))[2:])
    for rule, index, per_tap in (("conv.offset", 2, rank), ("conv.mask", 4, 1)):
        given, needed, name = site.shape(index), (y[0], groups * taps * per_tap, *y[2:]), site.name(index)
        if given is not None and shapes_differ(given, needed):
            site.fail(
                rule,
                f"{name} has the shape {list(given)}, but needs {per_tap} values for each of {taps} taps and "
                f"{groups} offset groups, at each position of the output {list(y)}.",
                f"Give {name} the shape {list(needed)}.",
            )
    if rank != 2:
        problem = f"X has {rank} spatial axes, but onnxruntime's DeformConv takes only 2."
        site.warn("conv.runtime", problem, "Add an axis of size 1." if rank == 1 else "Use another runtime.")
    if 0 in (*(site.shape(0) or ())[1:], y[1]):
        site.warn("conv.runtime", "X or W is empty, which onnxruntime's DeformConv refuses.", "Leave this node out.")
    return [y]


CHECKS: dict[str, OpCheck] = {"Conv": _conv, "DeformConv": _deform_conv}
