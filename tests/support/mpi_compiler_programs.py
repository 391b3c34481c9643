"""What the ranks of test_compiler.py run."""

from unittest import TestCase

import numpy as np
from mpi4py import MPI
from sessions import assert_profiles, loaded_models

from builder import Builder, Trainer, losses, nn, optim

WORLD = MPI.COMM_WORLD

b = Builder()
h = nn.Dropout()(nn.Linear(256, name="body")(b.input("x", "float32", ["N", 256])).relu())
loss = losses.cross_entropy(nn.Linear(3)(h), b.input("label", "int64", ["N"]))
with loaded_models() as models:
    trainer = Trainer(loss, optim.Adam(), comm=WORLD)
assert len(models) == 3
feeds = {"x": np.ones((64, 256)), "label": np.zeros(64, int)}
if WORLD.rank == 0:  # which must not wait for the other rank
    assert all(assert_profiles(trainer, feeds, models).by_layer["body"].values())
trainer.step(feeds)

b = Builder()
masked = (b.param("w", [-1.0, 4.0]) * b.input("x", "float32", ["N", 2])).relu().sqrt()
trainer = Trainer(masked.mean(), optim.SGD(), comm=WORLD)
with TestCase().assertLogs("builder", "INFO") as logs:
    for _ in range(2):
        trainer.step({"x": np.ones((2, 2))})
(record,) = logs.records
assert record.getMessage().startswith("Masks select")
