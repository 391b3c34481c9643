"""Recurrent layers and attention, against their formulas in NumPy."""

import numpy as np
import pytest
from helpers import check_derivatives, declare, op_types, run_model, sample
from numpy.testing import assert_allclose, assert_array_equal

from builder import BuildError, FeedError, Trainer, losses, nn, optim


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def cell(kind, from_x, from_h, h, c):
    if kind == "RNN":
        return np.tanh(from_x + from_h), c
    if kind == "GRU":
        reset, update, _ = np.split(sigmoid(from_x + from_h), 3)
        return (1 - update) * np.tanh(np.split(from_x, 3)[2] + reset * np.split(from_h, 3)[2]) + update * h, c
    admit, keep, new, show = np.split(from_x + from_h, 4)
    c = sigmoid(keep) * c + sigmoid(admit) * np.tanh(new)
    return sigmoid(show) * np.tanh(c), c


def one_way(kind, weights, suffix, rows, h):
    w, r, input_bias, state_bias = (
        weights[f"it.{n}_{suffix}"] for n in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )
    c, states = 2 * h, []
    for row in rows:
        h, c = cell(kind, w @ row + input_bias, r @ h + state_bias, h, c)
        states.append(h)
    return np.array(states)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_two_levels_in_both_directions(b, kind):
    feeds = {"x": sample(2, 4, 3, dtype="float32"), "h": sample(4, 2, 5, dtype="float32"), "lengths": np.array([4, 2])}
    x, h = b.input("x", "float32", ["N", "T", 3]), b.input("h", "float32", [4, "N", 5])
    layer = getattr(nn, kind)(5, batch_first=True, num_layers=2, bidirectional=True, dropout=0.5, name="it")
    output, last = layer(x, (h, 2 * h) if kind == "LSTM" else h, lengths=b.input("lengths", "int64", ["N"]))
    last = last[0] if kind == "LSTM" else last
    assert (output.shape, last.shape) == (("N", "T", 10), (4, "N", 5))
    model = b.to_onnx({"output": output, "last": last}, opset=13)
    assert op_types(model).count(kind) == 2
    found = run_model(model, feeds)
    for sequence, length in enumerate(feeds["lengths"]):
        rows, starts, lasts = feeds["x"][sequence, :length], feeds["h"][:, sequence], []
        for level in range(2):
            ahead = one_way(kind, b.get_weights(), f"l{level}", rows, starts[2 * level])
            back = one_way(kind, b.get_weights(), f"l{level}_reverse", rows[::-1], starts[2 * level + 1])
            rows = np.hstack([ahead, back[::-1]])
            lasts += [ahead[-1], back[-1]]
        assert_allclose(found["output"][sequence], np.pad(rows, [(0, 4 - length), (0, 0)]), atol=1e-5)
        assert_allclose(found["last"][:, sequence], lasts, atol=1e-5)
    assert not np.allclose(b.run(output, feeds, training=True), found["output"])


def test_a_recurrent_layer_learns_to_remember(b):
    x = b.input("x", "float32", ["T", "N", 1])
    _, h = nn.GRU(8, batch_first=False)(x)
    trainer = Trainer(losses.mse_loss(nn.Linear(1)(h[0]), x[0]), optim.Adam(lr=0.05), threads=1)
    found = [trainer.step({"x": sample(3, 16, 1)}) for _ in range(100)]
    assert found[-1] < found[0] / 20


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3)])
def test_an_empty_input_fails_the_run_and_not_the_process(b, shape):
    y, _ = nn.GRU(2, batch_first=True)(b.input("x", "float32", ["N", "T", 3]))
    with pytest.raises(FeedError, match="is empty"):
        b.run(y, {"x": np.ones(shape)})


def attend(weights, q, k, hidden):
    parts = zip(
        (q, k, k), np.split(weights["it.in_proj_weight"], 3), np.split(weights["it.in_proj_bias"], 3), strict=True
    )
    q, k, v = ((x @ w.T + bias).reshape(*x.shape[:2], 2, 2) for x, w, bias in parts)
    shares = np.exp(np.einsum("nqhd,nkhd->nhqk", q, k) / 2**0.5) * ~hidden
    shares /= np.maximum(shares.sum(-1, keepdims=True), 1e-300)
    mixed = np.einsum("nhqk,nkhd->nqhd", shares, v).reshape(*q.shape[:2], 4)
    return mixed @ weights["it.out_proj.weight"].T + weights["it.out_proj.bias"], shares.mean(1)


@pytest.mark.parametrize("crossed", [False, True])
def test_attention_with_a_query_that_sees_no_key(b, crossed):
    padding = np.array([[True, False, False], [False, False, True]])
    feeds = {"x": sample(2, 3, 4), "memory": sample(2, 3, 4, seed=1), "padding": padding}
    x, memory, mask = declare(b, feeds)
    layer = nn.MultiheadAttention(2, batch_first=True, name="it")
    results = layer(x, memory if crossed else None, key_padding_mask=mask, is_causal=True)
    b.set_weights({name: sample(*w.shape) for name, w in b.params.items()})
    hidden = padding[:, None, None] | ~np.tri(3, dtype=bool)
    expected = attend(b.get_weights(), feeds["x"], feeds["memory" if crossed else "x"], hidden)
    for found, array in zip(b.run(results, feeds), expected, strict=True):
        assert_allclose(found, array, atol=1e-12)
    check_derivatives(b, results[0], [x], feeds, order=1)


def test_self_attention_projects_once_and_drops_only_in_training(b):
    x, feeds = b.input("x", "float32", ["N", "T", 4]), {"x": sample(2, 9, 4)}
    y, weights = nn.MultiheadAttention(2, batch_first=True, dropout=0.5)(x, x, x, average_attn_weights=False)
    assert y.shape == x.shape
    ops = op_types(b.to_onnx({"y": y}))
    assert (ops.count("Gemm"), ops.count("Transpose")) == (2, 3)
    plain, dropped = b.run(weights, feeds), b.run(weights, feeds, training=True)
    assert 0.4 < np.mean(dropped == 0) < 0.6
    assert_array_equal(dropped, 2 * plain * (dropped != 0))


def test_a_mask_whose_sizes_are_swapped_fails_the_run(b):
    x, mask = b.input("x", "float32", ["N", "T", 4]), b.input("mask", "bool", [None, None])
    y, _ = nn.MultiheadAttention(2, batch_first=True)(x, key_padding_mask=mask)
    assert b.run(y, {"x": sample(2, 3, 4), "mask": np.zeros((2, 3), bool)}).shape == (2, 3, 4)
    with pytest.raises(FeedError, match=r"Give it the shape \[N, T\]"):
        b.run(y, {"x": sample(2, 3, 4), "mask": np.zeros((3, 2), bool)})


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: nn.GRU(2, batch_first=True)(x[0]), r"\[batch, time, features\]"),
        (lambda x: nn.GRU(2, batch_first=True)(x, x[:1, :1, :2]), r"hx .* shape \[1, 2, 2\]"),
        (lambda x: nn.GRU(2, batch_first=True)(x, lengths=[1.0, 2.0]), "Give integers"),
        (lambda x: nn.LSTM(2, batch_first=True)(x, x), r"hx=\(h_0, c_0\)"),
        (lambda x: nn.RNN(2, batch_first=True, nonlinearity="gelu"), "'tanh' or 'relu'"),
        (lambda x: nn.MultiheadAttention(3, batch_first=True)(x), "4 features among 3 heads"),
        (lambda x: nn.MultiheadAttention(2, batch_first=True)(x, x[:1]), r"key .* shape \[2, 3, 4\]"),
        (lambda x: nn.MultiheadAttention(2, batch_first=True)(x, x, x[:, :1]), r"value .* shape \[2, 3, 4\]"),
        (lambda x: nn.MultiheadAttention(2, batch_first=True)(x, attn_mask=[True]), r"\[3, 3\] or \[4, 3, 3\]"),
        (lambda x: nn.MultiheadAttention(2, batch_first=True)(x, attn_mask=np.eye(3, dtype=int)), "or bools"),
        (lambda x: nn.GroupNorm(2)(x), "num_groups=2 for 3 channels"),
        (lambda x: nn.RMSNorm(3)(x), r"sizes \[3\]"),
        (lambda x: nn.ConvTranspose(3, 1, groups=2), "divide the channels"),
    ],
)
def test_misuse_is_refused_and_leaves_no_weights(b, call, words):
    with pytest.raises(BuildError, match=words):
        call(b.input("x", "float32", [2, 3, 4]))
    assert not b.params


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_chunks_give_the_state_of_the_whole_sequence(b, kind):
    """The second sequence ends in the first chunk, so it has a length of 0 in the second."""
    x, layer = b.input("x", "float32", ["N", 4, 3]), getattr(nn, kind)(5, batch_first=True, num_layers=2)
    _, whole = layer(x, lengths=[4, 1])
    _, chunked = layer(x[:, 2:], layer(x[:, :2], lengths=[2, 1])[1], lengths=[2, 0])
    feeds = {"x": sample(2, 4, 3, dtype="float32")}
    for found, expected in zip(chunked, whole, strict=True) if kind == "LSTM" else [(chunked, whole)]:
        assert_allclose(*b.run([found, expected], feeds), atol=1e-6)
        assert_allclose(*b.run([*b.grad(found, [x]), *b.grad(expected, [x])], feeds), atol=1e-6)
