"""Which values are the same on all ranks, and what a data-parallel step sends because of that."""

import pytest

from builder import Trainer, losses, nn, optim
from builder._ir.walk import Live
from builder._runtime.folding import fold
from builder._train.data.rows import RowLayout
from builder._train.distributed.replicas import rank_dependent
from builder._train.distributed.step import DataParallelStep

ROWS = RowLayout({"x": 0, "label": 0})


def differs(value):
    (value,) = fold(value._graph, [value], training=True).outputs
    return value in rank_dependent(Live([value]))


def test_feeds_and_random_draws_differ(b):
    x, w = b.input("x", "float32", [2]), b.param("w", [1.0, 2.0])
    assert not differs((w * b.state("s", 2.0)).tanh())
    assert all(map(differs, [x, w + x, nn.Dropout()(w), w + b.op.RandomNormalLike(w, seed=1.0)]))


@pytest.mark.parametrize("fed", ["nothing", "condition", "then", "else", "another output"])
def test_an_ifs_output_is_the_same_only_if_its_condition_and_both_branches_are(b, fed):
    x, w = b.input("x", "float32", []), b.param("w", 1.0)
    with b.if_((x if fed == "condition" else w) > 0) as cond:
        cond.yield_(x if fed == "then" else w * 2, x if fed == "another output" else w)
    with cond.else_():
        cond.yield_(x if fed == "else" else -w, w)
    assert differs(cond.results()[0]) == (fed in ("condition", "then", "else"))


def test_a_difference_spreads_through_a_loops_trips_and_from_its_count(b):
    x, w, count = b.input("x", "float32", []), b.param("w", 1.0), b.input("count", "int64", [])
    with b.loop(3, carry=[w, w, w]) as loop:
        _, second, third = loop.carried
        loop.yield_(second, second + x, third * w)
    assert [differs(value) for value in loop.results()] == [True, True, False]
    with b.loop(count, carry=[w]) as loop:
        loop.yield_(loop.carried[0] * w)
    assert differs(loop.result())


def test_only_what_can_differ_is_sent(b):
    x = b.input("x", "float32", ["N", 3])
    penalized, average = b.param("penalized", [1.0] * 7), b.state("average", [0.0] * 7)
    b.assign(average, average + (penalized - average) / 10)
    loss = losses.mse_loss(nn.Linear(3, bias=False)(x), x) + (penalized * penalized).sum()
    parallel = DataParallelStep(Trainer(loss, optim.Adam(), updates=[average])._step, ROWS)
    assert [gradient.shape for gradient in parallel.gradients] == [(3, 3)]
    assert [(total.local.shape, total.reduce_op) for total in parallel.totals] == [((), "mean")]
    assert parallel.early == []
    assert not rank_dependent(Live(parallel.results))


def test_a_count_of_labels_is_joined_first_without_a_forward_pass(b):
    x, label = b.input("x", "float32", ["N", 3]), b.input("label", "int64", ["N"])
    loss = losses.cross_entropy(nn.Linear(2)(nn.BatchNorm()(x)), label)
    parallel = DataParallelStep(Trainer(loss, optim.SGD())._step, ROWS)
    needed = Live(total.local for total in parallel.early).leaves
    assert [leaf.name for leaf in needed if leaf._kind != "constant"] == ["label"]
    assert parallel.obstacle is None


def test_a_loss_that_cannot_be_joined_names_its_node(b):
    errors = b.input("x", "float32", ["N"]) * b.param("w", 1.0)
    with b.if_(b.input("task", "int64", []) == 0) as cond:
        cond.yield_(errors.sum())
    with cond.else_():
        cond.yield_(errors.mean())
    for part, op in [
        (cond.result(), "If"),
        (errors.max(), "ReduceMax"),
        ((errors / errors.shape[0]).sum(), "ReduceSum"),
    ]:
        assert DataParallelStep(Trainer(2 * part + errors.mean(), optim.SGD())._step, ROWS).obstacle.op == op
