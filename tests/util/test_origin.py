"""The layer and the phase (forward, backward or update) that each node is attributed to."""

import pytest
from models import model_from

from builder import Builder, Trainer, nn, optim, summary
from builder._ir.walk import Live
from builder._onnx.convert import write


def marks(nodes, op):
    return {(node.origin.layer, node.origin.phase) for node in nodes if node.op == op}


@pytest.mark.parametrize("opset", [13, 21])
def test_layer_and_phase_survive_the_passes(opset):
    b = Builder()
    x = b.input("x", "float32", ["N", 3])
    with b.if_(x.mean() > 0) as cond, b.scope("wave"):
        cond.yield_(nn.Linear(3, name="inner")(x).sin())
    with cond.else_():
        cond.yield_(x)
    step = Trainer(cond.result().sum(), optim.Adam())._step
    nodes = write(step.graph, {"loss": step.loss} | {f"next.{k}": v for k, v in step.after.items()}, opset, {}).nodes
    assert marks(nodes.values(), "Sin") == {("wave", "forward")}
    assert marks(nodes.values(), "Cos") == {("wave", "backward")}
    assert {phase for _, phase in marks(nodes.values(), "Sqrt")} == {"update"}
    assert {phase for _, phase in marks(nodes.values(), "If")} == {"forward", "backward", "update"}


def test_all_that_grad_adds_is_backward():
    b = Builder()
    x = b.input("x", "float32", ["N"])
    y = x.tanh() * x
    forward = set(Live([y]).nodes)
    added = set(Live(b.grad(y, [x])).nodes) - forward
    assert {node.origin.phase for node in added} == {"backward"}
    assert {node.origin.phase for node in Live([y + 1]).nodes} == {"forward"}


@pytest.mark.parametrize(
    ("name", "scopes", "layer"),
    [
        ("/encoder/layer.0/fc/Gemm", None, "encoder/layer.0/fc"),
        ("encoder.fc.Gemm_0", None, "encoder.fc"),
        ("Gemm_3", None, "y"),  # a node in no layer is listed under its output
        ("node_linear", "['', 'encoder', 'encoder.fc', 'linear']", "encoder.fc"),
        ("node_linear", "", "y"),
    ],
)
def test_layer_of_an_imported_node(name, scopes, layer):
    model = model_from("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    (node,) = model.graph.node
    node.name = name
    if scopes is not None:
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    assert [layer, "Relu"] in [row.split()[:2] for row in str(summary(model)).splitlines()]


def test_a_users_rule_is_part_of_the_backward_pass(b):
    x = b.input("x", "float32", [2])
    (slope,) = b.grad(b.custom_gradient(x.round(), [x], lambda g: g.sin()), [x])
    assert (slope._node.op, slope._node.origin.phase) == ("Sin", "backward")
