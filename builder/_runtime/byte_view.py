"""The bytes of an array, for files, checksums and messages."""

import numpy as np

from verify._exports import Array


def as_bytes(array: Array) -> Array:
    """Returns `array` as uint8, with one more axis for the bytes of each element. A contiguous array is not copied."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).reshape(*array.shape, array.itemsize)
