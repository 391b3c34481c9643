"""Fused kernels give NumPy's results, on any shapes and on numbers that are not finite."""

import math

import numpy as np
import pytest
from helpers import choose
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from builder import Builder, RunError
from builder._cpu.native.fusion import fuse
from builder._runtime.session import Session

pytestmark = pytest.mark.usefixtures("kernel_cache")


class Fused:
    """Runs values through the fusion alone."""

    def __init__(self, values, threads=1):
        copy, library = fuse(values[0]._graph, values)
        self.session = Session(copy.graph, copy.outputs, threads, library=library)
        self.ops = [node.source.domain if node.foreign else node.op for node in self.session._nodes.values()]

    def __call__(self, **feeds):
        return self.session.run({x.name: feeds[x.name] for x in self.session.inputs})


def erf(x):
    return np.vectorize(math.erf)(x)


FUNCTIONS = {
    "Exp": np.exp,
    "Tanh": np.tanh,
    "Erf": erf,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Abs": np.abs,
    "Relu": lambda x: np.maximum(x, 0),
}
SPECIAL = np.float32([0, -0.0, 1, -1, 2.5, 1e-42, 88.7, 88.8, -103, -105, 3e38, -3e38, np.inf, -np.inf, np.nan])


def test_functions_are_accurate_over_all_magnitudes(b):
    x = b.input("x", "float32", ["N"])
    fused = Fused([getattr(b.op, op)(-x) for op in FUNCTIONS])
    assert set(fused.ops) == {"onnxwright.native"}
    magnitudes = np.float32([*np.geomspace(1e-30, 1e30, 5000), *np.linspace(0, 12, 20_000)])
    points = np.concatenate([magnitudes, -magnitudes, SPECIAL])
    with np.errstate(all="ignore"):
        for (op, function), found in zip(FUNCTIONS.items(), fused(x=-points), strict=True):
            assert_allclose(found, np.float32(function(np.float64(points))), rtol=4e-7, atol=3e-45, err_msg=op)


def test_each_op_treats_special_numbers_as_it_does_unfused(b):
    x, y = b.input("x", "float32", ["N", 1]), b.input("y", "float32", ["M"])
    n, bits = b.input("n", "int32", [4]), b.input("bits", "uint32", [4])
    u, op = -x, b.op
    values = [getattr(op, name)(u, y) for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Equal", "Less")]
    values += [(u <= y) ^ ~(u > y) | (u >= y) & op.IsNaN(y), b.where(u > y, u, y), op.Sum(u, y, u), u.astype(bool)]
    values += [op.Clip(u, 0, 6), op.Clip(u, 0), op.Clip(u, None, 0), op.Clip(u, 2, 1), op.Pow(u, 2), op.Pow(u, 3)]
    values += [op.LeakyRelu(u), op.HardSigmoid(u), op.Gelu(u), op.Gelu(u, approximate="tanh"), op.Relu(u)]
    values += [op.Div(n * n - 5, 7), op.BitwiseXor(-n, n).astype("float32"), (bits * bits >> 15 << 3).astype("int32")]
    feeds = {"x": SPECIAL[:, None], "y": SPECIAL, "n": np.int32([0, -7, 2**31 - 1, 50_000])}
    feeds["bits"] = np.uint32([0, 1, 2**32 - 1, 123_456_789])
    for value, found, expected in zip(values, Fused(values)(**feeds), b.run(values, feeds), strict=True):
        assert_allclose(found, expected, rtol=1e-6, atol=1e-7, strict=True, err_msg=value.name)


STEPS = {
    "add": lambda x, y, axis: x + y,
    "scale": lambda x, y, axis: x * y * 0.5,
    "mask": lambda x, y, axis: x * (y > 0.2).astype(x.dtype),
    "negate": lambda x, y, axis: 1 - x,
    "row sum": lambda x, y, axis: x.sum(axis=-1, keepdims=True) * 0.1,
    "centre": lambda x, y, axis: x - x.sum(axis=axis % x.ndim, keepdims=True) * 0.1,
    "columns": lambda x, y, axis: x.sum(axis=tuple(range(x.ndim - 1)))[None, None] * 0.1,
    "total": lambda x, y, axis: y + (x * x).sum() * 0.01,
    "drop": lambda x, y, axis: x.sum(axis=axis % x.ndim)[None],
    "turn": lambda x, y, axis: x.swapaxes(0, 1),
    "reverse": lambda x, y, axis: x[:, ::-1],
    "every other": lambda x, y, axis: x[..., ::2] * x[..., ::-2],
    "opaque": lambda x, y, axis: x.cumsum(axis=-1) * 0.1,
}
programs = st.lists(st.tuples(st.sampled_from(sorted(STEPS)), *[st.integers(0, 30)] * 3), min_size=40, max_size=40)


@settings(max_examples=max(8, settings.default.max_examples // 5))
@given(programs, st.tuples(*[st.sampled_from([1, 3, 16, 70])] * 2), st.permutations([0, 1, 2]), st.randoms())
def test_drawn_programs_on_symbolic_and_empty_shapes(program, sizes, order, random):
    full = [["N", *sizes][axis] for axis in order]
    shapes = [full, full, *([size if random.random() < 0.6 else 1 for size in full] for _ in range(3))]
    b, taken = Builder(), []
    values = [b.input(f"x{k}", "float32", shape) for k, shape in enumerate(shapes)]
    for name, i, j, axis in program:
        x, y = values[-1 - i % len(values)], values[-1 - j % len(values)]
        if all(1 in (m, n) or m == n for m, n in zip(x._type.shape, y._type.shape, strict=True)):
            taken.append((name, i, j, axis))
            values.append(STEPS[name](x, y, axis))
    kept = [k for k in range(len(values)) if k == len(values) - 1 or random.random() < 0.3]
    alone, shared = (Fused([values[k] for k in kept], threads) for threads in (1, 3))
    for rows in (0, 1, 37):
        rng = np.random.default_rng(rows)
        arrays = [rng.uniform(-1, 1, [rows if size == "N" else size for size in shape]) for shape in shapes]
        feeds = {f"x{k}": np.float32(array) for k, array in enumerate(arrays)}
        arrays = list(map(np.float64, feeds.values()))
        for name, i, j, axis in taken:
            arrays.append(STEPS[name](arrays[-1 - i % len(arrays)], arrays[-1 - j % len(arrays)], axis))
        for k, found, again in zip(kept, alone(**feeds), shared(**feeds), strict=True):
            assert found.shape == arrays[k].shape
            assert_allclose(found, arrays[k], rtol=0, atol=1e-4 * np.abs(arrays[k]).max(initial=1))
            assert_array_equal(found, again)


def test_means_and_sums_of_many_and_of_no_elements(b):
    x = b.input("x", "float32", ["N", "M"])
    y, op = x + 1, b.op
    fused = Fused([op.ReduceMean(y, axes) for axes in ([0], [1], [0, 1])] + [op.ReduceSumSquare(y), y.sum(0)])
    assert set(fused.ops) == {"onnxwright.native"}
    for shape in [(300_000, 3), (3, 300_000), (0, 3), (3, 0)]:
        array = np.random.default_rng(0).random(shape, "float32")
        exact = np.float64(array + 1)
        with np.errstate(invalid="ignore"):
            means = [exact.sum(axes, keepdims=True) / np.ones(shape).sum(axes, keepdims=True) for axes in (0, 1, None)]
        for found, expected in zip(fused(x=array), [*means, [[(exact**2).sum()]], exact.sum(0)], strict=True):
            assert_allclose(found, expected, rtol=2e-7)


def test_a_normalization_with_its_slices_is_one_kernel(b):
    x = b.input("x", "float32", ["N", 2, 12])
    left, right = b.op.Split(x.swapaxes(0, 1), [6, 6], axis=2, outputs=2)
    h = left * right
    centred = h - b.op.ReduceMean(h, [-1])
    y = centred / (b.op.ReduceMean(centred * centred, [-1]) + 1e-5).sqrt()
    fused, array = Fused([y, y.sum([0, 1])]), np.random.default_rng(0).standard_normal((5, 2, 12), "float32")
    assert fused.ops == ["onnxwright.native"]
    product = (array[..., :6] * array[..., 6:]).swapaxes(0, 1)
    expected = (product - product.mean(-1, keepdims=True)) / np.sqrt(product.var(-1, keepdims=True) + 1e-5)
    assert_allclose(fused(x=array)[0], expected, atol=1e-5)
    assert_allclose(fused(x=array)[1], expected.sum((0, 1)), atol=1e-5)


def test_branches_and_loop_bodies_are_fused_and_read_outer_values(b):
    x = b.input("x", "float32", ["N", 3])
    outer = x * 2 + 1
    with b.loop(3, carry=[x]) as loop:
        h = loop.carried[0]
        loop.yield_(choose(b, h[0, 0] > 0, lambda: (h - outer) * 0.5, lambda: h * h + outer))
    fused = Fused([loop.result() * outer - 1])
    assert not {"Add", "Sub", "Mul"} & set(fused.ops)
    h = array = np.float32([[1, 2, 3], [-1, 0, 0.5]])
    for _ in range(3):
        h = (h - (array * 2 + 1)) * 0.5 if h[0, 0] > 0 else h * h + (array * 2 + 1)
    assert_allclose(fused(x=array)[0], h * (array * 2 + 1) - 1, rtol=1e-6)


def test_sizes_that_may_broadcast_at_run_time_are_left_to_onnxruntime(b):
    x, y = b.input("x", "float32", ["N"]), b.input("y", "float32", ["M"])
    assert Fused([(x + y) * 2 + 1])(x=np.float32([1, 2]), y=np.float32([10]))[0].tolist() == [23, 25]


def test_a_kernel_refuses_a_tensor_of_another_shape_than_it_was_written_for(b):
    x, y = b.input("x", "float32", ["N"]), b.input("y", "float32", ["N"])
    with pytest.raises(RunError, match="does not have the shape"):
        Fused([x * y + 1])(x=np.ones(1000, "float32"), y=np.ones(2, "float32"))


def test_a_cheap_value_is_computed_again_instead_of_stored(b):
    x = b.input("x", "float32", ["N", 5, 8])
    centred = x - x.mean([0, 1])
    fused = Fused([(centred / (centred * centred).mean([0, 1]).sqrt()).relu()])
    assert [y.ndim for node in fused.session._nodes.values() for y in node.outputs].count(3) == 1
    array = np.random.default_rng(0).normal(3, size=(6, 5, 8)).astype(np.float32)
    assert_allclose(fused(x=array)[0], np.maximum((array - array.mean((0, 1))) / array.std((0, 1)), 0), atol=1e-5)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("axis", [1, -2, 3])
def test_a_kernel_writes_the_pieces_of_a_concat(b, axis, threads):
    x = b.input("x", "float32", ["N", 1, 3, 400])
    double = x * 2
    centred = double - double.mean(-1, keepdims=True)
    values = [b.op.Concat(double, x, centred, double, axis=axis), double, b.op.Concat(x > 0, x < 1, axis=axis)]
    fused = Fused(values, threads)
    assert set(fused.ops) == {"onnxwright.native"}
    for rows in (37, 1, 0):
        a = np.random.default_rng(0).standard_normal((rows, 1, 3, 400), "float32")
        joined, doubled, masks = fused(x=a)
        expected = np.concatenate([2 * a, a, 2 * (a - a.mean(-1, keepdims=True)), 2 * a], axis)
        assert_allclose(joined, expected, atol=1e-6, strict=True)
        assert_array_equal(doubled, 2 * a)
        assert_array_equal(masks, np.concatenate([a > 0, a < 1], axis), strict=True)


def test_concats_that_stay_with_onnxruntime(b):
    x, a = b.input("x", "float32", ["N", 2048]), np.arange(3 * 2048, dtype="float32").reshape(3, -1)
    joined = b.op.Concat(-x, x * 2, axis=1)
    values = [b.op.Concat(-x, x * 2, axis=0), b.op.Concat(-x, x[:, 1:] * 2, axis=1), joined * joined + 1]
    expected = [np.vstack([-a, 2 * a]), np.hstack([-a, 2 * a[:, 1:]]), np.hstack([-a, 2 * a]) ** 2 + 1]
    for found, wanted in zip(Fused(values)(x=a), expected, strict=True):
        assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    "shape", [("N", 3, 2, 4), ("N", 1, 3, 8, 1), ("N", 24), ("N", 6, 4), ("N", 2, 12), (3, "N", 8)]
)
def test_a_reshape_of_a_slice(b, shape):
    x, a = b.input("x", "float32", ["N", 3, 20]), np.arange(300, dtype="float32").reshape(5, 3, 20)
    part = x[..., 4:12].reshape([x.shape[0] if size == "N" else size for size in shape])
    fused = Fused([part * 2 + 1])
    assert_array_equal(fused(x=a)[0], a[..., 4:12].reshape([5 if size == "N" else size for size in shape]) * 2 + 1)
    assert ("Slice" not in fused.ops) == (shape[1] == 3 or shape[1] == 1)


def test_a_reshape_that_splits_a_symbolic_size(b):
    x, a = b.input("x", "float32", ["N", 8]), np.arange(24, dtype="float32").reshape(3, 8)
    twice = b.op.Concat(x, x, axis=0).reshape(x.shape[0], 2, 8)
    assert_array_equal(Fused([twice * 2 + 1])(x=a)[0], np.vstack([a, a]).reshape(3, 2, 8) * 2 + 1)
