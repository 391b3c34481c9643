"""The loss and the scalar metrics over several batches, from a few numbers of each.

A figure such as `errors.sum() / counted.sum()` is a function of reductions over the batch. Averaging the batches' own
quotients would weigh them wrongly. So the reductions are joined, and the function is applied once.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from builder._ir.array import core
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._runtime.session import Session
from builder._train.data.mixing import Mixing
from builder._train.data.parts import Part, how_joined, weight_of_mean
from builder._train.loop.rest import Rest
from verify._exports import Symbolic, is_float


class Figures:
    """Splits `values` into scalar `reductions` and functions of those. `extras` is what else a batch must compute."""

    def __init__(self, values: Mapping[str, Value], load: Callable[..., Session]) -> None:
        self.values, self._load = values, load
        self.live = Live(values.values())
        self._fed = self.live.downstream(leaf for leaf in self.live.leaves if leaf._kind == "input")
        self.reductions = {name: self._reductions_in(value) for name, value in values.items()}
        self.all = dict.fromkeys(value for found in self.reductions.values() for value in found)  # an ordered set
        means = [value._node for value in self.all if value in self._fed and value._node]
        self.weights = {node.y: weight_of_mean(node) for node in means if how_joined(node) == "mean"}
        self.names = {value: name for name, value in values.items()}
        needed = [value for value in (*self.all, *self.weights.values()) if value is not None]
        self.extras = {f"<figure {index}>": value for index, value in enumerate(needed) if value not in self.names}
        self.names |= {value: name for name, value in self.extras.items()}

    def apply(self, joint: Mapping[Value, Any]) -> dict[str, float]:
        """The figures, from a value for each of the reductions."""
        found = dict(joint)
        if functions := [value for value in self.values.values() if value not in joint]:
            rest, session = self._rest
            feeds = rest.feeds({x: np.reshape(total, x.shape) for x, total in joint.items()})
            results = session.run({value.name: feeds[value.name] for value in session.inputs})
            found |= zip(functions, results, strict=True)
        return {name: float(np.asarray(found[value]).item()) for name, value in self.values.items()}

    @cached_property
    def _rest(self) -> tuple[Rest, Session]:
        functions = [value for value in self.values.values() if value not in self.all]
        rest = Rest(functions[0]._graph, functions, self.all)
        return rest, self._load(rest.graph, rest.outputs, threads=1, providers=None)

    def _reductions_in(self, figure: Value) -> list[Value]:
        found, seen, pending = [], set(), [figure]
        while pending:
            value = pending.pop()
            if value not in seen and (value is figure or value._array is None):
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


class Running:
    """Joins the figures of batches whose feeds have rows along `axes`. Its totals are plain numbers, for a checkpoint.

    A figure that is no function of joinable reductions is the mean of the batches' own, weighted by their rows.
    """

    def __init__(self, figures: Figures, axes: Mapping[str, int]) -> None:
        self._figures = figures
        self._mixing = Mixing.along(figures.live, axes)
        self._fixed = self._mixing.has_fixed_batch
        # In `(errors / N).sum()` each batch divides by its own rows, so the sums do not add up to the whole.
        self._scaled = figures.live.downstream(self._growing())
        # Weights drift, and their mean stands for them. A feed or a state that changes belongs to its own batch.
        self._given = figures.live.downstream(x for x in figures.live.leaves if x._kind in ("input", "stored"))
        self._parts = [self._part(value) for value in figures.all]

    def add(self, totals: Sequence[Sequence[float]], results: Mapping[str, Any], rows: int) -> list[list[float]]:
        """`totals`, or none at first, with one more batch. `results` holds its figures and extras."""
        names, added = self._figures.names, []
        for index, part in enumerate(self._parts):
            if part is None:
                added.append([0.0, 0.0])
            else:
                weight = rows if part.weight is None else _number(results[names[part.weight]])
                total = part.add(totals[index] if totals else None, _number(results[names[part.value]]), weight)
                added.append([float(total[0]), total[1]])
        return added

    def fits(self, totals: Sequence[object]) -> bool:
        return len(totals) == len(self._parts)

    def finish(self, totals: Sequence[Sequence[float]], means: Mapping[str, float]) -> dict[str, float]:
        """The figures of all batches. `means` holds the means of the batches' own."""
        joint, lost = {}, set()
        for value, part, total in zip(self._figures.all, self._parts, totals, strict=True):
            joint[value] = part.finish(total) if part else np.array(np.nan)
            if part is None or (part.how == "same" and np.isnan(joint[value])):
                joint[value] = np.ones(())
                lost.add(value)
        found = self._figures.apply(joint)
        usable = {name for name, own in self._figures.reductions.items() if lost.isdisjoint(own)}
        if self._fixed:
            # The size of the batch is a constant, as in `x.sum() / 32`. Only ratios of sums are free of it.
            sums = [part.value for part in self._parts if part and part.how == "sum"]
            doubled = self._figures.apply(joint | {value: 2 * joint[value] for value in sums})
            values = self._figures.values
            usable &= {name for name in found if values[name] in joint or math.isclose(found[name], doubled[name])}
        return {name: found[name] if name in usable else means[name] for name in found}

    def _part(self, value: Value) -> Part | None:
        node, mixing = value._node, self._mixing
        if value not in mixing.by_rows:
            return Part(value, "same" if value in self._given else "mean")
        if mixing.is_row_count(value):
            return Part(value, "sum")
        if mixing.is_other_size(value):
            return Part(value, "mean")
        how = how_joined(node) if node else None
        # A second reduction, as in `x.sum(0).sum()`, can be joined only if the first is of its kind.
        while node and how and not self._fixed and node.op != "MatMul" and core.fixed_shape(node.x) is not None:
            outer, node = node, node.x._node
            how = how if node and node.op == outer.op == f"Reduce{how.title()}" else None
        if node is None or how is None or (how == "sum" and is_float(value.dtype) and node.x in self._scaled):
            return None
        return Part(value, how, self._figures.weights.get(value) if node.y is value else None)

    def _growing(self) -> list[Value]:
        """The floats that grow with the batch: its size, and sums over it."""
        mixing, nodes = self._mixing, self._figures.live.nodes
        sizes = [node.y for node in nodes if node.op == "Cast" and mixing.is_row_count(node.x)]
        sums = [node.y for node in nodes if how_joined(node) == "sum" and mixing.drops_rows(node)]
        return [value for value in sizes if is_float(value.dtype)] + [y for y in sums if not _is_size(y)]


def _is_size(value: Value) -> bool:
    """Whether it is a product of sizes, such as `N*T`. `N - 1` is a function of one."""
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
