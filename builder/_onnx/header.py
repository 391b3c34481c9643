"""A model's header, which is all but its nodes and weights: versions, metadata and local functions."""

from collections.abc import Iterable, Iterator

import onnx
from onnx import helper

from verify._exports import ir_version

STANDARD = ("", "ai.onnx")
_GRAPH_NOTES = ("name", "doc_string", "metadata_props", "quantization_annotation")
_NOT_KEPT = ("graph", "ir_version", "training_info", "configuration")


def header_of(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model` without its nodes and weights."""
    notes = {field.name: value for field, value in model.graph.ListFields() if field.name in _GRAPH_NOTES}
    graph = onnx.GraphProto(input=model.graph.input, output=model.graph.output, **notes)
    fields = {field.name: value for field, value in model.ListFields() if field.name not in _NOT_KEPT}
    return onnx.ModelProto(graph=graph, **fields)


def start_model(header: onnx.ModelProto, opset: int, foreign: Iterable[onnx.NodeProto]) -> onnx.ModelProto:
    """An empty model with the header's metadata, and the domains and functions that the `foreign` nodes need."""
    model = onnx.ModelProto(producer_name="onnxwright", graph=onnx.GraphProto(name="onnxwright"))
    model.MergeFrom(header)
    del model.graph.input[:], model.graph.output[:], model.opset_import[:], model.functions[:]
    unused = {function_key(function): function for function in header.functions}
    pending, domains = list(foreign), set()
    while pending:
        node = pending.pop()
        domains.add(node.domain)
        if function := unused.pop(function_key(node), None):
            pending += all_nodes(function.node)
    model.functions.extend(function for function in header.functions if function_key(function) not in unused)
    model.opset_import.append(helper.make_opsetid("", opset))
    model.opset_import.extend(entry for entry in header.opset_import if entry.domain in domains - {"", "ai.onnx"})
    needs = [10 if function.overload else 9 if function.attribute_proto else 8 for function in model.functions]
    model.ir_version = max(ir_version(opset), helper.find_min_ir_version_for(model.opset_import[1:], True), *needs)
    return model


def function_key(proto: onnx.NodeProto | onnx.FunctionProto) -> tuple[str, str, str]:
    return proto.domain, proto.op_type if isinstance(proto, onnx.NodeProto) else proto.name, proto.overload


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """`nodes`, each after those in its subgraphs."""
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g.node)
        yield node
