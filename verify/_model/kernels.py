"""Checks that an execution provider has a kernel for each node, by onnxruntime's own tables.

onnxruntime also runs a node without one: through the op's function body, in float32 in place of float16 on the CPU,
or by computing it while the model loads.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from attrs import evolve
from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, helper

from verify._catalogue import error, warning
from verify._model.providers import CPU, Kinds, has_kernel, newest_opset
from verify._model.scope import KnownValue, Scope, domain_of
from verify._protos import as_text
from verify._schemas import find_schema
from verify._types import Type, type_to_proto

error("provider.opset", [], "With `provider=`: the installed onnxruntime loads the model's opset.")
error("provider.kernel", [], "With `provider=`: that provider or the CPU's can run the node at its opset and dtypes.")
warning("provider.fallback", [], "With `provider=`: the node does not fall back to the CPU.")

# Walks a function's body for these inputs and attributes, and adds its findings to the scope.
Walk = Callable[[Scope, str, FunctionProto, Sequence[KnownValue], Mapping[str, AttributeProto]], object]
Attributes = Sequence[tuple[str, AttributeProto]]


def check_opset(scope: Scope) -> None:
    if scope.run.provider and (own := scope.opsets.get("", 0)) > (newest := newest_opset()):
        problem = f"The model imports opset {own}, but the installed onnxruntime loads only those up to {newest}."
        scope.report("model", "provider.opset", problem, f"Convert the model to opset {newest}.")


def note_constants(scope: Scope, inputs: Sequence[KnownValue]) -> None:
    """Records the literal inputs of a node, since a function that it calls does not see them as such."""
    scope.run.constants.update(known.key for known in inputs if known.literal)


def is_folded(scope: Scope, node: NodeProto, inputs: Sequence[KnownValue]) -> bool:
    """Whether onnxruntime computes the node once, while it loads the model."""
    if node.op_type == "Shape" and inputs and (type_ := inputs[0].type) and type_.shape is not None:
        return all(isinstance(size, int) for size in type_.shape)
    schema = None if domain_of(node) else find_schema(as_text(node.op_type), scope.opsets.get("", 0))
    read = inputs[:1] if node.op_type == "CastLike" else inputs
    constant = all(known.omitted or known.key in scope.run.constants for known in read)
    return bool(schema and schema.deterministic and constant and node.op_type != "DequantizeLinear")


def check_kernel(
    scope: Scope,
    path: str,
    node: NodeProto,
    inputs: Sequence[KnownValue],
    outputs: Sequence[Type | None],
    attributes: Attributes,
    walk: Walk,
) -> None:
    provider, domain, op = scope.run.provider, domain_of(node), as_text(node.op_type)
    if provider is None or (op == "Constant" and not domain):
        return
    # A function's nodes are inlined, and so run at the model's opsets.
    opset = scope.run.opsets.get(domain) or scope.opsets.get(domain, 1)
    types = (
        [known.type for known in inputs],
        [type_ if name else None for name, type_ in zip(node.output, outputs, strict=False)],
    )
    kinds: Kinds = [t.kind if t else None for t in types[0]], [t.kind if t else None for t in types[1]]
    if has_kernel(provider, domain, op, opset, kinds) or _is_removed(scope, node, *types):
        return
    label = _label(f"{domain}.{op}" if domain else op, *types)
    if has_kernel(CPU, domain, op, opset, kinds) or has_kernel(CPU, domain, op, opset, _widened(kinds)):
        if provider != CPU and not is_folded(scope, node, inputs):
            problem = f"{provider} has no kernel for {label} at opset {opset}, so the node runs on the CPU."
            scope.report(path, "provider.fallback", problem, "Use another op or dtype, if the copies cost too much.")
    elif not domain and (schema := find_schema(op, opset)) and _has_body(schema.source, opset):
        _check_body(scope, path, label, _body(schema.source, node, opset, inputs, attributes), inputs, attributes, walk)
    else:
        problem = f"{provider} has no kernel for {label} at opset {opset}"
        problem += "." if provider == CPU else ", and neither has the CPU's provider."
        scope.report(path, "provider.kernel", problem, _fix(domain, op, opset, kinds))


def _is_removed(scope: Scope, node: NodeProto, inputs: Sequence[Type | None], outputs: Sequence[Type | None]) -> bool:
    """Whether the optimizer drops the node as one that changes nothing. It keeps those that give a graph's outputs."""
    if domain_of(node) or not (inputs and outputs and inputs[0] and outputs[0]) or node.output[0] in scope.outputs:
        return False
    keeps_dtype = node.op_type == "Cast" and inputs[0].dtype == outputs[0].dtype
    return keeps_dtype or node.op_type == "Identity" or (node.op_type == "Dropout" and not any(outputs[1:]))


def _widened(kinds: Kinds) -> Kinds:
    inputs, outputs = (["tensor(float)" if kind == "tensor(float16)" else kind for kind in side] for side in kinds)
    return inputs, outputs


def _label(op: str, inputs: Sequence[Type | None], outputs: Sequence[Type | None]) -> str:
    given, made = ([*dict.fromkeys(type_.label for type_ in side if type_)] for side in (inputs, outputs))
    new = [label for label in made if label not in given]
    return op + (f" of {' and '.join(given)}" if given else "") + (f" to {' and '.join(new)}" if new else "")


def _fix(domain: str, op: str, opset: int, kinds: Kinds) -> str:
    def as_float32(side: Sequence[str | None], kept: tuple[str, ...]) -> list[str | None]:
        return [kind if kind is None or kind in kept else "tensor(float)" for kind in side]

    for kept in (("tensor(bool)", "tensor(int64)", "tensor(int32)"), ("tensor(bool)",)):
        if has_kernel(CPU, domain, op, opset, (as_float32(kinds[0], kept), as_float32(kinds[1], kept))):
            return "Cast its inputs to float32."
    others = [each for each in range(1, newest_opset() + 1) if not domain and has_kernel(CPU, domain, op, each, kinds)]
    if others:
        return f"Convert the model to opset {min(others, key=lambda each: abs(each - opset))}."
    return "Write it in other ops" + (", or register a library that has the op." if domain else ".")


def _has_body(schema: Any, opset: int) -> bool:
    """Whether onnxruntime can expand the op. It uses a fixed body only if none of its ops has changed since."""
    if version := _latest(schema.function_opset_versions, opset):
        body = FunctionProto.FromString(schema.get_function_with_opset_version(version))
        return all(find_schema(node.op_type, version) is find_schema(node.op_type, opset) for node in body.node)
    return bool(_latest(schema.context_dependent_function_opset_versions, opset))


def _latest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=0)


def _body(
    schema: Any, node: NodeProto, opset: int, inputs: Sequence[KnownValue], attributes: Attributes
) -> FunctionProto | None:
    """The op's function body for this node, or None if that depends on a type that is not known."""
    if version := _latest(schema.function_opset_versions, opset):
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))
    if any(known.type is None and not known.omitted for known in inputs):
        return None
    call = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
    for name, attribute in attributes:
        call.attribute.append(attribute)
        call.attribute[-1].name = name
    types = [type_to_proto(known.type, lambda _: None) if known.type else TypeProto() for known in inputs]
    version = _latest(schema.context_dependent_function_opset_versions, opset)
    with suppress(Exception):  # onnx's errors have no base class of their own
        serialized = call.SerializeToString(), [type_.SerializeToString() for type_ in types]
        return FunctionProto.FromString(schema.get_context_dependent_function_with_opset_version(version, *serialized))
    return None


def _check_body(
    scope: Scope,
    path: str,
    label: str,
    body: FunctionProto | None,
    inputs: Sequence[KnownValue],
    attributes: Attributes,
    walk: Walk,
) -> None:
    """Reports the body's first missing kernel, or else its first fallback, as a finding of the node."""
    schema = body and find_schema(body.name, scope.run.opsets[""])
    if not body or not schema:
        return
    body.ClearField("opset_import")
    body.opset_import.append(helper.make_opsetid("", scope.run.opsets[""]))
    defaults = {
        name: formal.default_value for name, formal in schema.source.attributes.items() if formal.default_value.type
    }
    inner = evolve(scope, notes=[])
    walk(inner, "", body, inputs, defaults | dict(attributes))
    for rule in ("provider.kernel", "provider.fallback"):
        if found := [note.finding for note in inner.notes if note.finding.rule == rule]:
            problem, _, fix = found[0].message.partition("\n")
            scope.report(path, rule, f"{label} runs as its function body. There, {problem}", fix)
            return
