"""`b.inline`: models of any opset, applied to a builder's values."""

import numpy as np
import onnx
import pytest
from helpers import choose, here, op_types, run_model, sample
from models import model_from
from numpy.testing import assert_allclose, assert_equal

from builder import Builder, BuildError, FeedError, Trainer, nn, optim

X = sample(4, 2, 3, dtype="float32")


def scale(*weights, opset=21):
    return model_from("g (float[N,2] x) => (float[N,2] y) {y = Mul(x, w)}", opset, w=np.float32(weights))


def test_models_of_three_opsets_keep_their_meanings():
    old = model_from("g (float[N,2,3] x) => (float[N,2,3] y) {s = Softmax(x) y = Clip<max=0.2>(s)}", 9)
    new = model_from(
        """g (float[B,2,3] x) => (float[B,2,3] y) <int64 n = {2}, float one = {1}> {
            total = ReduceSum<keepdims=0>(x)
            big = Greater(total, one)
            y = Loop(n, , x) <body = body (int64 i, bool go, float[B,2,3] h) => (bool on, float[B,2,3] next) {
                on = Identity(go)
                next = If(big) <then_branch = t () => (float[B,2,3] a) {a = Softmax(h)},
                                else_branch = e () => (float[B,2,3] c) {c = Gelu(h)}>
            }>
        }""",
        22,
    )
    b = Builder(opset=14)
    y = b.inline(new, {"x": b.inline(old, {"x": b.input("x", "float32", ["rows", 2, 3])})["y"]})["y"]
    assert y.shape == ("rows", 2, 3)
    for x in (X, X[:1]):
        expected = run_model(new, {"x": run_model(old, {"x": x})["y"]})["y"]
        assert_allclose(run_model(b.to_onnx({"y": y}), {"x": x})["y"], expected, atol=1e-6)


def test_weights_have_the_roles_and_names_of_an_import(b, normalized):
    imported = Builder.from_onnx(normalized)
    with b.scope("outer"):
        y = b.inline(normalized, {"x": b.constant(X)}, "net")["y"]
    assert list(b.params) == [f"outer.net.{name}" for name in imported.params]
    assert_equal(b.get_weights(), {f"outer.net.{name}": array for name, array in imported.get_weights().items()})
    assert_allclose(b.run(y), run_model(normalized, {"x": X})["y"], atol=1e-6)


def test_a_second_call_shares_the_weights_even_after_training(b, tmp_path):
    onnx.save(scale(2, 3), tmp_path / "scale.onnx")
    x = b.input("x", "float32", ["N", 2])
    y = b.inline(tmp_path / "scale.onnx", {"x": x}, "s")["y"]
    Trainer(y.sum(), optim.SGD(1)).step({x: [[1, 1]]})
    assert b.run(b.inline(scale(2, 3), {"x": y}, "s")["y"], {x: [[1, 1]]}).tolist() == [[1, 4]]
    assert b.run(b.inline(scale(2, 3), {"x": x}, "t")["y"], {x: [[1, 1]]}).tolist() == [[2, 3]]
    assert list(b.params) == ["s.w", "t.w"]


@pytest.mark.parametrize("prefix", [None, "s"])
def test_another_model_never_gets_the_first_ones_weights(b, prefix, tmp_path):
    x = b.input("x", "float32", ["N", 2])
    for name, model in (("a", scale(2, 3)), ("b", scale(2, 4))):
        (tmp_path / name).mkdir()
        onnx.save(model, tmp_path / name / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    b.inline(tmp_path / "a/m.onnx", {"x": x}, prefix)
    adder = model_from("g (float[N,2] x) => (float[N,2] y) {y = Add(x, w)}", w=np.float32([2, 3]))
    for other in (tmp_path / "b/m.onnx", scale(2, 4), adder):
        with pytest.raises(BuildError, match="different model"):
            b.inline(other, {"x": x}, prefix)


def test_size_symbols_do_not_clash(b):
    total = model_from("g (float[N] x, float[M] z) => (float[N] y) {s = ReduceSum(z) y = Add(x, s)}")
    one, many = b.input("one", "float32", ["M"]), b.input("many", "float32", ["N"])
    y = b.inline(total, {"x": one, "z": many})["y"]
    assert y.shape == ("M",)
    assert b.run(b.grad(y + many, one)[0], {one: [1], many: [1, 2, 3]}).tolist() == [3]


def test_sizes_that_depend_on_data_differ_between_calls(b):
    positive = model_from("g (float[N] x) => (float[K] y) <float z = {0}> {c = Greater(x, z) y = Compress(x, c)}")
    x = b.input("x", "float32", ["N"])
    y = b.inline(positive, {"x": x})["y"] * b.inline(positive, {"x": -x})["y"]
    assert b.run(b.grad(y, x)[0], {x: [1, -2, -3]}).tolist() == [5, -1, -1]


def test_a_size_that_the_model_fixes_is_checked(b):
    flatten = model_from("g (float[1,2] x) => (float[1,2] y) <int64[2] s = {1, -1}> {y = Reshape(x, s)}")
    x = b.input("x", "float32", ["N", 2])
    y = b.inline(flatten, {"x": x})["y"]
    assert b.run(y, {x: [[1, 2]]}).tolist() == [[1, 2]]
    with pytest.raises(FeedError, match="vmap"):
        b.run(y, {x: np.ones((3, 2))})


def test_in_branches_and_loops(b, normalized):
    x = b.input("x", "float32", ["N", 2])
    with b.loop(3, carry=[x]) as loop:
        (h,) = loop.carried
        loop.yield_(choose(b, loop.index > 0, lambda: b.inline(scale(2, 3, opset=7), {"x": h})["y"], lambda: h))
    assert b.run(loop.result(), {x: [[1, 1]]}).tolist() == [[4, 9]]
    assert b.run(b.grad(loop.result(), b.params["w"])[0], {x: [[1, 1]]}).tolist() == [4, 6]
    with b.scan(b.constant(X[:, None])) as rows:
        rows.yield_(collect=[b.inline(normalized, {"x": rows.slices[0]}, "net")["y"]])
    assert_allclose(b.run(rows.result())[:, 0], run_model(normalized, {"x": X})["y"], atol=1e-6)


def test_local_functions_of_one_name_stay_apart(b):
    def calling(op):
        functions = f"""
            <domain: "my", opset_import: ["" : 21, "my" : 1]> Outer (a) => (c) {{c = my.Inner(a)}}
            <domain: "my", opset_import: ["" : 21]> Inner (a) => (c) {{c = {op}(a)}}"""
        return model_from("g (float[N] x) => (float[N] y) {y = my.Outer(x)}" + functions)

    x = b.input("x", "float32", ["N"])
    y = b.inline(calling("Neg"), {"x": b.inline(calling("Exp"), {"x": x})["y"]})["y"]
    assert run_model(b.to_onnx({"y": y}), {"x": np.float32([0])})["y"] == -1


def test_foreign_nodes_are_kept_and_take_the_builders_rules(b):
    model = model_from("g (float[2,2] x) => (float[2,2] y) {y = com.microsoft.Inverse(x)}")
    x = b.input("x", "float32", [2, 2])
    b.register_gradient("com.microsoft", "Inverse", lambda node, g: [-node.outputs[0].T @ g @ node.outputs[0].T])
    y = b.inline(model, {"x": x})["y"]
    assert op_types(b.to_onnx({"y": y})) == ["Inverse"]
    assert_allclose(b.run([y, *b.grad(y, x)], {x: np.eye(2) * 2}), [np.eye(2) / 2, np.full((2, 2), -0.25)])
    model.opset_import[1].version = 2
    with pytest.raises(BuildError, match="version 2"):
        b.inline(model, {"x": x})


def test_a_backbone_trains_under_a_new_head_and_is_imported_again(b, normalized):
    x = b.input("x", "float32", ["N", 2, 3])
    y = nn.Linear(1)(b.inline(normalized, {"x": x}, "net")["y"])
    trainer, before = Trainer((y**2).mean(), optim.SGD(0.1)), b.get_weights()
    trainer.step({x: X})
    assert [name for name, array in b.get_weights().items() if (array != before[name]).any()] == list(b.params)
    assert list(Builder.from_onnx(b.to_onnx({"y": y})).params) == list(b.params)


def test_a_failure_at_run_time_names_the_call(b):
    model = model_from("g (float[N] x, int64 i) => (float y) {[pick] y = Gather(x, i)}")
    y = b.inline(model, {"x": [1.0], "i": b.input("i", "int64", [])})["y"]
    with pytest.raises(Exception, match=f"'pick' of the model inlined at {here(-1)}"):
        b.run(y, {"i": 5})


def test_bad_arguments_change_nothing(b):
    x, w = b.input("x", "float32", ["N", 2]), b.param("w", 1.0)
    both = model_from("g (float[N,2] x) => (float[N,2] y) {h = Mul(x, v) y = Mul(h, w)}", v=X[0, :, 0], w=X[1, :, 0])
    wide, before = x.astype("float64"), list(b.values)
    for inputs, message in [
        ({}, "'x' is missing"),
        ({"x": x, "z": x}, "no input 'z'"),
        ({"x": w}, "that dtype and shape"),
        ({"x": wide}, "that dtype and shape"),
        (x, "give a dict"),
        ({"x": x}, "prefix="),
    ]:
        with pytest.raises(BuildError, match=message):
            b.inline(both, inputs)
    assert (list(b.values), list(b.get_weights())) == (before, ["w"])


def test_vmap_gives_a_batch_axis_to_a_model_for_one_row(b):
    text = "g (float[1,2,3] x) => (float[1,6] y) <int64[2] s = {1, -1}> {r=Reshape(x, s) h=Mul(r, w) y=Softmax(h)}"
    model = model_from(text, 11, w=sample(6, dtype="float32"))
    x = b.input("x", "float32", ["N", 2, 3])
    y = b.vmap(lambda row: b.inline(model, {"x": row[None]})["y"][0])(x)
    assert_allclose(b.run(y, {x: X}), [run_model(model, {"x": row[None]})["y"][0] for row in X], atol=1e-6)
    assert "Loop" not in op_types(b.to_onnx({"y": y}))


def test_an_unknown_rank_is_checked(b):
    x = b.input("x", "float32", None)
    y = b.inline(scale(2, 3), {"x": x})["y"]
    assert b.run(y, {x: [[1, 1]]}).tolist() == [[2, 3]]
    with pytest.raises(FeedError, match="that rank"):
        b.run(y, {x: [[[1], [1]]]})


def test_a_module_owns_what_it_inlines(b):
    class Backbone(nn.Module):
        def forward(self, x):
            return x.builder.inline(scale(2, 3), {"x": x})["y"]

    net = nn.Sequential(Backbone(), Backbone())
    net(net(b.input("x", "float32", ["N", 2])))
    assert [name for name, _ in net.named_parameters()] == ["0.w", "1.w"]
    assert len(b.params) == 2


def test_roles_can_be_stated_and_constants_are_shared_too(b):
    table = sample(2, 100, dtype="float32")
    text = "g (float[N,2] x) => (float[N,2] y) {h = MatMul(x, table) k = MatMul(h, back) y = Add(k, fixed)}"
    model = model_from(text, table=table, back=table.T.copy(), fixed=sample(100, dtype="float32")[:2])
    y = b.input("x", "float32", ["N", 2])
    for _ in range(2):
        y = b.inline(model, {"x": y}, "tied", tied=[("table", "back")], constants="fixed")["y"]
        y = b.inline(model, {"x": y}, "frozen", constants="*")["y"]
    assert list(b.params) == ["tied.table"]
    assert sum(np.prod(tensor.dims) == table.size for tensor in b.to_onnx({"y": y}).graph.initializer) == 3
    with pytest.raises(BuildError, match="another role"):
        b.inline(model, {"x": y}, "tied", constants="*")
