"""Each rule, with a node that breaks it: at the builder's call, and in a model."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import here
from rule_cases import ERRORS, MODELS, WARNINGS
from rule_cases.parsing import graph
from single_nodes import as_model, emit

import verify
from builder import Builder
from verify import PortabilityWarning, VerifyError
from verify._catalogue import RULES

X, W = (1, 4, 8, 8), (6, 4, 3, 3)
FIELDS = ("rule", "words", "op", "opset", "inputs", "attrs", "outputs")


def ids(cases):
    return [case[0] for case in cases]


@pytest.mark.parametrize(FIELDS, ERRORS, ids=ids(ERRORS))
def test_error_at_the_call(rule, words, op, opset, inputs, attrs, outputs):
    with pytest.raises(VerifyError, match=f"(?s)^{op} \\(opset {opset}\\) at single_nodes.py.*{words}") as caught:
        emit(op, opset, inputs, attrs, outputs)
    assert [(finding.severity, finding.rule) for finding in caught.value.findings] == [("error", rule)]


@pytest.mark.parametrize(FIELDS, WARNINGS, ids=ids(WARNINGS))
def test_warning_at_the_call(rule, words, op, opset, inputs, attrs, outputs):
    with pytest.warns(PortabilityWarning, match=f"(?s)\\[{rule}\\].*{words}") as caught:
        emit(op, opset, inputs, attrs, outputs)
    assert [warning.filename for warning in caught] == [inspect.getfile(emit)]


@pytest.mark.parametrize(FIELDS, ERRORS + WARNINGS, ids=ids(ERRORS + WARNINGS))
def test_node_in_a_model(rule, words, op, opset, inputs, attrs, outputs):
    (finding,) = verify.check(as_model(op, opset, inputs, attrs, outputs))
    assert (finding.rule, finding.node.partition("/")[0]) == (rule, "node")
    assert re.search(words, finding.message, re.DOTALL)
    declared = RULES[rule]
    assert finding.severity == declared.severity
    assert op in (declared.ops or [op])
    assert declared.since <= opset <= (declared.until or opset)


@pytest.mark.parametrize(("rule", "words", "model", "options"), MODELS, ids=ids(MODELS))
def test_whole_model(rule, words, model, options):
    (finding,) = [
        found for found in verify.check(model, **options) if found.rule != "target.opset" or found.rule == rule
    ]
    assert (finding.rule, finding.severity) == (rule, RULES[rule].severity)
    assert re.search(words, finding.message)


def test_a_subgraph_given_to_the_builder_reads_no_outer_name():
    branch = graph("t () => (y) { y = Neg (x0) }")
    with pytest.raises(VerifyError, match=r"(?s)\[op.subgraph\].*reads \['x0'\]"):
        emit("If", 21, [np.array(True)], {"then_branch": branch, "else_branch": branch})


def test_an_int_that_no_file_can_hold():
    with pytest.raises(VerifyError, match="64-bit"):
        emit("Conv", 21, [X, W], {"pads": [2**70] * 4})


@pytest.mark.parametrize(("op", "attrs"), [("LpPool", {"kernel_shape": [2, 2]}), ("GlobalLpPool", {})])
def test_an_int_is_no_float_where_later_opsets_take_an_int(op, attrs):
    with pytest.raises(VerifyError, match=r"(?s)p is the int 2.*opset 2 or later"):
        emit(op, 1, [X], {**attrs, "p": 2})
    assert emit("LeakyRelu", 21, [X], {"alpha": 2}).shape == X


@pytest.mark.parametrize(
    ("rule", "op", "inputs"),
    [
        ("index.range", "Gather", [(3, 2), [[0, 1], [2, 3]]]),
        ("index.range", "GatherElements", [(3, 2), [[0, -4]]]),
        ("index.range", "GatherND", [(3, 2), [[2, 1], [1, 2]]]),
        ("index.range", "ScatterND", [(3, 2), [[3]], (1, 2)]),
        ("scatter.repeats", "ScatterND", [(3, 2), [[2], [-1]], (2, 2)]),
        ("scatter.repeats", "ScatterElements", [(3, 2), [[0, 1], [2, 1]], (2, 2)]),
        ("loss.labels", "SoftmaxCrossEntropyLoss", [(1, 3, 2), [[0, 3]]]),
    ],
)
def test_constant_indices_are_checked_at_any_rank(rule, op, inputs):
    with pytest.raises((VerifyError, PortabilityWarning), match=rule):
        emit(op, 21, inputs, {})
    assert [finding.rule for finding in verify.check(as_model(op, 21, inputs, {}, 1))] == [rule]


def test_every_rule_has_a_case():
    assert set(RULES) - {*ids(ERRORS + WARNINGS + MODELS), "op.subgraph", "provider.fallback"} == set()


def test_every_rule_is_declared():
    source = "".join(path.read_text() for path in Path(verify.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'"([a-z][a-z0-9_]*\.[a-z0-9_]+)"', source)) - {*RULES, "ai.onnx"} == set()


def test_the_public_names():
    assert verify.__all__ == ["Finding", "ModelFileError", "PortabilityWarning", "VerifyError", "check"]


def test_the_whole_message(b):
    x, w = b.input("x", "float32", [1, 6, 8, 8]), b.input("w", "float32", [4, 2, 3, 3])
    with pytest.raises(VerifyError) as caught:
        x.conv(w, group=2)
    assert str(caught.value) == (
        f"Conv (opset 21) at {here(-2)} [conv.channels]\n"
        "  X has 6 channels, but W [4, 2, 3, 3] with group=2 expects 2 * 2 = 4.\n"
        "  Give W the shape [4, 3, 3, 3]."
    )


def test_fluent_windows_are_verified_at_the_builders_opset():
    x = Builder(opset=18).input("x", "float32", X)
    with pytest.raises(VerifyError, match="opset 19"):
        x.avg_pool([2, 2], dilations=[2, 2])
    with pytest.raises(VerifyError, match="opset 19"):
        x.pad([1] * 8, mode="wrap")


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "shape"),
    [
        ("Conv", [("N", "C", "H", 8), W], {"pads": [1] * 4}, ("N", 6, "H", 8)),
        ("Conv", [X, (None, None, None, 3)], {"group": 2}, (1, None, None, 6)),
        ("MaxPool", [(1, 1, 2)], {"kernel_shape": [3], "strides": [2], "ceil_mode": 1}, (1, 1, 1)),
        ("AveragePool", [(1, 1, 7)], {"kernel_shape": [3], "strides": [2], "auto_pad": "SAME_LOWER"}, (1, 1, 4)),
        ("Pad", [("N", 3), [-1, 0, 0, -3]], {}, ("N-1", 0)),
    ],
)
def test_no_false_alarm(op, inputs, attrs, shape):
    assert emit(op, 21, inputs, attrs).shape == shape
