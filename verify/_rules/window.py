"""The checks that all ops with a sliding window share."""

from verify._catalogue import error, warning
from verify._rules.common import check_choice
from verify._site import Site
from verify._sizes import Shape, Size, unknown
from verify._window import Window, read_windows

POOLS = ("AveragePool", "LpPool", "MaxPool")
GLOBAL_POOLS = ("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
PLAIN_CONVS = ("Conv", "ConvInteger", "QLinearConv")
CONVS = (*PLAIN_CONVS, "ConvTranspose", "DeformConv")
_WITH_KERNEL = (*CONVS, *POOLS, "MaxUnpool")

error("window.rank", (*_WITH_KERNEL, *GLOBAL_POOLS), "The data has a batch, channels and at least one spatial axis.")


def check_data_rank(site: Site) -> None:
    shape, name = site.shape(0), site.name(0)
    if shape is not None and len(shape) < 3:
        site.fail(
            "window.rank",
            f"{name} {list(shape)} has no spatial axis.",
            f"Give {name} the layout [batch, channels, *spatial], of rank 3 or more.",
        )


def spatial_rank(site: Site, *shapes: Shape | None) -> int | None:
    """The number of spatial axes: by the first known one of `shapes`, or else by the attributes."""
    by_shapes = (len(shape) - 2 for shape in shapes if shape is not None)
    names = ("kernel_shape", "strides", "dilations", "output_padding", "output_shape")
    by_attributes = (max(len(site.attrs[name]), 1) for name in names if name in site.attrs)
    by_pads = [max(len(site.attrs["pads"]) // 2, 1)] if "pads" in site.attrs else []
    return next(iter([*by_shapes, *by_attributes, *by_pads]), None)


error("window.kernel_shape", _WITH_KERNEL, "`kernel_shape` has a size of 1 or more for each spatial axis.")
error("window.strides", (*_WITH_KERNEL, "Col2Im"), "`strides` has a value of 1 or more for each spatial axis.")
error("window.dilations", (*CONVS, *POOLS, "Col2Im"), "`dilations` has a value of 1 or more for each spatial axis.")
error("window.pads", (*_WITH_KERNEL, "Col2Im"), "`pads` has two values of 0 or more for each spatial axis.")
error(
    "window.auto_pad",
    (*PLAIN_CONVS, "ConvTranspose", *POOLS),
    "`auto_pad` is NOTSET, SAME_UPPER, SAME_LOWER or VALID, and only NOTSET goes with `pads`.",
)


def check_windows(site: Site, kernel: Shape) -> list[Window]:
    """Checks the attributes of a window with this kernel, whatever the input's size."""
    rank = len(kernel)
    for name, length, least in (("strides", rank, 1), ("dilations", rank, 1), ("pads", 2 * rank, 0)):
        check_list(site, name, length, least)
    check_choice(site, "window.auto_pad", "auto_pad", ["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"])
    if site.attr("auto_pad", "NOTSET") != "NOTSET" and "pads" in site.attrs:
        problem = f"auto_pad={site.attr('auto_pad')!r} and pads={list(site.attr('pads'))} exclude each other."
        site.fail("window.auto_pad", problem, "Leave one of them out.")
    return read_windows(site.attr, kernel)


def check_list(site: Site, name: str, length: int, least: int) -> None:
    """Checks the attribute `name` under the rule `window.<name>`."""
    values = site.attrs.get(name)
    if values is None:
        return
    if len(values) != length:
        layout = "all starts, then all ends" if name == "pads" else "one for each spatial axis"
        problem = f"{name} {list(values)} has {len(values)} values, but {site.name(0)} needs {length}."
        site.fail(f"window.{name}", problem, f"Give {length} values: {layout}.")
    if any(value < least for value in values):
        site.fail(f"window.{name}", f"{name} is {list(values)}.", f"Give values of {least} or more.")


error(
    "window.fit",
    (*PLAIN_CONVS, "DeformConv", *POOLS, "Col2Im"),
    "The dilated kernel fits into the padded data. A pool's may overhang by one stride, which leaves no window.",
)
warning(
    "window.empty",
    (*PLAIN_CONVS, *POOLS, "ConvTranspose", "MaxUnpool", "Col2Im"),
    "No spatial axis of the output is empty.",
)


def count_windows(site: Site, axis: int, window: Window, size: Size, kernel_name: str, data_name: str = "") -> Size:
    """The number of windows along one axis. It is unknown where implementations disagree on it."""
    count: Size = window.count(size)
    if window.same:
        return _count_same(site, axis, window, size)
    if not isinstance(count, int) or count > 0:
        return count
    data_name, padded = data_name or site.name(0), size + window.begin + window.end
    dilated = f" with dilations {window.dilation}" if window.dilation > 1 else ""
    problem = (
        f"The window does not fit: on axis {axis} {kernel_name} {window.kernel}{dilated} spans "
        f"{window.extent}, but {data_name} has {size}, or {padded} with its pads."
    )
    fix = f"Use a smaller window, more padding, or a larger {data_name}."
    # Only for pools does the spec have a formula, and that may give 0.
    if count < 0 or site.op not in POOLS:
        site.fail("window.fit", problem, fix)
    # onnxruntime and shape inference round a negative quotient towards zero.
    agreed = padded + window.stride == window.extent or window.ceil_mode
    outcome = "The output is empty." if agreed else "The spec then counts no window, but onnxruntime counts one."
    site.warn("window.empty", f"{problem} {outcome}", fix)
    return 0 if agreed and not window.ceil_mode else unknown()


warning("window.same_dilated", (*PLAIN_CONVS, *POOLS), "SAME padding does not go with `dilations` above 1.")
warning("window.same_negative", (*PLAIN_CONVS, *POOLS), "`strides` are not so long that SAME needs negative padding.")


def _count_same(site: Site, axis: int, window: Window, size: Size) -> Size:
    count: Size = window.count(size)
    total = window.same_padding(size)
    if count == 0 and site.op not in POOLS:  # pools have a rule of their own for empty data
        problem = f"{site.name(0)} is empty on axis {axis}, so auto_pad={window.auto_pad!r} leaves no output."
        site.warn("window.empty", f"{problem} onnxruntime refuses that.", "Give spatial sizes of 1 or more.")
    if window.dilation > 1:
        site.warn(
            "window.same_dilated",
            f"onnxruntime refuses or miscounts auto_pad={window.auto_pad!r} with dilations {window.dilation}.",
            f"Give explicit pads instead{_explicit(window, total, axis)}.",
        )
        return count
    # Every convolution reads a total of -1 as 0, as in the 1x1 ones with stride 2 of a ResNet.
    if isinstance(total, int) and total < (0 if site.op in POOLS else -1):
        site.warn(
            "window.same_negative",
            f"With strides {window.stride}, auto_pad={window.auto_pad!r} asks for {total} padding on axis {axis}. "
            "Implementations refuse that, or disagree on where the windows start.",
            "Leave auto_pad out.",
        )
    return count


def _explicit(window: Window, total: Size, axis: int) -> str:
    if not isinstance(total, int):
        return ""
    begin, end = window.split_padding(max(total, 0))
    return f": {begin} at the start of axis {axis} and {end} at its end"


def check_cropped(site: Site, axis: int, window: Window, size: Size) -> Size:
    """`size`, which is what the pads of a transposed op leave of an axis."""
    if isinstance(size, int) and size < 1:
        whole = size + window.begin + window.end
        problem = f"On axis {axis}, pads of {window.begin} and {window.end} leave {size} of {whole} output elements."
        fix = f"In {site.op}, pads crop the output. Give smaller ones, or a larger {site.name(0)}."
        if size < 0:
            site.fail("op.negative_size", problem, fix)
        site.warn("window.empty", f"{problem} onnxruntime refuses that.", fix)
    return size
