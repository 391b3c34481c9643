"""The module that each node and weight of a file came from, under PyTorch's dotted path."""

import re
from collections import Counter, defaultdict

import onnx

from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.walk import Live
from builder._models.importing.record import BATCH_NORMS, MAX_MERGED, SCOPES, Record
from builder._onnx.header import all_nodes
from builder._util.origin import before_quantization, dotted, layer_of

_SETTING = re.compile(r"_(scales?|zero_points?)$")  # of a quantized weight
_REPEAT = re.compile(r"(.+)_\d+")
# The names that exporters make up for the tensors that they compute, such as "onnx::MatMul_7", "val_3" and, from
# onnxruntime's model builder, "model.layers.0.attn.q_proj.MatMul.weight".
_MADE_UP = re.compile(r"onnx::|/|[^.]*$|.*\.(MatMul|Add)\.")


def _is_made_up(name: str) -> bool:
    """Whether a tensor's name is an exporter's own, which tells nothing about its module."""
    return bool(_MADE_UP.match(name))


def module_paths(graph: onnx.GraphProto) -> dict[str, str]:
    """Maps the layer of each node, which is one call of a module, to the path of that module."""
    stored = {tensor.name: tensor.name for tensor in graph.initializer}
    reads: dict[str, set[str]] = defaultdict(set)
    for node in all_nodes(graph.node):
        if node.op_type == "Identity" and node.input[0] in stored:
            stored[node.output[0]] = stored[node.input[0]]
        elif layer := layer_of(node):
            reads[layer].update(name for name in node.input if name in stored)
    owners = {name.rpartition(".")[0] for name in stored}

    def weights_of(layer: str) -> set[str]:
        return {before_quantization(stored[name]) for name in reads[layer] if not _SETTING.search(name)}

    def first_call(layer: str) -> str:
        """PyTorch's old exporter calls the second call of `fc` "fc_1", which may also be a module of its own."""
        repeat = _REPEAT.fullmatch(layer)
        if not repeat or repeat[1] not in reads or dotted(layer) in owners:
            return layer
        return repeat[1] if weights_of(layer) == weights_of(repeat[1]) else layer

    calls = {layer: first_call(layer) for layer in reads}
    known = _paths_from_weights({layer: names for layer, names in reads.items() if calls[layer] == layer})
    return {layer: _path(call, known) for layer, call in calls.items()}


def _paths_from_weights(reads: dict[str, set[str]]) -> dict[str, str]:
    """Node names skip a module that is never called, such as a ModuleDict. The names of weights do not."""
    known: dict[str, str] = {}
    for layer, names in reads.items():
        for name in sorted(names):
            scope, path = layer, name.rpartition(".")[0]
            if not _has_indices_of(path, dotted(layer)):
                continue  # an optimizer has merged the layer's own weight with this one
            while "/" in scope and path.endswith("." + (last := scope.rpartition("/")[2])):
                known.setdefault(scope, path)
                scope, path = scope.rpartition("/")[0], path.removesuffix("." + last)
            if scope and "/" not in scope and path.endswith("." + scope):
                known.setdefault(scope, path)
    return known


def _has_indices_of(path: str, module: str) -> bool:
    """Whether the numbers in a module's path, as in "layers.1", are in `path` too, and in their order."""
    parts = iter(path.split("."))
    return all(part in parts for part in module.split(".") if part.isdigit())


def _path(layer: str, known: dict[str, str]) -> str:
    parts = layer.split("/")
    for end in range(len(parts), 0, -1):
        if path := known.get(scope := "/".join(parts[:end])):
            return path + dotted(layer).removeprefix(dotted(scope))
    return dotted(layer)


def find_owners(graph: Graph, record: Record | None) -> None:
    """Gives a weight with a made-up name the module that first reads it, and a product that has lost its own too."""
    metadata = graph.metadata
    nodes = Live(metadata.outputs.values()).nodes
    if record:
        _place_products(nodes, record)
    for node in nodes:
        for value in node.operands:
            if value._node is None and value._kind != "input" and _is_made_up(value.name):
                metadata.owners.setdefault(value, metadata.module_of(node.y))


def _place_products(nodes: list[Node], record: Record) -> None:
    """A quantizer's product has no scopes, and one with a batch norm folded in has that one's. Their weights tell."""
    parameters, readers = {*record.parameters.values()}, Counter(x.name for node in nodes for x in node.operands)
    for node in nodes:
        call = node.source and record.call(node.source)
        is_fused = call and call.op in BATCH_NORMS and node.op != "BatchNormalization"
        for weight in node.operands[1:] if node.source and (is_fused or not (call or node.origin.layer)) else ():
            stored = weight._node.x if weight._node and weight._node.op == "DequantizeLinear" else weight
            name = before_quantization(stored.name)
            found = [source for source in record.folds.get(name, [name]) if source in parameters]
            may_be_merged = readers[weight.name] > 1 and stored._array is not None and stored._array.size <= MAX_MERGED
            if node.source and len(found) == 1 and not may_be_merged:
                module = found[0].rpartition(".")[0]
                node.origin = node.origin._replace(layer=module)
                _note_scope(node.source, module)
                break


def _note_scope(source: onnx.NodeProto, module: str) -> None:
    """Writes the module as the exporter would have, so that an export keeps it."""
    entry = next((entry for entry in source.metadata_props if entry.key == SCOPES), None)
    (entry or source.metadata_props.add(key=SCOPES)).value = str(["", module, source.name])
