"""Closing the memory maps of data files, since Windows cannot replace or delete a file that is mapped."""

import gc
import mmap
import sys
from collections.abc import Set
from pathlib import Path
from typing import Any

from builder._ir.value import Value
from builder._ir.weights import Weights
from verify._exports import Array, map_of


def unmap(files: Set[Path], arrays: dict[str, Array]) -> None:
    """Replaces each view of `files` by a copy in memory: in `arrays`, and among all graphs' weights and constants."""
    if files and _copy_views(files, arrays):
        gc.collect()  # the passes of an export leave cycles that hold the views


def _copy_views(files: Set[Path], arrays: dict[str, Array]) -> bool:
    copies: dict[int, tuple[Array, Array]] = {}  # with the view, so that its id is not used again

    def in_memory(array: Any) -> Any:
        if (mapped := map_of(array)) is None or Path(str(mapped.filename)) not in files:
            return array
        if id(array) not in copies:
            copies[id(array)] = array, array.copy()
            if sys.platform != "win32" and isinstance(mapped.base, mmap.mmap):
                mapped.base.madvise(mmap.MADV_DONTNEED)  # or the weights would be in memory twice
        return copies[id(array)][1]

    # Graphs keep no list of their values, and each trainer and cached session has a graph of its own.
    holders = gc.get_referrers(Weights, Value)
    for holder in holders:
        if isinstance(holder, Value) and (array := getattr(holder, "_array", None)) is not None:
            holder._array = in_memory(array)
    for weights in (arrays, *(getattr(holder, "_arrays", {}) for holder in holders if isinstance(holder, Weights))):
        for name, array in weights.copy().items():
            copy = in_memory(array)
            if name in weights and weights[name] is array:  # else another thread has just set it
                weights[name] = copy
    return bool(copies)
