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
from builder.nn._layer import Module
from builder.nn._regularizers import Dropout
from verify._exports import DType, at_least_float32, is_float


class MultiheadAttention(Module):
    """Scaled dot-product attention in `num_heads` heads, between an input and an output projection."""

    def __init__(
        self, num_heads: int, *, batch_first: bool, dropout: float = 0.0, bias: bool = True, name: str | None = None
    ) -> None:
        super().__init__(name)
        self._heads, self._batch_first, self._has_bias = check_int("num_heads", num_heads), batch_first, bias
        self._dropout = Dropout(check_fraction("dropout", dropout))

    def __call__(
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
        """The output, and the attention weights, which cost nothing unless they are used.

        `key` defaults to `query`, and `value` to `key`. A boolean mask is true where a query may *not* look,
        and a float one is added to the scores. A query that sees no key gets weights of zero.
        """
        graph = core.graph_of(query)
        keys = query if key is None else lift(graph, key)
        values = keys if value is None else lift(graph, value)
        with self._called(query, lambda _: self._build(query, keys, values)):
            for x, width in zip((query, keys, values), self._widths, strict=True):
                self._check_reuse(x, [self._width(x)], [width])
            q, k, v = self._projected(query, keys, values)
            scores = (widened(q) @ widened(k).swapaxes(2, 3)) * (self._widths[0] // self._heads) ** -0.5
            masks = self._masks(query, scores, key_padding_mask, attn_mask)
            scores, sighted = _masked(scores, masks, is_causal)
            weights = self._dropout._forward(scores.softmax().astype(v.dtype))
            mixed = weights @ v
            if sighted is not None:
                mixed, weights = (x * sighted.astype(x.dtype) for x in (mixed, weights))
            return self._merged(mixed, query), weights.mean(1) if average_attn_weights else weights

    def _width(self, x: Value) -> int:
        layout = "[batch, length, features]" if self._batch_first else "[length, batch, features]"
        self._check_rank(x, layout, 3)
        return self._fixed_sizes(x, [2], layout, 3)[0]

    def _build(self, *inputs: Value) -> None:
        self._widths = [self._width(x) for x in inputs]
        width, dtype = self._widths[0], inputs[0].dtype
        if width % self._heads:
            self._fail(f"cannot share {width} features among {self._heads} heads. Give a num_heads that divides them")
        shapes = {f"{role}_proj_weight": [width, own] for role, own in zip("qkv", self._widths, strict=True)}
        for name, shape in ({"in_proj_weight": [3 * width, width]} if len(set(self._widths)) == 1 else shapes).items():
            self._make_within(name, math.sqrt(6 / sum(shape)), shape, dtype)
        if self._has_bias:
            self._make("in_proj_bias", np.zeros(3 * width), dtype)
        self._make_within("out_proj.weight", width**-0.5, [width, width], dtype)
        if self._has_bias:
            self._make("out_proj.bias", np.zeros(width), dtype)

    def _projected(self, query: Value, key: Value, value: Value) -> Sequence[Value]:
        """The queries, keys and values, each as [batch, head, position, width]."""
        weight, bias = self._made.get("in_proj_weight"), self._made.get("in_proj_bias")
        if weight is not None and query is key is value:
            return _thirds(self._by_head(query, weight, bias), axis=1)
        sizes, batch_axis = core.dims(key), 0 if self._batch_first else 1
        sizes[batch_axis] = core.dims(query)[batch_axis]
        key = self._operand("key", key, query, sizes)
        value = self._operand("value", value, key, [*sizes[:2], self._widths[2]])
        weights = [self._made[f"{role}_proj_weight"] for role in "qkv"] if weight is None else _thirds(weight)
        biases = [None] * 3 if bias is None else _thirds(bias)
        return [self._by_head(*parts) for parts in zip((query, key, value), weights, biases, strict=True)]

    def _by_head(self, x: Value, weight: Value, bias: Value | None) -> Value:
        width = self._widths[0] // self._heads
        rows = op("Gemm", x.flatten(2), weight, bias, transB=1)
        heads = rows.reshape(*core.dims(x)[:2], weight.shape[0] // width, width)
        return heads.transpose((0, 2, 1, 3) if self._batch_first else (1, 2, 0, 3))

    def _merged(self, mixed: Value, query: Value) -> Value:
        rows = mixed.transpose((0, 2, 1, 3) if self._batch_first else (2, 0, 1, 3)).flatten(2)
        projected = op("Gemm", rows, self._made["out_proj.weight"], self._made.get("out_proj.bias"), transB=1)
        return projected.reshape(core.dims(query))

    def _masks(self, query: Value, scores: Value, padding: Operand | None, pairs: Operand | None) -> list[Value]:
        """What the masks add to the scores."""
        batch, heads, queries, keys = core.dims(scores)
        masks = []
        if padding is not None:
            masks.append(self._additive("key_padding_mask", padding, query, [batch, keys]).unsqueeze([1, 2]))
        if pairs is not None:
            mask = self._additive("attn_mask", pairs, query, [queries, keys], [batch * heads, queries, keys])
            masks.append(mask if mask.ndim == 2 else mask.reshape(batch, heads, queries, keys))
        return masks

    def _additive(self, name: str, given: Operand, query: Value, *forms: core.Dims) -> Value:
        mask = self._operand(name, given, query, *forms)
        if mask.dtype.kind == "b":
            return _hiding(mask, at_least_float32(query.dtype))
        if not is_float(mask.dtype):
            self._fail(f"got {name} of {mask._type}. Give floats to add, or bools that are true for hidden keys")
        return mask.astype(at_least_float32(query.dtype))


def _thirds(x: Value, axis: int = 0) -> Sequence[Value]:
    return x._graph.emit("Split", [x, [x.shape[axis] // 3] * 3], {"axis": axis}, 3)


def _hiding(hidden: Value, dtype: DType) -> Value:
    return where(hidden, -math.inf, lift(hidden._graph, 0, dtype))


def _masked(scores: Value, masks: list[Value], causal: bool) -> tuple[Value, Value | None]:
    """The scores under the masks, and which queries see a key: None if all do. The others keep finite scores."""
    if not masks:
        return scores + _causal(scores) if causal else scores, None
    bias = reduce(Value.__add__, [*masks, _causal(scores)] if causal else masks)
    sighted = bias.max(-1, keepdims=True) != -math.inf
    return scores + where(sighted, bias, 0), sighted


def _causal(scores: Value) -> Value:
    queries, keys = (core.arange(scores._graph, size) for size in core.dims(scores)[2:])
    return _hiding(keys > queries.unsqueeze(1), scores.dtype)
