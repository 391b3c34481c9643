"""A pause for Python's cycle collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes a whole graph. Its objects live to the end, yet the collector would scan them many times."""
    if not gc.isenabled():  # whoever paused it, perhaps on another thread, resumes it
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
