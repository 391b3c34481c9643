"""The lock on a builder's weights and on the state of its trainers."""

import threading
import time
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from builder._util.errors import BuildError

P = ParamSpec("P")
R = TypeVar("R")
Owner = TypeVar("Owner")

_TURN = 1e-4  # seconds to sleep, so that a waiting thread can wake and take the lock


class WeightsLock:
    """Lets one thread at a time read or change the weights.

    A signal handler runs in the thread that it interrupts, so it cannot wait for that one. It may read, since every
    change takes effect in one assignment, but it may not write.
    """

    def __init__(self) -> None:
        self._owner, self._in_use = threading.RLock(), False
        self._waiting: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightsLock, ()  # a copy of a builder has a lock of its own

    def read(self, action: Callable[[], R]) -> R:
        return self._hold(action, writes=False)

    def write(self, action: Callable[[], R]) -> R:
        return self._hold(action, writes=True)

    def _hold(self, action: Callable[[], R], writes: bool) -> R:
        thread = threading.get_ident()
        self._waiting.add(thread)
        with self._owner:
            self._waiting.discard(thread)
            if self._in_use:
                if writes:
                    raise BuildError(
                        "This would change the weights in the middle of another call on them, as from a signal "
                        "handler. A handler may save. Let it set a flag for any change, and make that between steps."
                    )
                return action()
            try:
                self._in_use = True
                result = action()
                self._in_use = False  # Ctrl-C may come as the next block starts
            finally:
                self._in_use = False
        if self._waiting:  # or a loop of steps would take the lock again before any other thread
            time.sleep(_TURN)
        return result


def reads_weights(method: Callable[Concatenate[Owner, P], R]) -> Callable[Concatenate[Owner, P], R]:
    """Holds the lock of `self._graph` during a method that only reads."""
    return _locked(method, WeightsLock.read)


def writes_weights(method: Callable[Concatenate[Owner, P], R]) -> Callable[Concatenate[Owner, P], R]:
    """Holds the lock of `self._graph` during a method that changes weights or state."""
    return _locked(method, WeightsLock.write)


def _locked(
    method: Callable[Concatenate[Owner, P], R], hold: Callable[[WeightsLock, Callable[[], R]], R]
) -> Callable[Concatenate[Owner, P], R]:
    @wraps(method)
    def locked(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return hold(self._graph.weights.lock, lambda: method(self, *args, **kwargs))

    return locked
