"""Calls of the array functions. Each is Python that runs with `xp` as NumPy and as ours, on arrays and on values."""

import numpy as np

import builder.xp
from builder import Builder


def _calls(form, names):
    return [form.format(name) for name in names.split()]


def _lines(text):
    return [call.strip() for line in text.strip().splitlines() for call in line.split(";")]


# x and y have three axes and one shape, and v is a vector along the last.
FLOAT_UNARY = _calls(
    "xp.{}(x)",
    """acos asin asinh atan atanh cos cosh exp expm1 log1p reciprocal sin sinh tan tanh signbit""",
)
POSITIVE = _calls("xp.{}(abs(x))", "log log2 log10 sqrt") + ["xp.acosh(abs(x) + 1)", "xp.pow(abs(x), y)"]  # noqa: RUF005
FLOAT_BINARY = _calls("xp.{}(x, y)", "atan2 copysign divide hypot logaddexp nextafter")
ELEMENTWISE = [
    *_calls("xp.{}(x)", "abs ceil conj floor imag isfinite isinf isnan negative positive real round sign square trunc"),
    *_calls("xp.{}(x, y)", "add subtract multiply maximum minimum equal not_equal less less_equal greater"),
    *_calls("xp.{}(x, v)", "greater_equal logical_and logical_or logical_xor"),
    *_lines("xp.logical_not(x); xp.where(x > y, x, v); xp.clip(x, min=v); xp.clip(x, 0, 1); xp.clip(x, y, v)"),
]
DIVISIONS = _calls("xp.{}(x, xp.where(y == 0, 3, y))", "floor_divide remainder")
INTEGER = [
    *_calls("xp.bitwise_{}(x, y)", "and or xor"),
    *_calls("xp.bitwise_{}_shift(x, y % 70)", "left right"),
    *_lines("xp.bitwise_invert(x); xp.pow(x, y % 5); xp.pow(x, 3)"),
]
MOVES = _lines("""
    xp.reshape(x, (x.shape[0] * x.shape[1], x.shape[2])); xp.broadcast_to(v, x.shape); xp.broadcast_arrays(v, x[:, :1])
    xp.concat([x, y], axis=1); xp.concat([x, v], axis=None); xp.stack([x, y], axis=-2); xp.unstack(xp.stack([x, y]))
    xp.expand_dims(x, axis=(0, -1)); xp.squeeze(x[None], axis=0); xp.permute_dims(x, (2, 0, -2)); xp.matrix_transpose(x)
    xp.moveaxis(x, (0, 1), (-1, 0)); xp.flip(x); xp.flip(x, axis=1); xp.roll(x, 5); xp.roll(x, (1, -2), axis=(0, 2))
    xp.tile(v, (2, 2)); xp.tile(x, (2,)); xp.repeat(x, 2, axis=1); xp.repeat(x, 2); xp.tril(x, k=1); xp.triu(x)
    xp.repeat(x, xp.argsort(v, stable=True) % 3, axis=2); xp.take(x, xp.argsort(v, stable=True), axis=2)
    xp.take_along_axis(x, xp.argsort(v, stable=True)[None, None], axis=2); xp.meshgrid(v, v[1:], v)
    xp.pad(x, ((0, 1), (2, 0), (1, 1))); xp.pad(x, 1, constant_values=(1, 0)); xp.linalg.diagonal(x, offset=1)
    xp.linalg.diagonal(x, offset=-1); xp.zeros_like(x); xp.ones_like(x); xp.full_like(x, 1); xp.astype(x == y, xp.int8)
    xp.sort(x, axis=1); xp.argsort(x, axis=0, stable=True); xp.nonzero(x); xp.isin(x, v); xp.unique_counts(x)
    xp.searchsorted(xp.sort(v), x); xp.searchsorted(xp.sort(v), x, side="right"); xp.diff(x, axis=1, n=2)
    xp.diff(x, prepend=y); xp.all(x, axis=1); xp.any(x); xp.count_nonzero(x, axis=(0, 2), keepdims=True)
""")
SUMS = _lines("""
    xp.sum(x); xp.sum(x, axis=(0, 2), keepdims=True); xp.sum(x, axis=()); xp.cumulative_sum(v, include_initial=True)
    xp.cumulative_sum(x, axis=1); xp.cumulative_prod(x, axis=1); xp.cumulative_prod(v, include_initial=True)
    xp.matmul(x, y.mT); xp.matmul(x, v); xp.vecdot(x, v); xp.tensordot(x, y, axes=((0, 2), (0, 2)))
    xp.tensordot(v, x, axes=0); xp.einsum("bij,bkj->bki", x, y); xp.einsum("...j,j", x, v); xp.linalg.outer(v, v)
    xp.linalg.trace(x); xp.linalg.cross(xp.stack([x, y, x * y]), xp.stack([y, y, x]), axis=0)
""")
STATISTICS = _lines("""
    xp.prod(x, axis=1); xp.mean(x, axis=0); xp.var(x, axis=2); xp.std(x, axis=(0, 1)); xp.var(x, correction=1)
    xp.linalg.vector_norm(x); xp.linalg.vector_norm(x, axis=1, ord=1); xp.linalg.vector_norm(x, axis=(0, 2), ord=3)
    xp.linalg.vector_norm(x, axis=2, ord=0, keepdims=True); xp.linalg.matrix_norm(x, keepdims=True)
""")
# NumPy refuses these on an empty input.
EXTREMES = _lines("""
    xp.max(x, axis=1); xp.min(x); xp.argmax(x, axis=2); xp.argmin(x, keepdims=True); xp.unique_all(xp.round(x))
    xp.unique_inverse(x); xp.pad(x, ((0, 1), (5, 0), (1, 7)), "reflect"); xp.pad(x, (1, 5), "symmetric")
    xp.pad(v, 6, "wrap"); xp.pad(x, 2, "edge")
""")
EXTREME_NORMS = _lines("""
    xp.linalg.vector_norm(x, axis=0, ord=xp.inf); xp.linalg.vector_norm(x, ord=-xp.inf)
    xp.linalg.vector_norm(v, ord=-1)
    xp.linalg.matrix_norm(x, ord=1); xp.linalg.matrix_norm(x, ord=-xp.inf)
""")
CREATIONS = _lines("""
    xp.zeros(x.shape, dtype=x.dtype); xp.ones((x.shape[0], 2), dtype=xp.bool); xp.full(v.shape, 7)
    xp.arange(x.shape[0]); xp.arange(9, x.shape[1], -2); xp.arange(0.5, x.shape[2], 0.75, dtype=xp.float64)
    xp.eye(x.shape[0], x.shape[1], k=1, dtype=x.dtype); xp.linspace(-1, 2, x.shape[2], dtype=xp.float64)
    xp.linspace(0, 1, x.shape[0], dtype=xp.float64, endpoint=False); xp.asarray([x.shape[0], 4])
    xp.zeros(xp.broadcast_shapes(v.shape, (x.shape[0], 1)), dtype=x.dtype)
""")


def results(call, xp, operands):
    """The results of a call, as a list."""
    found = eval(call, {"xp": xp, "np": np, **operands})
    return list(found) if isinstance(found, list | tuple) else [found]


class Program:
    """Many calls in one graph, and so in one session."""

    def __init__(self, calls, dtype, shapes, opset=21):
        self.b = Builder(opset)
        self.inputs = {name: self.b.input(name, dtype, shape) for name, shape in shapes.items()}
        self.values = {call: results(call, builder.xp, self.inputs) for call in calls}
        self.outputs = {f"{call}#{n}": y for call, ys in self.values.items() for n, y in enumerate(ys)}

    def check(self, feeds, rtol=0.0, atol=0.0, found=None, skip=()):
        """Compares each call with NumPy, in dtype, shape and elements."""
        found, faults = found or self.b.run(self.outputs, feeds), []
        for call, values in self.values.items():
            if call in skip:
                continue
            with np.errstate(all="ignore"):
                expected = results(call, np, feeds)
            assert len(expected) == len(values), call
            for n, (value, theirs) in enumerate(zip(values, map(np.asarray, expected), strict=True)):
                ours = found[f"{call}#{n}"]
                declared = [a if isinstance(a, int) else b for a, b in zip(value.shape, ours.shape, strict=True)]
                assert (value.dtype, ours.dtype) == (theirs.dtype, theirs.dtype), call
                assert ours.shape == tuple(declared) == theirs.shape, call
                if (wrong := ~_close(ours, theirs, rtol, atol)).any():
                    faults.append(
                        f"{call} gives {ours[wrong][:5]}, not {theirs[wrong][:5]}, at {np.argwhere(wrong)[0]}"
                    )
        assert not faults, "\n".join(faults)


def _close(ours, theirs, rtol, atol):
    if theirs.dtype.kind != "f":
        return ours == theirs
    with np.errstate(all="ignore"):
        return np.isclose(ours.astype(float), theirs.astype(float), rtol, atol, equal_nan=True)
