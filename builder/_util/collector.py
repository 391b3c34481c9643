"""A pause for Python's cycle collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turns the collector off while a whole graph is made. Its objects all survive, yet would be scanned many times."""
    if not gc.isenabled():  # whoever paused it, perhaps on another thread, resumes it
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
