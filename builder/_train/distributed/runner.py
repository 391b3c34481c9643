"""Runs a step on several ranks. Each makes the same MPI calls, whichever branches it takes."""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from builder._ir.value import Value
from builder._runtime.feeds import Feeds, check_feed_names
from builder._runtime.session import Session
from builder._train.data.batches import Batch, as_batch
from builder._train.data.rows import Layout
from builder._train.distributed.group import MpiGroup
from builder._train.distributed.step import SharedStep
from builder._train.distributed.totals import Total
from builder._train.running.runner import Load, Outcome, Runner, load_tuned, non_finite_names, plain
from builder._train.state import State
from builder._train.step.graph import Step
from builder._util.errors import BuildError
from verify._exports import Array

_KEY_STRIDE = 0x9E3779B1  # far apart, as each step moves every key on by 1


class SharedRunner(Runner):
    def __init__(
        self, step: Step, state: State, load: Load, group: MpiGroup, layout: Layout, metrics: Iterable[str]
    ) -> None:
        self._group, self._shared = group, SharedStep(step, layout)
        obstacles = {f"metric {name!r}": self._shared.obstacles.get(name) for name in metrics}
        for what, node in {"loss": self._shared.obstacle, **obstacles}.items():
            if node:
                raise BuildError(
                    f"The {what} cannot be joined over the ranks at {node}, so it would not be that of one process. "
                    "Compute it from sums and means over the batch, taken outside conditionals and loops, and divide "
                    "by a count only after summing."
                )
        self._what = f"a step of trainer {state.graph.weights.trainers}"
        self._names = list(state.arrays())
        super().__init__(step, state, load)
        self._check_same_trainer()
        self.align()
        state.seed = group.gather("a new trainer", lambda: state.seed)[0]

    def align(self) -> None:
        state, group = self._state, self._group
        stale = group.gather(self._what, lambda: [n for n in self._names if not group.agrees(self._key(n), state[n])])
        if names := sorted(set().union(*stale)):
            state.commit(group.first_ranks({name: state[name] for name in names}))
            self._note_agreed({name: state[name] for name in names})

    def _prepare(self, load: Load) -> list[Value]:
        graph, shared = self._step.graph, self._shared
        own = [*(total.local for total in shared.totals), *shared.gradients.values(), *shared.own_metrics.values()]
        self._early = load(graph, [total.local for total in shared.early]) if shared.early else None
        self._load_own = partial(load_tuned, load, graph, own)
        self._own: Session | None
        self._own, self._assumes_finite_gradients = self._load_own(self._step.cotangents(own)) if own else (None, False)
        self._update = load(graph, shared.results)
        # One buffer holds all gradients, so that one all-reduce sums them.
        bounds = [0, *accumulate(summed.size for summed in shared.gradients)]
        self._buffer = np.zeros(bounds[-1], np.result_type(np.float32, *{summed.dtype for summed in shared.gradients}))
        spans = zip(shared.gradients, pairwise(bounds), strict=True)
        self._views = {summed: self._buffer[start:end].reshape(summed.shape) for summed, (start, end) in spans}
        return shared.inputs

    def _compute(self, batch: Batch | Feeds) -> Outcome:
        shared, group = self._shared, self._group
        self.align()
        feeds: dict[str, Array] = {}
        own_metrics = dict.fromkeys(shared.own_metrics)

        def take_share() -> int:
            if not isinstance(batch, Batch):
                check_feed_names(batch, self._state.graph.inputs, self.inputs)
            part = as_batch(batch, shared.axes).share(group.rank, group.size)
            feeds.update(self._checked(part.feeds()) if len(part) else {})
            return len(part)

        def find_gradients() -> Sequence[Array]:
            results = self._run_on(self._own, given)
            for view, gradient in zip(self._views.values(), results[len(shared.totals) :], strict=False):
                view[...] = gradient
            if self._assumes_finite_gradients and non_finite_names(
                {"gradients": self._buffer}
            ):  # the masks may have to stop a NaN
                self._own, self._assumes_finite_gradients = self._load_own(set())
                return find_gradients()
            own_metrics.update(
                zip(own_metrics, map(plain, results[len(shared.totals) + len(self._views) :]), strict=True)
            )
            return results

        rows = group.gather(self._what, take_share)
        given = feeds | self._own_key() | {shared.share.name: np.array(rows[group.rank] / sum(rows))}
        if self._early:
            given |= self._join(shared.early, rows, lambda: self._run_on(self._early, given))
        joint = self._join(shared.totals, rows, find_gradients)
        if not rows[group.rank]:
            self._buffer.fill(0)
        group.add_up(self._buffer)
        joint |= {summed.name: view.astype(summed.dtype, copy=False) for summed, view in self._views.items()}

        def bad_feeds() -> list[str]:
            found = group.gather(self._what, lambda: non_finite_names(feeds))
            return [f"{name} on rank {rank}" for rank, names in enumerate(found) for name in names]

        # The last meeting: a rank that runs out of memory here must not leave the others a step ahead.
        results: list[Array] = []
        group.gather(self._what, lambda: results.extend(self._run_on(self._update, joint)))
        outcome = self._outcome(results, list(shared.metrics), bad_feeds)
        outcome.metrics = {name: (outcome.metrics | own_metrics)[name] for name in self._step.metrics}
        self._note_agreed(outcome.after)
        return outcome

    def _join(
        self, totals: Sequence[Total], rows: Sequence[int], compute: Callable[[], Sequence[Array]]
    ) -> dict[str, Array]:
        """The joint totals. `compute` gives this rank's parts first, and runs only if it has rows."""

        def packed() -> bytes:
            return b"".join(part.tobytes() for part in compute()[: len(totals)]) if rows[self._group.rank] else b""

        sent = [data for data, count in zip(self._group.gather_bytes(self._what, packed), rows, strict=True) if count]
        joint, offset = {}, 0
        for total in totals:
            local = total.local
            parts = [np.frombuffer(data, local.dtype, local.size, offset).reshape(local.shape) for data in sent]
            joint[total.joint.name] = total.join(parts, [count for count in rows if count])
            offset += parts[0].nbytes
        return joint

    def _run_on(self, session: Session | None, offered: Mapping[str, Array]) -> list[Array]:
        if session is None:
            return []
        names = [*(value.name for value in session.inputs), *session.weights]
        return self._run(session, {name: offered[name] for name in names if name in offered})

    def _own_key(self) -> dict[str, Array]:
        name = self._step.graph.random_key.name
        if name not in self._state.own:
            return {}
        return {name: np.array((int(self._state[name]) + self._group.rank * _KEY_STRIDE) % 2**32, np.uint32)}

    def _key(self, name: str) -> tuple[int, str]:
        """Trainers of one builder share its arrays, and so what is known of them."""
        return id(self._state if name in self._state.own else self._state.graph), name

    def _note_agreed(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            self._group.note_agreed(self._key(name), array)

    def _check_same_trainer(self) -> None:
        step, shared = self._step, self._shared
        arrays = [(name, self._state[name].dtype, self._state[name].shape) for name in self._names]
        seam = [(value.dtype, value.shape) for value in (*shared.gradients, *(t.joint for t in shared.totals))]
        text = repr([arrays, seam, len(shared.early), step.update.recipe, list(step.trained.values())])
        checksum = zlib.crc32(re.sub("0x[0-9a-fA-F]+", "", text).encode())  # a function's address means nothing
        if len(set(self._group.gather("a new trainer", lambda: checksum))) > 1:
            raise BuildError("The ranks have built different models or trainers. Build the same on each.")
