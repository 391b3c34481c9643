"""Layers beside PyTorch's, in weights, results and gradients. Optional: they skip where torch is not installed."""

import numpy as np
import pytest
from helpers import declare, sample
from numpy.testing import assert_allclose

from builder import nn

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch", reason="the comparison needs PyTorch")


def flat(results):
    return [leaf for item in results for leaf in flat(item)] if isinstance(results, tuple) else [results]


def compare(b, feeds, ours, module, theirs=None):
    """`ours` and `theirs` take the feeds in order. The layer is named "it"."""
    shapes = {name: ["N" if size == 5 else "T" if size == 7 else size for size in a.shape] for name, a in feeds.items()}
    ys = flat(ours(*(b.input(name, a.dtype, shapes[name]) for name, a in feeds.items())))
    weights = dict(module.named_parameters())
    assert [(name, w.shape) for name, w in b.params.items()] == [(f"it.{name}", w.shape) for name, w in weights.items()]
    for seed, (name, w) in enumerate(weights.items()):
        array = sample(*w.shape, dtype="float32", seed=seed)
        w.data = torch.tensor(array)
        b.set_weights({f"it.{name}": array}, strict=False)
    tensors = {name: torch.tensor(a, requires_grad=a.dtype.kind == "f") for name, a in feeds.items()}
    expected = flat((theirs or module)(*tensors.values()))
    cotangents = [sample(*y.shape, dtype="float32") for y in expected]
    floats = [name for name, tensor in tensors.items() if tensor.requires_grad]
    total = sum((y * torch.tensor(g)).sum() for y, g in zip(expected, cotangents, strict=True))
    expected += torch.autograd.grad(total, [*map(tensors.get, floats), *weights.values()])
    total = sum((y * g).sum() for y, g in zip(ys, cotangents, strict=True))
    found = b.run(ys + b.grad(total, [*map(b.inputs.get, floats), *b.params.values()]), feeds)
    for array, tensor in zip(found, expected, strict=True):
        assert_allclose(array, tensor.detach().numpy(), rtol=1e-3, atol=1e-4, strict=True)


def floats(**shapes):
    return {name: sample(*shape, dtype="float32", seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_recurrent(b, kind, batch_first):
    options = {"batch_first": batch_first, "bias": batch_first} | ({"nonlinearity": "relu"} if kind == "RNN" else {})
    feeds = floats(x=(5, 7, 3) if batch_first else (7, 5, 3))
    compare(b, feeds, getattr(nn, kind)(4, name="it", **options), getattr(torch.nn, kind)(3, 4, **options))


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_stacked_bidirectional_and_packed(b, kind):
    options = {"batch_first": True, "num_layers": 2, "bidirectional": True}
    layer, module = getattr(nn, kind)(2, name="it", **options), getattr(torch.nn, kind)(3, 2, **options)
    feeds = floats(x=(5, 7, 3), h=(4, 5, 2)) | {"lengths": np.array([3, 7, 1, 4, 7])}

    def states(h):
        return (h, h * h) if kind == "LSTM" else h

    def theirs(x, h, lengths):
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        output, last = module(packed, states(h))
        return torch.nn.utils.rnn.pad_packed_sequence(output, batch_first=True)[0], last

    compare(b, feeds, lambda x, h, lengths: layer(x, states(h), lengths=lengths), module, theirs)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((5, 4, 7), {"bias": False}),
        ((5, 4, 3, 7), {"stride": (2, 3), "padding": (1, 0), "output_padding": (1, 2), "groups": 2}),
        ((5, 4, 2, 3, 2), {"dilation": 2, "stride": 2, "padding": 1, "output_padding": 1}),
    ],
)
def test_conv_transpose(b, shape, options):
    module = getattr(torch.nn, f"ConvTranspose{len(shape) - 2}d")(4, 6, 3, **options)
    compare(b, floats(x=shape), nn.ConvTranspose(6, 3, name="it", **options), module)


@pytest.mark.parametrize(("shape", "options"), [((5, 6), {"affine": False}), ((5, 6, 7, 2), {"eps": 0.1})])
def test_group_norm(b, shape, options):
    compare(b, floats(x=shape), nn.GroupNorm(2, name="it", **options), torch.nn.GroupNorm(2, 6, **options))


@pytest.mark.parametrize(("sizes", "options"), [(3, {}), ([4, 3], {"eps": 0.1}), (3, {"elementwise_affine": False})])
def test_rms_norm(b, sizes, options):
    compare(b, floats(x=(5, 4, 3)), nn.RMSNorm(sizes, name="it", **options), torch.nn.RMSNorm(sizes, **options))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_rms_norms_default_eps(b, dtype):
    feeds = {"x": np.array([1e-4, 1e-8], dtype)[:, None]}
    expected = torch.nn.functional.rms_norm(torch.tensor(feeds["x"]), [1])
    assert_allclose(b.run(nn.RMSNorm()(*declare(b, feeds)), feeds), expected, rtol=2e-3)


@pytest.mark.parametrize("batch_first", [False, True])
def test_causal_self_attention(b, batch_first):
    layer = nn.MultiheadAttention(2, batch_first=batch_first, name="it")
    module = torch.nn.MultiheadAttention(6, 2, batch_first=batch_first)
    future = torch.ones(7, 7, dtype=bool).triu(1)
    feeds = floats(x=(5, 7, 6) if batch_first else (7, 5, 6))
    compare(b, feeds, lambda x: layer(x, is_causal=True), module, lambda x: module(x, x, x, attn_mask=future))


@pytest.mark.parametrize(("kdim", "vdim", "bias"), [(6, 6, True), (4, 3, True), (6, 6, False)])
@pytest.mark.parametrize("mask", [(7, 4), (10, 7, 4)])
def test_masked_cross_attention(b, kdim, vdim, bias, mask):
    layer = nn.MultiheadAttention(2, batch_first=False, bias=bias, name="it")
    module = torch.nn.MultiheadAttention(6, 2, bias=bias, kdim=kdim, vdim=vdim)
    feeds = floats(q=(7, 5, 6), k=(4, 5, kdim), v=(4, 5, vdim), mask=mask, padding=(5, 4))

    def calling(attention):
        return lambda q, k, v, mask, padding: attention(
            q, k, v, attn_mask=mask, key_padding_mask=padding, average_attn_weights=False
        )

    compare(b, feeds, calling(layer), module, calling(module))
