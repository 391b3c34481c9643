"""The processes that train together: the only user of MPI.

Ranks talk in meetings, which all start with the same small exchange. So a rank that has failed, has ended or is
in another call gives the others an error, where bare MPI would leave them waiting.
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

from builder._runtime.session import allowed_cores
from builder._train.checkpoints.tensor_files import as_bytes
from builder._util import errors
from builder._util.errors import BuildError, RunError
from verify._exports import Array

T = TypeVar("T")
_OPENING = 256  # bytes: most messages need no second exchange
_MOST_SENT = 2**28  # bytes in one call. Open MPI's counts are 32-bit ints.
_OURS = errors.FeedError, errors.CheckpointError, errors.NonFiniteError, BuildError
_RAISED_EVERYWHERE = (*_OURS, FileNotFoundError, OSError, ValueError)  # anything else is a RunError on other ranks


class SingleProcess:
    """A team of one."""

    rank, size = 0, 1

    @property
    def threads(self) -> int | None:
        """This rank's share of the cores that it may use."""
        return None

    def gather(self, what: str, produce: Callable[[], T]) -> list[T]:
        """What `produce` gives on each rank, through JSON. If it raises on one, this raises on all."""
        return [produce()]

    def first_ranks(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The `arrays` of rank 0."""
        return dict(arrays)


class MpiGroup(SingleProcess):
    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        self._comm = comm.Dup()  # so that our messages never meet the user's
        self.rank, self.size = comm.rank, comm.size
        places = self.gather("a new team", lambda: [MPI.Get_processor_name(), allowed_cores()])
        machine = places[self.rank][0]
        self._sharers = Counter(core for name, cores in places if name == machine for core in cores)
        self._agreed: dict[Hashable, weakref.ref[Array]] = {}
        self._crashed = False
        sys.addaudithook(self._watch)
        atexit.register(self._leave)

    @property
    def threads(self) -> int:
        """Ranks that may use the same core split it. The affinity mask may have changed since the team was made."""
        return max(1, int(sum(Fraction(1, self._sharers[core] or self.size) for core in allowed_cores())))

    def gather(self, what: str, produce: Callable[[], T]) -> list[T]:
        return [json.loads(data) for data in self.gather_bytes(what, lambda: json.dumps(produce()).encode())]

    def gather_bytes(self, what: str, produce: Callable[[], bytes]) -> list[bytes]:
        try:
            message = b"%b\0\0%b" % (what.encode(), produce())
        except Exception as error:
            kind = next((kind for kind in _RAISED_EVERYWHERE if isinstance(error, kind)), RunError)
            text = str(error) if type(error) is kind else f"{type(error).__name__}: {error}"
            self._exchange(f"{what}\0{kind.__name__}\0{text}".encode(errors="replace"))
            raise
        heard = [message.split(b"\0", 2) for message in self._exchange(message)]
        for rank, (place, failure, data) in enumerate(heard):
            if failure:
                kind = next((kind for kind in _RAISED_EVERYWHERE if kind.__name__ == failure.decode()), RunError)
                raise kind(f"On rank {rank}: {data.decode()}")
            if place.decode() != what:
                raise RunError(
                    f"Rank {self.rank} is at {what}, but rank {rank} is at {place.decode()}. "
                    "Call step, fit and load_checkpoint on every rank, in the same order."
                )
        return [data for _, _, data in heard]

    def add_up(self, buffer: Array) -> None:
        """Sums in place. It must follow a meeting at once, which shows that all ranks are here."""
        from mpi4py import MPI

        for part in _parts(buffer, _MOST_SENT):
            self._comm.Allreduce(MPI.IN_PLACE, part)

    def first_ranks(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Only the arrays that differ are sent, so equal ones stay what they are, such as memory maps."""
        prints = self.gather("a comparison of weights", lambda: {n: _fingerprint(a) for n, a in arrays.items()})
        if any({n: p[0] for n, p in other.items()} != {n: p[0] for n, p in prints[0].items()} for other in prints):
            raise BuildError(
                "The ranks' weights differ in names or shapes, or in strings. Build the same model on each."
            )
        agreed = dict(arrays)
        for name, first in prints[0].items():
            if any(other[name] != first for other in prints):
                agreed[name] = arrays[name] if self.rank == 0 else np.empty(arrays[name].shape, arrays[name].dtype)
                for part in _parts(as_bytes(agreed[name]).reshape(-1), _MOST_SENT):
                    self._comm.Bcast(part)
        return agreed

    def note_agreed(self, key: Hashable, array: Array) -> None:
        """Arrays are replaced and never written to, so this one stays equal to the other ranks'."""
        self._agreed[key] = weakref.ref(array)

    def agrees(self, key: Hashable, array: Array) -> bool:
        return key in self._agreed and self._agreed[key]() is array

    def _exchange(self, message: bytes) -> list[bytes]:
        framed = len(message).to_bytes(8) + message
        openings = bytearray(_OPENING * self.size)
        self._comm.Allgather(framed[:_OPENING].ljust(_OPENING), openings)
        starts = range(0, len(openings), _OPENING)
        lengths = [int.from_bytes(openings[start : start + 8]) for start in starts]
        if 8 + max(lengths) <= _OPENING:
            return [bytes(openings[start + 8 : start + 8 + n]) for start, n in zip(starts, lengths, strict=True)]
        received = []
        for part in _parts(np.frombuffer(message.ljust(max(lengths)), np.uint8), _MOST_SENT // self.size):
            received.append(np.empty((self.size, len(part)), np.uint8))
            self._comm.Allgather(part, received[-1])
        return [b"".join(rows[rank].data for rows in received)[:n] for rank, n in enumerate(lengths)]

    def _watch(self, event: str, _: object) -> None:
        """Notes an exception that ends the program. Only then does this event come with no Python code running.

        `sys.last_value` would not tell, since test runners and consoles set it for errors that they have handled.
        """
        if event == "sys.excepthook" and not sys._getframe().f_back:
            self._crashed = not (hasattr(sys, "ps1") or sys.flags.inspect)  # a prompt goes on

    def _leave(self) -> None:
        """MPI's own finalization would wait for ranks that are waiting for this one."""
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


def group_of(comm: Any) -> SingleProcess:
    """Trainers with one communicator share a team, so that they notice each other's calls."""
    if comm is None:
        return SingleProcess()
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Intracomm) or not comm:
        raise BuildError(f"comm is {comm!r:.80}. Give a communicator of mpi4py, such as MPI.COMM_WORLD.")
    if comm.size == 1:
        return SingleProcess()
    if comm.Get_attr(_keyval(mpi)) is None:
        comm.Set_attr(_keyval(mpi), MpiGroup(comm))
    group: MpiGroup = comm.Get_attr(_keyval(mpi))
    return group


@cache
def _keyval(mpi: Any) -> Any:
    return mpi.Comm.Create_keyval()


def _parts(vector: Array, most_bytes: int) -> list[Array]:
    """Views of `vector` of at most `most_bytes` each."""
    length = most_bytes // vector.itemsize
    return [vector[start : start + length] for start in range(0, len(vector), length)]


def _fingerprint(array: Array) -> tuple[str, int]:
    """What must be equal on all ranks, and a checksum of what can be sent."""
    if array.dtype.kind == "O":
        return repr(array.tolist()), 0
    return f"{array.dtype} {array.shape}", zlib.crc32(as_bytes(array).reshape(-1).data)
