"""What users of NumPy and PyTorch write does what they mean, or is refused."""

import numpy as np
import pytest
from helpers import choose, here, run_model
from numpy.testing import assert_allclose, assert_array_equal

from builder import BuildError


@pytest.fixture
def x(b):
    return b.input("x", "float32", ["T"])


def looped(b, x):
    with b.loop(1, while_=x.shape[0] == 1, carry=[x]) as loop:
        loop.yield_(-loop.carried[0], while_=x.shape[0] != 1)
    return loop.result()


# Each on values, and then in NumPy.
COMPARISONS = [
    (lambda b, x: b.where(x.shape[0] == 1, x, -x), lambda x: np.where(len(x) == 1, x, -x)),
    (lambda b, x: b.where(x.shape[0] != 1, 2, 3), lambda x: np.where(len(x) != 1, 2, 3)),
    (lambda b, x: b.op.Where(np.int64(1) == x.size, x, -x), lambda x: np.where(len(x) == 1, x, -x)),
    (lambda b, x: (x > 0) & (x.shape[0] == 2.0), lambda x: (x > 0) & (len(x) == 2)),
    (lambda b, x: (x.shape[0] == 1) | (x > 1), lambda x: (len(x) == 1) | (x > 1)),
    (lambda b, x: (x.shape[0] == 1) | (x.shape[0] == 3), lambda x: len(x) in (1, 3)),
    (lambda b, x: np.array([True, False]) ^ (x.shape[0] == 1), lambda x: np.array([True, False]) ^ (len(x) == 1)),
    (lambda b, x: ~(x.shape[0] % 2 == 0), lambda x: len(x) % 2 != 0),
    (lambda b, x: (x.shape[0] == 1) == (x.shape[0] == 2), lambda x: len(x) == 3),
    (lambda b, x: x.shape[0] * 2 == x.shape[0] + 2, lambda x: len(x) == 2),
    (lambda b, x: x.shape[0] == np.arange(3), lambda x: len(x) == np.arange(3)),
    (lambda b, x: x.shape[0] > np.float32(1.5), lambda x: len(x) > 1.5),
    (lambda b, x: (x.shape[0] == 1) * x + (x.shape[0] != 2), lambda x: (len(x) == 1) * x + (len(x) != 2)),
    (lambda b, x: x * (1 - (x.shape[0] == 1)), lambda x: x * (len(x) != 1)),
    (lambda b, x: x[: x.shape[0] - (x.shape[0] != 1)], lambda x: x[: max(len(x) - 1, 1)]),
    (lambda b, x: 0.5 * ((x.shape[0] == 1) + (x.shape[0] != 2)), lambda x: [1, 0, 0.5][len(x) - 1]),
    (lambda b, x: (x.shape[0] == 1).astype("int64"), lambda x: int(len(x) == 1)),
    (lambda b, x: b.op.Not([x.shape[0] == 1, True]), lambda x: [len(x) != 1, False]),
    (lambda b, x: choose(b, x.shape[0] == 1, lambda: x, lambda: -x), lambda x: x if len(x) == 1 else -x),
    (lambda b, x: choose(b, x[0] > 0, lambda: x.shape[0] == 2, lambda: False), lambda x: len(x) == 2),
    (looped, lambda x: -x if len(x) == 1 else x),
]


@pytest.mark.parametrize(("build", "expected"), COMPARISONS)
def test_a_symbolic_size_is_compared_at_run_time(b, x, build, expected):
    y = build(b, x)
    model = b.to_onnx({"y": y})
    for length in (1, 2, 3):
        feeds = {"x": np.arange(1, length + 1, dtype="float32")}
        assert_array_equal(b.run(y, feeds), expected(feeds["x"]))
        assert_array_equal(run_model(model, feeds)["y"], expected(feeds["x"]))


def test_two_named_sizes_are_compared_at_run_time(b, x):
    same = x.shape[0] == b.input("y", "float32", ["U"]).shape[0]
    assert [b.run(same, {"x": [1], "y": y}) for y in ([1], [1, 2])] == [True, False]


def test_shapes_compare_and_hash_in_python_and_add_no_node(b):
    x = b.input("x", "float32", ["N", 4])
    assert x.shape == ("N", 4)
    assert x.shape != (1, 4)
    assert x.shape != ("M", 4)
    assert 1 not in x.shape
    assert {x.shape[0]: "rows", 4: "columns"}["N"] == {"N": "rows"}[x.shape[0]]
    assert list(b.values) == ["x"]


USES = [
    lambda b, x, truth: b.where(truth, x, -x),
    lambda b, x, truth: b.op.Where(truth, x, -x),
    lambda b, x, truth: b.op.And(x > 0, truth),
    lambda b, x, truth: truth & (x > 0),
    lambda b, x, truth: x * truth,
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    "compare",
    [
        lambda x: x[x > 0].shape == (1,),
        lambda x: x.shape == (1,),
        lambda x: x.shape[0] in (1, 2),
        lambda x: x.shape[0] != 1 and x.ndim == 1,
    ],
)
def test_a_comparison_that_python_made_constant_is_refused(b, x, compare, use):
    with pytest.raises(BuildError, match=r"stays so for every size, and at test_numpy_idioms.py.*x\.length\(0\) == 1"):
        use(b, x, compare(x))
    assert_array_equal(b.run(use(b, x, np.True_), {"x": [1]}), [1])


@pytest.mark.parametrize("use", USES)
def test_a_fixed_size_is_compared_in_python(b, use):
    x = b.input("x", "float32", ["N", 1])
    x[x > 0].sum()
    assert x.shape == ("N", 1)
    assert_array_equal(b.run(use(b, x, x.shape[1] == 1), {"x": [[1]]}), [[1]])


@pytest.mark.parametrize("shape", [["N"], ["N", 1], [3, 1, 1], [None, 1]])
def test_a_bare_flatten_that_gives_one_column_is_refused(b, shape):
    x = b.input("x", "float32", shape)
    with pytest.raises(BuildError, match=rf"{here(1)}.*\.ravel\(\).*\.flatten\(1\)"):
        x.flatten()
    assert (x.flatten(1).shape, x.ravel().ndim) == ((shape[0], 1), 1)


def test_a_bare_flatten_keeps_the_rows(b):
    assert b.input("x", "float32", ["N", 3, 1, 1]).flatten().shape == ("N", 3)


@pytest.mark.parametrize("shape", [[3, 3], ["N", 2], [2, 3, 4], None])
@pytest.mark.parametrize("axes", [(-2, -1), (0, 1), (0, -1)])
def test_a_transpose_of_two_axes_that_would_not_swap_them_is_refused(b, shape, axes):
    with pytest.raises(BuildError, match=rf"\.swapaxes\({axes[0]}, {axes[1]}\)"):
        b.input("x", "float32", shape).transpose(*axes)


@pytest.mark.parametrize("axes", [(1, 0), (-1, -2), ((0, 1),), ([1, 0],), ()])
def test_other_transposes_are_numpys(b, axes):
    array = np.arange(6).reshape(2, 3)
    assert_array_equal(b.run(b.constant(array).transpose(*axes)), array.transpose(*axes))


@pytest.mark.parametrize("name", ["max", "min"])
def test_a_maximum_is_not_taken_for_pytorchs_pair(b, name):
    array = np.float32([[1, 5], [7, 2]])
    ours, theirs = getattr(b.constant(array), name), getattr(array, name)
    for use in (lambda pair: pair[0], lambda pair: pair[1], tuple):
        with pytest.raises(BuildError, match=r"\.argmax.*axis=1"):
            use(ours(1))
    assert b.run(ours(axis=1)[0]) == theirs(axis=1)[0]
    assert_array_equal(b.run(ours(1)[:, None]), theirs(1)[:, None])


def test_the_gradient_for_a_value_that_y_was_not_computed_from_is_refused(b):
    p = b.input("p", "float32", ["N", 2])
    before = p * 2
    y = (p**2).sum(1)
    for stray in (before, p[:, 0], y + 1):
        names = list(b.values)
        with pytest.raises(BuildError, match=f"does not depend on '{stray.name}'"):
            b.grad(y, [p, stray])
        assert list(b.values) == names


def test_unread_leaves_and_values_behind_a_flat_function_get_zeros(b, x):
    stopped, rounded, tested = x * 2, x * 3, x * 4
    y = choose(b, tested.sum() > 0, lambda: b.stop_gradient(stopped), lambda: rounded.astype("int64").astype("float32"))
    leaves = [b.input("u", "float32", [1]), b.param("w", [1.0]), b.state("s", [1.0])]
    assert b.run(b.grad(y, [stopped, rounded, tested, *leaves]), {"x": [1], "u": [1]}) == [0] * 6


def test_the_gradient_of_std_on_equal_numbers_is_zero(b, x):
    (slope,) = b.grad(x.std(), x)
    assert_array_equal(b.run(slope, {"x": [0.1] * 3}), [0] * 3)
    assert_allclose(b.run(slope, {"x": [1, 3]}), [-0.5, 0.5])
