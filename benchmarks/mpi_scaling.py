"""Steps on several ranks against steps in one process: `mpiexec -n 2 python benchmarks/mpi_scaling.py`.

Each rank has one thread, and the batch is the same in both. Rank 0 times the single process while the others sleep.
The two take turns, so that a change in the machine's load reaches both.
"""

import statistics
import time

import numpy as np
from mpi4py import MPI

from builder import Builder, Trainer, Value, losses, nn, optim

COMM, ROUNDS, SECONDS = MPI.COMM_WORLD, 7, 0.3


def mlp(x: Value) -> Value:
    return nn.Sequential(nn.Linear(512), Value.relu, nn.Linear(256), Value.relu, nn.Linear(10))(x.flatten())


def cnn(x: Value) -> Value:
    for channels in (16, 32):
        x = nn.Conv(channels, 3, padding=1)(x).relu().max_pool([2, 2], strides=[2, 2])
    return nn.Linear(10)(x.flatten())


def make(model, comm) -> Trainer:
    b = Builder()
    x, label = b.input("x", "float32", ["N", 1, 28, 28]), b.input("label", "int64", ["N"])
    return Trainer(losses.cross_entropy(model(x), label), optim.Adam(), threads=1, comm=comm)


def seconds_per_step(trainer: Trainer, feeds, steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        trainer.step(feeds)
    return (time.perf_counter() - start) / steps


def wait_asleep() -> None:
    """A blocking barrier spins, which would slow the process that is being timed."""
    request = COMM.Ibarrier()
    while not request.Test():
        time.sleep(0.002)
    COMM.Barrier()


if COMM.rank == 0:
    print(f"| Adam step | One process, ms | {COMM.size} ranks, ms | Speed-up (range) |\n|---|---|---|---|")
for name, model, rows in [("CNN", cnn, 64), ("CNN", cnn, 256), ("MLP", mlp, 128), ("MLP", mlp, 1024)]:
    rng = np.random.default_rng(0)
    feeds = {"x": rng.standard_normal((rows, 1, 28, 28), np.float32), "label": rng.integers(10, size=rows)}
    alone, shared = make(model, None), make(model, COMM)
    for _ in range(3):
        np.testing.assert_allclose(shared.step(feeds), alone.step(feeds), rtol=1e-3)
    steps = COMM.bcast(max(2, int(SECONDS / seconds_per_step(alone, feeds, 2))))
    singles, teams = [], []
    for _ in range(ROUNDS):
        singles.append(seconds_per_step(alone, feeds, steps) if COMM.rank == 0 else 0)
        wait_asleep()
        teams.append(seconds_per_step(shared, feeds, steps))
    if COMM.rank == 0:
        ratios = [single / group for single, group in zip(singles, teams, strict=True)]
        times = " | ".join(f"{statistics.median(found) * 1e3:.1f}" for found in (singles, teams))
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name}, batch {rows} | {times} | {spread} |", flush=True)
