"""Splits a computation on all the data into what each batch computes and what runs once at the end."""

from collections.abc import Mapping, Sequence

from builder._ir.array import core
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._train.data.dependence import RowDependence
from builder._train.data.reductions import Reduction, reduce_op_of, weight_of_mean
from builder._train.loop.epilogue import Epilogue


class InferencePlan:
    """Splits `outputs` into `reductions`, joined over the batches, and `rows`, concatenated along their axes.

    The `epilogue` computes `outputs` once from those. It takes all other nodes, which may be the whole model.
    """

    def __init__(self, outputs: Sequence[Value], axes: Mapping[str, int]) -> None:
        graph, live = outputs[0]._graph, Live(outputs)
        self.dependence = dependence = RowDependence.along(live, axes)
        self.reductions: list[Reduction] = []
        self.rows: dict[Value, int] = {}
        sources: dict[Value, list[Value]] = {}
        for source, value in live.dependencies():
            sources.setdefault(value, []).append(source)

        pending, seen = list(outputs), set()
        while pending:
            if (value := pending.pop()) in seen or value not in dependence.row_dependent:
                continue
            seen.add(value)
            if value._kind == "input":
                self.rows[value] = axes[value.name]
            elif value._frame is not graph.root or value._type.containers:
                pending += sources.get(value, ())
            elif (axis := dependence.concatenates_along(value)) is not None:
                self.rows[value] = axis
            elif reduction := self._reduction(value):
                self.reductions.append(reduction)
            else:
                pending += sources.get(value, ())
        self.weights = [reduction.weight for reduction in self.reductions if reduction.weight is not None]
        self.epilogue = Epilogue(graph, outputs, [*(reduction.value for reduction in self.reductions), *self.rows])

    def _reduction(self, value: Value) -> Reduction | None:
        node, dependence = value._node, self.dependence
        if dependence.is_row_count(value):
            return Reduction(value, "sum")
        if dependence.is_other_size(value):
            return Reduction(value, "mean")
        if not node or node.frames or value is not node.y or not (reduce_op := reduce_op_of(node)):
            return None
        data = node.operands if node.op == "MatMul" else node.operands[:1]
        if not (dependence.drops_rows(node) and all(map(dependence.may_have_rows, data))):
            return None
        if not all(map(dependence.is_row_independent, node.operands)) or core.fixed_shape(value) is None:
            return None
        return Reduction(value, reduce_op, weight_of_mean(node) if reduce_op == "mean" else None)
