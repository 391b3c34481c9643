"""`evaluate` and `predict`: batches of data through the model in inference mode."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import Any, TypeVar

import numpy as np

from builder._ir.array.random import draw_key
from builder._ir.graph import Graph
from builder._ir.lock import reads_weights
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._runtime.feeds import Feeds, by_name, check_feeds
from builder._runtime.folding import fold
from builder._runtime.session import Session
from builder._train.data.arrays import ArraySource
from builder._train.data.batches import Batch
from builder._train.data.rows import RowLayout, Rows, find_layout
from builder._train.data.sources import Data, batches_of
from builder._train.data.stream import IterableSource
from builder._train.distributed.world import SingleProcess, World
from builder._train.loop.metrics import MetricAccumulator, ScalarMetrics
from builder._train.loop.plan import InferencePlan
from builder._train.step.compiler import Load
from builder._util.errors import FeedError
from verify._exports import Array

T = TypeVar("T")

_MAX_PAIRED_ROWS = 2**13


class Inference:
    """Computes `values` with the builder's latest weights, as if all the data were one batch.

    `others` are computed too, but only `values` decide which axis holds the rows. `weights` gives arrays to use
    in place of the builder's.
    """

    def __init__(
        self,
        graph: Graph,
        values: Sequence[Value],
        others: Sequence[Value],
        load: Load,
        weights: Callable[[], Mapping[str, Array]] | None = None,
    ) -> None:
        self._weights = weights or (lambda: graph.weights.arrays)
        self._graph, self._load, self._count = graph, load, len(values)
        self._names = [value.name for value in (*values, *others)]
        folded = fold(graph, [*values, *others], training=False)
        self._outputs = folded.outputs
        self._inputs = [leaf for leaf in Live(self._outputs).leaves if leaf._kind == "input"]
        self._keys = np.random.default_rng([graph.seed, 3])
        self._layouts: dict[str, RowLayout] = {}
        self._plans: dict[str, InferencePlan] = {}
        self._sessions: dict[tuple[int, ...], Session] = {}

    @reads_weights
    def batches(self, data: Data, size: int | None, rows: Rows | None) -> ArraySource | IterableSource:
        rows = by_name(rows, self._graph.inputs) if isinstance(rows, Mapping) else rows
        if (key := repr([rows, len(self._graph.inputs)])) not in self._layouts:
            known = self._graph.inputs | {value.name: value for value in self._inputs}
            self._layouts[key] = find_layout(self._outputs[: self._count], self._outputs[self._count :], known, rows)
        batches = batches_of(data, self._graph.inputs, self._inputs, self._layouts[key], size)
        plan = self._plan(batches) if isinstance(batches, ArraySource) and batches.rows > _MAX_PAIRED_ROWS else None
        if plan and (pairs := plan.dependence.pairwise) is not None:
            raise FeedError(
                f"{pairs._node} compares each row with each other, which is done for up to {_MAX_PAIRED_ROWS} rows. "
                "Give fewer, or a list of batches to compare within each."
            )
        return batches

    def with_same_weights(self, data: ArraySource | IterableSource, compute: Callable[[], T]) -> T:
        """Runs `compute` with no step between its batches. An iterable is exempt, as it may wait for another thread."""
        return self._graph.weights.lock.read(compute) if isinstance(data, ArraySource) else compute()

    def evaluate(self, data: ArraySource | IterableSource, world: World) -> list[float]:
        """Returns each value, a scalar, for all the data. The ranks of `world` take turns with the batches."""
        if plan := self._plan(data):
            return [float(array.item()) for array in self._run_plan(plan, data, world)]
        metrics = self._metrics
        accumulator, totals, sums = (
            MetricAccumulator(metrics, data.axes),
            list[list[float]](),
            np.zeros(1 + len(metrics.values)),
        )
        named = {**metrics.values, **metrics.extras}
        for rows, arrays in self._run_batches(list(named.values()), data, world):
            totals = accumulator.add(totals, dict(zip(named, arrays, strict=True)), rows)
            sums += rows * np.array([1, *(array.item() for array in arrays[: len(metrics.values)])], np.float64)
        means = dict(zip(metrics.values, (sums[1:] / sums[0]).tolist(), strict=True))
        return list((accumulator.finish(totals, means) if data.axes else means).values())

    def predict(self, data: ArraySource | IterableSource) -> list[Array]:
        """Returns each value, with the rows of all batches."""
        if not data.axes and isinstance(data, ArraySource):
            return self._run(self._outputs, next(data.epoch()).feeds())
        plan = self._plan(data)
        row_axes: list[list[int]] = [plan.dependence.row_axes(value) if plan else [] for value in self._outputs]
        for name, value in zip(self._names, self._outputs, strict=True):
            if plan and not plan.dependence.may_have_rows(value):
                raise FeedError(
                    f"{name!r} is {value._type}, which has no axis for the rows. Use b.run for such a value."
                )
        if plan and any(
            value not in plan.rows and (known or not plan.dependence.is_row_independent(value))
            for value, known in zip(self._outputs, row_axes, strict=True)
        ):
            return self._run_plan(plan, data, SingleProcess())
        results = list(self._run_batches(self._outputs, data, SingleProcess()))
        counts, usual = [rows for rows, _ in results], next(iter(data.axes.values()), 0)
        joined = []
        for index, (name, known) in enumerate(zip(self._names, row_axes, strict=True)):
            arrays = [arrays[index] for _, arrays in results]
            joined.append(_concatenate(name, arrays, known[0] if known else _axis_of_rows(name, arrays, counts, usual)))
        return joined

    @cached_property
    def _metrics(self) -> ScalarMetrics:
        return ScalarMetrics({str(index): value for index, value in enumerate(self._outputs)}, self._load)

    @reads_weights
    def _plan(self, data: ArraySource | IterableSource) -> InferencePlan | None:
        """Returns the plan for `data`, or None if its batches cannot be treated as parts of one large batch."""
        if not data.axes or (isinstance(data, IterableSource) and data.guessed):
            return None
        if (key := repr(data.axes)) not in self._plans:
            self._plans[key] = InferencePlan(self._outputs, data.axes)
        plan = self._plans[key]
        if isinstance(
            data, IterableSource
        ):  # its batches may differ in any feed, and may be made to be compared within
            leaves = Live(plan.epilogue.outputs).leaves
            if plan.dependence.pairwise is not None or any(leaf.name in self._graph.inputs for leaf in leaves):
                return None
        return None if plan.dependence.has_fixed_batch else plan

    def _run_plan(self, plan: InferencePlan, data: ArraySource | IterableSource, world: World) -> list[Array]:
        values = [*(reduction.value for reduction in plan.reductions), *plan.weights, *plan.rows]
        totals: list[Any] = [None] * len(plan.reductions)
        pieces: dict[Value, list[Array]] = {value: [] for value in plan.rows}
        for rows, arrays in self._run_batches(values, data, SingleProcess() if plan.rows else world):
            found = dict(zip(values, arrays, strict=True))
            for index, reduction in enumerate(plan.reductions):
                array, weight = (
                    found[reduction.value],
                    rows if reduction.weight is None else found[reduction.weight].item(),
                )
                wide = array.astype(np.int64 if array.dtype.kind in "biu" else np.float64)
                with np.errstate(invalid="ignore", over="ignore"):
                    totals[index] = reduction.add(totals[index], wide, weight)
            for value, earlier in pieces.items():
                earlier.append(found[value])
        joint = {
            reduction.value: reduction.finish(total) for reduction, total in zip(plan.reductions, totals, strict=True)
        }
        joint |= {value: _concatenate(value.name, pieces.pop(value), axis) for value, axis in plan.rows.items()}
        if all(value in joint for value in self._outputs):
            return [joint[value] for value in self._outputs]
        return self._run(
            plan.epilogue.outputs, data.whole if isinstance(data, ArraySource) else {}, plan.epilogue.feeds(joint)
        )

    def _run_batches(
        self, values: Sequence[Value], data: ArraySource | IterableSource, world: World
    ) -> Iterable[tuple[int, list[Array]]]:
        """Computes `values` for each batch, and gives them with the batch's number of rows."""

        def results(batches: Iterable[Batch]) -> Iterator[tuple[int, list[Array]]]:
            return ((len(batch), self._run(values, batch.feeds())) for batch in batches)

        def own() -> list[Any]:
            batches = islice(data.epoch(), world.rank, None, world.size)
            return [[rows, [array.tolist() for array in arrays]] for rows, arrays in results(batches)]

        if world.size == 1:
            return results(data.epoch())
        turns = chain.from_iterable(zip_longest(*world.all_gather("the validation of fit", own)))
        return [(rows, list(map(np.array, lists))) for rows, lists in filter(None, turns)]

    @reads_weights
    def _run(self, values: Sequence[Value], feeds: Feeds, given: Mapping[str, Array] = {}) -> list[Array]:
        if not values:
            return []
        if (key := tuple(value._serial for value in values)) not in self._sessions:
            self._sessions[key] = self._load(values[0]._graph, values)
        graph, session = self._graph, self._sessions[key]
        arrays = check_feeds(feeds, graph.inputs, [value for value in session.inputs if value.name not in given])
        arrays |= {value.name: given[value.name] for value in session.inputs if value.name in given}
        weights = self._weights()
        for name in session.weights:
            arrays[name] = weights[name] if name in weights else draw_key(self._keys)
        return session.run(arrays)


def _axis_of_rows(name: str, arrays: Sequence[Array], counts: Sequence[int], usual: int) -> int:
    """Guesses the row axis of a result from its shapes: an axis as long as each batch, preferably `usual`."""
    found = [
        axis
        for axis in range(np.ndim(arrays[0]))
        if all(np.shape(array)[axis : axis + 1] == (count,) for array, count in zip(arrays, counts, strict=True))
    ]
    if usual not in found and len(found) != 1:
        raise FeedError(
            f"{name!r} has the shape {list(np.shape(arrays[0]))} for a batch of {counts[0]} rows, so it is unclear "
            "along which axis to join the batches. Use b.run for such a value."
        )
    return usual if usual in found else found[0]


def _concatenate(name: str, arrays: Sequence[Array], axis: int) -> Array:
    shapes = {array.shape[:axis] + array.shape[axis + 1 :]: list(array.shape) for array in arrays}
    if len(shapes) > 1:
        raise FeedError(
            f"The rows of {name!r} from all batches are needed together, but it has the shapes "
            f"{list(shapes.values())[:2]}. Pad the batches to one shape. Use b.run for one batch at a time."
        )
    return np.concatenate(arrays, axis)
