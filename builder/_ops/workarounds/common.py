"""Helpers that several workarounds share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from builder._ir.array import core
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.workarounds.registry import emit_again
from verify._exports import CALL, Type, is_float

HAS_WHERE = 9  # the first opset with Where


class PatternValue:
    """Adapts a Value to `verify`'s patterns. It skips Identity nodes, as the written model will."""

    may_be_output = True  # a node does not know its readers

    def __init__(self, value: Value) -> None:
        self.type: Type | None = value._type
        value = core.behind_identities(value)
        self.node, self.key = value._node, value._serial
        self.stored = value._kind in ("constant", "param", "stored")
        self.op = "" if self.node is None else CALL if self.node.inline else "" if self.node.foreign else self.node.op
        self.attrs: Mapping[str, Any] = self.node.attrs if self.node else {}

    @property
    def inputs(self) -> list[PatternValue | None]:
        return (
            [None if x is None else PatternValue(x) for x in self.node.inputs]
            if self.node and not self.node.foreign
            else []
        )


def opaque(x: Value) -> Value:
    """`x`, behind a node that no fusion looks through. An integer `x` needs an axis."""
    return core.op("Sum", x) if is_float(x.dtype) else core.op("Concat", x, axis=0)


def with_opaque_input(node: Node, index: int) -> Sequence[Value]:
    return emit_again(node, [*node.inputs[:index], opaque(node.operands[index]), *node.inputs[index + 1 :]])
