"""Zeros, sums and dtypes of cotangents: the gradients that flow backward, one for each value.

The cotangent of a sequence is a sequence of the same shapes. That of a 16-bit float is float32: a mean over a million
elements sends each a millionth, of which float16 keeps one digit, and a few more factors would leave zero.
"""

from collections.abc import Callable

from attrs import evolve

from builder._ir import loops
from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops import traits
from builder._ops.versions import Unsupported, emit_at
from verify._exports import FLOAT32, DType, Type, elem_type, is_float


def cotangent_type(type_: Type) -> Type:
    return evolve(type_, dtype=FLOAT32, contents=None) if _is_half(type_.dtype) else type_


def as_cotangent(g: Value) -> Value:
    """A tensor or a sequence, cast to the dtype of its cotangent."""
    return cast(g, cotangent_type(g._type).dtype)


def widened_node(node: Node) -> Node:
    """`node` as its gradient rule sees it: with its 16-bit tensors in the dtype of their cotangents."""
    halves = [x for x in (*node.operands, *node.outputs) if _is_half(x.dtype) and not x._type.containers]
    if not halves or node.op == "Dropout":  # Dropout's gradient adds the mask to this very node's outputs
        return node
    wide: dict[Value | None, Value] = {x: x.astype(FLOAT32) for x in halves}
    twin = evolve(node, inputs=tuple(wide.get(x, x) for x in node.inputs))
    if node.op in traits.EXTREMES:
        # The gradient compares the result with the operands, and onnxruntime may round only the result to 16 bits.
        twin.outputs = list(emit_at(node.opset, node, twin.inputs))
    else:
        twin.outputs = [wide.get(y, y) for y in node.outputs]
    return twin


def cast(g: Value, dtype: DType) -> Value:
    return g if g.dtype == dtype else _map(lambda item: item.astype(dtype), dtype, g)


def zeros_like(x: Value) -> Value:
    """A cotangent of zero for `x`."""
    return _map(lambda item: core.full_like(as_cotangent(item), 0), cotangent_type(x._type).dtype, x)


def add(a: Value, b: Value) -> Value:
    return _map(lambda left, right: left + right, a.dtype, a, b)


def _is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def _map(function: Callable[..., Value], dtype: DType, first: Value, *others: Value) -> Value:
    """Applies `function` to tensors, or element by element to sequences. Its results have `dtype`."""
    if not first._type.containers:
        return function(first, *others)
    if "optional" in first._type.containers:
        raise Unsupported("An optional value has no gradient. Unwrap it before it depends on what is trained.")

    def append(index: Value, carried: list[Value]) -> loops.BodyResults:
        return [op("SequenceInsert", *carried, function(*(op("SequenceAt", x, index) for x in (first, *others))))], []

    empty = first._graph.emit("SequenceEmpty", [], {"dtype": elem_type(dtype)})
    return loops.repeat(op("SequenceLength", first), empty, append)[0][0]
