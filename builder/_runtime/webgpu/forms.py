"""Writes nodes in the ops that WebGPU has and gets right.

An op that it lacks takes a round trip through the host. And its shaders need not know of NaNs: log(-1) can be 0.
"""

import math
from contextlib import suppress
from functools import reduce

import numpy as np

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.graph import BASE_OPSET
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.decompositions import decompose
from builder._ops.families.conv import padding
from builder._ops.versions import Rewrite, Rewritten, Unsupported, emit_at, step_towards
from builder._passes.driver import Rewrites, by_op, shaped_like_outputs
from builder._runtime.webgpu.indices import Indices
from builder._util.errors import BuildError
from verify._exports import FLOAT32, read_windows

NORMALIZATIONS = [f"{kind}Normalization" for kind in ("Group", "Instance", "Layer", "RMS")]
_ROWS = 1024
_FLOATS = ("float32", "float16")
_NUMBERS = (*_FLOATS, "int32", "uint32")


def webgpu_forms() -> Rewrites:
    """The rewrites for one pass."""
    return [_where_possible(Indices()), _where_possible(by_op(_FORMS))]


def has_forms(node: Node) -> bool:
    """Whether the node is one of ours, in a graph whose opset has the ops of the forms."""
    return not node.foreign and node.y._graph.opset >= BASE_OPSET


def _where_possible(rewrite: Rewrite) -> Rewrite:
    def restricted(node: Node) -> Rewritten:
        results = None if not has_forms(node) else rewrite(node)
        return results and shaped_like_outputs(results, node)

    return restricted


def _decomposed(node: Node) -> Rewritten:
    if node.x.dtype.name in _FLOATS:
        with suppress(Unsupported, BuildError):
            return step_towards(node, max(node.opset, BASE_OPSET)) or decompose(node)
    return None


def _sum(node: Node) -> Rewritten:
    return [reduce(Value.__add__, node.operands)] if node.x.dtype.name in _FLOATS else None


def _filled(node: Node) -> Rewritten:
    fill = np.zeros((), node.y.dtype) if node.attrs.get("value") is None else node.attrs["value"].reshape(())
    return [op("Expand", node.y._graph.constant(fill), node.x)] if node.y.dtype.name in _NUMBERS else None


def _size(node: Node) -> Rewritten:
    return [op("ReduceProd", op("Shape", node.x), keepdims=0)] if node.x.shape else None


def _sign(node: Node) -> Rewritten:
    x = node.x
    return [op("Where", x > 0, _like(x, 1), op("Where", x < 0, -1, x))] if _is_float(x) else None


def _log_softmax(node: Node) -> Rewritten:
    if node.opset < 13 or not _is_float(node.x) or node.x.shape is None:
        return None
    x, axis = core.widened(node.x), node.attr("axis")
    shifted = x - x.max(axis, keepdims=True)
    return [(shifted - shifted.exp().sum(axis, keepdims=True).log()).astype(node.y.dtype)]


def _total(node: Node) -> Rewritten:
    """Reduces a whole tensor in two stages. In one, it would drift, or be summed in float64 on the CPU."""
    x, fixed = node.x, core.fixed_shape(node.x)
    is_whole = node.y.shape is not None and set(node.y._type.shape or ()) <= {1}
    if not is_whole or x.dtype != FLOAT32 or x.shape is None or (fixed is not None and math.prod(fixed) < 64 * _ROWS):
        return None
    if fixed is None and node.origin.phase != "forward":
        return None
    count = core.count(x)
    rows = x.ravel().pad([0, _ROWS - count % _ROWS]).reshape(_ROWS, count // _ROWS + 1)
    total = op("ReduceSum", op("ReduceSum", rows, [1], keepdims=0), keepdims=0)
    return [(total / count if node.op == "ReduceMean" else total).reshape(node.y.shape)]


def _conv(node: Node) -> Rewritten:
    """The kernel's shortcuts for 1 x 1 and whole-image windows ignore padding that is only at the end."""
    x, w = node.operands[:2]
    if x.shape is None or (kernel := node.attr("kernel_shape") or (w.shape and core.dims(w)[2:])) is None:
        return None
    begins, ends = zip(*map(padding, read_windows(node.attr, kernel), core.dims(x)[2:]), strict=True)
    if any(isinstance(n, int) and n for n in begins) or all(isinstance(n, int) and not n for n in ends):
        return None
    padded = x.pad([0, 0, *begins, 0, 0, *ends])
    return emit_at(node.opset, node, [padded, *node.inputs[1:]], pads=None, auto_pad=None)


def _log(node: Node) -> Rewritten:
    x = node.x
    return [op("Where", x > 0, node.y, op("Where", x == 0, _like(x, -math.inf), math.nan))] if _is_float(x) else None


def _keeping_nan(node: Node) -> Rewritten:
    return [op("Where", op("Equal", node.x, node.x), node.y, node.x)] if _is_float(node.x) else None


def _clip(node: Node) -> Rewritten:
    """Max and Min keep a NaN, where Relu and Clip do not."""
    x, low, high = (node.x, 0, None) if node.op == "Relu" else map(node.input, range(3))
    if not _is_float(node.x) or node.attrs or (low is None and high is None):
        return None
    x = x if low is None else op("Max", x, low)
    return [op("Identity", x) if high is None else op("Min", x, high)]


def _softmax(node: Node) -> Rewritten:
    """The kernel gives zeros for a row with a NaN."""
    if node.opset < 13 or not _is_float(node.x):
        return None
    return [node.y / op("ReduceSum", node.y, [node.attr("axis")])]


def constant_exponent(node: Node) -> float | None:
    """The exponent of a Pow of floats, if it is a constant scalar."""
    exponent = node.operands[1]._type
    return float(exponent.numbers[0]) if exponent.shape == () and exponent.numbers and _is_float(node.x) else None


def _power(node: Node) -> Rewritten:
    exponent = constant_exponent(node)
    if exponent is not None and exponent < 0:
        return [op("Reciprocal", op("Pow", node.x, -exponent))]
    return [node.x.sqrt()] if exponent == 0.5 else None


def _or(node: Node) -> Rewritten:
    return [op("Not", op("And", *(op("Not", x) for x in node.operands)))]


def _counting(node: Node) -> Rewritten:
    """A Cast of a Range of int64s from 0, as the positions of a random mask are."""
    source = node.x._node
    if not (source and source.op == "Range" and node.x.dtype.name == "int64" and node.y.dtype.name in _NUMBERS):
        return None
    if (source.x._type.numbers, source.operands[2]._type.numbers) != ((0,), (1,)):
        return None
    return [op("Range", *(x.astype("int32") for x in source.operands)).astype(node.y.dtype)]


def _constant_operand(node: Node, *dtypes: str) -> int | None:
    array = node.operands[1]._array
    return int(array) if array is not None and array.shape == () and node.x.dtype.name in dtypes else None


def _shift(node: Node) -> Rewritten:
    if (bits := _constant_operand(node, "uint32")) is None or bits >= 32:
        return None
    return [op("Div" if node.attr("direction") == "RIGHT" else "Mul", node.x, np.uint32(2**bits))]


def _low_bits(node: Node) -> Rewritten:
    if (mask := _constant_operand(node, "int32", "uint32")) is None or mask & (mask + 1) or not 0 <= mask < 2**31:
        return None
    x, period = node.x.astype("uint32"), np.uint32(mask + 1)
    return [(x - op("Div", x, period) * period).astype(node.y.dtype)]


def _like(x: Value, number: float) -> Value:
    return core.full(x._graph, (), number, x.dtype)


def _is_float(x: Value) -> bool:
    return x.dtype.name in _FLOATS


# The kernels that are wrong without these forms. Those of the normalizations square before they centre.
REWRITTEN: dict[str, Rewrite] = {
    **dict.fromkeys(NORMALIZATIONS, _decomposed),
    **dict.fromkeys(["Tanh", "HardSigmoid"], _keeping_nan),
    **dict.fromkeys(["Relu", "Clip"], _clip),
    "Conv": _conv,
    "Einsum": _decomposed,
    "Log": _log,
    "Pow": _power,
    "Softmax": _softmax,
}
_FORMS: dict[str, Rewrite] = {
    **REWRITTEN,
    **dict.fromkeys(["Attention", "Celu", "Mean", "Mish", "Swish"], _decomposed),
    **dict.fromkeys(["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"], _decomposed),
    **dict.fromkeys(["ReduceSum", "ReduceMean"], _total),
    "Sum": _sum,
    "ConstantOfShape": _filled,
    "Size": _size,
    "Sign": _sign,
    "LogSoftmax": _log_softmax,
    "Or": _or,
    "Cast": _counting,
    "BitShift": _shift,
    "BitwiseAnd": _low_bits,
}
