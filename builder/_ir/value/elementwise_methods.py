"""Value's elementwise functions and activations."""

# mypy: disable-error-code="misc"
# A mixin's `self` is a Value, which mypy cannot be told in any other way.

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from numpy.typing import DTypeLike

from builder._ir import array
from builder._ir.value.calls import atomic

if TYPE_CHECKING:
    from builder._ir.value import Operand, Value


def _unary(op: str, result: str) -> Callable[[Value], Value]:
    def apply(value: Value) -> Value:
        return array.core.op(op, value)

    apply.__name__, apply.__doc__ = op.lower(), f"Computes {result} for each element x, with ONNX's {op}."
    return apply


class ElementwiseMethods:
    """The methods that keep a value's shape."""

    __slots__ = ()

    __neg__, __pos__ = _unary("Neg", "-x"), _unary("Identity", "+x")
    __abs__ = abs = _unary("Abs", "|x|")
    sign, sqrt = _unary("Sign", "the sign (-1, 0 or 1)"), _unary("Sqrt", "the square root")
    exp, log = _unary("Exp", "e ** x"), _unary("Log", "the natural logarithm")
    sin, cos = _unary("Sin", "the sine"), _unary("Cos", "the cosine")
    tanh, erf = _unary("Tanh", "the hyperbolic tangent"), _unary("Erf", "the error function")
    floor, ceil = _unary("Floor", "the floor"), _unary("Ceil", "the ceiling")
    round = _unary("Round", "the nearest integer (the even one at a tie)")
    relu, sigmoid = _unary("Relu", "max(x, 0)"), _unary("Sigmoid", "1 / (1 + exp(-x))")
    softplus = _unary("Softplus", "log(1 + exp(x))")

    def astype(self: Value, dtype: DTypeLike) -> Value:
        """Casts the elements to `dtype`."""
        return array.core.cast(self, dtype)

    @atomic
    def clip(self: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
        """Limits each element to the range from `min` to `max`. None leaves that side open."""
        return array.elementwise.clip(self, min, max)

    def gelu(self: Value, approximate: Literal["none", "tanh"] = "none") -> Value:
        """Computes the Gaussian error linear unit: exactly, or with `approximate="tanh"` by that approximation."""
        return array.core.op("Gelu", self, approximate=approximate)

    @atomic
    def softmax(self: Value, axis: int = -1) -> Value:
        """Computes `exp(x) / exp(x).sum(axis)`, without overflow."""
        return array.core.op("Softmax", self, axis=axis)

    @atomic
    def log_softmax(self: Value, axis: int = -1) -> Value:
        """Computes the logarithm of `softmax`, without its underflow."""
        return array.core.op("LogSoftmax", self, axis=axis)

    @atomic
    def silu(self: Value) -> Value:
        """Computes `x * sigmoid(x)`, which is also called swish."""
        return self * self.sigmoid()

    @atomic
    def leaky_relu(self: Value, negative_slope: float = 0.01) -> Value:
        """Computes `x` where it is positive, and else `negative_slope * x`."""
        return array.elementwise.leaky_relu(self, negative_slope)

    @atomic
    def elu(self: Value, alpha: float = 1.0) -> Value:
        """Computes `x` where it is positive, and else `alpha * (exp(x) - 1)`."""
        return array.elementwise.elu(self, alpha)

    @atomic
    def log_sigmoid(self: Value) -> Value:
        """Computes the logarithm of `sigmoid`, without its underflow."""
        return -(-self).softplus()

    @atomic
    def masked_fill(self: Value, mask: Operand, value: Operand) -> Value:
        """Takes `value` where the boolean `mask` is true, and else the element. All three broadcast."""
        self._graph.habits.check_bool_operand(mask)
        return array.elementwise.where(mask, value, self)

    def detach(self: Value) -> Value:
        """Returns the value as one through which no gradient passes."""
        return array.core.stop_gradient(self._graph.read(self))
