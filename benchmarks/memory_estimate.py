"""The peak memory that `summary` estimates, against that of onnxruntime in a fresh process. Linux only.

Measured is the growth of the process's peak resident size in its first run, plus the feeds and the weights.
"""

import multiprocessing
import os
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from builder import Builder, Trainer, losses, nn, optim, summary
from builder._onnx.convert import write

MIB = 2**20


def mlp(b):
    h = b.input("x", "float32", ["N", 784])
    for _ in range(4):
        h = nn.Linear(1024)(h).relu()
    return nn.Linear(10)(h), (2048, 784)


def cnn(b):
    h = b.input("x", "float32", ["N", 3, 32, 32])
    for channels in (32, 64, 128):
        h = nn.BatchNorm()(nn.Conv(channels, 3, padding=1)(h)).relu().max_pool([2, 2], strides=[2, 2])
    return nn.Linear(10)(h.flatten()), (64, 3, 32, 32)


def attention(b):
    h = b.input("x", "float32", ["N", 256, 128])
    for _ in range(3):
        h = nn.LayerNorm()(h + nn.MultiheadAttention(4, batch_first=True)(h)[0])
    return nn.Linear(10)(h.mean(1)), (16, 256, 128)


def experts(b):
    x = b.input("x", "float32", ["N", 256])
    with b.if_(x.mean() > 0) as cond:
        cond.yield_(nn.Linear(10)(nn.Linear(4096)(x).tanh()))
    with cond.else_():
        cond.yield_(nn.Linear(10)(nn.Linear(4096)(x).tanh()))
    return cond.result(), (2048, 256)


def status(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def growth(model, feeds, plain):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if plain:  # what the estimate describes: the nodes as written, in their order, each with its own memory
        options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    session = onnxruntime.InferenceSession(model, options)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
    before = status("VmRSS")
    session.run(None, feeds)
    return status("VmHWM") - before


def untuned_step(trainer):
    """The graph that `summary` describes. `step_model()` has other forms of the convolutions."""
    step = trainer._step
    outputs = {"loss": step.loss} | {f"next.{name}": value for name, value in step.after.items()}
    return write(step.graph, outputs, step.graph.opset, {}, list(step.before.values())).model


def measured(model, feeds, plain):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        grown = pool.apply(growth, (model.SerializeToString(), feeds, plain))
    stored = map(onnx.numpy_helper.to_array, model.graph.initializer)
    return grown + sum(array.nbytes for array in (*feeds.values(), *stored))


def main():
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors leave the resident size
    print(f"{'':<22}{'estimate, MiB':>14}{'plain / estimate':>18}{'default / estimate':>20}")
    for build in (mlp, cnn, attention, experts):
        b = Builder()
        logits, shape = build(b)
        trainer = Trainer(losses.cross_entropy(logits, b.input("label", "int64", ["N"])), optim.Adam())
        x, label = {"x": np.ones(shape, np.float32)}, {"label": np.zeros(shape[0], np.int64)}
        cases = {
            "inference": (logits, b.to_onnx({"logits": logits}), x),
            "step": (trainer, untuned_step(trainer), x | label | trainer.state()),
        }
        for name, (subject, model, feeds) in cases.items():
            estimate = summary(subject, {"x": shape}).peak_bytes
            plain, default = (measured(model, feeds, plain) / estimate for plain in (True, False))
            print(
                f"{build.__name__ + ', ' + name:<22}{estimate / MIB:>14.1f}{plain:>18.2f}{default:>20.2f}", flush=True
            )


if __name__ == "__main__":
    main()
