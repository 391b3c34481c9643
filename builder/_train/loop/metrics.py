"""The loss and the scalar metrics over several batches, from a few numbers of each.

A metric such as `errors.sum() / counted.sum()` is a function of reductions over the batch. Averaging the batches' own
quotients would weigh them wrongly. So the reductions are joined, and the function is applied once.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from builder._ir.array import core
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._runtime.session import Session
from builder._train.data.dependence import RowDependence
from builder._train.data.reductions import Reduction, reduce_op_of, weight_of_mean
from builder._train.loop.epilogue import Epilogue
from builder._train.step.compiler import Load
from verify._exports import Symbolic, is_float


class ScalarMetrics:
    """Splits each of `values` into scalar `reductions` and a function of those.

    `extras` holds the reductions and their weights that a batch must output beside `values`.
    """

    def __init__(self, values: Mapping[str, Value], load: Load) -> None:
        self.values, self._load = values, load
        self.live = Live(values.values())
        self._fed = self.live.downstream(leaf for leaf in self.live.leaves if leaf._kind == "input")
        self.reductions = {name: self._reductions_in(value) for name, value in values.items()}
        self.all = dict.fromkeys(value for found in self.reductions.values() for value in found)  # an ordered set
        means = [value._node for value in self.all if value in self._fed and value._node]
        self.weights = {node.y: weight_of_mean(node) for node in means if reduce_op_of(node) == "mean"}
        self.names = {value: name for name, value in values.items()}
        needed = [value for value in (*self.all, *self.weights.values()) if value is not None]
        self.extras = {f"<total {index}>": value for index, value in enumerate(needed) if value not in self.names}
        self.names |= {value: name for name, value in self.extras.items()}

    def apply(self, joint: Mapping[Value, Any]) -> dict[str, float]:
        """Computes the metrics from a number for each of the reductions."""
        found = dict(joint)
        if functions := [value for value in self.values.values() if value not in joint]:
            epilogue, session = self._epilogue
            feeds = epilogue.feeds({x: np.reshape(total, x.shape) for x, total in joint.items()})
            results = session.run({value.name: feeds[value.name] for value in session.inputs})
            found |= zip(functions, results, strict=True)
        return {name: float(np.asarray(found[value]).item()) for name, value in self.values.items()}

    @cached_property
    def _epilogue(self) -> tuple[Epilogue, Session]:
        functions = [value for value in self.values.values() if value not in self.all]
        epilogue = Epilogue(functions[0]._graph, functions, self.all)
        return epilogue, self._load(epilogue.graph, epilogue.outputs, threads=1, providers=None)

    def _reductions_in(self, metric: Value) -> list[Value]:
        found, seen, pending = [], set(), [metric]
        while pending:
            value = pending.pop()
            if value not in seen and (value is metric or value._array is None):
                seen.add(value)
                if value._node and self._is_function(value):
                    pending += value._node.operands
                else:
                    found.append(value)
        return found

    def _is_function(self, value: Value) -> bool:
        node = value._node
        if not node or node.frames or not node.schema.deterministic or value not in self._fed or _is_size(value):
            return False
        return all(x._array is not None or _is_number(x) for x in node.operands)


class MetricAccumulator:
    """Accumulates metrics over batches with rows along `axes`, in totals of plain numbers that a checkpoint can hold.

    A metric that is no function of joinable reductions is the mean of the batches' own, weighted by their rows.
    """

    def __init__(self, metrics: ScalarMetrics, axes: Mapping[str, int]) -> None:
        self._metrics = metrics
        self._dependence = RowDependence.along(metrics.live, axes)
        self._fixed = self._dependence.has_fixed_batch
        # In `(errors / N).sum()` each batch divides by its own rows, so the sums do not add up to the whole.
        self._scaled = metrics.live.downstream(self._growing())
        # A function of the weights alone is averaged. One of a feed or a state is used only if all batches agree.
        self._given = metrics.live.downstream(x for x in metrics.live.leaves if x._kind in ("input", "stored"))
        self._reductions = [self._reduction(value) for value in metrics.all]

    def add(self, totals: Sequence[Sequence[float]], results: Mapping[str, Any], rows: int) -> list[list[float]]:
        """Returns `totals`, which are empty at first, with a batch added. `results` holds its metrics and extras."""
        names, added = self._metrics.names, []
        for index, reduction in enumerate(self._reductions):
            if reduction is None:
                added.append([0.0, 0.0])
            else:
                weight = rows if reduction.weight is None else _number(results[names[reduction.weight]])
                number = _number(results[names[reduction.value]])
                total = reduction.add(totals[index] if totals else None, number, weight)
                added.append([float(total[0]), total[1]])
        return added

    def fits(self, totals: Sequence[object]) -> bool:
        """Whether there is a total for each reduction, which an old checkpoint may lack."""
        return len(totals) == len(self._reductions)

    def finish(self, totals: Sequence[Sequence[float]], means: Mapping[str, float]) -> dict[str, float]:
        """Returns the metrics of all batches. `means`, the means of the batches' metrics, is the fallback."""
        joint, lost = {}, set()
        for value, reduction, total in zip(self._metrics.all, self._reductions, totals, strict=True):
            joint[value] = reduction.finish(total) if reduction else np.array(np.nan)
            if reduction is None or (reduction.reduce_op == "same" and np.isnan(joint[value])):
                joint[value] = np.ones(())
                lost.add(value)
        found = self._metrics.apply(joint)
        usable = {name for name, own in self._metrics.reductions.items() if lost.isdisjoint(own)}
        if self._fixed:
            # The size of the batch is a constant, as in `x.sum() / 32`. Only ratios of sums are free of it.
            sums = [reduction.value for reduction in self._reductions if reduction and reduction.reduce_op == "sum"]
            doubled = self._metrics.apply(joint | {value: 2 * joint[value] for value in sums})
            values = self._metrics.values
            usable &= {name for name in found if values[name] in joint or math.isclose(found[name], doubled[name])}
        return {name: found[name] if name in usable else means[name] for name in found}

    def _reduction(self, value: Value) -> Reduction | None:
        node, dependence = value._node, self._dependence
        if value not in dependence.row_dependent:
            return Reduction(value, "same" if value in self._given else "mean")
        if dependence.is_row_count(value):
            return Reduction(value, "sum")
        if dependence.is_other_size(value):
            return Reduction(value, "mean")
        reduce_op = reduce_op_of(node) if node else None
        # A second reduction, as in `x.sum(0).sum()`, can be joined only if the first is of its kind.
        while node and reduce_op and not self._fixed and node.op != "MatMul" and core.fixed_shape(node.x) is not None:
            outer, node = node, node.x._node
            reduce_op = reduce_op if node and node.op == outer.op == f"Reduce{reduce_op.title()}" else None
        if not (node and reduce_op) or (reduce_op == "sum" and is_float(value.dtype) and node.x in self._scaled):
            return None
        return Reduction(value, reduce_op, self._metrics.weights.get(value) if node.y is value else None)

    def _growing(self) -> list[Value]:
        """Returns the floats that grow with the batch: its size, and sums over it."""
        dependence, nodes = self._dependence, self._metrics.live.nodes
        sizes = [node.y for node in nodes if node.op == "Cast" and dependence.is_row_count(node.x)]
        sums = [node.y for node in nodes if reduce_op_of(node) == "sum" and dependence.drops_rows(node)]
        return [value for value in sizes if is_float(value.dtype)] + [y for y in sums if not _is_size(y)]


def scalar_names(metrics: Mapping[str, Value]) -> list[str]:
    """Returns the names of the metrics that are one real number for any data."""
    return [name for name, value in metrics.items() if value.shape == () and value.dtype.kind not in "Oc"]


def _is_size(value: Value) -> bool:
    """Whether the value is a product of sizes, such as `N*T`. `N - 1` is a function of one."""
    sizes = [size for size in value._type.contents or () if isinstance(size, Symbolic)]
    return any(len(size.terms) == 1 for size in sizes)


def _is_number(value: Value) -> bool:
    return (
        core.fixed_shape(value) is not None
        and int(value.size) == 1
        and not value._type.containers
        and value.dtype.kind not in "Oc"
    )


def _number(result: Any) -> float:
    return float(result.item() if isinstance(result, np.ndarray) else result)
