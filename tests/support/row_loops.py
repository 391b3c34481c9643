"""The judge of vmap: a Python loop over the rows."""

import numpy as np
from helpers import assert_shape_fits, op_types, run_model, sample
from numpy.testing import assert_allclose

from builder import Builder


def check_vmap(fn, *arrays, in_axes=0, loops=0, gradients=True, symbolic=False, opset=21, empty=True):
    """Compares `b.vmap` of `fn(b, ...)` with a call for each row: in values, gradients, the export and for no rows.

    `loops` is the number of Loops in the export. With `symbolic`, every axis has a name.
    """
    b, arrays = Builder(opset), [np.asarray(array) for array in arrays]
    axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(arrays)
    feeds, xs = {f"x{at}": array for at, array in enumerate(arrays)}, []
    for (name, array), axis in zip(feeds.items(), axes, strict=True):
        shape = ["N" if at == axis else f"S{size}" if symbolic else size for at, size in enumerate(array.shape)]
        xs.append(b.input(name, array.dtype, shape))
    count = next(len(array) for array, axis in zip(arrays, axes, strict=True) if axis == 0)

    def results(*row):
        found = fn(b, *row)
        return list(found) if isinstance(found, list | tuple) else [found]

    mapped = b.vmap(results, axes)(*xs)
    rows = [results(*(x if axis is None else x[i] for x, axis in zip(xs, axes, strict=True))) for i in range(count)]
    looped = [b.op.Concat(*(y.unsqueeze(0) for y in column), axis=0) for column in zip(*rows, strict=True)]
    found, expected = np.split(np.array([*b.run([*mapped, *looped], feeds), None], object)[:-1], 2)
    model = b.to_onnx({f"y{at}": y for at, y in enumerate(mapped)}, opset=min(opset, 28))
    assert loops is None or op_types(model).count("Loop") == loops
    for y, own, exported, right in zip(mapped, found, run_model(model, feeds).values(), expected, strict=True):
        assert_shape_fits(y, own)
        assert_close(own, right)
        assert_close(exported, right)

    slopes, floats = [], [x for x in (*xs, *b.params.values()) if x.dtype.kind == "f"]
    if gradients and floats and any(y.dtype.kind == "f" for y in mapped):
        slopes, right = (b.grad(weighted_sum(ys, expected), floats) for ys in (mapped, looped))
        both = b.run([*slopes, *right], feeds)
        for own, other in zip(both, both[len(slopes) :], strict=False):
            assert np.isfinite(other).all()
            assert_close(own, other)
    if empty:
        none = {
            name: array if axis is None else array[:0] for (name, array), axis in zip(feeds.items(), axes, strict=True)
        }
        assert [y.shape for y in b.run(mapped, none)] == [(0, *y.shape[1:]) for y in expected]
    return found


def weighted_sum(ys, arrays):
    pairs = [(y, array) for y, array in zip(ys, arrays, strict=True) if y.dtype.kind == "f"]
    return sum((y * sample(*array.shape, dtype=array.dtype)).sum().astype("float64") for y, array in pairs)


def assert_close(found, expected):
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected, strict=True)
        return
    tolerance = {2: 1e-2, 4: 1e-4, 8: 1e-9}[expected.itemsize]
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    assert_allclose(found, expected, rtol=tolerance, atol=tolerance * scale, strict=True)
