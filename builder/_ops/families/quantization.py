"""Quantization. Only the scales have gradients: the quantized numbers are piecewise constant."""

from collections.abc import Sequence

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.broadcast import sum_to
from builder._ops.common import ranked
from builder._ops.gradients import NO_FLOAT_INPUT, REMARKS, ZERO, gradient, joint_gradient
from builder._ops.scatter_add import scatter_along
from builder._ops.versions import Rewritten, Unsupported, down_from, emit_at, up_to

# Gradients


REMARKS["DequantizeLinear"] = "Only `x_scale` has a gradient. One for a float8 or float4 `x` is refused."


@gradient("DequantizeLinear", of=1)
def dequantized_scale(node: Node, g: Value) -> Value:
    x, scale, *zero_point = node.operands
    unscaled = op("DequantizeLinear", x, core.full_like(scale, 1), *zero_point, **node.attrs)
    terms = g.astype(scale.dtype) * unscaled.astype(scale.dtype)
    if scale.size == 1:
        return shapes.reshape_like(terms.sum(), scale)
    axis, block = core.normal_axis(ranked(terms), node.attr("axis")), node.attr("block_size")
    if block:
        blocks = op("Div", core.arange(g._graph, core.dims(terms)[axis]), block)
        return scatter_along(terms, blocks, axis, core.dims(ranked(scale, terms.ndim))[axis], repeats=True)
    # A vector of symbolic length may turn out to hold one scale for the whole tensor.
    return sum_to(terms.sum([other for other in range(terms.ndim) if other != axis]), scale)


REMARKS["DynamicQuantizeLinear"] = "Only `y_scale` passes a gradient."


@joint_gradient("DynamicQuantizeLinear")
def range_of_the_input(node: Node, cotangents: list[Value | None]) -> Sequence[Value]:
    """The scale is (max(0, max(x)) - min(0, min(x))) / 255."""
    x, g = node.x, cotangents[1]
    assert g is not None
    ends = [(x == x.max()) & (x > 0), (x == x.min()) & (x < 0)]
    top, bottom = (where(end, g / (255 * op("Max", end.astype(g.dtype).sum(), 1)), 0) for end in ends)
    return [top - bottom]


ZERO.update(dict.fromkeys(["QuantizeLinear", "QLinearMatMul"], "It rounds, so it is piecewise constant."))
ZERO["DequantizePacked"] = NO_FLOAT_INPUT


# Versions


@up_to(13, "QuantizeLinear", "DequantizeLinear")
@down_from(13, "QuantizeLinear", "DequantizeLinear")
def quantize_per_tensor(node: Node) -> Rewritten:
    """Before 13 there is one scale, which some exporters store as a vector."""
    x, *settings = node.operands
    if node.opset >= 13 and settings[0].shape not in ((), (1,)):
        raise Unsupported("It may have a scale for each slice of an axis.")
    scalars = [each if each.shape == () else each.reshape([]) for each in settings]
    return emit_at(13 if node.opset < 13 else 12, node, [x, *scalars], axis=None)
