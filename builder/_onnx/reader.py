"""Reads NodeProtos into a graph: those of a model, of a local function, or of an op's function body."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import onnx
from attrs import Factory, define, evolve
from onnx import helper

from builder._ir.foreign import UNKNOWN, UNTYPED, foreign_node, qualified
from builder._ir.graph import Graph
from builder._ir.node import Node, next_serial
from builder._ir.value import Value
from builder._onnx.foreign_types import output_types
from builder._onnx.header import STANDARD, all_nodes, function_key
from builder._onnx.repairs import emit_repaired
from builder._onnx.subgraphs import SUBGRAPH_READERS
from builder._ops.contrib.registry import CONTRIB_OPS
from builder._ops.decompositions import decompose
from builder._ops.versions import Unsupported
from builder._util.errors import BuildError
from builder._util.origin import Origin, layer_of
from verify._exports import (
    FLOAT32,
    INT64,
    Array,
    ModelFile,
    Schema,
    Type,
    attribute_to_proto,
    find_schema,
    type_from_proto,
    type_to_proto,
    unknowns,
)

Inputs = Sequence[Value | None]

# Passes and sessions must see these ops, so a function that holds one is inlined.
_ALWAYS_INLINED = ("BatchNormalization", "ScatterND")
_CONSTANT_DTYPES: dict[str, Any] = {
    "value_float": FLOAT32,
    "value_floats": FLOAT32,
    "value_int": INT64,
    "value_ints": INT64,
}


@define(eq=False)
class Reader:
    """Reads well-formed nodes into the graph's open frame."""

    graph: Graph
    opset: int
    file: ModelFile = Factory(lambda: ModelFile(onnx.ModelProto(), None))
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto] = Factory(dict)
    scope: ChainMap[str, Value] = Factory(ChainMap)
    declared: Mapping[str, onnx.TypeProto] = Factory(dict)
    arguments: Mapping[str, onnx.AttributeProto] = Factory(dict)  # the attributes of the call being inlined
    named: bool = False  # whether values and errors take their names from the protos
    keepable: dict[tuple[str, str, str], bool] = Factory(dict)  # by function: whether its calls need no inlining
    repaired: set[str] = Factory(set)  # the op types of the nodes that needed a repair

    def subgraph(self, proto: onnx.GraphProto, inputs: Iterable[Value]) -> list[Value]:
        inner = self.nested(proto)
        for info, value in zip(proto.input, inputs, strict=True):
            inner.define(info.name, value, rename=value._kind == "formal")
        return inner.read_graph(proto)

    def nested(self, proto: onnx.GraphProto) -> Self:
        declared = {info.name: info.type for info in (*proto.value_info, *proto.output)}
        return evolve(self, scope=self.scope.new_child(), declared=declared)

    def read_graph(self, proto: onnx.GraphProto) -> list[Value]:
        """The outputs of a graph whose inputs are defined."""
        stored = [(tensor.name, self.file.array(tensor), tensor.doc_string) for tensor in proto.initializer]
        stored += [(tensor.values.name, self.file.dense(tensor), "") for tensor in proto.sparse_initializer]
        for name, array, note in stored:
            if name not in self.scope.maps[0]:
                self.initializer(name, array, note)
        self.read_nodes(proto.node)
        return [self.graph.read(self.scope[info.name]) for info in proto.output]

    def read_nodes(self, protos: Iterable[onnx.NodeProto]) -> None:
        graph = self.graph
        for proto in protos:
            label = repr(proto.name) if proto.name else f"of {next(filter(None, proto.output), '')!r}"
            origin = Origin(f"the node {label:.200}", layer=layer_of(proto)) if self.named else graph.origin()
            with graph.deriving(origin):
                since = next_serial()
                results = self.read_node(proto, self.operands(proto))
                for name, value in zip(proto.output, results, strict=False):
                    if name:
                        self._define_output(proto, name, value, since)

    def initializer(self, name: str, array: Array, note: str) -> None:
        self.define(name, self.graph.constant(array, name), rename=True)

    def define(self, name: str, value: Value, rename: bool) -> None:
        self.scope[name] = value
        if rename and self.named:
            value._name = name

    def operands(self, proto: onnx.NodeProto) -> list[Value | None]:
        return [self.scope[name] if name else None for name in proto.input]

    def read_node(self, proto: onnx.NodeProto, inputs: Inputs) -> Sequence[Value]:
        if function := self.functions.get(function_key(proto)):
            return self._call(function, proto, inputs)
        if proto.domain not in STANDARD:
            return self._foreign(proto, inputs)
        if qualified("", proto.op_type) in CONTRIB_OPS:
            return self._intruder(proto, inputs)
        attrs = {attribute.name: self._value(attribute) for attribute in self._attributes(proto)}
        if proto.op_type == "Constant":
            return [self._constant(attrs)]
        count = max((index + 1 for index, name in enumerate(proto.output) if name), default=1)
        if proto.op_type in SUBGRAPH_READERS:
            return SUBGRAPH_READERS[proto.op_type](self, inputs, attrs)
        if not _settle_dtypes(find_schema(proto.op_type, self.opset), inputs):
            return self._foreign(proto, inputs)
        return self.standard(proto.op_type, inputs, attrs, count)

    def standard(self, op: str, inputs: Inputs, attrs: dict[str, Any], outputs: int) -> Sequence[Value]:
        split = inputs[-1] if op == "SplitToSequence" and attrs.get("keepdims") == 0 and len(inputs) == 2 else None
        if split is not None and split.shape == () and split._type.numbers == (1,):
            inputs = inputs[:1]  # PyTorch's unbind. The spec would keep the axis, and onnxruntime drops it.
        return emit_repaired(self.graph, op, inputs, attrs, outputs, self.opset, self.repaired)

    def inline(
        self, function: onnx.FunctionProto, inputs: Inputs, attributes: Iterable[onnx.AttributeProto]
    ) -> list[Value]:
        versions = [entry.version for entry in function.opset_import if entry.domain in STANDARD]
        given: dict[str, Any] = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        inner = evolve(
            self,
            opset=versions[0] if versions else self.opset,
            scope=ChainMap(given),
            declared={info.name: info.type for info in function.value_info},
            arguments={attribute.name: attribute for attribute in (*function.attribute_proto, *attributes)},
            named=False,
        )
        with self.graph.unlisted():
            inner.read_nodes(function.node)
        return [inner.scope[name] for name in function.output]

    def _define_output(self, proto: onnx.NodeProto, name: str, value: Value, since: int) -> None:
        """Defines an output of `proto`. A value made after `since` takes its name, notes and declared rank."""
        fresh, node = value._serial > since and value._kind in ("result", "constant"), value._node
        if fresh and node and self.named and not node.source:
            node.source = _notes(proto)
        if fresh and value._type.shape is None and proto.op_type != "If" and name in self.declared:
            # Declared sizes are often those of the exporter's sample, so only the rank is taken.
            declared = type_from_proto(self.declared[name], {})
            if declared and declared.shape is not None and not declared.containers:
                value._type = evolve(value._type, shape=unknowns(len(declared.shape)))
        self.define(name, value, rename=fresh)

    def _call(self, function: onnx.FunctionProto, proto: onnx.NodeProto, inputs: Inputs) -> Sequence[Value]:
        if not self._is_keepable(function):
            return self.inline(function, inputs, self._attributes(proto))
        node = foreign_node(self.graph, self._verbatim(proto), inputs, self.opset, pure=True)
        reader = Reader(self.graph, self.opset, self.file, self.functions, keepable=self.keepable)
        node.inline = partial(_inline_call, reader)
        results = reader.inline(function, inputs, self._attributes(proto))
        if reader.repaired:  # a call would be written with the body that the file has
            self.repaired.update(reader.repaired)
            return results
        return self._add(node, proto, [value._type for value in results])

    def _is_keepable(self, function: onnx.FunctionProto) -> bool:
        """Whether a call can stay a call. A gradient runs the function again, so it must be deterministic."""

        def is_keepable(node: onnx.NodeProto) -> bool:
            if inner := self.functions.get(function_key(node)):
                return self._is_keepable(inner)
            if any(attribute.HasField("sparse_tensor") for attribute in node.attribute):
                return False  # onnxruntime can crash when it inlines one
            schema = find_schema(node.op_type, self.opset) if node.domain in STANDARD else None
            return bool(
                schema and (schema.deterministic or schema.op in SUBGRAPH_READERS) and schema.op not in _ALWAYS_INLINED
            )

        if (key := function_key(function)) not in self.keepable:
            self.keepable[key] = all(map(is_keepable, all_nodes(function.node)))
        return self.keepable[key]

    def _foreign(self, proto: onnx.NodeProto, inputs: Inputs) -> Sequence[Value]:
        pure = qualified(proto.domain, proto.op_type) in CONTRIB_OPS
        node = foreign_node(self.graph, self._verbatim(proto), inputs, self.opset, pure)
        declared = (self.declared.get(name, onnx.TypeProto()) for name in proto.output)
        results = self._add(node, proto, [type_from_proto(type_, {}) or UNTYPED for type_ in declared])
        if results:
            for y, type_ in zip(node.outputs, output_types(node, self.file.proto.opset_import), strict=True):
                y._type = type_
        return results

    def _intruder(self, proto: onnx.NodeProto, inputs: Inputs) -> Sequence[Value]:
        """An op that onnxruntime puts in the standard domain. No valid model may hold it, so it is decomposed."""
        node = self._foreign(proto, inputs)[0]._node
        assert node
        try:
            return decompose(node)
        except Unsupported as error:
            raise BuildError(f"{node} cannot be read. {error}") from None

    def _add(self, node: Node, proto: onnx.NodeProto, types: Sequence[Type]) -> Sequence[Value]:
        return self.graph.add(node, types[: len(proto.output)], list(proto.output))

    def _verbatim(self, proto: onnx.NodeProto) -> onnx.NodeProto:
        copy = _notes(proto)
        copy.op_type, copy.domain = proto.op_type, "" if proto.domain in STANDARD else proto.domain
        if proto.overload:
            copy.overload = proto.overload
        for attribute in self._attributes(proto):
            graphs = [attribute.g, *attribute.graphs]
            if any(name in self.scope for g in graphs for node in all_nodes(g.node) for name in node.input):
                raise BuildError(
                    f"{self.graph.origin()}: the subgraph {attribute.name!r} of a custom op reads outer values, "
                    "which cannot be followed. Pass them to the op as inputs."
                )
            tensor = attribute.type == attribute.TENSOR and onnx.numpy_helper.from_array(self.file.array(attribute.t))
            copy.attribute.append(helper.make_attribute(attribute.name, tensor) if tensor else attribute)
        return copy

    def _attributes(self, proto: onnx.NodeProto) -> list[onnx.AttributeProto]:
        """The node's attributes, with references to those of the enclosing call resolved."""
        resolved = []
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                resolved.append(attribute)
            elif attribute.ref_attr_name in self.arguments:
                resolved.append(onnx.AttributeProto())
                resolved[-1].CopyFrom(self.arguments[attribute.ref_attr_name])
                resolved[-1].name = attribute.name
        return resolved

    def _value(self, attribute: onnx.AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.SparseTensorProto):
            return self.file.dense(value)
        return self.file.array(value) if isinstance(value, onnx.TensorProto) else value

    def _constant(self, attrs: Mapping[str, Any]) -> Value:
        ((name, value),) = attrs.items()
        if name.startswith("value_string"):
            value = np.char.decode(np.array(value, bytes)).astype(object)
        return self.graph.constant(np.asarray(value, _CONSTANT_DTYPES.get(name)))


def expand(node: Node) -> Sequence[Value]:
    """The outputs of a standard node, computed by the function body of its schema."""
    source: Any = node.schema.source
    attributes = [formal.default_value for formal in source.attributes.values() if formal.default_value.type]
    attributes += [attribute_to_proto(node.schema, *item) for item in node.attrs.items()]
    if source.has_context_dependent_function:
        inputs = ["" if value is None else f"input{index}" for index, value in enumerate(node.inputs)]
        proto = helper.make_node(node.op, inputs, [f"output{index}" for index in range(len(node.outputs))])
        proto.attribute.extend({attribute.name: attribute for attribute in attributes}.values())
        types = [onnx.TypeProto() if x is None else type_to_proto(x._type, lambda _: None) for x in node.inputs]
        version = _nearest(source.context_dependent_function_opset_versions, node.opset)
        body = source.get_context_dependent_function_with_opset_version(
            version, proto.SerializeToString(), [type_.SerializeToString() for type_ in types]
        )
    else:
        body = source.get_function_with_opset_version(_nearest(source.function_opset_versions, node.opset))
    function = onnx.FunctionProto.FromString(body)
    del function.output[len(node.outputs) :]
    return Reader(node.y._graph, node.opset).inline(function, node.inputs, attributes)


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _inline_call(reader: Reader, node: Node) -> Sequence[Value]:
    assert node.source
    function = reader.functions[function_key(node.source)]
    return evolve(reader, graph=node.y._graph).inline(function, node.inputs, node.source.attribute)[: len(node.outputs)]


def _notes(proto: onnx.NodeProto) -> onnx.NodeProto:
    return onnx.NodeProto(name=proto.name, doc_string=proto.doc_string or None, metadata_props=proto.metadata_props)


def _settle_dtypes(schema: Schema | None, inputs: Inputs) -> bool:
    """Gives an untyped input the dtype that the schema ties it to. Tells whether all inputs now have one."""
    untyped = {index: x for index, x in enumerate(inputs) if x is not None and x.dtype is UNKNOWN}
    if schema and untyped:
        typed = {schema.input(i).variable: x for i, x in enumerate(inputs) if x is not None and i not in untyped}
        for index, x in untyped.items():
            if (peer := typed.get(schema.input(index).variable)) is not None:
                x._type = Type(peer.dtype, None, containers=peer._type.containers)
    return all(x.dtype is not UNKNOWN for x in untyped.values())
