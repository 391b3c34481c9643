"""A typical user's program. It passes strict mypy against the installed package, and it runs.

Under strict mypy an unused `type: ignore` is an error, so the last lines show that mistakes are caught, and that mypy
did not skip the program's end as unreachable.
"""

import math
from pathlib import Path
from typing import Any, assert_type

import numpy as np
import onnx
from numpy.typing import NDArray

import builder
import verify
from builder import Builder, Conditional, Dim, History, Loop, Node, Profile, Summary, Trainer, Value, losses, nn, optim
from builder.testing import check_gradients

b = Builder(seed=1)
x = b.input("x", "float32", ["N", 1, 8, 8])
label = b.input("label", "int64", ["N"])

# Operators, methods and ops
assert_type(2 * x + x / 3 - np.ones(8, "float32") ** 2, Value)
assert_type(-x @ x, Value)
assert_type(np.eye(8, dtype=np.float32) @ x, Value)
assert_type(np.ones(8, np.float32) * x, Value)
assert_type((x == 0) | ~(x > 1), Value)
assert_type(x != 0, Value)
assert_type(abs(x[:, 0]).sqrt().relu().sum(1, keepdims=True).T, Value)
assert_type(b.where(x > 0, x, 0.0), Value)
assert_type(b.op.Relu(x), Value)
assert_type(b.op.Concat(x, x, axis=1), Value)
assert_type(b.op.MaxPool(x, kernel_shape=[2, 2]), Value)
assert_type(b.op.MaxPool(x, kernel_shape=[2, 2], outputs=2), tuple[Value, ...])
assert_type(b.op.TopK(x, [2]), tuple[Value, ...])

# Shapes. The Any lets a size be used as the int that it may be.
assert_type(x.shape, tuple[int | Dim | Any, ...])
assert_type(x.shape[0] * 2, int | Dim | Any)
assert_type(x.size, int | Dim)
batch, channels, height, width = x.shape
assert_type(x.reshape(x.shape[0], -1), Value)
assert_type(x.reshape(batch * channels, math.prod(x.shape[2:])), Value)
assert_type(x.sum() / batch * width**-0.5 / math.sqrt(height), Value)
assert_type(b.param("offset", np.zeros(x.shape[1:]), "float32"), Value)
assert_type(b.param("w", np.random.default_rng(0).normal(0, width**-0.5 / height, (width, 4))), Value)
assert_type(b.input("mask", "bool", x.shape), Value)
assert_type([x[:, :, row] for row in range(height)], list[Value])
assert isinstance(batch, Dim)
assert_type(batch // 2 + 1, int | Dim)
assert_type(batch > 1, Value)

# Layers
conv, norm = nn.Conv(4, 3, padding="same"), nn.BatchNorm()
h = nn.Dropout(0.1)(norm(conv(x)).max_pool([2, 2], strides=[2, 2]).flatten())
layer = nn.Linear(h.shape[-1])
h = h + layer(h)
assert_type(h @ layer.weight.T + layer.bias, Value)
assert_type(layer.weight.T, Value)
assert_type(norm.running_mean.mean(), Value | Any)
network = nn.Sequential(nn.LayerNorm(), nn.Linear(8), Value.tanh, lambda y: y * 2)
h = network(h)
assert_type(network[1].parameters(), list[Value] | Any)
sequence = x.reshape(-1, height, width)
assert_type(nn.LSTM(4, batch_first=True)(sequence), tuple[Value, tuple[Value, Value]])
assert_type(nn.MultiheadAttention(2, batch_first=True)(sequence, is_causal=True), tuple[Value, Value])

# Conditionals and loops
with b.if_(x.mean() > 0.5) as cond:
    cond.yield_(nn.Linear(2, name="bright")(h))
with cond.elif_(lambda: x.shape[0] == 1):
    cond.yield_(h[:, :2])
with cond.elif_(x.shape[0] > 100):
    cond.yield_(h[:, 2:4])
with cond.else_():
    cond.yield_(nn.Linear(2, name="dark")(h))
assert_type(cond, Conditional)
logits = assert_type(cond.result(), Value)
assert logits.shape == ("N", 2)

with b.loop(x.shape[0], carry=[0.0]) as loop:
    loop.yield_(loop.carried[0] + x[loop.index].sum())
with b.scan(sequence, axis=1) as scan:
    scan.yield_(collect=[scan.slices[0].exp()])
assert_type(loop, Loop)
assert_type(scan.results(), tuple[Value, ...])

# Running and training
data = {"x": np.random.default_rng(0).random((8, 1, 8, 8)), "label": np.arange(8) % 2}
assert_type(b.run(logits, data), NDArray[Any])
assert_type(b.run({"total": loop.result()}, data), dict[str, NDArray[Any]])
loss = losses.cross_entropy(logits, label)
assert_type(b.grad(loss, layer.parameters()), list[Value])
trainer = Trainer(
    loss,
    optim.AdamW(1e-2, betas=(0.9, 0.99)),
    metrics={"accuracy": (logits.argmax(1) == label).mean()},
    schedule=optim.Warmup(2, then=optim.Cosine(10, final=0.1)),
)
assert_type(trainer.step(data), float)
history = assert_type(trainer.fit(data, epochs=1, batch_size=4, progress=False), History)
assert_type(history["loss"][-1], float)
assert_type(trainer.predict(logits, data), NDArray[Any])
assert_type(trainer.profile(data, runs=1), Profile)

# Models
model = assert_type(trainer.export({"logits": logits}), onnx.ModelProto)
b.save(Path("model.onnx"), {"logits": logits})
assert_type(builder.convert(builder.simplify(model), 17), onnx.ModelProto)
assert_type(builder.summary("model.onnx"), Summary)
assert_type(Builder.from_onnx(model).nodes(), list[Node])
assert_type(verify.check(model)[:1], list[verify.Finding])


def check(y: Value) -> None:
    check_gradients(y, [x], data, samples=2)


def mistakes() -> None:
    b.op.Relu(x, alpha=0.1)  # type: ignore[call-arg]
    x.shape.rank  # type: ignore[attr-defined]  # noqa: B018
    x.shape[0].upper()  # type: ignore[union-attr]
    layer.weight.numpy()  # type: ignore[attr-defined]
    layer.bias.numpy()  # type: ignore[union-attr]
    b.run(x, [x])  # type: ignore[call-overload]
    nn.Linear(2.5)  # type: ignore[arg-type]
    optim.Cosine(10, 0.1)  # type: ignore[call-arg]
