"""The nodes that a kernel can compute, and the C expression of each elementwise one."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from builder._ir.array import core
from builder._ir.node import Node
from builder._ir.value import Value
from verify._exports import BOOL, FLOAT32, DType, Shape

MAX_RANK = 8  # as in runtime.h
INT32, UINT32 = np.dtype("int32"), np.dtype("uint32")
C_TYPES = {FLOAT32: "float", BOOL: "uint8_t", INT32: "int32_t", UINT32: "uint32_t"}
SUMS = "ReduceSum", "ReduceSumSquare", "ReduceMean"
RESHAPING = *SUMS, "Concat"  # a kernel loops over the shape of their input, and not over that of their result
_MAX_PARTIALS, _MIN_TERMS = 2**15, 64
_MAX_PIECES, _MIN_PIECE = 8, 1024  # of a Concat

_ANY = {
    "Identity": "{0}",
    "Add": "{0} + {1}",
    "Sub": "{0} - {1}",
    "Mul": "{0} * {1}",
    "Neg": "-{0}",
    "Where": "{0} ? {1} : {2}",
    "Equal": "{0} == {1}",
    "Less": "{0} < {1}",
    "LessOrEqual": "{0} <= {1}",
    "Greater": "{0} > {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "Not": "!{0}",
    **dict.fromkeys(["And", "BitwiseAnd"], "{0} & {1}"),
    **dict.fromkeys(["Or", "BitwiseOr"], "{0} | {1}"),
    **dict.fromkeys(["Xor", "BitwiseXor"], "{0} ^ {1}"),
}
_FLOAT = {
    "Div": "{0} / {1}",
    "Reciprocal": "1.f / {0}",
    "Abs": "__builtin_fabsf({0})",
    "Sqrt": "__builtin_sqrtf({0})",
    "Relu": "{0} < 0 ? 0.f : {0}",
    "IsNaN": "{0} != {0}",
    **{op: f"native_{op.lower()}({{0}})" for op in ("Erf", "Exp", "Sigmoid", "Tanh")},
}


def shape_of(value: Value) -> Shape:
    shape = value._type.shape
    assert shape is not None
    return shape


def is_fusible(node: Node) -> bool:
    """Whether a kernel can compute the node, and its shapes say along which axes each operand broadcasts."""
    if node.foreign or node.frames or node.failure_message or node.opset < 7 or len(node.outputs) != 1:
        return False
    if not all(map(_is_plain, (node.y, *data_of(node)))):
        return False
    if node.op == "Concat":
        return _has_equal_pieces(node)
    if node.op in SUMS:
        axes, keeps = summed_axes(node), node.attr("keepdims")
        left = tuple(1 if k in axes else size for k, size in enumerate(shape_of(node.x)) if keeps or k not in axes)
        return node.y.dtype == FLOAT32 and bool(axes) and shape_of(node.y) == left and not _is_shallow(node)
    columns = zip_longest(*(shape_of(x)[::-1] for x in node.operands), fillvalue=1)
    fits = [set(sizes) - {1} for sizes in columns] == [{size} - {1} for size in shape_of(node.y)[::-1]]
    return fits and expression(node, ["x"] * len(node.operands)) is not None


def data_of(node: Node) -> list[Value]:
    """The operands whose elements a kernel reads."""
    return [node.x] if node.op in SUMS else node.operands


def summed_axes(node: Node) -> set[int]:
    """The axes that a sum reduces. There are none if they are known only at run time."""
    rank, given = len(shape_of(node.x)), node.input(1)
    axes = node.attrs.get("axes", ()) if given is None else given._type.numbers
    if axes is None or (not axes and node.attrs.get("noop_with_empty_axes")):
        return set()
    return {axis % rank for axis in axes or range(rank)}


def expression(node: Node, operands: Sequence[str]) -> str | None:
    """The C expression for one element of the node's result, given the names of its operands' elements."""
    template = _ANY.get(node.op) or (_FLOAT.get(node.op) if node.operands and node.x.dtype == FLOAT32 else None)
    if template:
        return template.format(*operands)
    return _SPECIAL[node.op](node, *operands) if node.op in _SPECIAL else None


def literal(number: Any, dtype: DType = FLOAT32) -> str:
    if dtype != FLOAT32:
        return f"(({C_TYPES[dtype]}){int(number)}ll)"
    if math.isnan(number):
        return '__builtin_nanf("")'
    return f"({'-' * (number < 0)}__builtin_inff())" if math.isinf(number) else f"({float(number).hex()}f)"


def scalar(value: Value) -> Any:
    """The number of a constant of one element, or else None."""
    return value._array.item() if value._array is not None and value._array.size == 1 else None


def _is_plain(value: Value) -> bool:
    type_ = value._type
    return type_.dtype in C_TYPES and not type_.containers and type_.shape is not None and len(type_.shape) <= MAX_RANK


def _has_equal_pieces(concat: Node) -> bool:
    """Whether a Concat joins a few large tensors of one shape, along an axis of fixed size."""
    pieces, sizes, axis = concat.operands, list(shape_of(concat.x)), concat.attr("axis")
    if not isinstance(sizes[axis], int) or len(pieces) > _MAX_PIECES or core.usual_count(concat.x) < _MIN_PIECE:
        return False
    sizes[axis] *= len(pieces)
    return all(core.same_shape(x, concat.x) for x in pieces) and shape_of(concat.y) == tuple(sizes)


def _is_shallow(total: Node) -> bool:
    """Whether a sum adds up a few large tensors. Its partial sums in float64 would cost more than its terms."""
    results, is_along_rows = core.usual_count(total.y), len(shape_of(total.x)) - 1 in summed_axes(total)
    return not is_along_rows and results > _MAX_PARTIALS and core.usual_count(total.x) < _MIN_TERMS * results


def _cast(node: Node, x: str) -> str | None:
    if node.y.dtype == BOOL:
        return f"{x} != 0"
    return None if node.x.dtype == FLOAT32 != node.y.dtype else x  # C leaves floats out of an int's range undefined


def _clip(node: Node, x: str, *given: str) -> str | None:
    if node.opset < 11 or node.y.dtype != FLOAT32:
        return None
    names, largest = iter(given), np.finfo(FLOAT32).max
    low, high = (literal(sign * largest) if node.input(k) is None else next(names) for k, sign in ((1, -1), (2, 1)))
    raised = f"({x} < {low} ? {low} : {x})"
    return f"{high} < {raised} ? {high} : {raised}"


def _extreme(node: Node, *operands: str) -> str | None:
    beats = ">" if node.op == "Max" else "<"
    return "({0} {2} {1}) | ({0} != {0}) ? {0} : {1}".format(*operands, beats) if len(operands) == 2 else None


def _power(node: Node, x: str, _: str) -> str | None:
    exponent = scalar(node.operands[1])
    return " * ".join([x] * int(exponent)) if exponent in (1, 2, 3) and node.y.dtype == FLOAT32 else None


def _shift(node: Node, x: str, _: str) -> str | None:
    count = scalar(node.operands[1])
    operator = "<<" if node.attr("direction") == "LEFT" else ">>"
    return f"{x} {operator} {count}" if count in range(32) and node.y.dtype == UINT32 else None


def _integer_quotient(node: Node, x: str, divisor: str) -> str | None:
    return f"{x} / {divisor}" if (scalar(node.operands[1]) or 0) > 0 else None


def _hard_sigmoid(node: Node, x: str) -> str:
    line = f"({literal(node.attr('alpha'))} * {x} + {literal(node.attr('beta'))})"
    return f"{line} < 0 ? 0.f : {line} > 1 ? 1.f : {line}"


_SPECIAL: dict[str, Callable[..., str | None]] = {
    "BitShift": _shift,
    "Cast": _cast,
    "Clip": _clip,
    "Div": _integer_quotient,
    "Gelu": lambda node, x: f"native_{'tanh_' * (node.attr('approximate') == 'tanh')}gelu({x})",
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda node, x: f"{x} < 0 ? {literal(node.attr('alpha'))} * {x} : {x}",
    "Max": _extreme,
    "Min": _extreme,
    "Pow": _power,
    "Sum": lambda node, *operands: " + ".join(operands),
}
