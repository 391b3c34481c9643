"""A checkpoint's place in a `fit` holds only for the data of that `fit`."""

import numpy as np
import pytest

from builder import CheckpointError, Trainer, optim

ROWS = np.arange(8.0)


class Loader:
    """Shuffles anew at each reading, and may add noise."""

    def __init__(self, rows, noise=0):
        self.rows, self.noise, self.rng = rows, noise, np.random.default_rng(0)

    def __iter__(self):
        rows = self.rng.permutation(self.rows) + self.noise * self.rng.random()
        return ({"x": part} for part in np.split(rows, 4))


def as_list(rows):
    return [{"x": part} for part in np.split(rows, 4)]


@pytest.fixture
def loaded(b, tmp_path):
    """Gives a trainer that has loaded the checkpoint of a fit of 3 epochs of 4 steps, which was stopped at `step`."""

    def load(data, step, epochs=3, **options):
        x = b.input("x", "float32", ["N"])
        trainer = Trainer(((x - b.param("w", 0.0)) ** 2).mean(), optim.SGD(0.01))
        trainer.fit(data, epochs, checkpoint=tmp_path / "run", on_step=lambda count, _: count == step, **options)
        trainer.load_checkpoint(tmp_path / "run")
        return trainer

    return load


def steps(trainer):
    return trainer.state()["optim.step"]


@pytest.mark.parametrize("step", [2, 6, None])
def test_other_arrays_are_refused(loaded, step):
    trainer = loaded({"x": ROWS}, step, batch_size=2)
    for other in (-ROWS, ROWS[::-1], np.r_[ROWS[:-1], 0]):
        with pytest.raises(CheckpointError, match=r"other data.*resume=False"):
            trainer.fit({"x": other}, 3, 2)
    trainer.fit({"x": range(8)}, 3, 2)
    assert steps(trainer) == 12


@pytest.mark.parametrize(("make", "step"), [(as_list, 6), (as_list, None), (Loader, 10), (Loader, None)])
def test_another_iterable_is_refused(loaded, make, step):
    trainer = loaded(make(ROWS), step)
    with pytest.raises(CheckpointError, match="other data"):
        trainer.fit(make(-ROWS), 3)
    assert steps(trainer) == (step or 12)
    assert len(trainer.fit(make(ROWS), 3)["loss"]) == 3


@pytest.mark.parametrize("step", [2, None])
def test_a_generator_resumes_only_with_the_same_batches(loaded, step):
    trainer = loaded(iter(as_list(ROWS)), step, epochs=1)
    with pytest.raises(CheckpointError, match="other data"):
        trainer.fit(iter(as_list(-ROWS)))
    trainer.fit(iter(as_list(ROWS)))
    assert steps(trainer) == 4


@pytest.mark.parametrize("step", [2, 10])
def test_an_epoch_whose_batches_differ_starts_again(loaded, step):
    loader = Loader(ROWS, noise=1)
    trainer = loaded(loader, step)
    assert len(trainer.fit(loader, 3)["loss"]) == 3
    assert steps(trainer) == 12 + 2
