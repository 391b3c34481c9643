"""Runs values in onnxruntime, for `b.run`."""

from collections.abc import Sequence

import numpy as np

from builder._ir.array.random import draw_key
from builder._ir.graph import Graph
from builder._ir.lock import reads_weights
from builder._ir.value import Value
from builder._runtime.feeds import Feeds, check_feeds
from builder._runtime.folding import fold
from builder._runtime.session import Session
from verify._exports import Array

_MAX_SESSIONS = 8


class Evaluator:
    """Runs values, and caches the latest sessions. That is safe because what a value computes never changes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sessions: dict[tuple[int, ...], Session] = {}
        self._keys = np.random.default_rng([graph.seed, 0])

    @reads_weights
    def run(self, values: Sequence[Value], feeds: Feeds, training: bool) -> list[Array]:
        graph = self._graph
        values = [graph.read(value) for value in values]
        if not values:
            return []
        session = self._session(values, training)
        arrays = check_feeds(feeds, graph.inputs, session.inputs)
        for name in session.weights:
            arrays[name] = graph.weights.arrays[name] if name in graph.weights.arrays else draw_key(self._keys)
        return session.run(arrays)

    def _session(self, values: Sequence[Value], training: bool) -> Session:
        key = (training, *(value._serial for value in values))
        if key not in self._sessions:
            folded = fold(self._graph, values, training=training)
            self._sessions[key] = Session(folded.graph, folded.outputs)
            if len(self._sessions) > _MAX_SESSIONS:
                del self._sessions[next(iter(self._sessions))]
        return self._sessions[key]
