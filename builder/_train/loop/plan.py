"""Splits a computation on all the data into what each batch computes, and the rest."""

from collections.abc import Mapping, Sequence

from builder._ir.array import core
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._train.data.mixing import Mixing
from builder._train.data.parts import Part, how_joined, weight_of_mean
from builder._train.loop.rest import Rest


class Plan:
    """Each batch computes `parts`, which are joined, and `rows`, which are concatenated along their axes.

    From those, `rest` computes `outputs` once. What fits neither kind is left to it, even if that is everything.
    """

    def __init__(self, outputs: Sequence[Value], axes: Mapping[str, int]) -> None:
        graph, live = outputs[0]._graph, Live(outputs)
        self.mixing = mixing = Mixing.along(live, axes)
        self.parts: list[Part] = []
        self.rows: dict[Value, int] = {}
        sources: dict[Value, list[Value]] = {}
        for source, value in live.dependencies():
            sources.setdefault(value, []).append(source)

        pending, seen = list(outputs), set()
        while pending:
            if (value := pending.pop()) in seen or value not in mixing.by_rows:
                continue
            seen.add(value)
            if value._kind == "input":
                self.rows[value] = axes[value.name]
            elif value._frame is not graph.root or value._type.containers:
                pending += sources.get(value, ())
            elif (axis := mixing.concatenates_along(value)) is not None:
                self.rows[value] = axis
            elif part := self._part(value):
                self.parts.append(part)
            else:
                pending += sources.get(value, ())
        self.weights = [part.weight for part in self.parts if part.weight is not None]
        self.rest = Rest(graph, outputs, [*(part.value for part in self.parts), *self.rows])

    def _part(self, value: Value) -> Part | None:
        node, mixing = value._node, self.mixing
        if mixing.is_row_count(value):
            return Part(value, "sum")
        if mixing.is_other_size(value):
            return Part(value, "mean")
        if not node or node.frames or value is not node.y or not (how := how_joined(node)):
            return None
        data = node.operands if node.op == "MatMul" else node.operands[:1]
        if not (mixing.drops_rows(node) and all(map(mixing.may_have_rows, data))):
            return None
        if not all(map(mixing.is_local, node.operands)) or core.fixed_shape(value) is None:
            return None
        return Part(value, how, weight_of_mean(node) if how == "mean" else None)
