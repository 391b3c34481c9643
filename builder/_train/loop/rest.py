"""The graph that goes on from values that were joined over the batches."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops import traits
from builder._passes.copy import Copy
from verify._exports import Array, DType, Type, at_least_float32, is_float

_ARITHMETIC = traits.BROADCASTING | {"Cast", "Identity", "Neg", "Abs", "Sqrt", "Log", "Exp", "Reciprocal"}


class Rest(Copy):
    """Computes `outputs` from the values `given`, each of which becomes an input.

    Arithmetic on 16-bit scalars is done in float32, since a sum over all the data soon passes 65,504.
    """

    def __init__(self, source: Graph, outputs: Iterable[Value], given: Iterable[Value]) -> None:
        self._names = {value: f"<part {index}>" for index, value in enumerate(given)}
        self._wide: dict[Value, Value] = {}  # each 16-bit copy, to the float32 that it is rounded from
        super().__init__(source, outputs, source.opset)
        self.outputs = [self._wide.get(value, value) for value in self.outputs]

    def feeds(self, joint: Mapping[Value, Array]) -> dict[str, Array]:
        """For the inputs that stand for the given values."""
        feeds = {}
        for value, array in joint.items():
            rounded = array if is_float(value.dtype) or array.dtype.kind != "f" else np.rint(array)
            with np.errstate(invalid="ignore", over="ignore"):
                feeds[self._names[value]] = np.asarray(rounded, _working_dtype(value), order="C")
        return feeds

    def outer(self, value: Value) -> Value:
        return self._input(value) if value in self._names else super().outer(value)

    def copy(self, node: Node, outputs: list[Value]) -> Sequence[Value]:
        copies = zip(outputs, super().copy(node, outputs), strict=True)
        return [self._input(y) if y in self._names else copy for y, copy in copies]

    def copy_node(self, node: Node) -> Sequence[Value]:
        values = [*node.operands, node.y]
        scalar = node.op in _ARITHMETIC and all(value.shape == () for value in values)
        if not scalar or all(_working_dtype(value) == value.dtype for value in values):
            return super().copy_node(node)
        inputs = [self._wide.get(self[x], self[x]).astype(_working_dtype(x)) for x in node.operands]
        if node.op == "Cast":
            return [self._narrowed(inputs[0].astype(_working_dtype(node.y)), node.y)]
        return [self._narrowed(self.graph.emit(node.op, inputs, node.attrs, opset=node.opset)[0], node.y)]

    def _input(self, value: Value) -> Value:
        type_ = Type(_working_dtype(value), value._type.shape)
        return self._narrowed(Value(self.graph, self._names[value], type_, "input"), value)

    def _narrowed(self, wide: Value, like: Value) -> Value:
        narrow = wide.astype(like.dtype)
        self._wide[narrow] = wide
        return narrow


def _working_dtype(value: Value) -> DType:
    return at_least_float32(value.dtype) if is_float(value.dtype) and value.shape == () else value.dtype
