"""`b.inline`: imports a model for the types of given values, and copies its nodes onto them."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from attrs import evolve

from builder._autodiff.custom import register_gradient
from builder._ir.array import core
from builder._ir.copy import Copy, CopyHooks
from builder._ir.foreign import UNKNOWN
from builder._ir.graph import Graph
from builder._ir.literals import lift
from builder._ir.node import Node
from builder._ir.value import Value
from builder._models.importing.model import import_model
from builder._models.importing.plan import Stated
from builder._models.importing.tensors import _store_doubts, _take_doubts
from builder._onnx.header import STANDARD, all_nodes
from builder._ops.assertions import runtime_assert
from builder._passes.driver import run_pass
from builder._passes.fold import inline_call
from builder._util.errors import BuildError
from builder._util.origin import Origin
from builder.nn._tree import keep_inline, open_calls
from verify._exports import ModelOrPath, Size, Type, read_model, shapes_differ, suggestion, unknowns


def inline(
    graph: Graph,
    model: ModelOrPath,
    inputs: Mapping[str, Any],
    prefix: str,
    stated: Stated,
    sources: dict[str, bytes],
) -> dict[str, Value]:
    """Adds the model's nodes to the open frame. `prefix` is empty or ends in a dot.

    `sources` has for each inlined tensor a digest of its first elements, and of the model that it came from.
    """
    if not isinstance(inputs, Mapping):
        raise BuildError(f'{graph.origin()}: give a dict of the model\'s inputs to values, such as {{"x": x}}.')
    arguments: dict[str, Value] = {}

    def bind(declared: Mapping[str, Type]) -> dict[str, Type]:
        arguments.update(_arguments(graph, declared, inputs))
        return {name: value._type for name, value in arguments.items()}

    with graph.journal:
        # Inference starts from the caller's types, so no size symbol of the model's gets into the graph.
        imported, _ = import_model(model, stated=stated, tuning=True, retype=bind)
        tensors = _declare_tensors(graph, imported, prefix, _digest(model), sources)
        _keep_notes(graph, imported, prefix)
        _list_in_module(graph, [value for value in tensors.values() if value._array is None])
        # Calls are expanded, since two models may have different functions of one name.
        flat = run_pass(imported, imported.metadata.outputs.values(), [inline_call], custom_gradients=True)
        shared = {id(imported.values.taken[own]._array): value for own, value in tensors.items()}
        hooks = _Relocate(prefix, arguments | tensors, shared, graph.origin())
        copy = Copy(graph, flat.outputs, [hooks])
        for node in copy.live.nodes:
            hooks.rename(node)
        copy.copy_leaves()
        copy.run(flat.graph.root)
        _adopt_foreign(graph, imported.metadata.header, hooks.foreign)
        return dict(zip(imported.metadata.outputs, copy.outputs, strict=True))


def _arguments(graph: Graph, declared: Mapping[str, Type], given: Mapping[str, Any]) -> dict[str, Value]:
    for name in given:
        if name not in declared:
            hint = suggestion(str(name), declared) or f"Its inputs are {list(declared)!s:.400}."
            raise BuildError(f"{graph.origin()}: the model has no input {name!r}. {hint}")
    arguments, numbers = {}, dict[Size, int]()
    for name, type_ in declared.items():
        if name not in given:
            raise BuildError(f"{graph.origin()}: the model's input {name!r} is missing. Give it a value of {type_}.")
        if type_.dtype is UNKNOWN:
            arguments[name] = lift(graph, given[name])
            continue
        value = lift(graph, given[name], type_.dtype)
        pairs = list(zip(type_.shape or (), value._type.shape or (), strict=False))
        clash = any(isinstance(size, int) and numbers.setdefault(symbol, size) != size for symbol, size in pairs)
        if value._type.kind != type_.kind or shapes_differ(value._type.shape, type_.shape) or clash:
            raise BuildError(
                f"{graph.origin()}: the model's input {name!r} is {type_}, but {value.name!r} is {value._type}. "
                "Give it that dtype and shape, with one number for each named size. To add an axis, use b.vmap."
            )
        arguments[name] = value if type_.shape is None or type_.containers else _with_fixed_sizes(value, name, type_)
    return arguments


def _with_fixed_sizes(value: Value, name: str, declared: Type) -> Value:
    """Checks at run time the sizes that only the model fixes. Its nodes may have them built in, as in a Reshape."""
    graph, wanted = value._graph, declared.shape or ()
    if value._type.shape is None:
        wrong = core.op("Size", core.op("Shape", value)) != len(wanted)
        checked = runtime_assert(wrong, f"The inlined model's input {name!r} is {declared}. Give it that rank.", value)
        value = graph.assume(checked, Type(value.dtype, unknowns(len(wanted))))
    sizes = list(value._type.shape or ())
    for axis, size in enumerate(wanted):
        if isinstance(size, int) and sizes[axis] != size:
            problem = f"The inlined model's input {name!r} is {declared}. To apply the model to each row, use b.vmap."
            sizes[axis] = size
            checked = runtime_assert(core.length(value, axis) != size, problem, value)
            value = graph.assume(checked, Type(value.dtype, tuple(sizes)))
    return value


def _digest(model: ModelOrPath) -> bytes:
    """Identifies a model by its nodes and tensors, without the data that lies in other files."""
    proto, digest = read_model(model).proto, hashlib.sha256()
    for part in (*proto.graph.node, *proto.graph.initializer, *proto.graph.sparse_initializer, *proto.functions):
        digest.update(part.SerializeToString())
    return digest.digest()


def _declare_tensors(
    graph: Graph, imported: Graph, prefix: str, digest: bytes, sources: dict[str, bytes]
) -> dict[str, Value]:
    """Declares the model's weights and named constants, or finds those of an earlier call. The keys are its names."""
    metadata, reasons, tensors = graph.metadata, imported.metadata.provenance.reasons, {}
    for own in dict.fromkeys([*imported.weights.arrays, *reasons]):
        value, name = imported.values.taken[own], prefix + own
        array = imported.weights.arrays[own] if value._array is None else value._array
        data = repr(array.tolist()).encode() if array.dtype.kind == "O" else array.ravel().view(np.uint8).data
        source, earlier = digest + hashlib.sha256(data).digest(), graph.values.taken.get(name)
        if earlier is None:
            is_constant = value._array is not None
            new = graph.constant(array, name) if is_constant else graph.declare(name, value._type, value._kind, array)
            tensors[own] = graph.register(new) if is_constant else new
            graph.journal.put(sources, name, source)
            graph.journal.put(metadata.provenance.reasons, name, reasons.get(own, ""))
        elif sources.get(name) == source and earlier._kind == value._kind:
            tensors[own] = earlier
        elif value._array is not None and sources.get(name) != source:
            tensors[own] = graph.constant(array, name)  # which needs no name of its own
        else:
            holder = "a tensor of a different model, or with another role" if name in sources else "another value"
            raise BuildError(
                f"{graph.origin()}: the model's tensor {name!r} has the name of {holder}. "
                "Give each model a prefix= of its own."
            )
        if owner := imported.metadata.owners.get(value):
            graph.journal.put(metadata.owners, tensors[own], prefix + owner)
    return tensors


def _keep_notes(graph: Graph, imported: Graph, prefix: str) -> None:
    """Takes over the paths of the model's modules, and the doubts about its tensors, which exports record too."""
    metadata, journal = graph.metadata, graph.journal
    for layer, module in imported.metadata.modules.items():
        journal.put(metadata.modules, prefix + layer, prefix + module)
    for doubt in imported.metadata.provenance.doubts:
        journal.put(metadata.provenance.doubts, evolve(doubt, names=tuple(prefix + x for x in doubt.names)), None)
    if imported.metadata.provenance.doubts:
        journal.record(partial(_store_doubts, metadata.header, _take_doubts(metadata.header)))
        journal.record(partial(_take_doubts, metadata.header))
        _store_doubts(metadata.header, list(metadata.provenance.doubts))


def _list_in_module(graph: Graph, weights: Iterable[Value]) -> None:
    """Makes the weights those of the module whose method is running, so that its `parameters()` has them."""
    calls = open_calls.get()
    if calls and calls[-1].graph is graph:
        record = calls[-1].module._record
        for value in weights:
            keep_inline(calls[-1].module)
            graph.journal.put(record.weights, value.name.removeprefix(record.prefix), value)


class _Relocate(CopyHooks):
    """Gives a copy the caller's values for the model's leaves, and collects its foreign nodes."""

    def __init__(self, prefix: str, leaves: Mapping[str, Value], shared: Mapping[int, Value], call: Origin) -> None:
        self._prefix, self._leaves, self._call = prefix, leaves, call
        self._shared = shared  # the named constants, by the ids of their arrays
        self.foreign: list[Node] = []

    def rename(self, node: Node) -> None:
        """Makes a node of the imported graph, and so its copy, tell which call it belongs to."""
        layer = (self._prefix + node.origin.layer).rstrip(".")
        node.origin = Origin(f"{node.origin} of the model inlined at {self._call}", layer=layer)
        for y in node.outputs:
            y._name = y._name and self._prefix + y._name

    def leaf(self, value: Value) -> Value:
        graph = self.copy.graph
        if value._array is not None:
            shared = self._shared.get(id(value._array))
            return graph.constant(value._array, self._prefix + value.name) if shared is None else shared
        if value._kind == "switch":
            return graph.training if value.name == graph.training.name else graph.random_key
        return graph.read(self._leaves[value.name])

    def after_node(self, node: Node, outputs: Sequence[Value], copies: Sequence[Value]) -> Sequence[Value]:
        if node.foreign and copies[0]._node:
            self.foreign.append(copies[0]._node)
        return copies


def _adopt_foreign(graph: Graph, header: onnx.ModelProto, nodes: Iterable[Node]) -> None:
    """Lists foreign nodes in the graph, with the versions of their domains and the builder's gradient rules."""
    metadata, versions = graph.metadata, {entry.domain: entry.version for entry in header.opset_import}
    ruled = set()
    for node in nodes:
        assert node.source
        graph.journal.put(metadata.foreign, node, None)
        if node.op in metadata.gradient_rules:
            ruled.add((node.source.domain, node.source.op_type, node.op))
        for proto in all_nodes([node.source]):
            if proto.domain not in STANDARD:
                _import_domain(graph, proto, versions[proto.domain])
    for domain, op_type, op in sorted(ruled):
        register_gradient(graph, domain, op_type, metadata.gradient_rules[op])


def _import_domain(graph: Graph, proto: onnx.NodeProto, version: int) -> None:
    imports = graph.metadata.header.opset_import
    stated = next((entry.version for entry in imports if entry.domain == proto.domain), None)
    if stated is None:
        imports.append(onnx.helper.make_opsetid(proto.domain, version))
        graph.journal.record(imports.pop)
    elif _since(proto, stated) != _since(proto, version):
        raise BuildError(
            f"{graph.origin()}: the model's {proto.op_type!r} is of version {version} of {proto.domain!r}, but the "
            f"builder has version {stated}, and one model holds only one. Export the models with the same version."
        )


def _since(proto: onnx.NodeProto, version: int) -> int:
    """The version of its domain at which an op last changed, as far as onnx knows."""
    known = proto.op_type.isascii() and proto.domain.isascii() and onnx.defs.has(proto.op_type, version, proto.domain)
    return onnx.defs.get_schema(proto.op_type, version, proto.domain).since_version if known else version
