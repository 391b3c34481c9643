"""What the ranks of test_mpi_world.py run. The argument names a function."""

import code
import os
import sys

import numpy as np
from mpi4py import MPI

from builder import Builder, Trainer, optim
from builder._train.distributed import world

WORLD = MPI.COMM_WORLD
LIMIT = 1000


class Limited(MPI.Intracomm):
    """Refuses a large buffer, as Open MPI refuses one of 2 GiB."""

    def Dup(self):
        return Limited(super().Dup())

    def Bcast(self, buffer):
        assert buffer.nbytes <= LIMIT
        super().Bcast(buffer)

    def Allreduce(self, source, buffer):
        assert buffer.nbytes <= LIMIT
        super().Allreduce(source, buffer)

    def Allgather(self, source, buffer):
        assert memoryview(buffer).nbytes <= LIMIT
        super().Allgather(source, buffer)


def large_arrays_go_in_parts():
    world._MAX_MESSAGE, comm = LIMIT, Limited(WORLD)
    start, x = np.arange(777, dtype="float32").reshape(7, 111), np.arange(28, dtype="float32").reshape(4, 7)
    b = Builder()
    y = b.input("x", "float32", ["N", 7]) @ b.param("w", start + WORLD.rank)
    Trainer(y.sum(), optim.SGD(lr=1), comm=comm).step({"x": x})
    assert np.array_equal(b.get_weights()["w"], start - x.sum(0)[:, None])
    messages = [bytes(range(256)) * 9, b"short"]
    assert world.world_of(comm).all_gather_bytes("a test", lambda: messages[WORLD.rank]) == messages


def threads_follow_the_affinity_mask():
    def threads(*masks, later=None):
        os.sched_getaffinity = lambda _: masks[WORLD.rank]
        own = world.world_of(WORLD.Dup())
        os.sched_getaffinity = lambda _: later or masks[WORLD.rank]
        return WORLD.allgather(own.threads)

    assert threads(range(8), range(8)) == [4, 4]
    assert threads(range(6), range(6, 8)) == [6, 2]
    assert threads(range(8), range(4, 8)) == [6, 2]
    assert threads(range(8), range(8), later=range(2)) == [1, 1]


def errors_are_handled():
    code.InteractiveInterpreter().runsource("1 / 0")
    try:
        raise ValueError("reported and survived")
    except ValueError:
        sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
        sys.excepthook(*sys.exc_info())


def all_that_passes():
    large_arrays_go_in_parts()
    threads_follow_the_affinity_mask()
    errors_are_handled()


def a_rank_raises_while_another_waits_in_a_call_of_its_own():
    world.world_of(WORLD)
    sys.excepthook = lambda *_: print("a hook of the user's")
    if WORLD.rank:
        raise ValueError
    WORLD.Barrier()


globals()[sys.argv[1]]()
