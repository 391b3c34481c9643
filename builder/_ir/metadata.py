"""A model's metadata: the parts of it that are not nodes or weights."""

from collections.abc import Callable
from typing import Any

import onnx
from attrs import Factory, define

from builder._ir.node import Node
from builder._ir.value import Value
from builder._util.origin import dotted


@define(eq=False)
class Metadata:
    """The header, doc strings and outputs of an imported file, and the custom ops with their gradient rules."""

    header: onnx.ModelProto = Factory(onnx.ModelProto)  # doc strings, local functions and versions of other domains
    notes: dict[str, str] = Factory(dict)  # the doc strings of an imported model's weights
    outputs: dict[str, Value] = Factory(dict)  # of an imported model
    foreign: dict[Node, None] = Factory(dict)  # an ordered set
    gradient_rules: dict[str, Callable[..., Any]] = Factory(dict)  # by qualified op
    modules: dict[str, str] = Factory(dict)  # by the layer of an imported node, the path of its module
    owners: dict[Value, str] = Factory(dict)  # the modules of imported weights, where their names do not tell

    def module_of(self, value: Value) -> str:
        """The dotted path of the module that made or holds `value`. It is empty at the top level, or if unknown."""
        if value._node is None:
            return self.owners.get(value, value.name.rpartition(".")[0])
        layer = value._node.origin.layer
        return self.modules.get(layer) or dotted(layer)
