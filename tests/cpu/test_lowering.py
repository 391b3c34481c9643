"""The trainer's own forms of Conv, the pools and what lies between them, against the ops as written."""

import numpy as np
import pytest
from helpers import op_types, run_model, sample
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sessions import lowered_ops

from builder import Builder, NonFiniteError, Trainer, nn, optim
from builder._cpu import convolution
from builder._cpu.winograd import tilings
from verify._window import Window

windows = st.builds(
    Window, st.integers(1, 7), st.integers(1, 3), st.integers(1, 3), st.integers(0, 4), st.integers(0, 4),
    st.just("NOTSET"), st.just(False),
)  # fmt: skip


@pytest.fixture(autouse=True, scope="module")
def at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_MIN_WORK", 0)
        patch.setattr(convolution, "_direct_cost", lambda *_: np.inf)
        yield


def check_step(b, y, feeds):
    """A step of SGD at a rate of 1 takes the gradient that `b.grad` finds through the ops as written."""
    flat = y.ravel()
    loss = (flat * (flat / 4 + sample(b.run(flat, feeds, training=True).size, dtype="float32"))).sum()
    expected_loss, *gradients = b.run([loss, *b.grad(loss, list(b.params.values()))], feeds, training=True)
    trainer, before = Trainer(loss, optim.SGD(1), threads=1), b.get_weights()
    assert trainer.step(feeds) == pytest.approx(expected_loss, rel=1e-4, abs=1e-4)
    scale = max(1, *(np.abs(gradient).max() for gradient in gradients))
    for name, gradient in zip(b.params, gradients, strict=True):
        assert_allclose(before[name] - b.get_weights()[name], gradient, atol=2e-5 * scale, err_msg=name)
    return lowered_ops(trainer)


@given(windows, st.integers(1, 14))
def test_every_tiling_is_the_correlation(window, size):
    assume(window.count(size) > 0)
    x, w = sample(size), sample(window.kernel, seed=1)
    padded = np.pad(x, (window.begin, window.end))
    expected = [padded[i * window.stride :: window.dilation][: window.kernel] @ w for i in range(window.count(size))]
    for tiling in tilings(window, size):
        products = (tiling.taps @ w)[:, None] * (tiling.inputs @ x)
        assert_allclose(np.einsum("opt,pt->o", tiling.outputs, products), expected, atol=1e-12)


@pytest.mark.slow
@given(windows, windows, st.integers(1, 10), st.integers(1, 10), st.booleans(), st.booleans(), st.data())
def test_drawn_convolutions(down, across, height, width, first_layer, symbolic, data):
    assume(down.count(height) > 0 and across.count(width) > 0)
    b, image = Builder(), sample(2, 2, height, width, dtype="float32")
    x = b.input("x", "float32", ["N" if symbolic else 2, 2, height, width])
    filters = 40 if first_layer else 3
    w = b.param("w", sample(filters, 2, down.kernel, across.kernel, dtype="float32", seed=1))
    y = (x if first_layer else x + b.param("shift", np.zeros_like(image[0]))).conv(
        w,
        b.param("bias", sample(filters, dtype="float32")),
        strides=[down.stride, across.stride],
        dilations=[down.dilation, across.dilation],
        pads=[down.begin, across.begin, down.end, across.end],
    )
    plan = [data.draw(st.sampled_from(list(tilings(*axis)))) for axis in ((down, height), (across, width))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_cheapest", lambda *_: plan)
        assert "Conv" not in check_step(b, y, {"x": image})


def in_a_branch(b, h):
    with b.if_(h.mean() < 100) as cond:
        cond.yield_(nn.Conv(4, 3, padding=1)(h).relu().max_pool([2, 2], strides=[2, 2]))
    with cond.else_():
        cond.yield_(h.avg_pool([2, 2], strides=[2, 2]))
    return cond.result()


def per_channel(b, *shape):
    return b.param(f"p{len(b.params)}", sample(*shape, dtype="float32", seed=5) + 2)


BETWEEN = {
    "residual": lambda b, h: (nn.BatchNorm()(nn.Conv(4, 3, padding=1)(h.tanh())) + h).relu(),
    "frozen statistics": lambda b, h: b.op.BatchNormalization(
        h, *(per_channel(b, 4) for _ in "wb"), [0.0] * 4, [2.0] * 4
    ),
    "broadcasts": lambda b, h: per_channel(b, 4, 1, 1) / (h * h + 1) - h * per_channel(b, 6) * per_channel(b, 1, 7, 1),
    "one number": lambda b, h: b.op.PRelu(h, per_channel(b, 1)) + b.op.Clip(h, None, 0.1) ** 2,
    "excitation": lambda b, h: h * b.op.GlobalAveragePool(h).sigmoid() + h.sum([1, 2, 3], keepdims=True),
    "reductions": lambda b, h: h.mean([-1, -2]).sum(1) + h.sum([0, 2, 3]).sum() + h.mean([1, 3]).sum(),
    "concat": lambda b, h: nn.Conv(2, 1)(b.op.Concat(h, b.op.Gelu(h), b.inputs["x"], axis=1)),
    "dropout": lambda b, h: nn.Conv(2, 1, stride=2)(nn.Dropout(0)(h) * (b.inputs["x"][:, :1] > 0).astype("float32")),
    "max pool": lambda b, h: h.relu().max_pool([2, 3], strides=[2, 3]),
    "overlapping pool": lambda b, h: h.max_pool([3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
    "rounded up": lambda b, h: h.avg_pool([2, 2], strides=[2, 2], ceil_mode=1),
    "average pool": lambda b, h: h.avg_pool([3, 2], strides=[3, 2]),
    "groups": lambda b, h: nn.GroupNorm(2)(nn.Conv(4, 3, groups=2)(h)),
    "stopped": lambda b, h: h * b.stop_gradient(h) + b.custom_gradient(h.relu(), [h], lambda g: 3 * g),
    "branch": in_a_branch,
}


@pytest.mark.parametrize("name", BETWEEN)
@pytest.mark.parametrize("opset", [13, 21])
def test_ops_between_convolutions(name, opset):
    b = Builder(opset=max(opset, 20 if name == "concat" else 0))
    h = nn.Conv(4, 3, padding=1)(b.input("x", "float32", ["N", 3, 7, 6]))
    check_step(b, BETWEEN[name](b, h), {"x": sample(3, 3, 7, 6, dtype="float32")})


GELUS = [
    (True, lambda x, erf: x * (erf(x / 2**0.5) + 1) * 0.5),
    (True, lambda x, erf: (0.5 * x) * (1 + erf(x * 0.5**0.5))),
    (True, lambda x, erf: x * (0.5 * (1 + erf(x / 2**0.5)))),
    (False, lambda x, erf: x * (erf(x / 1.4) + 1) * 0.5),
    (False, lambda x, erf: x * (erf(2**0.5 / x) + 1) * 0.5),
    (False, lambda x, erf: x.sin() * (erf(x / 2**0.5) + 1) * 0.5),
    (False, lambda x, erf: x * (erf(x / 2**0.5) + 1) * 0.4),
]


@pytest.mark.parametrize(("is_gelu", "formula"), GELUS)
def test_only_a_gelu_becomes_one(b, is_gelu, formula):
    y = formula(b.param("w", sample(3, 4, dtype="float32") * 3), b.op.Erf)
    assert ("Gelu" in check_step(b, y, {})) == is_gelu


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("opset", [9, 11, 13])
def test_a_softmax_is_computed_once(opset, axis, op):
    b = Builder(opset)
    scores = b.input("x", "float32", [2, 3, 4]) * b.param("w", sample(3, 4, dtype="float32"))
    y = getattr(b.op, op)(scores, axis=axis)
    assert check_step(b, y, {"x": sample(2, 3, 4, dtype="float32", seed=1)}).count(op) == 1


def test_one_image_of_one_pixel(b):
    h = nn.Conv(4, 3)(b.input("x", "float32", [1, 2, 3, 3]))
    assert "Conv" not in check_step(b, h.tanh() * h, {"x": sample(1, 2, 3, 3, dtype="float32")})


def test_an_image_is_turned_once_each_way(b):
    h = nn.Conv(4, 3, padding=1)(b.input("x", "float32", ["N", 1, 8, 8]))
    y = BETWEEN["residual"](b, h).max_pool([2, 2], strides=[2, 2])
    trainer = Trainer(y.mean([2, 3]).sum(), optim.SGD())
    assert not {"Conv", "ConvTranspose", "MaxPool", "ScatterElements"} & set(lowered_ops(trainer))
    assert {"Conv", "MaxPool"} <= set(op_types(trainer.export({"y": y})))


def test_the_first_of_equal_maxima_gets_the_cotangent(b):
    image = b.param("image", np.array([[[[0, 1, 5, 5], [1, 1, 5, 5]]]], np.float32))
    pooled = image.conv(b.param("one", np.ones((1, 1, 1, 1), np.float32))).max_pool([2, 2], strides=[2, 2])
    trainer = Trainer(pooled.sum(), optim.SGD(1))
    assert "MaxPool" not in lowered_ops(trainer)
    trainer.step({})
    assert_array_equal(b.get_weights()["image"][0, 0], [[0, 0, 4, 5], [1, 1, 5, 5]])


@pytest.mark.parametrize("opset", [11, 21])
def test_the_step_model_gives_the_trainers_numbers(b, opset):
    h = nn.Conv(4, 3, padding=1)(b.input("x", "float32", ["N", 1, 8, 8]))
    trainer = Trainer((BETWEEN["residual"](b, h).max_pool([2, 2], strides=[2, 2]) ** 2).sum(), optim.SGD(0.01))
    feeds = {"x": sample(2, 1, 8, 8, dtype="float32")}
    results = run_model(trainer.step_model(opset), feeds | trainer.state())
    assert trainer.step(feeds) == pytest.approx(results["loss"], rel=1e-6)
    for name, array in trainer.state().items():
        assert_allclose(array, results[f"next.{name}"], atol=1e-6)


def test_no_rows_and_bad_pixels(b):
    h = nn.Conv(4, 3, padding=1)(b.input("x", "float32", ["N", 1, 8, 8])).relu()
    trainer, before = Trainer(nn.Conv(4, 3)(h).relu().sum(), optim.SGD(1)), b.get_weights()
    assert trainer.step({"x": np.zeros((0, 1, 8, 8))}) == 0
    with pytest.raises(NonFiniteError, match="'x'"):
        trainer.step({"x": np.where(np.eye(8), -np.inf, 0)[None, None]})
    np.testing.assert_equal(b.get_weights(), before)
