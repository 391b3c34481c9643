"""Unusual models that are legal, in which `verify.check` must find nothing."""

import onnx
from rule_cases.models import calling, edited, main, nested, sparse
from rule_cases.parsing import function, parse


def looping(nodes, start="x", results="y", outputs="t", after="", extra=""):
    body = f"b (int64 i, bool go, s) => (on, {outputs}) {{ on = Identity (go) {nodes} }}"
    inputs = "float[2] x, float[2, 2] square, float[3, 3] other, int64 n, bool c"
    return parse(f"g ({inputs}) => (y) {extra} {{ {results} = Loop (n, c, {start}) <body = {body}> {after} }}")


SCAN_8 = """g (float[1, 2] s, float[1, 5, 2] xs) => (float[1, 2] y, float[1, 5, 2] z) {
    y, z = Scan <num_scan_inputs = 1, body = b (float[2] p, float[2] e) => (t, u) { t = Add (p, e) u = Neg (t) }>
        ("", s, xs)
}"""
FOREST = """<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]>
g (float[N, 2] x) => (seq(map(int64, float)) y, float[N, 2] z) {
    t = ai.onnx.ml.Normalizer (x)
    y = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (t)
    z = Softmax (t)
}"""


def spelled_out(model):
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"


def unsized(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = -1


LEGAL = {
    "ai.onnx": edited(main(), spelled_out),
    "dims of -1": edited(main("y = Add (x, w)", "float[3] y", "<float[3] w = {1, 2, 3}>"), unsized),
    "IR 3": parse("g (float[2] x, float[2] w = {1, 2}) => (y) { y = Add (x, w) }", opset=8, ir=3),
    "a default that is overridden": parse("g (float[6] x, int64[1] s = {5}) => (y) { y = Reshape (x, s) }"),
    "loose names": parse("g (float[N, M] x) => (float[K, K] y) <float[3, N] t> { t = Neg (x) y = Neg (t) }"),
    "sparse initializer": sparse([1]),
    "an input as an output": main("", "float[2] x"),
    "omitted outputs": main('y, "" = Dropout (x, "", "")'),
    "a tool's attribute": main("y = Neg <__origin = 1> (x)"),
    "ai.onnx.ml": onnx.parser.parse_model(FOREST),
    "containers": main("s = SequenceConstruct (x, x) o = Optional (s) y = OptionalGetElement (o)", "seq(float[2]) y"),
    "Scan 8": parse(SCAN_8, opset=8),
    "an omitted argument": main("y = my.F (x)", functions=function("F (a, low) => (b) { b = Clip (a, low) }")),
    "a growing state": looping(
        "t = Concat <axis = 0> (s, x)", results="r", after="y = Add (r, w)", extra="<float[4] w = {1, 2, 3, 4}>"
    ),
    "a state that fits only later": looping(
        "first = Equal (i, zero) t = If (first) <then_branch = t () => (a) { a = Identity (other) },"
        "else_branch = e () => (b) { b = MatMul (s, other) }>",
        extra="<int64 zero = {0}>",
    ),
    "31 nested Ifs": nested(31),
    "30 nested calls": calling(30, 1),
}
