"""MoE, a mixture of experts. Its decomposition runs every expert on every token, and weights most by zero."""

import math

from builder._ir.array import core, shapes
from builder._ir.array.core import op, widened
from builder._ir.value import Value
from builder._ops.common import ranked
from builder._ops.contrib.registry import contrib
from builder._ops.versions import Unsupported


@contrib("MoE", typed_by=0)
def mixture_of_experts(
    x: Value,
    router_logits: Value,
    up: Value,
    up_bias: Value | None,
    down: Value,
    down_bias: Value | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
) -> Value:
    if use_sparse_mixer:
        raise Unsupported("The sparse mixer is not supported.")
    *outer, hidden = core.dims(x)
    if core.dims(ranked(down, 3))[1] != hidden:
        raise Unsupported("Its weights have the layout of an older onnxruntime.")
    # Tokens lie along the last axis, so that no weight is transposed.
    h = _linear(x.reshape(math.prod(outer), hidden).T, up, up_bias)
    match activation_type:
        case "relu" | "identity":
            h = op(activation_type.title(), h)
        case "gelu":
            h = h.gelu("tanh")
        case "silu":
            h = h * h.sigmoid()
        case "swiglu" if swiglu_fusion == 1:
            gate, linear = h[:, ::2].clip(None, swiglu_limit), h[:, 1::2].clip(-swiglu_limit, swiglu_limit)
            h = gate * (gate * activation_alpha).sigmoid() * (linear + activation_beta)
        case _:
            raise Unsupported(f"Its activation {activation_type!r:.80} is not supported with this swiglu_fusion.")
    shares = _shares(widened(ranked(router_logits, 2)), k, bool(normalize_routing_weights)).astype(x.dtype)
    return shapes.reshape_like((_linear(h, down, down_bias) * shares.T.unsqueeze(1)).sum(0).T, x)


def _linear(columns: Value, weight: Value, bias: Value | None) -> Value:
    y = ranked(weight, 3) @ columns
    return y if bias is None else y + bias.unsqueeze(2)


def _shares(logits: Value, k: int, normalize: bool) -> Value:
    """The weight of each expert for each token, which is zero for all but `k`."""
    graph, probabilities = logits._graph, logits.softmax()
    _, chosen = graph.emit("TopK", [logits, [k]], {}, 2)
    is_chosen = chosen.unsqueeze(2) == core.arange(graph, core.dims(logits)[1])
    shares = probabilities * is_chosen.astype(logits.dtype).sum(1)
    return shares / shares.sum(1, keepdims=True) if normalize else shares
