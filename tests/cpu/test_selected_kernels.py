"""The kernels that a step picks for products and sums give the loss and the gradients of the same graph in float64."""

import numpy as np
import pytest
from helpers import sample
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from builder import Builder, NonFiniteError, Trainer, nn, optim
from builder._cpu.dense import products, sums
from builder._cpu.nchwc import block_size

needs_blocks = pytest.mark.skipif(not block_size(), reason="onnxruntime has no NCHWc kernels for this processor")


@pytest.fixture(autouse=True, scope="module")
def at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        for name, limit in {"_MIN_ROWS": 1, "_MIN_BLOCK": 1, "_MIN_DEPTH": 1, "_MIN_FROZEN_DEPTH": 1}.items():
            patch.setattr(products, name, limit)
        patch.setattr(sums, "_MIN_SIZE", 1)
        patch.setattr(sums, "_MIN_TERMS", 2)
        yield


def gradients_of(trainer, names):
    """SGD keeps a gradient as its momentum, which decays to nothing."""
    return [trainer.state()[f"optim.{name}.momentum_buffer"] for name in names]


def check(model, shape, *fed_shapes, opset=21, **options):
    """Compares steps on each of the `fed_shapes` with `b.grad` in float64. Gives the ops that the first one ran."""
    graphs = []
    for dtype in ("float32", "float64"):
        b = Builder(opset)

        def weight(*sizes, b=b, dtype=dtype):
            array = sample(*sizes, dtype="float32", seed=len(b.params)) / np.float32(max(sizes, default=1) ** 0.5)
            return b.param(f"w{len(b.params)}", array.astype(dtype))

        y = model(b.input("x", dtype, shape) + weight(shape[-1]), weight)
        graphs.append((b, (y * (y / 4 + 1)).sum()))
    (b, loss), (twin, exact) = graphs
    trainer = Trainer(loss, optim.SGD(1e-30, momentum=1e-30), threads=2, **options)
    for fed in fed_shapes:
        feeds = {"x": sample(*fed, dtype="float32")}
        expected_loss, *expected = twin.run([exact, *twin.grad(exact, list(twin.params.values()))], feeds)
        assert trainer.step(feeds) == pytest.approx(expected_loss, rel=1e-4, abs=1e-3)
        scale = max(1, *(np.abs(each).max() for each in expected))
        for actual, wanted in zip(gradients_of(trainer, b.params), expected, strict=True):
            assert_allclose(actual, wanted, rtol=0, atol=2e-5 * scale)
    return trainer.profile({"x": sample(*fed_shapes[0], dtype="float32")}, runs=1).by_op


def gemm(x, w, *bias, **attrs):
    y = x.builder.op.Gemm(x.flatten(-1).T if attrs.get("transA") else x.flatten(-1), w, *bias, **attrs)
    return y.reshape(*x.shape[:-1], y.shape[1])


def branched(x, weight):
    w, bias = weight(x.shape[-1], 16), weight(x.shape[-1])
    with x.builder.if_(x.sum() > 0) as cond:
        cond.yield_((x + bias).relu() @ w)
    with cond.else_():
        cond.yield_((x.tanh() * bias) @ w)
    return cond.result()


def looped(x, weight):
    w = weight(x.shape[-1], x.shape[-1])
    with x.builder.loop(2, carry=[x]) as loop:
        loop.yield_((loop.carried[0] @ w).tanh() * x)
    return loop.result()


LAYERS = {
    "wider": lambda x, weight: x @ weight(x.shape[-1], 80),
    "narrower": lambda x, weight: x @ weight(16, x.shape[-1]).T,
    "odd width": lambda x, weight: x @ weight(x.shape[-1], 20),
    "Gemm": lambda x, weight: gemm(x, weight(32, x.shape[-1]), weight(32), transB=1),
    "transposed twice": lambda x, weight: gemm(x, weight(x.shape[-1], 32), transA=1),
    "scaled Gemm": lambda x, weight: gemm(x, weight(x.shape[-1], 32), weight(1, 32), alpha=0.5),
    "bias": lambda x, weight: weight(x.shape[-1]) + x,
    "relu": lambda x, weight: x.relu(),
    "gated": lambda x, weight: x * (x @ weight(x.shape[-1], x.shape[-1])).sigmoid(),
    "read twice": lambda x, weight: (x + weight(x.shape[-1])).relu() - x * weight(),
    "masked": lambda x, weight: x.builder.where(x > 0.1, x, x * x) + (x < 0).astype(x.dtype)[..., ::-1],
    "centred": lambda x, weight: x - x.tanh() * x.mean(-1, keepdims=True),
    "column sums": lambda x, weight: x + x.sum(list(range(x.ndim - 1))).tanh(),
    "regrouped": lambda x, weight: x.reshape(*x.shape[:-1], 4, x.shape[-1] // 4).tanh().reshape(x.shape),
    "branch": branched,
    "loop": looped,
}
# Each has the declared shape, and then those that are fed: whole blocks of rows, odd rows, few, and none.
SHAPES = [
    (["N", "T", 32], (4, 8, 32), (3, 7, 32), (1, 2, 32), (0, 5, 32), (2, 0, 32)),
    (["N", 16, 48], (2, 16, 48), (0, 16, 48)),
    (["N", 16], (48, 16), (1, 16), (0, 16)),
    ([2, 16, 32], (2, 16, 32)),
    ([21, 16], (21, 16)),
]


@needs_blocks
@pytest.mark.slow
@settings(max_examples=settings().max_examples // 2)
@given(st.lists(st.sampled_from(list(LAYERS)), max_size=5), st.sampled_from(SHAPES), st.sampled_from([13, 21]))
def test_drawn_layers(names, shapes, opset):
    def model(x, weight):
        for name in ["wider", *names]:
            x = LAYERS[name](x, weight)
        return x

    check(model, *shapes, opset=opset)


def feed_forward(x, weight):
    return (x @ weight(32, 96) + weight(96)).relu() @ weight(96, 32) + weight(32)


@needs_blocks
@pytest.mark.usefixtures("kernel_cache")
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_between_two_products(name, compiles):
    def model(x, weight):
        return LAYERS["narrower"](LAYERS[name](x @ weight(32, 48), weight), weight)

    assert "Conv" in check(model, *SHAPES[0], compile=compiles)


@needs_blocks
def test_a_feed_forward_layer_runs_in_blocks_unless_it_has_few_rows():
    ops = check(feed_forward, ["N", 32], (32, 32))
    assert "Conv" in ops
    assert not {"Gemm", "FusedGemm", "FusedMatMul", "Relu"} & set(ops)
    assert "Conv" not in check(feed_forward, ["N", 32], (4, 32))


@needs_blocks
def test_a_nan_passes_the_relu_of_a_frozen_product(b):
    h = (b.input("x", "float32", ["N", 16]) @ sample(16, 16, dtype="float32")).relu()
    trainer, x = Trainer((h * b.param("scale", 1.0)).sum(), optim.SGD()), np.ones((16, 16), "float32")
    assert "Relu" not in trainer.profile({"x": x}, runs=1).by_op
    x[3, 5] = np.nan
    with pytest.raises(NonFiniteError):
        trainer.step({"x": x})


@pytest.mark.parametrize("transposed", [False, True])
def test_the_gradients_of_thin_weights(transposed):
    def adapter(x, weight):
        return x @ weight(4, 130).T @ weight(130, 4).T if transposed else x @ weight(130, 4) @ weight(4, 130)

    check(adapter, ["N", "T", 130], (3, 5, 130), (0, 5, 130))


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axes", [[0], [0, 1], [1, 0, -2], [1], [0, 2]])
@pytest.mark.parametrize("shape", [[3, 16, 2, 20], ["A", 16, "B", 20], [3, 16, "B", 20]])
def test_sums_and_means_over_the_first_axes(shape, axes, keepdims):
    def model(x, weight):
        return x.sum(axes, keepdims=keepdims).tanh() + x.tanh().mean(axes, keepdims=keepdims)

    check(model, shape, (3, 16, 2, 20))


def test_a_sum_over_axes_that_are_fed(b):
    x, axes = b.param("x", sample(4096, 32, dtype="float32")), b.input("axes", "int64", [1])
    trainer = Trainer(b.op.ReduceSum(x, axes).abs().sum(), optim.SGD(0))
    for axis in (0, 1):
        assert trainer.step({"axes": [axis]}) == pytest.approx(abs(b.run(x).sum(axis)).sum(), rel=1e-4)


def test_scaled_sums_round_as_their_two_ops_do(b):
    weights, slopes = sample(40, 3, 3, 3, dtype="float32"), sample(40, 3, 3, 3, dtype="float32", seed=1)
    trainer = Trainer((b.param("w", weights) * slopes).sum(), optim.SGD(0.3, momentum=0.7), compile=False)
    velocity = np.zeros_like(weights)
    for _ in range(3):
        trainer.step({})
        velocity = velocity * np.float32(0.7) + slopes
        weights = weights - np.float32(0.3) * velocity
    assert_array_equal(b.get_weights()["w"], weights)
    assert "GatedAdd" in trainer.profile({}, runs=1).by_op


@pytest.mark.slow
@given(st.permutations(range(4)), st.permutations(range(4)), st.permutations(range(4)), st.data())
def test_products_of_transposed_batches(first, second, after, data):
    reshaped, factor = data.draw(st.booleans()), data.draw(st.sampled_from([None, "trained", "a row"]))

    def model(x, weight):
        keys = (x * weight(3)).transpose(second)
        keys = keys.reshape(9, 3, 3).reshape(3, 3, 3, 3) if reshaped else keys
        keys = keys / (weight() + 3) if factor == "trained" else keys * weight(3) if factor else keys
        return (x.tanh().transpose(first) @ keys).transpose(after) * weight(3, 3, 3, 3)

    check(model, [3, 3, 3, 3], (3, 3, 3, 3))


@pytest.mark.usefixtures("kernel_cache")
@pytest.mark.parametrize("compiles", [False, True])
def test_attention_as_exporters_write_it(compiles):
    def attention(x, weight):
        batch, length, _ = x.shape
        q, k, v = (part.reshape(batch, length, 2, 16).swapaxes(1, 2) for part in (x @ weight(32, 96)).split(32, 2))
        k = k.reshape(batch * 2, length, 16).mT.reshape(batch, 2, 16, length)
        return (((q * 0.5) @ (k * 0.5)).softmax(-1) @ v).swapaxes(1, 2).reshape(x.shape)

    ops = check(attention, *SHAPES[0], compile=compiles)
    assert not compiles or not {"Transpose", "Split"} & set(ops)


def test_a_step_model_has_none_of_these_ops(b):
    x = b.input("x", "float32", ["N", 16, 32])
    trainer = Trainer(nn.Linear(32)(nn.Linear(64)(x).relu()).sum(), optim.Adam())
    assert [entry.domain for entry in trainer.step_model().opset_import] == [""]


@pytest.mark.usefixtures("kernel_cache")
@pytest.mark.parametrize("beta", [1.0, 0.5])
def test_the_gates_of_a_compiled_cell(beta):
    def cell(x, weight):
        totals = x.builder.op.Gemm(x[:, :20], weight(256, 20), x, transB=1, alpha=2.0, beta=beta)
        gate, new = totals.split(128, 1)
        return gate.sigmoid() * new.tanh()

    assert "Split" not in check(cell, ["N", 256], (5, 256), (0, 256), compile=True)
