"""`b.nodes` and `b.rewrite`."""

import numpy as np
import pytest
from helpers import all_nodes, sample
from imported import X, assert_same_results
from models import model_from

from builder import Builder, BuildError, Trainer, losses, nn, optim


def test_walking_and_lora_inside_a_branch():
    text = """g (float[N,2,3] x, bool c) => (float[N,2,3] y) { [first] h = MatMul(x, w)
        y = If(c) <then_branch = a () => (t) { [second] t = MatMul(h, w) },
                   else_branch = b () => (e) { e = Neg(h) }> }"""
    model = model_from(text, w=sample(3, 3, dtype="float32"))
    b, feeds = Builder.from_onnx(model), {"x": X, "c": True}
    found = [(node.name, node.parent and node.parent.op_type) for node in b.nodes() if node.op_type == "MatMul"]
    assert found == [("first", None), ("second", "If")]

    def adapt(node):
        if node.op_type != "MatMul":
            return None
        down, up = b.param(f"{node.name}.down", np.ones((3, 1), "f")), b.param(f"{node.name}.up", np.zeros((1, 3), "f"))
        return node.outputs[0] + node.inputs[0] @ down @ up

    adapted = b.rewrite(b.outputs, adapt)
    assert_same_results(model, b.to_onnx(adapted), feeds)
    trainer = Trainer(losses.mse_loss(adapted["y"], 0), optim.Adam(0.01), params=["*.down", "*.up"])
    assert trainer.step(feeds) > trainer.step(feeds)
    assert_same_results(model, b.to_onnx(b.outputs), feeds)
    tuned = b.to_onnx(adapted)
    assert [node.input[1] for node in all_nodes(tuned.graph) if node.name in ("first", "second")] == ["w", "w"]


def test_a_rewrite_takes_the_running_statistics_along(b):
    x = b.input("x", "float32", [2, 1])
    y = nn.BatchNorm(momentum=1, name="norm")(x.relu())
    (shifted,) = b.rewrite({"y": y}, lambda node: node.outputs[0] + 10 if node.op_type == "Relu" else None).values()
    Trainer(shifted.sum(), optim.SGD()).step({"x": [[1], [3]]})
    assert b.get_weights()["norm.running_mean"] == [12]


def test_a_replacement_of_another_shape_is_rolled_back(b):
    y = b.input("x", "float32", [2]).relu()
    with pytest.raises(BuildError, match=r"gives float32 \[2\], but its replacement is float32 \[3\]"):
        b.rewrite({"y": y}, lambda node: b.param("w", [1.0, 2, 3]))
    assert not b.params
