"""The walk over a model. It loops over nodes, and recurses only into subgraphs and calls, to a limit."""

import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from attrs import evolve
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, ValueInfoProto

from verify._catalogue import error, warning
from verify._findings import ModelFileError, VerifyError
from verify._model import functions, kernels, names, target
from verify._model.declared import bounded, reconcile
from verify._model.order import node_paths, topological_order
from verify._model.runtime import check_patterns
from verify._model.scope import OMITTED, UNKNOWN, KnownValue, Note, Scope, domain_of
from verify._model.standard import StandardNode
from verify._patterns import CALL
from verify._protos import as_text
from verify._rules.control.common import Types
from verify._schemas import NEWEST_OPSET
from verify._types import Type

MAX_NESTING = 31  # protobuf reads no deeper subgraph
MAX_DEPTH = 64

_Attributes = Mapping[str, Any] | None

error("graph.nesting", [], f"Subgraphs nest at most {MAX_NESTING} deep.")
error("model.import", [], "The model, or the function, imports the domain of each of its nodes.")
warning("op.experimental", [], "The op is not one of the experimental ones that ONNX 1.5 removed.")
warning("if.unreached", ["If", "Loop"], "A subgraph that the model's sizes never reach fits those sizes too.")

_EXPERIMENTAL = {"ATen", "Affine", "ConstantFill", "Crop", "DynamicSlice", "GRUUnit", "GivenTensorFill"}
_EXPERIMENTAL |= {"ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh"}
# The rules whose outcome does not depend on sizes.
_STRUCTURAL = re.compile(
    r"(model|function|target|provider)\.|graph\.(?!declared_shape)|subgraph\.(in|out)puts|if\.dtypes|op\.(?!infer|negative|size)"
)


def walk_graph(scope: Scope, graph: GraphProto, inputs: Sequence[KnownValue]) -> Types:
    """Checks a graph whose inputs are `inputs`, and gives the types of its outputs."""
    names.define_inputs(scope, graph, inputs)
    _walk_nodes(scope, graph.node, {info.name: info for info in graph.value_info}, {y.name for y in graph.output})
    types = []
    for info in graph.output:
        path = scope.place("output", info.name)
        types.append(reconcile(scope, path, info, names.read_output(scope, path, info.name)).type)
    return types


def walk_function(
    caller: Scope,
    prefix: str,
    function: FunctionProto,
    inputs: Sequence[KnownValue],
    arguments: Mapping[str, AttributeProto] | None,
) -> Types:
    key = functions.function_key(function)
    caller.run.visited.add(key)
    scope = Scope(
        caller.run,
        {domain_of(entry): entry.version for entry in function.opset_import},
        f"{prefix}{functions.function_label(key)}/",
        caller.notes,
        function=function,
        arguments=arguments,
        caller_length=len(prefix),
        depth=caller.depth + 1,
        loops=caller.loops,
    )
    for index, name in enumerate(function.input):
        known = evolve(inputs[index], literal=False) if index < len(inputs) else OMITTED
        names.define(scope, scope.place("input", name), name, known)
    # A function's value_info is often that of one call only.
    _walk_nodes(scope, function.node, {}, set())
    return [names.read_output(scope, scope.place("output", name), name).type for name in function.output]


class Subgraphs:
    """The subgraphs of one node, with the findings of their walks."""

    def __init__(
        self, scope: Scope, path: str, graphs: Mapping[str, GraphProto], inputs: Sequence[KnownValue] = ()
    ) -> None:
        self._scope, self._path, self._graphs, self._inputs = scope, path, graphs, inputs
        self._first: dict[str, list[Note]] = {}
        self._notes: dict[str, list[Note]] = {}

    @property
    def loops_around(self) -> int:
        return self._scope.loops

    def computed(self, index: int) -> int | None:
        known = self._inputs[index] if index < len(self._inputs) else UNKNOWN
        numbers = known.type.numbers if known.type and not known.literal else None
        return numbers[0] if numbers else None

    def has_error(self, name: str) -> bool:
        return any(note.finding.severity == "error" for note in self._notes[name])

    def walk(self, name: str, inputs: Sequence[Type | None], *, reached: bool = True, loop: bool = False) -> Types:
        graph, path = self._graphs[name], f"{self._path}/{name}"
        scope = self._scope.inner(f"{path}/", loop=loop)
        types: Types = [None] * len(graph.output)
        if scope.nesting > MAX_NESTING:
            problem = f"Subgraphs nest more than {MAX_NESTING} deep, so protobuf cannot read the model."
            scope.report(path, "graph.nesting", problem, "Flatten them.", once=True)
        elif _within_depth(scope, path):
            misdeclared = _misdeclared(self._inputs)
            types = walk_graph(scope, graph, [KnownValue(type_, misdeclared=misdeclared) for type_ in inputs])
        condition = self._inputs[0].type if name.endswith("_branch") and self._inputs else None
        if condition and condition.numbers and bool(condition.numbers[0]) != (name == "then_branch"):
            # onnxruntime folds this branch away, so it needs no kernels.
            scope.notes = [note for note in scope.notes if not note.finding.rule.startswith("provider.")]
        notes = scope.notes if reached else _unreached(scope)
        if name.endswith("_branch") and self.computed(0) is None:
            notes = [evolve(note, certain=False) for note in notes]
        # What is certain on a loop's first iteration stands, though the wider types of later iterations hide it.
        first = self._first.setdefault(name, [note for note in notes if note.certain])
        places = {(note.finding.node, note.finding.rule) for note in first}
        later = [note for note in notes if (note.finding.node, note.finding.rule) not in places]
        self._notes[name] = notes if name not in self._notes else first + later
        return types

    def finish(self) -> list[Note]:
        """All findings, with those of the subgraphs that no check has walked."""
        for name, graph in self._graphs.items():
            if name not in self._notes:
                self.walk(name, [None] * len(graph.input), loop=bool(graph.input))
        return [note for notes in self._notes.values() for note in notes]


def _unreached(scope: Scope) -> list[Note]:
    """The findings that count in a subgraph which known sizes never reach."""
    notes, scope.notes, misfits = scope.notes, [], []
    for note in notes:
        if _STRUCTURAL.match(note.finding.rule):
            scope.notes.append(note)
        elif note.finding.severity == "error":
            misfits.append(note.finding)
    if misfits and not scope.run.pinned:
        problem = "The model's sizes never reach this node, but onnxruntime can refuse to load it: "
        fix = "Fold the branch away, or make those sizes symbolic."
        scope.report(misfits[0].node, "if.unreached", problem + misfits[0].message.partition("\n")[0], fix)
        scope.notes[-1] = evolve(scope.notes[-1], certain=False)
    return scope.notes


def _walk_nodes(
    scope: Scope, protos: Sequence[NodeProto], declared: Mapping[str, ValueInfoProto], outputs: set[str]
) -> None:
    nodes = list(protos)
    paths = node_paths(scope, nodes)
    scope.node_outputs = {name for node in nodes for name in node.output}
    scope.outputs = outputs
    for index in topological_order(scope, nodes, paths):
        node, path = nodes[index], paths[index]
        inputs = [names.read(scope, path, name) for name in node.input]
        if scope.run.provider:
            kernels.note_constants(scope, inputs)
        folded = scope.run.provider and kernels.is_folded(scope, node, inputs)
        (types, attrs), misdeclared = _node_types(scope, path, node, inputs), _misdeclared(inputs)
        literal = node.op_type == "Constant" and not any(a.ref_attr_name for a in node.attribute)
        for name, type_ in zip_longest(node.output, types[: len(node.output)]):
            if name:
                known = KnownValue(bounded(type_), literal, misdeclared=misdeclared, may_be_output=name in outputs)
                if attrs is not None and name == node.output[0] and node.op_type != "Constant":
                    operands = [None if x.omitted else x for x in inputs]
                    known = evolve(known, op=node.op_type, attrs=attrs, inputs=operands)
                    check_patterns(scope, path, known)
                elif functions.call_key(node) in scope.run.functions:
                    known = evolve(known, op=CALL)
                known = reconcile(scope, path, declared[name], known) if name in declared else known
                names.define_result(scope, path, name, known)
                if folded:
                    scope.run.constants.add(known.key)


def _node_types(scope: Scope, path: str, node: NodeProto, inputs: Sequence[KnownValue]) -> tuple[Types, _Attributes]:
    """The types of the outputs, and the attributes of a sound standard node."""
    graphs = {as_text(a.name): a.g for a in node.attribute if a.HasField("g")}
    graphs |= {f"{as_text(a.name)}[{i}]": g for a in node.attribute for i, g in enumerate(a.graphs)}
    subgraphs = Subgraphs(scope, path, graphs, inputs)
    attributes = functions.bound_attributes(scope, path, node)
    domain, key, types = domain_of(node), functions.call_key(node), []
    attrs = None
    if domain not in scope.opsets and (domain or scope.function):
        problem = f"The {'function' if scope.function else 'model'} imports no opset of the domain {domain!r}."
        scope.report(path, "model.import", problem, "Add it to opset_import.", once=domain)
    if key in scope.run.functions:
        target.check_domain(scope, path, node, local=True)
        function = scope.run.functions[key]
        fits = functions.check_call(scope, path, node, function)
        if fits and key not in scope.run.unfollowed and _within_depth(scope, path):
            defaults = {as_text(attribute.name): attribute for attribute in function.attribute_proto}
            arguments = None if attributes is None else defaults | dict(attributes)
            types = walk_function(scope, f"{path}/", function, inputs, arguments)
    elif domain:
        target.check_domain(scope, path, node, local=False)
    elif node.op_type in _EXPERIMENTAL:
        problem = f"{node.op_type} was an experimental op, which most runtimes do not have."
        scope.report(path, "op.experimental", problem, "Write it in standard ops.")
    elif 1 <= scope.opsets.get("", 0) <= NEWEST_OPSET:
        types, attrs = _standard_types(scope, path, node, inputs, attributes, subgraphs)
    is_faulty = not domain and attrs is None and key is None
    if scope.run.provider and key not in scope.run.functions and attributes is not None and not is_faulty:
        kernels.check_kernel(scope, path, node, inputs, types, attributes, walk_function)
    scope.notes += subgraphs.finish()
    return types, attrs


def _standard_types(
    scope: Scope,
    path: str,
    proto: NodeProto,
    inputs: Sequence[KnownValue],
    attributes: Sequence[tuple[str, AttributeProto]] | None,
    subgraphs: Subgraphs,
) -> tuple[Types, _Attributes]:
    node = None
    try:
        node = StandardNode(scope, path, proto, inputs)
        if scope.function:
            functions.check_function_opset(scope, path, node.site.op)
        if attributes is None:
            return node.dtypes(), None
        types = node.verify(attributes, subgraphs)
        for finding in node.site.warnings:
            scope.add(finding)
        target.check_at_target(scope, node, types)
    except VerifyError as refusal:
        for finding in refusal.findings:
            scope.add(finding)
        return node.dtypes() if node else [], None
    except ModelFileError:
        raise
    except Exception as fault:  # a bug in one check must not cost the findings of all other nodes
        problem = f"The check of this node broke down: {fault!r:.200}."
        scope.report(path, "model.unchecked", problem, "This is a bug in onnxwright. Please report it.")
        return [], None
    return types, node.site.attrs


def _within_depth(scope: Scope, path: str) -> bool:
    if scope.depth >= MAX_DEPTH:
        problem = f"Calls and subgraphs nest more than {MAX_DEPTH} deep."
        scope.report(path, "model.unchecked", problem, "Types are not followed further in.", once="depth")
    return scope.depth < MAX_DEPTH


def _misdeclared(inputs: Sequence[KnownValue]) -> frozenset[str]:
    return frozenset().union(*[known.misdeclared for known in inputs])
