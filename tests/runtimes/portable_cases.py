"""Small models, and the comparison of their steps and exports on another runtime with the trainer's own results."""

from functools import cache

import numpy as np
from attrs import frozen
from numpy.testing import assert_allclose
from other_runtimes import load

from builder import Builder, Trainer, losses, nn, optim

ROWS, STEPS = 4, 4
IMAGE, SEQUENCE, VECTOR = (2, 6, 6), (5, 3), (6,)
CASES = {}


def case(*shape, dtype="float32", loss=losses.cross_entropy, **options):
    """Registers a function from a batch to features. A Linear makes three logits of them."""

    def register(function):
        CASES[function.__name__] = function, shape, dtype, loss, options
        return function

    return register


@case(*VECTOR)
def dropout(b, x):
    return nn.Dropout(0.25)(nn.Linear(32)(x).relu())


@case(*IMAGE)
def cnn(b, x):
    h = nn.MaxPool(2)(nn.BatchNorm()(nn.Conv(4, 3, padding=1, bias=False)(x)).relu())
    return nn.ChannelDropout(0.25)(nn.Conv(4, 3, padding=1)(h).relu())


@case(1, 8, 8)
def digits(b, x):
    h = nn.BatchNorm()(nn.Conv(16, 3, padding=1)(x)).relu()
    h = nn.Dropout(0.1)(nn.MaxPool(2)(h).flatten(1))
    with b.if_(x.mean() > 0.35) as cond:
        cond.yield_(nn.Linear(10, name="bright")(h))
    with cond.else_():
        cond.yield_(nn.Linear(10, name="dark")(h))
    return cond.result()


@case(*VECTOR)
def nested_branches(b, x):
    h = nn.Linear(4)(x)
    with b.if_(x.mean() > 0.35) as outer:
        with b.if_(x[0, 0] > 0.5) as inner:
            inner.yield_(nn.Linear(4)(nn.Linear(5)(h).tanh()).tanh())
        with inner.else_():
            inner.yield_(h * h)
        outer.yield_(inner.result().sigmoid())
    with outer.else_():
        outer.yield_(nn.Dropout(0.2)(nn.Linear(4)(h).tanh()))
    return outer.result()


@case(2, 9, 8)
def convolutions(b, x):
    h = nn.Conv(4, 3, stride=2, padding=1)(x).tanh()
    h = nn.Conv(4, 3, padding=2, dilation=2, groups=4)(h).tanh()
    return nn.Conv(2, (1, 2), groups=2)(nn.ConvTranspose(4, 3, stride=2)(h).tanh())


@case(2, 11)
def signals(b, x):
    return nn.MaxPool(3, 2)(nn.Conv(3, 3, stride=2)(nn.Conv(3, 2)(x).tanh()))


@case(2, 7, 7)
def pools(b, x):
    h = nn.Conv(3, 1)(x)
    pooled = nn.MaxPool(3, 2, 1), nn.AvgPool(3, 2, 1), nn.AvgPool(2), nn.AdaptiveAvgPool(2), nn.AdaptiveMaxPool(1)
    return b.op.Concat(*(pool(h).flatten(1) for pool in pooled), axis=1)


@case(*IMAGE)
def norms(b, x):
    h = nn.GroupNorm(2)(nn.Conv(4, 1)(x)).tanh()
    return nn.RMSNorm()(nn.LayerNorm()(nn.InstanceNorm()(h)).tanh())


@case(2, 3, 3)
def upsampling(b, x):
    h = nn.Upsample(scale_factor=2)(nn.PixelShuffle(2)(nn.Conv(8, 1)(x)))
    return nn.Upsample(scale_factor=2, mode="bilinear")(h) / 8


@case(*VECTOR)
def activations(b, x):
    layers = nn.ELU, nn.GELU, nn.Hardswish, nn.LeakyReLU, nn.Mish, nn.PReLU, nn.ReLU6, nn.SiLU, nn.Softplus
    h = nn.Linear(4)(x * 4)
    return b.op.Concat(*(layer()(h) for layer in layers), axis=1)


@case(*VECTOR)
def indexing(b, x):
    h = nn.Linear(6)(x)
    return b.op.Concat(h[:, ::-1], h[:, [-1, 0, 0]], h.topk(2)[0], h.cumsum(1), h.pad([2, 0], axes=[1]), axis=1)


@case(5, dtype="int64")
def transformer(b, x):
    h = nn.Embedding(11, 8)(x)
    h = h + nn.MultiheadAttention(2, dropout=0.2, batch_first=True)(nn.LayerNorm()(h), is_causal=True)[0]
    return (h + nn.Linear(8)(nn.Linear(16)(nn.LayerNorm()(h)).gelu())).mean(1)


@case(*SEQUENCE)
def rnn(b, x):
    return nn.RNN(4, batch_first=True)(x)[0][:, -1]


@case(*SEQUENCE)
def gru(b, x):
    return nn.GRU(4, batch_first=True)(x)[0][:, -1]


@case(*SEQUENCE)
def lstm(b, x):
    return nn.LSTM(4, batch_first=True, bidirectional=True)(nn.Linear(3)(x))[0]


@case(*SEQUENCE)
def scan(b, x):
    cell, context = nn.Linear(4), nn.Linear(4)(x.mean(1))
    with b.scan(x, carry=[context], axis=1) as loop:
        h = cell(b.op.Concat(loop.slices[0], loop.carried[0], axis=1)).tanh() * context
        loop.yield_(h, collect=[h])
    last, every = loop.results()
    return last + every.mean(1)


@case(*VECTOR)
def loop(b, x):
    cell, drop = nn.Linear(6), nn.Dropout(0.2)
    with b.loop(3, carry=[x]) as loop:
        h = drop(cell(loop.carried[0]).tanh())
        loop.yield_(h, collect=[h, h.mean()])
    last, every, means = loop.results()
    return last + every.mean(0) * (1 + 0 * means.sum())


@case(*VECTOR)
def branch_for_each_row(b, x):
    def expert(row):
        with b.if_(row[0] > 0.5) as cond:
            cond.yield_(nn.Linear(4)(row).tanh())
        with cond.else_():
            cond.yield_(nn.Linear(4)(row * row))
        return cond.result()

    return b.vmap(expert)(x)


def _many_losses(logits, label):
    target = (label.unsqueeze(1) == np.arange(3)).astype("float32")
    by_target = losses.binary_cross_entropy_with_logits, losses.huber_loss, losses.l1_loss, losses.smooth_l1_loss
    return (
        sum(loss(logits, target) for loss in by_target)
        + losses.cross_entropy(logits, label, label_smoothing=0.1, ignore_index=1, reduction="sum")
        + losses.nll_loss(logits.log_softmax(1), label)
        + losses.kl_div(logits.log_softmax(1), target, reduction="batchmean")
    )


@case(*VECTOR, loss=_many_losses)
def many_losses(b, x):
    return x


def _ctc(logits, label):
    frames = (logits.unsqueeze(0) * np.arange(1, 6, dtype="float32")[:, None, None]).log_softmax(2)
    targets = (label.unsqueeze(1) + np.array([0, 2])) // 3 + 1
    return losses.ctc_loss(frames, targets, label + 3, label // 2 + 1)


@case(*VECTOR, loss=_ctc)
def ctc(b, x):
    return x


@case(*VECTOR, ema=0.9, clip_norm=0.5, schedule=optim.Cosine(8))
def averaging(b, x):
    return nn.BatchNorm()(nn.Linear(4, bias=False)(x))


@case(*VECTOR, accumulate=2)
def accumulation(b, x):
    return nn.Linear(4)(x).tanh()


@frozen
class Run:
    """What a trainer gave: `states` has one more entry than `batches`, and `logits` are those after training."""

    step: object
    export: object
    batches: list
    losses: list
    states: list
    logits: list


@cache
def train(name, batch, opset=None):
    function, shape, dtype, loss, options = CASES[name]
    b, rng = Builder(), np.random.default_rng(0)
    x, label = b.input("x", dtype, [batch, *shape]), b.input("label", "int64", [batch])
    logits = nn.Linear(3)(function(b, x).flatten(1))
    # A large eps, or Adam would magnify the rounding errors of zero gradients.
    trainer = Trainer(loss(logits, label), optim.AdamW(lr=1e-2, eps=1e-3), threads=1, **options)
    step, batches, values, states = trainer.step_model(opset), [], [], [trainer.state()]
    for index in range(STEPS):
        rows = ROWS if batch == ROWS else ROWS - index // 2
        scale = 11 if dtype == "int64" else 1 if index % 2 else 0.4  # so that conditions take each branch
        batches.append({"x": (rng.random((rows, *shape)) * scale).astype(dtype), "label": rng.integers(0, 3, rows)})
        values.append(trainer.step(batches[-1]))
        states.append(trainer.state())
    predictions = [trainer.predict(logits, {"x": feeds["x"]}, ROWS) for feeds in batches]
    return Run(step, trainer.export({"logits": logits}, opset), batches, values, states, predictions)


def check_step(runtime, run):
    step, state = load(runtime, run.step), run.states[0]
    for feeds, loss, expected in zip(run.batches, run.losses, run.states[1:], strict=True):
        results = step(feeds | state)
        state = {name: results[f"next.{name}"] for name in state}
        assert_allclose(results["loss"], np.float32(loss), rtol=1e-4, strict=True, err_msg="loss")
        for name, array in expected.items():
            tolerances = (1e-3, 2e-5) if array.dtype.kind == "f" else (0, 0)
            assert_allclose(state[name], array, *tolerances, strict=True, err_msg=name)


def check_export(runtime, run):
    predict = load(runtime, run.export)
    for feeds, logits in zip(run.batches, run.logits, strict=True):
        assert_allclose(predict(feeds)["logits"], logits, 1e-4, 1e-5, strict=True)
