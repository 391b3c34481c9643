"""What the elements of a tensor tell about its origin: a mask, a table of positions, or training."""

import math

import numpy as np

from verify._exports import Array

MAX_INSPECTED = 4096  # elements of a weight, which may be on disk
_SAMPLE = 256  # few enough for 16-bit floats to be mostly distinct


def is_triangle(array: Array) -> bool:
    """Whether an array is a causal mask, as factors of 1 and 0 or as terms of 0 and a large negative number."""
    if array.ndim < 2 or min(array.shape[-2:]) < 3:
        return False
    corner = array[(0,) * (array.ndim - 2)][:64, :64].astype(np.float64)
    low, high = sorted([corner[-1, 0], corner[0, -1]])
    if not ((low, high) == (0, 1) or (low <= -1e3 and high == 0)):
        return False
    return any(((corner == corner[-1, 0]) == np.tril(np.ones_like(corner, bool), k)).all() for k in (0, -1))


def is_sine_table(array: Array) -> bool:
    """Whether the rows are sines and cosines of the positions 0, 1 and so on, at a first frequency of 1."""
    if array.ndim < 2 or array.size < 2 * array.shape[-1] or array.shape[-1] < 2:
        return False
    width = array.shape[-1]
    first, second = array.flat[: 2 * width].astype(np.float64).reshape(2, width)
    expected = math.cos(1) if first[0] else math.sin(1)
    return bool(np.isin(first, (0, 1)).all() and abs(second[0] - expected) < 4e-3 and abs(second).max() <= 1)


def is_frequencies(array: Array) -> bool:
    if array.size != max(array.shape) or not 2 <= array.size <= MAX_INSPECTED:
        return False
    values = array.ravel().astype(np.float64)
    return bool(values[0] == 1 and (np.diff(values) < 0).all() and 0 <= values[-1] <= 0.1)


def is_grid(array: Array) -> bool:
    """Whether the elements differ, but are all multiples of a half, as in a grid of anchors or a mask of 0 and -100."""
    return all((part * 2 % 1 == 0).all() for part in (array.flat[:8], array)) and bool(array.min() < array.max())


def has_repeats(array: Array) -> bool:
    """Whether more elements are equal than chance makes them."""
    values, share = (array, 0.99) if array.itemsize > 2 else (array.flat[:_SAMPLE], 0.75)
    return len(np.unique(values)) < share * values.size


def has_round_numbers(values: Array) -> bool:
    """Whether some elements seem to be set by hand, such as 0 or 0.25."""
    return bool((np.round(values.astype(np.float64), 2).astype(values.dtype) == values).any())


def ranking(array: Array) -> bytes:
    """The order of the first elements, which scaling keeps. Empty if unrelated arrays might share it."""
    start = array.flat[:16].astype(np.float64)
    order = np.argsort(start)
    is_telling = len(np.unique(start)) == 16 and np.ptp(np.diff(order)) > 0
    return order.tobytes() if is_telling else b""


def looks_learned(array: Array) -> bool:
    """Whether the elements are as training leaves them: all different, with no round numbers and in no order."""
    values = array.flat[:_SAMPLE].astype(np.float64)
    if values.size < 2 or len(np.unique(values)) < 0.75 * values.size:
        return False
    if (np.round(values, 4).astype(array.dtype) == values).all():
        return False
    if any(np.array_equal(array.take(0, axis), array.take(1, axis)) for axis, n in enumerate(array.shape) if n > 1):
        return False  # it was broadcast
    return bool(values.size < 8 or np.diff(values).var() > values.var() / 2)
