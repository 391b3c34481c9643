"""Drawn graphs of nested conditionals, against NumPy and finite differences."""

import numpy as np
import pytest
from helpers import assert_shape_fits, op_types, run_model
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from builder import Builder, BuildError
from builder.testing import check_gradients, conditional_graphs

FEW = settings(max_examples=settings().max_examples // 4)


@pytest.mark.slow
@given(st.sampled_from([21, 13, 18]).flatmap(lambda opset: conditional_graphs(opset=opset)))
def test_values_and_two_derivatives(case):
    b, xs, feeds = case.builder, case.xs, case.feeds
    for value, found, array in zip(case.values, b.run(case.values, feeds), case.expected, strict=True):
        np.testing.assert_allclose(found, array, rtol=1e-9, atol=1e-12, strict=True)
        assert_shape_fits(value, found)

    # The square makes the cotangent vary with the inputs, so that the second check tests each rule's own rule.
    loss = case.y * (1 + case.y / 4)
    check_gradients(loss, xs, feeds)
    first = b.grad(loss, xs)
    penalty = sum((gradient * (1 + gradient / 4)).sum() for gradient in first)
    check_gradients(penalty, xs, feeds)

    outputs = [case.y, *first, *b.grad(penalty, xs)]
    exported = run_model(b.to_onnx({f"out{index}": value for index, value in enumerate(outputs)}), feeds)
    for found, array in zip(exported.values(), b.run(outputs, feeds), strict=True):
        np.testing.assert_allclose(found, array, rtol=1e-9, atol=1e-9, strict=True)


@FEW
@given(conditional_graphs(dtype="float32", max_depth=2))
def test_the_repr_builds_the_same_graph(case):
    names = {"Builder": Builder}
    exec(repr(case), names)
    found = names["b"].run(names["y"], names["feeds"])
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, sum(array.sum() for array in case.expected), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_counterexample_shrinks_to_what_it_needs():
    quick = settings(phases=[Phase.generate, Phase.shrink], derandomize=True)
    case = find(conditional_graphs(max_depth=1), lambda case: ".sin()" in repr(case), settings=quick)
    assert repr(case).count("\n") <= 11
    assert op_types(case.builder.to_onnx({"y": case.y})).count("If") == 1


@pytest.mark.parametrize(
    ("options", "words"), [({"opset": 10}, "opset 11"), ({"dtype": "int32"}, "float32"), ({"max_depth": 0}, "1 to 8")]
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(BuildError, match=words):
        conditional_graphs(**options)
