"""The faster forms of transformers' layers give the values and gradients of the graph as written."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from builder import Builder, Trainer, optim


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def rows_of(b, array):
    """`array` as a trained value with a symbolic batch, and the feeds that pick all of its rows."""
    return b.op.Gather(b.param("x", array), b.input("rows", "int64", ["N"])), {"rows": np.arange(len(array))}


def checked_step(b, y, feeds, values=None, **options):
    """Compares a step with `b.grad`. Gives its gradients, which SGD keeps as its first momentum, and its ops."""
    weights = normal(*y.shape[1:], seed=1)
    loss, expected_loss = (y * weights).sum(), ((b.run(y, feeds) if values is None else values) * weights).sum()
    expected = b.run(b.grad(loss, list(b.params.values())), feeds)
    trainer = Trainer(loss, optim.SGD(1e-30, momentum=0.5), threads=1, **options)
    assert trainer.step(feeds) == pytest.approx(expected_loss, rel=1e-4, abs=1e-4)
    gradients = {name: trainer.state()[f"optim.{name}.momentum_buffer"] for name in b.params}
    for (name, actual), wanted in zip(gradients.items(), expected, strict=True):
        assert_allclose(actual, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max(), err_msg=name)
    assert trainer.step({"rows": feeds["rows"][:0]}) == 0
    return gradients, trainer.profile(feeds, runs=1).by_op


def layer_norm(array, has_bias=True, **attrs):
    b, width = Builder(), array.shape[-1]
    x, feeds = rows_of(b, array)
    bias = [b.param("bias", normal(width, seed=3))] if has_bias else []
    return b, b.op.LayerNormalization(x, b.param("scale", normal(width, seed=2)), *bias, **attrs), feeds


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize(("shape", "mean", "deviation"), [((3, 7), 0, 1), ((2, 3, 40), 1e4, 1), ((2, 3, 40), 0, 1e12)])
def test_a_layer_norm_keeps_its_kernel(shape, mean, deviation, has_bias):
    array = normal(*shape) * deviation + mean
    centred = array - array.mean(-1, "float64", keepdims=True)
    standard = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5)
    values = standard * normal(shape[-1], seed=2) + normal(shape[-1], seed=3) * has_bias
    _, ops = checked_step(*layer_norm(array, has_bias), values, compile=False)
    assert "LayerNormalization" in ops


@pytest.mark.parametrize("width", [7, 384])
def test_equal_numbers_give_the_scale_no_gradient(width):
    array = np.float32([0, 0.1, -1000.7, 3.3e6])[:, None].repeat(width, 1)
    gradients, _ = checked_step(*layer_norm(array, epsilon=1e-12))
    assert_array_equal(gradients["scale"], 0)


def test_a_layer_norm_over_two_axes_is_decomposed():
    _, ops = checked_step(*layer_norm(normal(2, 3, 5), axis=1))
    assert "LayerNormalization" not in ops


def test_the_slope_of_tanh_gelu():
    b, points = Builder(), np.float32([[*np.linspace(-12, 12, 481), -1e10, 1e10, -300, 300, 1e-30]])
    x = b.param("x", points)
    trainer = Trainer(b.op.Gelu(x, approximate="tanh").sum(), optim.SGD(1e-30, momentum=0.5), threads=1, compile=False)
    trainer.step({})
    u = points.astype("float64")
    tanh = np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3))
    slope = (1 + tanh + (1 - tanh**2) * np.sqrt(2 / np.pi) * u * (1 + 3 * 0.044715 * u**2)) / 2
    assert_allclose(trainer.state()["optim.x.momentum_buffer"], slope, rtol=0, atol=5e-7)
    assert "Tanh" not in trainer.profile({}, runs=1).by_op


@pytest.mark.usefixtures("kernel_cache")
@pytest.mark.parametrize("fill", [-np.inf, np.finfo("float32").min])
def test_masked_scores_get_no_gradient_in_a_generated_softmax(fill):
    b, masked = Builder(), np.triu(np.ones((6, 6), bool), 1)
    x, feeds = rows_of(b, normal(2, 6, 6) * 3 + 200)
    gradients, ops = checked_step(b, (x + np.where(masked, fill, 0).astype("float32")).softmax(-1), feeds, compile=True)
    assert_array_equal(gradients["x"][:, masked], 0)
    assert "Softmax" not in ops


@pytest.mark.parametrize(
    ("order", "is_removed"), [((3, 1, 2, 0, 4), True), ((3, 2, 1, 0, 4), False), ((4, 1, 2, 0, 3), False)]
)
def test_parts_are_gathered_before_a_transpose_that_moves_only_their_axis(order, is_removed):
    b = Builder()
    x, feeds = rows_of(b, normal(2, 3, 3, 3))
    parts = x.unsqueeze(0).transpose(order).squeeze(3)
    q, k, v = (b.op.Gather(parts, np.int64(index)) for index in (0, 1, -1))
    y = (q * k + v).reshape(-1, 3, 3)
    _, ops = checked_step(b, y, feeds)
    assert ("Transpose" not in ops) == is_removed


@pytest.mark.parametrize(("number", "copies", "is_removed"), [(1, 1, True), (2, 1, False), (1, 5, False)])
def test_a_factor_of_ones_is_removed_unless_it_broadcasts(number, copies, is_removed):
    b = Builder()
    x, feeds = rows_of(b, normal(2, 1, 3))
    filled = b.op.ConstantOfShape(b.op.Shape(x) * [1, copies, 1], value=np.float32([number]))
    _, ops = checked_step(b, x * filled, feeds)
    assert ("ConstantOfShape" not in ops) == is_removed


def test_sizes_that_are_known_only_at_run_time():
    b = Builder()
    x, feeds = rows_of(b, normal(4, 3, 5))
    kept = b.op.Compress(x, b.op.Greater(x[:, 0, 0], -9.0), axis=0)
    part = b.op.Gather(kept.transpose((1, 0, 2)), np.int64(1))
    _, ops = checked_step(b, b.op.LayerNormalization(part, b.param("scale", normal(5))), feeds)
    assert "Transpose" not in ops
