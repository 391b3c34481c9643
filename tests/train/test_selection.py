"""Globs that choose a trainer's weights."""

import numpy as np
import onnx
import pytest

from builder import Builder, Trainer, nn, optim


def decayed(b, loss, params):
    """The names of the weights that decay halves, when their gradients are zero."""
    b.set_weights({name: np.ones_like(array) for name, array in b.get_weights().items()})
    Trainer(loss * 0, optim.AdamW(1.0, weight_decay=0.5), params).step({"x": np.ones((2, 3, 4))})
    return {name for name, array in b.get_weights().items() if (array == 0.5).all()}


@pytest.fixture
def loss(b):
    h = b.input("x", "float32", [2, 3, 4])
    with b.scope("encoder"):
        h, _ = nn.GRU(2, bidirectional=True, batch_first=True)(h)
    h = nn.MultiheadAttention(2, batch_first=True, name="attention")(h, h, h)
    h = h[0] if isinstance(h, tuple) else h
    return nn.Linear(1, name="unbiased")(h).sum() * b.param("bias_scale", 1.0) + b.param("bias", 1.0)


def test_the_bias_glob_spares_every_bias_from_decay(b, loss):
    recurrent = {f"encoder.gru_0.weight_{kind}_l0{way}" for kind in ("ih", "hh") for way in ("", "_reverse")}
    weights = recurrent | {"attention.in_proj_weight", "attention.out_proj.weight", "unbiased.weight"}
    assert decayed(b, loss, ["*", {"params": "*.bias", "weight_decay": 0}]) == weights | {"bias_scale"}
    assert decayed(b, loss, "*.weight") == weights


def test_the_bias_glob_keeps_to_its_modules(b, loss):
    assert decayed(b, loss, "attention*.bias") == {"attention.in_proj_bias", "attention.out_proj.bias"}
    assert decayed(b, loss, "attention.out_proj.bias") == {"attention.out_proj.bias"}


def test_the_bias_glob_finds_what_an_exporter_renamed():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[2,3,4] x) => (float[2,1,3,1] y)
        <float[1,1,4] val_1 = {1,2,3,4}, float[1,1,1] val_2 = {5}, float[1,2] val_3 = {6,7}>
        { y = RNN<hidden_size=1>(x, val_1, val_2, val_3) }""")
    b = Builder.from_onnx(model)
    assert decayed(b, b.outputs["y"].sum(), ["*", {"params": "*.bias", "weight_decay": 0}]) == {"val_1", "val_2"}
