"""One node with its inputs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from attrs import field, frozen
from onnx import helper, numpy_helper

from verify._schemas import Schema, attribute_to_proto, find_schema, ir_version
from verify._types import INT64, Array, elem_type


def _describe(inputs: tuple[Array | None, ...]) -> str:
    def describe(array: Array) -> str:
        return str(array.tolist()) if array.dtype == INT64 else f"<{array.dtype} {list(array.shape)}>"

    return f"[{', '.join('None' if array is None else describe(array) for array in inputs)}]"


@frozen(eq=False, kw_only=True)
class NodeCase:
    """A node with an array for each input: `b.emit(case.op, case.inputs, case.attrs, case.outputs)`.

    `to_model` and `emit` turn the int64 inputs, such as pads, into constants. The others are fed under their ONNX
    names.

    Attributes:
        op: The name of the op, such as "Conv".
        opset: The opset that the node is written for.
        inputs: An array for each input, or None for an omitted one.
        attrs: The attributes by name.
        outputs: The number of outputs.
        rule: The identifier of the rule that the node breaks, or None if it is valid.
    """

    op: str
    opset: int
    inputs: tuple[Array | None, ...] = field(repr=_describe)
    attrs: dict[str, Any]
    outputs: int = 1
    rule: str | None = None

    @property
    def feeds(self) -> dict[str, Array]:
        """The arrays to run the node with, by their ONNX names: all inputs but the int64 ones."""
        return {name: array for name, array in self._named() if array is not None and array.dtype != INT64}

    def to_model(self, *, symbolic: bool = False) -> onnx.ModelProto:
        """A model of this node alone. With `symbolic`, every axis of a fed input has a name for its size."""
        schema, feeds = schema_of(self.op, self.opset), self.feeds
        outputs = self._output_infos(schema)
        node = helper.make_node(self.op, [name for name, _ in self._named()], [info.name for info in outputs])
        node.attribute.extend(
            attribute_to_proto(schema, name, value) if name in schema.attributes else helper.make_attribute(name, value)
            for name, value in self.attrs.items()
        )
        inputs = [
            helper.make_tensor_value_info(name, elem_type(array.dtype), _declared_shape(name, array, symbolic))
            for name, array in feeds.items()
        ]
        constants = [
            numpy_helper.from_array(a, name) for name, a in self._named() if a is not None and name not in feeds
        ]
        graph = helper.make_graph([node], self.op, inputs, outputs, constants)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=ir_version(self.opset)
        )

    def emit(self, builder: Any, *, symbolic: bool = False) -> tuple[Any, ...]:
        """Declares the fed inputs in a `Builder` of this opset, adds the node, and gives its outputs."""
        if builder.opset != self.opset:
            raise ValueError(f"The builder has opset {builder.opset}, but the case {self.opset}. Use that one.")
        fed = {name: builder.input(name, a.dtype, _declared_shape(name, a, symbolic)) for name, a in self.feeds.items()}
        operands = [fed.get(name, array) for name, array in self._named()]
        return tuple(builder.emit(self.op, operands, self.attrs, self.outputs))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis would otherwise print every element of every array."""
        printer.text(repr(self))

    def _named(self) -> Iterator[tuple[str, Array | None]]:
        schema = schema_of(self.op, self.opset)
        return (("" if a is None else schema.input(index).name, a) for index, a in enumerate(self.inputs))

    def _output_infos(self, schema: Schema) -> list[onnx.ValueInfoProto]:
        """The outputs, with the dtype and rank that onnx.checker demands. The code under test must find the sizes."""
        arrays = [array for array in self.inputs if array is not None]
        rank = 2 + arrays[1].size if self.op == "Col2Im" else arrays[0].ndim
        dtypes = [np.dtype("int32") if self.op == "ConvInteger" else arrays[0].dtype, INT64][: self.outputs]
        return [
            helper.make_tensor_value_info(schema.output(index).name, elem_type(dtype), [None] * rank)
            for index, dtype in enumerate(dtypes)
        ]


def schema_of(op: str, opset: int) -> Schema:
    schema = find_schema(op, opset)
    assert schema, f"Opset {opset} does not have {op}."
    return schema


def _declared_shape(name: str, array: Array, symbolic: bool) -> list[int | str]:
    return [f"{name}{axis}" if symbolic else size for axis, size in enumerate(array.shape)]
