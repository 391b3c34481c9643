"""The basic helpers with which Value's methods, layers and gradient rules make nodes and read shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from builder._ir import literals
from builder._ir.dim import Dim, SizeComparison
from builder._ir.value import Value
from builder._util.errors import BuildError
from verify import Finding
from verify._exports import INT64, DType, Type, at_least_float32, elem_type, is_float, product, unknown

if TYPE_CHECKING:
    from builder._ir.graph import Graph

Dims = Sequence[Any]  # of ints and Dims
USUAL_SIZE = 32  # the size that cost estimates assume for a symbolic axis


def graph_of(*operands: Any) -> Graph:
    for operand in operands:
        if isinstance(operand, Value):
            return operand._graph
        if isinstance(operand, Dim | SizeComparison):
            return operand._source._graph
    raise BuildError(f"Expected a Value, not {operands[0]!r:.80}. Make one with b.input or b.constant.")


def op(name: str, /, *inputs: Any, **attrs: Any) -> Value:
    """A node with one output, in the graph of its inputs."""
    return graph_of(*inputs).emit(name, inputs, attrs)[0]


def refuse(value: Value, op_name: str, rule: str, problem: str, fix: str) -> NoReturn:
    """Raises a VerifyError that cites the verifier's `rule`, for a fault that verifying the node would miss."""
    graph = value._graph
    raise graph.refusal(op_name, [Finding("error", rule, graph.prefix + op_name, f"{problem}\n{fix}")])


def rank(x: Value) -> int:
    if x._type.shape is None or x._type.containers:
        raise BuildError(
            f"{x._graph.origin()}: this needs a tensor of known rank, but {x.name!r} is {x._type}. "
            "Give it a rank with .reshape(...)."
        )
    return len(x._type.shape)


def normal_axis(x: Value, axis: int, extra: int = 0) -> int:
    """An axis of `x`, or of `x` with `extra` more axes, counted from the front."""
    total = rank(x) + extra
    if not isinstance(axis, Integral) or not -total <= axis < total:
        choice = f"Choose an int from {-total} to {total - 1}." if total else "A scalar has no axes."
        raise BuildError(f"{x._graph.origin()}: {x.name!r} is {x._type}, and has no axis {axis!r}. {choice}")
    return int(axis) % total


def dims(x: Value) -> list[Any]:
    """The sizes of `x`: ints where they are fixed, and else Dims, which are read at run time."""
    sizes = x._type.shape if x._type.shape is not None else range(rank(x))
    return [s if isinstance(s, int) else Dim(s, x, partial(length, x, axis)) for axis, s in enumerate(sizes)]


def length(x: Value, axis: int) -> Value:
    return op("Gather", op("Shape", x), axis if x._type.shape is None else normal_axis(x, axis))


def count(x: Value) -> Any:
    return Dim(unknown(), x, partial(op, "Size", x)) if x._type.shape is None else math.prod(dims(x))


def usual_count(x: Value) -> int:
    """A guess at the number of elements, for choosing between equivalent forms. 0 if the rank is unknown."""
    total = 0 if x._type.shape is None else product(x._type.shape)
    return total if isinstance(total, int) else sum(n * USUAL_SIZE ** len(symbols) for symbols, n in total.terms)


def fixed_shape(x: Value) -> tuple[int, ...] | None:
    shape: Any = x._type.shape
    return shape if shape is not None and all(isinstance(size, int) for size in shape) else None


def same_shape(a: Value, b: Value) -> bool:
    """Whether two values are certain to have one shape."""
    return a._type.shape is not None and a._type.shape == b._type.shape


def shape_of(x: Value) -> Value:
    fixed = fixed_shape(x)
    return op("Shape", x) if fixed is None else x._graph.constant(np.array(fixed, INT64))


def cast(x: Value, dtype: Any) -> Value:
    dtype = literals.to_dtype(dtype)
    # A state is read here, and not where the result is used.
    return x._graph.read(x) if x.dtype == dtype else op("Cast", x, to=elem_type(dtype))


def widened(x: Value) -> Value:
    """A float of under 32 bits as float32, and any other value as it is. float16 counts exactly only up to 2,048."""
    return x.astype(at_least_float32(x.dtype) if is_float(x.dtype) else x.dtype)


def full(graph: Graph, shape: Value | Dims, fill: float, dtype: DType) -> Value:
    if not isinstance(shape, Value) and not len(shape):
        return graph.constant(np.array(fill, dtype))
    return graph.emit("ConstantOfShape", [shape], {"value": np.array([fill], dtype)})[0]


def full_like(x: Value, fill: float) -> Value:
    return shaped_like(full(x._graph, () if x._type.shape == () else shape_of(x), fill, x.dtype), x)


def shaped_like(value: Value, like: Value) -> Value:
    """`value`, which is known to have the shape of `like` at run time, with that shape in its type."""
    shape = like._type.shape
    if shape is None or value._type.shape == shape:
        return value
    return value._graph.assume(value, Type(value.dtype, shape, containers=value._type.containers))


def behind_identities(x: Value) -> Value:
    """The value that `x` repeats. It may have a vaguer type, and a gradient that `x` stops."""
    while x._node and x._node.op == "Identity":
        x = x._node.x
    return x


def is_filled_with(x: Value, fill: float) -> bool:
    """Whether a ConstantOfShape of this number makes `x`."""
    node = x._node
    return bool(node and node.op == "ConstantOfShape" and np.all(node.attrs.get("value", 0) == fill))


def stop_gradient(x: Value) -> Value:
    return x._graph.assume(x, x._type, stop_gradient=True)


def arange(graph: Graph, stop: int | Dim) -> Value:
    if isinstance(stop, int) and stop <= 64:
        return graph.constant(np.arange(stop, dtype=INT64))
    return graph.emit("Range", [0, stop, 1], {})[0]


def guarded_indices(indices: Value, limit: int | Dim) -> Value:
    """`indices`, with each negative one moved out of range, where Gather refuses it instead of wrapping."""
    return op("Where", indices < 0, limit, indices)


def on_failure(result: Value, message: str | None) -> Value:
    """Sets the message that the user gets if the node that makes `result` fails at run time."""
    assert result._node
    result._node.failure_message = message
    return result
