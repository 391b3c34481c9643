"""Attention."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from onnx import TensorProto

from builder._ir.array import core
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.literals import lift
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import ranked
from builder._ops.decompositions import decompose, decomposition
from builder._ops.gradients import REMARKS
from builder._ops.versions import Rewritten, down_from, emit_at, up_to

# Decompositions


REMARKS["Attention"] = "It needs the rank of the mask, and with `q_num_heads` that of Q, K or V."


@decomposition("Attention")
def _attention(node: Node) -> Sequence[Value]:
    known = [x.ndim for x in node.operands[:3] if x.shape is not None]
    rank = known[0] if known else None if node.attr("q_num_heads") else 4
    q = split_heads(ranked(node.x, rank), node.attr("q_num_heads"))
    k, v = (split_heads(ranked(x, rank), node.attr("kv_num_heads")) for x in node.operands[1:3])
    keys, values = appended(node.input(4), k), appended(node.input(5), v)

    wide = widened(q)
    scale = node.attr("scale")
    scale = lift(q._graph, core.dims(q)[3], wide.dtype) ** -0.5 if scale is None else scale
    raw = by_groups(wide * scale, keys.astype(wide.dtype).swapaxes(2, 3))
    cap = node.attr("softcap")
    capped = (raw / cap).tanh() * cap if cap > 0 else raw
    bias = _bias(node, raw, core.dims(k)[2])
    biased = capped if bias is None else capped + bias
    weights = _softmax(node, biased) if bias is None or _sees_a_key(node) else _masked_softmax(node, capped, bias)

    y = by_groups(weights, values.astype(wide.dtype))
    if rank == 3:
        batch, heads, queries, width = core.dims(y)
        y = y.swapaxes(1, 2).reshape(batch, queries, heads * width)
    scores = [raw, capped, biased, weights][node.attr("qk_matmul_output_mode")]
    return [y.astype(q.dtype), keys, values, scores.astype(q.dtype)]


def split_heads(x: Value, heads: int | None) -> Value:
    """`x` as [batch, head, position, width]."""
    if x.ndim == 4:
        return x
    batch, length, hidden = core.dims(x)
    return x.reshape(batch, length, heads, hidden // heads).swapaxes(1, 2)


def appended(past: Value | None, new: Value) -> Value:
    return new if past is None else op("Concat", ranked(past, 4), new, axis=2)


def by_groups(a: Value, b: Value) -> Value:
    """`a @ b`, where each head of `b` serves a run of heads of `a`. Stacking their rows saves copying `b`."""
    batch, heads, rows, inner = core.dims(a)
    _, groups, _, columns = core.dims(b)
    if groups in (1, heads):
        return a @ b
    return (a.reshape(batch, groups, heads // groups * rows, inner) @ b).reshape(batch, heads, rows, columns)


def _bias(node: Node, scores: Value, new_keys: Any) -> Value | None:
    """What is added to the scores: the mask, and -inf for each key that a query may not see."""
    mask, zero = node.input(3), core.full(scores._graph, (), 0, scores.dtype)
    bias = None
    if mask is not None:
        bias = where(mask, zero, -math.inf) if mask.dtype.kind == "b" else mask.astype(scores.dtype)
        missing = core.dims(scores)[3] - core.dims(ranked(bias))[-1]
        if node.schema.version >= 24 and missing != 0:
            bias = bias.pad([0, missing], -math.inf, axes=[-1])
    if conditions := _conditions(node, scores, new_keys):
        by_position = where(reduce(lambda a, b: a & b, conditions), zero, -math.inf)
        bias = by_position if bias is None else bias + by_position
    return bias


def _conditions(node: Node, scores: Value, new_keys: Any) -> list[Value]:
    """The tests of position that a key must pass."""
    _, _, queries, total = core.dims(scores)
    key, query = core.arange(scores._graph, total), core.arange(scores._graph, queries).unsqueeze(1)
    conditions = []
    if (lengths := node.input(6)) is not None:
        lengths = ranked(lengths, 1).unsqueeze([1, 2, 3])
        conditions.append(key < lengths)
        query = query + (lengths - queries)
    elif node.input(4) is not None:
        query = query + (total - new_keys)
    left, right = _window(node)
    if left >= 0:
        conditions.append(key > query - (left + 1))
    if right >= 0:
        conditions.append(key < query + (right + 1))
    return conditions


def _window(node: Node) -> tuple[int, int]:
    """How far a query sees to each side, or -1 for no limit."""
    left, right = (min(node.attrs.get(f"{side}_window_size", -1), 2**62) for side in ("left", "right"))
    return left, 0 if node.attr("is_causal") else right


def _sees_a_key(node: Node) -> bool:
    """Whether every query is certain to see the first key."""
    return node.input(3) is None and node.input(6) is None and _window(node)[0] < 0


def _softmax(node: Node, scores: Value) -> Value:
    precise = node.attr("softmax_precision") == TensorProto.DOUBLE
    return scores.astype("float64" if precise else scores.dtype).softmax().astype(scores.dtype)


def _masked_softmax(node: Node, scores: Value, bias: Value) -> Value:
    """The softmax of the biased scores, with zeros instead of NaN for a query that sees no key."""
    all_masked = bias.max(-1, keepdims=True) == -math.inf
    return _softmax(node, where(all_masked, 0, scores + bias)) * (~all_masked).astype(scores.dtype)


# Versions


def _key_count(node: Node) -> Value:
    keys, past = node.operands[1], node.input(4)
    return keys.length(-2) if past is None else past.length(-2) + keys.length(-2)


def _mask_spans_the_keys(node: Node) -> bool:
    mask = node.input(3)
    if mask is None:
        return True
    length = mask.length(-1)._type.contents
    return length not in (None, (None,)) and length == _key_count(node)._type.contents


@up_to(24, "Attention")
def broadcast_the_mask(node: Node) -> Rewritten:
    """From 24 a mask with a short last axis is padded with -inf. Before, one of size 1 is broadcast."""
    if _mask_spans_the_keys(node):
        return None
    return emit_at(24, node, [*node.inputs[:3], op("Expand", node.inputs[3], [_key_count(node)]), *node.inputs[4:]])


@down_from(24, "Attention")
def attend_without_padding(node: Node) -> Rewritten:
    return None if node.input(6) is None and _mask_spans_the_keys(node) else decompose(node)


@up_to(25, "Attention")
def drop_unused_head_counts(node: Node) -> Rewritten:
    if node.x.shape is None or node.x.ndim == 3:
        return None
    return emit_at(25, node, node.inputs, q_num_heads=None, kv_num_heads=None)


@down_from(25, "Attention")
def attend_without_windows(node: Node) -> Rewritten:
    return decompose(node) if max(node.attr("left_window_size"), node.attr("right_window_size")) >= 0 else None
