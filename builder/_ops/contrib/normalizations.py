"""Normalizations that are fused with a residual sum, with embeddings or with an activation."""

from collections.abc import Sequence

from builder._ir.array import core, shapes
from builder._ir.array.core import op, widened
from builder._ir.value import Value
from builder._ops.common import ranked
from builder._ops.contrib.registry import contrib
from builder._ops.families.normalizations import inverse_root_mean_square
from builder._ops.versions import Unsupported

_HAS_RMS_NORMALIZATION = 23


def _plus(x: Value, other: Value | None) -> Value:
    return x if other is None else x + other


def _rms_normalized(x: Value, scale: Value, epsilon: float, axis: int = -1) -> Value:
    graph, attrs = x._graph, {"axis": axis, "epsilon": epsilon}
    return graph.emit("RMSNormalization", [x, scale], attrs, opset=max(graph.opset, _HAS_RMS_NORMALIZATION))[0]


@contrib("SimplifiedLayerNormalization", domain="", typed_by=1)
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Sequence[Value]:
    axes = list(range(axis, 0 if axis < 0 else x.ndim))
    return _rms_normalized(x, scale, epsilon, axis), inverse_root_mean_square(widened(x), axes, epsilon).astype("f")


@contrib("SkipSimplifiedLayerNormalization", typed_by=0)
def skip_simplified_layer_normalization(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> Sequence[Value]:
    total = core.shaped_like(_plus(x + skip, bias), x)
    y, inverse = simplified_layer_normalization(total, scale, epsilon=epsilon)
    return y, core.full_like(inverse, 0), inverse, total


@contrib("SkipLayerNormalization", typed_by=0)
def skip_layer_normalization(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Value]:
    total = core.shaped_like(_plus(x + skip, bias), x)
    # The statistics are seldom read, so they get a node of their own.
    _, mean, inverse = x._graph.emit("LayerNormalization", [total, scale], {"epsilon": epsilon}, 3)
    return op("LayerNormalization", total, scale, shift, epsilon=epsilon), mean, inverse, total


@contrib("EmbedLayerNormalization", typed_by=2)
def embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Sequence[Value]:
    """Gives the normalized sum of the embeddings, the length of each sequence, and the sum itself."""
    ids = ranked(ids, 2)
    batch, length = core.dims(ids)
    total = _looked_up(words, ids)
    in_order = op("Gather", positions, core.arange(ids._graph, length))
    total = core.shaped_like(total + (in_order if position_ids is None else _looked_up(positions, position_ids)), total)
    if segments is not None and segment_ids is not None:
        total = core.shaped_like(total + _looked_up(segments, segment_ids), total)
    if mask is None:
        lengths = core.full(ids._graph, [batch], 0, ids.dtype)
    else:
        lengths = op("ReduceSum", (core.shaped_like(mask, ids) == 1).astype(ids.dtype), [1], keepdims=0)
    return op("LayerNormalization", total, scale, shift, epsilon=epsilon), lengths, total


def _looked_up(table: Value, ids: Value) -> Value:
    return op("Gather", table, core.guarded_indices(ranked(ids, 2), core.dims(ranked(table, 2))[0]))


@contrib("GatedRMSNorm", typed_by=0)
def gated_rms_norm(x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5) -> Value:
    """Normalizes each run of the last axis that is as long as `scale`."""
    if activation not in ("silu", "swish", "sigmoid"):
        raise Unsupported(f"Its activation {activation!r:.80} is not supported.")
    (*outer, hidden), (width,), gate = core.dims(x), core.dims(ranked(scale, 1)), widened(gate)
    y = _rms_normalized(widened(x).reshape(*outer, hidden // width, width), widened(scale), epsilon)
    opening = gate.sigmoid() if activation == "sigmoid" else gate * gate.sigmoid()
    return (shapes.reshape_like(y, x) * opening).astype(x.dtype)


@contrib("GroupNorm", typed_by=0)
def group_norm(
    x: Value, scale: Value, shift: Value, *, groups: int, activation: int, channels_last: int = 1, epsilon: float = 1e-5
) -> Value:
    wide = widened(shapes.move_axis(ranked(x, 4), -1, 1) if channels_last else x)
    y = op("GroupNormalization", wide, widened(scale), widened(shift), num_groups=groups, epsilon=epsilon)
    y = (y * y.sigmoid() if activation else y).astype(x.dtype)
    return shapes.move_axis(y, 1, -1) if channels_last else y


@contrib("SkipGroupNorm", typed_by=0)
def skip_group_norm(
    x: Value,
    scale: Value,
    shift: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Sequence[Value]:
    if not channels_last:
        raise Unsupported("Only channels_last=1 is supported.")
    total = _plus(x + (skip.unsqueeze([1, 2]) if skip.ndim == 2 else skip), bias)
    return group_norm(total, scale, shift, groups=groups, activation=activation, epsilon=epsilon), total
