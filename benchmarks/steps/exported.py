"""PyTorch modules that are measured as the files that both of its exporters write, with a dynamic batch."""

import contextlib
import io
import logging
import warnings

import torch
from batches import FILES, batch, file_of
from torch import nn
from torch.nn import functional as F


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, 0, batch_first=True) for _ in range(3)))
        self.head = nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.layers(x).mean(1))


class Adapted(nn.Module):
    """A linear layer with LoRA of rank 8."""

    def __init__(self, before, after):
        super().__init__()
        self.base = nn.Linear(before, after)
        self.lora_A, self.lora_B = nn.Linear(before, 8, bias=False), nn.Linear(8, after, bias=False)

    def forward(self, x):
        return self.base(x) + 2 * self.lora_B(self.lora_A(x))


class GptBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), Adapted(width, 3 * width), Adapted(width, width)
        wide = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x):
        q, k, v = (part.unflatten(2, (4, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, 2))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, width=192):
        super().__init__()
        self.words, self.places = nn.Embedding(1000, width), nn.Parameter(torch.randn(64, width))
        self.blocks = nn.Sequential(*(GptBlock(width) for _ in range(3)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1000, bias=False))
        for name, weight in self.named_parameters():
            weight.requires_grad = "lora_" in name

    def forward(self, x):
        return self.head(self.blocks(self.words(x) + self.places)).flatten(0, 1)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(64, 128, 2, batch_first=True), nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


def normed(before, after, kernel, stride=1, groups=1):
    conv = nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False)
    return conv, nn.BatchNorm2d(after), nn.ReLU6(inplace=True)


class MobileNet(nn.Module):
    def __init__(self):
        super().__init__()
        layers, channels = [*normed(3, 32, 3, 2)], [32, 64, 128, 128, 256, 256]
        for before, after, stride in zip(channels, channels[1:], [1, 2, 1, 2, 1], strict=False):
            layers += [*normed(before, before, 3, stride, groups=before), *normed(before, after, 1)]
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(256, 10)

    def forward(self, x):
        return self.head(self.layers(x).mean([2, 3]))


def twice(before, after):
    first, second = nn.Conv2d(before, after, 3, padding=1), nn.Conv2d(after, after, 3, padding=1)
    return nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.bottom = nn.ModuleList([twice(3, 16), twice(16, 32)]), twice(32, 64)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in (32, 16))
        self.up, self.head = nn.ModuleList([twice(64, 32), twice(32, 16)]), nn.Conv2d(16, 4, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


class Signal(nn.Module):
    def __init__(self):
        super().__init__()
        layers = []
        for before, after, kernel in [(8, 32, 7), (32, 64, 5), (64, 128, 3)]:
            layers += [nn.Conv1d(before, after, kernel, padding=kernel // 2), nn.ReLU(inplace=True), nn.MaxPool1d(2)]
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.layers(x).mean(2))


MODELS = {
    "encoder": Encoder,
    "GPT with LoRA": Gpt,
    "LSTM": lambda: Recurrent(nn.LSTM),
    "GRU": lambda: Recurrent(nn.GRU),
    "MobileNet": MobileNet,
    "U-Net": UNet,
    "1-D CNN": Signal,
}


def module(name):
    """The module, with the same weights at each call."""
    torch.manual_seed(0)
    return MODELS[name]()


def export(name, exporter):
    """Writes the module's file, in training mode."""
    if exporter == "dynamo":
        options = {"dynamic_shapes": [{0: "N"}], "external_data": False, "verbose": False}
        options["optimize"] = name != "MobileNet"  # it would fold each batch norm, which it writes in eval mode
    else:
        options = {"dynamic_axes": {"x": {0: "N"}}, "dynamo": False, "training": torch.onnx.TrainingMode.TRAINING}
    FILES.mkdir(parents=True, exist_ok=True)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        example = (torch.from_numpy(batch(name)["x"]),)
        torch.onnx.export(
            module(name), example, file_of(name, exporter), input_names=["x"], output_names=["y"], **options
        )
