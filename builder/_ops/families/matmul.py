"""Matrix products."""

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.broadcast import sum_to
from builder._ops.common import ranked
from builder._ops.decompositions import decomposition
from builder._ops.gradients import REMARKS, gradient
from builder._ops.versions import Rewritten, down_from, emit_at, known_rank, refuse_across
from verify._exports import Type

# Gradients


def _as_matrices(node: Node, g: Value) -> tuple[Value, Value, Value]:
    """A vector is a row on the left and a column on the right."""
    a, b = node.operands
    if b.ndim == 1:
        b, g = b.unsqueeze(1), g.unsqueeze(-1)
    if a.shape is not None and a.ndim == 1:
        a, g = a.unsqueeze(0), g.unsqueeze(-2)
    return a, b, g


def _rows(x: Value) -> Value:
    return x.flatten(-1)


def _check_ranks(node: Node) -> None:
    """Against one matrix or vector, every row of A is treated alike. Otherwise the ranks decide the meaning."""
    a, b = node.operands
    if ranked(b).ndim > 2:
        ranked(a)


REMARKS["MatMul"] = "It needs the rank of B, and that of A too if B has batch axes."


@gradient("MatMul")
def left_matrix(node: Node, g: Value) -> Value:
    _check_ranks(node)
    a, b, g = _as_matrices(node, g)
    result = g @ b.swapaxes(-1, -2)
    if a.shape is None:
        return result
    return _sum_batch(result, a).squeeze(0) if node.x.ndim == 1 else _sum_batch(result, a)


@gradient("MatMul", of=1)
def right_matrix(node: Node, g: Value) -> Value:
    _check_ranks(node)
    a, b, g = _as_matrices(node, g)
    if a.shape is None or (b.ndim == 2 and a.ndim > 2):
        a, g = _rows(a), _rows(g)  # one large product, instead of a sum of many
    result = _sum_batch(a.swapaxes(-1, -2) @ g, b)
    return result.squeeze(1) if node.operands[1].ndim == 1 else result


def _sum_batch(g: Value, like: Value) -> Value:
    """Only batch axes broadcast, so the last two sizes are those of `like`."""
    shape = (*(g._type.shape or ())[:-2], *(like._type.shape or ())[-2:])
    return sum_to(g if shape == g._type.shape else g._graph.assume(g, Type(g.dtype, shape)), like)


def _gemm(node: Node, a: Value, b: Value, transpose_a: int, transpose_b: int) -> Value:
    return op("Gemm", a, b, transA=transpose_a, transB=transpose_b, alpha=node.attr("alpha"))


def _takes_a_matrix(node: Node) -> bool:
    """From opset 29, A may have any rank."""
    return node.schema.version < 29 or (node.x.shape is not None and node.x.ndim == 2)


def _apply_trans_a(node: Node, a: Value) -> Value:
    return a.swapaxes(-1, -2) if node.attr("transA") and ranked(a).ndim > 1 else a


@gradient("Gemm")
def gemm_a(node: Node, g: Value) -> Value:
    b, transposed = node.operands[1], node.attr("transB")
    if node.attr("transA") and _takes_a_matrix(node):
        return _gemm(node, b, g, transposed, True)
    return _apply_trans_a(node, _gemm(node, g, b, False, not transposed))


@gradient("Gemm", of=1)
def gemm_b(node: Node, g: Value) -> Value:
    a, transposed = node.x, node.attr("transA")
    if not _takes_a_matrix(node):
        a, g, transposed = _rows(_apply_trans_a(node, a)), _rows(g), False
    return _gemm(node, g, a, True, transposed) if node.attr("transB") else _gemm(node, a, g, not transposed, False)


@gradient("Gemm", of=2)
def gemm_bias(node: Node, g: Value) -> Value:
    summed, beta = sum_to(g, node.operands[2]), node.attr("beta")
    return summed if beta == 1 else summed * beta


# Decompositions


REMARKS["GroupedMatMul"] = "Its gradient multiplies every row by every group."


@decomposition("GroupedMatMul")
def _grouped_matmul(node: Node) -> Value:
    """Multiplies every row by every group, since gathering a matrix for each row would take far more memory."""
    x, weights, chosen = (ranked(each, rank) for each, rank in zip(node.operands, (2, 3, 2), strict=False))
    products = x @ (weights.swapaxes(1, 2) if node.attr("transB") else weights)
    if (bias := node.input(3)) is not None:
        products = products + bias.unsqueeze(1)
    groups, rows, width = core.dims(products)
    places = chosen.astype("int64") * rows + core.arange(x._graph, rows).unsqueeze(1)
    return op("Gather", products.reshape(groups * rows, width), places)


# Versions


@down_from(29, "Gemm")
def multiply_any_rank(node: Node) -> Rewritten:
    """Before 29, A is a matrix."""
    a, b, *bias = node.operands
    if a.shape is not None and a.ndim == 2:
        return None
    a = a.swapaxes(-1, -2) if node.attr("transA") and known_rank(a) > 1 else a
    product = a @ (b.T if node.attr("transB") else b)
    terms = [(product, node.attr("alpha")), *((c, node.attr("beta")) for c in bias if node.attr("beta"))]
    first, *rest = (term if factor == 1 else term * factor for term, factor in terms)
    return [first + rest[0] if rest else first]


@down_from(11, "Gemm")
def give_a_bias(node: Node) -> Rewritten:
    return None if node.input(2) is not None else emit_at(10, node, [*node.inputs, [0.0]], beta=None)


refuse_across(7, "Gemm")
