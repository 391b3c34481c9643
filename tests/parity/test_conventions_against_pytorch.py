"""Gradients at ties and kinks, beside PyTorch's. Optional: they skip where torch is not installed."""

import pytest
from numpy.testing import assert_allclose

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch", reason="the comparison needs PyTorch")
F = torch.nn.functional

POINTS = [-3.0, -1, -0.5, 0, 0, 0.5, 1, 3, 3]
PAIRS = {
    "relu": (lambda op, x: x.relu(), F.relu),
    "abs": (lambda op, x: abs(x), abs),
    "leaky_relu": (lambda op, x: op.LeakyRelu(x), F.leaky_relu),
    "prelu": (lambda op, x: op.PRelu(x, x[:1]), lambda x: F.prelu(x, x[:1])),
    "elu": (lambda op, x: op.Elu(x, alpha=0.5), lambda x: F.elu(x, 0.5)),
    "selu": (lambda op, x: op.Selu(x), F.selu),
    "hard_sigmoid": (lambda op, x: op.HardSigmoid(x, alpha=1 / 6), F.hardsigmoid),
    "hard_swish": (lambda op, x: op.HardSwish(x), F.hardswish),
    "shrink": (lambda op, x: op.Shrink(x, bias=0.5), F.softshrink),
    "thresholded_relu": (lambda op, x: op.ThresholdedRelu(x), lambda x: F.threshold(x, 1, 0)),
    "clip": (lambda op, x: x.clip(-1, 1), lambda x: x.clamp(-1, 1)),
    "clip_by_values": (lambda op, x: x.clip(x[1], x[6]), lambda x: x.clamp(x[1], x[6])),
    "max": (lambda op, x: op.Max(x, x[3]), lambda x: x.maximum(x[3])),
    "reduce_max": (lambda op, x: x.max(), torch.amax),
    "reduce_prod": (lambda op, x: x[4:].prod() + x.prod(), lambda x: x[4:].prod() + x.prod()),
    "norm": (lambda op, x: op.ReduceL2(x[3:5]), lambda x: x[3:5].norm()),
    "power": (lambda op, x: x[3:] ** x[[3, 6, 3, 3, 3, 3]], lambda x: x[3:] ** x[[3, 6, 3, 3, 3, 3]]),
    "max_pool": (lambda op, x: x[None, None].max_pool([2]), lambda x: F.max_pool1d(x[None], 2, 1)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_ties_and_kinks(b, name):
    ours, theirs = PAIRS[name]
    x, tensor = b.constant(POINTS), torch.tensor(POINTS, requires_grad=True)
    assert_allclose(b.run(b.grad(ours(b.op, x), x)), torch.autograd.grad(theirs(tensor).sum(), tensor), atol=1e-6)
