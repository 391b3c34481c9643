"""A model as the bytes of a file."""

import re

import onnx

from builder._util.errors import BuildError
from verify._exports import DECODE_ERRORS, decode, nested_nodes, subgraphs


def encode(model: onnx.ModelProto, form: str) -> bytes:
    """Serializes a model. Refuses a text format that would lose part of it, as onnxtxt loses packed tensors."""
    serialize = onnx.serialization.registry.get(form).serialize_proto
    if form == "onnxtxt":  # its parser takes no quoted name for a subgraph
        for node in nested_nodes([*model.graph.node, *(n for function in model.functions for n in function.node)]):
            for graph in subgraphs(node):
                graph.name = re.sub(r"\W|^(?=\d|$)", "_", graph.name, flags=re.ASCII)
    data: bytes = serialize(model)
    try:
        if form == "protobuf" or (len(data) <= onnx.checker.MAXIMUM_PROTOBUF and serialize(decode(data, form)) == data):
            return data
    except DECODE_ERRORS:
        pass
    raise BuildError(f"onnx cannot read this model back from the {form} format. Save it with the extension .onnx.")
