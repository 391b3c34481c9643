"""MultiheadAttention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from builder._ir.array import core
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.literals import lift
from builder._ir.value import Operand, Value
from builder._util.arguments import check_fraction, check_int
from builder.nn._layer import BuiltIn
from builder.nn._regularizers import dropout
from builder.nn.init import Init
from verify._exports import DType, at_least_float32, is_float


class MultiheadAttention(BuiltIn):
    """Scaled dot-product attention with several heads, between an input and an output projection.

    Args:
        num_heads: The number of heads, which must divide the query's number of features.
        batch_first: Whether inputs are `[batch, length, features]`, rather than `[length, batch, features]`.
        dropout: The probability with which an attention weight is zeroed in training.
        bias: Whether the projections have biases.
        weight_init: An initializer of `nn.init` or a number, for each weight matrix, in place of PyTorch's default.
        bias_init: The same for the biases.
        name: The prefix of the weights' names. By default a numbered one.

    Example:
        >>> x = Builder().input("x", "float32", ["N", "T", 8])
        >>> output, weights = nn.MultiheadAttention(2, batch_first=True)(x, is_causal=True)
        >>> output.shape, weights.shape
        (('N', 'T', 8), ('N', 'T', 'T'))
    """

    def __init__(
        self,
        num_heads: int,
        *,
        batch_first: bool,
        dropout: float = 0.0,
        bias: bool = True,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name, weight_init, bias_init)
        self._heads, self._batch_first, self._has_bias = check_int("num_heads", num_heads), batch_first, bias
        self._dropout = check_fraction("dropout", dropout)

    def forward(
        self,
        query: Value,
        key: Value | None = None,
        value: Value | None = None,
        *,
        key_padding_mask: Operand | None = None,
        attn_mask: Operand | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Value, Value]:
        """Attends from `query` to `key` and `value`.

        A boolean mask is true for the keys that are hidden, and a float mask is added to the scores. A query that
        sees no key gets weights of zero.

        Args:
            query: The queries.
            key: By default `query`.
            value: By default `key`.
            key_padding_mask: A mask of the shape `[batch, keys]`.
            attn_mask: A mask of the shape `[queries, keys]` or `[batch * num_heads, queries, keys]`.
            average_attn_weights: Whether the returned weights are averaged over the heads.
            is_causal: Also hides the keys after each query's position.

        Returns:
            The output, and the attention weights, which cost nothing unless they are used.

        Raises:
            BuildError: An input or a mask has the wrong shape or dtype.
        """
        graph = core.graph_of(query)
        keys = query if key is None else lift(graph, key)
        values = keys if value is None else lift(graph, value)
        self._build_once(query, keys, values)
        for x, width in zip((query, keys, values), self._widths, strict=True):
            self._check_reuse(x, [self._width(x)], [width])
        q, k, v = self._project_inputs(query, keys, values)
        scores = (widened(q) @ widened(k).swapaxes(2, 3)) * (self._widths[0] // self._heads) ** -0.5
        masks = self._masks(query, scores, key_padding_mask, attn_mask)
        scores, sees_a_key = _apply_masks(scores, masks, is_causal)
        weights = dropout(scores.softmax().astype(v.dtype), self._dropout)
        attended = weights @ v
        if sees_a_key is not None:
            attended, weights = (x * sees_a_key.astype(x.dtype) for x in (attended, weights))
        return self._project_output(attended, query), weights.mean(1) if average_attn_weights else weights

    def _width(self, x: Value) -> int:
        layout = "[batch, length, features]" if self._batch_first else "[length, batch, features]"
        self._check_rank(x, layout, 3)
        return self._fixed_sizes(x, [2], layout, 3)[0]

    def _build(self, x: Value, *others: Value) -> None:
        self._widths = [self._width(each) for each in (x, *(others or [x, x]))]
        width, dtype = self._widths[0], x.dtype
        if width % self._heads:
            self._fail(f"cannot share {width} features among {self._heads} heads. Give a num_heads that divides them")
        shapes = {f"{role}_proj_weight": [width, own] for role, own in zip("qkv", self._widths, strict=True)}
        for name, shape in ({"in_proj_weight": [3 * width, width]} if len(set(self._widths)) == 1 else shapes).items():
            self._add_uniform_weight(name, math.sqrt(6 / sum(shape)), shape, dtype)
        if self._has_bias:
            self._add_weight("in_proj_bias", np.zeros(3 * width), dtype)
        self._add_uniform_weight("out_proj.weight", width**-0.5, [width, width], dtype)
        if self._has_bias:
            self._add_weight("out_proj.bias", np.zeros(width), dtype)

    def _project_inputs(self, query: Value, key: Value, value: Value) -> Sequence[Value]:
        """Returns the projected queries, keys and values, each as [batch, head, position, width]."""
        weight, bias = self._weights.get("in_proj_weight"), self._weights.get("in_proj_bias")
        if weight is not None and query is key is value:
            return _split_qkv(self._project_to_heads(query, weight, bias), axis=1)
        sizes, batch_axis = core.dims(key), 0 if self._batch_first else 1
        sizes[batch_axis] = core.dims(query)[batch_axis]
        key = self._checked_argument("key", key, query, sizes)
        value = self._checked_argument("value", value, key, [*sizes[:2], self._widths[2]])
        weights = [self._weights[f"{role}_proj_weight"] for role in "qkv"] if weight is None else _split_qkv(weight)
        biases = [None] * 3 if bias is None else _split_qkv(bias)
        return [self._project_to_heads(*parts) for parts in zip((query, key, value), weights, biases, strict=True)]

    def _project_to_heads(self, x: Value, weight: Value, bias: Value | None) -> Value:
        width = self._widths[0] // self._heads
        rows = op("Gemm", x.flatten(2), weight, bias, transB=1)
        heads = rows.reshape(*core.dims(x)[:2], weight.shape[0] // width, width)
        return heads.transpose((0, 2, 1, 3) if self._batch_first else (1, 2, 0, 3))

    def _project_output(self, attended: Value, query: Value) -> Value:
        rows = attended.transpose((0, 2, 1, 3) if self._batch_first else (2, 0, 1, 3)).flatten(2)
        projected = op("Gemm", rows, self._weights["out_proj.weight"], self._weights.get("out_proj.bias"), transB=1)
        return projected.reshape(core.dims(query))

    def _masks(self, query: Value, scores: Value, padding: Operand | None, pairs: Operand | None) -> list[Value]:
        """Returns the masks as floats to add to the scores."""
        batch, heads, queries, keys = core.dims(scores)
        masks = []
        if padding is not None:
            masks.append(self._additive_mask("key_padding_mask", padding, query, [batch, keys]).unsqueeze([1, 2]))
        if pairs is not None:
            mask = self._additive_mask("attn_mask", pairs, query, [queries, keys], [batch * heads, queries, keys])
            masks.append(mask if mask.ndim == 2 else mask.reshape(batch, heads, queries, keys))
        return masks

    def _additive_mask(self, name: str, given: Operand, query: Value, *forms: core.Dims) -> Value:
        mask = self._checked_argument(name, given, query, *forms)
        if mask.dtype.kind == "b":
            return _to_additive(mask, at_least_float32(query.dtype))
        if not is_float(mask.dtype):
            self._fail(f"got {name} of {mask._type}. Give floats to add, or bools that are true for hidden keys")
        return mask.astype(at_least_float32(query.dtype))


def _split_qkv(x: Value, axis: int = 0) -> Sequence[Value]:
    return x._graph.emit("Split", [x, [x.shape[axis] // 3] * 3], {"axis": axis}, 3)


def _to_additive(hidden: Value, dtype: DType) -> Value:
    return where(hidden, -math.inf, lift(hidden._graph, 0, dtype))


def _apply_masks(scores: Value, masks: list[Value], causal: bool) -> tuple[Value, Value | None]:
    """Returns the masked scores, and which queries see a key (None if all do).

    A query that sees no key keeps finite scores, so that its softmax is not NaN.
    """
    if not masks:
        return scores + _causal_mask(scores) if causal else scores, None
    bias = reduce(Value.__add__, [*masks, _causal_mask(scores)] if causal else masks)
    sees_a_key = bias.max(-1, keepdims=True) != -math.inf
    return scores + where(sees_a_key, bias, 0), sees_a_key


def _causal_mask(scores: Value) -> Value:
    queries, keys = (core.arange(scores._graph, size) for size in core.dims(scores)[2:])
    return _to_additive(keys > queries.unsqueeze(1), scores.dtype)
