"""The factorizations, against NumPy and finite differences."""

import numpy as np
import pytest
from array_cases import Program
from helpers import check_derivatives, run_model, sample
from numpy.testing import assert_allclose

from builder import BuildError, xp

GRAM = "(s @ s.mT + xp.eye(s.shape[1], dtype=s.dtype, device=s.device))"
# s is a stack of square matrices, and x one of any matrices with as many rows. Squares hide the sign of a vector.
SQUARE = [
    *(f"xp.linalg.{name}(s)" for name in ("inv", "det", "slogdet", "eigvalsh")),
    *(f"xp.linalg.matrix_power(s, {n})" for n in (-2, 0, 5)),
    "xp.linalg.solve(s, x)",
    "xp.linalg.solve(s, xp.sum(x, axis=(0, 2)))",
    "xp.linalg.eigh(s).eigenvectors ** 2",
    f"xp.linalg.cholesky({GRAM})",
    f"xp.linalg.cholesky({GRAM}, upper=True)",
]
ANY = [
    *(f"xp.linalg.{name}(x)" for name in ("qr", "svdvals", "pinv")),
    "xp.linalg.qr(x, mode='complete')",
    "[part ** 2 for part in xp.linalg.svd(x, full_matrices=False)]",
]
NORMS = ["xp.linalg.matrix_rank(x)", *(f"xp.linalg.matrix_norm(x, ord={ord!r})" for ord in ("nuc", 2, -2))]
SYMBOLIC = {"s": ["B", "M", "M"], "x": ["B", "M", "N"]}


def samples(batch, rows, columns, dtype="float64"):
    return {"s": sample(batch, rows, rows, dtype=dtype), "x": sample(batch, rows, columns, dtype=dtype, seed=1)}


@pytest.mark.slow
def test_symbolic_sizes():
    program = Program(SQUARE + ANY + NORMS, "float64", SYMBOLIC)
    for sizes in [(2, 3, 5), (1, 6, 2), (3, 1, 1), (2, 4, 4), (1, 30, 20)]:
        program.check(samples(*sizes), 1e-9, 1e-10)
    for sizes in [(0, 2, 3), (2, 0, 3), (2, 3, 0)]:
        program.check(samples(*sizes), 1e-9, 1e-10, skip=NORMS)


def test_fixed_sizes_in_an_old_export():
    feeds = samples(2, 4, 3, "float32")
    program = Program(SQUARE + ANY + NORMS, "float32", {name: array.shape for name, array in feeds.items()})
    program.check(feeds, 1e-3, 1e-4, found=run_model(program.b.to_onnx(program.outputs, 11), feeds))


@pytest.mark.parametrize("a", [np.zeros((3, 2)), np.eye(3), np.ones((3, 4)), 1e200 * np.diag([2.0, 0, 2])[:, ::-1]])
def test_equal_and_zero_singular_values(b, a):
    x = b.input("x", "float64", a.shape)
    u, s, vh, rank, inverse = b.run([*xp.linalg.svd(x), xp.linalg.matrix_rank(x), xp.linalg.pinv(x)], {"x": a})
    assert_allclose(u[:, : len(s)] * s @ vh[: len(s)], a, atol=1e-14 * a.max())
    assert_allclose(u.T @ u, np.eye(len(u)), atol=1e-14)
    assert_allclose(vh @ vh.T, np.eye(len(vh)), atol=1e-14)
    assert rank == np.linalg.matrix_rank(a)
    assert_allclose(inverse, np.linalg.pinv(a), atol=1e-14 * inverse.max())


def test_a_matrix_with_no_result_gives_nans_only_for_itself(b):
    x = b.constant([[[1, 2], [2, 4]], [[1, 0], [np.nan, 1]], [[2, 1], [1, 2]]], "float64")
    inverse, factor, values, sign, magnitude = b.run(
        [xp.linalg.inv(x), xp.linalg.cholesky(x - np.eye(2) / 2), xp.linalg.eigvalsh(x), *xp.linalg.slogdet(x)]
    )
    assert np.isnan(inverse).any((1, 2)).tolist() == np.isnan(factor).any((1, 2)).tolist() == [True, True, False]
    assert_allclose(values, [[0, 5], [np.nan, np.nan], [1, 3]], atol=1e-14)
    assert (sign[0], magnitude[0]) == (0, -np.inf)


@pytest.mark.parametrize(
    "call",
    [
        "xp.linalg.solve(s, x) * xp.linalg.det(s) * xp.linalg.slogdet(s).logabsdet",
        "xp.linalg.eigh(s).eigenvectors ** 2 * xp.linalg.eigvalsh(s)",
        f"xp.linalg.cholesky({GRAM})",
        pytest.param("xp.concat(xp.linalg.qr(x), axis=1)", marks=pytest.mark.slow),
        pytest.param("xp.linalg.pinv(x)", marks=pytest.mark.slow),
        pytest.param("xp.linalg.svd(x.mT).Vh ** 2", marks=pytest.mark.slow),
        pytest.param("xp.linalg.svd(x, full_matrices=False).U ** 2 * xp.linalg.svdvals(x)", marks=pytest.mark.slow),
    ],
)
def test_first_and_second_derivatives(call):
    program = Program([call], "float64", {"s": [1, "M", "M"], "x": [1, "M", 2]})
    check_derivatives(program.b, program.values[call][0], list(program.inputs.values()), samples(1, 3, 2))


def test_the_gradient_of_eigenvalues_that_are_equal(b):
    x = b.input("x", "float32", [3, 3])
    assert_allclose(b.run(b.grad(xp.linalg.matrix_norm(x, ord="nuc"), x)[0], {"x": np.eye(3)}), np.eye(3), atol=1e-6)
    values, vectors = xp.linalg.eigh(x)
    root = vectors * values.sqrt() @ vectors.mT
    for derivative in b.run([*b.grad(root, x), b.jvp(root, [x], [x + 1])], {"x": np.eye(3)}):
        assert np.isnan(derivative).any()  # the vectors have none there


def test_sizes_that_do_not_fit_are_refused(b):
    x = b.input("x", "float32", [2, 3])
    for call in (xp.linalg.inv, lambda x: xp.vecdot(x, x[:, :1]), lambda x: xp.tensordot(x[:, :1], x, axes=1)):
        with pytest.raises(BuildError, match="Give them the same size"):
            call(x)
