"""Activations as layers, for a Sequential. Most are methods of a value too."""

from __future__ import annotations

from typing import Literal

import numpy as np

from builder._ir.array.elementwise import where
from builder._ir.value import Value
from builder._ops.families.normalizations import per_channel
from builder._util.arguments import check_int
from builder.nn._layer import WeightedLayer, WeightlessLayer


class Identity(WeightlessLayer):
    """Returns its input.

    Example:
        >>> b = Builder()
        >>> b.run(nn.Identity()(b.constant([-1.0, 2.0]))).astype(float).round(2).tolist()
        [-1.0, 2.0]
    """

    def _forward(self, x: Value) -> Value:
        return x._graph.read(x)


class ReLU(WeightlessLayer):
    """Computes `max(x, 0)`.

    Example:
        >>> b = Builder()
        >>> b.run(nn.ReLU()(b.constant([-1.0, 2.0]))).astype(float).round(2).tolist()
        [0.0, 2.0]
    """

    def _forward(self, x: Value) -> Value:
        return x.relu()


class ReLU6(WeightlessLayer):
    """Computes `min(max(x, 0), 6)`.

    Example:
        >>> b = Builder()
        >>> b.run(nn.ReLU6()(b.constant([-1.0, 2.0]))).astype(float).round(2).tolist()
        [0.0, 2.0]
    """

    def _forward(self, x: Value) -> Value:
        return where(x >= 6, 6, x.relu())  # unlike a clip, this has no gradient at 0 and 6


class Sigmoid(WeightlessLayer):
    """Computes `1 / (1 + exp(-x))`.

    Example:
        >>> b = Builder()
        >>> b.run(nn.Sigmoid()(b.constant([-1.0, 2.0]))).astype(float).round(2).tolist()
        [0.27, 0.88]
    """

    def _forward(self, x: Value) -> Value:
        return x.sigmoid()


class Tanh(WeightlessLayer):
    """Computes `tanh(x)`.

    Example:
        >>> b = Builder()
        >>> b.run(nn.Tanh()(b.constant([-1.0, 2.0]))).astype(float).round(2).tolist()
        [-0.76, 0.96]
    """

    def _forward(self, x: Value) -> Value:
        return x.tanh()


class SiLU(WeightlessLayer):
    """Computes `x * sigmoid(x)`.

    Example:
        >>> b = Builder()
        >>> b.run(nn.SiLU()(b.constant([-1.0, 2.0]))).astype(float).round(2).tolist()
        [-0.27, 1.76]
    """

    def _forward(self, x: Value) -> Value:
        return x.silu()


class Softplus(WeightlessLayer):
    """Computes `log(1 + exp(x))`.

    Example:
        >>> b = Builder()
        >>> b.run(nn.Softplus()(b.constant([-1.0, 2.0]))).astype(float).round(2).tolist()
        [0.31, 2.13]
    """

    def _forward(self, x: Value) -> Value:
        return x.softplus()


class Mish(WeightlessLayer):
    """Computes `x * tanh(softplus(x))`.

    Example:
        >>> b = Builder()
        >>> b.run(nn.Mish()(b.constant([-1.0, 2.0]))).astype(float).round(2).tolist()
        [-0.3, 1.94]
    """

    def _forward(self, x: Value) -> Value:
        return x * x.softplus().tanh()


class Hardswish(WeightlessLayer):
    """Computes `x * relu6(x + 3) / 6`.

    Example:
        >>> b = Builder()
        >>> b.run(nn.Hardswish()(b.constant([-1.0, 2.0]))).astype(float).round(2).tolist()
        [-0.33, 1.67]
    """

    def _forward(self, x: Value) -> Value:
        return where(x >= 3, x, x * (x + 3).relu() / 6)


class GELU(WeightlessLayer):
    """Computes `x` times the normal distribution function of `x`, or with "tanh" an approximation of that.

    Example:
        >>> b = Builder()
        >>> b.run(nn.GELU()(b.constant([-1.0, 2.0]))).astype(float).round(2).tolist()
        [-0.16, 1.95]
    """

    def __init__(self, approximate: Literal["none", "tanh"] = "none", *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._approximate = approximate

    def _forward(self, x: Value) -> Value:
        return x.gelu(self._approximate)


class LeakyReLU(WeightlessLayer):
    """Computes `x` above 0, and else `negative_slope * x`.

    Example:
        >>> b = Builder()
        >>> b.run(nn.LeakyReLU()(b.constant([-1.0, 2.0]))).astype(float).round(2).tolist()
        [-0.01, 2.0]
    """

    def __init__(self, negative_slope: float = 0.01, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._negative_slope = negative_slope

    def _forward(self, x: Value) -> Value:
        return x.leaky_relu(self._negative_slope)


class ELU(WeightlessLayer):
    """Computes `x` above 0, and else `alpha * (exp(x) - 1)`.

    Example:
        >>> b = Builder()
        >>> b.run(nn.ELU()(b.constant([-1.0, 2.0]))).astype(float).round(2).tolist()
        [-0.63, 2.0]
    """

    def __init__(self, alpha: float = 1.0, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._alpha = alpha

    def _forward(self, x: Value) -> Value:
        return x.elu(self._alpha)


class Softmax(WeightlessLayer):
    """Computes the softmax along the axis `dim`.

    Example:
        >>> b = Builder()
        >>> b.run(nn.Softmax(0)(b.constant([-1.0, 2.0]))).astype(float).round(2).tolist()
        [0.05, 0.95]
    """

    def __init__(self, dim: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._dim = dim

    def _forward(self, x: Value) -> Value:
        return x.softmax(self._dim)


class LogSoftmax(WeightlessLayer):
    """Computes the logarithm of the softmax along the axis `dim`.

    Example:
        >>> b = Builder()
        >>> b.run(nn.LogSoftmax(0)(b.constant([-1.0, 2.0]))).astype(float).round(2).tolist()
        [-3.05, -0.05]
    """

    def __init__(self, dim: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._dim = dim

    def _forward(self, x: Value) -> Value:
        return x.log_softmax(self._dim)


class PReLU(WeightedLayer):
    """A leaky ReLU with a trainable slope.

    Args:
        num_parameters: 1 for one slope, or the number of channels (axis 1) for a slope each.
        init: The initial slope.

    Example:
        >>> b = Builder()
        >>> b.run(nn.PReLU()(b.constant([-1.0, 2.0]))).astype(float).round(2).tolist()
        [-0.25, 2.0]
    """

    def __init__(self, num_parameters: int = 1, init: float = 0.25, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._count, self._init = check_int("num_parameters", num_parameters), init

    def _build(self, x: Value) -> None:
        self._add_weight("weight", np.full(self._count, self._init), x.dtype)

    def _forward(self, x: Value) -> Value:
        if self._count == 1:
            return where(x > 0, x, x * self.weight.squeeze(0))
        self._check_reuse(x, self._fixed_sizes(x, [1], "[batch, channels, ...]", 2), [self._count])
        return where(x > 0, x, x * per_channel(self.weight, x))
