"""The names, dtypes and devices of the Array API standard."""

import subprocess
import sys

import numpy as np
import pytest

from builder import Builder, BuildError, nn, optim, xp

# All functions of the revision 2025.12.
STANDARD = """abs acos acosh add all any arange argmax argmin argsort asarray asin asinh astype atan atan2 atanh
bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor broadcast_arrays
broadcast_shapes broadcast_to can_cast ceil clip concat conj copysign cos cosh count_nonzero cumulative_prod
cumulative_sum diff divide empty empty_like equal exp expand_dims expm1 eye finfo flip floor floor_divide from_dlpack
full full_like greater greater_equal hypot iinfo imag isdtype isfinite isin isinf isnan less less_equal linspace log
log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor matmul matrix_transpose max maximum mean
meshgrid min minimum moveaxis multiply negative nextafter nonzero not_equal ones ones_like permute_dims positive pow
prod real reciprocal remainder repeat reshape result_type roll round searchsorted sign signbit sin sinh sort sqrt square
squeeze stack std subtract sum take take_along_axis tan tanh tensordot tile tril triu trunc unique_all unique_counts
unique_inverse unique_values unstack var vecdot where zeros zeros_like"""


def test_each_function_of_the_standard_is_there_with_a_docstring():
    assert set(STANDARD.split()) <= set(xp.__all__)
    assert all(getattr(xp, name).__doc__ for name in STANDARD.split())


def test_importing_builder_does_not_load_it():
    subprocess.run([sys.executable, "-c", "import sys, builder; assert 'builder.xp' not in sys.modules"], check=True)


def test_a_builder_is_the_device(b):
    x = b.input("x", "float32", ["N"])
    assert (x.__array_namespace__(api_version="2023.12"), x.device, x.to_device(b) is x) == (xp, b, True)
    assert b.run(xp.asarray([[1, 2.5]], device=b)).tolist() == [[1, 2.5]]
    assert b.run(xp.from_dlpack(np.int8([3]), device=b)).dtype == xp.int8
    assert b.run(xp.asarray([[x.sum(), 1], [2, x.shape[0]]]), {"x": [4, 5]}).tolist() == [[9, 1], [2, 2]]
    for call, message in [
        (lambda: xp.zeros(3), "device=b"),
        (lambda: xp.zeros_like(x, device="cpu"), "Give a builder"),
        (lambda: x.to_device(Builder()), "cannot leave"),
        (lambda: xp.add(x, Builder().ones(1)), "another builder"),
    ]:
        with pytest.raises(BuildError, match=message):
            call()


def test_a_module_gives_its_builder_to_new_tensors():
    class Positions(nn.Module):
        def forward(self, x):
            return x + xp.arange(x.shape[0], dtype=x.dtype)

    for size in (3, "T", None):
        b = Builder()
        assert b.run(Positions()(b.input("x", "float32", [size])), {"x": [1, 1, 1]}).tolist() == [1, 2, 3]


def test_promotion_stays_within_a_kind(b):
    small, large = b.ones(1, "int8"), b.ones(1, "uint16")
    assert xp.add(small, large).dtype == xp.result_type(small, xp.uint16, 1) == xp.int32
    assert xp.concat([b.ones(1), b.ones(1, "float64")]).dtype == xp.float64
    assert [xp.can_cast(xp.int8, to) for to in (xp.int16, xp.uint16, xp.float64)] == [True, False, False]
    before = list(b.values)
    with pytest.raises(BuildError, match=r'astype\("float32"\)'):
        xp.maximum(small, 0.5)
    assert list(b.values) == before


def test_inspection():
    info = xp.__array_namespace_info__()
    assert list(info.dtypes(kind=("real floating", "bool"))) == ["bool", "float32", "float64"]
    assert info.default_dtypes()["real floating"] == xp.float32
    assert (xp.finfo(xp.float32).eps, xp.finfo("bfloat16").bits, xp.iinfo(xp.uint8).max) == (2**-23, 16, 255)
    assert xp.isdtype("bfloat16", "real floating")
    assert not xp.isdtype(xp.bool, ("numeric", xp.int8))


@pytest.mark.parametrize(
    ("call", "error", "hint"),
    [
        ("x.sum(dim=1)", TypeError, "Write `axis=`"),
        ("x.softmax(dim=1)", TypeError, "Write `axis=`"),
        ("x.max(1, keepdim=True)", TypeError, "Write `keepdims=`"),
        ("x.var(unbiased=False)", TypeError, "Write `ddof=`"),
        ("xp.concat([x, x], dim=1)", TypeError, "Write `axis=`"),
        ("x.view(-1)", AttributeError, r"Use \.reshape"),
        ("x.permute(1, 0)", AttributeError, r"Use \.transpose"),
        ("x.flatten(start_dim=1)", TypeError, r"nn\.Flatten"),
        ("optim.Adam([x], lr=0.1)", TypeError, "params=weights"),
        ("xp.softmax", AttributeError, r"x\.softmax"),
        ("x.size(0)", TypeError, r"x\.shape\[axis\]"),
        ("b.op.relu(x)", AttributeError, r"Write b\.op\.Relu or x\.relu\(\)"),
        ("b.op.stack", AttributeError, r"Write xp\.stack"),
        ("b.randn(2, 3)", BuildError, "as one tuple"),
        ("xp.cat", AttributeError, r"Use xp\.concat"),
        ("xp.fft", AttributeError, "complex"),
        ("xp.linalg.eig", AttributeError, "complex"),
    ],
)
def test_habits_get_a_hint_of_one_line(b, call, error, hint):
    with pytest.raises(error, match=hint) as raised:
        eval(call, {"b": b, "xp": xp, "optim": optim, "x": b.input("x", "float32", ["N", 3])})
    assert "\n" not in str(raised.value)
