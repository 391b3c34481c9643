"""The gradient of a slice, however it is written, is no scatter, and those of adjacent slices are one Concat."""

import numpy as np
import pytest
from helpers import choose, op_types, sample
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from builder import Builder, RunError

bounds = st.none() | st.integers(-7, 7)
ranges = st.integers(-5, 4).flatmap(lambda a: st.integers(a + 1, 5).map(lambda z: list(range(a, z))))
keys = st.integers(-5, 4) | ranges | st.builds(slice, bounds, bounds, st.sampled_from([1, 1, -1, 2]))


@given(st.lists(st.tuples(st.booleans(), keys), min_size=1, max_size=6), st.sampled_from([5, "N"]), st.booleans())
def test_any_set_of_slices_adds_up_as_in_numpy(picks, size, in_branch):
    b, array, expected = Builder(), sample(5, 5), np.zeros((5, 5))
    x, terms = b.input("x", "float64", [size, size]), []
    for seed, (columns, key) in enumerate(picks):
        key = (slice(None), key) if columns else key
        terms.append((key, sample(*array[key].shape, seed=seed)))
        np.add.at(expected, key, terms[-1][1])

    def total():
        return sum((x[key] * weights).sum() for key, weights in terms)

    y = choose(b, x.sum() < 1e9, total, x.sum) if in_branch else total()
    assert_allclose(b.run(b.grad(y, [x])[0], {"x": array}), expected, atol=1e-12)


def test_parts_that_tile_a_tensor_are_one_concat(b):
    x = b.input("x", "float32", ["N", 3, 4])
    (g,) = b.grad((x[:, 2] * x[:, 0].exp() * x[:, 1:2].sum(1)).sum(), [x])
    ops = [node.op_type for node in b.nodes(g)]
    assert not {"ScatterElements", "Pad", "Add"} & set(ops)
    assert len(b.nodes(g)[-1 - (ops[-1] == "Identity")].inputs) == 3


@pytest.mark.parametrize("key", [0, -1, [1, 2], slice(1, None), slice(None, None, -1), "range"], ids=str)
def test_a_symbolic_axis_needs_no_scatter(b, key):
    x, like = b.input("x", "float32", ["T", 2]), b.input("like", "float32", ["M"])
    (g,) = b.grad(x[b.arange(like.shape[0]) if key == "range" else key].sum(), [x])
    assert "ScatterElements" not in op_types(b.to_onnx({"g": g}, opset=13))
    expected = np.zeros((4, 2))
    expected[slice(3) if key == "range" else key] = 1
    assert_array_equal(b.run(g, {"x": np.ones((4, 2)), "like": np.ones(3)}), expected)


def test_an_index_out_of_range_fails_in_the_gradient_too(b):
    x = b.input("x", "float32", ["T"])
    with pytest.raises(RunError, match="out of"):
        b.run(b.grad(x[5], [x]), {"x": [1, 2, 3]})
