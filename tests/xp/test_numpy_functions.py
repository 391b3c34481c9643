"""NumPy's own functions and einops, on values."""

import operator

import numpy as np
import pytest
from array_cases import Program
from einops import array_api as einops
from helpers import choose, sample
from numpy.testing import assert_allclose, assert_array_equal

from builder import Builder, BuildError, FeedError, Value
from builder.xp._numpy import functions, ufuncs
from verify import VerifyError

CALLS = [
    f"np.{call.strip()}"
    for line in """
    all(x > 0, 1); any(x > 0, (0, 1), None, True); append(x, v); append(x, x, 1); argmax(x, 1); argmin(x)
    argsort(x, None); argsort(x, 0, "stable"); argwhere(m > 0); array_split(x, 3, 2); array_split(x, [1, -1], axis=1)
    astype(x, "float32"); atleast_1d(x.sum()); atleast_2d(v, m); average(x, 2, v * v); average(x, weights=x * x)
    broadcast_arrays(x, v); broadcast_to(v, (2, v.shape[0])); clip(x, -0.2, 0.3); clip(x, None, v)
    clip(x, a_min=0, a_max=None); column_stack([v, m.T]); concatenate([x, x], 1); concatenate((v, np.ones(2)))
    concatenate(m); copy(x); count_nonzero(x > 0, 0); cross(m.T, m.T[::-1]); cumprod(x, 1); cumsum(x)
    cumsum(x, 0, "float32"); diag(v, -1); diag(m, 1); diagonal(x, 1, 2, 1); diff(x, 2, 1); diff(v, prepend=0)
    dot(x, m.T); dot(m, x.mT); dot(v, v); dot(x, 2); einsum("ij,kj", m, m, optimize=True); einsum("ii->i", m @ m.T)
    expand_dims(x, (1, 2)); flatnonzero(x > 0); flip(x, 0); fliplr(x); flipud(x); full_like(x, 2, int)
    hstack([v, 1.5, v]); hstack([m, m]); imag(x); inner(x, m); isclose(x, v, 0, 0.3); isin(x, x[0], invert=True)
    linspace(v, 2 * v, 3, axis=1); linspace(v[0], 1); matrix_transpose(x); max(x, 1); amax(x); mean(x, 1, "float32")
    median(x); median(x, 1, keepdims=True); median(x, (0, 2)); meshgrid(v, m[:, 0], indexing="ij")
    min(x, 0, keepdims=True); moveaxis(x, 0, -1); nan_to_num(np.log(x) / (x < 0.5).astype(float), nan=2)
    nanmean(np.log(x), (0, 2)); nansum(np.log(x)); nonzero(x > 0); ones_like(x, bool); outer(m, v)
    pad(m, ((1, 2), (0, 3)), "edge"); pad(v, 2, constant_values=7); prod(x, 0); ptp(x, 1); ravel(x); real(x)
    repeat(m, [2, 0, 1], 0); reshape(x, (-1, 2)); roll(x, -1, 1); round(x, 1); around(x * 100, -1)
    searchsorted(np.sort(v), m, "right"); sort(x, 1); sort(x, None); split(x, 2, 2); split(x, [1], 1)
    squeeze(x[:, None], 1); stack([v, v], 1); std(x, 1, ddof=1); sum(x, 1); sum(a=x, axis=0); swapaxes(x, 0, 2)
    take(x, [5, -1]); take(x, [[0, 2]], 1); take_along_axis(x, np.argsort(x, 1), 1); tensordot(x, m, 2); tile(m, 2)
    trace(x, 1); transpose(x); transpose(m, (0, 1)); tril(m, -1); triu(m, 1)
    unique(np.log(np.round(x)), True, True, True); unique(np.round(x)); var(x, (0, 1), None, None, 1, True)
    vstack([v, m]); where(x > 0, x, 0); where(m > 0); zeros_like(x); linalg.norm(x); linalg.norm(x, 1, 2)
    linalg.norm(m, "nuc"); linalg.norm(x, np.inf, (2, 0), True); linalg.inv(m @ m.T); linalg.svd(m, compute_uv=False)
    linalg.eigvalsh(m[:, :3], "U"); linalg.vector_norm(x, axis=1); linalg.pinv(m, 0.5); add.reduce(x)
    add.reduce(x, None); maximum.reduce(x, 1, keepdims=True); logaddexp.reduce(x, 2); add.accumulate(x)
    multiply.accumulate(x, 1); subtract.outer(m, v); logical_or.reduce(x > 0, 1); add(x, 1, dtype="float32"); sin(x)
    arcsin(x); arctan2(x, v); absolute(x); power(2, x); maximum(x, 0); cbrt(x); divmod(x, 0.3); exp2(x); fabs(x)
    fmax(np.log(x), v); fmin(v, np.log(x)); fmod(x, 0.3); rint(x * 3); deg2rad(x); degrees(x); invert(x > 0)
    vecdot(x, v)
    """.strip().splitlines()
    for call in line.split(";")
]


def test_numpy_gives_the_same_for_values_as_for_arrays():
    feeds = {"x": sample(2, 3, 4), "m": sample(3, 4, seed=1), "v": sample(4, seed=2)}
    Program(CALLS, "float64", {"x": ["A", "B", "C"], "m": [3, "C"], "v": ["C"]}).check(feeds, 1e-6, 1e-7)


def test_numpy_reads_shapes_and_dtypes(b):
    x = b.input("x", "float32", ["N", 3])
    assert (np.shape(x), np.ndim(x), np.size(x), np.size(x, 1)) == (("N", 3), 2, "3*N", 3)
    assert np.result_type(x, 1.0) == "float32"


def test_the_tables_name_only_what_numpy_has():
    assert None not in functions._FUNCTIONS
    assert all(isinstance(ufunc, np.ufunc) for ufunc in ufuncs._CALLS)


@pytest.mark.parametrize("name", "add sub mul truediv floordiv mod pow matmul lt le gt ge eq ne".split())  # noqa: SIM905
def test_an_array_or_a_numpy_number_on_the_left(b, name):
    apply, x, data = getattr(operator, name), b.input("x", "float32", [2]), np.float32([0.5, 2])
    for left in [np.float32([3, 2]), *([] if name == "matmul" else [np.float64(2), np.int64(2)])]:
        assert_allclose(b.run(apply(left, x), {"x": data}), apply(left, data), rtol=1e-6)
    with pytest.raises(VerifyError, match="astype"):
        apply(np.float64([3, 2]), x)


def test_an_array_cannot_be_updated_by_a_value(b):
    array = np.ones(2, "float32")
    with pytest.raises(TypeError, match=r"write `a = a \+ x`"):
        array += b.input("x", "float32", [2])
    assert array.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "named"),
    [
        ("np.histogram(x)", "np.histogram is not"),
        ("np.fft.fft(x)", "np.fft.fft is not"),
        ("np.linalg.eig(x)", "np.linalg.eig is not"),
        ("np.gcd(x, x)", "np.gcd is not"),
        ("np.subtract.reduce(x)", "np.subtract.reduce is not"),
        ("np.sum(x, where=x > 0)", "`where=`"),
        ("np.max(x, 0, None, False, 3.0)", "`initial=`"),
        ("np.sin(x, where=False)", "`where=`"),
        ("np.reshape(x, -1, order='F')", "`order=`"),
        ("np.take(x, [9], mode='clip')", "`mode=`"),
        ("np.unique(x, axis=0)", "`axis=`"),
        ("np.pad(x, 1, 'reflect', reflect_type='odd')", "`reflect_type=`"),
        ("np.pad(x, 1, 'median')", "`mode='median'`"),
        ("np.zeros_like(x, shape=(3,))", "`shape=`"),
    ],
)
def test_what_cannot_be_honoured_is_named(b, call, named):
    with pytest.raises(TypeError, match=named):
        eval(call, {"np": np, "x": b.input("x", "float32", [2, 2])})


def test_unequal_parts_are_refused(b):
    x = b.input("x", "float32", ["N", 3])
    with pytest.raises(BuildError, match="equal parts"):
        np.split(x, 2, axis=1)
    with pytest.raises(FeedError, match="equal parts"):
        b.run(np.split(x, 2), {"x": np.ones((3, 3))})


def rearrangements(x):
    packed, shapes = einops.pack([x, x[:, 0]], "n * d")
    return [
        einops.rearrange(x, "n t (h d) -> (n h) t d", h=2),
        einops.rearrange(x, "n (t p) d -> n t (p d)", p=2),
        einops.rearrange([x, x], "k n t d -> (k t) n d"),
        einops.reduce(x, "n (t 2) d -> d (n t)", "max"),
        einops.repeat(x[0, 0], "d -> n (d 2)", n=x.shape[0]),
        packed,
        *einops.unpack(packed, shapes, "n * d"),
    ]


def test_einops_never_mixes_up_the_sizes_that_it_caches():
    """Equal names stand for the sizes of two builders, of two inputs, and of a value in a closed branch."""
    data = sample(3, 4, 6)
    for b in (Builder(), Builder()):
        x = b.input("x", "float64", ["N", "T", 6])
        choose(b, x.sum() > 0, lambda x=x: rearrangements(x * 2)[1], lambda x=x: rearrangements(x * 3)[1])
        found = b.run(rearrangements(x), {"x": data})
        for ours, theirs in zip(found, rearrangements(data), strict=True):
            assert_array_equal(ours, theirs, strict=True)
    heads = rearrangements(b.input("other", "float64", ["N", "T", 6]))[0]
    assert isinstance(heads, Value)
    assert heads.shape == ("2*N", "T", 3)
    assert_array_equal(b.run(heads, {"other": data}), found[0])
