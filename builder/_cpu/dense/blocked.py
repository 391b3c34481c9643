"""Runs a step's large products in blocks, and keeps their results so through elementwise ops.

So the wide tensors of a feed-forward layer are never reordered. Each result in blocks also gets a copy in rows, which
is dropped unless some other node reads it.
"""

from collections.abc import Sequence
from functools import cached_property

from attrs import evolve

from builder._cpu.dense.operands import Product, as_product
from builder._cpu.dense.products import Linear, from_blocks, gains, to_blocks, weight_gradient
from builder._cpu.layout import reduced_axes
from builder._ir.array import core
from builder._ir.copy import CopyHooks
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops import traits
from verify._exports import FLOAT32, product

_ELEMENTWISE = traits.UNARY | traits.BROADCASTING | {"Cast", "Not"}


class ProductsInBlocks(CopyHooks):
    """Replaces such products, and the elementwise nodes and column sums that read only their results."""

    def __init__(self) -> None:
        # The keys are values of the original graph.
        self._made: dict[Value, Value] = {}  # in blocks
        self._reordered: dict[Value, Value] = {}  # from rows
        self._linears: dict[Value, Linear] = {}  # that have one reader, whose op the kernel may take over

    @cached_property
    def _products(self) -> dict[Node, Product]:
        """Those that are faster in blocks. A weight counts as trained if some product gives a gradient of its sizes."""
        nodes = [node for node in self.copy.live.nodes if node.origin.op != "Conv"]  # tiles are read only in rows
        products = {node: found for node in nodes if (found := as_product(node))}
        trained = {frozenset(each.sizes) for each in products.values() if each.transposes_a}
        return {
            node: each
            for node, each in products.items()
            if gains(core.usual_count(each.a) // each.sizes[0], *each.sizes, frozenset(each.sizes) in trained)
        }

    def before_node(self, node: Node) -> Sequence[Value] | None:
        if found := self._products.get(node):
            return [self._gradient(found) if found.transposes_a else self._product(node.y, found)]
        if node.failure_message or node.opset < 7 or not any(x in self._made for x in node.operands):
            return None
        if node.op in traits.VIEWS:
            self._pass_on(node)
        elif node.op == "ReduceSum":
            return self._column_sums(node)
        elif node.op in _ELEMENTWISE:
            return self._epilogue(node) or self._elementwise(node)
        return None

    def _blocks(self, x: Value) -> Value:
        if x in self._made:
            return self._made[x]
        while (view := x._node) and view.op in traits.VIEWS and _keeps_rows(view):
            x = view.x
        if x not in self._reordered or not self.copy.graph.frame.sees(self._reordered[x]._frame):
            self._reordered[x] = to_blocks(self.copy[x])
        return self._reordered[x]

    def _result(self, y: Value, blocks: Value, like: Value) -> Value:
        """Records the blocks of `y`, and returns it in rows. `like` has the same sizes, but for the last."""
        self._made[y] = blocks
        return core.shaped_like(from_blocks(blocks).reshape(*core.dims(self.copy[like])[:-1], y.shape[-1]), y)

    def _linear(self, y: Value, linear: Linear, like: Value) -> Value:
        if self.copy.live.readers[y] == 1:
            self._linears[y] = linear
        return self._result(y, linear.blocks(), like)

    def _product(self, y: Value, found: Product) -> Value:
        bias = None if found.bias is None else self.copy[found.bias]
        return self._linear(y, Linear(self._blocks(found.a), self.copy[found.b], found.transposes_b, bias), found.a)

    def _gradient(self, found: Product) -> Value:
        """The wider operand is read in blocks. Of two equal ones that is the second, as a rule the cotangent."""
        a, b = found.a, found.b
        swapped = (found.sizes[0], a in self._made) > (found.sizes[1], b in self._made)
        narrow, wide = (b, a) if swapped else (a, b)
        return weight_gradient(self.copy[narrow], self._blocks(wide), swapped)

    def _pass_on(self, view: Node) -> None:
        if view.x in self._made and _keeps_rows(view):
            self._made[view.y] = self._made[view.x]
            if view.x in self._linears and self.copy.live.readers[view.y] == 1 and view.x._frame is view.frame:
                self._linears[view.y] = self._linears[view.x]

    def _epilogue(self, node: Node) -> Sequence[Value] | None:
        """Repeats the product that `node` reads, with the node as its bias or its activation."""
        for x, other in zip(node.operands, node.operands[::-1], strict=True):
            linear = self._linears.get(x)
            if linear is None or linear.relu or x._frame is not node.frame:
                continue
            if node.op == "Relu":
                return [self._linear(node.y, evolve(linear, relu=True), x)]
            if node.op == "Add" and linear.bias is None and other._type.shape == x.shape[-1:]:
                return [self._linear(node.y, evolve(linear, bias=self.copy[other]), x)]
        return None

    def _elementwise(self, node: Node) -> Sequence[Value] | None:
        if not all(x.shape == () or (x in self._made and core.same_shape(x, node.y)) for x in node.operands):
            return None
        inputs = [None if x is None else self._made[x] if x in self._made else self.copy[x] for x in node.inputs]
        like = next(x for x in node.operands if x in self._made)
        blocks = core.shaped_like(self.copy.graph.emit(node.op, inputs, node.attrs, 1, node.opset)[0], self._made[like])
        if blocks.dtype == FLOAT32:
            return [self._result(node.y, blocks, like)]
        self._made[node.y] = blocks
        return None  # only floats can be reordered, so a reader in rows computes this again

    def _column_sums(self, node: Node) -> Sequence[Value] | None:
        x, shape = node.x, core.fixed_shape(node.y)
        if x not in self._made or not shape or reduced_axes(node) != set(range(x.ndim - 1)):
            return None
        return [self._made[x].sum(1).reshape(shape)] if x.dtype == FLOAT32 else None


def _keeps_rows(view: Node) -> bool:
    before, after = view.x._type.shape, view.y._type.shape
    return bool(before and after and len(after) > 1 and before[-1] == after[-1] and product(before) == product(after))
