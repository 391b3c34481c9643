"""A step's lowered and tuned forms give the gradient of the graph as written, on data that is not generic.

That is data with exact zeros, ties, constant regions, fill values, masks, and very small or large numbers.
"""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sessions import lowered_ops

from builder import Builder, Trainer, nn, optim
from builder._cpu import convolution
from builder._cpu.winograd import tilings
from verify._window import Window

LOWEST = np.finfo("float32").min
seeds = st.integers(0, 2**16)


@pytest.fixture(autouse=True, scope="module")
def at_any_size():
    """Lowers even the smallest convolution, with tiles of two outputs wherever they are allowed."""

    def largest_tiles(x, w, windows, limit, in_pairs):
        return [[*tilings(window, size, in_pairs)][-1] for window, size in zip(windows, x.shape[2:], strict=True)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_MIN_WORK", 0)
        patch.setattr(convolution, "_cheapest", largest_tiles)
        yield


def step_gradients(b, loss, feeds):
    """The loss and the gradients of one step, which SGD keeps as its first momentum, and the step's ops."""
    trainer = Trainer(loss, optim.SGD(1e-30, momentum=0.5), threads=1)
    value = trainer.step(feeds)
    state = trainer.state()
    return value, {name: state[f"optim.{name}.momentum_buffer"] for name in b.params}, lowered_ops(trainer)


def assert_near(actual, expected, name):
    """Relative to the largest element, however small that is."""
    assert_allclose(actual, expected, rtol=0, atol=1e-4 * float(np.abs(expected).max()) + 1e-42, err_msg=name)


def check_step(b, y, feeds):
    """Gives the gradients of a weighted sum of `y`, the weights of that sum, and the step's ops."""
    weights = np.random.default_rng(0).uniform(0.5, 1.5, b.run(y, feeds).shape).astype("float32")
    loss = (y * weights).sum()
    expected_loss, size, *expected = b.run([loss, abs(y).sum(), *b.grad(loss, list(b.params.values()))], feeds)
    value, gradients, ops = step_gradients(b, loss, feeds)
    assert value == pytest.approx(expected_loss, rel=0, abs=1e-4 * float(size) + 1e-42)
    for name, gradient in zip(b.params, expected, strict=True):
        assert_near(gradients[name], gradient, name)
    return gradients, weights, ops


def normal(rng, *shape):
    return rng.standard_normal(shape, "float32")


def picture(rng, background, channels=3):
    """A few random strokes on a constant background."""
    image = np.full((2, channels, 13, 12), background, "float32")
    for row, column in rng.integers(0, 11, (2, 2)):
        stroke = image[..., row : row + 3, column : column + 2]
        stroke[...] = normal(rng, *stroke.shape)
    return image


def trained_input(b, image):
    """With a gradient of its own, so that the first convolution is tiled too."""
    return b.param("image", image)


windows = st.builds(
    Window, st.integers(1, 7), st.integers(1, 3), st.integers(1, 3), st.integers(0, 4), st.integers(0, 4),
    st.just("NOTSET"), st.just(False),
)  # fmt: skip


@given(windows, st.integers(1, 14))
def test_an_output_takes_only_products_of_its_receptive_field(window, size):
    assume(window.count(size) > 0)
    reads = np.arange(window.count(size))[:, None] * window.stride + np.arange(window.kernel) * window.dilation
    field = (reads[..., None] - window.begin == np.arange(size)).any(1)
    for tiling in tilings(window, size):
        assert_array_equal(np.einsum("opt,pti->oi", abs(tiling.outputs), abs(tiling.inputs)) > 0, field)
        assert abs(tiling.inputs).sum(2).max() <= 1


@pytest.mark.slow
@given(
    seeds,
    st.sampled_from([0, 0.7]),
    st.sampled_from([1e-20, 1, 1e20]),
    st.lists(st.tuples(st.sampled_from([1, 2, 3, 5]), st.integers(1, 2), st.integers(1, 2)), min_size=1, max_size=2),
    st.sampled_from([None, "max_pool", "avg_pool"]),
    st.booleans(),
)
def test_drawn_networks_on_a_constant_background(seed, background, scale, layers, pool, first_layer):
    rng, b = np.random.default_rng(seed), Builder()
    image = picture(rng, background) * np.float32(scale)
    h = b.input("x", "float32", ["N", *image.shape[1:]]) if first_layer else trained_input(b, image)
    for index, (kernel, stride, dilation) in enumerate(layers):
        w, bias = b.param(f"w{index}", normal(rng, 3, 3, kernel, kernel)), b.param(f"b{index}", np.zeros(3, "float32"))
        pads = [dilation * (kernel // 2)] * 4
        h = h.conv(w, bias, strides=[stride] * 2, dilations=[dilation] * 2, pads=pads).relu()
    h = getattr(h, pool)([2, 2], strides=[2, 2]) if pool else h
    *_, ops = check_step(b, h, {"x": image} if first_layer else {})
    assert not {"Conv", "MaxPool", "AveragePool"} & set(ops)


@pytest.mark.slow
@pytest.mark.parametrize("background", [0, 0.7])
@pytest.mark.parametrize("kernel", [3, 5])
def test_a_constant_background_as_in_pytorch(b, background, kernel):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    arrays = {"image": picture(rng, background), "w": normal(rng, 4, 3, kernel, kernel), "bias": np.zeros(4, "float32")}
    x, w, bias = (b.param(name, array) for name, array in arrays.items())
    gradients, weights, _ = check_step(b, x.conv(w, bias).relu().max_pool([2, 2], strides=[2, 2]), {})
    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays.values()]
    torch.max_pool2d(torch.conv2d(*tensors).relu(), 2).backward(torch.tensor(weights))
    for name, tensor in zip(arrays, tensors, strict=True):
        assert_near(gradients[name], tensor.grad.numpy(), name)


@pytest.mark.slow
@pytest.mark.parametrize("fill", [-9999, 1e20, 9.97e36, LOWEST])
@pytest.mark.parametrize("kernel", [2, 3, 7])
@pytest.mark.parametrize("columns", [2, 3])
def test_a_fill_value_that_the_loss_does_not_see(b, fill, kernel, columns):
    rng = np.random.default_rng(0)
    image, w = normal(rng, 2, 3, 8, 12), normal(rng, 2, 3, kernel, kernel) / 1000
    image[..., :columns] = image[..., -1:] = fill
    y = trained_input(b, image).conv(b.param("w", w))[..., columns:-1]
    gradients, weights, ops = check_step(b, y, {})
    patches = np.lib.stride_tricks.sliding_window_view(image[..., columns:-1], (kernel, kernel), (2, 3))
    assert_near(gradients["w"], np.einsum("nfij,ncijkl->fckl", weights, patches), "w")
    assert not gradients["image"][..., :columns].any()
    assert "Conv" not in ops


@pytest.mark.parametrize("kind", ["masked", "pruned", "identity"])
def test_a_tap_of_zero_hides_its_input(b, kind):
    rng = np.random.default_rng(0)
    w, mask = normal(rng, 3, 3, 3, 3), (np.arange(9) < 4).astype("float32").reshape(3, 3)
    identity = np.pad(np.eye(3, dtype="float32")[..., None, None], [(0, 0), (0, 0), (1, 1), (1, 1)])
    kernel = b.param("w", w) * mask if kind == "masked" else b.param("w", w * mask if kind == "pruned" else identity)
    h = trained_input(b, picture(rng, 0)).conv(kernel, b.param("bias", np.zeros(3, "float32")), pads=[1] * 4)
    check_step(b, h.relu(), {})


@pytest.mark.parametrize("scale", [1e-20, 1])
def test_ties_that_a_bias_makes_in_a_max_pool(b, scale):
    rng = np.random.default_rng(0)
    x = trained_input(b, normal(rng, 2, 3, 6, 6) * np.float32(scale))
    h = x.conv(b.param("w", normal(rng, 2, 3, 3, 3)), b.param("bias", np.ones(2, "float32")))
    check_step(b, h.relu().max_pool([2, 2], strides=[2, 2]), {})


@pytest.mark.slow
@given(seeds, st.integers(1, 4), st.integers(1, 4), st.sampled_from([0, -1e30, -np.inf]), st.booleans())
def test_ties_and_masks_in_a_max_pool(seed, down, across, hidden, relu):
    rng, b = np.random.default_rng(seed), Builder()
    image = rng.integers(-1, 2, (2, 1, 9, 8)).astype("float32")
    mask = np.where(rng.random(image.shape) < 0.5, hidden, 0).astype("float32")
    h = trained_input(b, image).conv(b.param("w", np.ones((1, 1, 1, 1), "float32"))) + mask
    y = (h.relu() if relu else h).max_pool([down, across], strides=[down, across])
    check_step(b, b.where(y > -9, y, 0), {})


MAGNITUDES = [0, 1e-44, 1e-40, 1e-20, 1e-5, 0.5, 1, 3, 6, 20, 1e5, 1e20]
ELEMENTWISE = {
    "relu": lambda b, x: x.relu(),
    "leaky relu": lambda b, x: b.op.LeakyRelu(x),
    "thresholded relu": lambda b, x: b.op.ThresholdedRelu(x),
    "clip": lambda b, x: x.clip(0, 6),
    "hard swish": lambda b, x: b.op.HardSwish(x),
    "abs": lambda b, x: abs(x),
    "maximum": lambda b, x: b.op.Max(x, 1.0),
    "root of a relu": lambda b, x: x.relu().sqrt(),
    "guarded log": lambda b, x: b.where(x > 1e-30, x, 1).log(),
    "exported gelu": lambda b, x: x * (b.op.Erf(x / 2**0.5) + 1) * 0.5,
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_each_slope_at_any_magnitude(b, name):
    points = np.float32([*MAGNITUDES, *(-size for size in MAGNITUDES)])
    x = b.param("x", points)
    loss = ELEMENTWISE[name](b, x).sum()
    expected = b.run(b.grad(loss, [x])[0], {})
    assert_allclose(step_gradients(b, loss, {})[1]["x"], expected, rtol=1e-5, atol=1e-6)


@given(seeds, st.sampled_from([5, 100]), st.integers(0, 12))
def test_each_row_of_an_embedding_keeps_its_own_magnitude(seed, rows, count):
    rng, b = np.random.default_rng(seed), Builder()
    positions = rng.integers(-3, 3, count)
    cotangent = (rng.uniform(1, 2, (count, 2)) * 1e10 ** (positions % rows % 5 - 2)[:, None]).astype("float32")
    picked = b.op.Gather(b.param("table", normal(rng, rows, 2)), b.input("positions", "int64", ["N"]))
    loss = (picked * b.input("g", "float32", ["N", 2])).sum()
    expected = np.zeros((rows, 2))
    np.add.at(expected, positions, cotangent)
    assert_allclose(step_gradients(b, loss, {"positions": positions, "g": cotangent})[1]["table"], expected, rtol=1e-6)


@pytest.mark.parametrize("hidden", [-1e9, LOWEST, -np.inf])
@pytest.mark.parametrize("opset", [23, 25])
def test_attention_under_a_mask(opset, hidden):
    rng, b = np.random.default_rng(0), Builder(opset)
    mask = np.where([[1, 0, 1], [0, 0, 0], [0, 0, 1]], 0, hidden).astype("float32")
    check_step(b, b.op.Attention(*(b.param(name, normal(rng, 2, 2, 3, 4)) for name in "qkv"), mask), {})


@pytest.mark.parametrize("layer", [nn.LayerNorm, nn.RMSNorm, lambda: nn.GroupNorm(1)])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e15])
def test_normalizations_of_rows_of_zeros(b, layer, scale):
    image = normal(np.random.default_rng(0), 3, 4, 5) * np.float32(scale)
    image[0] = 0
    check_step(b, layer()(trained_input(b, image)), {})
