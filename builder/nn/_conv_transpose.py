"""ConvTranspose."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import SupportsIndex

from builder._ir.array.core import op
from builder._ir.value import Value
from builder._util.arguments import check_int
from builder.nn._layer import WeightedLayer
from builder.nn.init import Init


class ConvTranspose(WeightedLayer):
    """A transposed convolution of `[batch, channels, *spatial]`, over as many spatial axes as its input has.

    Args:
        padding: How much is cut from both sides of each spatial axis of the result.
        output_padding: How much is added at the end of each spatial axis of the result.

    The other arguments are as for `Conv`.

    Example:
        >>> nn.ConvTranspose(3, 2, stride=2)(Builder().input("x", "float32", ["N", 16, 4, 4])).shape
        ('N', 3, 8, 8)
    """

    def __init__(
        self,
        out_channels: SupportsIndex,
        kernel_size: int | Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        output_padding: int | Sequence[int] = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: int | Sequence[int] = 1,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name, weight_init, bias_init)
        self._out_channels, self._groups = check_int("out_channels", out_channels), check_int("groups", groups)
        if self._out_channels % self._groups:
            self._fail(f"has out_channels={out_channels} and groups={groups}. Give groups that divide the channels")
        self._kernel_size, self._stride, self._dilation = kernel_size, stride, dilation
        self._padding, self._output_padding, self._has_bias = padding, output_padding, bias

    def _build(self, x: Value) -> None:
        (channels,) = self._fixed_sizes(x, [1], "[batch, channels, *spatial]", 3)
        kernel = self._per_axis("kernel_size", self._kernel_size, x.ndim - 2)
        shape = [channels, self._out_channels // self._groups, *kernel]
        bound = math.prod(shape[1:]) ** -0.5
        self._add_uniform_weight("weight", bound, shape, x.dtype)
        if self._has_bias:
            self._add_uniform_weight("bias", bound, [self._out_channels], x.dtype)

    def _forward(self, x: Value) -> Value:
        weight = self.weight
        rank = weight.ndim - 2
        return op(
            "ConvTranspose",
            x,
            weight,
            self.bias,
            group=self._groups,
            kernel_shape=weight.shape[2:],
            strides=self._per_axis("stride", self._stride, rank),
            dilations=self._per_axis("dilation", self._dilation, rank),
            pads=self._per_axis("padding", self._padding, rank, least=0) * 2,
            output_padding=self._per_axis("output_padding", self._output_padding, rank, least=0),
        )
