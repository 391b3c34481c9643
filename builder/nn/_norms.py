"""GroupNorm, InstanceNorm, LayerNorm and RMSNorm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import SupportsIndex

import numpy as np

from builder._ir.array import core, shapes
from builder._ir.array.core import op, widened
from builder._ir.value import Value
from builder._ops.families.normalizations import centre, per_channel
from builder._util.arguments import check_fraction, check_int
from builder.nn._layer import Layer
from builder.nn.init import Init


class GroupNorm(Layer):
    """Normalizes each sample to mean 0 and variance 1 within each group of its channels (axis 1).

    Args:
        num_groups: The number of groups, which must divide the number of channels.
        eps: Is added to the variance.
        affine: Whether each channel has a trainable weight and bias.
        weight_init: An initializer of `nn.init`, a number or an array, in place of PyTorch's default.
        bias_init: The same for the bias.
        name: The prefix of the weights' names. By default a numbered one, such as `groupnorm_0`.

    Example:
        >>> nn.GroupNorm(2)(Builder().input("x", "float32", ["N", 6, 8, 8])).shape
        ('N', 6, 8, 8)
    """

    def __init__(
        self,
        num_groups: int,
        *,
        eps: float = 1e-5,
        affine: bool = True,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name, weight_init, bias_init)
        self._groups, self._eps, self._affine = check_int("num_groups", num_groups), check_fraction("eps", eps), affine

    def _channels(self, x: Value) -> list[int]:
        return self._fixed_sizes(x, [1], "[batch, channels, ...]", 2)

    def _build(self, x: Value) -> None:
        self._shape = self._channels(x)
        if self._shape[0] % self._groups:
            self._fail(f"has num_groups={self._groups} for {self._shape[0]} channels. Give a number that divides them")
        if self._affine:
            self._add_weight("weight", np.ones(self._shape), x.dtype)
            self._add_weight("bias", np.zeros(self._shape), x.dtype)

    def _forward(self, x: Value) -> Value:
        self._check_float(x.dtype)
        self._check_reuse(x, self._channels(x), self._shape)
        # Primitive ops, because GroupNormalization's function body squares before it centres.
        batch, channels, *sizes = core.dims(x)
        groups = widened(x).reshape(batch, self._groups, channels // self._groups * math.prod(sizes))
        centred, _ = centre(groups, [2])
        y = shapes.reshape_like((centred * _inverse_root_mean_square(centred, [2], self._eps)).astype(x.dtype), x)
        return (
            y * per_channel(self._weights["weight"], x) + per_channel(self._weights["bias"], x) if self._affine else y
        )


class InstanceNorm(GroupNorm):
    """Normalizes each channel of each sample of `[batch, channels, *spatial]`. It has no running statistics.

    The arguments are as for `GroupNorm`, but there are no weights by default.

    Example:
        >>> nn.InstanceNorm()(Builder().input("x", "float32", ["N", 6, 8, 8])).shape
        ('N', 6, 8, 8)
    """

    def __init__(
        self,
        *,
        eps: float = 1e-5,
        affine: bool = False,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(1, eps=eps, affine=affine, weight_init=weight_init, bias_init=bias_init, name=name)

    def _build(self, x: Value) -> None:
        (self._groups,) = self._fixed_sizes(x, [1], "[batch, channels, *spatial]", 3)
        super()._build(x)


class _TrailingNorm(Layer):
    def __init__(
        self,
        shape: SupportsIndex | Sequence[SupportsIndex] | None,
        affine: bool,
        bias: bool,
        name: str | None,
        weight_init: Init | None,
        bias_init: Init | None = None,
    ) -> None:
        super().__init__(name, weight_init, bias_init)
        sizes = shape if isinstance(shape, Sequence) else [shape]
        self._given_shape = [] if shape is None else [check_int("normalized_shape", size) for size in sizes]
        self._affine, self._has_bias = affine, bias

    def _trailing(self, x: Value) -> list[int]:
        count = len(self._given_shape) or 1
        return self._fixed_sizes(x, range(-count, 0), f"[..., {', '.join(['features'] * count)}]", count)

    def _build(self, x: Value) -> None:
        self._shape = self._given_shape or self._trailing(x)
        if self._affine:
            self._add_weight("weight", np.ones(self._shape), x.dtype)
        if self._affine and self._has_bias:
            self._add_weight("bias", np.zeros(self._shape), x.dtype)


class LayerNorm(_TrailingNorm):
    """Normalizes to mean 0 and variance 1 over the last axes.

    Args:
        normalized_shape: The sizes of those axes. By default, the last axis alone is normalized.
        eps: Is added to the variance.
        elementwise_affine: Whether the result has a trainable weight and bias.
        bias: If false, there is only the weight.
        weight_init: An initializer of `nn.init`, a number or an array, in place of PyTorch's default.
        bias_init: The same for the bias.
        name: The prefix of the weights' names. By default a numbered one, such as `layernorm_0`.

    Example:
        >>> b = Builder()
        >>> b.run(nn.LayerNorm(eps=0)(b.constant([1.0, 5.0]))).tolist()
        [-1.0, 1.0]
    """

    def __init__(
        self,
        normalized_shape: SupportsIndex | Sequence[SupportsIndex] | None = None,
        *,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, bias, name, weight_init, bias_init)
        self._eps = check_fraction("eps", eps)

    def _forward(self, x: Value) -> Value:
        self._check_reuse(x, self._trailing(x), self._shape)
        scale = self._weights.get("weight", np.ones(self._shape, x.dtype))
        return op("LayerNormalization", x, scale, self.bias, axis=-len(self._shape), epsilon=self._eps)


class RMSNorm(_TrailingNorm):
    """Divides by the root mean square over the last axes.

    Args:
        normalized_shape: The sizes of those axes. By default, the last axis alone is normalized.
        eps: Is added to the mean square. By default the machine epsilon of float32, or of float64 for such an input.
        elementwise_affine: Whether the result has a trainable weight.
        weight_init: An initializer of `nn.init`, a number or an array, in place of PyTorch's default.
        name: The prefix of the weights' names. By default a numbered one, such as `rmsnorm_0`.

    Example:
        >>> b = Builder()
        >>> b.run(nn.RMSNorm(eps=0)(b.constant([2.0, -2.0]))).tolist()
        [1.0, -1.0]
    """

    def __init__(
        self,
        normalized_shape: SupportsIndex | Sequence[SupportsIndex] | None = None,
        *,
        eps: float | None = None,
        elementwise_affine: bool = True,
        weight_init: Init | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, False, name, weight_init)
        self._eps = None if eps is None else check_fraction("eps", eps)

    def _forward(self, x: Value) -> Value:
        self._check_float(x.dtype)
        self._check_reuse(x, self._trailing(x), self._shape)
        wide = widened(x)
        eps = float(np.finfo(wide.dtype).eps) if self._eps is None else self._eps
        y = (wide * _inverse_root_mean_square(wide, range(-len(self._shape), 0), eps)).astype(x.dtype)
        return y * self._weights["weight"] if self._affine else y


def _inverse_root_mean_square(x: Value, axes: Sequence[int], eps: float) -> Value:
    return 1 / ((x * x).mean(axes, keepdims=True) + eps).sqrt()
