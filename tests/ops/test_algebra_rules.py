"""Drawn nodes: their values against onnx.reference, and their gradients against finite differences."""

import os

import numpy as np
import pytest
from algebra_cases import DRAWS
from attrs import evolve
from helpers import check_derivatives, run_model
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator

from builder import Builder

pytestmark = pytest.mark.filterwarnings("ignore::verify.PortabilityWarning")

THOROUGH = os.environ.get("HYPOTHESIS_PROFILE") == "thorough"
MANY_ATTRIBUTES = {"Attention": 12, "Einsum": 12, "DFT": 8, "ScatterElements": 8, "ScatterND": 6, "LogCumSumExp": 2}
RUNNABLE = [op for op in DRAWS if op != "SwiGLU"]  # onnxruntime cannot load the Swish in its function body
SEEDS = [
    pytest.param(op, seed, marks=() if seed == 1 else pytest.mark.slow)  # one case of each op is enough for a quick run
    for op in RUNNABLE
    for seed in range(60 if THOROUGH else MANY_ATTRIBUTES.get(op, 4))
]


def build(case, shapes):
    """The node's outputs and its float inputs. `shapes` is "fixed", "symbolic" or "unknown"."""
    b, values = Builder(opset=case.opset), {}
    for name, array in case.feeds.items():
        if shapes == "fixed":
            values[name] = b.input(name, array.dtype, array.shape) if array.dtype.kind == "f" else b.constant(array)
        else:
            symbols = [f"{name}_{axis}" for axis in range(array.ndim)]
            values[name] = b.input(name, array.dtype, None if shapes == "unknown" and name == "x0" else symbols)
    inputs = [values.get(f"x{index}") for index in range(len(case.inputs))]
    attrs = {name: value for name, value in case.attrs.items() if value is not None}
    return b, b.emit(case.op, inputs, attrs, case.outputs), [x for x in values.values() if x.dtype.kind == "f"]


def fed(b, case):
    return {name: array for name, array in case.feeds.items() if name in b.inputs}


def check_gradients(case, shapes, order):
    b, ys, xs = build(case, shapes)
    joined = b.op.Concat(*(y.astype("float64").ravel() for y in ys if y.dtype.kind == "f"), axis=0)
    check_derivatives(b, joined, xs, fed(b, case), order)


def check_values(case, shapes):
    b, ys, _ = build(case, shapes)
    expected = ReferenceEvaluator(case.model()).run(None, case.feeds)
    exported = b.to_onnx({f"y{index}": y.ravel() for index, y in enumerate(ys)}, opset=case.oldest)
    for found in (b.run(list(ys), fed(b, case)), run_model(exported, case.feeds).values()):
        for array, wanted in zip(found, expected, strict=True):
            assert array.dtype == np.asarray(wanted).dtype
            assert_allclose(array.ravel(), np.ravel(wanted), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("op", "seed"), SEEDS)
def test_values_survive_an_export_to_an_old_opset(op, seed):
    check_values(DRAWS[op](seed), "fixed" if seed % 2 else "symbolic")


@pytest.mark.parametrize(("op", "seed"), SEEDS)
def test_gradients_match_finite_differences(op, seed):
    check_gradients(DRAWS[op](seed), "symbolic" if seed % 2 else "fixed", order=2 if THOROUGH or seed % 4 == 0 else 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "op",
    [
        *(op for op in DRAWS if op.endswith(("Normalization", "Loss"))),
        *["Attention", "ScatterElements", "ScatterND", "TopK", "Compress", "CumProd", "DFT"],
    ],
)
def test_an_input_of_unknown_rank(op):
    b, ys, xs = build(case := DRAWS[op](1), "unknown")
    fixed, fixed_ys, fixed_xs = build(case, "fixed")
    found = b.run(b.grad(ys[0].sin(), xs), fed(b, case))
    for array, expected in zip(
        found, fixed.run(fixed.grad(fixed_ys[0].sin(), fixed_xs), fed(fixed, case)), strict=True
    ):
        assert_allclose(array, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("seed", range(2))
def test_swiglu(seed):
    b, (y,), xs = build(case := DRAWS["SwiGLU"](seed), "symbolic")
    (gate, linear), alpha = case.inputs, case.attrs["alpha"] or 1
    opened = 1 / (1 + np.exp(-alpha * gate))
    expected = [gate * opened * linear, opened * (1 + alpha * gate * (1 - opened)) * linear, gate * opened]
    model = b.to_onnx(dict(zip("yab", [y, *b.grad(y, xs)], strict=True)), opset=13)
    assert_allclose(list(run_model(model, case.feeds).values()), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "opsets"), [("Attention", [23, 24, 25]), ("DFT", [17, 20]), ("TopK", [9, 10, 11]), ("OneHot", [9, 11])]
)
@pytest.mark.parametrize("seed", range(4))
def test_conversion_between_the_versions_of_an_op(op, opsets, seed):
    case = DRAWS[op](seed)
    for opset in opsets:
        if op != "TopK" or opset == 11 or case.attrs.get("largest") != 0:
            check_values(evolve(case, oldest=opset), "symbolic" if op == "Attention" and seed % 2 else "fixed")
