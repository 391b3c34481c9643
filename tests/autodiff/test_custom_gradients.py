"""Users' own gradient rules."""

import numpy as np
import pytest
from helpers import check_derivatives, op_types, sample
from models import model_from

from builder import Builder, BuildError, MissingGradientError, Trainer, optim


def test_round_is_flat_unless_a_rule_passes_through_it(b):
    x = b.constant([0.4, 1.6])
    through = b.custom_gradient(x.round(), x, lambda g: g)
    assert [array.tolist() for array in b.run([through, *b.grad(through, x)])] == [[0, 2], [1, 1]]
    assert b.run(b.grad(x.round(), x))[0].tolist() == [0, 0]


def test_stop_gradient(b):
    x = b.constant(3.0)
    assert b.run(b.grad(x * b.stop_gradient(x), x)) == [3]


def test_a_rule_uses_the_builder_in_a_trainer_a_branch_and_a_loop(b):
    w, limit, c = b.param("w", [0.4, 2.6]), b.input("limit", "float32", []), b.input("c", "bool", [])
    with b.loop(2, carry=[w]) as loop:
        h = loop.carried[0] + 1
        with b.if_(c) as cond:
            cond.yield_(b.custom_gradient(h.round(), [h], lambda g: [b.where(h < limit, g * 2, 0)]))
        with cond.else_():
            cond.yield_(h)
        loop.yield_(cond.result())
    Trainer(loop.result().sum(), optim.SGD(lr=0.1)).step({"limit": 3, "c": True})
    assert b.get_weights()["w"] == pytest.approx([0, 2.6])
    exported = b.to_onnx({"y": loop.result()})
    assert ([info.name for info in exported.graph.input], "Less" in op_types(exported)) == (["c"], False)


@pytest.mark.parametrize(
    ("rule", "words"), [(lambda g: [g, g], "2 gradients for 1"), (lambda g: g.sum(), r"gives float32 \[\] for 'x'")]
)
def test_a_wrong_rule_is_refused_where_it_is_given(b, rule, words):
    x = b.input("x", "float32", [2])
    with pytest.raises(BuildError, match=words):
        b.custom_gradient(x, x, rule)
    assert list(b.values) == ["x"]


def quick_gelu_rule(node, g):
    scaled = node.inputs[0] * node.attrs["alpha"]
    return g * scaled.sigmoid() * (1 + scaled * (1 - scaled.sigmoid()))


def test_a_rule_for_a_custom_op_belongs_to_its_builder():
    model = model_from("g (float[3] x) => (float[3] y) { y = com.microsoft.QuickGelu<alpha = 1.5>(x) }")
    b, other = Builder.from_onnx(model), Builder.from_onnx(model)
    b.register_gradient("com.microsoft", "QuickGelu", quick_gelu_rule)
    (y,) = b.custom_op("com.microsoft", "QuickGelu", [b.outputs["y"]], {"alpha": 2.0}, outputs=[("float32", [3])])
    check_derivatives(b, y, [b.inputs["x"]], {"x": sample(3, dtype="float32")})
    b.register_gradient("com.microsoft", "QuickGelu", lambda node, g: g * 3)
    slopes = [each.run(each.grad(each.outputs["y"].sum(), each.inputs["x"])[0], {"x": [0] * 3}) for each in (b, other)]
    assert [slope.tolist() for slope in slopes] == [[3] * 3, [0.5] * 3]


def test_a_custom_op_in_a_loop_needs_a_rule(b):
    w = b.param("w", np.float32([0.5]))
    with b.loop(2, carry=[w]) as loop:
        loop.yield_(*b.custom_op("com.microsoft", "QuickGelu", loop.carried, {"alpha": 1.0}, outputs=[("f", [1])]))
    with pytest.raises(MissingGradientError, match="register_gradient"):
        b.grad(loop.result(), w)
    b.register_gradient("com.microsoft", "QuickGelu", lambda node, g: g * 3)
    Trainer(loop.result().sum(), optim.SGD(lr=1)).step({})
    assert b.get_weights()["w"] == [-8.5]


def test_a_rule_is_rolled_back_with_a_block_that_raises(b):
    x, c = b.constant(3.0), b.input("c", "bool", [])

    def fail_after_a_rule():
        b.custom_gradient(x * x, x, lambda g: g)
        raise KeyError

    with pytest.raises(KeyError), b.if_(c):
        fail_after_a_rule()
    assert b.run(b.grad(x * x, x)) == [6]
