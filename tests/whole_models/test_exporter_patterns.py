"""Forms that PyTorch's exporters write, reduced to a few nodes, through `vjp`."""

import numpy as np
import onnx
import pytest
from helpers import run_model
from numpy.testing import assert_array_equal

import builder
from verify import PortabilityWarning

X = np.float32([[1, 2], [3, 4]])


def gradient(text, opset, x, cotangent):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    return run_model(builder.vjp(model, "x", "y"), {"x": x, "grad_y": np.float32(cotangent)})["grad_x"]


def test_gather_nd_before_it_had_batch_dims():
    text = "g (float[N,2] x) => (float[2] y) <int64[2,2] at = {0, 1, 1, 0}> { y = GatherND(x, at) }"
    assert_array_equal(gradient(text, 11, X, [5, 6]), [[0, 5], [6, 0]])


@pytest.mark.filterwarnings("ignore::verify.PortabilityWarning")
def test_a_cumulative_sum_whose_axis_is_a_vector():
    text = "g (float[N,2] x) => (float[N,2] y) <int64[1] axis = {1}> { y = CumSum(x, axis) }"
    assert_array_equal(gradient(text, 17, X, X), [[3, 2], [7, 4]])


@pytest.mark.filterwarnings("ignore::verify.PortabilityWarning")
def test_unbind():
    text = """g (float[N,2] x) => (float[N] y) <int64 one = {1}> {
        columns = SplitToSequence<axis=1, keepdims=0>(x, one)  y = SequenceAt(columns, one) }"""
    assert_array_equal(gradient(text, 17, X, [5, 6]), [[0, 5], [0, 6]])


def test_a_built_split_on_which_implementations_disagree_is_refused(b):
    x = b.input("x", "float32", [2, 2])
    with pytest.warns(PortabilityWarning, match="keepdims"):
        columns = b.op.SplitToSequence(x, 1, axis=1, keepdims=0)
    with pytest.raises(builder.MissingGradientError, match="disagree"):
        b.grad(b.op.SequenceAt(columns, 0), [x])


@pytest.mark.parametrize("rows", [1, 2])
def test_an_output_whose_rank_depends_on_the_batch(rows):
    text = """g (float[N,2] x) => (float[2] y) <int64[1] zero = {0}, int64[1] one = {1}> {
        squares = Mul(x, x)  sizes = Shape<end=1>(x)  single = Equal(sizes, one)
        y = If(single) <then_branch = t () => (float[2] a) { a = Squeeze(squares, zero) },
                        else_branch = e () => (float[N,2] c) { c = Identity(squares) }> }"""
    assert_array_equal(gradient(text, 17, X[:rows], np.ones(2 * rows)), 2 * X[:rows])


def test_an_output_that_still_declares_the_samples_batch():
    text = "g (float[N,2] x) => (float[1,2] logits, float y) { logits = Relu(x)  y = ReduceMean<keepdims=0>(logits) }"
    assert_array_equal(gradient(text, 17, X, 1), np.full((2, 2), 0.25))
