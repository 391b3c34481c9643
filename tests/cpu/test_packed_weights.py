"""A training step holds one dequantized weight at a time."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest
from models import model_from
from numpy.testing import assert_allclose
from quantized_models import integers, normal

from builder import Builder, Trainer, optim

WIDTH, DEPTH = 256, 3
LAYERS = {
    "nbits": (
        "y# = com.microsoft.MatMulNBits<K=256, N=256, block_size=32>(x#, q#, s)",
        integers(WIDTH, 8, 16, high=256),
        normal(WIDTH * 8, scale=0.01),
    ),
    "int4": (
        "w# = DequantizeLinear<axis=0, block_size=32>(q#, s)  y# = MatMul(x#, w#)",
        integers(WIDTH, WIDTH, dtype="int4", low=-8, high=8),
        normal(8, WIDTH, scale=0.01),
    ),
    "cast": (
        "c# = Cast<to=1>(q#)  w# = Mul(c#, s)  y# = MatMul(x#, w#)",
        integers(WIDTH, WIDTH, dtype="int8", low=-8, high=8),
        np.float32(0.01),
    ),
    "dynamic": (
        """a#, t#, z# = DynamicQuantizeLinear(x#)  p# = MatMulInteger(a#, q#, z#)  c# = Cast<to=1>(p#)
        m# = Mul(t#, s)  y# = Mul(c#, m#)""",
        integers(WIDTH, WIDTH, dtype="int8", low=-8, high=8),
        np.float32(0.01),
    ),
}


def stack(kind, batch="N"):
    layer, q, s = LAYERS[kind]
    layers = " ".join(f"{layer} x{i + 1} = Tanh(y#)".replace("#", str(i)) for i in range(DEPTH))
    text = f"g (float[{batch},256] x) => (float[{batch},256] x{DEPTH}) {{ x0 = Add(x, shift) {layers} }}"
    return model_from(text, s=s, shift=normal(WIDTH), **{f"q{i}": np.roll(q, i, 0) for i in range(DEPTH)})


@pytest.mark.parametrize("batch", [2, "N"])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_weight_is_dequantized_only_after_the_product_before_it(kind, batch, tmp_path, monkeypatch):
    def load(model, options, *args, real=onnxruntime.InferenceSession, **named):
        options.optimized_model_filepath = str(tmp_path / "step.onnx")
        return real(model, options, *args, **named)

    monkeypatch.setattr(onnxruntime, "InferenceSession", load)
    b = Builder.from_onnx(stack(kind, batch))
    Trainer(b.outputs[f"x{DEPTH}"].sum(), optim.SGD(0.1), params=["shift"])
    graph = onnx.load(tmp_path / "step.onnx", load_external_data=False).graph

    large = {tensor.name: tensor.dims for tensor in graph.initializer if math.prod(tensor.dims) >= WIDTH**2 // 2}
    assert all(tuple(shape) == LAYERS["nbits"][1].shape for shape in large.values())
    packed = {*large, *(f"q{i}" for i in range(DEPTH))}
    products_before, waits = {}, []
    for node in graph.node:
        before = max([products_before.get(name, 0) for name in node.input], default=0)
        if packed.intersection(node.input):
            waits.append(before)
        products_before |= dict.fromkeys(node.output, before + ("MatMul" in node.op_type))
    assert sorted(waits) == list(range(2 * DEPTH))


@pytest.mark.parametrize("kind", LAYERS)
def test_the_step_follows_the_gradient(kind):
    b, feeds = Builder.from_onnx(stack(kind)), {"x": normal(2, WIDTH)}
    loss = b.outputs[f"x{DEPTH}"].sum()
    expected = normal(WIDTH) - b.run(b.grad(loss, [b.params["shift"]])[0], feeds)
    Trainer(loss, optim.SGD(1.0), params=["shift"]).step(feeds)
    assert_allclose(b.get_weights()["shift"], expected, atol=1e-4)


def test_a_weight_from_outside_serves_a_loop_and_a_branch(b):
    x, shift = b.input("x", "float32", ["N", WIDTH]), b.param("shift", normal(WIDTH))
    weight = b.op.DequantizeLinear(b.constant(LAYERS["cast"][1]), np.float32(0.01))
    with b.if_(x.sum() > 0) as cond:
        cond.yield_((x + shift) @ weight)
    with cond.else_():
        cond.yield_(x + weight[0])
    with b.loop(2, carry=[cond.result()]) as loop:
        loop.yield_((loop.carried[0] @ weight).tanh())
    loss, feeds = loop.results()[0].sum(), {"x": abs(normal(2, WIDTH))}
    expected = normal(WIDTH) - b.run(b.grad(loss, [shift])[0], feeds)
    Trainer(loss, optim.SGD(1.0)).step(feeds)
    assert_allclose(b.get_weights()["shift"], expected, atol=1e-4)
