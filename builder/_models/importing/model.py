"""A whole model, read into a new graph."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx
from attrs import Factory, define, evolve

from builder._ir.array import core
from builder._ir.foreign import UNTYPED
from builder._ir.graph import BASE_OPSET, Graph
from builder._ir.node import Node
from builder._ir.value import Value
from builder._models.importing.evidence import guess
from builder._models.importing.modules import find_owners, module_paths
from builder._models.importing.order import sorted_copy
from builder._models.importing.plan import Plan, Slot, Stated, matches, slot_of
from builder._models.importing.record import Record, read_record
from builder._models.importing.roles import MARKED, NOTED, Role, Roles
from builder._models.importing.stops import Stops, find_estimators, find_stops, without_padding
from builder._models.importing.tensors import decide, declare, hold, is_from_pytorch, note_for_conversion
from builder._models.importing.unmerge import unmerge_attention
from builder._onnx.header import STANDARD, function_key, header_of
from builder._onnx.reader import Inputs, Reader
from builder._onnx.repairs import repair_model
from builder._util.errors import BuildError
from builder._util.origin import Origin
from verify import VerifyError
from verify._exports import (
    Array,
    ModelFile,
    ModelOrPath,
    Type,
    is_external,
    is_float,
    is_size_name,
    named,
    read_model,
    report,
    stored_tensors,
    type_from_proto,
)

# Faults of a file that do not touch its meaning, and that a written model no longer has.
_MENDED = ("graph.declared_shape", "graph.ir_dtype", "graph.order", "graph.unlisted", "graph.outer_output")
_MAX_LISTED = 20


@define(eq=False)
class _ModelReader(Reader):
    """With `tuning`, initializers become params, states and constants. Without, the model keeps its meaning."""

    main: onnx.GraphProto = Factory(onnx.GraphProto)
    record: Record | None = None
    stops: Stops = Factory(Stops)
    roles: Roles = Factory(lambda: Roles({}, 0))
    uses: dict[str, Role] = Factory(dict)
    chosen: frozenset[str] = frozenset()  # without `tuning`, the initializers that are weights wherever they go
    stated: Stated = Factory(Stated)
    tuning: bool = False
    switch_modes: bool = False
    twins: dict[tuple[Value, Role], Value] = Factory(dict)
    copies: dict[str, str] = Factory(dict)  # initializers that stand in the file as an Identity of another
    reserved: frozenset[str] = frozenset()  # the names of the main graph
    floats: dict[str, tuple[Array, str]] = Factory(dict)  # the main graph's, with their notes, until they are planned
    settled: dict[Slot, Value] = Factory(dict)  # the inputs whose name stands for more than one value
    used_globs: set[str] = Factory(set)

    def initializer(self, name: str, array: Array, note: str) -> None:
        if self.tuning and is_float(array.dtype) and not self._in_subgraph:
            self.floats[name] = array, note
        else:
            self._judge(name, array, note)

    def _judge(self, name: str, array: Array, note: str) -> None:
        """Holds a tensor whose role needs no look at the others."""
        use, is_number = self.uses.get(name, Role.WEIGHT), is_float(array.dtype)
        if is_number and self._is_named(name, self.stated.constants):
            role, reason = Role.SETTING, "named in constants="
        elif name in self.chosen or (is_number and self._is_named(name, self.stated.params)):
            role, reason = Role.WEIGHT, "named in params="
        elif not is_number:
            role, reason = Role.SETTING, "no float"
        elif note in NOTED:
            role, reason = NOTED[note], MARKED
        else:
            role, reason = guess(array, use) if self.tuning else (use, "")
        self.scope[name] = held = self._hold(self._unique(name), array, role, reason)
        if held._kind == "param":
            self.graph.metadata.notes[held.name] = note

    def _declare_floats(self) -> None:
        arrays = {name: array for name, (array, _) in self.floats.items()}
        copies = {name: source for name, source in self.copies.items() if source in arrays}
        plan = Plan(
            self.main,
            arrays | {name: arrays[source] for name, source in copies.items()},
            self.roles,
            self.uses,
            self.reserved,
        )
        decide(
            self.graph, plan, self.record, {name: note for name, (_, note) in self.floats.items()}, copies, self.stated
        )
        names, settled = declare(self.graph, plan)
        self.scope.update(names)
        self.settled.update(settled)
        self.used_globs.update(plan.used_globs)
        self.floats.clear()
        for name in self.copies:
            if name not in copies and (array := self.scope[self.copies[name]]._array) is not None:
                self._judge(name, array, "")

    def define(self, name: str, value: Value, rename: bool) -> None:
        self.scope[name] = value
        if self.named:
            if padded := self.stops.padded.get(name):
                self.scope[name] = without_padding(value, self.scope[padded[0]], padded[1])
            name = self._unique(name)
            value._name = name if rename else value.name
            if self.tuning:
                self.graph.values.claim(name, value)

    def operands(self, proto: onnx.NodeProto) -> list[Value | None]:
        """The node's inputs. Exporters merge equal tensors, so a weight that also configures an op gets a copy."""
        inputs = super().operands(proto)
        settled = self.settled if self.named else {}
        for index, value in enumerate(inputs):
            if settled and slot_of(proto, index) in settled:
                inputs[index] = settled[slot_of(proto, index)]
                continue
            if value is None or value._kind != "param" or self._is_chosen(value.name) or self._is_marked(value):
                continue
            role = self.roles.of_input(proto, index)
            if role is Role.SETTING or (role is Role.STATISTIC and self.tuning):
                if (value, role) not in self.twins or self.twins[value, role]._discarded:
                    name = self._unique(value.name)
                    self.twins[value, role] = self._hold(
                        name,
                        self.graph.weights.arrays[value.name],
                        role,
                        f"a copy of {value.name!r}, for a use that is not trained",
                    )
                inputs[index] = self.twins[value, role]
        for index, value in enumerate(inputs if self.named and self.stops.detached else ()):
            if value is not None and value._array is None and slot_of(proto, index) in self.stops.detached:
                inputs[index] = core.stop_gradient(value)
        bias = settled.get(slot_of(proto, len(inputs)))
        return inputs if bias is None else [*inputs, bias]

    def read_nodes(self, protos: Iterable[onnx.NodeProto]) -> None:
        if not (self.named and self.tuning):
            return super().read_nodes(protos)
        if not self._in_subgraph:
            self._declare_floats()
        return super().read_nodes(proto for proto in protos if not self._held_as_initializer(proto))

    def _held_as_initializer(self, proto: onnx.NodeProto) -> bool:
        """Some exporters store weights as Constant nodes. One that is chosen becomes a param here."""
        if proto.op_type == "Constant" and proto.domain in STANDARD and self._is_chosen(proto.output[0]):
            (constant,) = self.read_node(proto, [])
            if constant._array is not None and is_float(constant.dtype):
                self._judge(proto.output[0], constant._array, "")
                return True
        return not self._in_subgraph and not self.copies.keys().isdisjoint(proto.output)

    def standard(self, op: str, inputs: Inputs, attrs: dict[str, Any], outputs: int) -> Sequence[Value]:
        results = super().standard(op, inputs, attrs, outputs)
        assert results[0]._node
        if not self.switch_modes:
            return results
        from builder._models.importing.modes import SWITCHED  # it loads the layers, which few imports need

        return SWITCHED[op](results[0]._node) if op in SWITCHED else results

    def _hold(self, name: str, array: Array, role: Role, reason: str) -> Value:
        graph = self.graph
        if self.tuning:
            graph.metadata.provenance.reasons[name] = reason
            return hold(graph, name, array, role)
        return graph.constant(array, name) if role < Role.STATISTIC else hold(graph, name, array, Role.WEIGHT)

    @property
    def _in_subgraph(self) -> bool:
        return len(self.scope.maps) > 2

    def _is_chosen(self, name: str) -> bool:
        return name in self.chosen or matches(name, self.stated.params)

    def _is_marked(self, value: Value) -> bool:
        """Whether an export of ours calls it a param. That has a copy of its own for any use that is not trained."""
        return self.tuning and self.graph.metadata.provenance.reasons.get(value.name) == MARKED

    def _is_named(self, name: str, globs: Sequence[str]) -> bool:
        found = [glob for glob in globs if matches(name, [glob])]
        self.used_globs.update(found)
        return bool(found)

    def _unique(self, name: str) -> str:
        """A free name for an initializer, since sibling subgraphs may use the same one."""
        taken = name in self.graph.values.taken or (self._in_subgraph and name in self.reserved)
        while taken:
            name = self.graph.values.fresh(name)
            taken = name in self.reserved
        return name


def import_model(
    model: ModelOrPath,
    opset: int | None = None,
    seed: int = 0,
    *,
    chosen: Sequence[str] = (),
    tuning: bool = False,
    stated: Stated | None = None,
    switch_modes: bool = False,
    retype: Callable[[dict[str, Type]], dict[str, Type]] = dict,
    rewrite: Callable[[Node], Sequence[Value]] | None = None,
) -> tuple[Graph, dict[str, Value]]:
    """The graph, and the values of the main graph by name. Its `header` lists the model's inputs and outputs.

    `chosen` are the initializers that must be params. With `tuning` they are globs, and `stated` may say more.
    `retype` gets the types that the file declares for its inputs, and returns those that inference starts from.
    `rewrite` sees each new node before the next is inferred.
    """
    file = _checked(read_model(model, open_data=True))
    file = evolve(file, proto=unmerge_attention(file.proto)) if tuning else file
    proto = file.proto.graph
    own = next((entry.version for entry in file.proto.opset_import if entry.domain in STANDARD), BASE_OPSET)
    graph = Graph(opset or own, seed)
    graph.rewrite = rewrite
    graph.metadata.header = _header(file, keep_defaults=not tuning)
    functions = {function_key(function): function for function in graph.metadata.header.functions}
    roles = Roles(functions, own)
    stored = {tensor.name for tensor in proto.initializer} | {tensor.values.name for tensor in proto.sparse_initializer}
    defaults = [info.name for info in graph.metadata.header.graph.input if info.name in stored]
    copies = _copies(proto, stored) if tuning else {}
    record = read_record(proto)
    stated = stated or Stated(params=chosen if tuning else ())
    graph.metadata.modules = module_paths(proto) if tuning else {}
    reader = _ModelReader(
        graph,
        own,
        evolve(file, proto=graph.metadata.header),
        functions,
        named=True,
        main=proto,
        record=record,
        stops=_stops(file.proto, record) if tuning else Stops(),
        roles=roles,
        stated=stated,
        uses=roles.of_names((node for node in proto.node if copies.keys().isdisjoint(node.output)), [*stored, *copies]),
        copies=copies,
        chosen=frozenset(() if tuning else [*chosen, *defaults]),
        tuning=tuning,
        switch_modes=switch_modes,
        reserved=frozenset([*stored, *(info.name for info in proto.input), *(y for n in proto.node for y in n.output)]),
    ).nested(proto)
    with graph.unlisted(), graph.deriving(Origin("the imported model")):
        inputs = {info.name: _input_type(info) for info in graph.metadata.header.graph.input if info.name not in stored}
        for name, type_ in retype(inputs).items():
            reader.scope[name] = graph.declare(name, type_, "input")
        graph.metadata.outputs = dict(zip((info.name for info in proto.output), reader.read_graph(proto), strict=True))
    file.close()
    graph.rewrite = None
    if tuning:
        _check_globs(stated, reader.used_globs)
        find_owners(graph, record)
    else:
        weights = {y: x for y, x in _copies(proto, stored).items() if reader.uses.get(y) is Role.WEIGHT}
        note_for_conversion(graph, record, weights)
    return graph, dict(reader.scope)


def _stops(model: onnx.ModelProto, record: Record | None) -> Stops:
    if record:
        return find_stops(model.graph, record)
    return find_estimators(model.graph) if is_from_pytorch(model, model.graph) else Stops()


def _checked(file: ModelFile) -> ModelFile:
    file, findings = repair_model(file)
    faults = [f for f in findings if (f.severity == "error" and f.rule not in _MENDED) or f.rule == "model.unchecked"]
    if faults:
        reports = [report(f"At {fault.node}", fault) for fault in faults[:_MAX_LISTED]]
        raise VerifyError("\n".join(["The model is not valid ONNX, or not within the limits.", *reports]), faults)
    return evolve(file, proto=sorted_copy(file.proto)) if any(f.rule == "graph.order" for f in findings) else file


def _header(file: ModelFile, keep_defaults: bool) -> onnx.ModelProto:
    """The model's header. From IR 4 on, an initializer that is listed as an input is only its default."""
    header = header_of(file.proto)
    if not keep_defaults or file.proto.ir_version < 4:
        stored = {tensor.name for tensor in file.proto.graph.initializer}
        del header.graph.input[:]
        header.graph.input.extend(info for info in file.proto.graph.input if info.name not in stored)
    for tensor in filter(is_external, stored_tensors(header)):
        tensor.CopyFrom(onnx.numpy_helper.from_array(file.array(tensor), tensor.name))
    return header


def _copies(graph: onnx.GraphProto, stored: set[str]) -> dict[str, str]:
    """Finds Identity copies of initializers. PyTorch stores equal tensors once, but they must train separately."""
    identities = [node for node in graph.node if node.op_type == "Identity" and node.domain in STANDARD]
    outputs = {info.name for info in graph.output}
    return {n.output[0]: n.input[0] for n in identities if n.input[0] in stored and n.output[0] not in outputs}


def _input_type(info: onnx.ValueInfoProto) -> Type:
    names = [dim.dim_param for dim in info.type.tensor_type.shape.dim]
    return type_from_proto(info.type, {name: named(name) for name in names if is_size_name(name)}) or UNTYPED


def _check_globs(stated: Stated, used: set[str]) -> None:
    for argument, globs in (("params", stated.params), ("constants", stated.constants)):
        for glob in globs:
            if glob not in used:
                raise BuildError(
                    f"{glob!r} in {argument}= matches no float initializer or Constant node. "
                    "`onnxwright weights FILE` lists their names."
                )
