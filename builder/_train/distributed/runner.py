"""The data-parallel runner. Every rank makes the same MPI calls, whichever branches its rows take."""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from builder._ir.value import Value
from builder._runtime.feeds import Feeds, check_feed_names
from builder._runtime.session import Session
from builder._train.data.batches import Batch, as_batch
from builder._train.data.rows import RowLayout
from builder._train.distributed.step import DataParallelStep
from builder._train.distributed.totals import Total
from builder._train.distributed.world import MpiWorld
from builder._train.running.runner import Reload, Runner, StepResult, to_python
from builder._train.state import State
from builder._train.step.compiler import MASKS_SELECT, Load
from builder._train.step.graph import StepGraph
from builder._train.step.log import log_slow_path
from builder._util.errors import BuildError
from verify._exports import Array

_KEY_STRIDE = 0x9E3779B1  # between the ranks' random keys; large, since each step adds 1 to every key


class DataParallelRunner(Runner):
    """Runs a step as up to three graphs, with an exchange between the ranks after each of the first two.

    `_early` computes the totals that the gradients depend on, `_local` this rank's gradients and totals, and `_update`
    the new state from their sums.
    """

    def __init__(
        self, step: StepGraph, state: State, load: Load, world: MpiWorld, layout: RowLayout, metrics: Iterable[str]
    ) -> None:
        self._world, self._parallel = world, DataParallelStep(step, layout)
        obstacles = {f"metric {name!r}": self._parallel.obstacles.get(name) for name in metrics}
        for what, node in {"loss": self._parallel.obstacle, **obstacles}.items():
            if node:
                raise BuildError(
                    f"The {what} cannot be joined over the ranks at {node}, so it would not be that of one process. "
                    "Compute it from sums and means over the batch, taken outside conditionals and loops, and divide "
                    "by a count only after summing."
                )
        self._label = f"a step of trainer {state.graph.weights.trainers}"
        self._names = list(state.arrays())
        super().__init__(step, state, load)
        self._check_same_trainer()
        self.broadcast_state()
        state.seed = world.all_gather("a new trainer", lambda: state.seed)[0]

    def dry_step(self, feeds: Feeds, reload: Reload) -> Callable[[], object]:
        """The returned function takes this rank for the only one, so its local values are the joint ones."""
        parallel = self._parallel
        given = self._checked(feeds) | {parallel.share.name: np.array(1.0)}
        stages = [
            (self._early, [total.joint for total in parallel.early]),
            (self._local, [*(total.joint for total in parallel.totals), *parallel.gradients]),
            (self._update, []),
        ]
        sessions = [(reload(compiled), [value.name for value in joint]) for compiled, joint in stages if compiled]

        def run() -> None:
            for session, names in sessions:
                given.update(zip(names, self._run_on(session, given), strict=False))

        return run

    def updated_weights(self) -> Mapping[Value, Sequence[Value]]:
        return {self._parallel.after[weight.name]: [weight] for weight in self._step.trained}

    def broadcast_state(self) -> None:
        state, world = self._state, self._world

        def stale() -> list[str]:
            return [name for name in self._names if not world.is_in_sync(self._key(name), state[name])]

        if names := sorted(set().union(*world.all_gather(self._label, stale))):
            state.commit(world.broadcast({name: state[name] for name in names}))
            self._mark_in_sync({name: state[name] for name in names})

    def _prepare(self) -> list[Value]:
        parallel = self._parallel
        early, gradients = [total.local for total in parallel.early], parallel.gradients
        local = [*(total.local for total in parallel.totals), *gradients.values(), *parallel.local_metrics.values()]
        self._early = self._compile(early, "untuned") if early else None
        self._local = self._compile(local, "finite_math") if local else None
        self._update = self._compile(parallel.results, "untuned")
        # One buffer holds all gradients, so that one all-reduce sums them.
        bounds = [0, *accumulate(summed.size for summed in gradients)]
        self._buffer = np.zeros(bounds[-1], np.result_type(np.float32, *{summed.dtype for summed in gradients}))
        spans = zip(gradients, pairwise(bounds), strict=True)
        self._views = {summed: self._buffer[start:end].reshape(summed.shape) for summed, (start, end) in spans}
        return parallel.inputs

    def _compute(self, batch: Batch | Feeds) -> StepResult:
        parallel, world, early = self._parallel, self._world, self._early
        self.broadcast_state()
        feeds: dict[str, Array] = {}
        local_metrics = dict.fromkeys(parallel.local_metrics)

        def take_share() -> int:
            known = self._state.graph.inputs
            whole = batch if isinstance(batch, Batch) else check_feed_names(batch, known, self.inputs)
            part = as_batch(whole, parallel.axes).share(world.rank, world.size)
            feeds.update(self._checked(part.feeds()) if len(part) else {})
            return len(part)

        def compute_gradients() -> Sequence[Array]:
            if self._local is None:
                return []
            outputs, start = self._run_on(self._local.session, given), len(parallel.totals)
            for view, gradient in zip(self._views.values(), outputs[start:], strict=False):
                view[...] = gradient
            if self._local.assumes_finite_gradients and not np.isfinite(self._buffer).all():
                log_slow_path(MASKS_SELECT, "a gradient is not finite, which a mask may have to stop.")
                self._local = self._compile(self._local.outputs, "tuned")
                return compute_gradients()
            local_metrics.update(zip(local_metrics, map(to_python, outputs[start + len(self._views) :]), strict=True))
            return outputs

        rows = world.all_gather(self._label, take_share)
        given = feeds | self._rank_key() | {parallel.share.name: np.array(rows[world.rank] / sum(rows))}
        if early:
            given |= self._join(parallel.early, rows, lambda: self._run_on(early.session, given))
        joint = self._join(parallel.totals, rows, compute_gradients)
        if not rows[world.rank]:
            self._buffer.fill(0)
        world.all_reduce(self._buffer)
        joint |= {summed.name: view.astype(summed.dtype, copy=False) for summed, view in self._views.items()}

        def explain(value: Value) -> str | None:
            found = world.all_gather(self._label, lambda: self._explain(given, value) if rows[world.rank] else None)
            return next((f"On rank {rank}: {text}" for rank, text in enumerate(found) if text), None)

        # Inside a collective call, so that a rank that runs out of memory does not leave the others a step ahead.
        outputs: list[Array] = []
        world.all_gather(self._label, lambda: outputs.extend(self._run_on(self._update.session, joint)))
        result = self._result(outputs, list(parallel.metrics), explain)
        result.metrics = {name: (result.metrics | local_metrics)[name] for name in self._step.metrics}
        self._mark_in_sync(result.after)
        return result

    def _join(
        self, totals: Sequence[Total], rows: Sequence[int], compute: Callable[[], Sequence[Array]]
    ) -> dict[str, Array]:
        """Reduces `totals` over the ranks. `compute` returns this rank's parts first, and runs only if it has rows."""

        def packed() -> bytes:
            return b"".join(part.tobytes() for part in compute()[: len(totals)]) if rows[self._world.rank] else b""

        sent = [
            data for data, count in zip(self._world.all_gather_bytes(self._label, packed), rows, strict=True) if count
        ]
        joint, offset = {}, 0
        for total in totals:
            local = total.local
            parts = [np.frombuffer(data, local.dtype, local.size, offset).reshape(local.shape) for data in sent]
            joint[total.joint.name] = total.join(parts, [count for count in rows if count])
            offset += parts[0].nbytes
        return joint

    def _run_on(self, session: Session, offered: Mapping[str, Array]) -> list[Array]:
        """Runs `session` on those of the `offered` arrays that it reads, and on the state."""
        names = [*(value.name for value in session.inputs), *session.weights]
        return self._run(session, {name: offered[name] for name in names if name in offered})

    def _rank_key(self) -> dict[str, Array]:
        """Returns the feed of a random key that differs from rank to rank."""
        name = self._step.graph.random_key.name
        if name not in self._state.optimizer_arrays:
            return {}
        return {name: np.array((int(self._state[name]) + self._world.rank * _KEY_STRIDE) % 2**32, np.uint32)}

    def _key(self, name: str) -> tuple[int, str]:
        """Identifies an array across trainers, since those of one builder share its weights."""
        return id(self._state if name in self._state.optimizer_arrays else self._state.graph), name

    def _mark_in_sync(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            self._world.mark_in_sync(self._key(name), array)

    def _check_same_trainer(self) -> None:
        step, parallel = self._step, self._parallel
        arrays = [(name, self._state[name].dtype, self._state[name].shape) for name in self._names]
        exchanged = [(value.dtype, value.shape) for value in (*parallel.gradients, *(t.joint for t in parallel.totals))]
        text = repr([arrays, exchanged, len(parallel.early), step.update.config, list(step.trained.values())])
        checksum = zlib.crc32(re.sub("0x[0-9a-fA-F]+", "", text).encode())  # a function's address means nothing
        if len(set(self._world.all_gather("a new trainer", lambda: checksum))) > 1:
            raise BuildError("The ranks have built different models or trainers. Build the same on each.")
