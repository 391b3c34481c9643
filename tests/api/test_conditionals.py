"""`b.if_`: results, misuse and rollback."""

import numpy as np
import pytest
from helpers import here, op_types, run_model
from numpy.testing import assert_allclose, assert_array_equal

from builder import Builder, BuildError, Trainer, nn, optim


@pytest.fixture
def x(b):
    return b.input("x", "float32", [])


def test_elif_chain_with_several_results_and_numbers(b, x):
    with b.if_(x > 1) as cond:
        cond.yield_(0, 1)
    with cond.elif_(x > 0):
        cond.yield_(x, 2)
    with cond.elif_(lambda: x > -1):
        cond.yield_(-x, 3)
    with cond.else_():
        cond.yield_(np.float32(9), b.constant(4))
    model = b.to_onnx(dict(zip("vk", cond.results(), strict=True)))
    found = [tuple(run_model(model, {"x": np.float32(at)}).values()) for at in (2, 0.5, -0.25, -3)]
    assert found == [(0, 1), (0.5, 2), (0.25, 3), (9, 4)]
    assert [value.dtype for value in cond.results()] == ["float32", "int64"]


def test_a_callable_test_runs_only_when_reached(b):
    row = b.input("row", "float32", ["N"])
    with b.if_(row.shape[0] < 3) as cond:
        cond.yield_(0.0)
    with cond.elif_(lambda: row[2] > 0):
        cond.yield_(1.0)
    with cond.else_():
        cond.yield_(2.0)
    assert [b.run(cond.result(), {"row": data}) for data in ([1], [1, 1, 1], [1, 1, -1])] == [0, 1, 2]


@pytest.mark.parametrize("opset", [13, 18, 21])
def test_a_branch_yields_one_value_twice(opset):
    b = Builder(opset=opset)
    x = b.input("x", "float32", [2])
    with b.if_(x[0] > 0) as cond:
        doubled = x * 2
        cond.yield_(doubled, doubled, +doubled, x * 2)
    with cond.else_():
        cond.yield_(x, x, b.constant([7.0, 7]), b.constant([7.0, 7]))
    model = b.to_onnx(dict(zip("abcd", cond.results(), strict=True)))
    assert_array_equal(list(run_model(model, {"x": np.float32([1, 2])}).values()), [[2, 4]] * 4)
    assert_array_equal(list(run_model(model, {"x": np.float32([-1, 2])}).values()), [[-1, 2]] * 2 + [[7, 7]] * 2)


def test_shapes_of_branches_merge(b):
    rows = b.input("rows", "float32", ["N", 4])
    with b.if_(rows.sum() > 0) as cond:
        cond.yield_(rows, rows)
    with cond.else_():
        cond.yield_(rows[:, :2], rows.sum())
    narrower, any_rank = cond.results()
    assert (narrower.shape, any_rank.shape) == (("N", None), None)
    assert [array.shape for array in b.run([narrower, any_rank], {"rows": -np.ones((3, 4))})] == [(3, 2), ()]
    with pytest.raises(BuildError, match="rank of 'y' is unknown"):
        b.to_onnx({"y": any_rank})


def test_run_inside_a_branch_takes_it(b, x):
    with b.if_(x > 0) as cond:
        assert b.run(x * 2, {"x": -1}) == -2
        with pytest.raises(BuildError, match="still open"):
            b.to_onnx({"y": x})
        cond.yield_(x)


def test_a_value_outside_its_branch_names_both_lines(b, x):
    with b.if_(x > 0) as cond:
        t, made = x.relu(), here()
        cond.yield_(t)
    with cond.else_():
        with pytest.raises(BuildError, match="outside its branch"):
            cond.yield_(t)
        cond.yield_(x)
    with pytest.raises(BuildError, match=f"^{here(1)}: 'Relu_0' is used outside its branch. It was made at {made}"):
        cond.result() + t
    for use in (lambda: b.run(t, {"x": 1}), lambda: b.to_onnx({"t": t}), lambda: b.grad(cond.result(), [t])):
        with pytest.raises(BuildError, match="outside its branch"):
            use()


def test_a_value_of_another_builder(b, x):
    other = Builder().input("other", "float32", [])
    for use in (lambda: x + other, lambda: b.if_(other > 0), lambda: b.grad(x, [other]), lambda: b.run(other)):
        with pytest.raises(BuildError, match="another builder"):
            use()


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (lambda b: b.constant(1.0), "x > 0"),
        (lambda b: b.constant([True, False]), r"\.any\(\)"),
        (lambda b: b.input("rows", "bool", ["N"]), "b.where"),
        (lambda b: b.input("rows", "bool", [None]).shape == (1,), "length"),
    ],
)
def test_a_condition_is_one_bool(b, condition, message):
    with pytest.raises(BuildError, match=message):
        b.if_(condition(b))


def two_branches(b, first, second):
    with b.if_(b.training) as cond:
        first(cond)
    with cond.else_():
        second(cond)
    return cond


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (lambda c: None, lambda c: c.yield_(1), "has no yield_"),
        (lambda c: c.yield_(1), lambda c: None, "has no yield_"),
        (lambda c: c.yield_(1), lambda c: c.yield_(1, 2), "yields 2 values.*yields 1"),
        (lambda c: c.yield_(np.ones(1)), lambda c: c.yield_(np.float32([1])), "float32 here, but float64"),
        (lambda c: c.yield_(0.5), lambda c: c.yield_(np.array([1])), "int64 here, but float32"),
        (lambda c: [c.yield_(1), c.yield_(2)], None, "has yielded"),
        (lambda c: c.else_().__enter__(), None, "still open"),
        (lambda c: c.result(), None, "no finished else_"),
    ],
)
def test_misused_branches(b, first, second, message):
    with pytest.raises(BuildError, match=message):
        two_branches(b, first, second)


def test_misuse_after_the_end(b):
    cond = two_branches(b, lambda c: c.yield_(1, 2), lambda c: c.yield_(3, 4))
    for use, message in [
        (cond.result, "2 results"),
        (lambda: cond.yield_(1), "outside its branches"),
        (cond.else_().__enter__, "already has its else_"),
    ]:
        with pytest.raises(BuildError, match=message):
            use()
    assert b.run(cond.results()) == [3, 4]


def test_a_missing_else_can_still_be_added(b, x):
    with b.if_(x > 0) as cond:
        cond.yield_(x)
    with pytest.raises(BuildError, match=f"conditional at {here(-2)}.*else_"):
        cond.result()
    with cond.else_():
        cond.yield_(0)
    assert b.run(cond.result(), {"x": -1}) == 0


def test_an_exception_rolls_the_conditional_back(b, x):
    layer, count = nn.Linear(1, name="head"), b.state("count", 0)
    with b.if_(x > 0) as cond:
        weight = b.param("w", 1.0)
        b.assign(count, count + 1)
        cond.yield_(layer(x[None]))
    between = x * 3
    with pytest.raises(ZeroDivisionError), cond.else_():
        cond.yield_(1 / 0)

    assert list(b.get_weights()) == ["count"]
    assert b.run([between, count], {"x": 1}) == [3, 0]
    for use, message in [(cond.result, "rolled it back"), (lambda: weight * 2, "is gone")]:
        with pytest.raises(BuildError, match=message):
            use()
    assert b.run(layer(x[None]), {"x": 0}) == b.get_weights()["head.bias"]


def nest(b, x, depth, innermost):
    if depth == 0:
        return innermost(x)
    with b.if_(x > -depth) as cond:
        cond.yield_(nest(b, x, depth - 1, innermost))
    with cond.else_():
        cond.yield_(x * 0)
    return cond.result()


def test_thirty_levels_differentiate_train_and_export(b):
    x, w = b.input("x", "float32", [1]), b.param("w", 2.0)

    def innermost(x):
        cubed = x**3
        return nn.Dropout(0.0)(cubed * w) + 0 * nn.BatchNorm()(x[None])[0]

    y = nest(b, x, 30, innermost)
    (slope,) = b.grad(y, [x])
    model = b.to_onnx({"slope": slope, "curvature": b.grad(slope, [x])[0]})
    assert_allclose(list(run_model(model, {"x": np.float32([2])}).values()), [[24], [24]])
    Trainer(y, optim.SGD(lr=0.5), params=[w]).step({"x": [2]})
    assert b.get_weights()["w"] == -2


def test_nesting_past_thirty_is_refused(b, x):
    with pytest.raises(BuildError, match="limit is 30"):
        nest(b, x, 31, lambda x: x)
    with b.if_(x > 0) as cond:
        cond.yield_(0)
    for level in range(29):
        with cond.elif_(x > -level):
            cond.yield_(level)
    with pytest.raises(BuildError, match="each elif_ counts"), cond.elif_(x > -99):
        cond.yield_(99)


def test_the_training_switch(b, x):
    cond = two_branches(b, lambda c: c.yield_(x + 1), lambda c: c.yield_(x))
    y = cond.result() + b.where(~b.training | (x > 9), 0, x * 10)
    with b.eval_mode():
        frozen = b.training
    assert [b.run([y, frozen], {"x": 1}, training=mode) for mode in (False, True)] == [[1, False], [12, False]]
    assert op_types(b.to_onnx({"y": y})) == ["Add"]
