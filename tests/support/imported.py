"""What the tests of imported models share."""

from helpers import run_model, sample
from numpy.testing import assert_allclose

from builder import Builder

X = sample(4, 2, 3, dtype="float32")


def again(model, **options):
    b = Builder.from_onnx(model, **options)
    return b.to_onnx(b.outputs)


def assert_same_results(model, other, feeds):
    expected, found = run_model(model, feeds), run_model(other, feeds)
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert_allclose(found[name], array, rtol=1e-6, atol=1e-7, strict=True)
