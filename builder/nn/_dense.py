"""Linear, Conv and Embedding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.literals import to_dtype
from builder._ir.value import Value
from builder._util.arguments import check_int
from builder.nn._layer import WeightedLayer
from builder.nn.init import Init
from verify._exports import Array

_PAD_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Affine(WeightedLayer):
    def __init__(self, bias: bool, name: str | None, weight_init: Init | None, bias_init: Init | None) -> None:
        super().__init__(name, weight_init, bias_init)
        self._has_bias = bias

    def _add_weight_and_bias(self, x: Value, shape: Sequence[int]) -> None:
        rng, bound = self._rng(), 1 / math.sqrt(math.prod(shape[1:]))
        self._add_weight("weight", self._default_weight(rng, shape), x.dtype)
        if self._has_bias:
            self._add_weight("bias", rng.uniform(-bound, bound, shape[:1]), x.dtype)


class Linear(_Affine):
    """Computes `x @ weight.T + bias` on the last axis. `weight` is `[out_features, in_features]`.

    Args:
        out_features: The size of the result's last axis. `in_features` comes from the first input.
        bias: Whether to add a bias.
        weight_init: An initializer of `nn.init`, a number or an array, in place of PyTorch's default.
        bias_init: The same for the bias.
        name: The prefix of the weights' names. By default a numbered one, such as `linear_0`.

    Raises:
        BuildError: At the first call, the input is not a float, or its last axis has no fixed size.

    Example:
        >>> layer = nn.Linear(8)
        >>> layer(Builder().input("x", "float32", ["N", 3])).shape
        ('N', 8)
        >>> layer.weight.shape
        (8, 3)
    """

    def __init__(
        self,
        out_features: SupportsIndex,
        *,
        bias: bool = True,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(bias, name, weight_init, bias_init)
        self._out_features = check_int("out_features", out_features)

    def _build(self, x: Value) -> None:
        self._add_weight_and_bias(x, [self._out_features, *self._fixed_sizes(x, [-1], "[..., features]", 1)])

    def _inferred(self) -> dict[str, int]:
        return {"in_features": core.dims(self.weight)[1]}

    def _forward(self, x: Value) -> Value:
        weight, bias = self.weight, self.bias
        if x.shape is not None and x.ndim == 2:
            return op("Gemm", x, weight, bias, transB=1)
        return x @ weight.T if bias is None else x @ weight.T + bias


class Conv(_Affine):
    """A convolution of `[batch, channels, *spatial]`, over as many spatial axes as its input has.

    Args:
        out_channels: The number of filters. The input's channels come from the first call.
        kernel_size: One int for all spatial axes, or one for each, as for `stride`, `padding` and `dilation`.
        stride: The distance between windows.
        padding: The padding on both sides of an axis. "valid" is none, and "same" keeps the sizes at stride 1.
        dilation: The distance between the elements of a window.
        groups: The number of groups of channels that are convolved separately.
        bias: Whether to add a bias.
        padding_mode: What fills the padding.
        weight_init: An initializer of `nn.init`, a number or an array, in place of PyTorch's default.
        bias_init: The same for the bias.
        name: The prefix of the weights' names. By default a numbered one, such as `conv_0`.

    Raises:
        BuildError: The input has no spatial axis or no fixed number of channels, or a setting does not fit its rank.

    Example:
        >>> nn.Conv(16, 3, stride=2, padding=1)(Builder().input("x", "float32", ["N", 3, 8, 8])).shape
        ('N', 16, 4, 4)
    """

    def __init__(
        self,
        out_channels: SupportsIndex,
        kernel_size: int | Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | Literal["same", "valid"] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(bias, name, weight_init, bias_init)
        self._out_channels, self._groups = check_int("out_channels", out_channels), check_int("groups", groups)
        self._kernel_size, self._stride, self._dilation = kernel_size, stride, dilation
        self._padding = 0 if isinstance(padding, str) and padding == "valid" else padding
        if padding_mode not in _PAD_MODES:
            self._fail(f"has padding_mode={padding_mode!r}. Choose one of {list(_PAD_MODES)}")
        self._mode = _PAD_MODES[padding_mode]

    def _build(self, x: Value) -> None:
        (channels,) = self._fixed_sizes(x, [1], "[batch, channels, *spatial]", 3)
        kernel = self._per_axis("kernel_size", self._kernel_size, x.ndim - 2)
        # If the groups do not divide the channels, Conv's verifier says so.
        self._add_weight_and_bias(x, [self._out_channels, max(channels // self._groups, 1), *kernel])

    def _forward(self, x: Value) -> Value:
        weight = self.weight
        kernel = core.dims(weight)[2:]
        strides = self._per_axis("stride", self._stride, len(kernel))
        dilations = self._per_axis("dilation", self._dilation, len(kernel))
        pads = self._pads(kernel, strides, dilations)
        if self._mode != "constant":
            x, pads = x.pad(pads, mode=self._mode, axes=range(2, weight.ndim)), [0] * len(pads)
        settings = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}
        return x.conv(weight, self.bias, group=self._groups, **settings)

    def _inferred(self) -> dict[str, int]:
        return {"in_channels": core.dims(self.weight)[1] * self._groups}

    def _pads(self, kernel: Sequence[int], strides: list[int], dilations: list[int]) -> list[int]:
        if not isinstance(self._padding, str):
            return self._per_axis("padding", self._padding, len(kernel), least=0) * 2
        if self._padding != "same" or set(strides) != {1}:
            self._fail(f"has padding={self._padding!r}. Give ints, 'valid', or with a stride of 1 'same'")
        # Explicit pads, because onnxruntime refuses auto_pad with dilations.
        totals = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
        return [total // 2 for total in totals] + [total - total // 2 for total in totals]


class Embedding(WeightedLayer):
    """Looks up rows of a trainable table by integer index. An index out of range fails the run.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The size of a row.
        padding_idx: A row that starts as zeros and gets no gradient.
        dtype: The table's float dtype.
        weight_init: An initializer of `nn.init`, a number or an array, in place of PyTorch's default.
        name: The prefix of the weights' names. By default a numbered one, such as `embedding_0`.

    Raises:
        BuildError: The input is not an integer, or `padding_idx` is out of range.

    Example:
        >>> nn.Embedding(100, 16)(Builder().input("tokens", "int64", ["N", "T"])).shape
        ('N', 'T', 16)
    """

    def __init__(
        self,
        num_embeddings: SupportsIndex,
        embedding_dim: SupportsIndex,
        *,
        padding_idx: int | None = None,
        dtype: DTypeLike = "float32",
        weight_init: Init | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name, weight_init)
        self._rows, self._width = (
            check_int("num_embeddings", num_embeddings),
            check_int("embedding_dim", embedding_dim),
        )
        self._dtype = to_dtype(dtype)
        if padding_idx is not None and check_int("padding_idx", padding_idx, -self._rows) >= self._rows:
            self._fail(f"has padding_idx={padding_idx}. Give one below num_embeddings={self._rows}")
        self._padding_idx = None if padding_idx is None else padding_idx % self._rows

    def _build(self, x: Value) -> None:
        self._add_weight("weight", self._default_weight(self._rng(), (self._rows, self._width)), self._dtype)

    def _default_weight(self, rng: np.random.Generator, shape: Sequence[int]) -> Array:
        return self._without_padding_row(rng.standard_normal(shape))

    def _initialized(self, init: Init, name: str, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        table = super()._initialized(init, name, rng, shape)
        return self._without_padding_row(table.copy()) if callable(init) else table  # a given table stays as it is

    def _without_padding_row(self, table: Array) -> Array:
        if self._padding_idx is not None:
            table[self._padding_idx] = 0
        return table

    def _forward(self, x: Value) -> Value:
        if x.dtype.kind not in "iu":
            self._fail(f'needs integer indices, not {x._type}. Declare its input as "int64"')
        indices = x.astype("int64")
        meaning = f"an index into {self._name!r} is out of range. Keep indices from 0 to {self._rows - 1}."
        rows = core.on_failure(op("Gather", self.weight, core.guarded_indices(indices, self._rows)), meaning)
        if self._padding_idx is None:
            return rows
        return where((indices == self._padding_idx).unsqueeze(-1), core.stop_gradient(rows), rows)
