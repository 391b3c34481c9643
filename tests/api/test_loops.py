"""`b.loop` and `b.scan`: what they compute, and how they refuse misuse."""

import numpy as np
import pytest
from helpers import here, op_types, run_model
from numpy.testing import assert_allclose, assert_array_equal

from builder import Builder, BuildError, RunError, Trainer, nn, optim


@pytest.mark.parametrize("opset", [9, 11, 13, 21])
@pytest.mark.parametrize(("n", "limit", "trips"), [(5, 100, 5), (5, 7, 3), (0, 100, 0), (5, 0, 0), (-1, 100, 0)])
def test_a_count_and_a_condition(opset, n, limit, trips):
    b = Builder(opset)
    count, bound = b.input("n", "int64", []), b.input("limit", "float32", [])
    with b.loop(count, while_=bound > 1, carry=[1.0]) as loop:
        (power,) = loop.carried
        loop.yield_(power * 2, collect=[loop.index], while_=power * 2 < bound)
    power, indices = loop.results()
    found = run_model(b.to_onnx({"power": power, "indices": indices}), {"n": n, "limit": np.float32(limit)})
    assert (found["power"], found["indices"].tolist()) == (2**trips, list(range(trips)))


@pytest.mark.parametrize("opset", [10, 13, 21])
@pytest.mark.parametrize(("length", "op"), [(3, "Scan"), ("T", "Loop")])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_along_an_axis(opset, length, op, reverse):
    b, data = Builder(opset), np.arange(6, dtype="float32").reshape(2, 3)
    x = b.input("x", "float32", [2, length])
    with b.scan(x, carry=[np.zeros(2, "float32")], axis=1, reverse=reverse) as scan:
        total = scan.carried[0] + scan.slices[0]
        scan.yield_(total, collect=total)
    _, sums = scan.results()
    model, order = b.to_onnx({"sums": sums}), -1 if reverse else 1
    assert sums.shape == (2, length)
    assert op in op_types(model)
    assert_array_equal(run_model(model, {"x": data})["sums"], data[:, ::order].cumsum(1)[:, ::order])


def test_a_scan_of_nothing_keeps_its_other_sizes(b):
    x = b.input("x", "float32", ["T", "N", 3])
    with b.scan(x) as scan:
        scan.yield_(collect=scan.slices[0] * 2)
    assert scan.result().shape == ("T", "N", 3)
    assert b.run(scan.result(), {"x": np.zeros((0, 2, 3))}).shape == (0, 2, 3)


def test_a_scan_knows_its_trip(b):
    with b.scan(np.float32([5, 6, 7])) as scan:
        scan.yield_(collect=scan.slices[0] * scan.index.astype("float32"))
    assert b.run(scan.result()).tolist() == [0, 6, 14]


def test_sources_of_unequal_length_fail(b):
    x, y = b.input("x", "float32", ["A"]), b.input("y", "float32", ["B"])
    with b.scan([x, y]) as scan:
        scan.yield_(collect=scan.slices[0] + scan.slices[1])
    with pytest.raises(RunError):
        b.run(scan.result(), {"x": [1, 2], "y": [1, 2, 3]})
    with pytest.raises(BuildError, match="differ along axis 0"), b.scan([np.ones(2), np.ones(3)]):
        pass


def test_a_carried_shape_changes_only_if_declared(b):
    def double(**options):
        with b.loop(3, carry=[np.float32([[1, 2]])], **options) as loop:
            loop.yield_(b.op.Concat(*loop.carried * 2, axis=0))
        return loop.result()

    with pytest.raises(BuildError, match=r"is float32 \[1, 2\], but becomes float32 \[2, 2\].*shapes="):
        double()
    grown = double(shapes=[[None, 2]])
    assert (grown.shape, b.run(grown).shape) == ((None, 2), (8, 2))


def test_a_shape_that_changes_unseen_fails_at_run_time(b):
    x, y = b.input("x", "float32", ["A"]), b.input("y", "float32", ["B"])
    with b.loop(2, carry=[x]) as loop:
        loop.yield_(loop.carried[0] + y)
    assert b.run(loop.result(), {"x": [1, 1], "y": [2]}).tolist() == [5, 5]
    with pytest.raises(RunError):
        b.run(loop.result(), {"x": [1], "y": [2, 2]})


def test_state_is_carried_through_a_loop(b):
    w, total = b.param("w", 1.0), b.state("total", 0.0)
    with b.loop(4) as loop:
        before = total * 1
        with b.if_(loop.index > 0) as cond:
            b.assign(total, total + loop.index.astype("float32"))
        with cond.else_():
            pass
        loop.yield_(collect=before)
    trainer = Trainer(w * total, optim.SGD(lr=0), metrics={"seen": loop.result()})
    assert [trainer.step({}), trainer.step({})] == [6, 12]
    assert trainer.metrics["seen"].tolist() == [6, 6, 7, 9]


def test_dropout_draws_a_mask_for_each_trip_and_its_gradient_uses_it(b):
    x = b.input("x", "float32", [3, 400])
    with b.scan(x) as scan:
        scan.yield_(collect=nn.Dropout(0.5)(scan.slices[0]))
    y, slope = b.run([scan.result(), *b.grad(scan.result(), x)], {"x": np.ones((3, 400))}, training=True)
    assert_array_equal(y, slope)
    assert_allclose([(y[0] == y[1]).mean(), (y[1] == y[2]).mean()], 0.5, atol=0.1)


def test_a_value_stays_in_its_loop(b):
    with b.loop(2) as loop:
        inner = loop.index + 1
        with pytest.raises(BuildError, match="exists only while"):
            b.run(inner)
        loop.yield_(collect=inner)
    with pytest.raises(BuildError, match=f"{here(1)}.*outside its loop. It was made at {here(-4)}"):
        inner + 1


@pytest.mark.parametrize(
    ("options", "body", "words"),
    [
        ({}, lambda loop: None, "nothing ends it"),
        ({"count": 1.5}, lambda loop: None, "one integer"),
        ({"while_": True}, lambda loop: None, "not a Value"),
        ({"count": 2}, lambda loop: None, "no yield_"),
        ({"count": 2, "carry": [0.0]}, lambda loop: loop.yield_(), "carries 1"),
        ({"count": 2, "carry": [0.0]}, lambda loop: loop.yield_(loop.index), "becomes int64"),
        ({"count": 2}, lambda loop: loop.yield_(while_=loop.index < 1), "given only once"),
        ({"count": 2}, lambda loop: [loop.yield_(), loop.yield_()], "already"),
        ({"count": 2}, lambda loop: loop.results(), "no results"),
        ({"count": 2, "carry": [0.0], "shapes": [[2]]}, lambda loop: None, "starts as"),
    ],
)
def test_misuse_is_refused_and_rolled_back(b, options, body, words):
    def build():
        with b.loop(**options) as loop:
            nn.Linear(2)(b.constant([[1.0]]))
            body(loop)

    with pytest.raises(BuildError, match=words):
        build()
    assert (dict(b.values), b.get_weights()) == ({}, {})


def test_the_limit_of_nesting(b):
    def nest(depth, x):
        with b.loop(1, carry=[x]) as loop:
            loop.yield_(nest(depth - 1, loop.carried[0]) if depth > 1 else loop.carried[0] * 3)
        return loop.result()

    x = b.constant(1.0)
    assert b.run(b.grad(nest(8, x), x)) == [3]
    with pytest.raises(BuildError, match="8 loops"):
        nest(9, x)
