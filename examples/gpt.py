"""Trains a small GPT on the words of some made-up sentences, and writes it with its sampler to gpt.onnx."""

import itertools

import numpy as np
import onnx
import onnxruntime

from builder import Builder, Trainer, losses, nn, optim, xp

CONTEXT, WIDTH, HEADS, LAYERS = 16, 32, 4, 2
INIT = nn.init.normal(std=0.3)


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(3 * WIDTH), nn.Linear(WIDTH)

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = (part.reshape(batch, length, HEADS, -1).swapaxes(1, 2) for part in self.qkv(x).chunk(3, axis=-1))
        scores = q @ k.mT / q.shape[-1] ** 0.5
        future = xp.triu(xp.ones((length, length), dtype=xp.bool), k=1)
        mixed = scores.masked_fill(future, -xp.inf).softmax(-1) @ v
        return self.out(mixed.swapaxes(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(), SelfAttention()
        self.norm2, self.mlp = nn.LayerNorm(), nn.Sequential(nn.Linear(4 * WIDTH), nn.GELU(), nn.Linear(WIDTH))

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH, weight_init=INIT)
        self.positions = nn.Embedding(CONTEXT, WIDTH, weight_init=INIT)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = nn.LayerNorm(), nn.Linear(vocabulary, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(xp.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

    def generate(self, prompt, count, temperature, top_k):
        """Appends `count` tokens to each row of `prompt`. The loop is part of the graph."""
        with prompt.builder.loop(count, carry=[prompt], shapes=[[prompt.shape[0], None]]) as loop:
            (tokens,) = loop.carried
            logits = self(tokens[:, -CONTEXT:])[:, -1]
            loop.yield_(xp.concat([tokens, sample(logits, temperature, top_k)], axis=1))
        return loop.result()


def sample(logits, temperature, top_k):
    """Draws one of each row's `top_k` likeliest tokens. With Gumbel noise, the largest logit follows the softmax."""
    best, tokens = logits.topk(top_k)
    noise = -xp.log(-xp.log(logits.builder.rand(best.shape)))
    return xp.take_along_axis(tokens, (best + temperature * noise).argmax(-1, keepdims=True), axis=-1)


def sentences():
    """Each ends with its animal's sound, so a model must look back past the words between."""
    sounds = {"cat": "meow", "cow": "moo", "dog": "woof", "owl": "hoot", "duck": "quack"}
    moods, places = ["old", "sad", "tiny"], ["barn", "rain", "dark"]
    return [f"the {m} {a} in the {p} says {sounds[a]} ." for m, a, p in itertools.product(moods, sounds, places)]


def main():
    text = " ".join(np.random.default_rng(0).choice(sentences(), 500))
    words, codes = np.unique(text.split(), return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(codes, CONTEXT + 1)

    b, model = Builder(), GPT(len(words))
    window = b.input("window", "int64", ["N", CONTEXT + 1])
    loss = losses.cross_entropy(model(window[:, :-1]), window[:, 1:], axis=-1)
    trainer = Trainer(loss, optim.AdamW(lr=0.01), schedule=optim.Warmup(20, then=optim.Cosine(540)), clip_norm=1.0)
    history = trainer.fit({window: windows}, batch_size=8)
    print(f"mean loss: {history['loss'][-1]:.2f}")

    prompt = b.input("prompt", "int64", ["N", "T"])
    count, temperature = b.input("count", "int64", []), b.input("temperature", "float32", [])
    onnx.save(trainer.export({"text": model.generate(prompt, count, temperature, top_k=5)}), "gpt.onnx")

    # From here on nothing of onnxwright runs. One call writes 10 continuations.
    start = np.searchsorted(words, [".", "the"])
    feeds = {"prompt": np.tile(start, (10, 1)), "count": np.array(17), "temperature": np.array(0.7, np.float32)}
    (rows,) = onnxruntime.InferenceSession("gpt.onnx").run(None, feeds)
    for row in rows:
        print(*words[row[1:]])


if __name__ == "__main__":
    main()
