"""onnxruntime's ops from quantized inputs to a quantized result. Most dequantize, compute, and quantize."""

from collections.abc import Callable, Sequence
from functools import partial

from builder._ir.array import shapes
from builder._ir.array.core import op
from builder._ir.value import Value
from builder._ops.common import ranked
from builder._ops.contrib.registry import contrib
from builder._ops.families.quantization import dequantized, quantized
from builder._ops.versions import Unsupported

Ints = Sequence[int] | None


@contrib("QuantizeLinear", keep_kernel=True)
def quantize_linear(x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1) -> Value:
    return op("QuantizeLinear", x, scale, zero_point, axis=axis)


@contrib("DequantizeLinear", typed_by=1, keep_kernel=True)
def dequantize_linear(x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1) -> Value:
    return op("DequantizeLinear", x, scale, zero_point, axis=axis)


def _apply(function: Callable[..., Value], *inputs: Value | None) -> Value:
    """Applies a float function. `inputs` has each operand, its scale and its zero point, and then the result's two."""
    *operands, scale, zero_point = inputs
    triples = zip(operands[::3], operands[1::3], operands[2::3], strict=False)
    floats = [dequantized(x, step, zero) for x, step, zero in triples if x is not None and step is not None]
    if scale is None or operands[0] is None or 3 * len(floats) != len(operands):
        raise Unsupported("One of its tensors or scales is missing.")
    return quantized(function(*floats), scale, zero_point, operands[0].dtype)


def _elementwise(name: str, count: int, *inputs: Value | None) -> Value:
    """An op with `count` operands. A zero point may be left out, also at the end."""
    return _apply(partial(op, name), *inputs, *[None] * (3 * count + 2 - len(inputs)))


contrib("QLinearAdd", typed_by=0, keep_kernel=True)(partial(_elementwise, "Add", 2))
contrib("QLinearMul", typed_by=0, keep_kernel=True)(partial(_elementwise, "Mul", 2))
contrib("QLinearSigmoid", typed_by=0, keep_kernel=True)(partial(_elementwise, "Sigmoid", 1))


@contrib("QLinearLeakyRelu", typed_by=0, keep_kernel=True)
def qlinear_leaky_relu(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None, *, alpha: float = 0.01
) -> Value:
    return _apply(partial(op, "LeakyRelu", alpha=alpha), x, x_scale, x_zero, scale, zero)


@contrib("QLinearSoftmax", typed_by=0, keep_kernel=True)
def qlinear_softmax(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value, *, opset: int, axis: int = -1
) -> Value:
    def softmax(x: Value) -> Value:
        if opset >= 13:
            return op("Softmax", x, axis=axis)
        return shapes.reshape_like(op("Softmax", op("Flatten", x, axis=axis)), x)

    return _apply(softmax, x, x_scale, x_zero, scale, zero)


@contrib("QLinearConcat", typed_by=1, keep_kernel=True)
def qlinear_concat(scale: Value, zero: Value, first: Value, *rest: Value, axis: int) -> Value:
    return _apply(partial(op, "Concat", axis=axis), first, *rest, scale, zero)


@contrib("QLinearWhere", typed_by=1, keep_kernel=True)
def qlinear_where(condition: Value, x: Value, x_scale: Value, *rest: Value) -> Value:
    return _apply(partial(op, "Where", condition), x, x_scale, *rest)


def _on_image(function: Callable[[Value], Value], channels_last: int, x: Value) -> Value:
    """Applies a function that takes and gives an image with its channels first."""
    if not channels_last:
        return function(x)
    return shapes.move_axis(function(shapes.move_axis(ranked(x), -1, 1)), 1, -1)


@contrib("QLinearGlobalAveragePool", typed_by=0, keep_kernel=True)
def qlinear_global_average_pool(
    x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, channels_last: int = 0
) -> Value:
    return _apply(partial(_on_image, partial(op, "GlobalAveragePool"), channels_last), x, x_scale, x_zero, scale, zero)


@contrib("QLinearAveragePool", typed_by=0, keep_kernel=True)
def qlinear_average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Ints = None,
    pads: Ints = None,
    auto_pad: str | None = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> Value:
    windows = {"kernel_shape": kernel_shape, "strides": strides, "pads": pads, "auto_pad": auto_pad}
    pool = partial(op, "AveragePool", ceil_mode=ceil_mode, count_include_pad=count_include_pad, **windows)
    return _apply(partial(_on_image, pool, channels_last), x, x_scale, x_zero, scale, zero)


@contrib("NhwcMaxPool", typed_by=0, keep_kernel=True)
def nhwc_max_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    strides: Ints = None,
    pads: Ints = None,
    auto_pad: str | None = None,
    dilations: Ints = None,
    ceil_mode: int = 0,
) -> Value:
    windows = {"kernel_shape": kernel_shape, "strides": strides, "pads": pads, "auto_pad": auto_pad}
    return _on_image(partial(op, "MaxPool", dilations=dilations, ceil_mode=ceil_mode, **windows), True, x)


@contrib("QLinearConv", typed_by=7, keep_kernel=True)
def qlinear_conv(
    x: Value,
    *rest: Value,
    kernel_shape: Ints = None,
    strides: Ints = None,
    pads: Ints = None,
    auto_pad: str | None = None,
    dilations: Ints = None,
    group: int = 1,
    channels_last: int = 0,
) -> Value:
    windows = {"kernel_shape": kernel_shape, "strides": strides, "pads": pads, "auto_pad": auto_pad}
    conv = partial(op, "QLinearConv", dilations=dilations, group=group, **windows)
    return _on_image(lambda x: conv(x, *rest), channels_last, x)
