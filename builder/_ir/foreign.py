"""Foreign nodes, exported as they were imported: custom ops, calls of local functions, readers of untyped values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import onnx

from builder._ir.node import Node
from builder._ir.value import Value
from verify._exports import Port, Schema, Type

if TYPE_CHECKING:
    from builder._ir.graph import Graph

# The dtype of a value that nothing declares, or that is no tensor.
UNKNOWN = np.dtype("V")
UNTYPED = Type(UNKNOWN, None)


def foreign_node(graph: Graph, proto: onnx.NodeProto, inputs: Sequence[Value | None], opset: int, pure: bool) -> Node:
    """A node for `proto`. Its `op` is qualified by the domain, so that no table of standard ops matches it."""
    schema = _schema(qualified(proto.domain, proto.op_type), pure)
    node = Node(schema, opset, tuple(inputs), {}, graph.frame, graph.origin(), source=proto)
    graph.journal.put(graph.metadata.foreign, node, None)
    return node


def qualified(domain: str, op_type: str) -> str:
    name = f"{domain or 'ai.onnx'}.{op_type}"
    return name if name.isprintable() else repr(name)


@cache
def _schema(op: str, pure: bool) -> Schema:
    port = Port("input", "T", frozenset(), optional=True, variadic=True, homogeneous=False)
    return Schema(op, 0, (port,), (port,), {}, pure, onnx.defs.OpSchema(op, "", 1))
