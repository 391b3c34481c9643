"""A model's metadata: the parts of it that are not nodes or weights."""

from collections.abc import Callable
from typing import Any

import onnx
from attrs import Factory, define

from builder._ir.node import Node
from builder._ir.value import Value


@define(eq=False)
class Metadata:
    """The header, doc strings and outputs of an imported file, and the custom ops with their gradient rules."""

    header: onnx.ModelProto = Factory(onnx.ModelProto)  # doc strings, local functions and versions of other domains
    notes: dict[str, str] = Factory(dict)  # the doc strings of an imported model's weights
    outputs: dict[str, Value] = Factory(dict)  # of an imported model
    foreign: dict[Node, None] = Factory(dict)  # an ordered set
    gradient_rules: dict[str, Callable[..., Any]] = Factory(dict)  # by qualified op
