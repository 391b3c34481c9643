"""The methods that values take from PyTorch, and the builder's tensors from a shape."""

import numpy as np
import pytest
from helpers import sample
from numpy.testing import assert_allclose

from builder import Builder, BuildError, RunError
from builder._passes.driver import run_pass


def test_the_methods_and_the_filled_tensors(b):
    x, a = b.input("x", "float32", ["N", 5]), sample(3, 5, dtype="float32") * 30
    order = np.argsort(a)
    pairs = [
        (x.silu(), a / (1 + np.exp(-a))),
        (x.leaky_relu(0.2), np.where(a > 0, a, a / 5)),
        (x.elu(2), np.where(a > 0, a, 2 * np.expm1(a))),
        (x.log_sigmoid(), -np.logaddexp(0, -a)),
        ((x * 99).logsumexp(1), np.logaddexp.reduce(a * 99, 1)),
        (x.masked_fill(x[0] > 0, -np.inf), np.where(a[0] > 0, -np.inf, a)),
        (b.grad(x * x.detach(), x)[0], a),
        *zip(x.topk(2), [np.sort(a)[:, :-3:-1], order[:, :-3:-1]], strict=True),
        (x.topk(x.shape[0], largest=False)[1], order[:, :3]),
        *zip(x.split(2, 1), np.split(a, [2, 4], 1), strict=True),
        *zip(x.split([1, x.shape[0] - 1]), np.split(a, [1]), strict=True),
        *zip(x.chunk(2), np.split(a, [2]), strict=True),
        (x[:, :1].expand(2, -1, 4).mT, np.broadcast_to(a[:, 0], (2, 4, 3))),
        (b.zeros(x.shape), 0 * a),
        (b.ones(["N", 2], "int8"), np.ones((3, 2), "int8")),
        (b.full(x.length(0), x[0, 0]), np.full(3, a[0, 0])),
        (b.arange(1, x.shape[0]), np.arange(1, 3)),
        (b.arange(0, 1, 0.3), np.arange(0, 1, 0.3, "float32")),
        (b.eye(x.shape[0], 4, -1), np.eye(3, 4, -1, "float32")),
    ]
    for found, (value, expected) in zip(b.run([value for value, _ in pairs], {"x": a}), pairs, strict=True):
        assert_allclose(found, expected, rtol=1e-5, strict=True, err_msg=repr(value))


def test_logsumexp_and_topk_of_special_numbers(b):
    a = np.float32([[-np.inf, -np.inf], [1, np.inf], [np.inf, np.inf], [np.nan, 1], [1, np.nan], [-np.inf, 2]])
    x = b.input("x", "float32", ["N", "M"])
    assert_allclose(b.run(x.logsumexp(1), {"x": a}), [-np.inf, np.inf, np.inf, np.nan, np.nan, 2])
    assert_allclose(b.run(x.logsumexp(), {"x": a[:1]}), -np.inf)
    assert_allclose(b.run(x.logsumexp(1), {"x": a[:1, :0]}), [-np.inf])
    assert b.run(x.topk(1)[1], {"x": a}).ravel().tolist() == [0, 1, 0, 0, 1, 1]


def test_random_numbers_differ_by_call_and_by_run(b):
    draws = [b.rand(20_000, "float16"), b.randn(20_000), b.randn(20_000)]
    (uniform, first, second), again = b.run(draws), b.run(draws)
    assert 0 <= uniform.min() <= uniform.max() < 1
    moments = [uniform.mean(dtype=float), first.mean(), first.std(), (first * second).mean(), (first * again[1]).mean()]
    assert_allclose(moments, [0.5, 0, 1, 0, 0], atol=0.03)


def test_what_has_no_fixed_meaning_is_refused(b):
    x = b.input("x", "float32", ["N", 4])
    for call, message in [
        (lambda: x.split(2), "list of sizes"),
        (lambda: x.expand(-1, 1), "cannot be broadcast"),
        (lambda: b.zeros(-1), "not a size"),
        (lambda: b.rand(2, "int64"), "are floats"),
    ]:
        with pytest.raises(BuildError, match=message):
            call()
    with pytest.raises(RunError):
        b.run(x.expand(1, 4), {"x": np.ones((3, 4))})


def test_each_value_has_a_builder(b):
    y = b.input("x", "float32", [2]).relu()
    imported = Builder.from_onnx(b.to_onnx({"y": y}))
    assert (y.builder, imported.outputs["y"].builder) == (b, imported)
    (copy,) = run_pass(y._graph, [y], []).outputs
    assert (copy + copy.builder.ones(2)).builder is copy.builder is not b
    with pytest.raises(BuildError, match="private copy"):
        copy.builder.param("lost", 1.0)
