"""Drawn graphs of nested conditionals, against NumPy and finite differences."""

import numpy as np
import pytest
from helpers import assert_shape_fits, op_types, run_model, sample
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from row_loops import check_vmap

from builder import Builder, BuildError, Value
from builder.testing import check_gradients, conditional_graphs
from builder.testing._programs import FUNCTIONS, Compute
from builder.testing._strategies import programs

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


def for_one_row(b, program, scope, flags, fit):
    """Builds a program whose "data" and "feed" conditions differ by row. Each branch's results pass through `fit`."""
    scope = list(scope)

    def pick(values, operand):
        return values[-1 - operand % len(values)] if isinstance(operand, int) else b.constant(operand, "float64")

    def test(condition):
        if condition.source == "data":
            return pick(scope, condition.operand).sum() > 0.123
        if condition.source == "feed":
            return flags[condition.operand]
        return b.constant(condition.holds) if condition.source == "constant" else b.params["w"] > 1 - condition.holds

    for statement in program:
        if isinstance(statement, Compute):
            left, right = pick(scope, statement.left), pick(scope, statement.right)
            scope.append(FUNCTIONS[statement.function](left, right, Value))
            continue
        cond = None
        for block in statement.blocks:
            opening = b.if_ if cond is None else cond.elif_
            with cond.else_() if block.condition is None else opening(test(block.condition)) as cond:
                inner = for_one_row(b, block.body, scope, flags, fit)
                cond.yield_(*(fit(pick(inner, operand)) for operand in block.yields))
        scope += cond.results()
    return scope


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 4)
@given(programs(max_depth=2), st.sampled_from([True, True, False]), st.booleans(), st.booleans())
def test_vmap_equals_a_loop_over_the_rows(program, same_shapes, symbolic, gradient_inside):
    def function(b, x, flags, v):
        w = b.params["w"] if b.params else b.param("w", 0.35, "float64")
        fit = (lambda value: value + x * 0) if same_shapes else (lambda value: value)
        y = sum(value.sum() for value in for_one_row(b, program, [x, v, w], flags, fit)[3:]) + x.mean()
        return [y, *b.grad(y * (1 + y / 4), [x, v, w])] if gradient_inside else y

    arrays = sample(3, 2, 3), sample(3, 8, seed=1) > 0, sample(3, seed=2)
    loops = 0 if same_shapes and not symbolic else None
    check_vmap(
        function,
        *arrays,
        in_axes=(0, 0, None),
        loops=loops,
        symbolic=symbolic,
        gradients=not gradient_inside,
        empty=same_shapes,
    )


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
