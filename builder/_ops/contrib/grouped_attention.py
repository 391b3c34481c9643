"""GroupQueryAttention: causal attention on a cache that each sequence of the batch fills to its own length."""

import math
from collections.abc import Sequence

import numpy as np

from builder._ir.array import core, shapes
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.dim import Dim
from builder._ir.value import Value
from builder._ops.common import ranked, size_value
from builder._ops.contrib.attention import scores_of, split_sizes, weighted_sum
from builder._ops.contrib.registry import contrib
from builder._ops.contrib.rotary import rotated
from builder._ops.families.attention import split_heads
from builder._ops.versions import Unsupported


@contrib("GroupQueryAttention", typed_by=0)
def group_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,
) -> Sequence[Value]:
    if sliding_window_cache or local_window_size == 0 or {k_quant_type, v_quant_type} != {"NONE"}:
        raise Unsupported("A quantized cache, a cache that slides and a window of size 0 are not supported.")
    q, k, v = _heads(ranked(q, 3), k, v, num_heads, kv_num_heads)
    graph, (batch, _, length, _), new_keys = q._graph, core.dims(q), core.dims(k)[2]

    # A prompt starts at position 0, and is padded at its end. Later tokens end at their sequence's last position.
    last, total = last_positions.astype(np.int64).reshape(batch, 1), size_value(q, total_length)
    is_prompt = total == q.length(2)
    start = last * 0 if past_key is None else where(is_prompt, 0, last + 1 - length)
    positions = start + core.arange(graph, length)
    if do_rotary == 1:
        if cos is None or sin is None:
            raise Unsupported("With do_rotary=1 it needs the cos and sin caches.")
        turns = positions
        if position_ids is not None:  # of a prompt's, the kernel reads only the very first
            given = ranked(position_ids, 2)
            turns = core.shaped_like(where(is_prompt, given[:1, :1] + positions, given), positions)
        q, k = (rotated(x, _first(turns, core.dims(x)[2]), cos, sin, rotary_interleaved) for x in (q, k))

    # A layer that reads the cache of another has no new keys.
    key_positions, filled = _first(positions, new_keys), start + (length - new_keys)
    if past_key is not None and past_value is not None:
        # The new keys follow the whole past, whose unfilled slots get a position that no query sees.
        slots = core.arange(graph, core.dims(ranked(past_key, 4))[2])
        key_positions = op("Concat", where(slots < filled, slots, last + 1), key_positions, axis=1)
        used = (slots < filled).unsqueeze([1, 3])
        k = op("Concat", where(used, ranked(past_key, 4), 0), k, axis=2)
        v = op("Concat", where(used, ranked(past_value, 4), 0), v, axis=2)
        total = op("Max", total, slots.length(0))

    scores = scores_of(q, k, scale)
    scores = (scores / softcap).tanh() * softcap if softcap > 0 else scores
    seen = _visible(key_positions, op("Min", positions, last) if causal else last, local_window_size)
    added = where(seen, core.full(graph, (), 0, scores.dtype), -math.inf)
    if attention_bias is not None:
        added = added + _columns(widened(ranked(attention_bias, 4)), op("Min", key_positions, last))
    sink = head_sink if head_sink is not None or smooth_softmax != 1 else core.full(graph, [1], 0, q.dtype)
    y = weighted_sum(_softmax(core.shaped_like(scores + added, scores), sink), v)
    return y, *(_packed(x, filled, new_keys, total) for x in (k, v))


def _heads(q: Value, k: Value | None, v: Value | None, heads: int, groups: int) -> Sequence[Value]:
    """The queries, keys and values as [batch, head, position, width]. All three may come packed in `q`."""
    if k is None or v is None:
        width = core.dims(q)[2] // (heads + 2 * groups)
        q, k, v = split_sizes(q, [count * width for count in (heads, groups, groups)])
    return split_heads(q, heads), split_heads(ranked(k, 3), groups), split_heads(ranked(v, 3), groups)


def _first(positions: Value, count: int | Dim) -> Value:
    return shapes.crop(positions, [1], [0], [count])


def _visible(keys: Value, newest: Value, window: int) -> Value:
    """Whether each query sees each key, given the positions of the keys and of each query's `newest` one."""
    keys, newest = keys.unsqueeze([1, 2]), newest.unsqueeze([1, 3])
    return keys <= newest if window < 0 else (keys <= newest) & (keys > newest - window)


def _softmax(scores: Value, sink: Value | None) -> Value:
    """The softmax over the keys and one more score for each head, the `sink`, whose weight is dropped."""
    if sink is None:
        return scores.softmax()
    sink = widened(ranked(sink, 1)).unsqueeze([1, 2])
    top = core.stop_gradient(op("Max", scores.max(-1, keepdims=True), sink))
    powers = (scores - top).exp()
    return powers / (powers.sum(-1, keepdims=True) + (sink - top).exp())


def _columns(bias: Value, positions: Value) -> Value:
    """The bias for the keys at these `positions`, which differ from sequence to sequence."""
    (batch, keys), (_, heads, queries, total) = core.dims(positions), core.dims(bias)
    indices = op("Expand", positions.unsqueeze([1, 2]), [batch, heads, queries, keys])
    return op("GatherElements", op("Expand", bias, [batch, heads, queries, total]), indices, axis=3)


def _packed(x: Value, filled: Value, new: int | Dim, total: Value) -> Value:
    """The next cache, of `total` slots: the `filled` ones of `x`, then its last `new` ones, then zeros."""
    batch, heads, slots, width = core.dims(x)
    slot = op("Range", 0, total, 1)
    sources = where(slot < filled, slot, op("Min", slot - filled + (slots - new), x.length(2)))
    indices = op("Expand", sources.unsqueeze([1, 3]), [batch, heads, core.dims(slot)[0], width])
    return op("GatherElements", x.pad([0, 1], axes=[2]), indices, axis=2)
