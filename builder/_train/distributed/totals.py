"""Whole-batch values, from ranks that each hold some of the rows.

A loss is a function of sums and means over the rows, such as `errors.sum() / counted.sum()`. Averaging each rank's
own quotient would be wrong. So the ranks join those *totals*, and all apply the function to the joint ones.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from attrs import evolve, frozen

from builder._ir.array import core
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ir.walk import Live, passed_to
from builder._ops import traits
from builder._train.data.reductions import ReduceOp, counts_every_label, reduce_op_of, weight_of_mean
from builder._train.distributed.replicas import rank_dependent
from verify._exports import Array, Symbolic, Type, is_float


@frozen(eq=False)
class Total:
    """A reduction over the batch. Each rank computes `local`, and is then fed the `joint` result of all ranks."""

    local: Value
    joint: Value
    reduce_op: ReduceOp

    def join(self, parts: Sequence[Array], rows: Sequence[int]) -> Array:
        stacked = np.array(parts)
        with np.errstate(invalid="ignore", over="ignore"):  # the step reports what is not finite
            if self.reduce_op != "mean":
                joint = getattr(stacked, self.reduce_op)(axis=0)
            else:
                mean = sum(part.astype(np.float64) * n for part, n in zip(parts, rows, strict=True)) / sum(rows)
                joint = np.where((stacked == parts[0]).all(axis=0), parts[0], mean)  # what all agree on must not drift
        return np.asarray(joint, self.local.dtype)


class Totals:
    """Finds the totals in `loss` and `others`, and rebuilds the functions of those on the joint totals."""

    def __init__(
        self, loss: Value, others: Iterable[Value], cut: Mapping[Value, int], weights: Iterable[Value]
    ) -> None:
        self._graph = loss._graph
        self._live = live = Live([loss, *others])
        self.rank_dependent = rank_dependent(live)
        self.all: dict[Value, Total] = {}  # by local value
        self._row_dependent = live.downstream(cut)
        self.trained = live.downstream(
            [*weights, *(y for node in live.nodes if node.custom_gradient for y in node.outputs)]
        )
        self._in_loss = Live([loss]).values
        self._selected = live.downstream([node.y for node in live.nodes if node.op in traits.SELECTIONS])
        self._batch = _symbols(value._type.shape[axis] for value, axis in cut.items() if value._type.shape)
        fed = [leaf for leaf in live.leaves if leaf._kind == "input"]
        self._other_axes = _symbols(size for value in fed for size in value._type.shape or ()) - self._batch

        # In `(errors / N).sum()` a rank divides by its own rows, so the ranks' sums do not add up to the whole.
        scaled = live.downstream([value for value in self._growing() if is_float(value.dtype)])
        self._reduced: dict[Value, ReduceOp] = {}
        self._joint: dict[Value, Value] = {}  # of the functions of totals
        for node in live.nodes_in(self._graph.root):
            if self._is_function_of_totals(node):
                self._apply_to_joint(node)
            elif self._is_weighted_mean(node) and node.y.size == 1 and node.x not in scaled:
                self._join_weighted_mean(node)
            elif node.branches:
                self._reduced |= {y: "mean" for y in live.outputs_of(node) if self._is_mean_in_each_branch(y, scaled)}
            elif (reduce_op := self._reduction(node)) and (node.x not in scaled or not is_float(node.y.dtype)):
                self._reduced[node.y] = reduce_op

    def joint(self, value: Value) -> Value:
        """Returns the whole batch's counterpart of a value of fixed shape, which is the same on all ranks.

        For a value that is no function of totals, that is the ranks' mean, or for ints and bools their maximum.
        """
        if value not in self.rank_dependent:
            return value
        return self._joint[value] if value in self._joint else self.add(value, self._reduced.get(value)).joint

    def add(self, value: Value, reduce_op: ReduceOp | None = None) -> Total:
        if value not in self.all:
            joint = Value(self._graph, f"<total {len(self.all)}>", Type(value.dtype, value._type.shape), "stored")
            self.all[value] = Total(value, joint, reduce_op or ("mean" if is_float(value.dtype) else "max"))
        return self.all[value]

    def needed_by(self, values: Iterable[Value]) -> list[Total]:
        live = Live(values).values
        return [total for total in self.all.values() if total.joint in live]

    def obstacle(self, value: Value) -> Node | None:
        """Returns the node that keeps the joint `value` from being what one process would compute, if there is one."""
        node = value._node if self._is_inexact(value) else None
        while node and not node.frames:
            causes = [x._node for x in node.operands if x._node and has_fixed_shape(x) and self._is_inexact(x)]
            if not causes:
                break
            node = causes[0]
        return node

    def _growing(self) -> set[Value]:
        """Returns the values that grow with the batch: sums over the rows, and fixed-shape values made from them."""
        found: set[Value] = set()
        for node in self._live.nodes:
            if self._reduction(node) == "sum" or not (node.frames or found.isdisjoint(node.operands)):
                found.update(filter(has_fixed_shape, node.outputs))
        return found

    def _is_inexact(self, value: Value) -> bool:
        return value in self._row_dependent and value not in self._joint and value not in self._reduced

    def _is_function_of_totals(self, node: Node) -> bool:
        if (
            node.frames
            or node.custom_gradient
            or not node.schema.deterministic
            or not all(map(has_fixed_shape, node.outputs))
        ):
            return False
        varying = [x for x in node.operands if x in self.rank_dependent]
        return any(x in self._row_dependent for x in varying) and all(
            has_fixed_shape(x) and not self._is_inexact(x) for x in varying
        )

    def _apply_to_joint(self, node: Node) -> None:
        inputs = tuple(None if x is None else self.joint(x) for x in node.inputs)
        with self._graph.deriving(node.origin):
            copies = self._graph.add(evolve(node, inputs=inputs), [Type(y.dtype, y._type.shape) for y in node.outputs])
        self._joint.update(zip(node.outputs, copies, strict=True))

    def _is_weighted_mean(self, node: Node) -> bool:
        """Whether the node is a mean over the batch that divides by something other than the rows."""
        if node.frames or reduce_op_of(node) != "mean" or not (has_fixed_shape(node.y) and self._has_rows(node.x)):
            return False
        return node.x in self._selected or (node.op in traits.LOSSES and not counts_every_label(node))

    def _join_weighted_mean(self, node: Node) -> None:
        """Joins the sum and the count of a weighted mean."""
        with self._graph.deriving(node.origin):
            attrs = node.attrs | {"reduction": "sum"}
            total = (
                self._graph.emit(node.op, node.inputs, attrs, opset=node.opset)[0]
                if node.op in traits.LOSSES
                else node.x.sum()
            )
            count = weight_of_mean(node)
            count = core.op("Size", node.x) if count is None else count
            quotient = self.add(total, "sum").joint / self.add(count, "sum").joint.astype(total.dtype)
            self._joint[node.y] = quotient.reshape(node.y.shape)
        self.trained |= {total} if node.y in self.trained else set()

    def _is_mean_in_each_branch(self, value: Value, scaled: set[Value]) -> bool:
        means = [result._node for result in passed_to(value)]
        return all(mean and self._reduction(mean) == "mean" and mean.x not in scaled for mean in means)

    def _reduction(self, node: Node) -> ReduceOp | None:
        """Says how to reduce the node's first output over the ranks, if the node removes the batch axis."""
        if node.frames or node.y not in self._row_dependent or not has_fixed_shape(node.y):
            return None
        match node.y._type.contents:
            case (Symbolic() as size,) if _symbols([size]) <= self._other_axes:
                return "max"
            case (Symbolic() as size,) if all(self._counts_rows(symbols) for symbols, _ in size.terms):
                return "sum"
        if not self._has_rows(node.x):
            return None
        reduce_op = reduce_op_of(node)
        if (node.op == "MatMul" and not self._has_rows(node.operands[1])) or self._is_weighted_mean(node):
            return None
        # The gradient of an extreme would have to find the ranks that hold it.
        return None if reduce_op in ("max", "min") and node.y in self._in_loss and node.y in self.trained else reduce_op

    def _counts_rows(self, product: Sequence[str]) -> bool:
        others = [symbol for symbol in product if symbol not in self._other_axes]
        return len(others) == 1 and others[0] in self._batch

    def _has_rows(self, value: Value) -> bool:
        shape = value._type.shape
        return value in self._row_dependent and (shape is None or not _symbols(shape) <= self._other_axes)


def has_fixed_shape(value: Value) -> bool:
    """Whether the value is an array of numbers whose shape is known."""
    return core.fixed_shape(value) is not None and not value._type.containers and value.dtype.kind != "O"


def _symbols(sizes: Iterable[object]) -> set[str]:
    return {name for size in sizes if isinstance(size, Symbolic) for symbols, _ in size.terms for name in symbols}
