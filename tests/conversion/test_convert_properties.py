"""Whole graphs keep their results through `simplify` and `convert`."""

import numpy as np
import pytest
from helpers import run_model
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from builder import Builder, Trainer, convert, losses, nn, optim, simplify
from builder.testing import conditional_graphs

OPSETS = st.sampled_from([11, 12, 13, 17, 18, 21, 26])


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 2, phases=[Phase.generate])
@given(OPSETS.flatmap(lambda opset: conditional_graphs(opset=opset, dtype="float32")), OPSETS, OPSETS)
def test_drawn_conditionals_and_their_gradients(case, first, second):
    b, gradients = case.builder, case.builder.grad(case.y, case.xs)
    expected = [*case.expected, *b.run(gradients, case.feeds)]
    if min(first, second) < 13:  # a sum over the axes that broadcast at run time has no form there
        gradients, expected = [], case.expected
    model = b.to_onnx({f"out{index}": value.ravel() for index, value in enumerate([*case.values, *gradients])})
    converted = convert(model, first)
    cleaned = simplify(converted)
    assert simplify(cleaned) == cleaned
    for result in (converted, cleaned, convert(cleaned, second)):
        assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
        for found, array in zip(run_model(result, case.feeds).values(), expected, strict=True):
            assert_allclose(found, array.ravel(), rtol=1e-4, atol=1e-4, strict=True)


def digits_trainer():
    b = Builder()
    x, label = b.input("x", "float32", ["N", 1, 8, 8]), b.input("label", "int64", ["N"])
    h = nn.BatchNorm()(nn.Conv(16, 3, padding=1)(x)).relu()
    h = nn.Dropout(0.1)(h.max_pool(kernel_shape=[2, 2], strides=[2, 2]).flatten())
    with b.if_(x.mean() > 0.305) as cond:
        cond.yield_(nn.Linear(10, name="bright")(h))
    with cond.else_():
        cond.yield_(nn.Linear(10, name="dark")(h))
    return Trainer(losses.cross_entropy(cond.result(), label), optim.AdamW(lr=1e-2))


@pytest.mark.slow
def test_the_digits_step_gives_the_same_losses_at_every_opset():
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images = (digits.images / 16).astype(np.float32)[:, None]
    batches = [{"x": images[at : at + 50], "label": digits.target[at : at + 50]} for at in range(0, 600, 50)]
    assert {batch["x"].mean() > 0.305 for batch in batches} == {True, False}
    trainer = digits_trainer()
    start, newest = trainer.state(), trainer.step_model(opset=21)
    models = [newest, trainer.step_model(opset=13), trainer.step_model(opset=11), convert(newest, 13)]
    expected = [trainer.step(batch) for batch in batches]
    assert expected[-1] < expected[0]
    for model in models:
        state = start
        for batch, loss in zip(batches, expected, strict=True):
            found = run_model(model, batch | state)
            state = {name: found[f"next.{name}"] for name in state}
            assert_allclose(found["loss"], loss, rtol=1e-4)
