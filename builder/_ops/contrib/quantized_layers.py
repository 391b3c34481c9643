"""onnxruntime's fused products and layers with 8-bit weights."""

from collections.abc import Sequence

from builder._ir.array.core import op
from builder._ir.value import Value
from builder._ops.common import ranked
from builder._ops.contrib.attention import attention
from builder._ops.contrib.normalizations import embed_layer_normalization
from builder._ops.contrib.registry import contrib
from builder._ops.families.quantization import centered_matrix, dequantized, quantized
from builder._ops.versions import Unsupported
from verify._exports import FLOAT32


@contrib("MatMulIntegerToFloat", typed_by=2, keep_kernel=True)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    product = op("MatMulInteger", a, b, a_zero, b_zero).astype(FLOAT32)
    y = (product * (a_scale.astype(FLOAT32) * b_scale.astype(FLOAT32))).astype(a_scale.dtype)
    return y if bias is None else y + bias


@contrib("DynamicQuantizeMatMul", typed_by=0, keep_kernel=True)
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    integers, a_scale, a_zero = a._graph.emit("DynamicQuantizeLinear", [a], {}, 3)
    return matmul_integer_to_float(integers, b, a_scale, b_scale, a_zero, b_zero, bias)


@contrib("QGemm", keep_kernel=True)
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """`c` is in the units of the integer product. Without a `scale` the result is a float."""
    a, b = ranked(a, 2), ranked(b, 2)
    product = op("MatMulInteger", a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    y = (product if c is None else product + c).astype(FLOAT32) * (a_scale * b_scale * alpha)
    return y if scale is None else quantized(y, scale, zero, a.dtype)


@contrib("QAttention", typed_by=2, keep_kernel=True)
def qattention(
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> Sequence[Value | None]:
    return attention(
        *(dequantized(x, x_scale, x_zero), dequantized(weight, weight_scale, weight_zero), bias, mask, past),
        num_heads=num_heads,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
        scale=scale,
        do_rotary=do_rotary,
        past_present_share_buffer=past_present_share_buffer,
    )


@contrib("QEmbedLayerNormalization", typed_by=8, keep_kernel=True)
def qembed_layer_normalization(
    ids: Value, segment_ids: Value | None, *rest: Value, epsilon: float = 1e-12
) -> Sequence[Value]:
    """`rest` has five tensors, the mask, their five scales, and their five zero points."""
    triples = zip(rest[:5], rest[6:11], rest[11:], strict=False)
    floats = [None if x is None else dequantized(x, scale, zero) for x, scale, zero in triples]
    match floats:
        case [Value() as words, Value() as positions, segments, Value() as gain, Value() as shift]:
            layer = words, positions, segments, gain, shift
            return embed_layer_normalization(ids, segment_ids, *layer, rest[5], epsilon=epsilon)[:2]
    raise Unsupported("One of its tensors, scales or zero points is missing.")


@contrib("DynamicQuantizeLSTM", typed_by=0, keep_kernel=True)
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    hidden_size: int,
    direction: str = "forward",
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    clip: float | None = None,
    input_forget: int = 0,
) -> Sequence[Value]:
    """The kernel also rounds the input and the hidden state to 8 bits, which this does not do."""
    weights = _lstm_weight(w, w_scale, w_zero), _lstm_weight(r, r_scale, r_zero)
    attrs = {
        "hidden_size": hidden_size,
        "direction": direction,
        "activations": activations,
        "activation_alpha": activation_alpha,
        "activation_beta": activation_beta,
        "clip": clip,
        "input_forget": input_forget,
    }
    return x._graph.emit("LSTM", [x, *weights, bias, sequence_lens, initial_h, initial_c, peepholes], attrs, 3)


def _lstm_weight(stored: Value, scale: Value, zero: Value) -> Value:
    """The weight is stored transposed, with a scale for each direction, or for each direction and column."""
    scale, zero = (each.unsqueeze([1] if ranked(each).ndim == 2 else [1, 2]) for each in (scale, zero))
    return (centered_matrix(stored, zero, -1) * scale).swapaxes(1, 2)
