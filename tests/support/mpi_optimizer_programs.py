"""What the ranks of test_mpi_optimizers.py run."""

import numpy as np
from custom_optimizers import Lamb
from helpers import choose
from loss_cases import LOSSES
from mpi4py import MPI
from numpy.testing import assert_allclose

from builder import Builder, Trainer, Value, losses, nn, optim


def by_label(row, label):
    layer = nn.Linear(1, name="rare")  # idle on some ranks, and in some steps
    return choose(row.builder, label == 0, lambda: layer(row)[0] ** 2, lambda: row.max())


CASES = LOSSES | {
    "a target network": lambda z, x, label: losses.mse_loss(z, x) + losses.mse_loss(z, optim.averaged(z, 0.5)),
    "a branch for each row": lambda z, x, label: z.builder.vmap(by_label)(z, label).mean(),
}


def trained(loss_of, comm):
    b, rng = Builder(), np.random.default_rng(0)
    x, label = b.input("x", "float64", ["N", 3]), b.input("label", "int64", ["N"])
    z = nn.Sequential(nn.Linear(4), Value.tanh, nn.Linear(3))(x)
    trainer = Trainer(loss_of(z, x, label), Lamb(), ema=0.5, accumulate=2, threads=1, comm=comm)
    for rows in (5, 1, 4, 3):
        trainer.step({"x": rng.normal(size=(rows, 3)), "label": rng.integers(3, size=rows)})
    return trainer.state()


def averaged_statistics():
    b = Builder()
    trainer = Trainer(
        nn.BatchNorm(name="norm")(b.input("x", "float64", ["N", 1])).mean(), optim.SGD(), ema=0.25, comm=MPI.COMM_WORLD
    )
    trainer.step({"x": [[1], [2], [3], [10]]})
    assert_allclose(trainer.ema_weights()["norm.running_mean"], 0.75 * 0.4)


for label, loss_of in CASES.items():
    alone, together = trained(loss_of, None), trained(loss_of, MPI.COMM_WORLD)
    for name, array in alone.items():
        assert_allclose(together[name], array, rtol=1e-8, atol=1e-12, err_msg=f"{label}: {name}")
averaged_statistics()
