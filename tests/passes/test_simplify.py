"""`builder.simplify`, which every export applies too."""

import numpy as np
import pytest
from helpers import op_types, run_model, sample
from models import model_from
from numpy.testing import assert_allclose

import builder
from builder import Trainer, optim

X = sample(2, 3, dtype="float32")
SETTINGS = {
    "keep": [0, -1],
    "turn": [3, -1],
    "zero": [0],
    "one": [1],
    "back": [-1],
    "end": [2**63 - 1],
    "front": [-(2**63)],
    "ones": [1, 1],
    "none": [0] * 4,
    "shift": [0, 1, 0, -1],
}


def simplified(nodes, outputs="float[?,?] y", opset=21, **arrays):
    """The ops that are left, once the result is known to be equal and final."""
    settings = {name: np.int64(numbers) for name, numbers in SETTINGS.items()}
    model = model_from(f"g (bool c, float[N,3] x) => ({outputs}) {{ {nodes} }}", opset, **settings, **arrays)
    result = builder.simplify(model)
    assert builder.simplify(result) == result
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    for truth in (True, False):
        expected, found = (run_model(each, {"x": X, "c": truth}) for each in (model, result))
        for name, array in expected.items():
            assert_allclose(found[name], array, rtol=1e-6, strict=True)
    return sorted(op_types(result))


IDLE = [
    "Identity(x)",
    "Concat<axis = 0>(x)",
    "Cast<to = 1>(x)",
    "Reshape(x, keep)",
    "Flatten(x)",
    "Transpose<perm = [0, 1]>(x)",
    "Slice(x, zero, end)",
    "Pad(x, none)",
    "Tile(x, ones)",
    "Expand(x, one)",
    "Sum(x)",
    "Dropout(x)",
]


@pytest.mark.parametrize("node", IDLE)
def test_what_does_nothing_goes_also_in_subgraphs(node):
    assert simplified(f"h = {node} y = Sin(h)") == ["Sin"]
    then = f"then_branch = a () => (t) {{ h = {node} t = Sin(h) }}"
    assert simplified(f"y = If(c) <{then}, else_branch = b () => (e) {{ e = Cos(x) }}>") == ["Cos", "If", "Sin"]


@pytest.mark.parametrize("node", ["Slice(x, back, front, one, back)", "Pad(x, shift)", "Reshape(x, turn)"])
def test_what_only_looks_idle_stays(node):
    assert len(simplified(f"h = {node} y = Sin(h)")) == 2


def test_old_versions_and_pairs_of_transposes():
    nodes = "p = Pad<pads = [0, 0, 0, 0]>(x) s = Slice<starts = [0], ends = [9], axes = [1]>(p)"
    assert simplified(f"{nodes} t = Transpose(s) u = Transpose(t) y = Sin(u)", opset=9) == ["Sin"]


def test_dead_nodes_and_unused_results_go():
    then = "then_branch = a () => (t, u) { t = Sin(x) u = Exp(x) }"
    nodes = f"d = Log(x) y, z = If(c) <{then}, else_branch = b () => (e, f) {{ e = Cos(x) f = Tan(x) }}>"
    assert simplified(nodes) == ["Cos", "If", "Sin"]


FOLDED = [
    "Div(k, j)",
    "Div(f, f)",
    "Sqrt(f)",
    "Gather(k, back)",
    "Slice(k, one, end)",
    "ReduceSum(k)",
    "Max(k, j)",
    "Pow(f, k)",
    "Tile(j, one)",
    "Cast<to = 7>(f)",
    "ConstantOfShape<value = float[1] {2}>(ones)",
]


@pytest.mark.parametrize("node", FOLDED)
def test_small_constants_are_folded(node):
    constants = "k = Constant<value_ints = [-7, 7]>() j = Constant<value_ints = [2, -2]>()"
    nodes = (
        f"{constants} f = Constant<value_floats = [2.5, 0.1]>() h = {node} g = Cast<to = 1>(h) u = Flatten<axis = 0>(g)"
    )
    assert simplified(f"{nodes} y = Concat<axis = 1>(u, u)") == ["Identity"]


def test_an_if_on_a_constant_goes():
    branches = "then_branch = a () => (t) { t = Sin(x) }, else_branch = b () => (e) { e = Cos(x) }"
    assert simplified(f"p = Less(one, zero) y = If(p) <{branches}>") == ["Cos"]


def test_equal_nodes_merge_and_each_result_keeps_its_name():
    assert simplified("y = Sin(x) z = Sin(x)", "float[N,3] z, float[N,3] y") == ["Identity", "Sin"]
    then = "then_branch = a () => (t, u) { t = Sin(x) u = Sin(x) }"
    nodes = f"y, z = If(c) <{then}, else_branch = b () => (e, f) {{ e = Sin(x) f = Elu<alpha = 2.0>(x) }}>"
    assert simplified(nodes, "float[N,3] y, float[N,3] z") == ["Elu", "Identity", "If", "Sin", "Sin"]


def test_equal_weights_and_random_nodes_stay_apart():
    ones = np.ones(3, "float32")
    assert simplified("a = Mul(x, v) b = Mul(x, w) y = Add(a, b)", v=ones, w=ones) == ["Add", "Mul", "Mul"]
    nodes = "a = RandomUniformLike(x) b = RandomUniformLike(x) y = Sub(a, b)"
    result = builder.simplify(model_from(f"g (float[N,3] x) => (float[N,3] y) {{ {nodes} }}"))
    assert run_model(result, {"x": X})["y"].all()


def test_a_default_is_not_folded():
    branches = "then_branch = a () => (t) { t = Sin(x) }, else_branch = b () => (e) { e = Cos(x) }"
    model = model_from(f"g (float[3] x, bool p = {{1}}) => (float[3] y) {{ y = If(p) <{branches}> }}")
    assert "If" in op_types(builder.simplify(model))


def test_assignments_stay_though_they_are_equal_or_idle(b):
    w, first, second = b.param("w", 1.0), b.state("first", 0.0), b.state("second", 0.0)
    b.assign(first, w + 1)
    b.assign(second, b.op.Identity(w + 1))
    trainer = Trainer(w * w, optim.SGD(), updates=[first, second])
    found = run_model(builder.simplify(trainer.step_model()), trainer.state())
    assert (found["next.first"], found["next.second"]) == (2, 2)


def test_loop_and_scan_bodies_are_cleaned():
    body = "d = Identity(k) i = Concat<axis = 0>(s) u = Sin(i) v = Sin(s) z = Exp(s) p = Add(u, v)"
    loop = f'y = Loop(one, "", x) <body = l (int64 n, bool k, float[N,3] s) => (bool d, float[N,3] p) {{ {body} }}>'
    assert simplified(loop) == ["Add", "Identity", "Loop", "Sin"]
    scan = "y = Scan(x) <num_scan_inputs = 1, body = l (float[3] s) => (float[3] p) { i = Cast<to = 1>(s) p = Sin(i) }>"
    assert simplified(scan) == ["Scan", "Sin"]


def test_the_mask_of_an_old_dropout_stays_the_runtimes():
    assert simplified("h, m = Dropout(x) y = Add(h, m)", opset=7) == ["Add", "Dropout"]
    assert simplified("h, m = Dropout(x) y = Sin(h)", opset=7) == ["Sin"]
