"""Fuses Gelu as exporters write it below opset 20, and shortens the gradient of its tanh form.

The gradient of the one op keeps one tensor instead of three.
"""

import math

from builder._autodiff.custom import custom_gradient
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from verify._exports import FLOAT32

_SCALE, _CUBIC = math.sqrt(8 / math.pi), 0.044715
_SATURATED = 6  # beyond it the slope is within 1e-9 of 0 or 1


def shorten_gelu_gradient(node: Node) -> Rewritten:
    """Gives the tanh form of Gelu a gradient with fewer passes.

    It is x s, with s = 1 / (1 + exp(-z)) and z = a (x + c x³), so its slope is s (1 + (1 - s) x z').
    The constant factor goes to the cotangent, where onnxruntime folds it into a product.
    """
    if node.attr("approximate") != "tanh" or node.y.dtype != FLOAT32:
        return None

    def rule(g: Value) -> Value:
        x, factor = node.x.clip(-_SATURATED, _SATURATED), 3 * _SCALE * _CUBIC
        square = x * x
        power = ((square + 1 / _CUBIC) * x * (-_SCALE * _CUBIC)).exp()
        total = power + 1
        return (g * factor) * (((square + 1 / (3 * _CUBIC)) * x * power / total + 1 / factor) / total)

    return [custom_gradient(node.y._graph, node.y, [node.x], rule)]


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
