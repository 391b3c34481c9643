"""Recognizes the products of a dense layer: many rows by a weight, and many rows summed to a weight's gradient."""

from attrs import frozen

from builder._cpu.peepholes import swaps_last_axes
from builder._ir.array import core
from builder._ir.node import Node
from builder._ir.value import Value
from verify._exports import FLOAT32


@frozen(eq=False)
class Product:
    """The operands as they are stored, and whether each is transposed. Only a weight's gradient transposes `a`."""

    a: Value
    b: Value
    transposes_a: bool
    transposes_b: bool
    bias: Value | None
    sizes: tuple[int, int]  # of the weight or the gradient


def as_product(node: Node) -> Product | None:
    if node.op not in ("Gemm", "MatMul") or node.y.dtype != FLOAT32 or node.failure_message:
        return None
    (a, transposes_a), (b, transposes_b) = _stored(node, 0, "transA"), _stored(node, 1, "transB")
    left, right, bias = a._type.shape or (), b._type.shape or (), node.input(2)
    if len(left) < 2 or len(right) != 2 or node.attrs.get("alpha", 1) != 1 or node.attrs.get("beta", 1) != 1:
        return None
    depth, (inner, width) = left[-1], right[:: -1 if transposes_b else 1]
    if not (isinstance(depth, int) and isinstance(width, int) and depth and width):
        return None
    if transposes_a:
        fits = left == (inner, depth) and not transposes_b and bias is None
    else:
        fits = inner == depth and (bias is None or bias._type.shape == (width,))
    fits = fits and node.y._type.shape == ((depth, width) if transposes_a else (*left[:-1], width))
    return Product(a, b, transposes_a, transposes_b, bias, (depth, width)) if fits else None


def _stored(product: Node, index: int, flag: str) -> tuple[Value, bool]:
    x, transposed = product.operands[index], bool(product.attrs.get(flag))
    node = core.behind_identities(x)._node
    if node and node.op == "Transpose" and swaps_last_axes(node) and node.x.ndim == 2:
        return node.x, not transposed
    return x, transposed
