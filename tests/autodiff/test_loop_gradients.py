"""Gradients through Loop and Scan, against finite differences and worked examples."""

import numpy as np
import pytest
from helpers import all_nodes, check_derivatives, choose, declare, op_types, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from builder import Builder, BuildError, MissingGradientError, Trainer, optim


def repeat(b, count, start, step, **options):
    with b.loop(count, carry=[start], **options) as loop:
        loop.yield_(step(*loop.carried, loop.index))
    return loop.result()


def test_a_power_by_scanning(b):
    w = b.param("w", 2.0)
    with b.scan(np.zeros(3), carry=[1.0]) as scan:
        scan.yield_(scan.carried[0] * w)
    assert b.run(b.grad(scan.result(), w)) == [12]


def recurrent(b, x, w, n):
    with b.scan(x, carry=[x.sum(0), x.mean(0)], reverse=True) as scan:
        h, c = scan.carried
        scan.yield_((h @ w + c).tanh(), h * scan.slices[0], collect=h * c)
    return scan.results()[0] + scan.results()[2]


def until_large(b, x, w, n):
    with b.loop(n, while_=n > 0, carry=[x]) as loop:
        h = loop.carried[0] * 1.5 + (loop.carried[0] @ w).sin() / 10
        loop.yield_(h, collect=h.sum(), while_=abs(h).max() < 1.5)
    h, sums = loop.results()
    return h * sums.sum() + x


def growing(b, x, w, n):
    return repeat(b, n, x, lambda h, _: b.op.Concat(h.sin(), h[:1] @ w, axis=0), shapes=[[None, x.shape[1]]])


def appending(b, x, w, n):
    first = b.op.SequenceConstruct(x[0])
    return b.op.ConcatFromSequence(repeat(b, n, first, lambda s, i: b.op.SequenceInsert(s, (x[i] @ w).sin())), axis=0)


PROGRAMS = {
    "recurrent": recurrent,
    "until_large": until_large,
    "growing": growing,
    "appending": appending,
    "rows": lambda b, x, w, n: repeat(b, n, w[0], lambda h, i: (h * x[i] + x[i // 2] * x[:, 0].sum()).sin()),
    "columns": lambda b, x, w, n: repeat(b, n, x[:, 0], lambda h, i: (h * x[:, [0, 0]][:, i % 2] + w[0, i % 2]).sin()),
    "overwritten": lambda b, x, w, n: repeat(b, n, w[0], lambda h, i: x[i] @ w),
    "if_in_loop": lambda b, x, w, n: repeat(
        b, n, x, lambda h, i: choose(b, i % 2 == 0, lambda: (h @ w).tanh(), lambda: h * x)
    ),
    "loop_in_if": lambda b, x, w, n: choose(
        b, n > 1, lambda: repeat(b, n, x.sin(), lambda h, _: (h @ w.cos()).tanh()), lambda: x * x
    ),
    "loop_in_loop": lambda b, x, w, n: repeat(
        b, n, x, lambda h, i: repeat(b, i, h.sin(), lambda inner, _: (inner @ w).tanh() * h)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("trips", "symbolic"), [(3, False), (3, True), (0, True)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_first_and_second_derivatives(b, name, trips, symbolic):
    feeds = {"x": sample(3, 2), "w": sample(2, 2)}
    x, w = b.input("x", "float64", ["T" if symbolic else 3, 2]), b.input("w", "float64", [2, 2])
    y = PROGRAMS[name](b, x, w, b.input("n", "int64", []))
    order = 1 if name == "appending" else 2  # its backward loop reads a sequence that it carries
    check_derivatives(b, y, [x, w], {**feeds, "n": np.array(trips)}, order, opsets=[16])


def test_a_scan_of_nothing(b):
    x, w = b.input("x", "float64", ["T", "N", 2]), b.input("w", "float64", [2, 2])
    with b.scan(x, carry=[x.sum(0) + w[0]]) as scan:
        scan.yield_(scan.carried[0] @ w + scan.slices[0], collect=scan.carried[0])
    h, stack = scan.results()
    dx, dw = b.run(b.grad(h.sum() + stack.sum(), [x, w]), {"x": np.zeros((0, 3, 2)), "w": np.eye(2)})
    assert (dx.shape, dw.tolist()) == ((0, 3, 2), [[3, 3], [0, 0]])


STEPS = {
    "sin": lambda b, h, x, i, inner: h.sin() + x,
    "product": lambda b, h, x, i, inner: inner(h) * inner(x),
    "ignore": lambda b, h, x, i, inner: inner(x * x),
    "if": lambda b, h, x, i, inner: choose(b, i % 2 == 1, lambda: inner(h), lambda: h * x),
    "loop": lambda b, h, x, i, inner: repeat(b, i + 1, h, lambda h, _: inner(h).tanh()),
}


@pytest.mark.slow
@settings(max_examples=settings.default.max_examples // 4)
@given(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=3), st.integers(0, 3), st.booleans())
def test_drawn_nestings(names, trips, symbolic):
    b, feeds = Builder(), {"x": sample(2), "n": np.array(trips)}
    x, n = declare(b, feeds, symbolic)

    def body(h, i, depth=0):
        return h.cos() if depth == len(names) else STEPS[names[depth]](b, h, x, i, lambda h: body(h, i, depth + 1))

    check_derivatives(b, repeat(b, n, x, body), [x], feeds)


@pytest.mark.parametrize("name", ["recurrent", "rows", "if_in_loop", "loop_in_if", "loop_in_loop"])
def test_fixed_shapes_need_no_sequence_and_no_scatter_in_a_trip(b, name):
    x, w = b.input("x", "float32", ["T", 2]), b.input("w", "float32", [2, 2])
    (dx,) = b.grad(PROGRAMS[name](b, x, w, b.input("n", "int64", [])), x)
    model = b.to_onnx({"dx": dx})
    assert "SequenceInsert" not in op_types(model)
    bodies = [a.g for node in all_nodes(model.graph) if node.op_type == "Loop" for a in node.attribute]
    assert "ScatterElements" not in {node.op_type for body in bodies for node in all_nodes(body)}


def test_a_trip_whose_result_is_dropped_sends_no_nan(b):
    x = b.input("x", "float32", ["T"])
    last = repeat(b, x.shape[0], 0.0, lambda _, i: x[i].sqrt())
    assert b.run(b.grad(last, x), {"x": [0, -1, 4]})[0].tolist() == [0, 0, 0.25]


def test_a_weight_of_a_loop_with_no_trip_rests(b):
    n, idle, used = b.input("n", "int64", []), b.param("idle", 0.0), b.param("used", 1.0)
    root = idle.sqrt()
    trainer = Trainer(repeat(b, n, used, lambda h, _: h * root), optim.SGD(lr=0.5, weight_decay=1))
    trainer.step({"n": 0})
    assert b.get_weights() == {"idle": 0, "used": 0}


@pytest.mark.parametrize("place", ["body", "branch", "inner loop"])
@pytest.mark.parametrize(
    "noisy", [lambda b, x: x * b.op.RandomUniformLike(x), lambda b, x: b.op.Dropout(x, 0.5, True)], ids=["draw", "mask"]
)
def test_random_draws_are_not_repeated(b, noisy, place):
    x = b.input("x", "float32", [4, 50])
    with b.scan(x) as scan:
        (row,) = scan.slices
        if place == "branch":
            y = choose(b, scan.index > 1, lambda: noisy(b, row), lambda: row)
        else:
            y = noisy(b, row) if place == "body" else repeat(b, 2, row, lambda h, _: noisy(b, h))
        scan.yield_(collect=y)
    y, slope = b.run([scan.result(), *b.grad(scan.result(), x)], {"x": np.ones((4, 50))})
    assert_allclose(slope, y, rtol=1e-6)
    assert not np.array_equal(y[2], y[3])


def test_gradient_descent_inside_a_loop_is_differentiated(b):
    rate, target = b.input("rate", "float64", []), b.input("target", "float64", [2])

    def descend(w, _):
        return w - rate * b.grad(((w - target) ** 2).sum(), w)[0]

    fitted = repeat(b, 3, np.zeros(2), descend)
    feeds = {"rate": np.array(0.25), "target": sample(2)}
    assert_allclose(b.run(fitted, feeds), feeds["target"] * 7 / 8)
    check_derivatives(b, fitted, [rate, target], feeds)


def test_a_gradient_in_a_body_does_not_pass_over_earlier_trips(b):
    w = b.param("w", 2.0)
    with pytest.raises(BuildError, match="earlier trips"):
        repeat(b, 2, 1.0, lambda h, _: b.grad(h * w, w)[0])

    def this_trip(h, _):
        here = +w
        return b.grad(h * here * here, here)[0]

    assert b.run(repeat(b, 2, 1.0, this_trip)) == 16


def test_a_weight_made_late_in_the_body(b):
    def step(h, _):
        return (h * h) * b.param("w", 2.0)

    y = repeat(b, 2, 1.0, step)
    assert b.run(b.grad(y, b.params["w"])) == [12]


def test_a_body_that_reads_its_carried_sequence_is_refused(b):
    x = b.input("x", "float32", [2])
    grown = repeat(b, 2, b.op.SequenceConstruct(x), lambda s, _: b.op.SequenceInsert(s, b.op.SequenceAt(s, -1).sin()))
    with pytest.raises(MissingGradientError, match="reads a sequence"):
        b.grad(b.op.SequenceAt(grown, -1), x)


SEQUENCES = {
    "at": lambda o, s, x: o.SequenceAt(s, -2) * o.SequenceAt(s, 1) * o.SequenceAt(s, 0),
    "erase": lambda o, s, x: o.ConcatFromSequence(o.SequenceErase(o.SequenceErase(s, -2)), axis=0),
    "insert": lambda o, s, x: o.ConcatFromSequence(o.SequenceInsert(s, x[:2], -1), axis=0),
    "stack": lambda o, s, x: o.ConcatFromSequence(o.SequenceInsert(s, x[:1], 1), axis=-1, new_axis=1),
    "squeezed": lambda o, s, x: o.SequenceAt(o.SplitToSequence(x, axis=1, keepdims=0), 1),
    "ragged": lambda o, s, x: o.SequenceAt(t := o.SplitToSequence(x, [1, 2]), 0) * o.SequenceAt(t, 1),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_sequences(b, name):
    feeds = {"x": sample(3, 2)}
    (x,) = declare(b, feeds, symbolic=True)
    check_derivatives(b, SEQUENCES[name](b.op, b.op.SplitToSequence(x), x), [x], feeds, order=1)


def test_a_sequence_made_in_a_branch(b):
    x, c = b.input("x", "float32", [2]), b.input("c", "bool", [])
    y = choose(b, c, lambda: b.op.SequenceAt(b.op.SequenceConstruct(x, x * x), 1), lambda: x)
    for truth, expected in ((True, [2, 6]), (False, [1, 1])):
        assert_array_equal(b.run(b.grad(y, x), {"x": [1, 3], "c": truth})[0], expected)
