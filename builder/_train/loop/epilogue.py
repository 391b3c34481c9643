"""The epilogue of a computation: the part that runs once, on values that were joined over all batches."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from builder._ir.copy import CopyHooks
from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops import traits
from builder._passes.driver import run_pass
from verify._exports import Array, DType, Type, at_least_float32, is_float

_ARITHMETIC = traits.BROADCASTING | {"Cast", "Identity", "Neg", "Abs", "Sqrt", "Log", "Exp", "Reciprocal"}


class Epilogue:
    """A graph that computes `outputs` from the values `given`, each of which becomes an input.

    Arithmetic on 16-bit scalars is done in float32, since a sum over all the data soon passes 65,504.
    """

    def __init__(self, source: Graph, outputs: Iterable[Value], given: Iterable[Value]) -> None:
        self._names = {value: f"<part {index}>" for index, value in enumerate(given)}
        widen = _WidenScalars()
        copy = run_pass(source, outputs, [_CutAt(self._names, widen), widen])
        self.graph, self.outputs = copy.graph, [widen.unrounded(value) for value in copy.outputs]

    def feeds(self, joint: Mapping[Value, Array]) -> dict[str, Array]:
        """The feeds for the inputs that stand for the given values."""
        feeds = {}
        for value, array in joint.items():
            rounded = array if is_float(value.dtype) or array.dtype.kind != "f" else np.rint(array)
            with np.errstate(invalid="ignore", over="ignore"):
                feeds[self._names[value]] = np.asarray(rounded, _working_dtype(value), order="C")
        return feeds


class _WidenScalars(CopyHooks):
    """Does arithmetic on 16-bit scalars in float32, and rounds a result only for the other nodes that read it."""

    def __init__(self) -> None:
        self._unrounded: dict[Value, Value] = {}

    def before_node(self, node: Node) -> Sequence[Value] | None:
        values = [*node.operands, node.y]
        scalar = node.op in _ARITHMETIC and all(value.shape == () for value in values)
        if not scalar or all(_working_dtype(value) == value.dtype for value in values):
            return None
        inputs = [self.unrounded(self.copy[x]).astype(_working_dtype(x)) for x in node.operands]
        if node.op == "Cast":
            return [self.rounded(inputs[0].astype(_working_dtype(node.y)), node.y)]
        return [self.rounded(self.copy.graph.emit(node.op, inputs, node.attrs, opset=node.opset)[0], node.y)]

    def rounded(self, wide: Value, like: Value) -> Value:
        narrow = wide.astype(like.dtype)
        self._unrounded[narrow] = wide
        return narrow

    def unrounded(self, value: Value) -> Value:
        return self._unrounded.get(value, value)


class _CutAt(CopyHooks):
    """Replaces each value in `names` by an input of that name."""

    def __init__(self, names: Mapping[Value, str], widen: _WidenScalars) -> None:
        self._names, self._widen = names, widen

    def leaf(self, value: Value) -> Value | None:
        return self._input(value) if value in self._names else None

    def after_node(self, node: Node, outputs: Sequence[Value], copies: Sequence[Value]) -> Sequence[Value]:
        return [self._input(y) if y in self._names else copy for y, copy in zip(outputs, copies, strict=True)]

    def _input(self, value: Value) -> Value:
        type_ = Type(_working_dtype(value), value._type.shape)
        return self._widen.rounded(Value(self.copy.graph, self._names[value], type_, "input"), value)


def _working_dtype(value: Value) -> DType:
    return at_least_float32(value.dtype) if is_float(value.dtype) and value.shape == () else value.dtype
