"""Fuses Gelu as exporters write it below opset 20. The gradient of the one op keeps one tensor instead of three."""

import math

from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from verify._exports import FLOAT32


def fuse_gelu(node: Node) -> Rewritten:
    """Replaces a Mul that gives 0.5 * x * (1 + erf(x / sqrt(2))), in any order, by Gelu."""
    for inner, outer in (node.operands, node.operands[::-1]):
        factors = [outer, *_operands(inner, "Mul")]
        others = [factor for factor in factors if not _is_scalar(factor, 0.5)]
        if len(factors) == 3 and len(others) == 2 and node.y.dtype == FLOAT32:
            for x, gate in (others, others[::-1]):
                if _gated(gate) is x:
                    return [op("Gelu", x)]
    return None


def _gated(gate: Value) -> Value | None:
    """The x of 1 + erf(x / sqrt(2))."""
    for scaled in _operands(_other_operand(gate, "Add", 1), "Erf"):
        quotient = _operands(scaled, "Div")
        if quotient and _is_scalar(quotient[1], math.sqrt(2)):
            return quotient[0]
        return _other_operand(scaled, "Mul", math.sqrt(0.5))
    return None


def _other_operand(value: Value, op_type: str, number: float) -> Value | None:
    operands = _operands(value, op_type)
    return next((x for x, other in zip(operands, operands[::-1], strict=True) if _is_scalar(other, number)), None)


def _operands(value: Value | None, op_type: str) -> list[Value]:
    node = None if value is None else value._node
    return node.operands if node and node.op == op_type and node.opset >= 7 else []


def _is_scalar(value: Value, number: float) -> bool:
    return value.shape == () and value._array is not None and math.isclose(value._array.item(), number, rel_tol=2e-7)
