"""Python numbers, lists, arrays and symbolic dims as operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from builder._ir.dim import Dim, SizeComparison
from builder._ir.value import Value
from builder._util.errors import BuildError
from verify._exports import BOOL, FLOAT32, INT64, Array, DType, Schema, Type, dtype_name, is_float, tensor_dtypes

if TYPE_CHECKING:
    from builder._ir.graph import Graph


_DTYPES = {dtype: dtype for dtype in tensor_dtypes().values()}
# The Python numbers that need no check to take a dtype.
_SAFE_KINDS: dict[DType | None, tuple[type, ...]] = {
    FLOAT32: (int, float),
    np.dtype(float): (int, float),
    INT64: (int,),
}
_SAFE_MAGNITUDE = 2**24
_COMPUTED = (Value, Dim, SizeComparison)
_TAKES_COMPARISONS = frozenset(["Where", "And", "Or", "Xor", "Not", "Cast", "CastLike", "Add", "Sub", "Mul", "If"])


def to_dtype(spec: Any) -> DType:
    """The ONNX dtype that a name, a type or a NumPy dtype stands for."""
    if spec is not None:
        with suppress(TypeError, KeyError):
            dtype = np.dtype(object if isinstance(spec, str) and spec == "string" else spec)
            return np.dtype(object) if dtype.kind == "U" else _DTYPES[dtype.newbyteorder("=")]
    raise BuildError(f'{spec!r:.80} is not a dtype of ONNX. Use one such as "float32", "int64" or "bool".')


def to_array(data: Any, dtype: Any = None) -> Array:
    """A copy of `data`. An array keeps its dtype; Python floats are float32, and ints int64."""
    array = _numbers(data)
    if dtype is None:
        bare_float = array.dtype.kind == "f" and not _has_dtype(data)
        dtype = FLOAT32 if bare_float else array.dtype
    dtype = to_dtype(dtype)
    with np.errstate(invalid="ignore"):
        result = array.astype(dtype, copy=False)
    if dtype.kind in "iu" and array.dtype.kind in "iuf" and not np.array_equal(result, array):
        raise BuildError(f"{data!r:.80} does not fit in {dtype_name(dtype)}. Use a dtype that holds it.")
    return result


def _numbers(data: Any) -> Array:
    try:
        array = np.array(data, order="C")
    except (TypeError, ValueError) as error:
        raise BuildError(f"{data!r:.80} is not an array of numbers: {error}") from None
    if array.dtype.kind == "O" and not all(isinstance(item, str) for item in array.flat):
        raise BuildError(f"{data!r:.80} is not an array. Pass numbers that fit in 64 bits, or strings.")
    return array


def _has_dtype(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return hasattr(data, "dtype")


def is_typed(operand: object) -> bool:
    """Whether an operand keeps its dtype. A Python number is weakly typed, and takes that of the other operands."""
    return isinstance(operand, Value | np.ndarray)


def lift(graph: Graph, operand: Any, like: DType | None = None) -> Value:
    """`operand` as a value of the open frame. Numbers and dims take the dtype `like` where they can."""
    if isinstance(operand, Value):
        return graph.read(operand)
    if type(operand) in _SAFE_KINDS.get(like, ()) and abs(operand) <= _SAFE_MAGNITUDE:
        array, type_ = _scalar(operand, like, math.copysign(1, operand))
        return Value(graph, "constant", type_, "constant", array=array)
    if isinstance(operand, SizeComparison):
        return graph.read(operand._value()).astype(bool if like is None else like)
    if isinstance(operand, Dim):
        size = graph.read(operand._value())
        return size if like is None or like.kind == "b" else size.astype(like)
    if isinstance(operand, list | tuple) and any(isinstance(item, _COMPUTED) for item in operand):
        return _vector(graph, operand, like)
    takes = like is not None and not is_typed(operand) and _can_take(_numbers(operand), like)
    return graph.constant(to_array(operand, like if takes else None))


@lru_cache(maxsize=256)
def _scalar(number: float, dtype: DType, sign: float) -> tuple[Array, Type]:
    """A shared read-only scalar and its type. `sign` only keeps -0.0 apart from 0.0 in the cache."""
    array = np.array(number, dtype)
    array.setflags(write=False)
    return array, Type(dtype, (), (array.item(),))


def _can_take(array: Array, dtype: DType) -> bool:
    kinds = "biuf" if is_float(dtype) or dtype.kind == "c" else "biu" if dtype.kind in "iu" else dtype.kind
    return array.size == 0 or array.dtype.kind in kinds


def _vector(graph: Graph, items: Sequence[Any], like: DType | None) -> Value:
    values = [item for item in items if isinstance(item, Value)]
    if wide := [value for value in values if value._type.shape != ()]:
        raise BuildError(
            f"{graph.origin()}: a list stands for a vector of scalars, but {wide[0].name!r} is {wide[0]._type}. "
            "Join tensors with xp.stack or xp.concat."
        )
    own = BOOL if all(isinstance(item, SizeComparison | bool) for item in items) else INT64
    dtype = like if like is not None else values[0].dtype if values else own
    parts: list[Value] = []
    for computed, run in groupby(items, lambda item: isinstance(item, _COMPUTED)):
        if computed:
            parts += [lift(graph, item, dtype).unsqueeze(0) for item in run]
        else:
            parts.append(lift(graph, list(run), dtype))
    return parts[0] if len(parts) == 1 else graph.emit("Concat", parts, {"axis": 0})[0]


def lift_inputs(graph: Graph, schema: Schema | None, inputs: Sequence[Any]) -> tuple[Value | None, ...]:
    """A node's inputs as values. A number takes the dtype that the schema ties its input to."""
    inputs = list(inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    if schema and schema.op in _TAKES_COMPARISONS:
        for item in inputs[:1] if schema.op == "Where" else inputs:
            graph.habits.check_bool_operand(item)
    return tuple(
        None if item is None else lift(graph, item, None if is_typed(item) else _tied_dtype(schema, index, inputs))
        for index, item in enumerate(inputs)
    )


def _tied_dtype(schema: Schema | None, index: int, inputs: Sequence[Any]) -> DType | None:
    """The dtype that the schema and the other inputs demand of the input at `index`, if any."""
    if schema is None or not schema.inputs:
        return None
    port = schema.input(index)
    peers = [item for other, item in enumerate(inputs) if schema.input(other).variable == port.variable]
    if port.homogeneous:
        for peer in peers:
            if is_typed(peer):
                return to_dtype(peer.dtype)
        if any(isinstance(peer, float) for peer in peers):
            return FLOAT32
    if len(port.kinds) == 1:
        return tensor_dtypes().get(next(iter(port.kinds)))
    return INT64 if port.kinds == {"tensor(int32)", "tensor(int64)"} else None
