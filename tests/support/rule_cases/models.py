"""What only a whole model can get wrong."""

import onnx
from onnx import AttributeProto, ModelProto, TensorProto, helper

from rule_cases.parsing import function, graph, parse
from rule_cases.runtime import FAULTS


def main(nodes="y = Neg (x)", outputs="y", extra="", functions="", **header):
    return parse(f"g (float[2] x, bool c) => ({outputs}) {extra} {{ {nodes} }} {functions}", **header)


def edited(model, edit):
    edit(model)
    return model


def branching(then):
    return main(f"t = Abs (x) y = If (c) <then_branch = {then}, else_branch = e () => (b) {{ b = Neg (x) }}>")


def nested(depth):
    """A chain of Ifs, built in place since protobuf cannot copy a deep one."""
    model = main("y = Neg (x)")
    inner = model.graph
    for level in range(depth):
        node = inner.node[0]
        node.op_type, node.input[0] = "If", "c"
        for name in ("else_branch", "then_branch"):
            inner = node.attribute.add(name=name, type=AttributeProto.GRAPH).g
            inner.CopyFrom(graph(f"b () => (y{level}) {{ y{level} = Neg (x) }}"))
    return model


def calling(depth, fan):
    """Functions, each of which calls the next `fan` times."""
    bodies = [" ".join(f"v{k + 1} = my.F{level + 1} (v{k})" for k in range(fan)) for level in range(depth)]
    functions = [f"F{level} (v0) => (v{fan}) {{ {body} }}" for level, body in enumerate(bodies)]
    functions.append(f"F{depth} (a) => (b) {{ b = Neg (a) }}")
    return main("y = my.F0 (x)", functions="".join(map(function, functions)))


def sparse(indices):
    values = helper.make_tensor("w", TensorProto.FLOAT, [1], [1])
    tensor = helper.make_sparse_tensor(values, helper.make_tensor("", TensorProto.INT64, [len(indices)], indices), [2])
    return edited(main("y = Add (x, w)", "float[2] y"), lambda model: model.graph.sparse_initializer.append(tensor))


W, F = "<float[2] w = {1, 2}>", function("F (a) => (b) { b = Neg (a) }")
CALL, SOFTMAX = "y = my.F (x)", "F (a) => (b) { b = Softmax <axis = 0> (a) }"
SQUEEZING = """g (float[N] x) => (y) <int64[1] one = {1}, int64[1] zero = {0}> {
    size = Shape (x)
    single = Equal (size, one)
    y = If (single) <then_branch = t () => (a) { a = Squeeze (x, zero) }, else_branch = e () => (b) { b = Neg (x) }>
}"""
LATIN = main("QQ = Neg (x)", "QQ").SerializeToString().replace(b"QQ", b"\xe9\xe9")
LATIN_NODE = main("[QQ] y = Neg (x)").SerializeToString().replace(b"QQ", b"\xe9\xe9")
POOLING = "g (float[1, 1, 8] x) => (y) { y = AveragePool <kernel_shape = [2], dilations = [2]> (x) }"
PADDING = 'g (float[4] x, int64[2] p) => (y) { y = Pad <mode = "wrap"> (x, p) }'
CPU = {"provider": "CPUExecutionProvider"}

MODELS = [
    ("model.graph", "no graph", ModelProto()),
    ("model.ir_version", "is 0", main(ir=0)),
    ("model.opset", "no opset", edited(main("t = Neg (x) y = Neg (t)"), lambda m: m.ClearField("opset_import"))),
    ("model.opset", r"\[13, 21\]", edited(main(), lambda m: m.opset_import.add(domain="ai.onnx", version=13))),
    ("model.opset", r"\[0\]", main(opset=0)),
    ("model.import", "'other'", main("t = other.A (x) y = other.B (t)")),
    ("model.unchecked", "opset 999", main("y = Future (x)", opset=999)),
    ("model.unchecked", "not 99", main(ir=99)),
    ("model.unchecked", "250,000 nodes", calling(40, 2)),
    ("model.unchecked", "64 deep", calling(200, 1)),
    ("input.type", "'x' has no dtype", parse("g (x) => (y) { y = Neg (x) }")),
    ("input.shape", r"\[2\], so it cannot be \[3\]", main(outputs="float[2] y"), {"input_shapes": {"x": [3]}}),
    ("input.shape", r"\[N\], so it cannot be \[1, 1\]", parse(SQUEEZING), {"input_shapes": {"x": [1, 1]}}),
    ("graph.undefined", "'z'", main("t = Neg (z) y = Add (t, z)")),
    ("graph.undefined", "'z'", main(outputs="z")),
    (
        "graph.undefined",
        "'a'",
        edited(branching("t () => (a) { a = Abs (x) }"), lambda m: m.graph.output.add(name="a")),
    ),
    ("graph.repeated", "'y' is defined twice", main("y = Neg (x) y = Abs (x)")),
    ("graph.repeated", "'x' is defined twice", main("x = Neg (x) y = Abs (x)")),
    ("graph.repeated", "'w' is defined twice", main(extra="<float w = {1}, float w = {2}>")),
    ("graph.repeated", "around", branching("t () => (t) { t = Abs (t) }")),
    ("graph.name", "''", edited(main(), lambda m: m.graph.initializer.add(data_type=1, float_data=[1]))),
    ("graph.name", "UTF-8", ModelProto.FromString(LATIN)),
    ("model.text", r"node\[0\].name is b'.xe9", ModelProto.FromString(LATIN_NODE)),
    ("graph.outer_output", "'t'", branching("t () => (t) { }")),
    ("graph.order", "reads 'u'", main("y = Neg (u) u = Neg (t) t = Neg (x)")),
    ("graph.cycle", r"through Neg#1\(u\), Add#2", main("t = Add (x, y) u = Neg (t) y = Add (u, y)")),
    ("graph.cycle", "'y' comes back", branching("t () => (a) { a = Abs (y) }")),
    ("graph.node_name", "3 nodes are named 'n'", main("[n] t = Neg (x) [n] u = Neg (t) [n] y = Neg (u)")),
    ("graph.nesting", "31 deep", nested(500)),
    ("graph.unlisted", "'w'", main("y = Add (x, w)", extra=W, opset=8, ir=3)),
    ("graph.tensor", "holds 2 entries", edited(main(extra=W), lambda m: m.graph.initializer[0].dims.append(2))),
    ("graph.tensor", "an int64 index for each", sparse([0, 1])),
    ("graph.ir_dtype", "int4", parse("g (int4[2] x, int4[2] z) => (int4[2] y) { y = Identity (x) }", ir=9)),
    ("graph.declared_dtype", "declared as int64", main(outputs="int64[2] y")),
    ("graph.declared_dtype", r"seq\(float32\)", main(outputs="seq(float[2]) y")),
    ("graph.declared_shape", r"\[3\], but is float32 \[2\]", main(outputs="float[3] y")),
    ("graph.declared_shape", r"'t' is declared", main("t = Neg (x) y = Neg (t)", "float[2, 1] y", "<float[2, 1] t>")),
    ("if.unreached", "refuse to load", parse(SQUEEZING.replace("[N]", "[3]"))),
    *(
        (f"runtime.{rule}", "onnxruntime", parse(f"g (float[{', '.join(map(str, shape))}] x) => (y) {body}"))
        for rule, shape, body in FAULTS
    ),
    (
        "runtime.scatter_race",
        "several threads",
        main('y = ScatterND <reduction = "add"> (x, i, x)', extra="<int64[2, 1] i = {0, 0}>"),
    ),
    (
        "runtime.quantized_output",
        "round an output",
        main("t = Neg (x) u = Transpose (t) y = QuantizeLinear (u, s)", "t, y", "<float s = {0.5}>"),
    ),
    (
        "runtime.transposed_output",
        "lose the Gemm's own output",
        parse("g (float[2, 2] x) => (p, y) { t = Transpose (x) p = Gemm (x, t) y = Transpose (p) }"),
    ),
    ("op.experimental", "ImageScaler", main("y = ImageScaler (x)")),
    ("op.attribute_repeated", "axis", main("y = Softmax <axis = 0, axis = 0> (x)")),
    ("op.attribute_type", "alpha is 1, of the type INT", main("y = Elu <alpha = 1> (x)")),
    (
        "op.attribute_type",
        "field f",
        edited(main("y = Softmax <axis = 0> (x)"), lambda m: setattr(m.graph.node[0].attribute[0], "f", 1)),
    ),
    ("op.output_count", "needs the output Values", main('"", y = TopK (x, k)', extra="<int64[1] k = {1}>")),
    ("function.repeated", "twice", main(CALL, functions=F + F)),
    ("function.recursion", "my.F -> my.F", main(CALL, functions=function("F (a) => (b) { b = my.F (a) }"))),
    ("function.call", "2 inputs", main("y = my.F (x, x)", functions=F)),
    ("function.attribute", "'k'", main(CALL, functions=function("F (a) => (b) { b = Elu <alpha: float = @k> (a) }"))),
    ("function.opset", "Softmax", main(CALL, functions=function(SOFTMAX, 12))),
    ("provider.opset", "up to 28", main(opset=29, ir=onnx.IR_VERSION), CPU),
    ("provider.kernel", "Neg of bfloat16", parse("g (bfloat16[2] x) => (y) { y = Neg (x) }"), CPU),
    ("target.opset", "imports opset 21", main(), {"opset": 11}),
    ("target.domain", "'my'", main("y = my.Custom (x)", opset=11), {"opset": 11}),
    ("target.domain", "local function", main(CALL, functions=F, opset=13), {"opset": 13}),
    ("target.op", "Gelu.*\n.*opset 20", main("y = Gelu (x)"), {"opset": 11}),
    ("target.attribute", "dilations.*\n.*opset 19", parse(POOLING), {"opset": 11}),
    ("target.node", "At opset 11.*wrap", parse(PADDING), {"opset": 11}),
    ("target.node", "axes", main("y = Unsqueeze (x, k)", extra="<int64[1] k = {1}>"), {"opset": 11}),
    ("target.node", "int32", parse("g (int32[2] x) => (y) { y = Relu (x) }"), {"opset": 13}),
]
