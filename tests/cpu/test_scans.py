"""A step through loops and recurrent layers gives the gradient of the same work unrolled, and does it once."""

import numpy as np
import pytest
from helpers import all_nodes, check_derivatives, op_types, run_model, sample
from numpy.testing import assert_allclose

from builder import Builder, FeedError, Trainer, nn, optim
from builder._runtime import session

# From the weight, a row, the state and the iteration number, to the next state.
CELLS = {
    "product": lambda w, x, h, t: (h @ w + x).tanh(),
    "transposed": lambda w, x, h, t: (h @ w.T + x).tanh(),
    "scaled Gemm": lambda w, x, h, t: h.builder.op.Gemm(h, w, x, transB=1, alpha=0.5).tanh(),
    "three uses": lambda w, x, h, t: (h @ w).sigmoid() * (x @ w.T) + (h * x) @ w,
    "another use": lambda w, x, h, t: (h @ w + x * w[0]).tanh(),
    "on the left": lambda w, x, h, t: (w @ h.T).T.tanh() + x,
    "rank 3": lambda w, x, h, t: ((h[:, None] * x[:, :, None]) @ w).mean(1) + x,
    "numbered": lambda w, x, h, t: (h @ w + x * t.astype(x.dtype)).sin(),
    "stopped": lambda w, x, h, t: (h.detach() @ w + h @ w.detach()).tanh() + x,
}


def trained_gradients(b, loss, feeds, **options):
    """The loss and the gradients of one step, which SGD keeps as its first momentum."""
    trainer = Trainer(loss, optim.SGD(1e-30, momentum=0.5), threads=1, **options)
    value, state = trainer.step(feeds), trainer.state()
    return value, [state[f"optim.{name}.momentum_buffer"] for name in b.params]


def recurrence(cell, form, steps, symbolic, dtype="float32"):
    """The builder and the loss of a cell that runs in a "scan", in "reverse", in a "loop" or "unrolled"."""
    b = Builder()
    w, scale = b.param("w", sample(3, 3, dtype=dtype)), b.param("scale", sample(3, dtype=dtype))
    xs = b.input("x", dtype, ["T", "N", 3] if symbolic else [steps, 2, 3]) * scale
    h, total = xs.sum(0) + scale, w.sum()
    if form == "unrolled":
        for t in range(steps):
            h = cell(w, xs[t], h, b.constant(np.array(t)))
            total = total + (h * xs[t]).sum()
        return b, total + (h * h).sum()
    backwards = form == "reverse"
    sources = xs[::-1] if backwards else xs
    with b.loop(xs.length(0), carry=[h]) if form == "loop" else b.scan(sources, carry=[h], reverse=backwards) as loop:
        h = cell(w, xs[loop.index] if form == "loop" else loop.slices[0], loop.carried[0], loop.index)
        loop.yield_(h, collect=[h])
    h, states = loop.results()
    return b, total + (states * sources).sum() + (h * h).sum()


def check_against_unrolled(cell, form, symbolic, steps=4, batch=2):
    feeds = {"x": sample(steps, batch, 3, dtype="float32")}
    twin, exact = recurrence(cell, "unrolled", steps, symbolic, "float64")
    expected_loss, *expected = twin.run([exact, *twin.grad(exact, list(twin.params.values()))], feeds)
    b, loss = recurrence(cell, form, steps, symbolic)
    plain = b.run(b.grad(loss, list(b.params.values())), feeds)
    value, trained = trained_gradients(b, loss, feeds)
    assert value == pytest.approx(expected_loss, abs=1e-5)
    for actual, gradient in zip([*plain, *trained], expected * 2, strict=True):
        assert_allclose(actual, gradient, atol=2e-5)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("form", "symbolic"), [("scan", False), ("loop", True)])
def test_cells(cell, form, symbolic):
    check_against_unrolled(CELLS[cell], form, symbolic)


@pytest.mark.parametrize("form", ["scan", "reverse"])
@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (1, 1), (3, 0), (3, 2)])
def test_symbolic_sizes_may_be_zero(form, steps, batch):
    check_against_unrolled(CELLS["three uses"], form, True, steps, batch)


def test_a_loop_that_reads_rows_from_both_ends_and_not_all_of_them(b):
    w, more = b.param("w", sample(4, 3, dtype="float32")), b.param("more", sample(6, 3, dtype="float32"))
    with b.loop(4, carry=[w[0]]) as loop:
        h = (loop.carried[0] * w[3 - loop.index] + w[loop.index]).tanh() * more[loop.index] + (w * w)[3 - loop.index]
        loop.yield_(h)
    h = w[0]
    for t in range(4):
        h = (h * w[3 - t] + w[t]).tanh() * more[t] + (w * w)[3 - t]
    _, trained = trained_gradients(b, loop.result().sum(), {})
    for actual, expected in zip(trained, b.run(b.grad(h.sum(), [w, more])), strict=True):
        assert_allclose(actual, expected, atol=1e-6)


def test_second_derivatives_pass_through_stacked_factors_and_collected_values(b):
    feeds = {"w": sample(2, 2), "x": sample(3, 1, 2)}
    w, x = b.input("w", "float64", [2, 2]), b.input("x", "float64", ["T", 1, 2])
    with b.scan(x, carry=[x[0]]) as scan:
        gate = (scan.carried[0] @ w).sigmoid()
        scan.yield_(gate * scan.slices[0], collect=[gate])
    check_derivatives(b, scan.results()[0], [w, x], feeds)


def test_the_gradient_of_a_weight_in_a_loop_converts_to_opset_9(b):
    w = b.input("w", "float32", [2, 2])
    with b.loop(3, carry=[w[:1]]) as loop:
        loop.yield_(loop.carried[0] @ w)
    (gradient,) = b.grad(loop.result().sum(), [w])
    (expected,), feeds = b.grad((w[:1] @ w @ w @ w).sum(), [w]), {"w": sample(2, 2, dtype="float32")}
    assert_allclose(run_model(b.to_onnx({"g": gradient}, opset=9), feeds)["g"], b.run(expected, feeds), atol=1e-6)


def test_wide_factors_are_not_stacked(b):
    """A small state would otherwise have a tape hundreds of times its size."""
    up, wide = b.input("up", "float32", [2, 256]), b.input("wide", "float32", [256, 256])
    with b.loop(1000, carry=[b.input("h", "float32", [1, 2])]) as loop:
        loop.yield_(((loop.carried[0] @ up).tanh() @ wide).tanh() @ up.T)
    model = b.to_onnx({"g": b.grad(loop.result().sum(), [wide])[0]})
    assert not {"Gemm", "MatMul"} & {node.op_type for node in model.graph.node}


@pytest.fixture
def loaded(monkeypatch):
    """The models that onnxruntime is given."""
    models, open_session = [], session.open_session
    monkeypatch.setattr(
        session, "open_session", lambda model, *rest: open_session(models.append(model) or model, *rest)
    )
    return models


@pytest.mark.parametrize(("kind", "products"), [("RNN", 1), ("GRU", 2), ("LSTM", 1)])
@pytest.mark.parametrize("steps", [5, "T"])
def test_a_recurrent_layer_repeats_no_product_and_copies_no_row(b, loaded, kind, products, steps):
    layer = getattr(nn, kind)(4, batch_first=True, bidirectional=True, num_layers=2)
    y, _ = layer(b.input("x", "float32", ["N", steps, 3]))
    Trainer((y * y).sum(), optim.SGD(0.1)).step({"x": sample(2, 5, 3, dtype="float32")})
    assert not {kind, "Loop", "ScatterElements"} & set(op_types(loaded[-1]))
    scans = [node for node in all_nodes(loaded[-1].graph) if node.op_type == "Scan"]
    bodies = [[node.op_type for attribute in scan.attribute for node in attribute.g.node] for scan in scans]
    assert [(body.count("Gemm"), body.count("Gather")) for body in bodies] == [(products, 0)] * 8


@pytest.mark.parametrize("length", [-1, 4])
def test_a_step_refuses_a_length_out_of_range(b, length):
    x, lengths = b.input("x", "float32", ["N", "T", 3]), b.input("lengths", "int64", ["N"])
    trainer = Trainer(nn.GRU(2, batch_first=True)(x, lengths=lengths)[0].sum(), optim.SGD(0.1))
    with pytest.raises(FeedError, match="length"):
        trainer.step({"x": sample(2, 3, 3, dtype="float32"), "lengths": [2, length]})


def test_a_gradient_alone_refuses_more_iterations_than_rows(b):
    x = b.input("x", "float32", ["T"])
    with b.loop(3, carry=[0.0]) as loop:
        loop.yield_(loop.carried[0] + x[loop.index])
    with pytest.raises(FeedError, match="more iterations"):
        b.run(b.grad(loop.result(), x), {"x": [1, 2]})
