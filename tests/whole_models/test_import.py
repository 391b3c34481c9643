"""An imported graph keeps its meaning when it is exported, extended or differentiated."""

import numpy as np
import onnx
import pytest
from helpers import op_types, run_model, sample
from imported import X, again, assert_same_results
from models import model_from
from numpy.testing import assert_allclose, assert_array_equal

import builder
from builder import Builder, BuildError, MissingGradientError, Trainer, losses, nn, optim
from verify import ModelFileError, VerifyError


def test_names_and_metadata_survive(normalized):
    normalized.doc_string, normalized.producer_name, normalized.model_version = "about", "maker", 7
    normalized.graph.node[0].doc_string = normalized.graph.input[0].doc_string = "a note"
    onnx.helper.set_model_props(normalized, {"labels": "cat,dog"})
    model = again(normalized)
    for field in ("doc_string", "producer_name", "model_version", "metadata_props", "opset_import"):
        assert getattr(model, field) == getattr(normalized, field)
    assert (model.graph.name, model.graph.input, model.graph.output) == (
        "g",
        normalized.graph.input,
        normalized.graph.output,
    )
    first = model.graph.node[0]
    assert (first.name, first.doc_string, first.input, first.output) == ("conv", "a note", ["x", "w"], ["c"])
    assert_same_results(normalized, model, {"x": X})


def test_a_head_on_an_inner_value(normalized):
    b = Builder.from_onnx(normalized, opset=13)
    logits = nn.Linear(2, name="head")(b.values["n"].flatten())
    trainer = Trainer(losses.cross_entropy(logits, b.input("label", "int64", ["N"])), optim.Adam(0.1), params="head.*")
    history = trainer.fit({"x": X, "label": [0, 1, 1, 0]}, epochs=30)
    assert history["loss"][-1] < history["loss"][0] / 2
    assert trainer.export({"logits": logits}).opset_import[0].version == 13


FUNCTIONS = """g (float[N,2,3] x) => (float[N,2,3] y) {
    a = my.Twice<slope = 0.5>(x, w)
    y = my.Twice(a, w)
}
<domain: "my", opset_import: ["" : 21, "my" : 1]>
Twice <slope: float = 0.25> (x, w) => (y) {
    h = my.Leaky<alpha: float = @slope>(x, w)
    y = my.Leaky<alpha: float = @slope>(h, w)
}
<domain: "my", opset_import: ["" : 21]>
Leaky <alpha> (x, w) => (y) {
    m = Mul(x, w)
    y = LeakyRelu<alpha: float = @alpha>(m)
}"""


def test_local_functions_are_kept_converted_and_differentiated():
    model = model_from(FUNCTIONS, w=np.float32([1, 1, 1]))
    assert (op_types(again(model)), again(model).functions) == (["Twice", "Twice"], model.functions)
    assert_same_results(model, again(model), {"x": X})
    assert_same_results(model, builder.convert(model, 11), {"x": X})
    slope = run_model(builder.vjp(model, "x", "y"), {"x": X, "grad_y": np.ones_like(X)})["grad_x"]
    assert_array_equal(slope, np.where(X > 0, 1, 0.5**2 * 0.25**2))


def test_a_function_that_draws_is_drawn_once():
    text = """g (float[99] x) => (float[99] y) { y = my.Noisy(x) }
    <domain: "my", opset_import: ["" : 21]>
    Noisy (x) => (y) { r = RandomUniformLike(x) y = Mul(x, r) }"""
    ones = np.ones(99, "float32")
    found = run_model(builder.vjp(model_from(text), "x", "y"), {"x": ones, "grad_y": ones})
    assert_array_equal(found["grad_x"], found["y"])


CUSTOM = """g (float[N,2,3] x) => (float[N,2,3] y) %s {
    h = com.microsoft.SampleOp(x)
    t = Tanh(h)
    y = Mul(t, w)
}"""


@pytest.mark.parametrize("declared", ["", "<float[N,2,3] h>"])
def test_custom_ops_are_kept_and_passed_over(declared):
    model = model_from(CUSTOM % declared, w=np.float32([1, 2, 3]))
    assert_same_results(model, again(model), {"x": X})
    assert_same_results(model, builder.convert(model, 13), {"x": X})
    found = run_model(builder.vjp(model, "w", "y"), {"x": X, "grad_y": np.ones_like(X)})
    assert_allclose(found["grad_w"] * [1, 2, 3], found["y"].sum((0, 1)), rtol=1e-5)
    with pytest.raises(MissingGradientError, match="register_gradient" if declared else "value_info"):
        builder.vjp(model, "x", "y")


CONTROL = {
    "if": """g (float[N,2,3] x) => (float[N,2,3] y) { s = ReduceSum<keepdims = 0>(x) c = Greater(s, s)
        y = If(c) <then_branch = a () => (float[N,2,3] t) { t = Neg(x) },
                   else_branch = b () => (float[N,2,3] t) <float[3] k = {1, 2, 3}> { t = Mul(x, k) }> }""",
    "loop": """g (float[N,2,3] x) => (float[M,2,3] y, float[T] z) <int64 n = {2}, bool go = {1}> {
        y, z = Loop(n, go, x) <body = b (int64 i, bool c, float[?,2,3] h) => (bool d, float[?,2,3] o, float s) {
            d = Identity(c) e = Sin(h) o = Concat<axis = 0>(e, x) s = ReduceSum<keepdims = 0>(o) }> }""",
    "scan": """g (float[N,2,3] x) => (float[2,3,N] y) <float[1] k = {1}> { h = ReduceSum<keepdims = 0>(x, last)
        f, z = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1], body = b (p, r) => (q, o) {
            m = Mul(p, r) q = Sin(m) o = Add(q, k) }>
        y = Transpose<perm = [1, 2, 0]>(z) }""",
    "map": """g (float[N,2,3] x) => (float[N,2,3] y) { s = SplitToSequence(x)
        m = SequenceMap(s, x) <body = b (float[1,2,3] a, float[N,2,3] all) => (float[1,2,3] o) {
            t = ReduceMean(all) o = Mul(a, t) }>
        y = ConcatFromSequence<axis = 0>(m) }""",
}


@pytest.mark.parametrize("name", CONTROL)
def test_subgraphs_survive_and_are_differentiated(name):
    model = model_from(CONTROL[name], last=np.int64([-1]))
    assert_same_results(model, again(model), {"x": X})
    assert_vjp_is_right(model, {"x": X})


def assert_vjp_is_right(model, feeds):
    weights = {name: sample(*y.shape, dtype="float32") for name, y in run_model(model, feeds).items()}
    derived = builder.vjp(model, ["x"], list(weights))
    slope = run_model(derived, feeds | {f"grad_{name}": g for name, g in weights.items()})["grad_x"]
    step = sample(*feeds["x"].shape, dtype="float32", seed=1) / 100
    up, down = (run_model(model, feeds | {"x": feeds["x"] + sign * step}) for sign in (1, -1))
    expected = sum(((up[name] - down[name]) * g).sum() for name, g in weights.items()) / 2
    assert_allclose((slope * step).sum(), expected, rtol=5e-3)


@pytest.mark.parametrize("lengths", ["", "lengths"])
def test_the_batched_scan_of_opset_8(lengths):
    text = f"""g (float[4,2,3] x, float[4,3] h) => (float[4,3] y, float[4,2,3] z) {{
        y, z = Scan("{lengths}", h, x) <num_scan_inputs = 1, directions = [1],
            body = b (float[3] p, float[3] r) => (float[3] q, float[3] o) {{
                m = Add(p, r) q = Sin(m) o = Neg(q) }}> }}"""
    model, feeds = model_from(text, opset=8, lengths=np.int64([2, 1, 2, 1])), {"x": X, "h": X[:, 0]}
    assert_same_results(model, builder.convert(model, 13), feeds)
    assert_vjp_is_right(model, feeds)


@pytest.mark.parametrize("text", [FUNCTIONS, CONTROL["if"], CONTROL["loop"]], ids=["functions", "if", "loop"])
def test_nodes_in_any_order(text):
    model, jumbled = (model_from(text, w=np.float32([1, 2, 3])) for _ in range(2))
    bodies = [a.g for node in jumbled.graph.node for a in node.attribute if a.HasField("g")]
    for graph in (*bodies, *jumbled.functions, jumbled.graph):
        graph.node.reverse()
    given = jumbled.SerializeToString()
    assert_same_results(model, again(jumbled), {"x": X})
    assert jumbled.SerializeToString() == given


def test_only_the_rank_of_a_declared_shape_is_trusted():
    text = (
        """g (float[N,3] x, int64[?] shape) => (float[?,?] y) <float[1,3] h> { h = Reshape(x, shape) y = Mul(h, w) }"""
    )
    b = Builder.from_onnx(model_from(text, w=np.ones((2, 3), "float32")))
    assert b.values["h"].shape == (None, None)
    (slope,) = b.run(b.grad(b.outputs["y"], b.inputs["x"]), {"x": X[0], "shape": [2, 3]})
    assert_array_equal(slope, np.ones((2, 3)))


def test_a_branch_that_the_shapes_rule_out_may_not_fit_them():
    text = """g (float[N,2,3] x) => (float[N,2,3] y) <int64[1] one = {1}> {
        s = Shape(x) d = Gather(s, one) c = Equal(d, one)
        y = If(c) <then_branch = a () => (t) { t = Squeeze(x, one) },
                   else_branch = b () => (e) { e = Identity(x) }> }"""
    assert Builder.from_onnx(model_from(text)).outputs["y"].shape == ("N", 2, 3)


def test_raw_subgraphs_are_differentiated_too(b):
    body = onnx.parser.parse_graph("b (float s, float x) => (float t) { t = Mul(s, x) }")
    x = b.input("x", "float32", [3])
    product = b.op.Scan(1.0, x, body=body, num_scan_inputs=1)
    assert b.run(b.grad(product, x), {"x": [2, 3, 4]})[0].tolist() == [12, 8, 6]


@pytest.mark.parametrize("size", ["-1", '"?"', '"None"', "?"])
def test_sizes_with_no_real_name_are_not_equal(size):
    model = model_from(f"g (float[{size}] a, float[{size}] c) => (float[{size}] y) {{ y = Mul(a, c) }}")
    feeds = {"a": np.float32([2]), "c": np.float32([1, 2, 3]), "grad_y": np.float32([1, 1, 1])}
    assert run_model(builder.vjp(model, "a", "y"), feeds)["grad_a"].tolist() == [6]


@pytest.mark.parametrize(("ir_version", "listed"), [(3, ["x"]), (8, ["w", "x"])])
def test_initializers_that_are_listed_as_inputs(ir_version, listed):
    model = model_from("g (float[1] w = {2}, float[1] x) => (float[1] y) { y = Mul(x, w) }", opset=8)
    model.ir_version, model.opset_import[0].domain = ir_version, "ai.onnx"
    b = Builder.from_onnx(model)
    assert (list(b.inputs), list(b.params)) == (["x"], ["w"])
    converted = builder.convert(model, 13)
    assert [info.name for info in converted.graph.input] == listed
    assert run_model(converted, {"x": np.float32([3])})["y"] == [6]


def test_broken_models_are_refused(tmp_path):
    with pytest.raises(VerifyError, match=r"(?s)graph.undefined.*'ghost'"):
        Builder.from_onnx(model_from("g (float[1] x) => (float[1] y) { y = Mul(x, ghost) }"))
    (tmp_path / "empty.onnx").touch()
    with pytest.raises(ModelFileError, match="is empty"):
        builder.simplify(tmp_path / "empty.onnx")


@pytest.mark.parametrize(
    ("wrt", "of", "words"),
    [("xx", "y", "no input or initializer 'xx'. Did you mean x"), ("x", "q", "no output 'q'"), ([], "y", "at least")],
)
def test_vjp_names_what_it_cannot_find(normalized, wrt, of, words):
    with pytest.raises(BuildError, match=words):
        builder.vjp(normalized, wrt, of)


def test_vjp_raises_the_opset_only_as_far_as_it_must():
    def opset_of(op):
        model = model_from(f"g (float[N] x) => (float[N] y) {{ y = {op}(x) }}", opset=7)
        return builder.vjp(model, "x", "y").opset_import[0].version

    assert (opset_of("Exp"), opset_of("Relu") in (7, 9)) == (7, True)
