"""A step that is not finite names its first cause, and never a NaN or an infinity that does no harm."""

import numpy as np
import pytest
from helpers import choose, here, sample
from models import model_from
from numpy.testing import assert_allclose

from builder import Builder, NonFiniteError, Trainer, losses, nn, optim
from builder._runtime.non_finite import replay


def failure(loss, feeds, optimizer=None, steps=1, **options):
    trainer = Trainer(loss, optimizer or optim.SGD(0.1), **options)
    with pytest.raises(NonFiniteError) as caught:
        trainer.fit([feeds] * steps, progress=False)
    return str(caught.value)


@pytest.fixture
def h(b):
    """Equal to the feed "x", and trainable."""
    return b.input("x", "float32", ["N"]) * b.param("w", 1.0)


@pytest.mark.parametrize(
    ("function", "x", "cause", "advice"),
    [
        (lambda h: h.log(), -2, "Log at {} made a NaN from -2.", "above 0"),
        (lambda h: h.log(), 0, "Log at {} made an infinity from 0.", "log_softmax"),
        (lambda h: h.sqrt().log(), -1, "Sqrt at {} made a NaN", "above 0"),
        (lambda h: 3 / h, 0, "Div at {} made an infinity from 3 and 0.", "divisor"),
        (lambda h: h**0.5, -1, "Pow at {} made a NaN from -1 and 0.5.", "base above 0"),
        (lambda h: h.exp() / h.exp().sum(), 100, "Exp at {} made an infinity from 100.", "logsumexp"),
        (lambda h: h * h, 1e30, "Mul at {} made an infinity", "The feed 'x' reaches 1e+30"),
        (lambda h: h.astype("float16") ** 2, 300, "at {} made an infinity", "float32"),
        (lambda h: h.sqrt().exp(), 0, "The gradient of Sqrt at {} made an infinity.", "slope"),
        (lambda h: h.exp() + h**0.3, 0, "The gradient of Pow at {} made an infinity.", "slope"),
    ],
)
def test_the_op_and_its_line_are_named(h, function, x, cause, advice):
    message = failure(function(h).sum(), {"x": [1, x]})
    assert cause.format(f"test_non_finite.py:{function.__code__.co_firstlineno}") in message
    assert advice in message
    assert "learning rate" not in message


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_feed_or_a_weight_that_held_one_is_named(b, h, bad):
    loss = (h * b.param("v", [1.0, 1.0])).sum()
    assert "The feed 'x' holds" in failure(loss, {"x": [1, bad]})
    b.set_weights({"w": 1, "v": [1, bad]})
    assert "The weight 'v' holds" in failure(loss, {"x": [1, 1]})


def test_a_feed_whose_gaps_are_masked_is_not_blamed(b, h):
    target = b.input("target", "float32", ["N"])
    loss = (h.log() - b.where(target == target, target, 0)).sum()
    assert f"Log at {here(-1)}" in failure(loss, {"x": [1, -1], "target": [np.nan, 1]})


def test_only_a_run_that_diverges_is_told_to_lower_the_learning_rate(h):
    assert "lower the learning rate" in failure((h * h).sum(), {"x": [3]}, optim.SGD(10), steps=50)


def test_the_update_is_named(h):
    assert "update (Mul) made an infinity" in failure(h.sum(), {"x": [1e10]}, optim.SGD(1e30))
    assert "eps" in failure(h.sum(), {"x": [0]}, optim.Adam(eps=0))


@pytest.mark.parametrize("kind", ["constant", "feed", "computed"])
def test_a_mask_is_not_blamed(b, h, kind):
    masks = {
        "constant": lambda: b.constant([0, -np.inf, 0]),
        "feed": lambda: b.input("mask", "float32", [3]),
        "computed": lambda: b.constant([1.0, 0, 1]).log(),
    }
    mask = masks[kind]()
    scores = h.sqrt()
    loss = (scores + mask).softmax(0)[0]
    feeds = {"x": [1, 1, -1]} | ({"mask": [0, -np.inf, 0]} if kind == "feed" else {})
    assert f"Sqrt at {here(-3)}" in failure(loss, feeds)


def test_a_row_that_is_all_masked_is_blamed(b, h):
    masked = b.where(h > 0, h, -np.inf)
    message = failure(masked.softmax(0)[0], {"x": [-1, -1]})
    assert f"Softmax at {here(-1)} made a NaN from the infinity of a constant at {here(-2)}" in message


def test_nans_of_two_causes_in_one_tensor_are_told_apart(b, h):
    harmless = h.log()
    harmful = (3 - h).sqrt()
    both = (harmless + harmful).reshape(1, -1).T
    assert f"Sqrt at {here(-2)}" in failure(b.where(h > 0, both[:, 0], 0).sum(), {"x": [-1, 4]})
    assert f"Log at {here(-4)}" in failure(both[0].sum(), {"x": [-1, 4]})


def test_a_discarded_nan_that_reaches_the_gradient_is_explained(b, h):
    message = failure(b.where(h > 0, h.sqrt(), 0).sum(), {"x": [1, -1]})
    assert f"Sqrt at {here(-1)} made a NaN" in message
    assert "guard the op's input" in message


def test_branches(b, h):
    with b.if_(h.sum() > 0) as cond:
        cond.yield_(h.sqrt())
    with cond.else_():
        cond.yield_(h.log())
    loss = cond.result().sum()
    assert f"Log at {here(-2)}" in failure(loss, {"x": [1, -2]})
    assert f". Sqrt at {here(-5)}" in failure(loss, {"x": [-1, 2]})
    assert f"gradient of Sqrt at {here(-6)}" in failure(loss, {"x": [0, 2]})


@pytest.mark.parametrize("kind", ["count", "while", "scan"])
def test_loops(b, h, kind):
    loops = {
        "count": lambda: b.loop(4, carry=[h]),
        "while": lambda: b.loop(while_=h.sum() > -9, carry=[h]),
        "scan": lambda: b.scan(b.constant([0, 1, 2, 3]), carry=[h]),
    }
    with loops[kind]() as loop:
        (x,) = loop.carried
        root = choose(b, x.sum() < 50, lambda: x.sqrt(), lambda: x)
        loop.yield_(x - 1, collect=[root], **({"while_": loop.index < 3} if kind == "while" else {}))
    loss = loop.results()[1].sum()
    assert f"Sqrt at {here(-3)} (in iteration 2) made a NaN from -0.5" in failure(loss, {"x": [1.5]})
    assert f"gradient of Sqrt at {here(-4)} made an infinity" in failure(loss, {"x": [3]})


def test_a_loop_that_never_runs_or_grows_its_value(b, h):
    with b.loop(b.input("n", "int64", []), carry=[h], shapes=[[None]]) as loop:
        loop.yield_(b.op.Concat(loop.carried[0], h * 2, axis=0), collect=[h.sum()])
    loss = loop.results()[0].sqrt().sum() + loop.results()[1].sum()
    for n in (0, 2):
        assert f"gradient of Sqrt at {here(-2)}" in failure(loss, {"x": [0], "n": n})


def test_a_layer_is_named_by_the_op_that_it_stands_for(b):
    x = b.input("x", "float32", ["N", 4, 8, 8])
    y = nn.Conv(4, 3, padding=1, name="first")(x)
    b.set_weights({"first.weight": np.ones((4, 4, 3, 3))}, strict=False)
    assert f"Conv at {here(-2)} (in 'first') made" in failure(y.mean(), {"x": np.full((2, 4, 8, 8), 1e38)})


def test_a_mean_of_no_rows(b, h):
    assert f"at {here()}" in failure((h.sum() / h.shape[0]), {"x": []})


def test_an_imported_node_is_named():
    model = model_from(
        "g (float[2] x) => (float[2] y) {h = Mul(x, w) [logarithm] y = Log(h)}", 11, w=np.float32([1, 2])
    )
    assert "Log at the node 'logarithm'" in failure(Builder.from_onnx(model).outputs["y"].sum(), {"x": [1, -1]})


def test_a_custom_rule_is_named(b, h):
    y = b.custom_gradient(h, [h], lambda g: [g / h])
    assert f"Div at {here(-1)}" in failure(y.sum(), {"x": [0]})


def test_the_replay_draws_the_same_numbers_as_the_step(b):
    x, label = b.input("x", "float32", ["N", 5, 4]), b.input("label", "int64", ["N"])
    h = nn.Dropout(0.5)(nn.LayerNorm()(nn.MultiheadAttention(2, batch_first=True)(x)[0]))
    trainer = Trainer(losses.cross_entropy(nn.Linear(3)(nn.GRU(4, batch_first=True)(h)[0][:, -1]), label), optim.Adam())
    arrays = {"x": sample(2, 5, 4, dtype="float32"), "label": np.array([0, 2])}
    name = next(iter(b.params))
    replayed = replay.Replay(trainer._step.after[name], (arrays | trainer.state()).__getitem__)
    result = replayed.run().data
    trainer.step(arrays)
    assert_allclose(result, b.get_weights()[name], atol=1e-5)
    assert not [value for value in replayed._held if value._node]


def test_under_vmap(b, h):
    y = b.vmap(lambda row: choose(b, row > 0, lambda: row.sqrt(), lambda: (-row).log()))(h)
    assert f"Log at {here(-1)} made an infinity" in failure(y.sum(), {"x": [1, -1, 0]})


def test_a_label_of_a_masked_class(b, h):
    logits = b.where(h > 0, h, -np.inf)[None]
    assert f"constant at {here(-1)}" in failure(losses.cross_entropy(logits, b.constant([0])), {"x": [-1, 1]})


def test_bfloat16(h):
    assert f"Log at {here()}" in failure(h.astype("bfloat16").log().astype("float32").sum(), {"x": [1, -1]})


def test_an_op_that_is_undefined_is_no_overflow(b, h):
    (y,) = b.custom_op("com.microsoft", "Inverse", [np.zeros((2, 2), "float32")], outputs=[("float32", [2, 2])])
    assert "check that the op is defined" in failure((h * y).sum(), {"x": [1]})
