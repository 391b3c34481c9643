"""Each function of builder.xp gives what NumPy's does, and has the gradient of finite differences."""

from functools import cache

import array_cases as cases
import numpy as np
import pytest
from array_cases import Program
from helpers import run_model, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

from builder import xp

SYMBOLIC = {"x": ["A", "B", "C"], "y": ["A", "B", "C"], "v": ["C"]}
FUNCTIONS = [*cases.FLOAT_UNARY, *cases.POSITIVE, *cases.FLOAT_BINARY, *cases.ELEMENTWISE, *cases.DIVISIONS]
OF_FLOATS = [*FUNCTIONS, *cases.MOVES, *cases.SUMS, *cases.STATISTICS]
OF_INTEGERS = [*cases.ELEMENTWISE, *cases.DIVISIONS, *cases.INTEGER, *cases.MOVES, *cases.SUMS]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for the mean of no elements


@cache
def programs(dtype):
    """The calls that take any input, and those that need elements."""
    if dtype == "bool":
        return Program(cases.MOVES, dtype, SYMBOLIC), Program(cases.EXTREMES[:4], dtype, SYMBOLIC)
    if "int" in dtype:
        return Program(OF_INTEGERS, dtype, SYMBOLIC), Program(cases.EXTREMES, dtype, SYMBOLIC)
    return Program(OF_FLOATS + cases.CREATIONS, dtype, SYMBOLIC), Program(
        cases.EXTREMES + cases.EXTREME_NORMS, dtype, SYMBOLIC
    )


def fixed(feeds):
    return {name: array.shape for name, array in feeds.items()}


def samples(shape=(2, 3, 2), dtype="float64"):
    return {
        "x": sample(*shape, dtype=dtype),
        "y": sample(*shape, dtype=dtype, seed=1),
        "v": sample(shape[2], dtype=dtype, seed=2),
    }


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float32", 2e-5), ("int8", 0), ("bool", 0)]
    + [
        pytest.param(dtype, 1e-13 * ("float" in dtype), marks=pytest.mark.slow)
        for dtype in ("float64", "uint64", "int64")
    ],
)
@settings(max_examples=15)
@given(data=st.data(), shape=st.tuples(*[st.integers(0, 4)] * 3))
def test_drawn_shapes_and_elements(dtype, tolerance, data, shape):
    elements = st.integers(-12, 12).map(lambda n: n / 8) if tolerance else None
    sizes = {"x": shape, "y": shape, "v": shape[2:]}
    feeds = {name: data.draw(arrays(dtype, size, elements=elements)) for name, size in sizes.items()}
    for program in programs(dtype)[: 2 if all(shape) else 1]:
        program.check(feeds, tolerance, tolerance)


@pytest.mark.parametrize(("shape", "dtype", "tolerance"), [((2, 3, 4), "float16", 5e-3), ((2, 0, 3), "float32", 1e-5)])
def test_fixed_sizes(shape, dtype, tolerance):
    feeds = samples(shape, dtype)
    calls = OF_FLOATS + (cases.EXTREMES + cases.EXTREME_NORMS if all(shape) else [])
    Program(calls, dtype, fixed(feeds)).check(feeds, tolerance, tolerance)


@pytest.mark.parametrize(("dtype", "ulps"), [("float16", 1), ("float32", 8), ("float64", 8)])
def test_special_and_extreme_numbers_keep_their_relative_accuracy(dtype, ulps):
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, limits.tiny * 3, limits.eps**2, limits.eps / 3, 1e-3, 0.3, 0.5]
    sizes += [1 - limits.eps, 1, 1 + limits.eps, 2.5, 8, 25, 1000, limits.max**0.75, limits.max, np.inf, np.pi / 2]
    numbers = np.array([*sizes, *(-np.float64(size) for size in sizes), np.nan], dtype)
    x, y = np.meshgrid(numbers, numbers)
    feeds = {"x": x[None], "y": y[None], "v": numbers}
    calls = [call for call in FUNCTIONS if not any(word in call for word in ("floor_divide", "pow", "+"))]
    calls += ["xp.log(x)", "xp.log2(x)", "xp.sqrt(x)", "xp.acosh(x)", "xp.sort(v)", "xp.argsort(v, stable=True)"]
    calls += ["xp.isin(x, v)", "xp.searchsorted(xp.sort(v), y)", "xp.max(x, axis=1)", "xp.unique_counts(v).counts"]
    # Near their zeros, these are accurate only in proportion to their arguments.
    cancelling = ["xp.logaddexp(x, y)", "xp.cos(x)"]
    program, tolerance = Program(calls, dtype, SYMBOLIC), ulps * float(limits.eps)
    program.check(feeds, tolerance, 4 * float(limits.tiny), skip=cancelling)
    program.check(feeds, tolerance, float(limits.eps))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_nextafter_is_exact(dtype):
    limits = np.finfo(dtype)
    powers = np.ldexp(1.0, np.arange(limits.minexp - limits.nmant, limits.maxexp))
    with np.errstate(over="ignore"):
        x = np.outer([1, -1, 1.5, 1 + float(limits.eps), 1 - float(limits.eps) / 2, 0, np.inf], powers).astype(dtype)
    calls = ["xp.nextafter(x, xp.inf)", "xp.nextafter(x, -xp.inf)", "xp.nextafter(x, x)"]
    Program(calls, dtype, {"x": x.shape}).check({"x": x})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_odd_functions_keep_the_sign_of_zero(b, dtype):
    x = b.input("x", dtype, [2])
    functions = [xp.sin, xp.tan, xp.asin, xp.atan, xp.sinh, xp.asinh, xp.atanh, xp.expm1, xp.log1p, xp.trunc]
    assert np.signbit(b.run([f(x) for f in functions], {"x": [0.0, -0.0]})).tolist() == [[False, True]] * 10


def test_results_that_must_be_exact(b):
    twos, tens = np.arange(-100, 100), np.arange(11)
    assert b.run(xp.log2(b.constant(2.0**twos, "float32"))).tolist() == twos.tolist()
    assert b.run(xp.log10(b.constant(10.0**tens, "float32"))).tolist() == tens.tolist()
    quotients = b.constant([1, -1, np.inf, -1, 1, 1]) // b.constant([0, 0, 2, np.inf, np.inf, 0.1])
    assert b.run(quotients).tolist() == [np.inf, -np.inf, np.inf, -1, 0, 9]
    lowest = b.input("lowest", "int64", [])
    assert b.run([lowest // 3, lowest // -1], {"lowest": -(2**63)}) == [-(2**63) // 3, -(2**63)]
    assert b.run(xp.argsort(b.constant([1, np.nan, 1, np.inf]), descending=True)).tolist() == [1, 3, 0, 2]
    assert b.run(xp.linalg.vector_norm(b.constant([3e30, 4e30]))) == pytest.approx(5e30)
    assert b.run(xp.logaddexp(b.constant(0.0), -50)) == pytest.approx(np.exp(-50), rel=1e-6, abs=0)
    assert np.isnan(b.run(xp.var(b.constant([1.0, 2.0]), correction=3)))


def test_gradients():
    """One session gives each call's derivative in a random direction."""
    feeds, step = samples(), 1e-6
    program = Program([*OF_FLOATS, *cases.EXTREMES, *cases.EXTREME_NORMS], "float64", SYMBOLIC)
    b, inputs = program.b, program.inputs
    directions = {name: sample(*array.shape, seed=5) for name, array in feeds.items()}
    totals = {name: (y + 1).sin().sum() for name, y in program.outputs.items() if y.dtype == "float64"}
    slopes = {
        name: sum((g * directions[key]).sum() for key, g in zip(inputs, b.grad(total, inputs.values()), strict=True))
        for name, total in totals.items()
    }
    up, down = (b.run(totals, {key: feeds[key] + move * directions[key] for key in feeds}) for move in (step, -step))
    for name, slope in b.run(slopes, feeds).items():
        assert_allclose(slope, (up[name] - down[name]) / (2 * step), rtol=1e-6, atol=1e-7, err_msg=name)


def test_gradients_where_a_formula_has_a_case(b):
    x, y = b.input("x", "float32", [3]), b.input("y", "float32", [3])
    feeds = {"x": [0, 0, 2], "y": [0, 2, 2]}
    for result, expected in [
        (xp.hypot(x, y), [0, 0, 0.5**0.5]),
        (xp.atan2(x, y), [0, 0.5, 0.25]),
        (xp.logaddexp(x, y), [0.5, 1 / (1 + np.e**2), 0.5]),
        (xp.log1p(x) + xp.expm1(x), [2, 2, 1 / 3 + np.e**2]),
        (xp.log2(x + 2), np.array([0.5, 0.5, 0.25]) / np.log(2)),
        (xp.cumulative_prod(xp.flip(x)), [0, 2, 1]),
        (xp.linalg.vector_norm(x[:2]), [0, 0, 0]),
    ]:
        assert_allclose(b.run(b.grad(result, x)[0], feeds), expected, rtol=1e-6)


@pytest.mark.parametrize(("opset", "calls"), [(10, FUNCTIONS), (11, OF_FLOATS + cases.EXTREMES + cases.CREATIONS)])
def test_exports_at_old_opsets(opset, calls):
    feeds, program = samples(dtype="float32"), Program(calls, "float32", SYMBOLIC)
    program.check(feeds, 2e-5, 2e-5, found=run_model(program.b.to_onnx(program.outputs, opset), feeds))
