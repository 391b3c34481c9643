"""The world: the processes that train together. No other module uses MPI.

Every collective call starts with the same small all-gather, which says where each rank is. So a rank that has failed,
has ended or is in another call gives the others an error, where bare MPI would leave them waiting.
"""

import atexit
import json
import sys
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from fractions import Fraction
from functools import cache
from typing import Any, TypeVar

import numpy as np

from builder._runtime.byte_view import as_bytes
from builder._runtime.session import allowed_cores
from builder._util import errors
from builder._util.errors import BuildError, RunError
from verify._exports import Array

T = TypeVar("T")
_HEADER = 256  # bytes: most messages need no second exchange
_MAX_MESSAGE = 2**28  # bytes in one call. Open MPI's counts are 32-bit ints.
_OWN_ERRORS = errors.FeedError, errors.CheckpointError, errors.NonFiniteError, BuildError
_RAISED_EVERYWHERE = (
    *_OWN_ERRORS,
    FileNotFoundError,
    OSError,
    ValueError,
)  # anything else is a RunError on other ranks


class SingleProcess:
    """A world of one rank, which needs no MPI. `MpiWorld` describes the methods."""

    rank, size = 0, 1

    @property
    def threads(self) -> int | None:
        return None

    def all_gather(self, what: str, produce: Callable[[], T]) -> list[T]:
        return [produce()]

    def broadcast(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return dict(arrays)


class MpiWorld:
    """The ranks of an MPI communicator."""

    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        self._comm = comm.Dup()  # so that our messages never meet the user's
        self.rank, self.size = comm.rank, comm.size
        places = self.all_gather("a new communicator", lambda: [MPI.Get_processor_name(), allowed_cores()])
        machine = places[self.rank][0]
        self._ranks_per_core = Counter(core for name, cores in places if name == machine for core in cores)
        self._in_sync: dict[Hashable, weakref.ref[Array]] = {}
        self._crashed = False
        sys.addaudithook(self._note_crash)
        atexit.register(self._at_exit)

    @property
    def threads(self) -> int:
        """This rank's share of the cores in its current affinity mask. Ranks that may use the same core split it."""
        return max(1, int(sum(Fraction(1, self._ranks_per_core[core] or self.size) for core in allowed_cores())))

    def all_gather(self, what: str, produce: Callable[[], T]) -> list[T]:
        """Returns what `produce` gives on each rank, sent as JSON. If it raises on one rank, this raises on all.

        `what` names the call, and must be the same on all ranks.
        """
        return [json.loads(data) for data in self.all_gather_bytes(what, lambda: json.dumps(produce()).encode())]

    def all_gather_bytes(self, what: str, produce: Callable[[], bytes]) -> list[bytes]:
        """As `all_gather`, for bytes."""
        try:
            message = b"%b\0\0%b" % (what.encode(), produce())
        except Exception as error:
            kind = next((kind for kind in _RAISED_EVERYWHERE if isinstance(error, kind)), RunError)
            text = str(error) if type(error) is kind else f"{type(error).__name__}: {error}"
            self._exchange(f"{what}\0{kind.__name__}\0{text}".encode(errors="replace"))
            raise
        received = [message.split(b"\0", 2) for message in self._exchange(message)]
        for rank, (place, failure, data) in enumerate(received):
            if failure:
                kind = next((kind for kind in _RAISED_EVERYWHERE if kind.__name__ == failure.decode()), RunError)
                raise kind(f"On rank {rank}: {data.decode()}")
            if place.decode() != what:
                raise RunError(
                    f"Rank {self.rank} is at {what}, but rank {rank} is at {place.decode()}. "
                    "Call step, fit and load_checkpoint on every rank, in the same order."
                )
        return [data for _, _, data in received]

    def all_reduce(self, buffer: Array) -> None:
        """Sums `buffer` over the ranks in place. Call it right after an all-gather, which shows that all are here."""
        from mpi4py import MPI

        for part in _chunks(buffer, _MAX_MESSAGE):
            self._comm.Allreduce(MPI.IN_PLACE, part)

    def broadcast(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Returns rank 0's `arrays`. Only those that differ are sent, so that equal memory maps stay maps."""
        fingerprints = self.all_gather(
            "a comparison of weights", lambda: {n: _fingerprint(a) for n, a in arrays.items()}
        )
        if any(
            {n: p[0] for n, p in other.items()} != {n: p[0] for n, p in fingerprints[0].items()}
            for other in fingerprints
        ):
            raise BuildError(
                "The ranks' weights differ in names or shapes, or in strings. Build the same model on each."
            )
        agreed = dict(arrays)
        for name, first in fingerprints[0].items():
            if any(other[name] != first for other in fingerprints):
                agreed[name] = arrays[name] if self.rank == 0 else np.empty(arrays[name].shape, arrays[name].dtype)
                for part in _chunks(as_bytes(agreed[name]).reshape(-1), _MAX_MESSAGE):
                    self._comm.Bcast(part)
        return agreed

    def mark_in_sync(self, key: Hashable, array: Array) -> None:
        """Records that all ranks hold this array. That stays true, since arrays are replaced and never written to."""
        self._in_sync[key] = weakref.ref(array)

    def is_in_sync(self, key: Hashable, array: Array) -> bool:
        return key in self._in_sync and self._in_sync[key]() is array

    def _exchange(self, message: bytes) -> list[bytes]:
        framed = len(message).to_bytes(8) + message
        headers = bytearray(_HEADER * self.size)
        self._comm.Allgather(framed[:_HEADER].ljust(_HEADER), headers)
        starts = range(0, len(headers), _HEADER)
        lengths = [int.from_bytes(headers[start : start + 8]) for start in starts]
        if 8 + max(lengths) <= _HEADER:
            return [bytes(headers[start + 8 : start + 8 + n]) for start, n in zip(starts, lengths, strict=True)]
        received = []
        for part in _chunks(np.frombuffer(message.ljust(max(lengths)), np.uint8), _MAX_MESSAGE // self.size):
            received.append(np.empty((self.size, len(part)), np.uint8))
            self._comm.Allgather(part, received[-1])
        return [b"".join(rows[rank].data for rows in received)[:n] for rank, n in enumerate(lengths)]

    def _note_crash(self, event: str, _: object) -> None:
        """An audit hook that notes an uncaught exception: only then is `sys.excepthook` called with no frame above.

        `sys.last_value` would not tell, since test runners and consoles set it for errors that they have handled.
        """
        if event == "sys.excepthook" and not sys._getframe().f_back:
            self._crashed = not (hasattr(sys, "ps1") or sys.flags.inspect)  # a prompt goes on

    def _at_exit(self) -> None:
        """Aborts the job after a crash, or else tells the other ranks that this one has ended.

        MPI's own finalization would wait for ranks that are waiting for this one.
        """
        from mpi4py import MPI

        if MPI.Is_finalized():
            return
        if self._crashed:
            sys.stdout.flush()
            sys.stderr.flush()
            self._comm.Abort(1)
        farewell = b"the end of its program\0\0"
        while set(self._exchange(farewell)) != {farewell}:
            pass


World = SingleProcess | MpiWorld


def world_of(comm: Any) -> World:
    """Returns the world of `comm`. Trainers with one communicator share it, so they notice each other's calls."""
    if comm is None:
        return SingleProcess()
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Intracomm) or not comm:
        raise BuildError(f"comm is {comm!r:.80}. Give a communicator of mpi4py, such as MPI.COMM_WORLD.")
    if comm.size == 1:
        return SingleProcess()
    if comm.Get_attr(_keyval(mpi)) is None:
        comm.Set_attr(_keyval(mpi), MpiWorld(comm))
    world: MpiWorld = comm.Get_attr(_keyval(mpi))
    return world


@cache
def _keyval(mpi: Any) -> Any:
    return mpi.Comm.Create_keyval()


def _chunks(vector: Array, max_bytes: int) -> list[Array]:
    """Cuts `vector` into views of at most `max_bytes` each."""
    length = max_bytes // vector.itemsize
    return [vector[start : start + length] for start in range(0, len(vector), length)]


def _fingerprint(array: Array) -> tuple[str, int]:
    """Returns a description that must be equal on all ranks, and a checksum of the bytes that can be broadcast."""
    if array.dtype.kind == "O":
        return repr(array.tolist()), 0
    return f"{array.dtype} {array.shape}", zlib.crc32(as_bytes(array).reshape(-1).data)
