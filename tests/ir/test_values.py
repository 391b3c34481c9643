"""Operators, methods and indexing, against NumPy."""

import operator

import numpy as np
import pytest
from helpers import assert_shape_fits, declare, here, run_model, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from numpy.testing import assert_allclose, assert_array_equal

from builder import Builder, BuildError
from verify import VerifyError

X, Y = sample(2, 3, 4, dtype="float32") * 5, sample(4, dtype="float32", seed=1) * 3
INTS = np.array([[-7, 7, 0], [5, -6, 2]])

# Each runs on values and on arrays alike. The number is the lowest opset that has the ops it needs.
EXPRESSIONS = [
    (7, lambda x, y, i: (x + y) * (1 - x) / (y**2 + 1) - 2 / (3 + abs(-x)) + 2**y),
    (7, lambda x, y, i: Y - x + np.float32(2) * y),
    (7, lambda x, y, i: x @ y + (y @ x.swapaxes(1, 2))),
    (7, lambda x, y, i: (x > y) ^ (x < 1) | ~(y > 0) & (1 < x)),  # noqa: SIM300
    (9, lambda x, y, i: (x >= y) ^ (x <= x) ^ (x == x[0]) ^ (x != 0)),
    (10, lambda x, y, i: x // y + x % y + 7 % y),
    (10, lambda x, y, i: i // 2 + i % -4 + 9 // (i * i + 1) + i // -3),
    (18, lambda x, y, i: (i & 6) | (i ^ ~i)),
    (11, lambda x, y, i: (abs(i).astype("uint32") << 2) >> 1),
    (7, lambda x, y, i: x.sum() + x.mean(-1).sum(0) + x.max((0, 2)) + x.min(1, keepdims=True).prod()),
    (7, lambda x, y, i: x.var() + x.std(0, ddof=1) + x.var((0, -1), keepdims=True) + x.sum(())),
    (7, lambda x, y, i: x.argmax() + x.argmin(-1) + x.argmax(keepdims=True)),
    (9, lambda x, y, i: (x > 4).any(2) ^ (x > -4).all(2) ^ (x > 0).max() ^ i.all() ^ i.any(0)),
    (7, lambda x, y, i: (x > 0).sum(1)),
    (11, lambda x, y, i: x.cumsum(-2).ravel() + x.cumsum() + x.round().ravel()),
    (7, lambda x, y, i: x.clip(-1, 2) + x.clip(0) + x.clip(max=1)),
    (9, lambda x, y, i: x.clip(y, 2)),
    (7, lambda x, y, i: x.T.transpose(1, 0, -1).transpose((2, 1, 0))[:, :1].squeeze(1)),
    (7, lambda x, y, i: x.reshape(x.shape[0], -1).reshape((-1, 4))),
    (7, lambda x, y, i: x.reshape(x.shape[1] * x.shape[0], x.shape[2]) / x.shape[0]),
    (10, lambda x, y, i: x[:, : x.shape[1] // 2 + 1, x.shape[2] - 1] * (x.size % 5)),
    (7, lambda x, y, i: x[1, ..., None, 1:3]),
    (11, lambda x, y, i: x[x > 1].sum() + x[:, i[0] > 0] + x[i[1] % 2, :, [0, 1, 1]].sum()),
]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(("lowest", "expression"), EXPRESSIONS)
def test_expression_matches_numpy_at_each_opset(lowest, expression, symbolic):
    feeds = {"x": X, "y": Y, "i": INTS}
    expected = np.asarray(expression(*feeds.values()))
    for opset in sorted({lowest, *(opset for opset in (11, 13, 18, 21, 26) if opset > lowest)}):
        b = Builder(opset=opset)
        value = expression(*declare(b, feeds, symbolic))
        found = run_model(b.to_onnx({"out": value}), feeds)["out"]
        assert_allclose(found, expected, rtol=1e-5, atol=1e-5, strict=True, err_msg=f"opset {opset}")
        assert_shape_fits(value, found)


@pytest.mark.parametrize("opset", [1, 6, 29])
def test_values_run_at_opsets_that_onnxruntime_does_not_load(opset):
    b = Builder(opset=opset)
    assert_allclose(b.run((b.constant(X) * 2).softmax(1).sum(1)), np.ones((2, 4)), rtol=1e-6)


@pytest.mark.parametrize("opset", [9, 11, 21])
@pytest.mark.parametrize("compare", [operator.le, operator.ge, operator.eq, operator.ne])
def test_comparisons_of_nan_and_infinity(compare, opset):
    b = Builder(opset=opset)
    special = np.float32([np.nan, -np.inf, 0, 1, np.inf])
    x = b.input("x", "float32", [5])
    found = run_model(b.to_onnx({"y": compare(x[:, None], x)}), {"x": special})["y"]
    assert_array_equal(found, compare(special[:, None], special))


def check_index(shape, key, symbolic):
    b, array = Builder(), sample(*shape)
    (x,) = declare(b, {"x": array}, symbolic)
    value = x[key]
    assert_array_equal(b.run(value, {"x": array}), array[key], strict=True)
    assert symbolic or value.shape == array[key].shape


@pytest.mark.slow
@settings(max_examples=5 * settings().max_examples)
@given(data=st.data(), shape=npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4), symbolic=st.booleans())
def test_basic_indexing(data, shape, symbolic):
    check_index(shape, data.draw(npst.basic_indices(shape, allow_newaxis=True)), symbolic)


@pytest.mark.slow
@settings(max_examples=5 * settings().max_examples)
@given(data=st.data(), rank=st.integers(1, 4), symbolic=st.booleans())
def test_mixed_indexing(data, rank, symbolic):
    bound = st.none() | st.integers(-6, 6)
    item = st.one_of(
        st.builds(slice, bound, bound, st.sampled_from([None, 2, -1, -2])),
        st.integers(-3, 2),
        npst.arrays("int64", st.sampled_from([(2,), (1,), (3, 1)]), elements=st.integers(-3, 2)),
    )
    key = data.draw(st.lists(item, max_size=rank))
    for extra in data.draw(st.lists(st.sampled_from([None, ...]), unique=True)):
        key.insert(data.draw(st.integers(0, len(key))), extra)
    check_index((3, 4, 3, 5)[:rank], tuple(key), symbolic)


@pytest.mark.parametrize("key", [5, (0, 0, 0), (..., ...), 0.5, np.s_[::0], np.s_[0.5:], [True, False, True], True])
def test_bad_indices(b, key):
    with pytest.raises(IndexError, match=here(1)):
        b.input("x", "float32", [2, 3])[key]


def test_symbolic_sizes_are_carried(b):
    x = b.input("x", "float32", ["N", "T", 4])
    n, t, _ = x.shape
    assert x.shape == ("N", "T", 4)
    assert x.ravel().shape == ("4*N*T",)
    assert x.flatten().reshape(n, -1, 2).shape == ("N", "2*T", 2)
    assert b.op.Concat(x, x, x[:, :1, None][:, 0], axis=0).shape[0] == "3*N"
    assert x.pad([1, 2], axes=[1]).shape == ("N", "T+3", 4)
    assert x.swapaxes(1, 2).max_pool([3]).shape == ("N", 4, "T-2")
    assert b.op.Range(0, t, 1).shape == ("T",)
    sizes = b.op.Shape(x)
    assert b.op.Reshape(x, b.op.Concat(sizes[:1] * sizes[1], [2, 2], axis=0)).shape == ("N*T", 2, 2)
    assert b.op.ConstantOfShape(sizes[1:]).shape == ("T", 4)


def test_a_dim_is_read_from_its_own_value(b):
    b.input("label", "int64", ["N"])
    x = b.input("x", "float32", ["N"])
    model = b.to_onnx({"y": x * x.shape[0] ** -0.5 + (x.shape[0] > 3).astype("float32")})
    assert [value.name for value in model.graph.input] == ["x"]
    assert_allclose(run_model(model, {"x": np.float32([2] * 4)})["y"], 2)


def test_unnamed_sizes(b):
    x = b.input("x", "float32", [None, 2, 3])
    assert x.shape == (None, 2, 3)
    assert repr(x.shape) == "(None, 2, 3)"
    for rows in (x.shape[0], x.length(0)):
        assert b.run(x.reshape(rows, -1), {"x": np.zeros((5, 2, 3))}).shape == (5, 6)


def test_an_unnamed_size_is_not_taken_for_an_absent_argument(b):
    x = b.input("x", "float32", [4])
    count = x[x > 0].shape[0]
    found = b.run([x[:count], x[count:], x.clip(max=count), b.arange(1, count), count == 3], {x: [5, -1, 2, 1]})
    assert [array.tolist() for array in found] == [[5, -1, 2], [1], [3, -1, 2, 1], [1, 2], True]


def test_inputs_do_not_share_an_unnamed_size(b):
    x = b.input("x", "float32", [None])
    y = b.input("y", "float32", x.shape)
    assert b.run(b.grad(x * y, x)[0], {x: [1], y: [2, 3]}).tolist() == [5]


def test_an_empty_axis_survives_a_reshape(b):
    x = b.input("x", "float32", ["N", "M"])
    assert b.run(x.reshape(x.shape[1], x.shape[0]), {"x": np.zeros((3, 0))}).shape == (0, 3)


def test_dtypes_of_results(b):
    i, d = b.input("i", "int32", [2]), b.input("d", "float64", [2])
    assert [(i + 1).dtype, (i / 2).dtype, i.mean().dtype, (i > 0).mean().dtype] == ["int32", *["float32"] * 3]
    assert_array_equal(b.run(i / 2, {"i": [1, -3]}), [0.5, -1.5])
    assert_array_equal(b.run(d * 0.1 + d * [0, 1e300], {"d": [1, 1]}), [0.1, 1e300])


@pytest.mark.parametrize(
    "mix",
    [
        lambda x, i: x + i,
        lambda x, i: i * 0.5,
        lambda x, i: x * (x > 0),
        lambda x, i: x**i,
        lambda x, i: i**-1,
        lambda x, i: i / x,
    ],
)
def test_mixing_dtypes_shows_the_cast(b, mix):
    with pytest.raises(VerifyError, match=r'\.astype\("float32"\)'):
        mix(b.input("x", "float32", [2]), b.input("i", "int64", [2]))


def test_python_cannot_look_inside_a_value(b):
    x = b.input("x", "float32", ["N", 2])
    for attempt, message in [
        (lambda: bool(x.sum() > 0), "b.if_"),
        (lambda: 0 < x < 1, "b.if_"),
        (lambda: np.asarray(x), "b.run"),
        (lambda: list(x), "only at run time"),
        (lambda: range(x.shape[0]), "only at run time"),
        (lambda: operator.setitem(x, 0, 1), "b.where"),
    ]:
        with pytest.raises(TypeError, match=message):
            attempt()
    assert {x: 1}[x] == 1
    assert [column.shape for column in x.T] == [("N",)] * 2


def test_squeeze_refuses_to_guess(b):
    assert b.input("a", "float32", [1, 3, 1]).squeeze().shape == (3,)
    with pytest.raises(BuildError, match="Name the axes"):
        b.input("x", "float32", ["N", 1]).squeeze()


def test_where_takes_numbers_and_bools(b):
    x = b.constant(Y)
    assert_array_equal(b.run(b.where(x > 0, 1, 0.5)), np.where(Y > 0, 1, 0.5).astype("float32"), strict=True)
    assert_array_equal(b.run(b.where(x > 0, x > 1, True)), np.where(Y > 0, Y > 1, True))


def test_clip_keeps_an_infinity_on_its_open_side(b):
    assert_array_equal(b.run(b.constant([np.inf, -1]).clip(0)), [np.inf, 0])


@pytest.mark.parametrize("opset", [7, 11, 18])
def test_pad_takes_pairs_and_axes(opset):
    b = Builder(opset=opset)
    x = b.input("x", "float32", X.shape)
    pairs = [(0, 0), (1, 2), (3, 0)]
    model = b.to_onnx({"a": x.pad(pairs, 1.5), "b": x.pad([3, 1, 0, 2], mode="edge", axes=[-1, 1])})
    found = run_model(model, {"x": X})
    assert_array_equal(found["a"], np.pad(X, pairs, constant_values=1.5))
    assert_array_equal(found["b"], np.pad(X, pairs, "edge"))


def test_a_size_that_broadcasts_again_and_again_keeps_its_name(b):
    x = b.input("x", "float32", ["T"])
    h = first = x + b.input("positions", "float32", ["P"])
    for _ in range(50):
        h = h + x
    assert h.shape == first.shape == ("broadcast(P,T)",)
