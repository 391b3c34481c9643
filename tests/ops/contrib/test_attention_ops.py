"""onnxruntime's attention ops and its rotary embedding."""

import numpy as np
import pytest
from contrib_nodes import check_node, normal, softmax

SYMBOLS = {2: "N", 3: "T", 5: "P", 8: "L"}
ANGLES = normal(20, 8)


def heads_of(x, count):
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


def joined(y):
    return y.swapaxes(1, 2).reshape(y.shape[0], y.shape[2], -1)


def rotate(x, positions, cos, sin, interleaved):
    """Turns pairs of features of [batch, head, position, width] as complex numbers."""
    half, y = cos.shape[1], x.copy()
    real, imaginary = (
        (np.s_[: 2 * half : 2], np.s_[1 : 2 * half : 2]) if interleaved else (np.s_[:half], np.s_[half : 2 * half])
    )
    turned = (x[..., real] + 1j * x[..., imaginary]) * (cos + 1j * sin)[positions][:, None]
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    return y


@pytest.mark.parametrize(
    ("shape", "positions", "half", "attrs"),
    [
        ((2, 3, 32), [[0, 1, 2], [7, 7, 9]], 4, {}),
        ((2, 3, 32), [6], 4, {"interleaved": 1, "num_heads": 4}),
        ((2, 3, 32), 1, 2, {"num_heads": 2, "rotary_embedding_dim": 4}),
        ((2, 4, 3, 16), [[0, 1, 2], [7, 7, 9]], 8, {"interleaved": 1}),
        ((2, 4, 3, 16), [0], 4, {"num_heads": 4, "rotary_embedding_dim": 8}),
    ],
)
def test_rotary_embedding(shape, positions, half, attrs):
    def define(x, positions, cos, sin):
        positions = positions if positions.ndim == 2 else np.tile(positions + np.arange(3), (2, 1))
        split = x if x.ndim == 4 else heads_of(x, attrs.get("num_heads", 4))
        y = rotate(split, positions, cos, sin, attrs.get("interleaved"))
        return y if x.ndim == 4 else joined(y)

    caches = [wave(ANGLES[:, :half]) for wave in (np.cos, np.sin)]
    symbols = {2: "N", 3: "T"} if half != 2 else {3: "T"}
    check_node("RotaryEmbedding", define, [normal(*shape), np.array(positions), *caches], attrs, symbols=symbols)


def attend(q, k, v, mask, bias, past_key, past_value, attrs):
    if past_key is not None:
        k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    scores = q @ k.swapaxes(2, 3) * attrs.get("scale", q.shape[3] ** -0.5) + (0 if bias is None else bias)
    batch, _, queries, total = scores.shape
    key = np.arange(total)
    if mask is not None and mask.ndim == 1:
        starts = mask[batch:, None] if len(mask) == 2 * batch else 0
        mask = (key < mask[:batch, None]) & (key >= starts)
    if mask is not None:
        scores = scores + (mask <= 0).reshape(batch, 1, -1, total) * attrs.get("mask_filter_value", -1e4)
    if attrs.get("unidirectional"):
        scores = np.where(key <= np.arange(total - queries, total)[:, None], scores, -np.inf)
    return joined(softmax(scores) @ v), k, v


def mask_of(kind, total):
    allowed = np.int32(normal(2, 3, total) > -0.5) | np.int32(np.arange(total) == 0)
    masks = {"ends": [total, 1], "ends_and_starts": [total, 2, 0, 1], "offsets": [total, 1, 0, 3, 6, 0, 3, 6]}
    return {"keys": allowed[:, 0], "pairs": allowed, None: None}[kind] if kind not in masks else np.int32(masks[kind])


CASES = [
    (None, False, None, {}),
    ("keys", False, (1, 4), {"mask_filter_value": -1.5, "unidirectional": 1}),
    ("keys", True, None, {"mask_filter_value": float(np.finfo("f").min)}),
    ("pairs", True, (2, 4), {"unidirectional": 1, "scale": 0.75}),
    ("ends", False, (2, 1), {}),
    ("offsets", False, None, {}),
    (None, True, None, {"unidirectional": 1}),
]


@pytest.mark.parametrize(("mask", "has_past", "bias", "attrs"), [*CASES, ("ends_and_starts", True, None, {})])
def test_attention(mask, has_past, bias, attrs):
    def define(x, weight, shift, mask, past, bias):
        q, k, v = (heads_of(part, 4) for part in np.split(x @ weight + shift, 3, -1))
        y, *present = attend(q, k, v, mask, bias, *([None, None] if past is None else past), attrs)
        return [y, np.stack(present)][: 1 + has_past]

    total, past = (8, normal(2, 2, 4, 5, 6)) if has_past else (3, None)
    inputs = [
        normal(2, 3, 7),
        normal(7, 72) / 3,
        normal(72),
        mask_of(mask, total),
        past,
        bias and normal(*bias, 3, total),
    ]
    if has_past:
        inputs[-1] = None  # the kernel takes no bias with a past
    symbols = {3: "T", 5: "P"} if has_past else SYMBOLS
    check_node("Attention", define, inputs, attrs | {"num_heads": 4}, symbols=symbols)


def test_attention_with_narrower_values_and_no_bias():
    def define(x, weight):
        return attend(*(heads_of(part, 4) for part in np.split(x @ weight, [24, 48], -1)), *[None] * 4, {})[0]

    attrs = {"num_heads": 4, "qkv_hidden_sizes": [24, 24, 16]}
    check_node("Attention", define, [normal(2, 3, 7), normal(7, 64) / 3], attrs, symbols=SYMBOLS, opset=11)


@pytest.mark.parametrize(("mask", "has_past", "bias", "attrs"), CASES)
def test_multi_head_attention(mask, has_past, bias, attrs):
    def define(q, k, v, shift, *rest):
        return attend(*(heads_of(x + c, 4) for x, c in zip((q, k, v), np.split(shift, 3), strict=True)), *rest, attrs)

    total = 8 if has_past else 3
    past = [normal(2, 4, 5, 6, seed=seed) if has_past else None for seed in (0, 1)]
    inputs = [*(normal(2, 3, 24, seed=seed) for seed in range(3)), normal(72), mask_of(mask, total)]
    inputs += [bias and normal(*bias, 3, total), *past]
    check_node("MultiHeadAttention", define, inputs, attrs | {"num_heads": 4}, symbols=SYMBOLS)


@pytest.mark.parametrize("layout", ["hidden", "heads", "packed_kv", "packed_qkv"])
def test_layouts_of_multi_head_attention(layout):
    def define(q, k=None, v=None, shift=None):
        if layout == "packed_qkv":
            parts = q.transpose(3, 0, 2, 1, 4)
        elif layout == "heads":
            parts = heads_of(q + shift[:24], 4), k, v
        else:
            parts = heads_of(q, 4), *(k.transpose(3, 0, 2, 1, 4) if v is None else (heads_of(k, 4), heads_of(v, 4)))
        return attend(*parts, *[None] * 4, {})[0]

    inputs = {
        "hidden": [normal(2, 3, 24), normal(2, 5, 24), normal(2, 5, 16)],
        "heads": [normal(2, 3, 24), normal(2, 4, 5, 6), normal(2, 4, 5, 6, seed=1), normal(72)],
        "packed_kv": [normal(2, 3, 24), normal(2, 5, 4, 2, 6)],
        "packed_qkv": [normal(2, 5, 4, 3, 6)],
    }[layout]
    kernel = "packed" not in layout
    check_node("MultiHeadAttention", define, inputs, {"num_heads": 4}, kernel=kernel, symbols={5: "L"})


def grouped_attention(attrs, q, k, v, past_key, past_value, last, total, cos, sin, position_ids, bias, sink):
    """One sequence and one query at a time."""
    if k is None:
        q, k, v = np.split(q, [96, 128], -1)
    q, k, v = heads_of(q, 6), heads_of(k, 2), heads_of(v, 2)
    length = q.shape[2]
    starts = last * 0 if total == length else last + 1 - length
    if attrs.get("do_rotary"):
        positions = starts[:, None] + np.arange(length)
        if position_ids is not None:
            positions = position_ids[0, 0] + positions if total == length else position_ids
        q, k = (rotate(x, positions, cos, sin, attrs.get("rotary_interleaved")) for x in (q, k))
    y, caches = np.zeros_like(q), np.zeros((2, len(q), 2, max(total, 0 if past_key is None else past_key.shape[2]), 16))
    for row, start in enumerate(starts):
        for cache, past, new in zip(caches, (past_key, past_value), (k, v), strict=True):
            cache[row, :, :start] = past[row, :, :start] if start else 0
            cache[row, :, start : start + length] = new[row]
        for query, head in np.ndindex(length, 6):
            stop = min(start + query, last[row]) + 1 if attrs.get("causal", 1) else last[row] + 1
            seen = slice(max(0, stop - attrs.get("local_window_size", stop)), stop)
            scores = caches[0, row, head // 3, seen] @ q[row, head, query] * attrs.get("scale", 0.25)
            if cap := attrs.get("softcap"):
                scores = cap * np.tanh(scores / cap)
            if bias is not None:
                scores = scores + bias[row % len(bias), head % bias.shape[1], query, seen]
            extra = sink[head] if sink is not None else 0 if attrs.get("smooth_softmax") else -np.inf
            y[row, head, query] = softmax(np.append(scores, extra))[:-1] @ caches[1, row, head // 3, seen]
    return joined(y), *caches


# The lengths of the new tokens, of the past, and of each sequence in the end.
STEPS = {
    "prompt": (5, None, [5, 5, 5]),
    "padded_prompt": (5, 0, [5, 2, 4]),
    "prompt_into_a_buffer": (5, 9, [5, 2, 4]),
    "next_token": (1, 4, [5, 2, 4]),
    "next_token_into_a_buffer": (1, 9, [5, 2, 4]),
    "next_tokens": (4, 3, [7]),
}
FEATURES = {
    "plain": {},
    "packed rotary": {"do_rotary": 1, "local_window_size": 2, "scale": 0.5},
    "partial positions bias": {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 1.5},
    "sink": {"causal": 0},
    "smooth": {"smooth_softmax": 1, "local_window_size": 3},
}


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention(step, features):
    (length, past, lengths), attrs = STEPS[step], FEATURES[features]
    batch, total = len(lengths), max(lengths)
    if min(lengths) < length and "packed" in features:  # the kernel's two paths differ on the window of padding
        attrs = {name: value for name, value in attrs.items() if name != "local_window_size"}
    inputs = [normal(batch, length, width, seed=seed) for seed, width in enumerate([96, 32, 32])]
    inputs = [np.concatenate(inputs, -1), None, None] if "packed" in features else inputs
    inputs += [None if past is None else normal(batch, 2, past, 16, seed=seed) for seed in (0, 1)]
    inputs += [np.int32(lengths) - 1, np.array(total, "int32")]
    inputs += [wave(ANGLES) if attrs.get("do_rotary") else None for wave in (np.cos, np.sin)]
    inputs.append(np.arange(batch * length).reshape(batch, length)[:, ::-1] + 2 if "positions" in features else None)
    inputs.append(normal(1, 6, length, total) if "bias" in features else None)
    inputs.append(normal(6) if "sink" in features else None)
    symbols = {size: f"size{size}" for size in (3, 4, 5, 9)}
    attrs = attrs | {"num_heads": 6, "kv_num_heads": 2}
    check_node("GroupQueryAttention", lambda *xs: grouped_attention(attrs, *xs), inputs, attrs, symbols=symbols)
