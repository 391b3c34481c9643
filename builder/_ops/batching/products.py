"""Matrix products. Against a shared matrix, all rows go into one large product."""

import string

from builder._ir.array.core import op
from builder._ir.value import Value
from builder._ops.batching.registry import Call, Results, batching
from verify._exports import is_float


@batching("MatMul")
def _matmul(call: Call) -> Results:
    a, b, left, right = call[0], call[1], call.rank(0), call.rank(1)
    if call.maps_only(0) and right <= 2:
        made = None if b is call.node.inputs[1] else b._node  # a value from outside the function must stay read
        if left == 1 and right == 2 and made and made.op == "Transpose" and is_float(a.dtype):
            # As a linear layer does on a batch, so that neither the weight nor its gradient is transposed.
            return op("Gemm", a, made.x, transB=int(list(made.attr("perm") or [1, 0]) == [1, 0]))
        return a @ b
    if call.maps_only(1) and right == 1 and left <= 2:
        return b @ a.T
    # A vector is a row on the left and a column on the right.
    a, b = a.unsqueeze(-2) if left == 1 else a, b.unsqueeze(-1) if right == 1 else b
    rank = max(left, right, 2) + 1
    a, b = (x.unsqueeze(list(range(1, 1 + rank - x.ndim))) if i in call.mapped else x for i, x in enumerate((a, b)))
    return (a @ b).squeeze([axis for axis, own in ((-2, left), (-1, right)) if own == 1])


@batching("MatMulInteger", "QLinearMatMul")
def _quantized_matmul(call: Call) -> Results:
    weight, zero_point = (1 if call.node.op == "MatMulInteger" else 3), call.optional(2)
    whole = zero_point is None or zero_point.size == 1  # and not one for each row of the left matrix
    return call.emit(*call.inputs) if call.maps_only(0) and whole and call.rank(weight) == 2 <= call.rank() else None


@batching("Gemm")
def _gemm(call: Call) -> Results:
    node, has_bias = call.node, call.optional(2) is not None
    if call.rank() != 2:
        return None
    if call.maps_only(0) and not node.attr("transA") and (not has_bias or call.rank(2) < 2):
        return call.unmerged(call.emit(call.merged(0), *call.inputs[1:])[0])
    a, b = (call[i].swapaxes(-1, -2) if node.attr(name) else call[i] for i, name in enumerate(("transA", "transB")))
    product = _scaled(a @ b, node.attr("alpha"))
    if has_bias and node.attr("beta"):
        return product + _scaled(call.aligned(2, 2), node.attr("beta"))
    return product if call.mapped & {0, 1} else op("Expand", product, [call.count, 1, 1])


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor


@batching("Einsum")
def _einsum(call: Call) -> Results:
    terms, arrow, result = call.node.attr("equation").replace(" ", "").partition("->")
    unused = [letter for letter in string.ascii_lowercase if letter not in terms.lower()]
    if not unused:
        return None
    if not arrow:
        result = "..." * ("..." in terms) + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    operands = [unused[0] * (index in call.mapped) + term for index, term in enumerate(terms.split(","))]
    return call.emit(*call.inputs, equation=f"{','.join(operands)}->{unused[0]}{result}")
