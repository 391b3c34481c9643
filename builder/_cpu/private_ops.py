"""Nodes outside the standard, which only a trainer's own graph may have."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from builder._ir.dim import size_of
from builder._ir.foreign import foreign_node
from builder._ir.graph import Graph
from builder._ir.value import Value
from verify._exports import FLOAT32, Type

MICROSOFT = "com.microsoft"


def private_op(domain: str, op_type: str, inputs: Sequence[Value], shape: Sequence[Any], **attrs: Any) -> Value:
    """Adds one of onnxruntime's own ops, whose result is float32."""
    graph = inputs[0]._graph
    import_domain(graph, domain)
    proto = helper.make_node(op_type, [], [], domain=domain, **attrs)
    node = foreign_node(graph, proto, [*map(graph.read, inputs)], graph.opset, pure=True)
    return graph.add(node, [Type(FLOAT32, tuple(map(size_of, shape)))])[0]


def import_domain(graph: Graph, domain: str) -> None:
    if all(entry.domain != domain for entry in graph.metadata.header.opset_import):
        header = onnx.ModelProto(opset_import=[helper.make_opsetid(domain, 1)])  # a new one, since passes share theirs
        header.MergeFrom(graph.metadata.header)
        graph.metadata.header = header
