"""Ops that compute each element from one element of their first input."""

from verify._catalogue import error, warning
from verify._rules.common import (
    OpCheck,
    Shapes,
    check_axis,
    check_shape,
    described,
    read_scalar,
    replaced,
    same_shape,
)
from verify._rules.settings import check_choices, check_dtype_attribute
from verify._site import Site
from verify._sizes import differ

_PLAIN = [
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitwiseNot", "Ceil", "Celu", "Cos", "Cosh", "Elu"),
    *("Erf", "Exp", "Expm1", "Floor", "HardSigmoid", "HardSwish", "IsInf", "IsNaN", "LeakyRelu", "Log", "Log1p"),
    *("Mish", "Neg", "Not", "Reciprocal", "Relu", "Round", "Selu", "Shrink", "Sigmoid", "Sign", "Sin", "Sinh"),
    *("Softplus", "Softsign", "Sqrt", "Swish", "Tan", "Tanh", "ThresholdedRelu"),
]
_WITH_SETTINGS = ["Bernoulli", "Cast", "CastLike", "Gelu", "RandomNormalLike", "RandomUniformLike"]


def _with_settings(site: Site) -> Shapes:
    check_choices(site)
    check_dtype_attribute(site)
    return same_shape(site)


error("dropout.scalar", ["Dropout"], "`ratio` and `training_mode` are scalars.", since=12)
error("dropout.ratio", ["Dropout"], "In training, `ratio` is at least 0 and below 1.", since=12)
warning("dropout.idle_ratio", ["Dropout"], "`ratio` is at least 0 and below 1 even where it is ignored.", since=12)


def _dropout(site: Site) -> Shapes:
    ratio, training = (read_scalar(site, "dropout.scalar", index) for index in (1, 2))
    if ratio is not None and not 0 <= ratio < 1:
        fix = "Give a ratio of at least 0 and below 1."
        if site.input(2) and training is not False:
            site.fail("dropout.ratio", f"ratio is {ratio:g}.", fix)
        site.warn("dropout.idle_ratio", f"ratio is {ratio:g}, which onnxruntime refuses even outside training.", fix)
    return same_shape(site)


_QUANTIZING = ["QuantizeLinear", "DequantizeLinear"]

error("quantize.axis", _QUANTIZING, "Unless there is one scale, `axis` is an axis of `x`.", since=13)
error(
    "quantize.scale",
    _QUANTIZING,
    "There is one scale, or from opset 13 one for each position along `axis`, or from 21 one for each block. The zero "
    "point has the scale's shape.",
    since=10,
)


def _quantize(site: Site) -> Shapes:
    x, scale, block = site.shape(0), site.shape(1), site.attr("block_size", 0)
    if block < 0:
        site.fail("quantize.scale", f"block_size is {block}.", "Give a positive size, or leave it out.")
    # Exporters write a single scale or zero point with the shape [1] too, and every runtime takes that.
    several = [any(differ(size, 1) for size in site.shape(index) or ()) for index in (1, 2)]
    if scale is not None and any(several):
        check_shape(site, "quantize.scale", 2, scale, f"must match {described(site, 1)}")
    if several[0] and site.opset < 13:
        site.fail("quantize.scale", f"{described(site, 1)} is not a scalar.", "Use opset 13 or later.")
    if several[0] and x is not None and (axis := check_axis(site, "quantize.axis")) is not None:
        expected = replaced(x, axis, (x[axis] + block - 1) // block) if block else (x[axis],)
        part = f"block of {block}" if block else "position"
        check_shape(site, "quantize.scale", 1, expected, f"x {list(x)} needs one for each {part} along axis {axis}")
    return same_shape(site)


CHECKS: dict[str, OpCheck] = {
    **dict.fromkeys(_PLAIN, same_shape),
    **dict.fromkeys(_WITH_SETTINGS, _with_settings),
    **dict.fromkeys(_QUANTIZING, _quantize),
    "Dropout": _dropout,
}
