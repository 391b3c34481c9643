"""The trainer's own forms of depthwise convolutions, batch norms and Clips, against the ops as written."""

import numpy as np
import pytest
from helpers import sample
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from builder import Builder, NonFiniteError, Trainer, nn, optim
from builder._cpu import depthwise
from builder._cpu.lowering import lower
from builder._cpu.nchwc import block_size
from builder._ir.walk import Live
from verify._window import Window

pytestmark = pytest.mark.usefixtures("kernel_cache")
both_ways = pytest.mark.parametrize("native", [False, pytest.param(True, marks=pytest.mark.slow)])


@pytest.fixture(autouse=True, scope="module")
def at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(depthwise, "_MIN_SIZE", 0)
        yield


def floats(*shape, seed=0):
    return sample(*shape, dtype="float32", seed=seed)


def param(b, *shape):
    return b.param(f"p{len(b.params)}", floats(*shape, seed=len(b.params) + 1))


def lowered_ops(b, ys, native):
    return {node.op for node in Live(lower(ys[0]._graph, ys, list(b.params.values()), native).outputs).nodes}


def check_step(b, ys, feeds, native):
    """A step of SGD at a rate of 1 takes the gradient that `b.grad` finds through the ops as written."""
    arrays = b.run(ys, feeds, training=True)
    loss = sum((y.ravel() * (y.ravel() / 4 + floats(array.size))).sum() for y, array in zip(ys, arrays, strict=True))
    expected_loss, *gradients = b.run([loss, *b.grad(loss, list(b.params.values()))], feeds, training=True)
    trainer, before = Trainer(loss, optim.SGD(1), compile=native), b.get_weights()
    assert trainer.step(feeds) == pytest.approx(expected_loss, rel=1e-4, abs=1e-4)
    after = b.get_weights()
    for name, gradient in zip(b.params, gradients, strict=True):
        assert_allclose(before[name] - after[name], gradient, atol=1e-4 * max(1, np.abs(gradient).max()), err_msg=name)


def convolve(b, x, down, across, multiplier=1):
    channels = x.shape[1]
    return (x + param(b, 1, *x.shape[1:])).conv(
        param(b, channels * multiplier, 1, down.kernel, across.kernel),
        param(b, channels * multiplier),
        group=channels,
        strides=[down.stride, across.stride],
        dilations=[down.dilation, across.dilation],
        pads=[down.begin, across.begin, down.end, across.end],
    )


windows = st.builds(
    Window, st.integers(1, 5), st.integers(1, 3), st.integers(1, 3), st.integers(0, 3), st.integers(0, 3),
    st.just("NOTSET"), st.just(False),
).filter(lambda window: window.count(7) > 0 and max(window.begin, window.end) < window.extent)  # fmt: skip


@pytest.mark.slow
@settings(max_examples=20)
@given(windows, windows, st.sampled_from([2, 8, 32]), st.integers(1, 2), st.sampled_from(["N", 1, 3]), st.booleans())
def test_drawn_windows(down, across, channels, multiplier, batch, by_taps):
    b = Builder()
    y = convolve(b, b.input("x", "float32", [batch, channels, 7, 10]), down, across, multiplier)
    with pytest.MonkeyPatch.context() as patch:  # the forms for generated kernels, without the time to compile them
        patch.setattr("builder._train.step.compiler.fuse", lambda graph, outputs: (lower(graph, outputs, ()), None))
        check_step(b, [y], {"x": floats(2 if batch == "N" else batch, channels, 7, 10)}, by_taps)


@pytest.mark.slow
@settings(max_examples=20)
@given(st.lists(windows, min_size=1, max_size=2), st.sampled_from([3, 16]), st.integers(1, 2), st.booleans())
def test_signals_and_symbolic_sizes(axes, channels, multiplier, symbolic):
    b, sizes = Builder(), [11, 8][: len(axes)]
    x = b.input("x", "float32", ["N", channels, *("HW"[: len(axes)] if symbolic else sizes)])
    y = (x + param(b, channels, *[1] * len(axes))).conv(
        param(b, channels * multiplier, 1, *(window.kernel for window in axes)),
        param(b, channels * multiplier),
        group=channels,
        strides=[window.stride for window in axes],
        dilations=[window.dilation for window in axes],
        pads=[window.begin for window in axes] + [window.end for window in axes],
    )
    assert "Conv" not in lowered_ops(b, [y], False) or not block_size()
    check_step(b, [y], {"x": floats(2, channels, *sizes)}, False)


@both_ways
def test_usual_windows(b, native):
    x = b.input("x", "float32", ["N", 16, 9, 8])
    ys = [
        convolve(b, x, *[Window(kernel, stride, dilation, pad, pad, "NOTSET", False)] * 2)
        for kernel, stride, dilation, pad in [(3, 1, 1, 1), (3, 2, 1, 1), (3, 1, 2, 2), (5, 2, 1, 2), (2, 2, 1, 0)]
    ]
    ys += [
        ys[0].conv(param(b, 16, 1, 3, 3), group=16, strides=[2, 2], auto_pad=f"SAME_{s}") for s in ("UPPER", "LOWER")
    ]
    assert "Conv" not in lowered_ops(b, ys, native) or not (native or block_size())
    check_step(b, ys, {"x": floats(3, 16, 9, 8)}, native)


def in_a_loop(b, h):
    w = param(b, 16, 1, 3, 3)
    with b.loop(2, carry=[h]) as loop:
        (state,) = loop.carried
        loop.yield_(state.conv(w, group=16, pads=[1] * 4).tanh())
    return loop.result()


def in_a_branch(b, h):
    with b.if_(h.mean() < 100) as cond:
        cond.yield_(nn.BatchNorm()(nn.Conv(16, 3, padding=1, groups=16, bias=False)(h)))
    with cond.else_():
        cond.yield_(h)
    return cond.result()


def centred(h):
    return h - h.mean([0, 2, 3], keepdims=True)


BETWEEN = [
    lambda b, h: nn.BatchNorm()(h).clip(-0.5, 1),
    lambda b, h: (nn.BatchNorm(affine=False)(h) + h).relu(),
    lambda b, h: param(b, 16, 1, 1) * centred(h) + h.var([0, 2, 3], keepdims=True),
    # These only look like a batch norm.
    lambda b, h: (h - b.stop_gradient(h.mean([0, 2, 3], keepdims=True))) * param(b, 16, 1, 1),
    lambda b, h: (h - h.mean([0, 2, 3])) * param(b, 16, 1, 1),
    lambda b, h: (h.tanh() - h.mean([0, 2, 3], keepdims=True)) * param(b, 16, 1, 1),
    lambda b, h: centred(h) * param(b, 16),
    lambda b, h: ((c := centred(h)) * c).mean([2, 3]),
    lambda b, h: h.clip(1, -1) + h,
    lambda b, h: b.op.Pad(h, [0, 1, 2, 0, 1, 0, -1, 3], 0.5) + b.op.Pad(h, [1, 0, 0, 1, 0, 1, 1, 2], mode="edge"),
    lambda b, h: nn.Linear(16)(h.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2) * param(b, 16, 1, 1) + h,
    lambda b, h: h.avg_pool([3, 16]) + h.avg_pool([20, 20], strides=[20, 20], ceil_mode=1, count_include_pad=1),
    in_a_branch,
    in_a_loop,
]


@both_ways
def test_what_follows_a_convolution(native):
    b = Builder(13 if native else 21)
    h = nn.Conv(16, 3, padding=1, groups=16)(b.input("x", "float32", ["N", 16, 3, 16]))
    check_step(b, [between(b, h) for between in BETWEEN], {"x": floats(2, 16, 3, 16)}, native)


@pytest.mark.parametrize("sizes", [[5], [1, 1], ["H", "W"], [2, 3, 4]])
def test_a_batch_norm_in_onnxs_own_order(b, sizes):
    x = b.input("x", "float32", ["N", 3, *sizes])
    image = floats(4, 3, *(size if isinstance(size, int) else 3 for size in sizes))
    h = (x * param(b, 3, *[1] * len(sizes))).sin()
    statistics = [0.0] * 3, [1.0] * 3
    fused = b.op.BatchNormalization(h, param(b, 3), param(b, 3), *statistics, training_mode=1)[0]
    check_step(b, [nn.BatchNorm()(h).relu(), fused], {"x": image}, False)


@both_ways
def test_a_batch_norm_keeps_its_digits_far_from_zero(b, native):
    image = floats(8, 16, 8, 8)
    shift = b.param("shift", np.full(image.shape, 1000, np.float32))
    h = (b.input("x", "float32", image.shape) + shift).conv(b.param("w", np.ones((16, 1, 1, 1), "f")), group=16)
    trainer = Trainer((nn.BatchNorm(affine=False)(h) ** 2).mean(), optim.SGD(), compile=native)
    assert trainer.step({"x": image}) == pytest.approx(1, abs=1e-4)


def test_a_window_longer_than_the_image_is_a_global_pool(b):
    y = param(b, 2, 3, 4, 5).avg_pool([9, 9], strides=[9, 9], ceil_mode=1, count_include_pad=1)
    assert "AveragePool" not in lowered_ops(b, [y], False)
    check_step(b, [y], {}, False)


def test_a_clip_passes_the_cotangent_at_its_limits(b):
    start = np.float32([-1, -0.0, 0, 3, 6, 7])
    Trainer(b.param("w", start).clip(0, 6).sum(), optim.SGD(1)).step({})
    assert_array_equal(start - b.get_weights()["w"], [0, 1, 1, 1, 1, 0])


@both_ways
def test_no_rows_and_bad_pixels(b, native):
    h = nn.Conv(16, 3, padding=1, groups=16)(b.input("x", "float32", ["N", 16, 4, 4]))
    loss = nn.Conv(16, 3, stride=2, groups=16)(h.clip(0, 6)).sum()
    trainer, before = Trainer(loss, optim.SGD(1), compile=native), b.get_weights()
    assert trainer.step({"x": np.zeros((0, 16, 4, 4))}) == 0
    with pytest.raises(NonFiniteError, match="'x'"):
        trainer.step({"x": np.full((1, 16, 4, 4), np.nan)})
    assert_equal(b.get_weights(), before)
