"""Warnings of the patterns that onnxruntime gets wrong, though each of their nodes is legal."""

from collections.abc import Callable, Iterable

from attrs import frozen

from verify import _patterns as patterns
from verify._catalogue import warning
from verify._model.scope import KnownValue, Scope

_FIX = "Write the model again with `onnxwright simplify`, which gives it an equal form."


@frozen
class _Fault:
    rule: str
    applies: Callable[[patterns.PatternValue], object]
    problem: str
    since: int


_FAULTS: dict[str, list[_Fault]] = {}


def _fault(
    name: str,
    ops: Iterable[str],
    applies: Callable[[patterns.PatternValue], object],
    must: str,
    problem: str,
    since: int = 7,
) -> None:
    warning(f"runtime.{name}", ops, must, since)
    for op in ops:
        _FAULTS.setdefault(op, []).append(_Fault(f"runtime.{name}", applies, problem, since))


def check_patterns(scope: Scope, path: str, result: KnownValue) -> None:
    """Warns of each pattern that ends in the node that makes `result`."""
    for fault in _FAULTS.get(result.op, ()):
        if scope.opsets[""] >= fault.since and fault.applies(result):
            scope.report(path, fault.rule, fault.problem, _FIX)


_fault(
    "transposed_vector_product",
    ["MatMul"],
    patterns.transposed_matrix_by_vector,
    "A matrix that comes from a Transpose is not multiplied by a vector.",
    "onnxruntime's optimizer can fuse the Transpose before this product by a vector, and then ignores it.",
)
_fault(
    "transposed_resize",
    ["Resize"],
    patterns.transposed_resize,
    "The input of a Resize that interpolates or has `axes` does not come from a Transpose, unless it is linear and "
    "that brings the channels first.",
    "onnxruntime's optimizer can move the Transpose behind this Resize, which then fails.",
    11,
)
_fault(
    "transposed_pad",
    ["Pad"],
    patterns.transposed_pad_with_axes,
    "The input of a Pad with `axes` does not come from a Transpose.",
    "onnxruntime's optimizer can move the Transpose behind this Pad, and then pads the wrong axes.",
    18,
)
_fault(
    "transposed_output",
    ["Transpose"],
    patterns.transposed_output_of_gemm,
    "The input is no output of the graph that a Gemm makes from a transposed operand.",
    "onnxruntime's optimizer can fuse this Transpose into the Gemm, and lose the Gemm's own output.",
)
_fault(
    "gathered_range",
    ["Gather"],
    patterns.gather_of_a_negative_range,
    "The indices are not a Range with a negative bound or step, or one that starts at a difference.",
    "onnxruntime's optimizer can turn this Gather of a Range into a Slice, which gives other elements.",
    11,
)
_fault(
    "scatter_race",
    ["ScatterND"],
    patterns.racing_scatter,
    "A ScatterND that reduces has constant, distinct indices.",
    "On several threads, onnxruntime's ScatterND loses updates where indices repeat.",
    16,
)
_fault(
    "inverse_product",
    ["Mul"],
    patterns.product_by_an_inverse,
    "A factor of `1 / x` does not come from a node that changes nothing.",
    "onnxruntime's optimizer can turn this product by 1 / x into a division, and lose the other factor.",
)
_fault(
    "false_normalization",
    ["Div"],
    patterns.false_layer_normalization,
    "What has the ops of a layer normalization is one: of the rows of a float tensor, with squares and kept axes.",
    "onnxruntime's optimizer can fuse this division into a layer normalization, which it only resembles.",
)
_fault(
    "widened_normalization",
    ["Mul"],
    patterns.normalization_scaled_in_float32,
    "A normalization of an input that is cast is cast back before it is scaled.",
    "onnxruntime's optimizer can fuse this normalization with the Cast of its input, so that the model does not load.",
)
_fault(
    "fused_rank",
    ["Mul"],
    patterns.fusion_that_drops_axes,
    "No constant of an activation, a normalization or an inverse has more axes than its operand.",
    "onnxruntime's optimizer can fuse the nodes up to this one, and lose the axes that one of their constants adds.",
)
_fault(
    "magnified_tail",
    sorted(patterns.SENSITIVE),
    patterns.magnified_tails,
    "No logarithm, root, quotient or inverse function is taken of a Sigmoid or a Tanh.",
    "onnxruntime's Sigmoid and Tanh are off by 1e-7 near their limits, and pass them. Here that can give a NaN, "
    "an infinity or a large error.",
)
_fault(
    "stated_int8",
    ["QuantizeLinear"],
    patterns.stated_int8,
    "An int8 result is stated by the zero point, and not by `output_dtype`.",
    "onnxruntime's optimizer can change this node to uint8 but keep its output_dtype, so that the model does not load.",
    21,
)
_fault(
    "moved_int8",
    sorted(patterns.MOVES),
    patterns.moved_int8,
    "The input does not come from a DequantizeLinear of int8.",
    "onnxruntime's optimizer can copy the int8 quantization across this node wrongly, so that the model does not load.",
    21,
)
_fault(
    "spreading_quantization",
    ["QuantizeLinear"],
    patterns.spreading_quantization,
    "The input is neither freshly quantized, nor a product of quantized data by float weights.",
    "onnxruntime's optimizer can merge this quantization with the one before it, or apply one to the weights between.",
    10,
)
_fault(
    "quantized_output",
    ["QuantizeLinear"],
    patterns.quantized_move,
    "The input is no Transpose, Reshape or the like of an output of the graph.",
    "onnxruntime's optimizer can copy this quantization to before the nodes that move its input, and round an output.",
    10,
)
