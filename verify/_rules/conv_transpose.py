"""ConvTranspose. Its size comes from `output_shape`, else from SAME padding, else from the pads."""

from verify._catalogue import error, warning
from verify._rules.common import OpCheck, Shapes, check_kernel_exists
from verify._rules.conv import check_bias, check_group_divides, read_operands
from verify._rules.window import check_cropped, check_list
from verify._site import Site
from verify._sizes import Size, differ
from verify._window import Window

_OPS = ["ConvTranspose"]
_BOUNDS_OUTPUT_PADDING = 11

error("window.output_padding", _OPS, "`output_padding` has a value of 0 or more for each spatial axis.")
error("window.output_shape", _OPS, "`output_shape` has a size of 0 or more for each spatial axis, and no others.")


def _conv_transpose(site: Site) -> Shapes:
    operands = read_operands(site, 1)
    check_kernel_exists(site, "conv.runtime", ["float32", "float16"])
    if operands is None:
        return [None]
    x, w, windows = operands
    check_group_divides(site, x[1], f"X has {x[1]} channels")
    if differ(x[1], w[0]):
        site.fail(
            "conv.channels",
            f"X has {x[1]} channels, but W {list(w)} expects {w[0]}: in ConvTranspose its first axis is the channels.",
            f"Give W the shape {[x[1], *w[1:]]}.",
        )
    check_group_divides(site, w[0], f"W {list(w)} expects {w[0]} channels")
    filters = w[1] * site.attr("group")
    check_bias(site, 2, filters, f"W {list(w)} with group={site.attr('group')} has {filters} filters")
    for name in ("output_padding", "output_shape"):
        check_list(site, name, len(windows), 0)
    return [(x[0], filters, *(_size(site, axis, window, x[axis]) for axis, window in enumerate(windows, 2)))]


def _size(site: Site, axis: int, window: Window, count: Size) -> Size:
    extra = site.attrs["output_padding"][axis - 2] if "output_padding" in site.attrs else 0
    _check_output_padding(site, axis, window, extra)
    if "output_shape" in site.attrs:
        return _stated_size(site, axis, window, count)
    if window.same:
        return _same_size(site, axis, window, count, extra)
    return check_cropped(site, axis, window, window.transposed_size(count) + extra)


error(
    "conv.output_padding_bound",
    _OPS,
    "`output_padding` is less than the stride or the dilation.",
    since=_BOUNDS_OUTPUT_PADDING,
)
warning("conv.output_padding_stride", _OPS, "`output_padding` is less than the stride.")


def _check_output_padding(site: Site, axis: int, window: Window, extra: int) -> None:
    if extra < window.stride:
        return
    problem = f"output_padding is {extra} on axis {axis}, which is not less than strides {window.stride}"
    fix = f"Give at most {window.stride - 1}, and add the rest with a Pad node."
    if extra >= window.dilation and site.schema.version >= _BOUNDS_OUTPUT_PADDING:
        site.fail("conv.output_padding_bound", f"{problem} or dilations {window.dilation}.", fix)
    site.warn("conv.output_padding_stride", f"{problem}. onnxruntime refuses that.", fix)


warning("conv.output_shape_small", _OPS, "`output_shape` is not below the input's size.")
warning("conv.output_shape_large", _OPS, "`output_shape` exceeds what the windows cover by less than a stride.")


def _stated_size(site: Site, axis: int, window: Window, count: Size) -> Size:
    size: int = site.attrs["output_shape"][axis - 2]
    stated, largest = f"output_shape asks for {size} on axis {axis}", window.span(count) + window.stride - 1
    if size == 0:
        site.warn("window.empty", f"{stated}, which onnxruntime refuses.", "Give sizes of 1 or more.")
    elif isinstance(count, int) and size < count:
        problem = f"{stated}, where X has {count}. Shape inference then gives a wrong rank, so onnx.checker refuses it."
        site.warn("conv.output_shape_small", problem, "Leave output_shape out, and crop with pads.")
    elif isinstance(largest, int) and size > largest:
        problem = f"{stated}, but from the {count} of X onnxruntime makes at most {largest}."
        site.warn("conv.output_shape_large", problem, "Ask for less, or use longer strides.")
    return size


warning("conv.same_transposed", _OPS, "With SAME padding the kernel spans a stride, and `output_padding` is 0.")


def _same_size(site: Site, axis: int, window: Window, count: Size, extra: int) -> Size:
    size, auto_pad, fix = count * window.stride, f"auto_pad={window.auto_pad!r}", "Give explicit pads instead."
    shortfall = window.stride - window.extent - extra
    if isinstance(shortfall, int) and shortfall > 0:
        problem = (
            f"With strides {window.stride} and a kernel that spans {window.extent}, {auto_pad} gives axis {axis} "
            f"the size {size} in the spec, but {size - shortfall} in onnxruntime."
        )
        site.warn("conv.same_transposed", problem, fix)
    elif extra:
        problem = f"With {auto_pad}, shape inference adds output_padding to axis {axis}, but onnxruntime does not."
        site.warn("conv.same_transposed", problem, fix)
    return size


CHECKS: dict[str, OpCheck] = {"ConvTranspose": _conv_transpose}
