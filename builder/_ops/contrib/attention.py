"""onnxruntime's Attention and MultiHeadAttention. Where its kernels differ, these follow the one for the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from builder._ir.array import core
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.literals import lift
from builder._ir.value import Value
from builder._ops.common import largest, ranked
from builder._ops.contrib.registry import contrib
from builder._ops.families.attention import appended, by_groups, split_heads
from builder._ops.versions import Unsupported
from verify._exports import FLOAT32


def scores_of(q: Value, k: Value, scale: float) -> Value:
    """The scaled products of queries and keys, in at least float32. A `scale` of 0 stands for the usual one."""
    q, width = widened(q), core.dims(q)[3]
    usual = width**-0.5 if isinstance(width, int) else lift(q._graph, width, q.dtype) ** -0.5
    return by_groups(q * (scale or usual), widened(k).swapaxes(2, 3))


def weighted_sum(weights: Value, v: Value) -> Value:
    """The weighted values, as [batch, position, hidden]."""
    y = by_groups(weights, widened(v))
    batch, heads, queries, width = core.dims(y)
    return y.swapaxes(1, 2).reshape(batch, queries, heads * width).astype(v.dtype)


def split_sizes(x: Value, sizes: Sequence[Any]) -> Sequence[Value]:
    """`x` in parts of these sizes along its last axis."""
    return x._graph.emit("Split", [x, list(sizes)], {"axis": -1}, len(sizes))


@contrib("Attention", typed_by=0)
def attention(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> Sequence[Value | None]:
    """Self-attention with its projection. `past` and the second output hold the keys stacked on the values."""
    if do_rotary or past_present_share_buffer:
        raise Unsupported(f"{'do_rotary' if do_rotary else 'past_present_share_buffer'}=1 is not supported.")
    projected = ranked(x, 3) @ ranked(weight, 2)
    sizes = qkv_hidden_sizes or [core.dims(projected)[2] // 3] * 3
    q, k, v = split_sizes(projected if bias is None else projected + bias, sizes)
    past_key, past_value = (None, None) if past is None else (ranked(past, 5)[0], ranked(past, 5)[1])
    y, keys, values = multi_head_attention(
        *(q, k, v, None, mask, attention_bias, past_key, past_value),
        num_heads=num_heads,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
        scale=scale,
    )
    return y, op("Concat", keys.unsqueeze(0), values.unsqueeze(0), axis=0) if sizes[1] == sizes[2] else None


@contrib("MultiHeadAttention", typed_by=0)
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
) -> Sequence[Value]:
    q, k, v = _heads(q, k, v, bias, num_heads)
    keys, values = appended(past_key, k), appended(past_value, v)
    scores = scores_of(q, keys, scale)
    added = core.full(q._graph, (), 0, scores.dtype)
    if mask is not None:
        added = where(_unpadded(mask, scores), added, mask_filter_value)
    if unidirectional == 1:
        added = where(_causal(scores, core.dims(k)[2]), added, -largest(FLOAT32))
    if attention_bias is not None:
        added = widened(attention_bias) + added if added.ndim else widened(attention_bias)
    biased = scores if added.shape == () else core.shaped_like(scores + added, scores)
    return weighted_sum(biased.softmax(), values), keys, values


def _heads(q: Value, k: Value | None, v: Value | None, bias: Value | None, heads: int) -> Sequence[Value]:
    """The queries, keys and values with their bias, as [batch, head, position, width]."""
    if k is None or v is None:
        if bias is not None:
            raise Unsupported("A bias for packed keys and values is not supported.")
        packed = ranked(q if k is None else k, 5)
        parts = [op("Gather", packed, index, axis=3).swapaxes(1, 2) for index in range(3 if k is None else 2)]
        return parts if k is None else [split_heads(ranked(q, 3), heads), *parts]
    parts = [ranked(q, 3), k, v]
    if bias is not None:
        sizes = [core.dims(x)[-1] * (heads if x.ndim == 4 else 1) for x in parts]
        # Keys and values that come in heads are those of an earlier step, and have their bias.
        parts = [x if x.ndim == 4 else x + own for x, own in zip(parts, split_sizes(bias, sizes), strict=True)]
    return [split_heads(x, heads) for x in parts]


def _unpadded(mask: Value, scores: Value) -> Value:
    """Whether each key is no padding, shaped to broadcast against `scores`."""
    if mask.ndim in (2, 3):
        return (mask > 0).unsqueeze([1, 2] if mask.ndim == 2 else 1)
    if mask.ndim != 1:
        raise Unsupported(f"A mask of rank {mask.ndim} is not supported.")
    batch, _, _, total = core.dims(scores)
    key, (count,), mask = core.arange(mask._graph, total), core.dims(mask), mask.astype(np.int64)
    if count == batch:
        return key < mask.unsqueeze([1, 2, 3])
    # The ends of the sequences come first. Their starts follow if there are just twice as many numbers as sequences.
    rows = core.arange(mask._graph, batch).unsqueeze([1, 2, 3])
    has_starts = (mask.length(0) == scores.length(0) * 2).astype(np.int64)
    starts = op("Gather", mask, rows + has_starts * batch) * has_starts
    return (key < op("Gather", mask, rows)) & (key >= starts)


def _causal(scores: Value, new_keys: Any) -> Value:
    """Whether each query may see each key. The last query sees all, even if there are more new keys than queries."""
    _, _, queries, total = core.dims(scores)
    query = core.arange(scores._graph, queries).unsqueeze(1)
    seen: Value = core.arange(scores._graph, total) <= query + (total - new_keys)
    return seen if queries == new_keys else seen | (query >= queries - 1)
