"""The CPU time of `b.vmap` on one thread: a branch for each row against `b.where`, and an MLP against a batched one."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import onnxruntime

from builder import Builder, Trainer, Value, nn, optim

ROWS, FEATURES, HIDDEN = 1024, 256, 1024
ROUNDS, SECONDS = 9, 0.1
Model = Callable[[Builder, nn.Module, Value], Value]


def selected(b: Builder, net: nn.Module, x: Value) -> Value:
    return b.where(x[:, :1] > 0, net(x), x)


def split(b: Builder, net: nn.Module, x: Value) -> Value:
    def row(features: Value) -> Value:
        with b.if_(features[0] > 0) as cond:
            cond.yield_(net(features))
        with cond.else_():
            cond.yield_(features)
        return cond.result()

    return b.vmap(row)(x)


def batched(b: Builder, net: nn.Module, x: Value) -> Value:
    return net(x)


def mapped(b: Builder, net: nn.Module, x: Value) -> Value:
    return b.vmap(net)(x)


def tasks(model: Model) -> dict[str, Callable[[], object]]:
    b = Builder()
    x = b.input("x", "float32", ["N", FEATURES])
    net = nn.Sequential(nn.Linear(HIDDEN), Value.relu, nn.Linear(HIDDEN), Value.relu, nn.Linear(FEATURES))
    y = model(b, net, x)
    loss = (y * y).mean()
    data = np.random.default_rng(0).standard_normal((ROWS, FEATURES), "float32")
    data[:, 0] = np.where(np.arange(ROWS) % 10 == 0, 1, -1)  # a tenth of the rows take the expensive branch

    def exported(*values: Value) -> Callable[[], object]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        proto = b.to_onnx({f"y{index}": value for index, value in enumerate(values)})
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
        return lambda: session.run(None, {"x": data})

    forward, gradients = exported(y), exported(*b.grad(loss, [x, *b.params.values()]))
    trainer = Trainer(loss, optim.SGD(lr=1e-3), threads=1)
    return {"forward": forward, "gradients": gradients, "training step": lambda: trainer.step({"x": data})}


def cpu_seconds(task: Callable[[], object]) -> float:
    task()
    runs, start = 0, time.process_time()
    while (spent := time.process_time() - start) < SECONDS:
        task()
        runs += 1
    return spent / runs


def compare(above: Model, below: Model, target: str) -> None:
    print(f"\n{'':14} {above.__name__ + ' ms':>12} {below.__name__ + ' ms':>12}  ratio ({target})")
    for (name, first), second in zip(tasks(above).items(), tasks(below).values(), strict=True):
        rounds = [(cpu_seconds(first), cpu_seconds(second)) for _ in range(ROUNDS)]
        times = [1e3 * statistics.median(column) for column in zip(*rounds, strict=True)]
        print(f"{name:14} {times[0]:12.2f} {times[1]:12.2f}  {statistics.median(a / b for a, b in rounds):.2f}")


if __name__ == "__main__":
    compare(selected, split, "at least 3")
    compare(mapped, batched, "at most 1.2")
