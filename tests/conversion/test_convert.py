"""`builder.convert`: each rewrite keeps the values, and one error names the nodes that have none."""

import numpy as np
import onnx
import pytest
from helpers import op_types, run_model, sample
from models import model_from
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator

from builder import Builder, ConversionError, convert, vjp

INF, NAN = np.inf, np.nan
EDGES = np.float32([NAN, INF, -INF, 0, 0.5, -0.5, 1.5, 2.5, -3.5, -0.49999997, 8388609, 3.4028235e38])
FEEDS = {
    "x": sample(2, 3, 4, dtype="float32"),
    "e": EDGES.reshape(3, 4),
    "f": EDGES.reshape(12, 1, 1),
    "i": np.int64([[-7, 7, 0, 6], [5, -1, 2, -6]]),
    "j": np.int64([[2, -1, 0, 1], [-3, 0, 1, 0]]),
    "k": np.int64(5),
}
CONSTANTS = {
    **{name: np.int64([n]) for name, n in {"zero": 0, "one": 1, "two": 2, "three": 3, "back": -1}.items()},
    **{name: np.float32(n) for name, n in {"low": -1, "high": 2}.items()},
    "divisors": np.int64([[[3]], [[-3]]]),
    "step": np.int64(-3),
    "minus": np.int64(-1),
    "end": np.int64(-8),
    "gains": np.float32([1, 2, 3, 4]),
    "scale": np.float32([0.01]),
    "rows": np.int64([[0], [2], [0]]),
}

# The node's opset, the lowest that it reaches, and the nodes.
CASES = [
    (20, 7, "y = IsNaN(e)"),
    (20, 7, "y = IsInf(e)"),
    (20, 7, "y = IsInf<detect_negative = 0>(e)"),
    (20, 7, "h = Cast<to = 10>(e) y = IsInf<detect_positive = 0>(h)"),
    (19, 7, "y = Equal(e, f)"),
    (16, 7, "y = LessOrEqual(e, f)"),
    (16, 7, "y = GreaterOrEqual(e, f)"),
    (22, 7, "y = Round(e)"),
    (22, 9, "y = ThresholdedRelu<alpha = 0.5>(e)"),
    (22, 7, "y = HardSwish(e)"),
    (22, 7, "y = Mish(e)"),
    (20, 9, "y = Gelu(x)"),
    (20, 7, 'y = Gelu<approximate = "tanh">(x)'),
    (12, 9, "y = Celu<alpha = 2.0>(e)"),
    (13, 7, "y = Clip(e, low, high)"),
    (13, 7, "y = Clip(e, high, low)"),
    (13, 7, "y = Clip(e, low)"),
    (13, 7, "h = ReduceMax<keepdims = 0>(x) y = Clip(e, low, h)"),
    (13, 9, "y = Clip(i, step, k)"),
    (7, 7, "y = Clip<max = 1.0>(e)"),
    (13, 9, "y = Max(i, j, k)"),
    (13, 9, "y = Min(i, j)"),
    (13, 7, "y = Max(e, f)"),
    (13, 7, "y = Mean(e, f)"),
    (7, 7, "y = Min(e, e)"),
    (13, 9, "y = Mod(i, divisors)"),
    (13, 9, "y = Mod<fmod = 1>(i, divisors)"),
    (28, 10, "y = Mod(e, f)"),
    (28, 12, 'u = Cast<to = 12>(i) y = BitShift<direction = "LEFT">(u, u)'),
    (11, 9, "y = Range(k, end, step)"),
    (11, 9, "y = Range(end, k, step)"),
    (11, 9, "y = Range(end, k, k)"),
    (20, 7, "s = Shape(x) y = ConstantOfShape<value = float[1] {3}>(s)"),
    (13, 7, "s = Shape(x) y = Expand(e, s)"),
    (13, 9, "y = GatherElements(e, j)"),
    (13, 9, "y = GatherElements<axis = -1>(e, j)"),
    (18, 9, "u = Slice(e, zero, two) y = ScatterElements(e, j, u)"),
    (18, 9, 's = Shape(e) r = Expand(rows, s) z = Tanh(e) y = ScatterElements<reduction = "add">(z, r, e)'),
    (18, 9, 'u = Slice(e, zero, two) y = ScatterElements<reduction = "add">(e, j, u)'),
    (14, 9, "y = Trilu(e)"),
    (14, 9, "y = Trilu<upper = 0>(x, minus)"),
    (17, 9, "y = HannWindow(k)"),
    (17, 9, "y = HammingWindow<periodic = 0>(k)"),
    (17, 9, "y = BlackmanWindow(k)"),
    (18, 7, "y = OptionalHasElement(x)"),
    (10, 10, "y = QuantizeLinear(x, scale)"),
    (21, 10, "y = QuantizeLinear<axis = 0, saturate = 1>(x, scale)"),
    (11, 7, "y, n = TopK<axis = -2, sorted = 1>(x, two)"),
    (9, 7, "y, n = TopK<k = 2>(x)"),
    (11, 9, "o = Constant<value = float[2] {0, 1}>() y = OneHot<axis = -2>(j, k, o)"),
    (13, 7, "y = Gather<axis = -1>(e, j)"),
    (13, 7, "y = Less(i, two)"),
    (13, 7, "y = Softmax<axis = 0>(e)"),
    (11, 7, "y = LogSoftmax(x)"),
    (11, 7, "y = Hardmax<axis = -2>(x)"),
    (18, 7, "y = ReduceMax(e, back)"),
    (18, 7, "y = ReduceL1<noop_with_empty_axes = 1>(e)"),
    (17, 7, "y = LayerNormalization(x, gains)"),
    (23, 7, "y = RMSNormalization(x, gains)"),
    (
        14,
        10,
        "h = Slice(x, zero, zero, one) t = Transpose<perm = [0,2,1]>(h) s = Shape(t) y = Reshape<allowzero = 1>(h, s)",
    ),
    (14, 7, "t = Transpose(x) s = Shape(t) y = Reshape<allowzero = 1>(x, s)"),
]


def model_of(nodes, opset, symbolic=False):
    """A model of `nodes` with the output y, whose type it takes from a run."""
    words = set(nodes.replace("(", " ").replace(")", " ").replace(",", " ").split())
    model = model_from(f"g () => (y) {{ {nodes} }}", opset, **{n: a for n, a in CONSTANTS.items() if n in words})
    for name in sorted(words & FEEDS.keys()):
        shape = [f"{name}{axis}" for axis in range(FEEDS[name].ndim)] if symbolic else FEEDS[name].shape
        model.graph.input.append(info(name, FEEDS[name], shape))
    y = run_model(model, FEEDS)["y"]
    model.graph.output[0].CopyFrom(info("y", y, [None] * y.ndim))
    return model, y


def info(name, array, shape):
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def assert_same(found, expected, opset):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert_allclose(found.astype(float), expected.astype(float), rtol=1e-5, atol=1e-6, err_msg=f"opset {opset}")


@pytest.mark.parametrize(("own", "lowest", "nodes"), CASES)
def test_a_rewrite_keeps_the_values(own, lowest, nodes):
    for symbolic in (False, True):
        model, expected = model_of(nodes, own, symbolic)
        for opset in {lowest, *(opset for opset in ((9, 11, 21) if symbolic else (10, 13, 26)) if opset > lowest)}:
            converted = convert(model, opset)
            assert converted.opset_import[0].version == opset
            assert_same(run_model(converted, FEEDS)["y"], expected, opset)


BODY = """t = Softmax<axis = 1>({0}) u = Unsqueeze<axes = [-1]>(t)
    v = ReduceSum<axes = [-1], keepdims = 0>(u) {1} = Mul(v, {0})"""
NESTED = {
    "If": f"""m = ReduceMax<keepdims = 0>(x) c = Greater(m, low)
        y = If(c) <then_branch = a () => (p) {{ {BODY.format("x", "p")} }},
                   else_branch = b () => (q) {{ q = Sin(x) }}>""",
    "Loop": f"""y = Loop(k, "", x) <body = a (int64 n, bool c, float[2,3,4] s) => (bool d, float[2,3,4] p) {{
        d = Identity(c) {BODY.format("s", "r")} p = Add(r, x) }}>""",
    "Scan": f"""w = Unsqueeze<axes = [1]>(x) y = Scan(w) <num_scan_inputs = 1, scan_input_axes = [-4],
        body = a (float[1,3,4] s) => (float[1,3,4] p) {{ {BODY.format("s", "p")} }}>""",
}


@pytest.mark.parametrize("op", NESTED)
def test_subgraphs_and_their_gradients_go_up_and_down(op):
    model, y = model_of(NESTED[op], 12)
    feeds = FEEDS | {"grad_y": sample(*y.shape, dtype="float32", seed=1)}
    derived, newer = vjp(model, "x", "y"), convert(model, 21)
    expected = run_model(derived, feeds)["grad_x"]
    for opset in (7, 8, 9, 11, 13, 21):
        assert_same(run_model(convert(newer, opset), feeds)["y"], y, opset)
    for opset in (11, 13, 21):
        assert_same(run_model(convert(vjp(newer, "x", "y"), opset), feeds)["grad_x"], expected, opset)


def test_an_old_squeeze_before_and_inside_a_branch():
    text = """g (bool c, float[1,2,1] x) => (float[2] y) {
        h = Squeeze<axes = [0]>(x)
        y = If(c) <then_branch = a () => (t) { t = Squeeze<axes = [1]>(h) },
                   else_branch = b () => (e) { n = Neg(h) e = Squeeze<axes = [-1]>(n) }> }"""
    model = convert(model_from(text, 12), 19)
    onnx.checker.check_model(model, full_check=True)
    assert op_types(model).count("Squeeze") == 3
    for truth, expected in ((True, [1, 2]), (False, [-1, -2])):
        assert run_model(model, {"c": truth, "x": np.float32([[[1], [2]]])})["y"].tolist() == expected


@pytest.mark.parametrize(("own", "other", "share"), [(12, 13, 1 / 12), (13, 12, 1 / 3)])
def test_softmax_keeps_the_meaning_of_its_own_opset(own, other, share):
    model = model_from("g (float[2,3,4] x) => (float[2,3,4] y) { y = Softmax<axis = 1>(x) }", own)
    for each in (model, convert(model, other)):
        assert_allclose(run_model(each, {"x": np.zeros((2, 3, 4), "float32")})["y"], share, rtol=1e-6)


def reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)[0]


@pytest.mark.parametrize(("own", "other"), [(17, 29), (29, 17)])
def test_a_hamming_window_keeps_its_weights(own, other):
    model = model_from("g (int64 k) => (float[N] y) { y = HammingWindow(k) }", own)
    assert_allclose(reference(convert(model, other), {"k": np.array(8)})[0], 0.08 if own == 29 else 4 / 46, atol=1e-6)


@pytest.mark.parametrize(("own", "other", "limit"), [(10, 13, float(np.finfo("float32").max)), (13, 10, 1e300)])
def test_an_omitted_limit_of_clip_keeps_its_range(own, other, limit):
    model = model_from("g (double[1] x) => (double[1] y) { y = Clip(x) }", own)
    assert run_model(convert(model, other), {"x": np.float64([1e300])})["y"] == limit


def test_the_error_names_the_users_nodes_and_opsets_that_work():
    text = """g (float[1,1,4,4] x, int64[1] axes, int64[2] s) => (float[1,1,4,4] y, float[1,1] d, float[?,?,?,?] m) {
        [turn] y = CumProd(x, last)
        d = Det(x)
        m = ReduceMean(x, axes) }"""
    model = model_from(text, 26, last=np.int64(3))
    with pytest.raises(ConversionError) as caught:
        convert(model, 10)
    heading, *lines, ending = str(caught.value).splitlines()
    assert heading == "These nodes have no exact form at opset 10:"
    assert [(line.split()[0], line.split()[-1]) for line in lines] == [
        ("CumProd", "26."),
        ("Det", "11."),
        ("ReduceMean", "18."),
    ]
    assert "turn" in lines[0]
    assert "axes is computed at run time" in lines[2]
    assert ending == "The whole model converts to opset 26."


def test_the_lowest_opset_is_past_every_obstacle():
    """Gelu itself begins at 20, and a run-time Slice is an obstacle before 10, as its axes are before 11."""
    text = "g (float[4] x, int64[1] a) => (float[?] y) { g = Gelu(x) y = Slice(g, a, a, a) }"
    with pytest.raises(ConversionError, match=r"Gelu at .*It needs Erf.* is 9\.\n.*Slice at .* is 11\.\n.*opset 11"):
        convert(model_from(text, 20), 7)


def test_every_node_is_listed():
    names = [f"y{index}" for index in range(30)]
    nodes = " ".join(f"{y} = CumSum({x}, axis)" for x, y in zip(["x", *names], names, strict=False))
    with pytest.raises(ConversionError) as caught:
        convert(model_from(f"g (float[2] x) => (float[2] y29) {{ {nodes} }}", axis=np.int64(0)), 10)
    assert str(caught.value).count("CumSum at") == 30


def test_going_up_names_the_highest_opset():
    b = Builder(opset=9)
    with pytest.raises(ConversionError, match="highest opset that works is 12"):
        b.to_onnx({"y": b.op.Erf(b.input("x", "int32", [2]))}, opset=21)


def test_a_custom_ops_subgraph_cannot_change_its_meaning():
    body = "body = a (float[2,3,4] s) => (float[2,3,4] t) { t = Softmax<axis = 1>(s) }"
    model = model_from(f"g (float[2,3,4] x) => (float[2,3,4] y) {{ y = my.Apply<{body}>(x) }}", 12)
    assert "Softmax" in op_types(convert(model, 11))
    with pytest.raises(ConversionError, match="Softmax changed"):
        convert(model, 13)


def test_a_query_that_sees_no_key_gives_zeros_though_it_is_nan():
    text = "g (float[1,1,2,2] q, float[1,1,2,2] v) => (float[1,1,2,2] y) { y = Attention(q, v, v, mask) }"
    model = convert(model_from(text, 23, mask=np.array([[False, False], [True, False]])), 11)
    found = run_model(model, {"q": np.float32([[[[NAN, INF], [1, 1]]]]), "v": np.float32([[[[1, 2], [3, 4]]]])})
    assert found["y"].tolist() == [[[[0, 0], [1, 2]]]]


@pytest.mark.parametrize(
    ("size", "shape"), [(6, [2, 3]), (6, [3, -1, 1]), (1, []), (0, [0]), (0, [3, 0, 2, 0]), (0, [-1, 2])]
)
def test_a_reshape_with_allowzero_to_an_unknown_rank(b, size, shape):
    y = b.op.Reshape(b.input("x", "float32", ["N"]), b.input("shape", "int64", ["R"]), allowzero=1)
    model = b.to_onnx({"sizes": b.op.Shape(y), "flat": y.ravel()}, opset=13)
    x = np.arange(size, dtype=np.float32)
    results = run_model(model, {"x": x, "shape": np.array(shape, np.int64)})
    assert (tuple(results["sizes"]), results["flat"].tolist()) == (x.reshape(shape).shape, x.tolist())
