"""Writes the ops that WebGPU lacks in ops that it has. Each would otherwise take a round trip through the host."""

import math
from contextlib import suppress
from functools import reduce

import numpy as np

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.decompositions import decompose
from builder._ops.versions import Rewrite, Rewritten, Unsupported
from builder._passes.driver import Rewrites, by_op, shaped_like_outputs
from builder._runtime.webgpu.indices import Indices
from builder._util.errors import BuildError
from verify._exports import FLOAT32

FIRST_OPSET = 13  # that has all the ops of these forms
_ROWS = 1024
_FLOATS = ("float32", "float16")
_NUMBERS = (*_FLOATS, "int32", "uint32")


def webgpu_forms() -> Rewrites:
    """The rewrites for one pass."""
    return [_where_possible(Indices()), _where_possible(by_op(_FORMS))]


def _where_possible(rewrite: Rewrite) -> Rewrite:
    def restricted(node: Node) -> Rewritten:
        results = None if node.foreign or node.y._graph.opset < FIRST_OPSET else rewrite(node)
        return results and shaped_like_outputs(results, node)

    return restricted


def _decomposed(node: Node) -> Rewritten:
    if node.x.dtype.name in _FLOATS and node.opset >= FIRST_OPSET:
        with suppress(Unsupported, BuildError):
            return decompose(node)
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
    return (
        [op("Where", x > 0, core.full(x._graph, (), 1, x.dtype), op("Where", x < 0, -1, x))] if _is_float(x) else None
    )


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


def _is_float(x: Value) -> bool:
    return x.dtype.name in _FLOATS


_FORMS: dict[str, Rewrite] = {
    **dict.fromkeys(["Mean", "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"], _decomposed),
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
