"""A SAME auto_pad gives what the spec says, with any strides and dilations. NumPy is the judge."""

import itertools
import random

import numpy as np
import pytest
from helpers import assert_shape_fits, run_model, sample
from numpy.testing import assert_allclose

from builder import Builder
from builder.testing import check_gradients

pytestmark = pytest.mark.filterwarnings("ignore::verify.PortabilityWarning")

DRAWS = 25


def draw(chance):
    """The input's spatial sizes, and a window's attributes."""
    rank = chance.choice([1, 1, 2])
    sizes, kernel, strides, dilations = ([chance.randint(1, most) for _ in range(rank)] for most in (9, 3, 5, 3))
    attrs = {"kernel_shape": kernel, "strides": strides, "auto_pad": chance.choice(["SAME_UPPER", "SAME_LOWER"])}
    return sizes, attrs | {"dilations": chance.choice([dilations, [1] * rank])}


def leading(total, attrs):
    return (max(total, 0) + (attrs["auto_pad"] == "SAME_LOWER")) // 2


def taps(x, attrs, fill):
    """What each tap of the kernel sees, stacked on a last axis."""
    pads, cuts = [], []
    for size, kernel, stride, dilation in zip(
        x.shape[2:], attrs["kernel_shape"], attrs["strides"], attrs["dilations"], strict=True
    ):
        count = -(-size // stride)
        total = (count - 1) * stride + (kernel - 1) * dilation + 1 - size
        pads.append((leading(total, attrs), max(total, 0)))
        cuts.append([np.arange(count) * stride + tap * dilation for tap in range(kernel)])
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *pads], constant_values=fill)
    return np.stack([padded[(..., *np.ix_(*cut))] for cut in itertools.product(*cuts)], -1)


def declared(chance, b, name, array):
    symbolic = [*array.shape[:2], *(f"{name}{axis}" for axis in range(2, array.ndim))]
    return b.input(name, array.dtype, chance.choice([array.shape, symbolic]))


def assert_gives(b, y, feeds, expected):
    """The size is an output of its own, since onnxruntime takes that from inference."""
    assert_shape_fits(y, expected.astype(y.dtype))
    outputs = {"y": y, "size": b.op.Size(y)}
    for found, size in (b.run([*outputs.values()], feeds), run_model(b.to_onnx(outputs), feeds).values()):
        assert (found.shape, size) == (expected.shape, expected.size)
        assert_allclose(found, expected, atol=1e-5)
    if y.dtype.kind == "f":
        check_gradients(y, b.inputs.values(), feeds, samples=8)


@pytest.mark.slow
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_pools(op):
    chance = random.Random(0)
    for _ in range(DRAWS):
        (sizes, attrs), b = draw(chance), Builder(opset=chance.choice([19, 22]))
        x, counts_pads = sample(2, 2, *sizes, dtype="float32"), chance.randint(0, 1)
        seen, present = taps(x, attrs, 0), taps(np.ones_like(x), attrs, 0)
        if not present.any(-1).all():
            continue  # a window of pads alone has no agreed value
        expected = {
            "MaxPool": taps(x, attrs, -np.inf).max(-1),
            "AveragePool": seen.mean(-1) if counts_pads else seen.sum(-1) / present.sum(-1),
            "LpPool": np.linalg.norm(seen, axis=-1),
        }
        attrs |= {"ceil_mode": chance.randint(0, 1), "count_include_pad": counts_pads if op == "AveragePool" else None}
        assert_gives(b, b.emit(op, [declared(chance, b, "x", x)], attrs)[0], {"x": x}, expected[op])


@pytest.mark.parametrize("storage_order", [0, 1])
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_the_indices_of_a_max_pool_do_not_count_its_pads(b, storage_order, dtype):
    x = np.random.default_rng(0).permutation(168).reshape(2, 2, 6, 7).astype(dtype)
    attrs = {"kernel_shape": [2, 3], "strides": [1, 2], "dilations": [4, 3], "auto_pad": "SAME_LOWER"}
    data = b.input("x", dtype, ["N", 2, "H", "W"])
    y, indices = b.run(b.op.MaxPool(data, **attrs, storage_order=storage_order, outputs=2), {"x": x})
    assert_allclose(y, taps(x, attrs, -1).max(-1))
    assert_allclose((x.swapaxes(2, 3) if storage_order else x).ravel()[indices], y)


@pytest.mark.slow
@pytest.mark.parametrize("op", ["Conv", "ConvInteger"])
def test_convolutions(op):
    chance, rng = random.Random(1), np.random.default_rng(0)
    dtype, zero = ("float32", 0) if op == "Conv" else ("uint8", 3)
    for _ in range(DRAWS):
        (sizes, attrs), b = draw(chance), Builder()
        x, w = (rng.integers(0, 9, shape).astype(dtype) for shape in ((2, 2, *sizes), (3, 2, *attrs["kernel_shape"])))
        expected = np.einsum("nc...k,mck->nm...", taps(x, attrs, zero) - zero, w.reshape(3, 2, -1))
        inputs = [declared(chance, b, "x", x), declared(chance, b, "w", w), np.uint8(zero) if zero else None]
        assert_gives(b, b.emit(op, inputs, attrs | {"kernel_shape": None})[0], {"x": x, "w": w}, expected)


@pytest.mark.slow
def test_transposed_convolutions():
    chance = random.Random(2)
    for _ in range(DRAWS):
        size, kernel, stride, dilation = (chance.randint(1, most) for most in (4, 3, 5, 2))
        extra, b = chance.choice([0, chance.randrange(stride)]), Builder()
        attrs = {"strides": [stride], "dilations": [dilation], "output_padding": [extra]}
        attrs["auto_pad"] = chance.choice(["SAME_UPPER", "SAME_LOWER"])
        x, w = sample(1, 1, size, dtype="float32"), sample(1, 1, kernel, dtype="float32")
        full = np.zeros(99)
        np.add.at(full, np.add.outer(np.arange(size) * stride, np.arange(kernel) * dilation), np.outer(x, w))
        expected = full[leading((kernel - 1) * dilation + 1 + extra - stride, attrs) :][: size * stride]
        y = b.op.ConvTranspose(declared(chance, b, "x", x), declared(chance, b, "w", w), **attrs)
        assert_gives(b, y, {"x": x, "w": w}, expected[None, None])
