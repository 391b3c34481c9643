"""The losses give the same over several batches as over one."""

import numpy as np
import pytest
from helpers import sample
from loss_cases import LOSSES
from numpy.testing import assert_allclose

from builder import Builder, Trainer, nn, optim

DATA = {"x": sample(8, 3), "label": np.array([0, 1, 2, 2, 1, 1, 0, 2])}


def trainer_of(name, lr, **options):
    b = Builder()
    x, label = b.input("x", "float64", ["N", 3]), b.input("label", "int64", ["N"])
    loss = LOSSES[name](nn.Linear(3)(x), x, label)
    return b, loss, Trainer(loss, optim.SGD(lr), **options)


@pytest.mark.parametrize("name", LOSSES)
def test_evaluate_and_fit(name):
    b, loss, trainer = trainer_of(name, 0.0)
    whole = float(b.run(loss, DATA))
    assert trainer.evaluate(DATA, 3)["loss"] == pytest.approx(whole)
    assert trainer.fit(DATA, batch_size=3, progress=False)["loss"] == pytest.approx([whole])


@pytest.mark.parametrize("name", ["huber", "kl_div", "ctc"])
def test_accumulation(name):
    (b, _, whole), (other, _, halves) = trainer_of(name, 0.1), trainer_of(name, 0.1, accumulate=2)
    whole.step(DATA), halves.fit(DATA, batch_size=4, progress=False)
    assert_allclose(other.get_weights()["linear_0.weight"], b.get_weights()["linear_0.weight"])
