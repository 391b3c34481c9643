"""Worked examples at ties, kinks, masks and extreme values, where finite differences cannot judge."""

import math

import numpy as np
import pytest
from helpers import run_model, sample
from numpy.testing import assert_allclose, assert_array_equal

from builder import Builder, ConversionError, FeedError, MissingGradientError

pytestmark = pytest.mark.filterwarnings("ignore::verify.PortabilityWarning")

INF = math.inf
LOGITS = [[1e4, -1e4, 0], [1e4, 1e4, -INF], [-1e4, -1e4, -1e4]]
SOFTMAX = np.array([[1, 0, 0], [1 / 2, 1 / 2, 0], [1 / 3, 1 / 3, 1 / 3]])


def value_and_gradient(function, at, opset=29, dtype="float32", export=None):
    b, at = Builder(opset=opset), np.array(at, dtype)
    x = b.input("x", dtype, at.shape)
    y = function(b.op, x)
    results = {"y": y, "dx": b.grad(y, [x])[0]}
    return list(
        (run_model(b.to_onnx(results, opset=export), {"x": at}) if export else b.run(results, {"x": at})).values()
    )


def scatter(reduction):
    return lambda op, x: op.ScatterElements(x[:2], [0, 0, 1], x[2:], reduction=reduction)


GRADIENTS = {
    "sqrt_of_relu": (lambda op, x: x.relu().sqrt(), [-1, 0, 4], [0, 0, 0.25]),
    "leaky_relu": (lambda op, x: op.LeakyRelu(x, alpha=0.25), [0], [0.25]),
    "elu": (lambda op, x: op.Elu(x, alpha=0.25), [0], [0.25]),
    "hard_swish": (lambda op, x: op.HardSwish(x), [-3, 3], [0, 1]),
    "shrink": (lambda op, x: op.Shrink(x), [-0.5, 0.5], [0, 0]),
    "power_of_zero": (lambda op, x: 0**x, [0, 2], [0, 0]),
    "scatter_max": (scatter("max"), [1, 5, 1, 1, 2], [1 / 3, 1, 1 / 3, 1 / 3, 0]),
    "scatter_mul": (scatter("mul"), [2, 0, 0, 3, 0], [0, 0, 6, 0, 0]),
    "cumulative_product": (lambda op, x: op.CumProd(x, 0), [2, 0, 3, 0], [1, 8, 0, 0]),
    "top_k": (lambda op, x: op.TopK(x, [2])[0], [1, 1, 1], [1, 1, 0]),
    "unique": (lambda op, x: op.Unique(x), [3, 1, 3], [0.5, 1, 0.5]),
    "unique_unsorted": (lambda op, x: op.Unique(x, sorted=0) * [1, 4], [3, 1, 3], [0.5, 4, 0.5]),
    "norm_of_zeros": (lambda op, x: op.LpNormalization(x), [0, 0], [0, 0]),
    "singular": (lambda op, x: op.Det(x), [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
    "softmax": (lambda op, x: x.softmax()[:, 0], LOGITS, SOFTMAX[:, :1] * ([1, 0, 0] - SOFTMAX)),
    "log_softmax": (lambda op, x: x.log_softmax()[:, 1], LOGITS, [0, 1, 0] - SOFTMAX),
    "log_sum_exp": (lambda op, x: op.ReduceLogSumExp(x, [1]), [*LOGITS, [-INF] * 3], [*SOFTMAX, [0] * 3]),
    "log_cumulative_sum_exp": (lambda op, x: op.LogCumSumExp(x)[1:], [-INF, -1e4, 1e4, 1e4], [0, 1, 1.5, 0.5]),
    "cross_entropy": (
        lambda op, x: op.SoftmaxCrossEntropyLoss(x, [1, 0, 2], reduction="sum"),
        LOGITS,
        SOFTMAX - np.eye(3)[[1, 0, 2]],
    ),
    "ignored_labels": (lambda op, x: op.SoftmaxCrossEntropyLoss(x, [2] * 3, ignore_index=2), LOGITS, 0 * SOFTMAX),
    "ignored_mask": (
        lambda op, x: op.NegativeLogLikelihoodLoss(x[:2], [-1, 1], x[2], ignore_index=-1, reduction="sum"),
        [[-INF, 0], [-1, -2], [3, 4]],
        [[0, 0], [0, -4], [0, 2]],
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient_at_a_special_point(name):
    function, at, expected = GRADIENTS[name]
    assert_allclose(value_and_gradient(function, at)[1], expected, atol=1e-6)


NORMALIZATIONS = {
    "layer": lambda op, x, ones: op.LayerNormalization(x, ones[:1]),
    "instance": lambda op, x, ones: op.InstanceNormalization(x, ones, ones * 0),
    "group": lambda op, x, ones: op.GroupNormalization(x, ones, ones * 0, num_groups=2),
    "batch": lambda op, x, ones: op.BatchNormalization(x, ones, ones * 0, ones, ones, training_mode=1)[0],
    "mean_variance": lambda op, x, ones: op.MeanVarianceNormalization(x, axes=[2]),
}


@pytest.mark.parametrize("name", NORMALIZATIONS)
@pytest.mark.parametrize("export", [None, 13])
def test_normalizing_values_near_1000(name, export):
    normalize = NORMALIZATIONS[name]
    at, cotangent = (sample(1, 2, 16) * 2 + 1000).astype("float32").astype("float64"), sample(1, 2, 16, seed=1)
    standard = (at - at.mean(-1, keepdims=True)) / at.std(-1, keepdims=True)
    kept = cotangent - cotangent.mean(-1, keepdims=True) - standard * (cotangent * standard).mean(-1, keepdims=True)
    y, gradient = value_and_gradient(
        lambda op, x: normalize(op, x, np.ones(2, "float32")) * cotangent.tolist(), at, export=export
    )
    if name != "group" or export:  # onnxruntime runs the spec's function body, which does not centre first
        assert_allclose(y, standard * cotangent, atol=3e-4)
    assert_allclose(gradient, kept / at.std(-1, keepdims=True), atol=3e-4)


def test_a_constant_input_has_a_finite_mean_variance_gradient():
    y, gradient = value_and_gradient(lambda op, x: op.MeanVarianceNormalization(x, axes=[0], epsilon=0.5)[0], [3, 3])
    assert (y, gradient.tolist()) == (0, [1, -1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("name", "exact"), [("Expm1", np.expm1), ("Log1p", np.log1p)])
def test_small_arguments_keep_their_digits(name, exact, dtype):
    small = np.logspace(-30, 1.5, 200)
    at = np.array([*small, *-small, 0, -1, 1e30, INF, -INF, np.nan], dtype)
    with np.errstate(all="ignore"):
        expected = exact(at)
    y, _ = value_and_gradient(lambda op, x: getattr(op, name)(x), at, dtype=dtype)
    assert_allclose(y, expected, rtol=4 * np.finfo(dtype).eps)


def test_log_cumulative_sum_exp_of_extreme_values():
    at = [-INF, -INF, -1e4, 0, 1e4, INF, INF, np.nan, 1]
    y, _ = value_and_gradient(lambda op, x: op.LogCumSumExp(x), at)
    assert_array_equal(y, [*at[:-1], np.nan])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("hidden", [False, -INF])
@pytest.mark.parametrize("export", [None, 13])
def test_a_query_that_sees_no_key(hidden, export, dtype):
    seen = np.array([[False, False], [True, False]])
    mask = seen if hidden is False else np.where(seen, 0, hidden).astype(dtype)
    at = [[[[100, -100], [3, 100]]]]
    y, gradient = value_and_gradient(lambda op, x: op.Attention(x, x, x, mask), at, 23, dtype, export)
    assert_array_equal(y[0, 0], [[0, 0], [100, -100]])
    assert_array_equal(gradient[0, 0], [[1, 1], [0, 0]])


def test_a_short_mask_changed_its_meaning_at_opset_24():
    at = [[[[0.0], [2.0]]]]
    for opset, expected in [(23, [1, 1]), (24, [0, 0])]:
        y, _ = value_and_gradient(lambda op, x: op.Attention(x * 0, x, x, np.ones((2, 1), bool)), at, opset, export=21)
        assert y.ravel().tolist() == expected


@pytest.mark.parametrize(
    ("function", "shape", "message"),
    [
        (lambda op, x: op.DFT(x, 4, inverse=1, onesided=1), (1, 5, 2), "Slice or pad"),
        (lambda op, x: op.DFT(x, 6, inverse=1, onesided=1), (1, 2, 2), "Slice or pad"),
    ],
)
def test_a_node_on_which_implementations_disagree_is_refused(function, shape, message):
    with pytest.raises(MissingGradientError, match=message):
        value_and_gradient(function, sample(*shape), 23)
    b = Builder(opset=23)
    x = b.input("x", "float32", [None] * len(shape))
    gradients = b.grad(function(b.op, x), [x])
    with pytest.raises(FeedError, match=message):
        b.run(gradients, {"x": sample(*shape, dtype="float32")})


@pytest.mark.slow
@pytest.mark.parametrize(("size", "lost"), [(9, 0), (10, 0), (9, 1), (9, 2)])
def test_cofactors_of_larger_matrices(size, lost):
    at = np.random.default_rng(size).standard_normal((2, size, size))
    at[0, :, :lost], at[1, :lost] = 0, at[1, -1]
    expected = np.zeros(at.shape)
    for row, column in np.ndindex(size, size):
        expected[:, row, column] = (-1) ** (row + column) * np.linalg.det(np.delete(np.delete(at, row, 1), column, 2))
    assert_allclose(value_and_gradient(lambda op, x: op.Det(x), at)[1], expected, rtol=1e-4, atol=1e-3)


def test_float16_cotangents_add_up_in_float32():
    _, gradient = value_and_gradient(lambda op, x: x[[0] * 4096], [1, 2], dtype="float16")
    assert gradient.tolist() == [4096, 0]


def test_a_mean_of_integers_has_no_older_form():
    b = Builder(opset=29)
    with pytest.raises(ConversionError, match="could overflow"):
        b.to_onnx({"y": b.op.ScatterElements(b.input("x", "int8", [2]), [0], [1], reduction="mean")}, opset=28)


@pytest.mark.parametrize(
    "gather",
    [
        lambda op, table, rows: op.Gather(table, rows),
        lambda op, table, rows: op.GatherND(table, rows[:, None]),
        lambda op, table, rows: op.GatherElements(table, np.repeat(rows[:, None], 64, 1)),
    ],
)
def test_one_row_gathered_10000_times_on_two_threads(b, gather):
    table = b.input("table", "float32", [4, 64])
    model = b.to_onnx({"d": b.grad(gather(b.op, table, np.zeros(10_000, "int64")).sum(), [table])[0]})
    for _ in range(3):
        found = run_model(model, {"table": sample(4, 64, dtype="float32")}, threads=2)["d"]
        assert_array_equal(found, np.repeat([[10_000], [0], [0], [0]], 64, axis=1))


def test_the_logarithm_of_a_scalar_in_a_branch(b):
    x = b.input("x", "float64", [])
    with b.if_(x > 0) as cond:
        cond.yield_((x + 1).log().sin())
    with cond.else_():
        cond.yield_(x)
    assert_allclose(b.run(b.grad(cond.result(), [x]), {"x": 2}), [math.cos(math.log(3)) / 3])


def scattered_product(op, x):
    return op.ScatterElements(x[:1], [0, 0, 0], x[1:], reduction="mul").sum()


@pytest.mark.slow
@pytest.mark.parametrize("product", [lambda op, x: x.prod(), lambda op, x: op.CumProd(x, 0)[-1], scattered_product])
@pytest.mark.parametrize("at", [[2, 3, 5, 7], [0, 3, 5, 7], [0, 0, 5, 7], [2, 0, 0, 7], [0, 0, 0, 7], [0, 0, 0, 0]])
def test_derivatives_of_a_product_at_zeros_are_right_or_not_finite(product, at):
    b = Builder(opset=29)
    x = b.input("x", "float64", [4])
    (first,) = b.grad(product(b.op, x), [x])
    (second,) = b.grad(first[0], [x])
    (third,) = b.grad(second[1], [x])
    second, third = b.run([second, third], {"x": at})
    assert_allclose(second, [0, at[2] * at[3], at[1] * at[3], at[1] * at[2]], atol=1e-12)
    known = np.isfinite(third)
    assert_allclose(third[known], np.array([0, 0, at[3], at[2]])[known], atol=1e-12)
    assert known.all() or at.count(0) > 1
