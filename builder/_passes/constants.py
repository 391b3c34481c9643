"""Folds nodes on small constants with NumPy, for the ops whose meaning in NumPy is beyond doubt."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from builder._ir.array import core
from builder._ir.node import Node
from builder._ops import traits
from builder._ops.versions import Rewritten
from verify._exports import MAX_CONTENTS, Array

_DTYPES = frozenset(map(np.dtype, ["bool", "int32", "int64", "uint32", "uint64", "float32", "float64"]))


def fold_small_constants(node: Node) -> Rewritten:
    """Replaces a node by its result, if that and all of its inputs are small constants."""
    if node.inputs and node.inputs[0] is not None and node.inputs[0]._array is None:
        return None  # the usual case, quickly
    compute, arrays = _COMPUTE.get(node.op), [None if x is None else x._array for x in node.inputs]
    if compute is None or node.opset < 7 or any(x._array is None or x.dtype not in _DTYPES for x in node.operands):
        return None
    shape = core.fixed_shape(node.y)
    if shape is None or node.y.dtype not in _DTYPES:
        return None
    if max(math.prod(shape), *(array.size for array in arrays if array is not None)) > MAX_CONTENTS:
        return None
    try:
        with np.errstate(divide="raise", invalid="raise", over="raise"):
            if (result := compute(node, *arrays)) is None:
                return None
            array = np.asarray(result).astype(node.y.dtype).reshape(shape)
    except (FloatingPointError, IndexError, ValueError):
        return None  # the runtime decides what happens then
    return [node.y._graph.constant(array, node.y.name)]


def _divide(node: Node, a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _slice(node: Node, data: Array, *bounds: Array | None) -> Any:
    given = [None if bound is None else bound.tolist() for bound in bounds]
    listed: list[Any] = [*(given or map(node.attr, ("starts", "ends", "axes"))), None, None]
    starts, ends, axes, steps = listed[:4]
    if any(step < 0 for step in steps or ()):
        return None
    key = [slice(None)] * data.ndim
    for position, axis in enumerate(axes or range(len(starts))):
        key[axis] = slice(starts[position], ends[position], steps and steps[position])
    return data[tuple(key)]


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def compute(node: Node, data: Array, axes: Array | None = None) -> Any:
        listed = tuple(node.attr("axes") or () if axes is None else axes.tolist())
        return function(data, listed if listed or node.attr("noop_with_empty_axes") else None)

    return compute


def _of_inputs(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *arrays: function(*arrays)


def _variadic(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *arrays: reduce(function, arrays)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Equal": np.equal,
    "Exp": np.exp,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "MatMul": np.matmul,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": lambda a, b: a**b if a.dtype.kind == "f" else None,
    "Range": lambda start, limit, delta: np.arange(start, limit, delta) if start.dtype.kind == "i" else None,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "Where": np.where,
    "Xor": np.logical_xor,
    # The result is cast and reshaped to the output's type afterwards.
    **dict.fromkeys(["Cast", *traits.VIEWS], lambda x, *_: x),
}

_COMPUTE: dict[str, Callable[..., Any]] = {
    **{op: _of_inputs(function) for op, function in _FUNCTIONS.items()},
    "Concat": lambda node, *parts: np.concatenate(parts, node.attr("axis")),
    "ConstantOfShape": lambda node, shape: np.full(shape, np.ravel(node.attrs.get("value", 0))[0]),
    "Div": _divide,
    "Expand": lambda node, x, _: np.broadcast_to(x, node.y.shape),
    "Gather": lambda node, data, indices: np.take(data, indices, node.attr("axis")),
    "Max": _variadic(np.maximum),
    "Min": _variadic(np.minimum),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Slice": _slice,
    "Sum": _variadic(np.add),
    "Tile": lambda node, x, repeats: np.tile(x, repeats),
    "Transpose": lambda node, x: x.transpose(node.attr("perm")),
}
