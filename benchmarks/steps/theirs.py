"""The models of `ours.py` in PyTorch, with the same names for their weights."""

import exported
import torch
from batches import EXPORTED, LR, THREADS
from torch import nn

torch.set_num_threads(THREADS)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(1000, 128), nn.Parameter(torch.zeros(64, 128))
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, 0, batch_first=True) for _ in range(2)))
        self.head = nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.layers(self.words(x) + self.places).mean(1))


def normed(before, after, kernel, stride):
    return nn.Sequential(nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(after))


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.first, self.second = normed(before, after, 3, stride), normed(after, after, 3, 1)
        self.skip = nn.Identity() if stride == 1 else normed(before, after, 1, stride)

    def forward(self, x):
        return self.second(self.first(x).relu_()).add_(self.skip(x)).relu_()


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        channels = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.stem, self.blocks = normed(3, 64, 3, 1), nn.Sequential(*map(Block, channels, channels[1:]))
        self.head = nn.Linear(512, 10)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x).relu_()).mean([2, 3]))


class MiniLM(nn.Module):
    """Without dropout, as the ONNX file is."""

    def __init__(self):
        from transformers import BertModel, logging

        super().__init__()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.bert = BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False).eval()
        self.head = nn.Linear(384, 10)

    def forward(self, **feeds):
        return self.head(self.bert(**feeds).last_hidden_state.mean(1))


def cnn():
    first = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    second = nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


MODELS = {
    "small MLP": lambda: nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)),
    "MLP": lambda: nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)),
    "CNN": cnn,
    "transformer": Transformer,
    "ResNet-18": ResNet18,
    "MiniLM": MiniLM,
}


def build(name, weights, compiled=False, channels_last=False):
    """A function from NumPy feeds to the loss, which takes one step of fused Adam."""
    if name in EXPORTED:
        model = exported.module(name)
    else:
        model = MODELS[name]()
        model.load_state_dict({key: torch.from_numpy(array) for key, array in weights.items()}, strict=False)
    if channels_last:
        model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], LR, fused=True)

    def find_loss(label, x=None, **feeds):
        if channels_last:
            x = x.contiguous(memory_format=torch.channels_last)
        return nn.functional.cross_entropy(model(**feeds) if x is None else model(x), label)

    if compiled:
        find_loss = torch.compile(find_loss)

    def step(feeds):
        optimizer.zero_grad()
        loss = find_loss(**{key: torch.from_numpy(array) for key, array in feeds.items()})
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
