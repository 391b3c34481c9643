"""Feeds that are keyed by Value: inputs everywhere, and weights and computed values in `b.run`."""

import numpy as np
import pytest
from helpers import choose, sample
from numpy.testing import assert_allclose, assert_equal

from builder import Builder, BuildError, FeedError, Trainer, losses, nn, optim, summary
from builder.testing import check_gradients

X, Y = sample(6, 3, dtype="float32"), sample(6, 1, dtype="float32")


def regression():
    b = Builder()
    x, y = b.input("x", "float32", ["N", 3]), b.input("y", "float32", ["N", 1])
    out = nn.Linear(1)(x)
    return b, x, y, out, Trainer(losses.mse_loss(out, y), optim.SGD(0.1))


def test_values_and_names_give_the_same_results():
    def results(key):
        b, x, y, out, trainer = regression()
        feeds = {key(x): X, key(y): Y}
        return [
            [trainer.step(each) for each in (feeds, feeds, {"x": X, key(y): Y}, {key(y): Y, "x": X})],
            dict(trainer.fit(feeds, 2, 4, rows={key(x): 0}, validation=feeds, progress=False)),
            dict(trainer.fit([feeds, feeds], validation=iter([feeds]), progress=False)),
            trainer.evaluate(feeds, 4),
            trainer.predict(out, {key(x): X}, 4),
            b.run(out, feeds),
            summary(out, {key(x): [5, 3]}).flops,
            check_gradients(out, [x], feeds),
            trainer.profile(feeds, 1) is not None,
        ]

    assert_equal(results(lambda value: value), results(lambda value: value.name))


def test_bad_keys():
    b, x, y, out, trainer = regression()
    stranger = Builder().input("x", "float32", ["N", 3])
    for use in (trainer.step, trainer.evaluate, lambda feeds: b.run(out, feeds)):
        with pytest.raises(FeedError, match="given twice"):
            use({x: X, "x": X, y: Y})
        with pytest.raises(FeedError, match="its own builder"):
            use({stranger: X, y: Y})
    with pytest.raises(FeedError, match=r"Only b\.run"):
        trainer.step({out: Y, y: Y})


def test_a_latent_needs_no_image(b):
    image = b.input("image", "float32", ["N", "C", 2])
    z = image.sum(1) * 3
    decoded = (z * b.param("w", [1.0, 2.0])).reshape(image.shape[0], 2, 1) / (2 * image.shape[0])
    assert b.run(decoded, {z: [[4, 4], [8, 8]]}).tolist() == [[[1], [2]], [[2], [4]]]
    assert b.run(decoded, {image: [[[2, 2]]]}).tolist() == [[[3], [6]]]
    assert b.run(decoded, {image: [[[2, 2]]], z: np.zeros((0, 2))}).shape == (0, 2, 1)
    assert b.run([z, *b.grad(decoded, z)], {z: [[1, 1]]})[1].tolist() == [[0.5, 1]]
    with pytest.raises(FeedError, match="'image' has no feed"):
        b.run(z * image.shape[1], {z: [[1, 1]]})


def test_a_fed_value_is_checked(b):
    x = b.input("x", "float32", ["N"])
    h, pair = x.exp(), b.op.Concat(x, x, axis=0)
    with pytest.raises(FeedError, match="N is 2"):
        b.run(x + h, {x: [1, 2], h: [1]})
    with pytest.raises(FeedError, match=r"2\*N is 3"):
        b.run(pair.sum() + x, {x: [1, 2], pair: [1, 2, 3]})
    with pytest.raises(FeedError, match="do not depend on"):
        b.run(x.exp(), {x: [1], h: [1]})
    for fixed in (b.constant(2.0), x.length(0)):
        with pytest.raises(FeedError, match="cannot be fed"):
            b.run(x * fixed.astype("float32"), {x: [1], fixed: 3})


def test_results_of_branches_and_loops_may_be_fed_but_not_their_insides(b):
    x = b.input("x", "float32", [])
    chosen = choose(b, x > 0, lambda: x, lambda: -x)
    with b.loop(3, carry=[1.0]) as loop:
        loop.yield_(inside := loop.carried[0] * chosen)
    assert b.run(loop.result(), {chosen: 2}) == 8
    assert b.run(loop.result() + x, {loop.result(): 5, x: 1}) == 6
    with pytest.raises(BuildError, match="outside its loop"):
        b.run(loop.result(), {inside: 1})


def test_a_weight_or_a_state_is_replaced_for_one_run(b):
    w, s = b.param("w", [1.0, 2.0]), b.state("s", 1.0)
    assert_allclose(b.run(w * s, {w: [3, 4], s: 2}), [6, 8])
    assert_allclose(b.run(w * s), [1, 2])
    with pytest.raises(FeedError, match="shape"):
        b.run(w * s, {w: [1]})
