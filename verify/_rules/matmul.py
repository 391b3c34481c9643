"""Matrix products, and other ops on matrices."""

from verify._catalogue import error, warning
from verify._rules.common import (
    OpCheck,
    Shapes,
    broadcast_shapes,
    check_broadcasts_to,
    check_rank,
    described,
    read_scalar,
    read_shape,
    same_shape,
)
from verify._site import Site
from verify._sizes import Shape, Size, differ, shapes_differ

_SECOND_FACTOR = {"MatMul": 1, "MatMulInteger": 1, "QLinearMatMul": 3}

error("matmul.rank", _SECOND_FACTOR, "Neither factor is a scalar.")
error("matmul.inner", [*_SECOND_FACTOR, "Gemm"], "The two axes that are summed over have the same size.")
error("matmul.batch", _SECOND_FACTOR, "The axes before the last two broadcast.")


def _matmul(site: Site) -> Shapes:
    second = _SECOND_FACTOR[site.op]
    a, b = site.shape(0), site.shape(second)
    if () in (a, b):
        problem = f"{site.name(0 if a == () else second)} is a scalar."
        site.fail("matmul.rank", problem, "Multiply by a scalar with Mul.")
    _check_quantization(site, b)
    if a is None or b is None:
        return [None]
    _check_inner(site, second, a[-1], b[max(len(b) - 2, 0)], "transpose one operand")
    batches = [(f"the batch axes of {site.name(0)}", a[:-2]), (f"those of {site.name(second)}", b[:-2])]
    return [broadcast_shapes(site, "matmul.batch", batches) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())]


_PER_COLUMN = {"MatMulInteger": [3], "QLinearMatMul": [4, 5]}

warning(
    "matmul.quantization",
    _PER_COLUMN,
    "A scale or zero point is one number. Those of the second factor may have one for each column.",
    since=10,
)


def _check_quantization(site: Site, b: Shape | None) -> None:
    for index in sorted({*range(1, len(site.inputs))} - {_SECOND_FACTOR[site.op]}):
        allowed: list[Shape | None] = [(), (1,)]
        if index in _PER_COLUMN[site.op]:
            allowed += [b and (*b[:-2], 1, b[-1]), b[-1:] if b and len(b) == 2 else b and ()]
        if all(shapes_differ(site.shape(index), shape) for shape in allowed):
            fix = "Give one number" + (", or one for each column." if len(allowed) > 2 else ".")
            site.warn("matmul.quantization", f"onnxruntime refuses {described(site, index)}.", fix)


def _check_inner(site: Site, second: int, inner_a: Size, inner_b: Size, fix: str) -> None:
    if differ(inner_a, inner_b):
        site.fail(
            "matmul.inner",
            f"{described(site, 0)} and {described(site, second)} are summed along axes of sizes "
            f"{inner_a} and {inner_b}.",
            f"Make the two sizes equal, or {fix}.",
        )


error("gemm.rank", ["Gemm"], "`B` is a matrix. So is `A` before opset 29, from which it has any rank but 0.")
error("gemm.bias", ["Gemm"], "`C` broadcasts to the product without widening it.")


def _gemm(site: Site) -> Shapes:
    a, b = site.shape(0), read_shape(site, "gemm.rank", 1, "K", "N")
    if site.opset < 29:
        if a and len(a) != 2:
            problem = f"A {list(a)} has rank {len(a)}, but opset {site.opset} takes only a matrix."
            site.fail("gemm.rank", problem, "Reshape A, or use MatMul, or opset 29 or later.")
        a = read_shape(site, "gemm.rank", 0, "M", "K")
    check_rank(site, "gemm.rank", 0, "[..., K]", 1)
    if a is None:
        return [None]
    *rows, inner_a = (*a[:-2], *a[:-3:-1]) if site.attr("transA") else a
    inner_b, columns = reversed(b) if site.attr("transB") else b
    _check_inner(site, 1, inner_a, inner_b, f"change transA={site.attr('transA')} or transB={site.attr('transB')}")
    result = (*rows, columns)
    check_broadcasts_to(site, "gemm.bias", 2, result, "the product")
    if site.opset < 7 and not site.attr("broadcast") and shapes_differ(site.shape(2), result):
        problem = f"{described(site, 2)} must have the product's shape {list(result)}."
        site.fail("broadcast.unavailable", problem, "Set broadcast=1, or use opset 7 or later.")
    return [result]


error("det.square", ["Det"], "`X` holds square matrices.", since=11)


def _det(site: Site) -> Shapes:
    check_rank(site, "det.square", 0, "[..., M, M]", 2)
    x = site.shape(0)
    if x and differ(*x[-2:]):
        site.fail("det.square", f"The matrices in X {list(x)} are not square.", "Make its last two sizes equal.")
    return [x and x[:-2]]


error("trilu.shapes", ["Trilu"], "`input` holds matrices, and `k` is a scalar.", since=14)


def _trilu(site: Site) -> Shapes:
    check_rank(site, "trilu.shapes", 0, "[..., rows, columns]", 2)
    read_scalar(site, "trilu.shapes", 1)
    return same_shape(site)


CHECKS: dict[str, OpCheck] = {**dict.fromkeys(_SECOND_FACTOR, _matmul), "Gemm": _gemm, "Det": _det, "Trilu": _trilu}
