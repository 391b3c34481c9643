"""The function whose gradients are checked. It runs on copies of the weights, and never writes to the builder's."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TypeAlias

import numpy as np

from builder._autodiff.grad import grad
from builder._ir.array.random import draw_key
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._runtime.feeds import Feeds, check_feeds
from builder._runtime.folding import fold
from builder._runtime.session import Session
from builder._util.errors import BuildError, FeedError, RunError
from builder.testing._differences import Line
from verify._exports import Array, dtype_name, is_float

Position: TypeAlias = tuple[int, ...]


class Subject:
    """`(y * cotangent).sum()` as a function of `xs`, around the feeds and the present weights."""

    def __init__(self, y: Value, xs: Sequence[Value], feeds: Feeds, training: bool) -> None:
        self._graph, self._y, self._xs, self._training = y._graph, y, xs, training
        graph, rng = self._graph, np.random.default_rng(0)
        self._key = draw_key(rng)  # one for all runs, so that dropout layers keep their masks
        folded = fold(graph, [graph.read(y)], training=training)
        live = Live(folded.outputs)
        _refuse_random(live)
        self.epsilon = _epsilon(live, xs)
        self._forward = Session(folded.graph, folded.outputs, threads=1)
        needed = [*self._forward.inputs, *(x for x in xs if x._kind == "input")]
        self.arrays = {**graph.weights.arrays, **check_feeds(feeds, graph.inputs, needed)}
        self.arrays.update({x.name: self.arrays[x.name].copy() for x in xs})
        self._result = self._run_at_point()
        # With equal weights, a gradient sent to the wrong element would go unseen, and a softmax's would be zero.
        shape = self._result.shape
        weights = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape) if self._result.size > 1 else np.ones(shape)
        self._cotangent = np.asarray(weights, y.dtype)
        self._terms_at_point = self._weigh(self._result)

    @property
    def label(self) -> str:
        name = f"{self._y.name!r}, made at {self._y._origin},"
        return name if self._result.size == 1 else f"a weighted sum of {name}"

    def gradients(self) -> list[tuple[Array, Array]]:
        """Returns for each of `xs` its gradient by `b.grad`, and how much that changes with the last bits of `xs`."""
        runs = [self._backward.run(self._feeds_of(self._backward))]
        for bits in (-3, -1, 2, 4):  # one factor for all elements keeps zeros and ties as they are
            perturbed = {x.name: np.asarray(self.arrays[x.name] * (1 + bits * self.epsilon)) for x in self._xs}
            with suppress(FeedError, RunError):
                runs.append(self._backward.run(self._feeds_of(self._backward, perturbed)))
        return [(each[0], np.nan_to_num(np.ptp(each, axis=0), posinf=0)) for each in zip(*runs, strict=True)]

    def line(self, index: int, position: Position) -> Line:
        def terms(moved: np.floating) -> Array:
            results = self._run_moved(self._forward, index, position, moved)
            if results is None or results[0].shape != self._result.shape:
                return np.full_like(self._terms_at_point, np.nan)
            return self._weigh(results[0])

        return Line(terms, self.arrays[self._xs[index].name][position], self._terms_at_point, self.epsilon)

    def roughness(self, index: int, position: Position, step: float) -> float:
        """Measures how far `b.grad` is from a straight line within `step` of one element, which reveals a kink."""
        point, shares = self.arrays[self._xs[index].name][position], np.outer([1, -1], 8.0 ** -np.arange(5)).ravel()
        runs = [self._run_moved(self._backward, index, position, point + step * share) for share in shares]
        gradients = np.array([run[index][position] if run else np.nan for run in runs], np.float64)
        trend = (gradients @ shares) / (shares @ shares) * shares
        return float(np.ptp(gradients - trend))

    @cached_property
    def _backward(self) -> Session:
        with self._graph.unlisted():
            gradients = grad(self._graph, self._y, self._xs, self._cotangent)
        folded = fold(self._graph, gradients, training=self._training)
        return Session(folded.graph, folded.outputs, threads=1)

    def _run_moved(self, session: Session, index: int, position: Position, moved: np.floating) -> list[Array] | None:
        array = self.arrays[self._xs[index].name]
        point, array[position] = array[position], moved
        try:
            # Copies, since an output may be the very array that is fed.
            return [result.copy() for result in session.run(self._feeds_of(session))]
        except (FeedError, RunError):
            return None  # a wide step can move an index out of range
        finally:
            array[position] = point

    def _weigh(self, result: Array) -> Array:
        return np.ravel(result.astype(np.float64) * self._cotangent)

    def _feeds_of(self, session: Session, replaced: Mapping[str, Array] | None = None) -> dict[str, Array]:
        names = [*(value.name for value in session.inputs), *session.weights]
        arrays = {**self.arrays, **(replaced or {})}
        return {name: arrays.get(name, self._key) for name in names}

    def _run_at_point(self) -> Array:
        (first,), (second,) = (self._forward.run(self._feeds_of(self._forward)) for _ in range(2))
        if not np.isfinite(first).all():
            raise BuildError(f"{self._y.name!r} has a NaN or an infinity at these feeds, and so no slope. Change them.")
        if not np.array_equal(first, second):
            raise BuildError(f"{self._y.name!r} differs between two runs. Feed its random numbers as an input.")
        return first.copy()


def _refuse_random(live: Live) -> None:
    for node in live.nodes:
        has_body = any(formal.kind == "GRAPH" for formal in node.schema.attributes.values())
        if not node.schema.deterministic and not has_body:
            raise BuildError(
                f"{node} is random, so the differences between runs are no slopes. "
                "Feed its numbers as an input, or use nn.Dropout, whose mask is held fixed."
            )


def _epsilon(live: Live, xs: Sequence[Value]) -> float:
    """The precision of the coarsest dtype between `xs` and `y`."""
    names = {x.name for x in xs}
    varying = {leaf for leaf in live.leaves if leaf.name in names and leaf._kind != "constant"}
    for node in live.nodes:
        if node.branches or not varying.isdisjoint(node.operands):
            varying.update(value for value in live.outputs_of(node) if is_float(value.dtype))
    coarsest = min([*xs, *varying], key=lambda value: (value.dtype.itemsize, value._serial))
    if coarsest.dtype.itemsize < 4:
        raise BuildError(
            f"{coarsest.name!r}, made at {coarsest._origin}, is {dtype_name(coarsest.dtype)}, which is too coarse "
            "for finite differences. Check a float32 or float64 version of the graph."
        )
    return float(np.finfo(coarsest.dtype).eps)
