"""Drawn window and Pad nodes: their findings and shapes against onnxruntime, their gradients against differences."""

import warnings

import numpy as np
import onnx
import pytest
from attrs import evolve
from helpers import assert_shape_fits, run_model
from hypothesis import given, settings
from hypothesis import strategies as st

from builder import Builder, ConversionError, MissingGradientError, RunError
from builder.testing import check_gradients
from verify import PortabilityWarning, VerifyError, check
from verify._strategies.valid import DRAWERS as OPS
from verify.strategies import invalid_nodes, valid_nodes

LOADABLE = range(1, 29)
NO_KERNEL = {"AveragePool": range(1, 7), "LpPool": [1], "GlobalLpPool": [1, *range(22, 29)], "Pad": [1]}
DIFFERENTIABLE = ["Conv", "MaxPool", "AveragePool", "Pad"]


def examples(share):
    return settings(max_examples=int(share * settings().max_examples))


def emit(case, symbolic=False):
    """The builder, the node's outputs or None if it is refused, and the messages of its findings."""
    b = Builder(opset=case.opset)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PortabilityWarning)
        try:
            return b, case.emit(b, symbolic=symbolic), [str(warning.message) for warning in caught]
        except VerifyError as error:
            return b, None, [str(error)]


@st.composite
def nudged(draw, cases):
    """A node a step or two from a valid one, where a verifier is likeliest to slip."""
    case = draw(cases)
    inputs, attrs = list(case.inputs), dict(case.attrs)
    known = onnx.defs.get_schema(case.op, case.opset).attributes
    rank = len(inputs[1]) if case.op == "Col2Im" else inputs[0].ndim - 2

    def nudge(numbers, least=-99):
        numbers, index = list(map(int, numbers)), draw(st.integers(0, len(numbers) - 1))
        numbers[index] = max(numbers[index] + draw(st.sampled_from([1, -1, 2, -2, 3])), least)
        return numbers

    lists = {"strides": [1] * rank, "dilations": [1] * rank, "pads": [0] * 2 * rank, "output_padding": [0] * rank}
    lists = {name: value for name, value in lists.items() if name in known}
    lists |= {name: value for name, value in attrs.items() if isinstance(value, list)}
    choices = {"auto_pad": ["SAME_UPPER", "SAME_LOWER", "VALID"], "ceil_mode": [1], "mode": ["reflect", "edge"]}
    arrays = [index for index, array in enumerate(inputs) if array is not None and array.ndim]
    for target in draw(
        st.lists(st.sampled_from([*lists, *sorted(known.keys() & choices), *arrays]), min_size=1, max_size=2)
    ):
        if target in choices:
            attrs[target] = draw(st.sampled_from(choices[target]))
            if target == "auto_pad":
                attrs.pop("pads", None)
        elif target in lists:
            attrs[target] = nudge(lists[target])
        elif inputs[target].dtype == np.int64 and inputs[target].ndim == 1:
            inputs[target] = np.array(nudge(inputs[target]))
        else:
            shape = nudge(inputs[target].shape, least=0)
            fresh = np.random.default_rng(0).permutation(np.linspace(0.1, 0.9, np.prod(shape)))
            inputs[target] = fresh.reshape(shape).astype(inputs[target].dtype)
    if case.op == "MaxUnpool":
        inputs[1] = np.zeros_like(inputs[1])
    return evolve(case, inputs=tuple(inputs), attrs=attrs)


def assert_runs_with_our_shapes(case, outputs):
    arrays = run_model(case.to_model(), case.feeds).values()
    _, symbolic_outputs, _ = emit(case, symbolic=True)
    for value, symbolic, array in zip(outputs, symbolic_outputs, arrays, strict=True):
        assert (value.dtype, value.shape) == (array.dtype, array.shape)
        assert_shape_fits(symbolic, array)
        assert [size_at(dim, case) for dim in symbolic.shape if dim not in {None}] == [
            size for dim, size in zip(symbolic.shape, array.shape, strict=True) if dim not in {None}
        ]


def size_at(dim, case):
    """A symbolic dim's name is its formula."""
    sizes = {f"{name}{axis}": size for name, array in case.feeds.items() for axis, size in enumerate(array.shape)}
    return eval(str(dim), {"floor": np.floor, **sizes})


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
@given(data=st.data())
def test_a_valid_node_has_no_finding_and_runs_with_our_shapes(op, data):
    case = data.draw(valid_nodes(op, opset=LOADABLE))
    onnx.checker.check_model(case.to_model(), full_check=True)
    _, outputs, findings = emit(case)
    assert len(check(case.to_model())) == len(findings)
    if case.opset in NO_KERNEL.get(op, ()):
        assert ["onnxruntime has no" in finding for finding in findings] == [True]
        with pytest.raises(Exception, match="NOT_IMPLEMENTED"):
            run_model(case.to_model(), case.feeds)
    else:
        assert findings == []
        assert_runs_with_our_shapes(case, outputs)


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
@given(data=st.data())
def test_a_nudged_node_has_a_finding_or_runs_with_our_shapes(op, data):
    case = data.draw(nudged(valid_nodes(op, opset=LOADABLE)))
    _, outputs, findings = emit(case)
    if not findings:
        assert_runs_with_our_shapes(case, outputs)
    elif outputs:
        assert emit(case, symbolic=True)[1], "Knowing less must not make an error."


@pytest.mark.parametrize("op", OPS)
@given(data=st.data())
def test_a_broken_node_is_refused_by_its_rule(op, data):
    case = data.draw(invalid_nodes(op))
    with pytest.raises(VerifyError) as caught:
        case.emit(Builder(opset=case.opset))
    assert [finding.rule for finding in caught.value.findings] == [case.rule]
    assert [finding.rule for finding in check(case.to_model()) if finding.severity == "error"] == [case.rule]


def bend(value):
    """The square makes the cotangent vary with the inputs, so that a second check tests each rule's own rule."""
    flat = value.ravel()
    return flat * (1 + flat / 4)


def check_two_derivatives(b, y, feeds, opset):
    xs = list(b.inputs.values())
    loss = bend(y)
    check_gradients(loss, xs, feeds, samples=12)
    gradients = b.grad(loss, xs)
    check_gradients(sum(bend(gradient).sum() for gradient in gradients), xs, feeds, samples=6)
    exported = run_model(b.to_onnx({f"d{x.name}": g for x, g in zip(xs, gradients, strict=True)}, opset=opset), feeds)
    for found, expected in zip(exported.values(), b.run(gradients, feeds), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("op", DIFFERENTIABLE)
@examples(0.5)
@given(data=st.data(), symbolic=st.booleans())
def test_gradients_match_finite_differences(op, data, symbolic):
    case = data.draw(valid_nodes(op, opset=[13, 18, 19, 21, 22]))
    b, (y, *_), _ = emit(case, symbolic)
    check_two_derivatives(b, y, case.feeds, case.opset)


@pytest.mark.slow
@pytest.mark.parametrize("op", DIFFERENTIABLE)
@given(data=st.data(), symbolic=st.booleans())
def test_a_risky_node_has_the_right_gradient_or_fails_loudly(op, data, symbolic):
    case = data.draw(nudged(valid_nodes(op, opset=[13, 21, 22])))
    _, outputs, findings = emit(case)
    overhangs = op == "AveragePool" and "[window.empty]" in str(findings)  # has a test of its own
    if outputs and findings and not overhangs:
        b, (y, *_), _ = emit(case, symbolic)
        try:
            if 0 < np.abs(b.run(y, case.feeds)).max(initial=0) < 1e30:
                check_gradients(y, b.inputs.values(), case.feeds, samples=24)
        except (ConversionError, MissingGradientError, RunError):
            pass
