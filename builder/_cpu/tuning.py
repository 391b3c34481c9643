"""The pass that picks these forms."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from builder._cpu import embeddings, rematerialization
from builder._cpu.sizes import InputSizes
from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import emit_at
from builder._passes.copy import Copy
from builder._passes.simplify import Simplification
from builder._runtime.folding import evaluate_constant
from verify._exports import FLOAT32, product


def tune(graph: Graph, outputs: Iterable[Value], cotangents: set[Value]) -> tuple[Copy, bool]:
    """Returns a faster copy of a step, and whether that copy assumes that the `cotangents` are finite."""
    tuned = Tuning(graph, outputs, cotangents)
    return tuned, tuned.assumes_finite_gradients


class Tuning(Simplification):
    """Some forms for the `cotangents` let a NaN through where the plain one stops it, and so on to a weight.

    Above all, a Where that gives zeros becomes a product, which is twenty times faster. `hopes` says whether
    there is such a form.
    """

    def __init__(self, source: Graph, outputs: Iterable[Value], cotangents: set[Value]) -> None:
        self._cotangents, self.assumes_finite_gradients = cotangents, False
        self._sizes, self._repeated = InputSizes(), set[Node]()
        self._rewrites: dict[str, Callable[[Node], Sequence[Value] | None]] = {
            **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Neg"], self._expanded_later),
            "Reshape": self._reshaped_at_once,
            "Split": self._gathered_in_parts,
            "Transpose": self._multiplied_in_reverse,
        }
        super().__init__(source, outputs, evaluate_constant, {})

    def outer(self, value: Value) -> Value:
        copy = super().outer(value)
        if value._kind == "input":
            self._sizes.learn(copy)
        return copy

    def copy_node(self, node: Node) -> Sequence[Value]:
        faster = None
        if node.op == "Shape":
            faster = self._sizes.vector(self.graph, node.y._type.contents)
        elif node.op == "Where" and node.y.dtype == FLOAT32:
            faster = self._masked(*node.operands)
        elif node.op == "ScatterElements" and node.y in self._cotangents:
            faster = self._rows_summed(node)
        elif node.origin.phase == "backward" and self.graph.frame is self.graph.root:
            for value in node.operands:
                self._compute_again(rematerialization.steps_to(value))
        return super().copy_node(node) if faster is None else [core.shaped_like(faster, node.y)]

    def rewrite(self, node: Node) -> Sequence[Value]:
        known = node.op in self._rewrites and node.opset >= 7 and not node.foreign
        faster = self._rewrites[node.op](node) if known else None
        return super().rewrite(node) if faster is None else list(map(core.shaped_like, faster, node.outputs))

    def _compute_again(self, steps: Sequence[Node]) -> None:
        """From here on, their outputs are new values."""
        if steps and steps[-1] not in self._repeated:
            self._repeated.add(steps[-1])
            made, self._made = self._made, {}  # or they would merge with the first ones
            for step in steps:
                (self._copies[step.y],) = super().copy_node(step)
            self._made = made

    def _maker(self, value: Value, *ops: str) -> Node | None:
        node = self._behind(value)._node
        return node if node and node.op in ops else None

    def _masked(self, condition: Value, then: Value, otherwise: Value) -> Value | None:
        for kept, other in ((then, otherwise), (otherwise, then)):
            if kept in self._cotangents and _is_zero(other):
                self.assumes_finite_gradients = True
                if_true = self[kept] * self[condition].astype(FLOAT32)
                return if_true if kept is then else self[kept] - if_true
        return None

    def _rows_summed(self, node: Node) -> Value | None:
        """A scatter that adds whole rows to a matrix of zeros."""
        table, indices, g = node.operands
        zeros, shape = table._node, core.fixed_shape(table)
        is_sum = node.attr("reduction") == "add" and node.attr("axis") == 0 and core.same_shape(indices, g)
        if not (is_sum and zeros and zeros.op == "ConstantOfShape") or np.any(zeros.attrs.get("value")):
            return None
        expand, g = self._maker(self[indices], "Expand"), self[g]
        if not (expand and shape and len(shape) == 2 and g.dtype == FLOAT32):
            return None
        if g.shape[1] != shape[1] or expand.x.shape != (g.shape[0], 1):
            return None
        self.assumes_finite_gradients |= shape[0] <= embeddings.FEW_ROWS
        form = embeddings.by_product if shape[0] <= embeddings.FEW_ROWS else embeddings.by_first_uses
        return form(g, expand.x.ravel().astype("int64"), shape[0], node.guards)

    def _gathered_in_parts(self, node: Node) -> Sequence[Value] | None:
        """So that the gradient of a large embedding never exists as a whole."""
        gather = self._maker(node.x, "Gather")
        if not gather or gather.attr("axis") or node.attr("axis") or len(gather.operands[1].shape or ()) != 1:
            return None
        parts = emit_at(node.opset, node, [gather.operands[1], *node.inputs[1:]])
        return [core.guard(op("Gather", gather.x, part), gather.guards) for part in parts]

    def _multiplied_in_reverse(self, node: Node) -> Sequence[Value] | None:
        """The gradient of a transposed weight, (aᵀ b)ᵀ, is bᵀ a. A sum over its batch axes may lie between."""
        total = self._maker(node.x, "ReduceSum")
        inner = self._maker(total.x if total else node.x, "MatMul")
        turn = inner and self._maker(inner.x, "Transpose")
        if not (inner and turn and _swaps_last_axes(node) and _swaps_last_axes(turn)):
            return None
        b = inner.operands[1]
        if len(b.shape or ()) < 2 or (total and not _sums_batch_axes(total)):
            return None
        result = b.swapaxes(-1, -2) @ turn.x
        return emit_at(total.opset, total, [result, *total.inputs[1:]]) if total else [result]

    def _expanded_later(self, node: Node) -> Sequence[Value] | None:
        """Arithmetic broadcasts by itself, so an Expand before it moves after it, where it is mostly idle."""
        makers = [self._maker(x, "Expand") if core.same_shape(x, node.y) else None for x in node.operands]
        expand = next(filter(None, makers), None)
        if expand is None:
            return None
        result = op(node.op, *(maker.x if maker else x for x, maker in zip(node.operands, makers, strict=True)))
        return [result if core.same_shape(result, node.y) else op("Expand", result, expand.operands[1])]

    def _reshaped_at_once(self, node: Node) -> Sequence[Value] | None:
        """With a constant for the shape, and past an earlier reshape, if at most one size is symbolic."""
        sizes = [size if isinstance(size, int) else -1 for size in node.y._type.shape or ()]
        if not _cannot_fail(node) or 0 in sizes or sizes.count(-1) > 1:
            return None
        earlier = self._maker(node.x, "Reshape", "Flatten", "Squeeze", "Unsqueeze")
        if earlier and _cannot_fail(earlier):
            return [op("Reshape", earlier.x, sizes)]
        return [op("Reshape", node.x, sizes)] if node.operands[1]._array is None else None


def _is_zero(value: Value) -> bool:
    return value.shape == () and value._type.numbers == (0,)


def _swaps_last_axes(transpose: Node) -> bool:
    rank = len(transpose.x.shape or ())
    order = transpose.attr("perm") or range(rank)[::-1]
    return rank >= 2 and list(order) == [*range(rank - 2), rank - 1, rank - 2]


def _sums_batch_axes(total: Node) -> bool:
    axes = total.input(1)
    numbers = None if axes is None else axes._type.numbers
    return bool(numbers) and all(0 <= axis < len(total.x.shape or ()) - 2 for axis in numbers or ())


def _cannot_fail(reshape: Node) -> bool:
    """One that can is a check on the data."""
    before, after = reshape.x._type.shape, reshape.y._type.shape
    return before is not None and after is not None and product(before) == product(after)
