"""`verify.check(provider=)`, judged by whether onnxruntime loads the model."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import here
from rule_cases.parsing import function, parse

import verify
from builder import RunError
from builder._cli import main

CPU = "CPUExecutionProvider"
DTYPES = ["float", "float16", "double", "bfloat16", "int32", "int64", "uint8"]
NODES = ["Relu", "Erf", "Elu", "Gelu", "Mish", "HardSwish", "Softmax", "Sign", "ReduceLogSumExp", "GlobalAveragePool"]
NODES += ["Conv (x, x)", "MatMul (x, x)", "Pow (x, x)", "GreaterOrEqual (x, x)", "LayerNormalization (x, x)"]


def loads(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU])
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        return False
    return True


def missing(model):
    return [finding.node for finding in verify.check(model, provider=CPU) if finding.rule.startswith("provider.")]


@pytest.mark.parametrize("node", NODES)
def test_a_node_is_named_exactly_if_it_does_not_load(node):
    outcomes = set()
    for opset in (13, 18, 21, 28):
        for dtype in DTYPES:
            model = parse(f"g ({dtype}[1, 1, 1, 1] x) => (y) {{ [n] y = {node} {'(x)' * node.isalpha()} }}", opset, 13)
            if all(finding.severity != "error" for finding in verify.check(model)):
                assert missing(model) == ([] if loads(model) else ["n"]), (opset, dtype)
                outcomes.add(not missing(model))
    assert True in outcomes


def branches(condition):
    then, otherwise = "t () => (double[2] a) { [in] a = Erf (x) }", "e () => (double[2] b) { b = Neg (x) }"
    return f"[if] y = If ({condition}) <then_branch = {then}, else_branch = {otherwise}>"


@pytest.mark.parametrize(
    ("nodes", "functions", "expected"),
    [
        (branches("c"), "", ["if/then_branch/in"]),
        (branches("yes"), "", ["if/then_branch/in"]),
        (branches("no"), "", []),
        ("[call] y = my.F (x)", function("F (a) => (b) { [in] b = Erf (a) }"), ["call/my.F/in"]),
        ("y = Neg (x)", function("F (a) => (b) { d = Cast <to = 11> (a)  b = Erf (d) }"), []),
        ("h = Cast <to = 16> (x)  d = Dropout (h)  y = Cast <to = 11> (d)", "", []),
    ],
)
def test_subgraphs_functions_and_nodes_that_are_folded_away(nodes, functions, expected):
    model = parse(
        f"g (double[2] x, bool c) => (double[2] y) <bool yes = {{1}}, bool no = {{0}}> {{ {nodes} }}{functions}"
    )
    assert missing(model) == expected
    assert loads(model) == (not expected)


@pytest.mark.parametrize(("dtype", "expected"), [("float", []), ("double", ["n"])])
def test_onnxruntimes_own_ops(dtype, expected):
    model = parse(f"g ({dtype}[2] x) => ({dtype}[2] y) {{ [n] y = com.microsoft.BiasGelu (x, x) }}")
    model.opset_import.add(domain="com.microsoft", version=1)
    assert missing(model) == expected
    assert loads(model) == (not expected)


def test_the_message_names_the_op_in_the_function_body_and_a_fix():
    (finding,) = verify.check(parse("g (double[2] x) => (y) { y = Gelu (x) }"), provider=CPU)
    assert finding.message == (
        f"Gelu of float64 runs as its function body. There, {CPU} has no kernel for Erf of float64 at opset 21.\n"
        "Cast its inputs to float32."
    )


@pytest.mark.parametrize(
    ("name", "words"), [("CPU", "not available"), ("AzureExecutionProvider", "no table|not avail")]
)
def test_a_provider_that_cannot_be_checked_is_refused(name, words):
    with pytest.raises(ValueError, match=words):
        verify.check(parse("g (float x) => (y) { y = Neg (x) }"), provider=name)


def test_the_command(tmp_path, capsys):
    onnx.save(parse("g (double[2] x) => (double[2] y) { [act] y = Erf (x) }"), path := str(tmp_path / "model.onnx"))
    assert main(["check", path]) == 0
    assert main(["check", path, "--provider", CPU]) == 1
    assert "error at act [provider.kernel]" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        main(["check", path, "--provider", "Missing"])


@pytest.mark.slow
def test_onnxruntime_is_imported_only_for_a_provider():
    program = "import sys, onnx, verify; verify.check(onnx.ModelProto()); print('onnxruntime' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False"]


@pytest.mark.filterwarnings("ignore::verify.PortabilityWarning")
def test_a_missing_kernel_gives_the_users_line(b):
    x = b.input("x", "float64", [1, 1, 4, 4])
    y = b.op.Conv(x + np.ones((2000, 1, 1, 1)), np.ones((1, 1, 2, 2)))
    with pytest.raises(RunError, match=rf"Conv at {here(-1)}: .*Conv of float64.*float32"):
        b.run(y, {"x": np.ones(x.shape)})


def test_a_kernel_missing_from_a_function_body_gives_the_users_line(b):
    y = b.op.ReduceSumSquare(b.input("x", "uint64", [2]))
    with pytest.raises(RunError, match=rf"ReduceSumSquare at {here(-1)}: .*function body.*ReduceSum of uint64"):
        b.run(y, {"x": [1, 2]})
