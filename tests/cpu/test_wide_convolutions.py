"""The forms for images and signals that stay in NCHW order, against NumPy in float64."""

import math
from functools import partial
from itertools import product

import numpy as np
import pytest
from attrs import evolve
from helpers import run_model, sample
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sessions import lowered_ops

from builder import Builder, NonFiniteError, RunError, Trainer, losses, nn, optim
from builder._cpu import bands, convolution, pooling
from builder._cpu.nchw import blocked, shifts
from verify._window import Window

AS_PRODUCTS = convolution._as_products
explicit = partial(Window, auto_pad="NOTSET", ceil_mode=False)
pads = st.integers(0, 3)
windows = st.builds(explicit, st.integers(1, 7), st.integers(1, 3), st.integers(1, 2), pads, pads)


@pytest.fixture(autouse=True, scope="module")
def at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_MIN_WORK", 0)
        patch.setattr(convolution, "_as_products", lambda *_: None)
        patch.setattr(shifts, "gains", lambda *_: True)
        patch.setattr(pooling, "_MIN_SIZE", 0)
        patch.setattr(pooling, "_LARGE", 0)
        for name, limit in {"_MIN_WORK": 0, "_MIN_PIXELS": 0, "_MAX_WASTE": np.inf}.items():
            patch.setattr(blocked, name, limit)
        yield


def step(b, loss, feeds, **options):
    """The trainer, its first loss, and the gradients, which SGD keeps as its first momentum."""
    trainer = Trainer(loss, optim.SGD(1e-30, momentum=0.5), threads=1, **options)
    value = trainer.step(feeds)
    return trainer, value, {name: trainer.state()[f"optim.{name}.momentum_buffer"] for name in b.params}


def image_of(b, array, symbolic):
    """`array` as an input, with a gradient that is summed over the batch."""
    x = b.input("x", "float32", ["N", array.shape[1], *("DHW"[5 - array.ndim :] if symbolic else array.shape[2:])])
    zeros = b.param("shift", np.zeros(array.shape[1:], "float32"))
    return x + zeros[(slice(None), *map(slice, x.shape[2:]))] if symbolic else x + zeros


def correlation(x, w, g, axes):
    """The result of a Conv, and its gradients for `x` and `w`."""
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *((axis.begin, axis.end) for axis in axes)])
    y, dx, dw = np.zeros(g.shape), np.zeros_like(padded), np.zeros(w.shape)
    others = [0, *range(2, x.ndim)]
    for tap in product(*map(range, w.shape[2:])):
        reads = [t * a.dilation + a.stride * np.arange(n) for t, a, n in zip(tap, axes, g.shape[2:], strict=True)]
        seen, weights = (..., *np.ix_(*reads)), w[(..., *tap)]
        y += np.einsum("nc...,fc->nf...", padded[seen], weights)
        dx[seen] += np.einsum("nf...,fc->nc...", g.astype(float), weights)
        dw[(..., *tap)] = np.tensordot(g, padded[seen], (others, others))
    return y, dx[(..., *(slice(a.begin, a.begin + n) for a, n in zip(axes, x.shape[2:], strict=True)))], dw


def attributes(axes):
    pads = [axis.begin for axis in axes] + [axis.end for axis in axes]
    return {"strides": [a.stride for a in axes], "dilations": [a.dilation for a in axes], "pads": pads}


def assert_near(actual, expected, floor=1):
    assert_allclose(actual, expected, rtol=0, atol=2e-5 * max(np.abs(expected).max(), floor))


@pytest.mark.slow
@given(
    st.lists(st.tuples(windows, st.integers(1, 15)), min_size=1, max_size=3),
    st.sampled_from([(1, 7), (3, 2), (17, 2), (8, 33)]),
    st.booleans(),
    st.booleans(),
)
def test_drawn_convolutions(drawn, channels, symbolic, transposed):
    axes, sizes = zip(*drawn, strict=True)
    counts = [axis.count(size) for axis, size in drawn]
    assume(min(counts) > 0 and math.prod(axis.kernel for axis in axes) < 50)
    b, (depth, filters) = Builder(), channels
    x, g = sample(2, depth, *sizes, dtype="float32"), sample(2, filters, *counts, dtype="float32", seed=1)
    w = sample(filters, depth, *(axis.kernel for axis in axes), dtype="float32", seed=2)
    y, dx, dw = correlation(x, w, g, axes)
    options = attributes(axes)
    if transposed:
        x, g, y, dx = g, x, dx, y
        options["output_padding"] = [
            size - a.transposed_size(n) for a, size, n in zip(axes, sizes, counts, strict=True)
        ]
        assume(min(size - extra for size, extra in zip(sizes, options["output_padding"], strict=True)) > 0)
    bias = sample(g.shape[1], dtype="float32", seed=3)
    convolve = b.op.ConvTranspose if transposed else b.op.Conv
    result = convolve(image_of(b, x, symbolic), b.param("w", w), b.param("bias", bias), **options)
    _, loss, gradients = step(b, (result * g).sum(), {"x": x})
    bias_gradient = g.sum((0, *range(2, g.ndim)))
    assert loss == pytest.approx((y * g).sum() + bias @ bias_gradient, rel=1e-4, abs=1e-3)
    assert_near(gradients["w"], dw)
    assert_near(gradients["shift"], dx.sum(0))
    assert_near(gradients["bias"], bias_gradient)


unit_windows = st.builds(explicit, st.integers(1, 5), st.just(1), st.just(1), pads, pads)


@pytest.mark.slow
@pytest.mark.skipif(not blocked.block_size(), reason="onnxruntime has no NCHWc kernels for this processor")
@settings(max_examples=settings().max_examples // 2)
@given(
    st.lists(st.tuples(unit_windows, st.integers(1, 12)), min_size=2, max_size=2),
    st.sampled_from([(16, 16), (32, 80), (48, 32)]),
    st.sampled_from([1, 300, 2**13]),
)
def test_drawn_convolutions_in_bands(drawn, channels, largest_band):
    axes, sizes = zip(*drawn, strict=True)
    counts = [axis.count(size) for axis, size in drawn]
    assume(min(counts) > 0 and all(max(axis.begin, axis.end) < axis.kernel for axis in axes))
    b, (depth, filters) = Builder(), channels
    w, bias = sample(filters, depth, *(a.kernel for a in axes), dtype="float32"), sample(filters, dtype="float32")
    image = image_of(b, np.empty((0, depth, *sizes)), False)
    result = b.op.Conv(image, b.param("w", w), b.param("bias", bias), **attributes(axes))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_as_products", AS_PRODUCTS)
        patch.setattr(convolution, "_bands_cost", lambda *_: 0)
        patch.setattr(bands, "_MAX_BAND", largest_band)
        trainer = Trainer((result * b.input("g", "float32", result.shape)).sum(), optim.SGD(1e-30, momentum=1e-30))
    assert "Conv" not in lowered_ops(trainer)
    for batch in (33, 0, 1):
        x, g = sample(batch, depth, *sizes, dtype="float32"), sample(batch, filters, *counts, dtype="float32", seed=1)
        y, dx, dw = correlation(x, w, g, axes)
        expected = (y * g).sum() + bias @ g.sum((0, 2, 3))
        assert trainer.step({"x": x, "g": g}) == pytest.approx(expected, abs=1e-6 * np.abs(y * g).sum())
        for name, wanted in {"w": dw, "shift": dx.sum(0), "bias": g.sum((0, 2, 3))}.items():
            assert_near(trainer.state()[f"optim.{name}.momentum_buffer"], wanted)


@pytest.mark.parametrize("middle", ["relu", "also read before", "narrow"])
def test_a_relu_between_two_convolutions(b, middle):
    x = b.input("x", "float32", ["N", 16, "H", "W"]) * b.param("scale", 1.0)
    first = nn.Conv(5 if middle == "narrow" else 16, 3, padding=1)(x)
    y = nn.Conv(16, 3, padding=1)(first.relu())
    loss, feeds = (
        (y * (first if middle == "also read before" else x)).sum(),
        {"x": sample(2, 16, 5, 6, dtype="float32")},
    )
    expected = b.run(b.grad(loss, list(b.params.values())), feeds)
    trainer, _, gradients = step(b, loss, feeds, compile=False)
    for actual, wanted in zip(gradients.values(), expected, strict=True):
        assert_near(actual, wanted)
    is_fused = blocked.block_size() > 0 and middle != "also read before"
    assert ("Relu" not in trainer.profile(feeds, runs=1).by_op) == is_fused


@pytest.mark.parametrize("size", [4, 300])
@pytest.mark.parametrize("fill", [0, 0.5])
def test_only_a_constant_bias_of_zeros_is_dropped(b, size, fill):
    x, w = sample(2, 3, 4, 4, dtype="float32"), sample(size, 3, 1, 1, dtype="float32")
    y = image_of(b, x, False).conv(b.param("w", w), b.op.Expand(np.float32([fill]), [size]))
    expected = (np.einsum("nchw,fc->nfhw", x, w[..., 0, 0]) + fill).sum()
    assert step(b, y.sum(), {"x": x})[1] == pytest.approx(expected, rel=1e-4, abs=1e-3)


def test_a_bias_of_zeros_with_a_gradient_rule_stays(b):
    latent = b.param("latent", np.ones(4, "float32"))
    bias = b.custom_gradient(b.constant(np.zeros(4, "float32")), [latent], lambda g: g)
    y = b.input("x", "float32", ["N", 3, 4, 4]).conv(b.param("w", sample(4, 3, 1, 1, dtype="float32")), bias)
    assert_array_equal(step(b, y.sum(), {"x": sample(2, 3, 4, 4, dtype="float32")})[2]["latent"], 32)


def test_picking_a_class_at_each_pixel(b):
    labels, g = np.random.default_rng(0).integers(-3, 3, (2, 1, 48, 48)), sample(2, 1, 48, 48, dtype="float32")
    x = b.param("x", np.zeros((2, 3, 48, 48), "float32"))
    picked = b.op.GatherElements(x, b.input("labels", "int64", labels.shape), axis=1)
    trainer, _, gradients = step(b, (picked * g).sum(), {"labels": labels})
    assert_array_equal(gradients["x"], (labels % 3 == np.arange(3)[:, None, None]) * g)
    assert "ScatterElements" not in trainer.profile({"labels": labels}, runs=1).by_op
    with pytest.raises(RunError, match="GatherElements"):
        trainer.step({"labels": labels + 1})


@pytest.mark.parametrize("fill", [1e20, np.finfo("float32").min])
def test_a_fill_value_reaches_only_its_own_outputs(b, fill):
    x, w = sample(2, 3, 6, 9, dtype="float32"), sample(2, 3, 3, 3, dtype="float32") / 100
    x[..., :2] = x[..., -1] = fill
    y = image_of(b, x, False).conv(b.param("w", w))[..., 2:-1]
    _, _, gradients = step(b, y.sum(), {"x": x})
    plain = explicit(3, 1, 1, 0, 0)
    assert_near(gradients["w"], correlation(x[..., 2:-1], w, np.ones((2, 2, 4, 4)), [plain] * 2)[2])
    assert not gradients["shift"][..., :2].any()


TILES = [explicit(size, size, 1, 0, 0) for size in (1, 2, 3, 4)]
OTHERS = [explicit(*window) for window in [(3, 2, 1, 1, 1), (3, 2, 1, 0, 0), (2, 2, 1, 0, 1), (4, 3, 1, 3, 2)]]


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.sampled_from(TILES + OTHERS), st.integers(4, 9)), min_size=1, max_size=3),
    st.sampled_from(["max", "relu and max", "average"]),
    st.sampled_from(["fixed", "symbolic", "rounded up", "HWNC"]),
)
def test_drawn_pools_with_ties(drawn, pool, kind):
    axes = [evolve(axis, ceil_mode=kind == "rounded up") for axis, _ in drawn]
    sizes, kernel = [size for _, size in drawn], [axis.kernel for axis in axes]
    pool = "max" if pool == "average" and not set(axes) <= set(TILES) else pool
    b, x = Builder(22), np.round(sample(2, 3, *sizes, dtype="float32"))
    h = image_of(b, x, kind == "symbolic")
    if kind == "HWNC" and len(axes) == 2:
        h = h.conv(b.param("one", np.eye(3, dtype="float32")[..., None, None]))
    options = {"kernel_shape": kernel, "ceil_mode": int(axes[0].ceil_mode)} | attributes(axes)
    y = (b.op.AveragePool if pool == "average" else b.op.MaxPool)(h.relu() if "relu" in pool else h, **options)
    g = sample(2, 3, *map(Window.count, axes, sizes), dtype="float32", seed=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_as_products", AS_PRODUCTS)
        patch.setattr(convolution, "_direct_cost", lambda *_: np.inf)
        trainer, loss, gradients = step(b, (y * g).sum(), {"x": x})
    expected, dx = 0, np.zeros(x.shape)
    for place in np.ndindex(g.shape):
        starts = [index * axis.stride - axis.begin for index, axis in zip(place[2:], axes, strict=True)]
        where = (*place[:2], *(slice(max(start, 0), start + n) for start, n in zip(starts, kernel, strict=True)))
        seen = np.maximum(x[where], 0) if "relu" in pool else x[where]
        shares = 1 / seen.size if pool == "average" else np.eye(seen.size)[seen.argmax()].reshape(seen.shape)
        expected += g[place] * (shares * seen).sum()
        dx[where] += g[place] * shares * (seen > 0 if "relu" in pool else 1)
    assert loss == pytest.approx(expected, abs=1e-3)
    assert_near(gradients["shift"], dx.sum(0))
    assert not {"MaxPool", "AveragePool"} & set(lowered_ops(trainer))


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("symbolic", [False, True])
def test_a_softmax_at_each_pixel(b, op, symbolic):
    x, g = sample(2, 4, 6, 7, dtype="float32") * 5 + 1000, sample(2, 3, 6, 7, dtype="float32", seed=1)
    x[:, 3] = -np.inf
    y = getattr(b.op, op)(image_of(b, x, symbolic), axis=1)[:, :3]
    trainer, loss, gradients = step(b, (y * g).sum(), {"x": x})
    p = np.exp(x[:, :3].astype(float) - 1000)
    p /= p.sum(1, keepdims=True)
    assert loss == pytest.approx(((p if op == "Softmax" else np.log(p)) * g).sum(), rel=1e-4)
    g = g * p if op == "Softmax" else g
    assert_near(gradients["shift"][:3], (g - p * g.sum(1, keepdims=True)).sum(0))
    assert_array_equal(gradients["shift"][3], 0)
    assert op not in lowered_ops(trainer)


def segmenter(b, place):
    """A small U-Net for images of any even size, whose middle may be in a branch or in a loop."""
    skip = nn.Conv(8, 3, padding=1)(b.input("x", "float32", ["N", 2, "H", "W"])).relu()
    h, middle = skip.max_pool([2, 2], strides=[2, 2]), nn.Conv(8, 3, padding=1)
    if place == "branch":
        with b.if_(h.sum() < 1e9) as cond:
            cond.yield_(middle(h).tanh())
        with cond.else_():
            cond.yield_(h)
        h = cond.result()
    elif place == "loop":
        with b.loop(2, carry=[h]) as loop:
            loop.yield_(middle(loop.carried[0]).tanh())
        h = loop.result()
    logits = nn.Conv(3, 1)(b.op.Concat(nn.ConvTranspose(4, 2, stride=2)(h), skip, axis=1))
    return losses.cross_entropy(logits, b.input("label", "int64", ["N", "H", "W"]), axis=1)


def pictures(*shape):
    labels = np.random.default_rng(0).integers(3, size=shape)
    return {"x": sample(shape[0], 2, *shape[1:], dtype="float32"), "label": labels}


@pytest.mark.parametrize(("place", "opset"), [("root", 10), ("root", 21), ("branch", 13), ("loop", 21)])
def test_a_network_for_any_size(place, opset):
    b, feeds = Builder(opset), pictures(2, 6, 10)
    loss = segmenter(b, place)
    expected = b.run(b.grad(loss, list(b.params.values())), feeds)
    trainer, _, gradients = step(b, loss, feeds)
    for actual, wanted in zip(gradients.values(), expected, strict=True):
        assert_near(actual, wanted, 1e-3)
    feeds, model = pictures(3, 2, 4), trainer.step_model()
    assert [entry.domain for entry in model.opset_import] == [""]
    assert run_model(model, feeds | trainer.state())["loss"] == pytest.approx(trainer.step(feeds), rel=1e-5)


@pytest.mark.parametrize("batch", [3, "N"])
@pytest.mark.parametrize("width", [5, "W"])
def test_a_large_batch_is_taken_image_by_image(b, monkeypatch, batch, width):
    monkeypatch.setattr(shifts, "_LARGE_IMAGE", 10)
    monkeypatch.setattr(shifts, "_LARGE_BATCH", 250)
    window, w = explicit(3, 1, 1, 1, 1), sample(3, 2, 3, 3, dtype="float32")
    y = b.input("x", "float32", [batch, 2, 4, width]).conv(b.param("w", w), pads=[1] * 4)
    loss = (y * b.input("g", "float32", y.shape)).sum()
    for rows in [3, 2, 0] if batch == "N" else [3]:
        x, g = sample(rows, 2, 4, 5, dtype="float32"), sample(rows, 3, 4, 5, dtype="float32", seed=1)
        assert_near(step(b, loss, {"x": x, "g": g})[2]["w"], correlation(x, w, g, [window] * 2)[2])


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("symbolic", [False, True])
def test_automatic_pads(b, auto_pad, symbolic):
    x, w, g = (sample(*shape, dtype="float32") for shape in [(2, 3, 7), (4, 3, 4), (2, 4, 7)])
    y = image_of(b, x, symbolic).conv(b.param("w", w), auto_pad=auto_pad)
    ends = (1, 2) if auto_pad == "SAME_UPPER" else (2, 1)
    expected, dx, dw = correlation(x, w, g, [explicit(4, 1, 1, *ends)])
    _, loss, gradients = step(b, (y * g).sum(), {"x": x})
    assert loss == pytest.approx((expected * g).sum(), abs=1e-3)
    assert_near(gradients["w"], dw)
    assert_near(gradients["shift"], dx.sum(0))


def test_too_few_channels_fail_the_step(b):
    y = b.input("x", "float32", ["N", "C", 4, 4]).conv(b.param("w", sample(16, 16, 3, 3, dtype="float32")))
    with pytest.raises(RunError, match="Conv"):
        Trainer((y * y).sum(), optim.SGD()).step({"x": sample(1, 12, 4, 4, dtype="float32")})


def test_no_rows_and_bad_pixels(b):
    trainer, before = Trainer(segmenter(b, "root"), optim.SGD(1)), b.get_weights()
    assert trainer.step(pictures(0, 4, 4)) == 0
    feeds = pictures(1, 4, 4)
    feeds["x"][0, 0, 0, 0] = np.nan
    with pytest.raises(NonFiniteError, match="'x'"):
        trainer.step(feeds)
    np.testing.assert_equal(b.get_weights(), before)


@pytest.mark.parametrize("has_kernels", [True, False])
def test_blocked_kernels_run_where_the_processor_has_them(b, monkeypatch, has_kernels):
    if not has_kernels:
        monkeypatch.setattr(blocked, "block_size", lambda: 0)
    ops = Trainer(segmenter(b, "root"), optim.SGD()).profile(pictures(1, 4, 4), runs=1).by_op
    assert ("ReorderInput" in ops) == bool(blocked.block_size())
