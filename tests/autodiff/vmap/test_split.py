"""Conditionals and loops whose course differs from row to row."""

import pytest
from helpers import choose, sample
from row_loops import check_vmap

X, W = sample(6, 3), sample(3, 3, seed=1)
SHARED = {"in_axes": (0, None)}


def one_split(b, x, w):
    return choose(b, x[0] > 0, lambda: (x @ w).tanh() * x[0].sqrt(), lambda: -x)


def three_ways(b, x, w):
    with b.if_(x[0] > 0.3) as cond:
        cond.yield_(choose(b, x[1] > 0, lambda: x * x[1].log(), lambda: w @ x), 0)
    with cond.elif_(lambda: x[2] > 0):
        cond.yield_(x * x[2].sqrt(), 1)
    with cond.else_():
        cond.yield_(w[0], 2)
    return cond.results()


def shared_inside(b, x, w):
    def inner():
        return choose(b, w.sum() > -9, lambda: (w @ x).sin() * w.T[0], lambda: x)

    return choose(b, x[0] > 0, inner, lambda: x.cos())


def shared_outside(b, x, w):
    return choose(b, w.sum() > -9, lambda: one_split(b, x, w).sin(), lambda: w[0])


def halving(b, x, w):
    with b.loop(9, while_=abs(x).sum() > 1, carry=[x, 0]) as loop:
        h, trips = loop.carried
        h = h * 0.8 + (h @ w).sin() * 0.01
        loop.yield_(h, trips + 1, while_=abs(h).sum() > 1)
    return loop.results()


def counted(b, x, w):
    with b.loop((x[0] * 5).astype("int64"), carry=[w[0]]) as loop:
        loop.yield_(one_split(b, loop.carried[0] + x, w) * (loop.index + 1).astype(x.dtype))
    return loop.result()


def scanned(b, x, w):
    with b.scan([x, w], carry=[w[0, 0]]) as loop:
        total = choose(b, loop.slices[0] > 0, lambda: loop.carried[0] * loop.slices[0], lambda: loop.slices[1].sum())
        loop.yield_(total, collect=[total, loop.slices[1]])
    return loop.results()


def slopes_of(fn):
    def slopes(b, x, w):
        y = fn(b, x, w)
        return b.grad((y[0] if isinstance(y, tuple) else y).sin().sum(), [x, w])

    return slopes


BRANCHING = [one_split, three_ways, shared_inside, shared_outside]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("fn", BRANCHING)
def test_branches_split_the_rows_with_no_loop(fn, symbolic):
    check_vmap(fn, X, W, symbolic=symbolic, **SHARED)


@pytest.mark.parametrize("fn", BRANCHING)
@pytest.mark.parametrize("x", [abs(X) + 1, -abs(X)])
def test_all_rows_may_take_one_branch(fn, x):
    check_vmap(fn, x[:2], W, symbolic=True, **SHARED)


@pytest.mark.parametrize("fn", BRANCHING)
def test_gradients_for_each_row_need_no_loop(fn):
    check_vmap(slopes_of(fn), X, W, **SHARED)


@pytest.mark.parametrize(("fn", "loops"), [(halving, 1), (counted, 1), (scanned, 0)])
def test_loops_run_once_for_all_rows(fn, loops):
    check_vmap(fn, X, W, loops=loops, **SHARED)
    check_vmap(slopes_of(fn), X[:3], W, loops=None, gradients=False, **SHARED)


def root_first(b, x, w):
    root = (x[0] * w[0, 0] ** 2).sqrt() * w
    return choose(b, x[0] > 0, lambda: root @ x, lambda: -x)


def root_in_the_condition(b, x, w):
    root = choose(b, w.sum() > -9, lambda: x[0].sqrt() * w[0], lambda: x)
    return choose(b, root[0] == root[0], lambda: choose(b, x[1] > 0, lambda: root, lambda: x), lambda: w[1]), x[0] * 2


def root_for_two_branches(b, x, w):
    root = abs(x).sum() * x[0].sqrt()
    first = choose(b, x[0] > 0.4, lambda: root * w[0], lambda: x)
    return choose(b, x[0] > 0, lambda: root + first, lambda: first)


def root_in_earlier_blocks(b, x, w):
    with b.loop(2, carry=[x[0]]) as loop:
        loop.yield_(loop.carried[0].sqrt() * abs(w[0, 0]))
    root = choose(b, x[1] > 0, lambda: loop.result() * w[0], lambda: x[2].sqrt() * x)
    return choose(b, root[0] == root[0], lambda: root, lambda: x)


@pytest.mark.parametrize("fn", [root_first, root_in_the_condition, root_for_two_branches, root_in_earlier_blocks])
def test_a_nan_from_before_the_conditional_reaches_no_gradient(fn):
    check_vmap(fn, X, W, loops=fn is root_in_earlier_blocks, **SHARED)
    check_vmap(slopes_of(fn), X[:3], W, loops=None, gradients=False, **SHARED)


def root_for_a_branch_in_a_loop(b, x, w):
    root = (x[0] * w[0] ** 2).sqrt() + 1
    with b.loop(2, carry=[x]) as loop:
        (h,) = loop.carried
        loop.yield_(choose(b, x[0] > 0, lambda: h * root, lambda: h @ w))
    return loop.result()


def root_for_rows_that_make_a_trip(b, x, w):
    root = (x[0] * w[0] ** 2).log() / 2
    with b.loop(2, while_=x[0] > 0, carry=[x]) as loop:
        loop.yield_(loop.carried[0] @ w * root, while_=x[1] > 0)
    return loop.result()


@pytest.mark.parametrize("fn", [root_for_a_branch_in_a_loop, root_for_rows_that_make_a_trip])
def test_a_nan_from_before_a_loop_reaches_no_gradient(fn):
    check_vmap(fn, X, W, loops=1, **SHARED)


@pytest.mark.parametrize("fn", [one_split, halving])
def test_nested_maps_split_all_pairs_of_rows_at_once(fn):
    def outer(b, xs, w):
        return b.vmap(lambda x: fn(b, x + xs.mean(0) / 9, w))(xs)

    check_vmap(outer, X.reshape(2, 3, 3), W, symbolic=True, loops=fn is halving, **SHARED)
    check_vmap(slopes_of(outer), X.reshape(2, 3, 3), W, loops=None, gradients=False, empty=False, **SHARED)
