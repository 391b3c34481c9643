"""Small models for comparing a provider with the CPU. Each builds its loss, and a function from a size to a batch."""

import numpy as np
from helpers import choose

from builder import losses, nn

WEBGPU = ["WebGpuExecutionProvider"]


def _classifier(b, logits, draw):
    def batch(rows, seed=0):
        rng = np.random.default_rng([rows, seed])
        return {"x": draw(rng, rows), "label": rng.integers(3, size=rows)}

    return losses.cross_entropy(logits, b.input("label", "int64", ["N"])), batch


def _normal(*shape):
    return lambda rng, rows: rng.standard_normal((rows, *shape), np.float32)


def mlp(b):
    x = b.input("x", "float32", ["N", 6])
    return _classifier(b, nn.Linear(3)(nn.Dropout(0.25)(nn.Linear(16)(x).relu())), _normal(6))


def cnn(b):
    x = b.input("x", "float32", ["N", 2, 8, 8])
    h = nn.MaxPool(2)(nn.BatchNorm()(nn.Conv(4, 3, padding=1, bias=False)(x)).relu())
    h = nn.MaxPool(3, stride=2, padding=1)(nn.Conv(4, 3, padding=1)(h).relu())
    return _classifier(b, nn.Linear(3)(h.flatten(1)), _normal(2, 8, 8))


def attention(b):
    x = b.input("x", "float32", ["N", 5, 8])
    h = nn.LayerNorm()(x + nn.MultiheadAttention(2, batch_first=True)(x, is_causal=True)[0])
    return _classifier(b, nn.Linear(3)(nn.GELU()(h).mean(1)), _normal(5, 8))


def embedding(b):
    x = b.input("x", "int64", ["N", 4])
    logits = nn.Linear(3)(nn.Embedding(7, 8)(x).mean(1))
    return _classifier(b, logits, lambda rng, rows: rng.integers(7, size=(rows, 4)))


def branches(b):
    """Batches of odd and even sizes take different branches."""
    x = b.input("x", "float32", ["N", 6])
    is_odd = b.op.Shape(x)[0] % 2 == 1
    logits = choose(b, is_odd, lambda: nn.Linear(3)(x), lambda: nn.Linear(3)(nn.Linear(4)(x).tanh()))
    return _classifier(b, logits, _normal(6))


MODELS = [mlp, cnn, attention, embedding, branches]
