"""Each op under vmap, against a Python loop over the rows."""

import os

import numpy as np
import pytest
from algebra_cases import DRAWS
from helpers import choose, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from row_loops import check_vmap
from spatial_nodes import CASES

from builder import losses

pytestmark = pytest.mark.filterwarnings("ignore::verify.PortabilityWarning")

THOROUGH = os.environ.get("HYPOTHESIS_PROFILE") == "thorough"


def check_node(op, opset, inputs, attrs, outputs, data, seed):
    """Maps some of the inputs at the positions `data`. The other inputs are shared."""
    rng = np.random.default_rng(seed)
    mapped = [at for at in data if rng.random() < 0.6] or data[:1]
    arrays = [np.stack([inputs[at], inputs[at] * 0.9]) if at in mapped else inputs[at] for at in data]
    attrs = {name: value for name, value in attrs.items() if value is not None}

    def node(b, *xs):
        given = dict(zip(data, xs, strict=True))
        return b.emit(op, [given.get(at, x) for at, x in enumerate(inputs)], attrs, outputs)

    axes = tuple(0 if at in mapped else None for at in data)
    check_vmap(node, *arrays, in_axes=axes, loops=None, opset=opset, symbolic=seed % 2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(0, 24 if THOROUGH else 1, 2))
@pytest.mark.parametrize("op", [op for op in DRAWS if op not in ("SwiGLU", "Range", "Unique")])
def test_drawn_nodes(op, seed):
    case = DRAWS[op](seed)
    inputs = [x if x is None else np.asarray(x) for x in case.inputs]
    data = [at for at, x in enumerate(inputs) if x is not None and x.dtype.kind == "f"]
    check_node(op, case.opset, inputs, case.attrs, case.outputs, data, seed)


@pytest.mark.slow
@pytest.mark.parametrize("op", [op for op in CASES if op != "CausalConvWithState"])
@settings(max_examples=settings().max_examples // 40)
@given(data=st.data(), seed=st.integers(0, 99))
def test_drawn_spatial_nodes(op, data, seed):
    case = data.draw(CASES[op])
    mapped = [at for at, (name, x) in enumerate(case.inputs.items()) if name[0] == "x" and x is not None]
    check_node(case.op, case.opset, list(case.inputs.values()), case.attrs, case.outputs, mapped, seed)


def floats(*shape):
    return sample(*shape, dtype="float32")


INDICES = np.array([[[0, -1], [1, 1]], [[2, 0], [-3, 1]]])
IMAGES, KERNELS = floats(2, 2, 4, 5, 5), floats(2, 6, 2, 2, 3)
LABELS = np.array([[0, 2], [1, -100]])
# Each has a function and its arguments for two rows. None of them may need a loop.
COMMON = {
    "broadcast": (lambda b, x, y: b.where(x > y, x * y, y.clip(x.min(), 0.5)), floats(2, 3), floats(2, 2, 1)),
    "reduce": (lambda b, x: [x.sum(), x.max(-1), x.var(0, keepdims=True), x.argmin(0), x.cumsum(1)], floats(2, 3, 2)),
    "reduce a scalar": (lambda b, x: [x.sum(), b.op.ReduceL1(x)], floats(2)),
    "shapes": (
        lambda b, x: [x.T.reshape(-1, 2), x.flatten(0), x[None, ::-1, 1], b.op.Tile(x, [2, 1])],
        floats(2, 3, 2),
    ),
    "sizes": (lambda b, x: x.reshape(x.shape[1], -1) / x.size + b.arange(x.shape[0], dtype=x.dtype), floats(2, 3, 2)),
    "join": (lambda b, x, y: b.op.Concat(x.pad([1, 0, 0, 1], 2), y, axis=-2), floats(2, 3, 2), floats(2, 1, 3)),
    "wrap": (lambda b, x: x.pad([1, 0, 0, 2], mode="wrap"), floats(2, 3, 2)),
    "gather": (lambda b, x, i: [b.op.Gather(x, i, axis=1), x[:, i[0, 0]]], floats(2, 2, 3, 2), INDICES),
    "elements": (lambda b, x, i: [b.op.GatherElements(x, i, axis=1), x[i[0] % 2, i[1]]], floats(2, 2, 3), INDICES),
    "scatter": (
        lambda b, x, i: b.op.ScatterND(x, i[:, :1], x[:2] * 2),
        floats(2, 3, 2),
        INDICES % 2 + [[[0], [0]], [[0], [1]]],
    ),
    "one hot": (lambda b, i: b.op.OneHot(i, 3, np.float32([0, 1]), axis=1), INDICES),
    "products": (
        lambda b, x, y: [x @ y, y.T @ x[0], x[0] @ y, x[0] @ x[1], x[None] @ y[:, 0]],
        floats(2, 2, 3),
        floats(2, 3, 4),
    ),
    "gemm": (
        lambda b, x, y, c: b.op.Gemm(x, y, c, transB=1, alpha=2.0),
        floats(2, 2, 3),
        floats(2, 4, 3),
        floats(2, 4),
    ),
    "conv": (
        lambda b, x, w, c: x.conv(w, c, group=2, strides=[2, 1], pads=[1, 0, 0, 2], dilations=[1, 2]),
        IMAGES,
        KERNELS,
        floats(2, 6),
    ),
    "pools": (lambda b, x: [*b.emit("MaxPool", [x], {"kernel_shape": [2, 3]}, 2), x.avg_pool([2, 2])], IMAGES),
    "norms": (
        lambda b, x, s: [b.op.LayerNormalization(x, s), x.softmax(0), x.log_softmax()],
        floats(2, 3, 4),
        floats(2, 4),
    ),
    "loss": (lambda b, x, i: losses.cross_entropy(x, i), floats(2, 2, 3), LABELS),
    "lstm": (
        lambda b, x: b.emit("LSTM", [x, floats(1, 8, 3), floats(1, 8, 2)], {"hidden_size": 2}, 3),
        floats(2, 4, 2, 3),
    ),
}


@pytest.mark.parametrize("name", COMMON)
def test_common_ops_and_their_gradients_need_no_loop(name):
    function, *arrays = COMMON[name]

    def with_gradients(b, *xs):
        ys = function(b, *xs)
        ys = list(ys) if isinstance(ys, list | tuple) else [ys]
        reals = [x for x in xs if x.dtype.kind == "f"]
        total = sum(y.sin().sum() for y in ys if y.dtype.kind == "f")
        return ys + (b.grad(total, reals) if reals and name != "lstm" else [])

    check_vmap(with_gradients, *arrays, gradients=False)
    for mapped in range(len(arrays)):
        axes = tuple(0 if at == mapped else None for at in range(len(arrays)))
        check_vmap(function, *(x if at == mapped else x[0] for at, x in enumerate(arrays)), in_axes=axes)


def test_an_op_with_no_rule_gets_a_loop_of_its_own():
    check_vmap(lambda b, x: x.sin().pad([1, 2], x[0]).cos(), floats(3, 2), loops=1, symbolic=True)


def test_shapes_may_differ_by_row_inside_the_function():
    check_vmap(lambda b, x: x * x[x > 0].sum(), floats(3, 4), loops=1)


@pytest.mark.parametrize("opset", [11, 13, 17])
def test_old_opsets(opset):
    def function(b, x):
        return choose(b, x.sum() > 0, lambda: b.op.Softmax(x, axis=1).ravel(), lambda: (b.op.ReduceMax(x) * x).ravel())

    check_vmap(function, floats(4, 2, 2, 2), opset=opset)


def test_quantized_products_need_no_loop():
    kernel, matrix = (np.arange(6, dtype="uint8").reshape(shape) for shape in ([3, 2, 1, 1], [2, 3]))
    scale, zero = np.float32(0.5), np.uint8(3)

    def products(b, x):
        return [
            b.op.MatMulInteger(x, matrix, zero),
            b.op.ConvInteger(x, kernel, zero),
            b.op.QLinearMatMul(x, scale, zero, matrix, scale, zero, scale, zero),
            b.op.QLinearConv(x, scale, zero, kernel, scale, zero, scale, zero),
        ]

    check_vmap(products, np.arange(24, dtype="uint8").reshape(3, 1, 2, 2, 2))
