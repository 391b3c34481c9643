"""The GPT of the examples against a twin that is written in PyTorch."""

import runpy

import numpy as np
import pytest
from helpers import ROOT, run_model
from numpy.testing import assert_allclose

from builder import Trainer, losses, optim

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch", reason="the comparison needs PyTorch")
nn, F = torch.nn, torch.nn.functional

EXAMPLE = runpy.run_path(str(ROOT / "examples/gpt.py"))
CONTEXT, WIDTH, HEADS, LAYERS = (EXAMPLE[name] for name in ("CONTEXT", "WIDTH", "HEADS", "LAYERS"))
VOCABULARY = 11


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = nn.ModuleDict({"qkv": nn.Linear(WIDTH, 3 * WIDTH), "out": nn.Linear(WIDTH, WIDTH)})
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.attention.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.attention.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Twin(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])))


def test_the_losses_and_the_greedy_text_are_the_twins(b):
    torch.manual_seed(0)
    model, twin, rng = EXAMPLE["GPT"](VOCABULARY), Twin(), np.random.default_rng(0)
    window = b.input("window", "int64", ["N", "T"])
    loss = losses.cross_entropy(model(window[:, :-1]), window[:, 1:], axis=-1)
    b.set_weights(twin.state_dict())

    trainer, optimizer = Trainer(loss, optim.AdamW(lr=0.01), clip_norm=1.0), torch.optim.AdamW(twin.parameters(), 0.01)
    for length in range(CONTEXT + 1, 5, -1):
        tokens = torch.tensor(rng.integers(0, VOCABULARY, (4, length)))
        expected = F.cross_entropy(twin(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
        optimizer.zero_grad()
        expected.backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        optimizer.step()
        assert_allclose(trainer.step({window: tokens}), expected.item(), rtol=1e-4)

    exported = trainer.export({"text": model.generate(window, CONTEXT, temperature=0, top_k=3)}, opset=13)
    text = run_model(exported, {"window": tokens.numpy()})["text"]
    for _ in range(CONTEXT):
        tokens = torch.cat([tokens, twin(tokens[:, -CONTEXT:])[:, -1:].argmax(-1)], 1)
    assert text.tolist() == tokens.tolist()
