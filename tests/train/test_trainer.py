"""The Trainer and the optimizers."""

import numpy as np
import pytest
from helpers import all_nodes, op_types, run_model, sample
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from trainees import DATA, batch, classifier

from builder import BuildError, FeedError, NonFiniteError, Trainer, losses, nn, optim


def sgd(w, g, kept, t, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False):
    g = g + weight_decay * w
    kept["v"] = g if t == 1 else momentum * kept["v"] + (1 - dampening) * g
    return w - lr * (g + momentum * kept["v"] if nesterov else kept["v"])


def adam(w, g, kept, t, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False):
    g = g + weight_decay * w
    kept["m"] = betas[0] * kept.get("m", 0) + (1 - betas[0]) * g
    kept["v"] = betas[1] * kept.get("v", 0) + (1 - betas[1]) * g * g
    kept["top"] = np.maximum(kept.get("top", 0), kept["v"]) if amsgrad else kept["v"]
    return w - lr * kept["m"] / (1 - betas[0] ** t) / (np.sqrt(kept["top"] / (1 - betas[1] ** t)) + eps)


def rmsprop(w, g, kept, t, lr, alpha=0.99, eps=1e-8, weight_decay=0, momentum=0, centered=False):
    g = g + weight_decay * w
    kept["v"] = alpha * kept.get("v", 0) + (1 - alpha) * g * g
    kept["m"] = alpha * kept.get("m", 0) + (1 - alpha) * g * centered
    kept["b"] = momentum * kept.get("b", 0) + g / (np.sqrt(kept["v"] - kept["m"] ** 2) + eps)
    return w - lr * kept["b"]


def adamw(w, g, kept, t, lr, weight_decay=0.01):
    return adam(w * (1 - lr * weight_decay), g, kept, t, lr)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 3e-6), ("float16", 5e-3)])
@pytest.mark.parametrize(
    ("optimizer", "formula", "options"),
    [
        (optim.SGD, sgd, {}),
        (optim.SGD, sgd, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        (optim.SGD, sgd, {"momentum": 0.5, "nesterov": True}),
        (optim.Adam, adam, {}),
        (optim.Adam, adam, {"betas": (0, 0.5), "eps": 0.1, "weight_decay": 0.2, "amsgrad": True}),
        (optim.AdamW, adamw, {}),
        (optim.RMSprop, rmsprop, {"eps": 0.5}),
        (optim.RMSprop, rmsprop, {"alpha": 0.8, "weight_decay": 0.1, "momentum": 0.5, "centered": True}),
    ],
)
def test_optimizers_follow_their_formulas(b, optimizer, formula, options, dtype, tolerance):
    """Two weights take turns, so each also shows that it rests, moments and all, while its branch does."""
    expected, kept, counts = [sample(5), sample(5, seed=1)], [{}, {}], [0, 0]
    first, second = (b.param(f"w{index}", start, dtype) for index, start in enumerate(expected))
    always = b.param("always", 1.0, dtype)
    with b.if_(b.input("turn", "int64", []) == 0) as cond:
        cond.yield_(first * first)
    with cond.else_():
        cond.yield_(second * second)
    trainer = Trainer(cond.result().sum() + always * always, optimizer(lr=0.1, **options))
    plain, plain_kept = 1.0, {}
    for step, turn in enumerate([0, 0, 1, 0, 1, 1, 1, 0], 1):
        assert_allclose(trainer.step({"turn": turn}), (expected[turn] ** 2).sum() + plain**2, atol=10 * tolerance)
        counts[turn] += 1
        expected[turn] = formula(expected[turn], 2 * expected[turn], kept[turn], counts[turn], 0.1, **options)
        plain = formula(plain, 2 * plain, plain_kept, step, 0.1, **options)
    assert_allclose(np.hstack(list(b.get_weights().values())), np.hstack([*expected, plain]), atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("opset", [13, 18, 21])
def test_the_step_is_one_standard_graph(opset):
    b, _, loss, accuracy = classifier(opset)
    trained = [name for name in b.params if name != "high.bias"]
    trainer = Trainer(loss, optim.SGD(lr=0.1, momentum=0.9), params=trained, metrics={"accuracy": accuracy})
    model, state = trainer.step_model(), trainer.state()
    assert {node.domain for node in all_nodes(model.graph)} == {""}
    assert {value.name for value in model.graph.input} == {*DATA, *state}
    assert [value.name for value in model.graph.output] == ["loss", "metric.accuracy", *(f"next.{n}" for n in state)]
    assert "high.bias" in {tensor.name for tensor in model.graph.initializer}
    for index in range(10):
        results = run_model(model, state | batch(index))
        state = {name: results[f"next.{name}"] for name in state}
        assert_allclose(results["loss"], trainer.step(batch(index)), rtol=1e-4)
        assert results["metric.accuracy"] == trainer.metrics["accuracy"]
    assert 0 < state["optim.low.weight.step"] < state["optim.step"] == 10


@pytest.mark.slow
@pytest.mark.parametrize("opset", [13, 21])
def test_groups_schedules_clipping_and_accumulation_travel_with_the_step(opset):
    schedule = optim.Warmup(2, then=lambda step: optim.Cosine(3)(step) * optim.StepDecay(1, gamma=0.9)(step))
    params = ["*", {"params": "high.*", "lr": 0.2}]
    trainer = Trainer(classifier(opset)[2], optim.SGD(0.1), params, schedule=schedule, clip_norm=0.5, accumulate=2)
    model, state = trainer.step_model(), trainer.state()
    for index in range(9):
        results = run_model(model, state | batch(index))
        state = {name: results[f"next.{name}"] for name in state}
        assert_allclose(results["loss"], trainer.step(batch(index)), rtol=1e-4)
    for name, array in trainer.state().items():
        assert_allclose(state[name], array, atol=1e-5, strict=True)


def test_the_export_keeps_the_users_if_and_nothing_of_training():
    b, logits, loss, _ = classifier()
    trainer = Trainer(loss, optim.Adam(lr=0.05))
    history = trainer.fit(DATA, epochs=25, batch_size=16)
    assert history["loss"][-1] < history["loss"][0] / 2
    model = trainer.export({"logits": logits})
    assert [value.name for value in model.graph.input] == ["ids"]
    assert (op_types(model).count("If"), op_types(model).count("BitShift")) == (1, 0)
    assert_allclose(run_model(model, DATA)["logits"], b.run(logits, DATA), atol=1e-5)


def test_making_a_trainer_leaves_the_builder_alone():
    b, logits, loss, _ = classifier()
    before = list(b.values), b.to_onnx({"y": logits})
    Trainer(loss, optim.Adam())
    assert (list(b.values), b.to_onnx({"y": logits})) == before


def test_a_loaded_state_repeats_the_run():
    trainers = [Trainer(classifier()[2], optim.AdamW(lr=0.01)) for _ in range(2)]
    trainers[0].fit(DATA, epochs=2, batch_size=16)
    trainers[1].load_state(trainers[0].state())
    assert trainers[0].fit(DATA, batch_size=16) == trainers[1].fit(DATA, batch_size=16)
    assert_equal(trainers[0].state(), trainers[1].state())


def test_two_trainers_share_the_weights(b):
    u, v = b.param("gen.u", 1.0), b.param("disc.v", 3.0)
    loss = (u - v) ** 2
    first, second = (Trainer(loss, optim.SGD(lr=0.25), params=params) for params in ([u], "disc.*"))
    assert [first.step({}), second.step({}), first.step({})] == [4, 1, 0.25]
    assert list(first.state()) == ["optim.lr", "optim.step", "gen.u"]
    b.set_weights({"gen.u": 0, "disc.v": 10})
    assert second.step({}) == 100


def test_a_gradient_penalty_trains_through_a_branch(b):
    x, w = b.input("x", "float32", [2]), b.param("w", [1.0, 2.0])
    with b.if_(x[0] > 0) as cond:
        cond.yield_((w * x) ** 2)
    with cond.else_():
        cond.yield_(x)
    trainer = Trainer(b.grad(cond.result(), [x])[0].sum(), optim.SGD(lr=0.125))
    assert [trainer.step({"x": x}) for x in ([-1, 1], [1, 1])] == [2, 10]
    assert_array_equal(b.get_weights()["w"], [0.5, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"label": [0, 1, -1, 0]}, FeedError, "label is out of range"),
        ({"label": [0, 1]}, FeedError, "N is 4"),
        ({"lable": [0]}, FeedError, "Did you mean label"),
        ({"scale": np.nan}, NonFiniteError, "loss is nan.*feed 'scale'"),
        ({"scale": 0}, NonFiniteError, "gradient or update of"),
    ],
)
def test_a_failed_step_changes_nothing(change, error, message):
    b, _, loss, accuracy = classifier()
    trainer = Trainer((loss * b.input("scale", "float32", [])).sqrt(), optim.Adam(), metrics={"accuracy": accuracy})
    trainer.step({**batch(0), "scale": 1})
    before = trainer.state(), dict(trainer.metrics)
    with pytest.raises(error, match=message):
        trainer.step({**batch(1), "scale": 1, **change})
    with pytest.raises(FeedError, match=r"bn\.weight"):
        trainer.load_state({name: array + 1 for name, array in before[0].items()} | {"bn.weight": [0]})
    assert_equal((trainer.state(), trainer.metrics), before)


def test_three_heads_make_one_loss_whose_gradient_is_the_sum(b):
    x, kind = b.input("x", "float32", ["N", 3]), b.input("kind", "int64", ["N"])
    amount, flag = b.input("amount", "float32", ["N", 1]), b.input("flag", "float32", ["N", 1])
    w, heads = sample(3, 4), [sample(4, size, seed=seed) for seed, size in enumerate([1, 1, 3])]
    h = (x @ b.param("w", w, "float32")).tanh()
    z = [h @ b.param(f"head{index}", head, "float32") for index, head in enumerate(heads)]
    loss = losses.mse_loss(z[0], amount) + losses.binary_cross_entropy_with_logits(z[1], flag)
    trainer = Trainer(loss + losses.cross_entropy(z[2], kind), optim.SGD(lr=1))
    feeds = {"x": sample(5, 3), "amount": sample(5, 1), "flag": sample(5, 1, seed=1) > 0, "kind": [0, 2, 1, 1, 0]}
    found = trainer.step(feeds)

    h, hot = np.tanh(feeds["x"] @ w), np.eye(3)[feeds["kind"]]
    error, p, q = h @ heads[0] - feeds["amount"], 1 / (1 + np.exp(-h @ heads[1])), np.exp(h @ heads[2])
    q /= q.sum(1, keepdims=True)
    expected = (error**2).mean() - np.log(np.where(feeds["flag"], p, 1 - p)).mean() - np.log(q[hot == 1]).mean()
    assert_allclose(found, expected, rtol=1e-6)
    sent = [2 * error / 5, (p - feeds["flag"]) / 5, (q - hot) / 5]
    shared = feeds["x"].T @ (sum(g @ head.T for g, head in zip(sent, heads, strict=True)) * (1 - h * h))
    after = [w - shared, *(head - h.T @ g for g, head in zip(sent, heads, strict=True))]
    for array, wanted in zip(b.get_weights().values(), after, strict=True):
        assert_allclose(array, wanted, atol=1e-6)


def test_feeds_as_users_have_them(b):
    x, label = b.input("x", "float32", ["N", 3]), b.input("label", "int64", ["N"])
    trainer = Trainer(losses.cross_entropy(nn.Linear(2)(x), label), optim.SGD(lr=0))
    rows = np.float32([[1, 2, 0.5], [0, -1, 4]])
    expected = trainer.step({"x": rows, "label": np.int64([1, 0])})
    strided = np.repeat(rows, 2, axis=1)[:, ::2]
    for given in (rows.tolist(), rows.astype(">f8"), np.asfortranarray(rows), strided, rows.astype("bfloat16")):
        assert trainer.step({"x": given, "label": np.int32([0, 1])[::-1]}) == expected


def test_groups_have_settings_of_their_own(b):
    weights = [b.param(name, 1.0, "float64") for name in ("body.w", "body.bias", "head.w", "frozen")]
    groups = ["body.*", {"params": "*.bias", "weight_decay": 0}, {"params": [weights[2]], "lr": 0.5, "momentum": 0.5}]
    trainer = Trainer(sum(weights), optim.SGD(lr=0.1, weight_decay=1), params=groups)
    trainer.step({})
    assert_allclose(list(b.get_weights().values()), [0.8, 0.9, 0, 1])
    own = {name: float(array) for name, array in trainer.state().items() if name.startswith("optim.")}
    assert own == {"optim.lr": 0.1, "optim.lr_2": 0.5, "optim.step": 1, "optim.head.w.momentum_buffer": 2}
    trainer.load_state({"optim.lr": 0}, strict=False)
    trainer.step({})
    assert_allclose(list(b.get_weights().values()), [0.8, 0.9, -1, 1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (optim.Warmup(4), [0.25, 0.5, 0.75, 1, 1, 1]),
        (optim.Cosine(3), [1, 0.75, 0.25, 0, 0, 0]),
        (optim.StepDecay(2, gamma=0.5), [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (optim.Warmup(2, then=optim.Cosine(2, final=0.2)), [0.5, 1, 1, 0.6, 0.2, 0.2]),
        (optim.Warmup(0, then=lambda step: 1 / (1 + step)), [1, 1 / 2, 1 / 3, 1 / 4]),
    ],
)
def test_schedules_scale_every_groups_rate(b, schedule, factors, dtype):
    u, v = b.param("u", 0.0, dtype), b.param("v", 0.0, dtype)
    trainer = Trainer(-u - v, optim.SGD(lr=1), params=[u, {"params": v, "lr": 2}], schedule=schedule)
    losses_before = [trainer.step({}) for _ in range(len(factors) + 1)]
    assert_allclose(-np.diff(losses_before) / 3, factors, atol=1e-6)


def experts(b, optimizer, **options):
    """The gradient of `shared`, and of the expert that `turn` picks, is the feed `g`."""
    shared, first, second = (b.param(name, 0.0) for name in ("shared", "first", "second"))
    g = b.input("g", "float32", [2])
    with b.if_(b.input("turn", "int64", []) == 0) as cond:
        cond.yield_(first)
    with cond.else_():
        cond.yield_(second)
    return Trainer(shared * g[0] + cond.result() * g[1], optimizer, **options)


def test_clipping_limits_the_norm_of_all_gradients_together(b):
    trainer = experts(b, optim.SGD(lr=1), clip_norm=1)
    trainer.step({"g": [3, 4], "turn": 0})
    trainer.step({"g": [0.3, 0.4], "turn": 1})
    assert_allclose(list(b.get_weights().values()), [-0.9, -0.8, -0.4], rtol=1e-6)
    with pytest.raises(NonFiniteError, match="norm of the gradients overflows"):
        trainer.step({"g": [1e30, 0], "turn": 0})


def test_accumulation_updates_by_the_mean_and_leaves_idle_weights_alone(b):
    options = {"accumulate": 2, "clip_norm": 5, "schedule": optim.StepDecay(1, gamma=0.5)}
    trainer = experts(b, optim.SGD(lr=1, momentum=0.5), **options)
    for g, turn, expected in [
        ([1, 2], 0, [0, 0, 0]),
        ([3, 4], 1, [-2, -1, -2]),
        ([10, 8], 0, [-2, -1, -2]),
        ([2, 8], 0, [-2 - (1 + 3) / 2, -1 - (0.5 + 4) / 2, -2]),  # the mean, [6, 8], is clipped to [3, 4]
    ]:
        trainer.step({"g": g, "turn": turn})
        assert_allclose(list(b.get_weights().values()), expected, rtol=1e-6)
    assert [trainer.state()[f"optim.{name}"] for name in ("step", "first.step", "second.step")] == [2, 2, 1]


@pytest.mark.parametrize("options", [{"accumulate": 3}, {"clip_norm": 1}])
def test_the_weight_with_the_bad_gradient_is_named_at_once(b, options):
    trainer = Trainer(b.param("good", 1.0) + b.param("bad", 0.0).sqrt(), optim.SGD(), **options)
    before = trainer.state()
    with pytest.raises(NonFiniteError, match="of 'bad'"):
        trainer.step({})
    assert_equal(trainer.state(), before)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda w: Trainer(w, optim.SGD()), r"\.mean\(\)"),
        (lambda w: Trainer(w.argmax(), optim.SGD()), "one float"),
        (lambda w: Trainer(w.floor().sum(), optim.SGD()), "nothing to train"),
        (lambda w: Trainer(w.sum(), optim.SGD), "optim.Adam"),
        (lambda w: Trainer(w.sum(), optim.SGD(), params=["head.*"]), "matches no param"),
        (lambda w: Trainer(w.sum(), optim.SGD(), params=[w * 2]), "matches no param"),
        (lambda w: Trainer(w.sum(), optim.SGD(), updates=[w]), "matches no state"),
        (lambda w: Trainer(w.sum(), optim.SGD(), metrics=[w]), "as a dict"),
        (lambda w: Trainer(w.sum(), optim.SGD(), params=[{"params": w}, {"params": "*"}]), "'w' is in two groups"),
        (lambda w: Trainer(w.sum(), optim.SGD(), params=[{"params": w, "betas": (0, 0)}]), "any of .*momentum"),
        (lambda w: Trainer(w.sum(), optim.SGD(), params=[{"params": w, "lr": -1}]), "lr is -1"),
        (lambda w: Trainer(w.sum(), optim.SGD(), schedule=optim.Cosine), r"optim.Cosine\(1000\)"),
        (lambda w: Trainer(w.sum(), optim.SGD(), schedule=lambda step: [1, 2]), "one number"),
        (lambda w: Trainer(w.sum(), optim.SGD(), clip_norm=0), "clip_norm is 0"),
        (lambda w: Trainer(w.sum(), optim.SGD(), accumulate=0), "accumulate is 0"),
        (lambda w: optim.Cosine(0), "steps is 0"),
        (lambda w: optim.SGD(lr=-1), "lr is -1"),
        (lambda w: optim.SGD(nesterov=True), "momentum"),
        (lambda w: optim.AdamW(betas=(0.9, 1)), "below 1"),
    ],
)
def test_misuse(b, use, message):
    with pytest.raises(BuildError, match=message):
        use(b.param("w", [1.0, 2.0]))


def test_a_chosen_weight_with_no_gradient_is_reported(b):
    w, idle = b.param("w", 1.0), b.param("idle", 1.0)
    with pytest.warns(UserWarning, match=r"\['idle'\]"):
        Trainer(w * w, optim.AdamW(), params=[w, idle]).step({})
    assert b.get_weights()["idle"] == 1


def test_the_optimizers_prefix_is_reserved(b):
    with pytest.raises(BuildError, match=r"Rename \['optim.w'\]"):
        Trainer(b.param("optim.w", 1.0), optim.SGD())


def test_masked_elements_are_refused(b):
    trainer = Trainer((b.param("w", 1.0) * b.input("x", "float32", ["N"])).sum(), optim.SGD(0))
    assert trainer.step({"x": np.ma.array([1, 2], mask=False)}) == 3
    for train in (trainer.step, trainer.fit):
        with pytest.raises(FeedError, match="'x' has masked elements"):
            train({"x": np.ma.array([1, 2], mask=[False, True])})
