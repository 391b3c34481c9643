"""The models whose steps are measured. Each takes any batch size. `theirs.py` has their twins."""

import numpy as np
from batches import EXPORTED, LR, THREADS, batch, file_of

from builder import Builder, Trainer, losses, nn, optim


def perceptron(x, sizes):
    for index, size in enumerate(sizes):
        x = nn.Linear(size, name=f"{2 * index}")(x.relu() if index else x)
    return x


def small_mlp(b, x):
    return perceptron(x, [128, 10])


def mlp(b, x):
    return perceptron(x, [512, 256, 10])


def cnn(b, x):
    for index, channels in enumerate([16, 32]):
        x = nn.Conv(channels, 3, padding=1, name=f"{3 * index}")(x).relu().max_pool([2, 2], strides=[2, 2])
    return nn.Linear(10, name="7")(x.flatten())


def transformer(b, tokens):
    h = nn.Embedding(1000, 128, name="words")(tokens) + b.param("places", np.zeros((64, 128), np.float32))
    for index in range(2):
        with b.scope(f"layers.{index}"):
            attended, _ = nn.MultiheadAttention(4, batch_first=True, name="self_attn")(h)
            h = nn.LayerNorm(name="norm1")(h + attended)
            wide = nn.Linear(512, name="linear1")(h).relu()
            h = nn.LayerNorm(name="norm2")(h + nn.Linear(128, name="linear2")(wide))
    return nn.Linear(10, name="head")(h.mean(1))


def resnet18(b, x):
    def normed(name, x, channels, kernel, stride):
        conv = nn.Conv(channels, kernel, stride=stride, padding=kernel // 2, bias=False, name=f"{name}.0")
        return nn.BatchNorm(name=f"{name}.1")(conv(x))

    x = normed("stem", x, 64, 3, 1).relu()
    for index, channels in enumerate([64, 64, 128, 128, 256, 256, 512, 512]):
        stride = 1 if channels == x.shape[1] else 2
        with b.scope(f"blocks.{index}"):
            h = normed("second", normed("first", x, channels, 3, stride).relu(), channels, 3, 1)
            x = (h + (x if stride == 1 else normed("skip", x, channels, 1, stride))).relu()
    return nn.Linear(10, name="head")(x.mean([2, 3]))


def minilm():
    from huggingface_hub import hf_hub_download

    b = Builder.from_onnx(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    return b, nn.Linear(10, name="head")(b.outputs["last_hidden_state"].mean(1))


MODELS = {"small MLP": small_mlp, "MLP": mlp, "CNN": cnn, "transformer": transformer, "ResNet-18": resnet18}


def build(name, exporter="dynamo", **options):
    """The builder, and its trainer."""
    if name in EXPORTED:
        b = Builder.from_onnx(file_of(name, exporter), switch_modes=True)
        logits = b.outputs["y"]
    elif name == "MiniLM":
        b, logits = minilm()
    else:
        b, x = Builder(), batch(name)["x"]
        logits = MODELS[name](b, b.input("x", x.dtype, ["N", *x.shape[1:]]))
    if name == "GPT with LoRA":  # a file need not name its transposed weights, so the rank picks them
        options["params"] = [weight for weight in b.params.values() if 8 in weight.shape]
    label = b.input("label", "int64", ["tokens" if name == "GPT with LoRA" else "N", *batch(name)["label"].shape[1:]])
    return b, Trainer(losses.cross_entropy(logits, label, axis=1), optim.Adam(LR), threads=THREADS, **options)
