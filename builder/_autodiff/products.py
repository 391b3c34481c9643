"""Finds the matrix products in a cotangent. Their sum over a loop's iterations is one product of stacked factors."""

from attrs import frozen

from builder._ir.array import core
from builder._ir.node import Frame, Node
from builder._ir.value import Value


@frozen(eq=False)
class Product:
    """The matrix `scale * left.T @ right`."""

    left: Value
    right: Value
    scale: float = 1.0

    def summed(self, lefts: Value, rights: Value) -> Value:
        """The sum of this product over all iterations, given the stacks of its factors."""
        return core.op("Gemm", lefts.flatten(-1), rights.flatten(-1), transA=1, alpha=self.scale)


def as_products(g: Value, frame: Frame) -> list[Product]:
    """The products whose sum `frame` computes as the matrix `g`. There are none if `g` is anything else."""
    if len(core.fixed_shape(g) or ()) != 2:
        return []
    products, pending, seen = [], [(g, False)], set[Value]()
    while pending:
        term, transposed = pending.pop()
        node = _maker(term, frame)
        if node is None or term in seen:
            return []
        seen.add(term)
        if node.op in ("Identity", "Add") and all(core.same_shape(x, term) for x in node.operands):
            pending += [(x, transposed) for x in node.operands]
        elif _is_transpose(node):
            pending.append((node.x, not transposed))
        elif product := _product(node):
            products.append(Product(product.right, product.left, product.scale) if transposed else product)
        else:
            return []
    return products


def _maker(value: Value, frame: Frame) -> Node | None:
    node = value._node
    return node if node and node.frame is frame and not (node.stops_gradient or node.custom_gradient) else None


def _is_transpose(node: Node) -> bool:
    return node.op == "Transpose" and len(node.x.shape or ()) == 2 and list(node.attr("perm") or (1, 0)) == [1, 0]


def _product(node: Node) -> Product | None:
    if node.op not in ("Gemm", "MatMul") or [len(x.shape or ()) for x in node.operands] != [2, 2]:
        return None
    left, right = node.operands
    if node.op == "Gemm":
        return Product(left, right, node.attr("alpha")) if node.attr("transA") and not node.attr("transB") else None
    transpose = _maker(left, node.frame)
    return Product(transpose.x, right) if transpose and _is_transpose(transpose) else None
