"""What both libraries are given."""

from pathlib import Path

import numpy as np

THREADS, LR = 2, 1e-4
SHAPES = {
    "small MLP": (32, 64),
    "MLP": (128, 784),
    "CNN": (64, 1, 28, 28),
    "transformer": (16, 64),
    "ResNet-18": (32, 3, 32, 32),
    "MiniLM": (16, 64),
}
EXPORTED = {
    "encoder": (16, 64, 128),
    "GPT with LoRA": (8, 64),
    "LSTM": (32, 50, 64),
    "GRU": (32, 50, 64),
    "MobileNet": (16, 3, 64, 64),
    "U-Net": (4, 3, 160, 160),
    "1-D CNN": (32, 8, 512),
}
SHAPES |= EXPORTED
EXPORTERS = ["dynamo", "TorchScript"]
FILES = Path(__file__).parents[2] / "build/benchmarks"


def picked(words, names=SHAPES):
    """The workloads that have one of the words in their name, or all of `names` if there is no word."""
    found = [name for name in SHAPES if any(word.lower() in name.lower().split() for word in words)]
    if words and not found:
        raise SystemExit(f"No workload has such a word in its name. They are: {', '.join(SHAPES)}.")
    return found or list(names)


def file_of(name, exporter):
    return FILES / f"{name} ({exporter}).onnx"


def batch(name, seed=0):
    rng, shape = np.random.default_rng(seed), SHAPES[name]
    if name == "MiniLM":
        mask = np.arange(shape[1]) < rng.integers(48, 65, (shape[0], 1))
        feeds = {
            "input_ids": rng.integers(1000, 30_000, shape),
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": np.zeros(shape, np.int64),
        }
    elif name == "GPT with LoRA":
        return {"x": rng.integers(1000, size=shape), "label": rng.integers(1000, size=shape).ravel()}
    elif name == "U-Net":
        return {"x": rng.standard_normal(shape, "f"), "label": rng.integers(4, size=(shape[0], *shape[2:]))}
    else:
        feeds = {"x": rng.integers(1000, size=shape) if name == "transformer" else rng.standard_normal(shape, "f")}
    return feeds | {"label": rng.integers(10, size=shape[0])}
