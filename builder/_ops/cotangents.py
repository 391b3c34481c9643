"""Zeros, sums and dtypes of cotangents: the gradients that flow backward, one for each value.

The cotangent of a sequence is a sequence of the same shapes. That of a 16-bit float is float32: a mean over a million
elements sends each a millionth, of which float16 keeps one digit, and a few more factors would leave zero.
That of a smaller float or of a quantized integer is float32 too.
"""

from collections.abc import Callable
from functools import cache

from attrs import evolve

from builder._ir import loops
from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops import traits
from builder._ops.versions import Unsupported, emit_at
from verify._exports import FLOAT32, DType, Port, Type, elem_type, is_float

_POSITIONS = frozenset(["tensor(int32)", "tensor(int64)"])


@cache
def is_integer(dtype: DType) -> bool:
    """Whether `dtype` is an integer, even one of under 8 bits, which has no `kind` in NumPy."""
    return dtype.name.startswith(("int", "uint"))


def holds_positions(port: Port) -> bool:
    """Whether an op's input or output is for indices, axes or sizes, rather than for data."""
    return port.kinds <= _POSITIONS


def cotangent_type(type_: Type) -> Type:
    return evolve(type_, dtype=FLOAT32, contents=None) if _is_narrow(type_.dtype) or is_integer(type_.dtype) else type_


def as_cotangent(g: Value) -> Value:
    """A tensor or a sequence, cast to the dtype of its cotangent."""
    return cast(g, cotangent_type(g._type).dtype)


def widened_node(node: Node, integers: bool = False) -> Node:
    """`node` as its gradient rule sees it: with small floats, and with `integers` all its data, as float32."""
    narrow = [x for x in (*node.operands, *node.outputs) if _is_narrow(x.dtype)]
    if integers:
        ports = [(x, node.schema.input(index)) for index, x in enumerate(node.inputs) if x is not None]
        ports += [(y, node.schema.output(y._index)) for y in node.outputs]
        narrow += [x for x, port in ports if is_integer(x.dtype) and not holds_positions(port)]
    tensors = [x for x in narrow if not x._type.containers]
    # Dropout's gradient adds the mask to this very node's outputs, and QuantizeLinear's needs the range of their dtype.
    if not tensors or node.op in ("Dropout", "QuantizeLinear"):
        return node
    wide: dict[Value | None, Value] = {x: x.astype(FLOAT32) for x in tensors}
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


def _is_narrow(dtype: DType) -> bool:
    return 0 < dtype.itemsize <= 2 and is_float(dtype)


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
