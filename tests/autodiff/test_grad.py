"""`b.grad`: worked examples, conventions and refusals."""

import numpy as np
import onnx.reference
import pytest
from helpers import all_nodes, check_derivatives, choose, declare, here, op_types, run_model, sample
from numpy.testing import assert_allclose, assert_array_equal

from builder import Builder, BuildError, MissingGradientError


@pytest.fixture
def x(b):
    return b.input("x", "float32", [])


@pytest.fixture
def c(b):
    return b.input("c", "bool", [])


def test_a_graph_with_no_weights(b):
    x = b.input("x", "float32", [2])
    assert_array_equal(b.run(b.grad((x * x).sum(), [x]), {"x": [1, 2]}), [[2, 4]])


@pytest.mark.parametrize("opset", [11, 13, 18, 21])
def test_product_or_sum(b, x, c, opset):
    w = b.param("w", 2.0)
    dx, dw = b.grad(choose(b, c, lambda: x * w, lambda: x + w), [x, w])
    model = b.to_onnx({"dx": dx, "dw": dw}, opset=opset)
    for taken, expected in ((True, [2, 3]), (False, [1, 1])):
        feeds = {"x": np.array(3, np.float32), "c": np.array(taken)}
        assert list(run_model(model, feeds).values()) == expected
        assert onnx.reference.ReferenceEvaluator(model).run(None, feeds) == expected


def test_a_branch_that_returns_its_capture(b, x, c):
    y = choose(b, c, lambda: x, lambda: -x)
    model = b.to_onnx({"y": y, "dx": b.grad(y, [x])[0]})
    found = [list(run_model(model, {"x": np.float32(3), "c": taken}).values()) for taken in (True, False)]
    assert found == [[3, 1], [-3, -1]]


def test_the_forward_branch_is_neither_copied_nor_recomputed(b, x, c):
    y = choose(b, c, lambda: (b.op.RandomUniformLike(x) * x).exp() * 2, lambda: x)
    before = b.to_onnx({"y": y}).SerializeToString()
    model = b.to_onnx({"y": y, "dx": b.grad(y, [x])[0]})
    ifs = [node for node in all_nodes(model.graph) if node.op_type == "If"]
    assert [list(node.input) for node in ifs] == [["c"], ["c"]]
    assert [op_types(model).count(op) for op in ("Exp", "RandomUniformLike")] == [1, 1]
    found = run_model(model, {"x": np.float32(1), "c": True})
    assert_allclose(found["dx"], found["y"] * np.log(found["y"] / 2), rtol=1e-4, atol=1e-6)
    assert b.to_onnx({"y": y}).SerializeToString() == before


def test_a_value_that_one_branch_uses_gets_zeros_from_the_other(b, c):
    rows, w = b.input("rows", "float32", ["N", 2]), b.param("w", [1.0, 2.0])
    gradients = b.grad(choose(b, c, rows.sum, w.sum), [rows, w])
    found = b.run(gradients, {"rows": np.ones((3, 2)), "c": False})
    assert_array_equal(found[0], np.zeros((3, 2), "float32"), strict=True)
    assert_array_equal(found[1], [1, 1])


@pytest.mark.parametrize("hoisted", [False, True])
@pytest.mark.parametrize(("at", "expected"), [(4, [0.25, -1 / 32]), (0, [2, 0]), (-1, [2, 0])])
def test_a_nan_in_the_untaken_branch_stays_there(b, x, hoisted, at, expected):
    root = x.sqrt()
    (slope,) = b.grad(choose(b, x > 0, lambda: root if hoisted else x.sqrt(), lambda: x * 2), [x])
    assert b.run([slope, *b.grad(slope, [x])], {"x": at}) == expected


def test_third_derivatives_through_nested_branches(b, c):
    feeds = {"v": sample(3), "u": sample(2, 1, seed=1)}
    v, u = declare(b, feeds, symbolic=True)
    y = choose(b, c, lambda: choose(b, v[0] > 9, lambda: v, lambda: (u * v).sin() * v), lambda: u.exp())
    for taken in (True, False):
        check_derivatives(b, y, [v, u], {**feeds, "c": taken}, order=3)


def test_grad_inside_a_branch(b, x, c):
    outer = x * x
    y = choose(b, c, lambda: b.grad(outer * x, [x])[0], lambda: x)
    assert b.run([y, *b.grad(y, [x])], {"x": 2, "c": True}) == [12, 12]


@pytest.mark.parametrize("sizes", [(1, 4), (4, 1), (4, 4), (1, 1), (0, 1)])
def test_sizes_that_broadcast_only_at_run_time(b, sizes):
    feeds = {"p": sample(sizes[0], 2), "q": sample(sizes[1], 2, seed=1)}
    p, q = b.input("p", "float64", ["N", 2]), b.input("q", "float64", [None, 2])
    check_derivatives(b, p * q + q, [p, q], feeds, opsets=[13])


def test_any_value_can_be_among_the_xs(b, x):
    power, unused = b.constant(3.0), b.param("unused", [1.0, 1.0])
    h = x * 2
    gradients = b.grad(h**power, [h, x, x, unused])
    assert [g.tolist() for g in b.run(gradients, {"x": 1})] == [12, 24, 24, [0, 0]]
    assert_allclose(b.run(b.grad(gradients[0], [power]), {"x": 1}), [4 + 12 * np.log(2)], rtol=1e-6)


def test_cotangents(b):
    v, seed = b.input("v", "float32", ["N"]), b.input("seed", "float32", ["N"])
    feeds = {"v": [1, 2], "seed": [10, 100]}
    for cotangent, expected in [(None, [2, 4]), (2, [4, 8]), (seed, [20, 400]), ([1, 0], [2, 0])]:
        assert_array_equal(b.run(b.grad(v * v, [v], cotangent), feeds), [expected])
    for wrong in (np.ones(2), seed[None]):
        with pytest.raises(BuildError, match="same dtype and shape"):
            b.grad(v, [v], wrong)


@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (lambda b, v: v.relu() + abs(v), [0.0], [0]),
        (lambda b, v: v.relu().sqrt(), [-1.0], [0]),
        (lambda b, v: v.max(), [1.0, 2, 2], [0, 0.5, 0.5]),
        (lambda b, v: b.op.Max(v, 1), [0.0, 1, 2], [0, 0.5, 1]),
        (lambda b, v: v.clip(0, 1), [-1.0, 0, 1, 2], [0, 1, 1, 0]),
        (lambda b, v: v.prod(), [0.0, 2, 3], [6, 0, 0]),
        (lambda b, v: v.prod(), [0.0, 0, 3], [0, 0, 0]),
        (lambda b, v: v**0 + v**2, [0.0], [0]),
        (lambda b, v: b.op.ReduceL2(v), [0.0, 0], [0, 0]),
        (lambda b, v: v.round() + v.argmax().astype("float32"), [0.4, 1.6], [0, 0]),
        (lambda b, v: v[None, None].max_pool([2]), [1.0, 5, 1], [0, 2, 0]),
        (lambda b, v: v[None, None].max_pool([2]), [3.0, 3], [1, 0]),
    ],
)
def test_ties_and_kinks(b, function, at, expected):
    v = b.param("v", at)
    assert_array_equal(b.run(b.grad(function(b, v), [v])[0]), expected)


def test_dropout_with_one_output(b):
    v = b.input("v", "float32", [1000])
    y = b.op.Dropout(v, 0.5, b.training)
    (gradient,) = b.grad(y, [v])
    dropped, slope = b.run([y, gradient], {"v": np.ones(1000)}, training=True)
    assert 400 < np.count_nonzero(dropped) < 600
    assert_array_equal(slope, dropped)
    assert_array_equal(b.run([y, gradient], {"v": np.ones(1000)}), 1)


@pytest.mark.parametrize("opset", [13, 21])
def test_repeated_indices_add_up_exactly_on_two_threads(opset):
    b = Builder(opset=opset)
    table, ids = b.param("table", np.ones((4, 64), "float32")), b.input("ids", "int64", ["N"])
    model = b.to_onnx({"g": b.grad(table[ids] + table[ids, ids][:, None] * 0, [table])[0]})
    assert "ScatterND" not in op_types(model)
    for _ in range(3):
        found = run_model(model, {"ids": np.zeros(10_000, "int64")}, threads=2)["g"]
        assert_array_equal(found, np.repeat([[10_000], [0], [0], [0]], 64, axis=1))


def test_an_op_with_no_rule_names_itself_and_its_line(b, c):
    m, w = b.input("m", "float32", [2, 2]), b.param("w", 2.0)
    y = choose(b, c, lambda: b.op.Celu(m, alpha=-1.0).max() * w, lambda: w)
    known = list(b.values)
    with pytest.raises(MissingGradientError, match=f"Celu at {here(-2)} has no gradient"):
        b.grad(y, [m])
    assert list(b.values) == known
    assert b.run(b.grad(y, [w]), {"m": [[2, 0], [0, 3]], "c": True}) == [3]


def test_an_input_with_no_rule(b, x):
    with pytest.raises(MissingGradientError, match="input ratio"):
        b.grad(b.op.Dropout(x, x, True), [x])


def test_only_floats_have_gradients(b, x):
    with pytest.raises(BuildError, match="only float"):
        b.grad(x, [b.constant(1)])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("level", [0.0, 1.0])
@pytest.mark.parametrize("source", [lambda b, level: b.constant(level), lambda b, level: b.state("level", level)])
def test_a_condition_that_no_feed_decides(b, c, source, level, nested):
    m, gate = b.input("m", "float64", [2, 3]), source(b, level)

    def inner():
        return choose(b, gate > 0.5, lambda: ((m * 2).sin() @ np.ones((3, 3))).exp().max(1).sum(), m.sum)

    y = choose(b, c, inner, m.mean) if nested else inner()
    check_derivatives(b, y, [m], {"m": sample(2, 3), "c": True}, opsets=[21])
    model = b.to_onnx({"y": y, "dm": b.grad(y, [m])[0]})
    assert [node.input[0] for node in all_nodes(model.graph) if node.op_type == "If"] == ["c", "c"] * nested


def test_a_pooling_window_that_misses_the_input_sends_no_gradient(b):
    v = b.input("v", "float32", [1, 2, "W"])
    (gradient,) = b.grad(v.max_pool([2], dilations=[2], pads=[1, 1]), [v])
    assert_array_equal(b.run(gradient, {"v": [[[1], [2]]]}), 0)
    assert_array_equal(b.run(gradient, {"v": [[[1, 3], [2, 0]]]}), 1)
