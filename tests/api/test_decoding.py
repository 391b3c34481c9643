"""`b.without_cache`."""

import numpy as np
import pytest
from helpers import run_model
from quantized_models import integers

from builder import Builder, BuildError, Trainer, losses, nn, optim

IDS, MASK = integers(4, 3, dtype="int64", high=10), np.int64([[1, 1, 1], [0, 1, 1], [1, 1, 0], [1, 1, 1]])


def decoder(past="past"):
    b = Builder()
    ids, positions = (b.input(name, "int64", ["batch", "tokens"]) for name in ("input_ids", "position_ids"))
    mask = b.input("attention_mask", "int64", ["batch", "total"])
    x = (nn.Embedding(10, 4)(ids) + nn.Embedding(8, 4)(positions))[:, None]
    keys = b.op.Concat(b.input("past_key_values.0.key", "float32", ["batch", 1, past, 4]), x, axis=2)
    with b.if_(b.input("use_cache_branch", "bool", [1])) as cond:
        cond.yield_(-keys)
    with cond.else_():
        cond.yield_(keys)
    scores = (x @ cond.result().mT).masked_fill(mask[:, None, None] == 0, -1e9)
    return b, {"logits": nn.Linear(10)((scores.softmax(-1) @ keys)[:, 0])}


def test_the_copy_reads_sequences_from_their_start():
    b, outputs = decoder()
    feeds = {"input_ids": IDS, "attention_mask": MASK}
    others = {"position_ids": [[0, 1, 2], [0, 0, 1], [0, 1, 0], [0, 1, 2]], "use_cache_branch": [False]}
    expected = b.run(outputs["logits"], feeds | others | {"past_key_values.0.key": np.zeros((4, 1, 0, 4))})
    copy = b.without_cache(outputs)
    np.testing.assert_allclose(run_model(b.to_onnx(copy), feeds)["logits"], expected, atol=1e-5)

    loss = losses.cross_entropy(copy["logits"], b.input("label", "int64", ["batch", "tokens"]), axis=-1)
    history = Trainer(loss, optim.Adam(lr=0.1)).fit(feeds | {"label": IDS}, epochs=10, batch_size=3)
    assert history["loss"][-1] < history["loss"][0] / 2


def test_refusals():
    b, outputs = decoder(past=16)
    with pytest.raises(BuildError, match="a past of any length"):
        b.without_cache(outputs)
    with pytest.raises(BuildError, match="none is named like"):
        b.without_cache({"y": b.inputs["input_ids"] + 1})
