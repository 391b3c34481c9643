"""The module that each node and weight of a file came from, under PyTorch's dotted path."""

import re
from collections import defaultdict

import onnx

from builder._onnx.header import all_nodes
from builder._util.origin import dotted, layer_of

_REPEAT = re.compile(r"(.+)_\d+")
# The names that exporters make up for the tensors that they compute, such as "onnx::MatMul_7", "val_3" and, from
# onnxruntime's model builder, "model.layers.0.attn.q_proj.MatMul.weight".
_MADE_UP = re.compile(r"onnx::|/|[^.]*$|.*\.(MatMul|Add)\.")


def is_made_up(name: str) -> bool:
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

    def first_call(layer: str) -> str:
        """PyTorch's old exporter calls the second call of `fc` "fc_1", which may also be a module of its own."""
        repeat = _REPEAT.fullmatch(layer)
        if not repeat or repeat[1] not in reads or dotted(layer) in owners:
            return layer
        return repeat[1] if {*map(stored.get, reads[layer])} == {*map(stored.get, reads[repeat[1]])} else layer

    calls = {layer: first_call(layer) for layer in reads}
    known = _paths_from_weights({layer: names for layer, names in reads.items() if calls[layer] == layer})
    return {layer: _path(call, known) for layer, call in calls.items()}


def _paths_from_weights(reads: dict[str, set[str]]) -> dict[str, str]:
    """Node names skip a module that is never called, such as a ModuleDict. The names of weights do not."""
    known: dict[str, str] = {}
    for layer, names in reads.items():
        for name in sorted(names):
            scope, path = layer, name.rpartition(".")[0]
            while "/" in scope and path.endswith("." + (last := scope.rpartition("/")[2])):
                known.setdefault(scope, path)
                scope, path = scope.rpartition("/")[0], path.removesuffix("." + last)
            if scope and "/" not in scope and path.endswith("." + scope):
                known.setdefault(scope, path)
    return known


def _path(layer: str, known: dict[str, str]) -> str:
    parts = layer.split("/")
    for end in range(len(parts), 0, -1):
        if path := known.get(scope := "/".join(parts[:end])):
            return path + dotted(layer).removeprefix(dotted(scope))
    return dotted(layer)
