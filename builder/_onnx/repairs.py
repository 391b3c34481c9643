"""The table of repairs: breaches of the spec that onnxruntime accepts, and that have only one meaning.

A repair is named by the finding that it answers. One for a node runs when the reader's node is refused, where the types
of its inputs are known. One for a whole model edits a copy of it before it is read.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from attrs import evolve, frozen

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.graph import Graph
from builder._ir.value import Value
from verify import Finding, VerifyError, check
from verify._exports import ModelFile, nested_nodes, subgraphs


@frozen(eq=False)
class _Call:
    """A node as the file has it."""

    graph: Graph
    op: str
    inputs: Sequence[Any]
    attrs: Mapping[str, Any]
    outputs: int
    opset: int

    def emit(self, **changes: Any) -> Sequence[Value]:
        call = evolve(self, **changes)
        return emit_repaired(call.graph, call.op, call.inputs, call.attrs, call.outputs, call.opset, set())


_NodeRepair = Callable[[_Call], Value | Sequence[Value] | None]  # None if the node's fault is another
_ModelRepair = Callable[[onnx.ModelProto], None]
_Repair = TypeVar("_Repair")

_NODE_REPAIRS: dict[tuple[str, str], _NodeRepair] = {}
_MODEL_REPAIRS: dict[tuple[str, str], _ModelRepair] = {}


def repair_model(file: ModelFile) -> tuple[ModelFile, list[Finding]]:
    """Checks and repairs a model. Returns it with the findings that no repair answers. `file.proto` stays as it is."""
    findings = check(file.proto)
    if repairs := _answering(_MODEL_REPAIRS, findings):
        copy = onnx.ModelProto()
        copy.CopyFrom(file.proto)
        for repair in repairs:
            repair(copy)
        file, findings = evolve(file, proto=copy), check(copy)
    return file, [finding for finding in findings if not _answering(_NODE_REPAIRS, [finding])]


def emit_repaired(
    graph: Graph,
    op_type: str,
    inputs: Sequence[Any],
    attrs: Mapping[str, Any],
    outputs: int,
    opset: int,
    repaired: set[str],
) -> Sequence[Value]:
    """Emits a node of a file, or else what it must mean. Then its op type joins `repaired`."""
    try:
        return graph.emit(op_type, inputs, attrs, outputs, opset)
    except VerifyError as error:
        refusal = error
    for repair in _answering(_NODE_REPAIRS, refusal.findings):
        if (results := repair(_Call(graph, op_type, inputs, attrs, outputs, opset))) is not None:
            repaired.add(op_type)
            return [results] if isinstance(results, Value) else results
    raise refusal


def _answering(table: Mapping[tuple[str, str], _Repair], findings: Sequence[Finding]) -> list[_Repair]:
    return [
        repair
        for (rule, text), repair in table.items()
        if any(re.fullmatch(rule, finding.rule) and re.search(text, finding.message) for finding in findings)
    ]


def _answers(table: dict[tuple[str, str], Any], rule: str, text: str = "") -> Callable[[_Repair], _Repair]:
    """Registers a repair for the findings whose rule and message match these regular expressions."""

    def register(repair: _Repair) -> _Repair:
        table[rule, text] = repair
        return repair

    return register


# Whole models


@_answers(_MODEL_REPAIRS, "model.import")
def _import_domains(model: onnx.ModelProto) -> None:
    """onnxruntime takes the latest version of a domain that it knows. Any other's version would be a guess."""
    local = {function.domain for function in model.functions}
    owners: list[Any] = [(model, model.graph.node), *((function, function.node) for function in model.functions)]
    stated = {entry.domain: entry.version for owner, _ in reversed(owners) for entry in owner.opset_import}
    for owner, nodes in owners:
        missing: dict[str, list[str]] = {}
        for node in nested_nodes(nodes):
            if all(entry.domain != node.domain for entry in owner.opset_import):
                missing.setdefault(node.domain, []).append(node.op_type)
        for domain, ops in missing.items():
            if domain in stated:
                owner.opset_import.add(domain=domain, version=stated[domain])
            elif domain in ("com.microsoft", "ai.onnx.ml", *local):
                owner.opset_import.add(domain=domain, version=_version_with(domain, ops))


def _version_with(domain: str, ops: Iterable[str]) -> int:
    """The first version of a domain that has the latest form of each of `ops`."""
    wanted = {(domain, name) for name in ops}
    schemas = (schema for schema in onnx.defs.get_all_schemas_with_history() if not schema.deprecated)
    return max((schema.since_version for schema in schemas if (schema.domain, schema.name) in wanted), default=1)


@_answers(_MODEL_REPAIRS, "graph.repeated", "is defined twice")
def _drop_repeated_initializers(model: onnx.ModelProto) -> None:
    """Quantizers store a tensor again for each of its readers. Two different ones of one name stay an error."""
    for graph in [model.graph, *(inner for node in nested_nodes(model.graph.node) for inner in subgraphs(node))]:
        last: dict[str, onnx.TensorProto] = {}
        for index in reversed(range(len(graph.initializer))):
            tensor = graph.initializer[index]
            if tensor.name not in last:
                last[tensor.name] = tensor
            elif last[tensor.name] == tensor:
                del graph.initializer[index]


# Shapes of inputs


@_answers(_NODE_REPAIRS, r"trilu\.shapes|clip\.scalar", r"\[1(, 1)*\] is not a scalar")
def _scalars_with_axes(node: _Call) -> Sequence[Value] | None:
    x, *settings = node.inputs
    scalars = [y.reshape(()) if y is not None and y.shape and set(y.shape) == {1} else y for y in settings]
    return None if all(a is b for a, b in zip(scalars, settings, strict=True)) else node.emit(inputs=[x, *scalars])


@_answers(_NODE_REPAIRS, r"shape\.vector", r"^shape has the shape \[\]")
def _scalar_shape(node: _Call) -> Sequence[Value] | None:
    return node.emit(inputs=[node.inputs[0], node.inputs[1].reshape(1)]) if node.op == "Expand" else None


@_answers(_NODE_REPAIRS, r"signal\.parts", r"axis of signal \[[^,]*,[^,]*\]")
@_answers(_NODE_REPAIRS, r"op\.inference", r"among: signal \w+ \[[^,]*,[^,]*\]")
def _real_signal(node: _Call) -> Sequence[Value] | None:
    """A STFT signal of rank 2 lacks the last axis, which tells real samples from complex ones."""
    signal, *others = node.inputs
    lacks_axis = node.op == "STFT" and len(signal.shape or ()) == 2
    return node.emit(inputs=[signal.unsqueeze(2), *others]) if lacks_axis else None


# Attributes


@_answers(_NODE_REPAIRS, r"window\.auto_pad", r"auto_pad is ''|pads=\[0(, 0)*\] exclude")
def _idle_padding(node: _Call) -> Sequence[Value] | None:
    """An empty auto_pad, or pads of 0 beside one that is set."""
    idle = "pads" if node.attrs.get("auto_pad") else "auto_pad"
    return node.emit(attrs={name: value for name, value in node.attrs.items() if name != idle})


@_answers(_NODE_REPAIRS, r"op\.attribute_unknown", "no attribute '__")
def _notes_of_tools(node: _Call) -> Sequence[Value]:
    return node.emit(attrs={name: value for name, value in node.attrs.items() if not name.startswith("__")})


@_answers(_NODE_REPAIRS, r"(un)?squeeze\.axes", "has no negative axes")
def _negative_axes(node: _Call) -> Sequence[Value]:
    return node.emit(opset=11)


# Ops that the opset lacks. A node keeps the opset at which it is verified, and an export converts it from there.


@_answers(_NODE_REPAIRS, r"op\.unavailable", r"have LayerNormalization\.")
def _early_layer_norm(node: _Call) -> Sequence[Value]:
    return node.emit(opset=17)


@_answers(_NODE_REPAIRS, r"op\.unknown", "no op 'SimplifiedLayerNormalization'")
def _left_to_the_reader(node: _Call) -> None:
    """The reader takes it for RMSNormalization, so only the model's check ever finds it."""


@_answers(_NODE_REPAIRS, r"op\.unavailable", r"^Opset (18|19|20) does not have GroupNormalization\.")
def _scale_for_each_group(node: _Call) -> Sequence[Value] | None:
    """The version that ONNX withdrew has a scale and a bias for each group, and its successor for each channel."""
    groups = node.attrs.get("num_groups")
    if len(node.inputs) != 3 or not isinstance(groups, int) or groups < 1:
        return None
    x, *affine = node.inputs
    repeats = [1, core.length(x, 1) // groups]
    return node.emit(inputs=[x, *(op("Expand", y.reshape(groups, 1), repeats).ravel() for y in affine)], opset=21)


@_answers(_NODE_REPAIRS, r"op\.unavailable", r"have MeanVarianceNormalization\.")
def _early_mean_variance(node: _Call) -> Value | Sequence[Value]:
    x = node.inputs[0]
    axes = [1, 2, 3] if node.attrs.get("across_channels") else [2, 3]
    if node.attrs.get("normalize_variance", 1):
        return node.emit(attrs={"axes": [0, *axes]}, opset=9)
    centred: Value = x - x.mean([0, *axes], keepdims=True)
    return centred


def _crop(x: Value, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    left, top, right, bottom = border
    if scale:
        return x[:, :, top : top + scale[0], left : left + scale[1]]
    return x[:, :, top : -bottom or None, left : -right or None]


# The experimental ops that ONNX 1.5 removed, which old converters from Core ML and Keras wrote.
_REMOVED: dict[str, Any] = {
    "Affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "Crop": _crop,
    "DynamicSlice": lambda *inputs: op("Slice", *inputs),
    "ImageScaler": lambda x, bias, scale=1.0: x * scale + np.reshape(bias, (-1, 1, 1)).astype(x.dtype),
    "ParametricSoftplus": lambda x, alpha, beta: op("Softplus", x * beta) * alpha,
    "Scale": lambda x, scale=1.0: x * scale,
    "ScaledTanh": lambda x, alpha, beta: (x * beta).tanh() * alpha,
    "ThresholdedRelu": lambda x, alpha=1.0: op("Clip", x, alpha) * (x > alpha).astype(x.dtype),
}


@_answers(_NODE_REPAIRS, r"op\.(unknown|unavailable)", rf"(no op '|have )({'|'.join(_REMOVED)})\b")
def _removed_op(node: _Call) -> Value | None:
    try:
        y: Value = _REMOVED[node.op](*node.inputs, **node.attrs)
    except (TypeError, ValueError):  # other inputs or attributes than the op had
        return None
    return y
