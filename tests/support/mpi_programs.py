"""What the ranks of test_mpi.py run: `mpiexec -n 2 python mpi_programs.py NAME...`."""

import os
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from models import model_from
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_equal
from trainees import DATA, classifier

from builder import Builder, BuildError, FeedError, NonFiniteError, RunError, Trainer, losses, nn, optim

COMM = MPI.COMM_WORLD
RANK = COMM.rank


def assert_same_everywhere(found):
    for other in COMM.allgather(found):
        assert_equal(other, found)


def assert_close(found, expected):
    assert list(found) == list(expected)
    for name in expected:
        assert_allclose(found[name], expected[name], rtol=1e-9, atol=1e-12, err_msg=name)


def regression(loss_of, comm, seed=0, **options):
    b = Builder(seed=seed)
    x, label = b.input("x", "float64", ["N", 3]), b.input("label", "int64", ["N"])
    z = nn.Linear(3)(nn.Linear(4, name="body")(x).tanh())
    seen = b.state("seen", 0)
    b.assign(seen, seen + x.length(0))
    metrics = {"accuracy": (z.argmax(1) == label).mean(), "top": z.max(), "count": (label == 1).sum(), "seen": seen}
    loss = loss_of(b, z, x, label)
    return b, Trainer(loss, optim.SGD(0.05, momentum=0.5), metrics=metrics, threads=1, comm=comm, **options)


def rows(count, seed=0):
    rng = np.random.default_rng([count, seed])
    return {"x": rng.normal(size=(count, 3)), "label": rng.integers(3, size=count)}


def switched(b, z, x, label):
    """A branch that does not depend on the batch, and a weight that only the loss's last line reads."""
    with b.if_(b.params["body.bias"][0] > 0) as cond:
        cond.yield_(nn.Linear(3)(z))
    with cond.else_():
        cond.yield_(nn.Linear(3)(z * z))
    spread = b.param("spread", 0.5, "float64")
    return losses.mse_loss(cond.result(), x) / spread.exp() + spread + (b.params["body.weight"] ** 2).sum() / 10


def looped(b, z, x, label):
    """A loop, and a rule that gives a weight a gradient from the feeds."""
    w = b.param("w", 0.5, "float64")
    with b.loop(2, carry=[z]) as loop:
        loop.yield_((loop.carried[0] * w).tanh())
    return losses.mse_loss(loop.result(), x) + b.custom_gradient(w * w, [w], lambda g: [g * x.mean()])


def mean_in_a_branch(b, z, x, label):
    with b.if_(b.params["body.bias"][0] > 0) as cond:
        cond.yield_(losses.mse_loss(z, x))
    with cond.else_():
        cond.yield_(z.tanh().mean())
    return cond.result()


LOSSES = [
    lambda b, z, x, label: losses.mse_loss(z, x, reduction="sum") / 8,
    lambda b, z, x, label: losses.cross_entropy(z, label, ignore_index=0, weight=[1, 2, 5]) + losses.mse_loss(z, x),
    lambda b, z, x, label: losses.mse_loss(z, x).sqrt() + (z * z).sum() / x.shape[0] + (z.T @ x).tanh().sum(),
    switched,
    looped,
    lambda b, z, x, label: b.op.SoftmaxCrossEntropyLoss(z, label, np.float64([1, 2, 5]), ignore_index=7),
    lambda b, z, x, label: b.op.Compress(z.reshape(-1), (x > -1).reshape(-1)).mean(),
    mean_in_a_branch,
]


def the_ranks_give_the_weights_of_one_process():
    for index, loss_of in enumerate(LOSSES):
        options = {"clip_norm": 0.5, "accumulate": 2, "schedule": optim.Warmup(2)} if index % 2 else {}
        # The ranks start with different weights, and must all take those of rank 0.
        alone, shared = regression(loss_of, None, **options)[1], regression(loss_of, COMM, RANK, **options)[1]
        for count in (6, 7, 1, 2):
            assert_allclose(shared.step(rows(count)), alone.step(rows(count)), rtol=1e-9)
            assert shared.metrics == pytest.approx(alone.metrics)
        assert_close(shared.state(), alone.state())
        assert_same_everywhere(shared.state())


def fit_gives_the_history_of_one_process():
    alone, shared = regression(LOSSES[1], None)[1], regression(LOSSES[1], COMM, seed=RANK)[1]
    options = {"epochs": 3, "batch_size": 4, "validation": rows(11)}
    expected = alone.fit(rows(9), on_epoch=lambda epoch, _: epoch == 2, **options)
    assert_close(shared.fit(rows(9), on_epoch=(lambda epoch, _: epoch == 2) if RANK else None, **options), expected)
    assert_close(shared.fit([rows(3), rows(5)]), alone.fit([rows(3), rows(5)]))
    assert_close(shared.state(), alone.state())


def a_weight_is_updated_if_any_rank_used_it():
    b = Builder()
    x, low, high = b.input("x", "float32", ["N"]), b.param("low", 1.0), b.param("high", 1.0)
    uses, level = b.state("uses", 0), b.state("level", 0.3)
    with b.if_(x.mean() > 0) as cond:
        b.assign(uses, uses + 1)
        b.assign(level, x.mean())
        cond.yield_(x * high)
    with cond.else_():
        cond.yield_(x * low)
    optimizer = optim.SGD(lr=0.25, weight_decay=1)
    trainer = Trainer(cond.result().mean(), optimizer, updates=[uses, level], threads=1, comm=COMM)
    trainer.step({"x": [-2, -2, -2]})
    assert b.get_weights() == {"low": 1.25, "high": 1, "uses": 0, "level": np.float32(0.3)}
    trainer.step({"x": [-3, -3, 6]})  # the last rank alone takes the first branch
    expected = {"low": 1.25 - (-2 + 1.25) / 4, "high": 1 - (2 + 1) / 4, "uses": 1, "level": 0.3 * 2 / 3 + 6 / 3}
    assert b.get_weights() == pytest.approx(expected)
    assert [trainer.state()[f"optim.{name}.step"] for name in ("low", "high")] == [2, 1]


def the_ranks_draw_different_masks_and_share_statistics():
    b = Builder()
    x = b.input("x", "float32", ["N", 64])
    dropped = nn.Dropout()(x * 0 + 1)
    loss = (nn.BatchNorm(name="bn", momentum=1.0)(x) * dropped).mean()
    trainer = Trainer(loss, optim.Adam(), metrics={"dropped": dropped}, threads=1, comm=COMM)
    feed, masks = np.arange(COMM.size * 2 * 64).reshape(-1, 64), []
    for _ in range(2):
        trainer.step({"x": feed})
        masks += COMM.allgather(trainer.metrics["dropped"].tobytes())
    assert len(set(masks)) == 2 * COMM.size
    assert_allclose(b.get_weights()["bn.running_mean"], feed.mean(0), rtol=1e-6)
    assert_same_everywhere(trainer.state())


def a_bad_batch_on_one_rank_fails_the_step_on_all():
    b, trainer = regression(LOSSES[1], COMM)
    trainer.step(rows(6))
    before, last = (trainer.state(), trainer.metrics), COMM.size - 1 == RANK
    for change, error, message in [
        ({"label": [0, 1, 2, 0, 1, 3]}, FeedError, "label is out of range"),
        ({"x": np.r_[np.ones((5, 3)), [[np.nan] * 3]]}, NonFiniteError, f"{COMM.size - 1}: The feed 'x'"),
        ({"x": np.ones((6, 4))} if last else {}, FeedError, "'x' has the shape"),
        ({"lable": 0} if last else {}, FeedError, "Did you mean label"),
    ]:
        with pytest.raises(error, match=message):
            trainer.step(rows(6) | change)
        assert_equal((trainer.state(), trainer.metrics), before)

    with pytest.raises(FeedError, match=f"ended early on rank {COMM.size - 1}"):
        trainer.fit([rows(4)] * (1 if last else 2))
    with pytest.raises(ZeroDivisionError if last else RunError, match="division by zero"):
        trainer.fit([rows(4)], on_step=lambda *_: 1 / (not last))
    with pytest.raises(RunError, match=r"is at load_checkpoint.*every rank"):
        trainer.load_checkpoint("nowhere") if last else trainer.step(rows(4))
    with pytest.raises(FileNotFoundError, match="nowhere"):
        trainer.load_checkpoint("nowhere")
    b.set_weights({"body.bias": np.full(4, RANK)}, strict=False)
    trainer.step(rows(6))
    assert_same_everywhere(trainer.state())


def what_cannot_be_shared_is_reported():
    with pytest.raises(BuildError, match="different models or trainers"):
        regression(LOSSES[0], COMM, clip_norm=1 + RANK)
    b = Builder()
    with pytest.raises(BuildError, match=r"\['x'\] is fixed"):
        Trainer(b.input("x", "float32", [4]).sum() * b.param("w", 1.0), optim.SGD(), comm=COMM)
    with pytest.raises(BuildError, match=r"loss cannot be joined.*ReduceMax at mpi_programs\.py"):
        regression(lambda b, z, x, label: z.max(), COMM)
    with pytest.raises(BuildError, match=r"MatMul at mpi_programs\.py.* depend on the others.*rows="):
        regression(lambda b, z, x, label: (z @ z.T).mean(), COMM)
    regression(lambda b, z, x, label: (z @ z.T).mean(), COMM, rows="N")[1].step(rows(6))
    b = Builder()
    x = b.input("x", "float32", ["N"]) * b.param("w", 1.0)
    with pytest.raises(BuildError, match="metric 'length' cannot be joined"):
        Trainer(x.mean(), optim.SGD(), metrics={"length": b.op.ReduceL2(x, keepdims=0)}, comm=COMM)
    with pytest.raises(BuildError, match=r"'a' has two axes.*rows="):
        Trainer((b.input("a", "float32", ["N", "N"]) @ x).mean(), optim.SGD(), comm=COMM)


def the_ranks_share_the_axis_of_the_rows():
    def sequences(comm):
        b = Builder()
        y = nn.GRU(3, batch_first=False)(b.input("x", "float32", ["T", "N", 2]))[0]
        weight = b.input("weight", "float32", ["C"])
        loss = losses.cross_entropy(y, b.input("label", "int64", ["T", "N"]), axis=-1, weight=weight)
        return Trainer(loss, optim.SGD(0.5), threads=1, comm=comm)

    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=(4, 7, 2)), "label": rng.integers(3, size=(4, 7)), "weight": [1, 2, 5]}
    alone, shared = sequences(None), sequences(COMM)
    assert_allclose([shared.step(data) for _ in range(2)], [alone.step(data) for _ in range(2)], rtol=1e-5)
    found, expected = (trainer.fit(data, 2, 3, validation=data) for trainer in (shared, alone))
    assert_allclose(list(found.values()), list(expected.values()), rtol=1e-5)


def run_or_resume(path, fault=None):
    """Each rank works in a folder of its own, as on machines that share no disk."""
    Path(f"rank{RANK}").mkdir(exist_ok=True)
    trainer = Trainer(classifier()[2], optim.AdamW(0.01), threads=1, comm=COMM)
    trainer.load_checkpoint(f"rank{RANK}/{path}", missing_ok=True)
    first = int(trainer.state()["optim.step"])

    def on_step(step, _):
        if fault and step == 5 and RANK == 1:
            fault()

    history = trainer.fit(DATA, 2, 13, checkpoint=f"rank{RANK}/{path}", checkpoint_every=3, on_step=on_step)
    return first, history, trainer.state()


def a_rank_is_killed():
    run_or_resume("run", lambda: os.kill(os.getpid(), signal.SIGKILL))


def the_job_resumes():
    resumed, unbroken = run_or_resume("run"), run_or_resume("unbroken")
    assert (resumed[0], unbroken[0]) == (3, 0)
    assert_equal(resumed[1:], unbroken[1:])
    assert sorted(os.listdir(f"rank{RANK}")) == ([] if RANK else ["run", "unbroken"])


def an_earlier_checkpoint_unties_weights_on_all_ranks():
    w, batch = np.random.default_rng(0).normal(size=(5, 3)), {"x": np.array([0, 1, 4, 1])}
    model = model_from("g (int64[N] x) => (double[N,5] y) { h = Gather(w, x) y = MatMul(h, v) }", w=w, v=w.T)

    def make(comm=None, **roles):
        b = Builder.from_onnx(model, **roles)
        return b, Trainer((b.outputs["y"] ** 2).mean(), optim.Adam(0.05), threads=1, comm=comm)

    (apart, earlier), (b, trainer) = make(params="v"), make(COMM)
    earlier.step(batch)
    with mock.patch("builder._train.checkpoints.checkpoint.adopted", return_value={}):  # as release 0.1 wrote it
        earlier.save_checkpoint(f"earlier{RANK}.safetensors")
    assert list(b.params) == ["w"]
    trainer.load_checkpoint("earlier0.safetensors")
    for _ in range(2):
        earlier.step(batch)
        trainer.step(batch)
    assert_close(b.get_weights(), apart.get_weights())


def leave_early(leave):
    b = Builder()
    trainer = Trainer(b.input("x", "float32", ["N"]).mean() * b.param("w", 1.0), optim.SGD(), threads=1, comm=COMM)
    leave() if RANK else trainer.step({"x": [1, 2]})


def a_rank_raises():
    leave_early(lambda: 1 / 0)


def a_rank_exits():
    leave_early(sys.exit)


if __name__ == "__main__":
    warnings.simplefilter("error")
    for name in sys.argv[1:]:
        globals()[name]()
        if RANK == 0:
            print(name, flush=True)
