"""Gives memory that the process has freed back to the system."""

import sys


def trim_heap() -> None:
    """glibc keeps what is freed in the middle of its heap, where onnxruntime's large allocations cannot reuse it."""
    if sys.platform == "linux":
        import ctypes

        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
