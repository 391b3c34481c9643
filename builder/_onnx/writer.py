"""Writes a graph as a ModelProto."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from builder._ir.foreign import UNKNOWN
from builder._ir.graph import Graph
from builder._ir.node import Body, Frame, Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._onnx.header import start_model
from builder._util.errors import BuildError, ConversionError
from verify._exports import (
    BOOL,
    Array,
    Type,
    attribute_to_proto,
    elem_type,
    ir_version_with,
    is_float,
    raw_data,
    type_to_proto,
)

# protobuf refuses a message of 2 GiB; the rest is left for the nodes.
MAX_WEIGHT_BYTES = 2**31 - 2**26
# A float initializer's doc string, by which an import tells weights from constants.
ROLES = {"param": "trainable", "stored": "state", "constant": "constant"}

# Turns a model's named arrays into initializers, either embedded or with external data.
Store = Callable[[Mapping[str, Array]], Iterable[onnx.TensorProto]]


def embed(arrays: Mapping[str, Array]) -> Iterable[onnx.TensorProto]:
    """The Store that keeps every array inside the model."""
    if (size := sum(array.nbytes for array in arrays.values())) > MAX_WEIGHT_BYTES:
        raise BuildError(
            f"The weights and constants take {size:,} bytes, but one ModelProto holds at most "
            f"{MAX_WEIGHT_BYTES:,}. Write the model to a file with b.save, or for step_model() freeze fewer weights."
        )
    return (_embedded(name, array) for name, array in arrays.items())


def _embedded(name: str, array: Array) -> onnx.TensorProto:
    if isinstance(array, np.ndarray):
        return numpy_helper.from_array(array, name)
    data = raw_data(array).tobytes()
    return onnx.TensorProto(name=name, data_type=elem_type(array.dtype), dims=array.shape, raw_data=data)


def placeholder(name: str, array: Array, location: str) -> onnx.TensorProto:
    """An initializer whose elements are external data."""
    tensor = onnx.TensorProto(name=name, data_type=elem_type(array.dtype), dims=array.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    return tensor


class Writer:
    """Writes the nodes that `outputs` need, which must all be valid at the graph's opset.

    A weight that `frozen` names is an initializer. Any other is an input, as are all of `declared`.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Mapping[str, Value],
        frozen: Mapping[str, Array],
        declared: Sequence[Value] = (),
        store: Store = embed,
    ) -> None:
        self._graph, self._live = graph, Live(outputs.values())
        self._names: dict[Value, str] = {}
        self._values, self._node_names = _Namespace(), _Namespace()
        self.nodes: dict[str, Node] = {}
        self.stored: dict[str, Value] = {}  # by the names of their initializers

        needed = self._live.leaves
        leaves = list(dict.fromkeys([*needed, *declared]))
        fed = [leaf for leaf in needed if leaf._array is None and leaf.name not in frozen]
        listed = set(declared)
        self.inputs = [*(leaf for leaf in fed if leaf not in listed), *declared]
        stored = [leaf for leaf in leaves if leaf._array is not None or leaf.name in frozen]
        self._name_interface(outputs)
        self.model = start_model(graph.metadata.header, graph.opset, (n.source for n in self._live.nodes if n.source))
        self.model.graph.input.extend(_info(leaf.name, leaf._type) for leaf in self.inputs)
        self._write_initializers(stored, frozen, store)
        self._write_nodes(self.model.graph, graph.root)
        for name, value in outputs.items():
            self._write_output(self.model.graph, name, value)
        # A custom op can take a dtype that is newer than the opset.
        dtypes = {value.dtype for value in self._names} - {UNKNOWN}
        self.model.ir_version = max([self.model.ir_version, *(ir_version_with(elem_type(dtype)) for dtype in dtypes)])

    def _name_interface(self, outputs: Mapping[str, Value]) -> None:
        self._names = {leaf: leaf.name for leaf in self.inputs}
        taken = set(self._names.values())
        for name, value in outputs.items():
            if name in taken and self._names.get(value) != name:
                raise BuildError(f"The output {name!r} has the name of an input. Rename one of them.")
            if value._node is not None or (value.name == name and value._array is None):
                self._names.setdefault(value, name)
        self._values.taken.update(taken, outputs)

    def _write_initializers(self, leaves: Iterable[Value], frozen: Mapping[str, Array], store: Store) -> None:
        owners = self.stored
        constants: dict[tuple[Any, ...], str] = {}
        # Weights go first, so that no constant takes one's name.
        for leaf in sorted(leaves, key=lambda leaf: leaf._array is not None):
            if leaf._array is not None:
                identity = id(leaf._array) if leaf._type.contents is None else leaf._array.tobytes()
                key = (leaf.dtype, leaf._array.shape, identity)
                if key in constants:
                    self._names[leaf] = constants[key]
                    continue
                constants[key] = self._name(leaf)
            owners[self._name(leaf)] = leaf
        arrays = {name: frozen[leaf.name] if leaf._array is None else leaf._array for name, leaf in owners.items()}
        for tensor, leaf in zip(store(arrays), owners.values(), strict=True):
            if is_float(leaf.dtype):
                tensor.doc_string = ROLES[leaf._kind]
            self.model.graph.initializer.append(tensor)

    def _write_nodes(self, graph: onnx.GraphProto, frame: Frame) -> None:
        for node in self._live.nodes_in(frame):
            if node.op == "Identity" and node.y not in self._names:
                self._names[node.y] = self._names[node.x]
                continue
            outputs = self._live.outputs_of(node)
            if node.body:
                outputs.sort(key=lambda y, body=node.body: y._index not in body.carried_at)  # type: ignore[misc]
            proto = self._add_node(graph, node, outputs)
            if node.branches:
                for name, branch in zip(("then_branch", "else_branch"), node.branches, strict=True):
                    self._write_frame(_subgraph(proto, name), branch, [branch.outputs[y._index] for y in outputs])
            if node.body:
                self._write_loop(proto, node, node.body, outputs)

    def _add_node(self, graph: onnx.GraphProto, node: Node, outputs: list[Value]) -> onnx.NodeProto:
        names, source = self._names, node.source
        results = [self._name(value) if value._name else "" for value in outputs]
        label = self._node_names.unique((source and source.name) or results[0] or node.op)
        self.nodes[label] = node
        proto = graph.node.add()
        if source:
            proto.MergeFrom(source)
        proto.op_type, proto.name = proto.op_type or node.op, label
        proto.input.extend(["" if value is None else names[value] for value in node.inputs])
        proto.output.extend(results)
        if node.attrs:
            proto.attribute.extend([attribute_to_proto(node.schema, *item) for item in sorted(node.attrs.items())])
        if source and node.foreign:  # nothing else tells a reader their types
            typed = [y for y in outputs if y.name and y.dtype is not UNKNOWN]
            graph.value_info.extend(_info(names[y], y._type) for y in typed)
        return proto

    def _write_loop(self, proto: onnx.NodeProto, node: Node, body: Body, outputs: list[Value]) -> None:
        graph = _subgraph(proto, "body")
        carried = [body.carried_at[y._index] for y in outputs if y._index in body.carried_at]
        initials = [self._names[body.initial[value]] for value in carried]
        results = [body.outputs[y._index] for y in outputs]
        if body.sources:
            proto.input[:] = [*initials, *proto.input]
            proto.attribute.append(helper.make_attribute("num_scan_inputs", len(body.sources)))
            for kind, count in (("input", len(body.sources)), ("output", len(results) - len(carried))):
                if body.reverse and count:
                    proto.attribute.append(helper.make_attribute(f"scan_{kind}_directions", [1] * count))
            formals = [*carried, *body.sources]
        else:
            condition = node.input(1)
            going = self._graph.formal(body, "going", Type(BOOL, () if condition is None else condition._type.shape))
            if not carried and self._graph.opset < 11:  # where a Loop must carry something
                idle = self._graph.formal(body, "idle", node.x._type)
                carried, initials, results = [idle], [self._names[node.x]], [idle, *results]
                proto.output.insert(0, self._values.unique("idle"))
            proto.input.extend(initials)
            formals = [body.index, going, *carried]
            results.insert(0, going if body.proceed is None else body.proceed)
        graph.input.extend(_info(self._name(value), value._type) for value in formals)
        self._write_frame(graph, body, results)

    def _write_frame(self, graph: onnx.GraphProto, frame: Frame, outputs: list[Value]) -> None:
        self._write_nodes(graph, frame)
        unlisted = {name for node in graph.node for name in node.output}
        for value in outputs:
            # ONNX forbids an outer value as a subgraph's output, and onnxruntime garbles a repeated one.
            name = self._names[value] if self._names[value] in unlisted else self._values.unique("yield")
            unlisted.discard(name)
            self._write_output(graph, name, value)

    def _write_output(self, graph: onnx.GraphProto, name: str, value: Value) -> None:
        if self._names[value] != name:
            if value._type.containers and self._graph.opset < 14:
                raise ConversionError(f"Passing on the sequence {value.name!r} takes an Identity of opset 14 or later.")
            label = self._node_names.unique(name)
            graph.node.add(op_type="Identity", name=label, input=[self._names[value]], output=[name])
        graph.output.append(_info(name, value._type))

    def _name(self, value: Value) -> str:
        name = self._names.get(value)
        if name is None:
            name = self._names[value] = self._values.unique(value._name)
        return name


class _Namespace:
    def __init__(self) -> None:
        self.taken: set[str] = set()
        self._repeats: dict[str, int] = {}

    def unique(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            self._repeats[stem] = self._repeats.get(stem, 0) + 1
            name = f"{stem}_{self._repeats[stem]}"
        self.taken.add(name)
        return name


def _subgraph(proto: onnx.NodeProto, name: str) -> onnx.GraphProto:
    graph = proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
    graph.name = f"{proto.name}.{name}"
    return graph


def _info(name: str, type_: Type) -> onnx.ValueInfoProto:
    if type_.dtype is UNKNOWN:
        return onnx.ValueInfoProto(name=name)
    return onnx.ValueInfoProto(name=name, type=type_to_proto(type_, lambda size: None if size.anonymous else str(size)))
