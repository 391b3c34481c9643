"""The tuned step on quantized weights recomputes activations, and a large cross-entropy scatters its labels last."""

import numpy as np
import pytest
from quantized_models import integers, normal

from builder import Builder, Trainer, losses, nn, optim
from builder._cpu.tuning import tune
from builder._ir.walk import Live


def gated_attention(b, quantized):
    def product(x, seed):
        numbers = integers(128, 128, dtype="int8", low=-100, seed=seed)
        return x @ (b.op.DequantizeLinear(numbers, np.float32(0.002)) if quantized else np.float32(numbers * 0.002))

    x = b.input("x", "float32", ["N", "T", 128]) + b.param("shift", normal(128))
    for layer in range(2):
        x = x + ((x / 8) @ x.mT / 16).softmax(-1) @ x
        x = nn.RMSNorm()(x + product(x, layer).silu() * product(x, layer + 2))
    return (x * normal(128, seed=1)).tanh().sum()


def assert_step_follows_the_gradient(b, loss, feeds):
    before, gradients = b.get_weights(), b.run(b.grad(loss, b.params.values()), feeds)
    Trainer(loss, optim.SGD(1.0)).step(feeds)
    for (name, after), gradient in zip(b.get_weights().items(), gradients, strict=True):
        np.testing.assert_allclose(before[name] - after, gradient, atol=1e-4 * np.abs(gradient).max() + 1e-7)


def tuned_ops(b, loss):
    """The ops of the tuned gradient."""
    with b._graph.marking("backward"):
        gradients = b.grad(loss, b.params.values(), seed := b.input("seed", "float32", []))
    copy, _ = tune(b._graph, [loss, *gradients], Live(gradients).downstream([seed]), for_cpu=True)
    return [node.op for node in Live(copy.outputs).nodes]


@pytest.mark.parametrize("rows", [2, 0])
def test_recomputed_activations_give_the_same_gradient(rows):
    b = Builder()
    assert_step_follows_the_gradient(b, gated_attention(b, quantized=True), {"x": normal(rows, 5, 128)})


@pytest.mark.parametrize(("quantized", "count"), [(True, 4), (False, 2)])
def test_only_a_quantized_model_recomputes(quantized, count):
    b = Builder()
    assert tuned_ops(b, gated_attention(b, quantized)).count("Softmax") == count


@pytest.mark.parametrize(("axis", "smoothing"), [(-1, 0), (1, 0), (-1, 0.1)])
def test_the_cross_entropy_of_a_large_vocabulary(axis, smoothing):
    b = Builder()
    logits = nn.Linear(300)(b.input("x", "float32", ["N", "T", 4])).swapaxes(axis, -1)
    labels = b.input("label", "int64", ["N", "T"])
    loss = losses.cross_entropy(logits, labels, axis=axis, label_smoothing=smoothing, weight=np.abs(normal(300)))
    assert_step_follows_the_gradient(b, loss, {"x": normal(2, 3, 4), "label": np.int64([[0, 299, -100], [7, 7, 5]])})
    assert tuned_ops(b, loss).count("Exp") == (1 if smoothing else 2)
