"""Steps a second, as a multiple of PyTorch's fastest mode. A word, such as lstm, picks the workloads."""

import platform
import statistics
import sys
from importlib.metadata import version

import exported
import numpy as np
import ours
import theirs
import torch
from batches import EXPORTED, EXPORTERS, SHAPES, THREADS, batch, picked
from timing import interleaved, milliseconds, ratio

PRODUCTS = "MatMul", "Gemm", "Conv", "LSTM", "GRU"  # parts of the names of onnxruntime's kernels


def pytorch_modes(name, weights):
    torch.compiler.reset()
    is_image = len(SHAPES[name]) == 4
    modes = {"eager": theirs.build(name, weights)}
    if is_image:
        modes["channels_last"] = theirs.build(name, weights, channels_last=True)
    if name not in ("LSTM", "GRU"):  # which torch.compile leaves as they are
        modes["compiled"] = theirs.build(name, weights, compiled=True, channels_last=is_image)
    return modes


def share_of_products(trainer, feeds):
    seconds = trainer.profile(feeds, runs=3).by_op
    return sum(spent for op, spent in seconds.items() if any(part in op for part in PRODUCTS)) / sum(seconds.values())


def compare(name):
    """Prints a row for each exporter, and returns its ratios by default and with compile=True."""
    exporters, trainers = EXPORTERS if name in EXPORTED else [None], {}
    for exporter in exporters:
        if exporter:
            exported.export(name, exporter)
        for compiles in (False, True):
            b, trainers[exporter, compiles] = ours.build(name, exporter, compile=compiles)
    modes, batches = pytorch_modes(name, b.get_weights()), [batch(name, seed) for seed in range(16)]
    steps = {key: trainer.step for key, trainer in trainers.items()} | modes
    losses = {key: [step(feeds) for feeds in batches[:2] * 2] for key, step in steps.items()}
    for key in steps:
        np.testing.assert_allclose(losses[key], losses["eager"], rtol=2e-3, err_msg=f"{name}, {key}")

    rounds = interleaved(steps, batches)
    ms = {key: milliseconds(rounds, key) for key in steps}
    fastest, ratios = min(modes, key=ms.get), {}
    for exporter in exporters:
        title, keys = f"{name} ({exporter})" if exporter else name, [(exporter, False), (exporter, True)]
        cells = [title, f"{ms[fastest]:.3g}, {fastest}"]
        for key in keys:
            cells += [ratio(rounds, fastest, key), f"{share_of_products(trainers[key], batches[0]):.0%}"]
        print(f"| {' | '.join(cells)} |", flush=True)
        ratios[title] = [statistics.median(times[fastest] / times[key] for times in rounds) for key in keys]
    return ratios


names = picked(sys.argv[1:])
cpu = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
print(f"{cpu} ({torch.backends.cpu.get_cpu_capability()}), {THREADS} threads, Python {platform.python_version()}")
print(", ".join(f"{package} {version(package)}" for package in ("onnx", "onnxruntime", "torch", "transformers")))
print("\n| Workload | PyTorch's fastest, ms | Ours | In products | With `compile=True` | In products |")
print("|---" * 6 + "|")
columns = list(zip(*(row for name in names for row in compare(name).values()), strict=True))
for title, summary in (("Geometric mean", statistics.geometric_mean), ("Worst", min)):
    print(f"| {title} | | {summary(columns[0]):.2f} | | {summary(columns[1]):.2f} | |")
