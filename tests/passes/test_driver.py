"""How the driver composes rewrites and hooks."""

import numpy as np
from helpers import choose

from builder._ir.copy import CopyHooks
from builder._ir.walk import Live
from builder._passes.driver import by_op, run_pass


def ops_after(y, *rewrites):
    return [node.op for node in Live(run_pass(y._graph, [y], rewrites).outputs).nodes]


def sin_to_cos(node):
    return [node.x.cos()] if node.op == "Sin" else None


def test_the_first_replacement_counts_and_the_original_stays(b):
    y = b.input("x", "float32", [2]).sin()
    to_exp = by_op({"Sin": lambda node: [node.x.exp()]})
    assert ops_after(y, sin_to_cos, to_exp) == ["Cos"]
    assert ops_after(y, to_exp, sin_to_cos) == ["Exp"]
    assert ops_after(y) == ["Sin"]


def test_the_nodes_of_a_replacement_are_offered_to_all_rewrites(b):
    y = b.input("x", "float32", [2]).sin()
    assert ops_after(y, by_op({"Cos": lambda node: [node.x.exp()]}), sin_to_cos) == ["Exp"]


def test_returning_the_outputs_hides_a_node_from_later_rewrites(b):
    y = b.input("x", "float32", [2]).sin()
    assert ops_after(y, lambda node: node.outputs, sin_to_cos) == ["Sin"]


def test_each_live_node_is_offered_once_in_branches_too(b):
    x, flag = b.input("x", "float32", [2]), b.input("flag", "bool", [])
    x.tanh()
    seen = []
    ops_after(choose(b, flag, x.sin, x.exp).abs(), lambda node: seen.append(node.op))
    assert seen == ["Sin", "Exp", "If", "Abs"]


def test_hooks_replace_leaves_and_choose_branches(b):
    x, flag = b.input("x", "float32", [2]), b.input("flag", "bool", [])

    class Specialize(CopyHooks):
        def leaf(self, value):
            return self.copy.graph.constant(np.ones(2, np.float32)) if value is x else None

        def taken_branch(self, node):
            return node.branches[0]

    (y,) = run_pass(x._graph, [choose(b, flag, x.sin, x.exp)], [sin_to_cos, Specialize()]).outputs
    assert (y._node.op, y._node.x._kind) == ("Cos", "constant")
