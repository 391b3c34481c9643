"""onnxruntime's ops on weights that are quantized in blocks, and packed several to a byte."""

import numpy as np

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.value import Value
from builder._ops.common import ranked
from builder._ops.contrib.registry import contrib
from builder._ops.versions import Unsupported
from verify._exports import FLOAT32

_UINT8 = np.dtype("uint8")
# What the 16 codes of bitsandbytes stand for, by `quant_type`: FP4 and NF4.
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NF4_NEGATIVE = [-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036]
_NF4_POSITIVE = [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
_CODEBOOKS = {0: np.concatenate([_FP4, -_FP4]), 1: np.array([*_NF4_NEGATIVE, 0, *_NF4_POSITIVE])}


def _unpacked(packed: Value, bits: int, high_first: bool = False) -> Value:
    """The numbers of `bits` bits in some bytes, in their order, but in no particular shape."""
    if bits not in (2, 4, 8) or packed.dtype != _UINT8:
        raise Unsupported(f"It has {bits} bits in {packed.dtype}, but only 2, 4 or 8 bits in uint8 are supported.")
    if bits == 8:
        return packed
    # A pass over all bytes for each place in them is much faster than broadcasting along a short last axis.
    row = packed.reshape(1, packed.size)
    places = [(row << shift if shift else row) >> (8 - bits) for shift in range(0, 8, bits)]
    return op("Concat", *(places if high_first else places[::-1]), axis=0).T


def _unpacked_rows(packed: Value, bits: int) -> Value:
    """Unpacks along the last axis."""
    *rest, last = core.dims(packed)
    return _unpacked(packed, bits).reshape(*rest, last * (8 // bits))


def _first(count: int, x: Value) -> Value:
    """Drops the padding after `count` elements of the last axis."""
    return shapes.crop(x, [x.ndim - 1], [0], [count])


def unpacked_zero_points(packed: Value, rows: int, blocks: int, bits: int) -> Value:
    """The zero points of a MatMulNBits, which pads each row of them to whole bytes."""
    return _first(blocks, _unpacked_rows(packed.reshape(rows, -1), bits))


@contrib("MatMulNBits", typed_by=0, keep_kernel=True)
def matmul_nbits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` allows the kernel to round `a`, which this does not do."""
    if weight_prepacked or min(K, N, block_size) < 1:
        raise Unsupported("Its sizes must be positive, and its weight must not be prepacked for one device.")
    blocks = -(-K // block_size)
    numbers, scales = _unpacked(b, bits), scales.astype(FLOAT32)
    if zero_points is None:
        zeros = core.full(a._graph, [N * blocks], 2 ** (bits - 1), _UINT8)
    elif zero_points.dtype == _UINT8:
        zeros = unpacked_zero_points(zero_points, N, blocks, bits)
    else:
        zeros = zero_points

    if g_idx is not None:  # it gives the block of each column
        groups = _first(K, ranked(g_idx, 1))
        zeros, scales = (op("Gather", x.astype(FLOAT32).reshape(N, blocks), groups, axis=1) for x in (zeros, scales))
        weight = (_first(K, numbers.reshape(N, blocks * block_size)).astype(FLOAT32) - zeros) * scales
    else:
        weight = _dequantized_rows(numbers.reshape(N * blocks, block_size), scales.ravel(), zeros.ravel())
        weight = _first(K, weight.reshape(N, blocks * block_size))
    y = a @ weight.astype(a.dtype).T
    return y if bias is None else y + bias


def _dequantized_rows(rows: Value, scales: Value, zeros: Value) -> Value:
    if zeros.dtype == rows.dtype:
        return op("DequantizeLinear", rows, scales, zeros, axis=0)
    return (rows.astype(FLOAT32) - zeros.astype(FLOAT32).unsqueeze(1)) * scales.unsqueeze(1)


@contrib("MatMulBnb4", typed_by=0, keep_kernel=True)
def matmul_bnb4(
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    """The blocks run on from one row of the weight to the next."""
    if quant_type not in _CODEBOOKS or min(K, N, block_size) < 1:
        raise Unsupported("Its sizes must be positive, and its quant_type 0 (FP4) or 1 (NF4).")
    codebook = a._graph.constant(_CODEBOOKS[quant_type].astype(FLOAT32))
    numbers = op("Gather", codebook, _unpacked(b, 4, high_first=True).ravel().astype("int32"))
    blocks = -(-K * N // block_size)
    if missing := blocks * block_size - (K * N + 1) // 2 * 2:
        numbers = numbers.pad([0, missing])
    scaled = numbers.reshape(blocks, block_size) * absmax.astype(FLOAT32).reshape(blocks, 1)
    weight = _first(K * N, scaled.ravel()).reshape(N, K).astype(a.dtype)
    return a @ (weight.T if transB else weight)


@contrib("GatherBlockQuantized", typed_by=2, keep_kernel=True)
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    if data.dtype != _UINT8:  # Gather does not take the dtypes of under 8 bits
        table = op("DequantizeLinear", data, scales, zero_points, axis=quantize_axis, block_size=block_size)
        return op("Gather", table, indices, axis=gather_axis)
    if core.normal_axis(ranked(data), gather_axis) or core.normal_axis(data, quantize_axis) != data.ndim - 1:
        raise Unsupported("With uint8 data it must gather along the first axis, and have its blocks along the last.")
    rows, scales = (op("Gather", x, ranked(indices)) for x in (data, ranked(scales, data.ndim)))
    numbers = _unpacked_rows(rows, bits)
    if zero_points is None:
        zeros = core.full(data._graph, core.dims(scales), 2 ** (bits - 1), _UINT8)
    else:
        zeros = _first(core.dims(scales)[-1], _unpacked_rows(op("Gather", zero_points, indices), bits))
    return op("DequantizeLinear", numbers, scales, zeros, axis=-1, block_size=block_size)
