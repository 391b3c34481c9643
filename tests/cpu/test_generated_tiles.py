"""Winograd's transforms as generated kernels, against the Conv as written."""

import numpy as np
import pytest
from helpers import sample
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sessions import lowered_ops

from builder import Trainer, optim

pytestmark = pytest.mark.usefixtures("kernel_cache")


def test_odd_sizes_uneven_pads_and_no_rows(b):
    image = sample(3, 32, 7, 10, dtype="float32")
    h = b.input("x", "float32", ["N", 32, 7, 10]) + b.param("shift", np.zeros_like(image[0]))
    w = b.param("w", sample(33, 32, 3, 3, dtype="float32", seed=1) / 9)
    loss = sum(h.conv(w, pads=pads).sin().sum() for pads in ([1, 1, 1, 1], [0, 2, 1, 0]))
    expected, *gradients = b.run([loss, *b.grad(loss, list(b.params.values()))], {"x": image})
    trainer, before = Trainer(loss, optim.SGD(1), compile=True), b.get_weights()
    assert "Slice" in lowered_ops(trainer)
    assert "Conv" not in lowered_ops(trainer)

    assert trainer.step({"x": image[:0]}) == 0
    assert_equal(b.get_weights(), before)
    assert trainer.step({"x": image}) == pytest.approx(expected, abs=1e-2)
    for name, gradient in zip(b.params, gradients, strict=True):
        assert_allclose(before[name] - b.get_weights()[name], gradient, atol=2e-5 * np.abs(gradient).max())


def test_a_fill_value_reaches_only_the_outputs_that_read_it(b):
    filled, mask = np.zeros((1, 32, 8, 8), np.float32), np.ones((8, 8), np.float32)
    filled[..., 2:4, 4:6], mask[1:5, 3:7] = 3e38, 0
    kernel = sample(32, 32, 3, 3, dtype="float32") / 1000
    y = b.input("x", "float32", filled.shape).conv(b.param("w", kernel), pads=[1] * 4) * mask
    trainer = Trainer((y + abs(y)).sum(), optim.SGD(1), compile=True)
    assert "Slice" in lowered_ops(trainer)
    assert trainer.step({"x": filled}) == 0
    assert_array_equal(b.get_weights()["w"], kernel)
