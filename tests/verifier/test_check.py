"""Whole models: everything is found once, and an ordinary or unusual legal model raises no alarm."""

import tracemalloc

import numpy as np
import onnx
import pytest
from helpers import run_model
from legal_models import LEGAL, looping
from onnx import TensorProto, helper, numpy_helper
from rule_cases.models import SQUEEZING, main, nested
from rule_cases.parsing import function, graph, parse

import verify
from builder import Builder
from verify._rules import CHECKS

BAD_CONV = "Conv (image, kernel)"
IMAGES = "float[1, 3, 8] image, float[2, 4, 3] kernel, float[2] x, bool c, int64 n"


def found(model, **options):
    return [(finding.rule, finding.node) for finding in verify.check(model, **options)]


def with_images(nodes, functions=""):
    return parse(f"g ({IMAGES}) => (y) {{ {nodes} }} {functions}")


def test_independent_faults_along_one_chain_are_all_found():
    nodes = f"""[a] t = {BAD_CONV}
        u = Relu (t)
        [b] v = MaxPool <kernel_shape = [2], strides = [0]> (u)
        [c] w = Add (v, n)
        [d] y = Softmax <axes = 1> (w)"""
    rules = ["conv.channels", "window.strides", "op.dtype_mix", "op.attribute_unknown"]
    assert found(with_images(nodes)) == list(zip(rules, "abcd", strict=True))


def test_nodes_after_a_custom_op_are_checked_as_far_as_they_can_be():
    start = "t = my.Custom (x) u = Relu (t) i = Gather (x, t) s = Shape (t) k = SequenceLength (t) m = Mod (t, t)"
    assert found(with_images(f"{start} y = Conv (u, kernel)")) == []
    assert found(with_images(f"{start} [p] y = MaxPool <kernel_shape = [0]> (u)")) == [("window.kernel_shape", "p")]
    assert found(with_images(f"{start} [p] y = Add (s, x)")) == [("op.dtype_mix", "p")]
    assert found(main("t = my.Custom (x) [p] y = Add (t, x)", extra="<float[3] t>")) == [("broadcast.shapes", "p")]


def test_a_wrong_order_hides_no_other_fault():
    model = with_images("[late] y = Conv (t, kernel) t = Relu (image)")
    assert found(model) == [("graph.order", "late"), ("conv.channels", "late")]


def test_paths_lead_into_subgraphs_and_functions():
    branches = "then_branch = t () => (a) { a = my.F (image, kernel) }, else_branch = e () => (b) { b = Neg (x) }"
    model = with_images(f"[choice] y = If (c) <{branches}>", function("F (p, q) => (r) { [conv] r = Conv (p, q) }"))
    assert found(model) == [("conv.channels", "choice/then_branch/F#0(a)/my.F/conv")]


def test_a_function_is_checked_for_each_call_and_reported_once():
    soft = function("F <k: int = 0> (a) => (b) { [soft] b = Concat <axis: int = @k> (a, a) }")
    calls = "t = my.F (x) u = my.F <k = 2> (image) [one] v = my.F <k = 2> (x) [two] y = my.F <k = 2> (x)"
    assert found(with_images(calls, soft)) == [("concat.axis", "one/my.F/soft")]
    assert found(main("y = my.F (x)", "float[2] y", functions=soft)) == [("graph.declared_shape", "output y")]


def test_a_function_that_is_never_called():
    assert found(main(functions=function("F (a) => (b) { [n] b = Neg (z) }"))) == [("graph.undefined", "my.F/n")]
    assert found(main(functions=function("F <k> (a) => (b) { b = Concat <axis: int = @k> (a, a) }"))) == []


def test_the_subgraph_of_a_custom_op():
    model = with_images(f"[op] y = my.Custom <body = b (z) => (a) {{ [conv] a = {BAD_CONV} }}> ()")
    assert found(model) == [("conv.channels", "op/body/conv")]


def test_stale_declarations_are_one_finding_and_hide_no_fault():
    nodes = "[a] t = Neg (x) u = Neg (t) [b] y = Add (u, w)"
    model = main(nodes, "float[3] y", "<float[3] t, float[3] u, float[3] w = {1, 2, 3}>")
    assert found(model) == [("graph.declared_shape", "a"), ("broadcast.shapes", "b")]


@pytest.mark.parametrize("model", LEGAL.values(), ids=LEGAL)
def test_no_false_alarm(model):
    before = model.SerializeToString()
    assert verify.check(model) == []
    assert model.SerializeToString() == before


def test_the_limit_of_nesting_is_protobufs(tmp_path):
    onnx.save(nested(31), tmp_path / "m.onnx")
    assert verify.check(tmp_path / "m.onnx") == []
    (tmp_path / "m.onnx").write_bytes(nested(40).SerializeToString())
    with pytest.raises(verify.ModelFileError, match="deeper than protobuf"):
        verify.check(tmp_path / "m.onnx")


def test_up_to_ir_3_an_initializer_is_a_constant():
    model = parse("g (float[6] x, int64[1] s = {5}) => (y) { [n] y = Reshape (x, s) }", opset=8, ir=3)
    assert found(model) == [("reshape.size", "n")]


def test_a_branch_that_known_sizes_never_reach():
    model = parse(SQUEEZING)
    for size in (1, 3):
        assert verify.check(model, input_shapes={"x": [size]}) == []
    # The warning for a declared size of 3 is true.
    with pytest.raises(Exception, match="must be 1 instead of 3"):
        run_model(parse(SQUEEZING.replace("[N]", "[3]")), {"x": np.ones(3, "float32")})
    model.graph.node[2].attribute[0].g.node[0].op_type = "Squeez"
    assert [rule for rule, _ in found(model, input_shapes={"x": [3]})] == ["op.unknown"]


@pytest.mark.parametrize(
    "nodes",
    [
        "t = MatMul (s, other)",
        "u = MatMul (s, other) t = Concat <axis = 0> (s, s)",
        "t = If (c) <then_branch = t () => (a) { a = MatMul (s, other) }, else_branch = e () => (b) { b = Neg (s) }>",
    ],
)
def test_a_fault_in_a_loop_is_found_once(nodes):
    assert [rule for rule, _ in found(looping(nodes, "square"))] == ["matmul.inner"]


def test_a_shape_that_no_trip_changes_leaves_the_loop():
    model = looping("t = Concat <axis = 0> (s, s)", "square", "r", after="[n] y = MatMul (r, other)")
    assert found(model) == [("matmul.inner", "n")]


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "body", "shapes"),
    [
        ("Loop", [3, True], {}, "(int64 i, bool c, s) => (c, t, u) { t = Neg (s) u = Abs (s) }", [(2, 4), (3, 2, 4)]),
        ("Loop", [2, True], {}, "(int64 i, bool c, s) => (c, t) { t = Concat <axis = 1> (s, s) }", [(2, None)]),
        ("Scan", [], {"num_scan_inputs": 1, "scan_input_axes": [-1]}, "(e) => (u) { u = Neg (e) }", [(4, 2)]),
        ("Scan", [], {"num_scan_inputs": 1, "scan_output_axes": [-1]}, "(e) => (u) { u = Neg (e) }", [(4, 2)]),
    ],
)
def test_emitted_loops_have_the_shapes_that_they_run_to(op, inputs, attrs, body, shapes):
    b = Builder()
    operands = [*map(b.constant, inputs), b.input("x", "float32", [2, 4])]
    values = b.emit(op, operands, {"body": graph(f"body {body}"), **attrs}, len(shapes))
    assert [value.shape for value in values] == shapes
    for shape, array in zip(shapes, b.run(list(values), {"x": np.ones((2, 4), "float32")}), strict=True):
        assert all(size in (None, real) for size, real in zip(shape, array.shape, strict=True))


CLASSIFIER = """g (float[N, 1, H, W] x, float[N, 5] bias, float[16, 5] w) => (float[N, 5] y) {
    t = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
    u = Flatten (t)
    [head] y = Gemm (u, w, bias)
}"""


def test_input_shapes_ask_whether_a_size_works():
    model = parse(CLASSIFIER)
    assert found(model) == found(model, input_shapes={"x": np.array([3, 1, 8, 8])}) == []
    assert found(model, input_shapes={"x": (None, 1, 32, 32)}) == [("matmul.inner", "head")]
    assert found(model, input_shapes={"x": [3, 1, 8, 8], "bias": [1, 5]}) == []
    assert found(model, input_shapes={"x": [3, 1, 8, 8], "bias": [2, 5]}) == [("gemm.bias", "head")]


def test_a_pinned_name_holds_in_every_input():
    model = parse("g (float[N] x, float[N] z, float[3] w) => (y) { [n] y = Add (z, w) }")
    assert found(model, input_shapes={"x": [2]}) == [("broadcast.shapes", "n")]
    for info in model.graph.input[:2]:
        info.type.tensor_type.shape.dim[0].dim_param = "?"
    assert found(model, input_shapes={"x": [2]}) == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"input_shapes": {"biass": [1, 5]}}, "Did you mean bias"),
        ({"input_shapes": {"x": [1, -1, 8, 8]}}, "sizes of 0 or more"),
        ({"input_shapes": {"x": 3}}, "a list"),
        ({"input_shapes": {"x": "1,2"}}, "a list"),
        ({"opset": 0}, "Choose from 1"),
        ({"opset": "11"}, "Choose from 1"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        verify.check(parse(CLASSIFIER), **options)


def test_opset_names_all_that_a_device_lacks():
    branches = "then_branch = t () => (a) { [deep] a = Mish (x) }, else_branch = e () => (b) { b = Relu (x) }"
    nodes = f"""[pool] t = LpPool <kernel_shape = [2], ceil_mode = 0, dilations = [2]> (image)
        [own] u = my.Custom (t)
        [gelu] v = Gelu (u)
        [if] y = If (c) <{branches}>"""
    assert found(with_images(nodes), opset=11) == [
        ("target.opset", "model"),
        ("target.attribute", "pool"),
        ("target.attribute", "pool"),
        ("target.domain", "own"),
        ("target.op", "gelu"),
        ("target.op", "if/then_branch/deep"),
    ]
    assert found(main(opset=11), opset=11) == found(main(opset=9), opset=11) == []


def test_large_weights_are_not_read_and_small_constants_are(tmp_path):
    model, count = parse("g () => (y) { t = Constant () u = Add (t, w) [n] y = Reshape (u, s) }"), 2**24
    weight = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[count], data_location=TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value="large.bin")
    model.graph.node[0].attribute.append(helper.make_attribute("value", weight))
    shape = numpy_helper.from_array(np.array([7]), "s")
    onnx.external_data_helper.set_external_data(shape, "small.bin")
    model.graph.initializer.extend([weight, shape])
    onnx.save(model, tmp_path / "m.onnx")
    with (tmp_path / "large.bin").open("wb") as file:
        file.truncate(4 * count)

    tracemalloc.start()
    findings, (_, peak) = found(tmp_path / "m.onnx"), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert findings == [("reshape.size", "n")]
    assert peak < count
    # Without a folder the shape is unknown, which is no fault.
    assert found(onnx.load(tmp_path / "m.onnx", load_external_data=False)) == []


def test_a_long_chain_in_reverse_needs_no_recursion():
    nodes = " ".join(f"v{index + 1} = Neg (v{index})" for index in reversed(range(3000)))
    assert [rule for rule, _ in found(main(f"{nodes} v0 = Neg (x)", "v3000"))] == ["graph.order"]


@pytest.mark.parametrize("step", ["Gather ({0}, {0})", "Concat <axis = 0> ({0}, {0})", "Mul ({0}, {0})"])
def test_a_chain_that_doubles_its_ranks_sizes_or_symbols(step):
    start = "v0 = Identity (x)" if "Mul" not in step else "v0 = Shape (x)"
    nodes = " ".join(f"v{index + 1} = {step.format(f'v{index}')}" for index in range(100))
    findings = found(parse(f"g (int64[2, N] x) => (v100) {{ {start} {nodes} }}"))
    assert {rule for rule, _ in findings} <= {"op.size_overflow"}


def test_a_broken_rule_costs_only_its_own_node(monkeypatch):
    monkeypatch.setitem(CHECKS, "Neg", lambda site: 1 / 0)
    assert found(with_images(f"[a] t = Neg (x) [b] y = {BAD_CONV}")) == [
        ("model.unchecked", "a"),
        ("conv.channels", "b"),
    ]
