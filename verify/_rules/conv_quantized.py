"""ConvInteger and QLinearConv: a Conv, with scales and zero points."""

from verify._catalogue import error
from verify._rules.common import OpCheck, Shapes
from verify._rules.conv import convolve
from verify._site import Site
from verify._sizes import Shape, Size, differ, product, unknown

_OPS = ["ConvInteger", "QLinearConv"]


def _conv_integer(site: Site) -> Shapes:
    y = convolve(site, weight=1, bias=None)
    _check_per_tensor(site, 2)
    if differ(_count_per_filter(site, 3, y), 1):
        problem = "w_zero_point has a value for each filter, but onnxruntime's ConvInteger takes only one."
        site.warn("conv.runtime", problem, "Quantize w per tensor, or use QLinearConv.")
    return [y]


def _q_linear_conv(site: Site) -> Shapes:
    y = convolve(site, weight=3, bias=8)
    for index in (1, 2, 6, 7):
        _check_per_tensor(site, index)
    scales, zero_points = (_count_per_filter(site, index, y) for index in (4, 5))
    if differ(scales, zero_points):
        problem = f"w_scale has {scales} values, but w_zero_point has {zero_points}."
        site.fail("conv.per_filter", problem, "Give both the same shape.")
    dtypes = [type_.label for index in (0, 3, 7) if (type_ := site.input(index))]
    if dtypes != ["int8"] * 3 and dtypes[::2] != ["uint8"] * 2:
        problem = f"x, w and y_zero_point are {', '.join(dtypes)}, for which onnxruntime has no QLinearConv."
        site.warn("conv.runtime", problem, "Make x and y_zero_point uint8, or all three int8.")
    return [y]


error("conv.per_tensor", _OPS, "The scales and zero points of `x` and `y` are single values.", since=10)


def _check_per_tensor(site: Site, index: int) -> None:
    # The spec says "scalar", but quantizers also write the shape [1], and every runtime takes it.
    shape, name = site.shape(index), site.name(index)
    if shape is not None and (len(shape) > 1 or differ(product(shape), 1)):
        site.fail("conv.per_tensor", f"{name} has the shape {list(shape)}.", f"Give {name} a scalar.")


error("conv.per_filter", _OPS, "The scale and zero point of `w` both have one value, or one for each filter.", since=10)


def _count_per_filter(site: Site, index: int, y: Shape | None) -> Size:
    shape, name = site.shape(index), site.name(index)
    if shape is None:
        return unknown()
    count, filters = product(shape), y[1] if y else unknown()
    if len(shape) > 1 or (differ(count, 1) and differ(count, filters)):
        problem = f"{name} has the shape {list(shape)}, but w has {filters} filters."
        site.fail("conv.per_filter", problem, f"Give {name} a scalar, or the shape {[filters]}.")
    return count


CHECKS: dict[str, OpCheck] = {"ConvInteger": _conv_integer, "QLinearConv": _q_linear_conv}
