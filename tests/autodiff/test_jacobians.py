"""`b.jvp`, `b.jacobian` and `b.hessian`, against finite differences and worked examples."""

import numpy as np
import pytest
from helpers import assert_shape_fits, choose, run_model, sample
from numpy.testing import assert_allclose

from builder import BuildError, Trainer, nn, optim


def looped(b, x):
    with b.loop(while_=x.sum() < 99, carry=[x]) as loop:
        (h,) = loop.carried
        loop.yield_(choose(b, loop.index == 1, lambda: (h * x).sin(), lambda: h * h.sum() / 2), while_=loop.index < 2)
    return loop.result()


def scanned(b, x):
    with b.scan(x, carry=[x[0]]) as loop:
        h = (loop.carried[0] * loop.slices[0]).tanh() + 1
        loop.yield_(h, collect=[h])
    return loop.results()[1]


FUNCTIONS = {
    "dense": lambda b, x: nn.LayerNorm()(nn.Linear(4)(x).tanh()).softmax(0),
    "indexed": lambda b, x: x[[1, 0, 1], 1:].exp() * x.max(),
    "wide": lambda b, x: (x[:, :, None] * b.constant(sample(40))).sin(),
    "then": lambda b, x: choose(b, x[0, 0] < 9, lambda: x.exp() * x.sum(), lambda: (x - 9).sqrt()),
    "else": lambda b, x: choose(b, x[0, 0] > 9, lambda: (x - 9).sqrt(), lambda: (x @ x.T @ x).sin()),
    "loop": looped,
    "scan": scanned,
}


def differences(b, y, x, point, step=1e-5):
    moves = np.eye(point.size).reshape(-1, *point.shape) * step
    columns = [(b.run(y, {x: point + move}) - b.run(y, {x: point - move})) / (2 * step) for move in moves]
    return np.stack(columns, -1).reshape(*columns[0].shape, *point.shape)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_finite_differences(b, name):
    x, point, tangent = b.input("x", "float64", ["N", 3]), sample(2, 3), sample(2, 3, seed=1)
    y = FUNCTIONS[name](b, x)
    total = (y * y).sum()
    values = {"jvp": b.jvp(y, [x], [tangent]), "jacobian": b.jacobian(y, x), "hessian": b.hessian(total, x)}
    jacobian = differences(b, y, x, point)
    expected = [np.tensordot(jacobian, tangent, 2), jacobian, differences(b, b.grad(total, x)[0], x, point)]
    exported = run_model(b.to_onnx(values), {"x": point})
    for (key, value), array in zip(values.items(), expected, strict=True):
        assert_allclose(exported[key], array, atol=1e-6, rtol=1e-5, strict=True)
        assert_shape_fits(value, array)


def test_shapes_stay_symbolic_and_may_be_empty(b):
    x, w = b.input("x", "float32", ["N", 2]), b.param("w", [1.0, 2.0])
    y = (x * w) ** 2
    values = [b.jvp(y, x, 1.0), b.jacobian(y, x), b.jacobian(y, w), b.hessian(y.sum(), x)]
    assert [value.shape for value in values] == [("N", 2), ("N", 2, "N", 2), ("N", 2, 2), ("N", 2, "N", 2)]
    arrays = b.run(values, {x: np.zeros((0, 2))})
    assert [array.shape for array in arrays] == [(0, 2), (0, 2, 0, 2), (0, 2, 2), (0, 2, 0, 2)]
    assert b.run(values[2], {x: [[1, 3]]}).tolist() == [[[2, 0], [0, 36]]]


def test_several_directions_add_up(b):
    x, w, s = b.input("x", "float32", [2]), b.param("w", 3.0), b.state("s", 5.0)
    assert b.run(b.jvp(x * w * s, [x, w, s], [[1, 0], 2.0, 1.0]), {x: [1, 2]}).tolist() == [28, 26]
    assert b.run(b.jacobian(x * s, s), {x: [1, 2]}).tolist() == [1, 2]


def test_what_is_linear_or_constant_gives_zeros(b):
    x, other = b.input("x", "float32", [2]), b.input("other", "float32", [20])
    h = x.exp()
    values = [b.hessian(h.sum(), h), b.jvp(other, x, 1.0), b.jacobian(other, x), b.jvp(x.floor(), x, 1.0)]
    for array in b.run(values, {x: [1, 2], other: np.ones(20)}):
        assert array.size
        assert not array.any()


def test_a_discarded_nan_stays_out_of_a_jvp(b):
    x = b.input("x", "float32", [2])
    assert b.run(b.jvp(b.where(x > 0, x.sqrt(), 0), x, 1.0), {x: [-1, 4]}).tolist() == [0, 0.25]


def test_dtypes(b):
    x = b.input("x", "float16", [2])
    y = x.astype("float32") ** 2
    tangent, jacobian = b.run([b.jvp(y, x, 1.0), b.jacobian(y, x)], {x: [1, 2]})
    assert_allclose(tangent, np.float32([2, 4]), strict=True)
    assert_allclose(jacobian, np.float16([[2, 0], [0, 4]]), strict=True)


def test_inside_a_branch_and_a_loop(b):
    x = b.input("x", "float32", [2])
    with b.loop(2, carry=[x]) as loop:
        (h,) = loop.carried
        loop.yield_(choose(b, h[0] > 0, lambda: b.hessian((h**3).sum(), h).sum(0), lambda: b.jvp(h * h, h, 1.0)))
    assert b.run(loop.result(), {x: [1, 2]}).tolist() == [36, 72]
    assert b.run(loop.result(), {x: [-1, 2]}).tolist() == [-4, 8]


def test_a_loss_of_derivatives_trains(b):
    x, w = b.input("x", "float32", ["N"]), b.param("w", 2.0)
    y = choose(b, x.sum() > 0, lambda: w * w * x**3, lambda: x)
    loss = b.jvp(y, x, 1.0).sum() + b.jacobian(y, x).sum() + b.hessian(y.sum(), x).sum()
    assert Trainer(loss, optim.SGD(1)).step({x: [1, 2]}) == 4 * (15 + 15 + 18)
    assert b.get_weights()["w"] == 2 - 4 * 48


def test_bad_arguments_leave_nothing_behind(b):
    x, i = b.input("x", "float32", [2]), b.input("i", "int64", [2])
    y, unrelated = x * x, x.exp()
    before = list(b.values)
    for call, message in [
        (lambda: b.jvp(y, [x], [x, x]), "2 tangents for 1"),
        (lambda: b.jvp(y, [x], [np.ones(3, "float32")]), "same dtype and shape"),
        (lambda: b.jvp(i, [x], [x]), "only float"),
        (lambda: b.jacobian(y, i), "only float"),
        (lambda: b.jacobian(y, unrelated), "does not depend on"),
        (lambda: b.hessian(y, x), "one number"),
    ]:
        with pytest.raises(BuildError, match=message):
            call()
    assert list(b.values) == before


def test_one_for_each_row(b):
    x = b.input("x", "float32", ["N", 2])

    def derivatives(row):
        y = choose(b, row[0] > 0, lambda: row.sqrt() * row[0], lambda: row**3)
        return b.jvp(y, row, [1, 0]), b.jacobian(y, row), b.hessian(y[1], row)

    tangents, jacobians, hessians = b.run(b.vmap(derivatives)(x), {x: [[1, 4], [-1, -2]]})
    assert_allclose(jacobians, [[[1.5, 0], [2, 0.25]], [[3, 0], [0, 12]]])
    assert_allclose(tangents, jacobians[:, :, 0])
    assert_allclose(hessians, [[[0, 0.25], [0.25, -1 / 32]], [[0, 0], [0, -12]]])


def test_a_jacobian_has_the_rows_of_a_custom_gradient(b):
    x = b.input("x", "float32", [])
    clipped = b.custom_gradient(x, [x], lambda g: [g.clip(-2, 2)])
    assert b.run(b.jacobian(clipped * np.arange(6, dtype="float32"), x), {x: 1}).tolist() == [0, 1, 2, 2, 2, 2]
