"""Attention and RotaryEmbedding, whose inputs have their heads on an axis or packed into the last one."""

from verify._catalogue import error, warning
from verify._rules.common import (
    OpCheck,
    Shapes,
    check_broadcasts_to,
    check_choice,
    check_positive,
    check_rank,
    check_shape,
    check_within,
    described,
    read_shape,
    same_shape,
    trackable_shape,
)
from verify._rules.settings import check_dtype_attribute
from verify._site import Site
from verify._sizes import Shape, Size, differ, unknowns

_OPS = ["Attention", "RotaryEmbedding"]
_LAYOUTS = "[batch, heads, sequence, head_size] or [batch, sequence, heads * head_size]"

error("attention.rank", _OPS, "`Q`, `K` and `V`, or `X`, have rank 3, or all have rank 4.", since=23)
error(
    "attention.heads",
    _OPS,
    "At rank 3 the numbers of heads are given, and divide the last axes. The heads of `K` divide those of `Q`.",
    since=23,
)
error(
    "attention.shapes", ["Attention"], "`K` has the batch and head size of `Q`, and `V` a row for each key.", since=23
)
error(
    "attention.settings",
    ["Attention"],
    "`qk_matmul_output_mode` is from 0 to 3, and a window size is -1 or more.",
    since=23,
)
warning(
    "attention.runtime",
    ["Attention"],
    "`attn_mask` has a row for each query and a column for each key. A node with `past_key` gives `present_key`.",
    since=23,
)


def _by_heads(site: Site, index: int, attribute: str) -> Shape:
    """An input's sizes as [batch, heads, sequence, head_size]."""
    check_rank(site, "attention.rank", index, _LAYOUTS, 3, 4)
    shape = site.shape(index)
    if shape is None or len(shape) == 4:
        return shape or unknowns(4)
    heads, (batch, length, width) = site.attr(attribute), shape
    if heads is None:
        site.fail(
            "attention.heads", f"{described(site, index)} has rank 3.", f"Give the number of heads in {attribute}."
        )
    check_positive(site, "attention.heads", attribute)
    if isinstance(width, int) and width % heads:
        problem = f"{attribute} is {heads}, which does not divide the last size of {described(site, index)}."
        site.fail("attention.heads", problem, f"Choose a divisor of {width}.")
    return batch, heads, length, width // heads


def _attention(site: Site) -> Shapes:
    _check_settings(site)
    ranks = {len(shape) for index in range(3) if (shape := site.shape(index)) is not None}
    inputs = ", ".join(described(site, index) for index in range(3))
    if len(ranks) > 1:
        site.fail("attention.rank", f"{inputs} differ in rank.", f"Give them all the axes {_LAYOUTS}.")
    q, k, v = (_by_heads(site, index, "kv_num_heads" if index else "q_num_heads") for index in range(3))
    for what, sizes in {
        "batch sizes": (q[0], k[0], v[0]),
        "head sizes of Q and K": (q[3], k[3]),
        "heads of K and V": (k[1], v[1]),
        "sequence lengths of K and V": (k[2], v[2]),
    }.items():
        if len({size for size in sizes if isinstance(size, int)}) > 1:
            site.fail("attention.shapes", f"In {inputs} the {what} are {list(sizes)}.", "Make them equal.")
    if isinstance(q[1], int) and isinstance(k[1], int) and (not k[1] or q[1] % k[1]):
        problem = f"Q has {q[1]} heads (q_num_heads), and K has {k[1]} (kv_num_heads)."
        site.fail("attention.heads", problem, "Give Q a multiple of the heads of K.")
    total = k[2] + _past_length(site, k, v)
    scores = (*q[:3], total)
    _check_mask(site, scores)
    y = {3: (q[0], q[2], q[1] * v[3]), 4: (*q[:3], v[3])}.get(max(ranks, default=0))
    shapes = [y, (*k[:2], total, k[3]), (*v[:2], total, v[3]), scores]
    return [shape and trackable_shape(shape) for shape in shapes[: site.outputs]]


def _check_settings(site: Site) -> None:
    check_dtype_attribute(site)
    check_choice(site, "attention.settings", "qk_matmul_output_mode", range(4))
    for name in ("left_window_size", "right_window_size"):
        if site.attr(name, -1) < -1:
            site.fail("attention.settings", f"{name} is {site.attr(name)}.", "Give 0 or more, or -1 for no bound.")


error(
    "attention.cache",
    ["Attention"],
    "`past_key` and `past_value` come together, and differ from `K` and `V` only in length. `nonpad_kv_seqlen` comes "
    "without them, and has a length for each sequence, which `K` holds.",
    since=23,
)


def _past_length(site: Site, k: Shape, v: Shape) -> Size:
    if (site.input(4) is None) != (site.input(5) is None):
        site.fail("attention.cache", "Only one of past_key and past_value is given.", "Give both, or neither.")
    check_shape(site, "attention.cache", 6, k[:1], f"K holds {k[0]} sequences")
    check_within(site, "attention.cache", 6, k[2], f"K has {k[2]} keys")
    if site.input(4) is None:
        return 0
    if site.input(6):
        site.fail("attention.cache", "Both nonpad_kv_seqlen and past_key are given.", "Use one kind of cache.")
    if site.outputs < 3:
        problem = "onnxruntime refuses past_key without the outputs present_key and present_value."
        site.warn("attention.runtime", problem, "Ask for outputs=3.")
    length = read_shape(site, "attention.cache", 4, "batch", "heads", "past_length", "head_size")[2]
    for index, new in ((4, k), (5, v)):
        reason = f"must hold {length} earlier steps of {described(site, index - 3)}"
        check_shape(site, "attention.cache", index, (*new[:2], length, new[3]), reason)
    return length


error(
    "attention.mask",
    ["Attention"],
    "`attn_mask` broadcasts to [batch, heads, queries, keys]. From opset 24 its last axis may be shorter.",
    since=23,
)


def _check_mask(site: Site, scores: Shape) -> None:
    mask, keys = site.shape(3), scores[3]
    if mask is not None and (len(mask) < 2 or any(map(differ, mask[-2:], scores[2:]))):
        problem = f"onnxruntime needs attn_mask {list(mask)} to end in the sizes {list(scores[2:])}."
        site.warn("attention.runtime", problem, "Expand attn_mask to a row for each query, and a column for each key.")
    if mask and site.opset >= 24 and isinstance(mask[-1], int) and isinstance(keys, int) and mask[-1] < keys:
        scores = (*scores[:3], mask[-1])
    check_broadcasts_to(site, "attention.mask", 3, scores, "the scores")


error(
    "rotary.shapes",
    ["RotaryEmbedding"],
    "The rotated part of a head has an even size, and the caches half of that on their last axis. They are "
    "[positions, half] with `position_ids`, which is [batch, sequence], and else [batch, sequence, half].",
    since=23,
)
error("rotary.positions", ["RotaryEmbedding"], "Constant `position_ids` are rows of the caches.", since=23)


def _rotary(site: Site) -> Shapes:
    batch, _, length, head = _by_heads(site, 0, "num_heads")
    rotated = site.attr("rotary_embedding_dim") or head
    if isinstance(rotated, int) and (rotated < 0 or rotated % 2 or (isinstance(head, int) and rotated > head)):
        problem = f"The heads of {described(site, 0)} have the size {head}, of which {rotated} would be rotated."
        site.fail("rotary.shapes", problem, "Give rotary_embedding_dim an even value, at most the head size.")
    check_shape(site, "rotary.shapes", 3, (batch, length), f"X has {batch} sequences of {length} tokens")
    positions = (site.shape(1) or unknowns(1))[0]
    leading = (positions,) if site.input(3) else (batch, length)
    reason = f"{rotated} elements of each head are rotated, {'with' if site.input(3) else 'without'} position_ids"
    for index in (1, 2):
        check_shape(site, "rotary.shapes", index, (*leading, rotated // 2), reason)
    check_within(site, "rotary.positions", 3, positions - 1, f"cos_cache has {positions} positions")
    return same_shape(site)


CHECKS: dict[str, OpCheck] = {"Attention": _attention, "RotaryEmbedding": _rotary}
