"""Runs values in onnxruntime, for `b.run`."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import numpy as np

from builder._ir.array.random import draw_key
from builder._ir.graph import Graph
from builder._ir.lock import reads_weights
from builder._ir.value import Value
from builder._passes.driver import run_pass
from builder._runtime.feeds import Feeds
from builder._runtime.folding import folding
from builder._runtime.inner_feeds import Cut, split_feeds
from builder._runtime.providers import check_providers
from builder._runtime.session import Session
from verify._exports import Array

_MAX_SESSIONS = 8
_MAX_COPIED_BYTES = 2**27  # of constants, in the sessions other than the latest


class Evaluator:
    """Runs values, and caches the latest sessions. That is safe because what a value computes never changes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sessions: dict[tuple[object, ...], tuple[Session, Cut]] = {}
        self._keys = np.random.default_rng([graph.seed, 0])

    @reads_weights
    def run(self, values: Sequence[Value], feeds: Feeds, training: bool, providers: Any = None) -> list[Array]:
        graph, providers = self._graph, providers and check_providers(providers)
        values = [graph.read(value) for value in values]
        if not values:
            return []
        feeds, replaced, inner = split_feeds(graph, feeds)
        session, cut = self._session(values, list(inner), training, providers)
        arrays = cut.arrays(feeds, inner, session.inputs)
        weights = ChainMap(replaced, graph.weights.arrays)
        for name in session.weights:
            arrays[name] = weights[name] if name in weights else draw_key(self._keys)
        return session.run(arrays)

    def _session(
        self, values: Sequence[Value], fed: Sequence[Value], training: bool, providers: Any
    ) -> tuple[Session, Cut]:
        key = (repr(providers), training, len(values), *(value._serial for value in (*values, *fed)))
        if key not in self._sessions:
            graph, cut = self._graph, Cut(self._graph, values, fed)
            rewrites = [*folding(graph, training=training), *([cut] if fed else [])]
            folded = run_pass(graph, values, rewrites, custom_gradients=training)
            while sum(session.copied_bytes for session, _ in self._sessions.values()) > _MAX_COPIED_BYTES:
                del self._sessions[next(iter(self._sessions))]
            self._sessions[key] = Session(folded.graph, folded.outputs, providers=providers), cut
            if len(self._sessions) > _MAX_SESSIONS:
                del self._sessions[next(iter(self._sessions))]
        return self._sessions[key]
