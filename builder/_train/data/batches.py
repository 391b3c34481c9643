"""A batch, and the counting of rows."""

from collections.abc import Mapping, Sequence
from numbers import Integral

import numpy as np
from attrs import evolve, frozen

from builder._ir.value import Value
from builder._runtime.feeds import Feeds, as_array, convert
from builder._util.errors import FeedError
from verify._exports import Array

DATA_MISMATCH = (
    "The checkpoint was made during a fit of other data. "
    "Give the same data to go on with it, or pass resume=False to start a new fit from the loaded state."
)


@frozen(eq=False)
class Batch:
    """The feeds in `whole`, and the rows `picked` of those in `cut`. Rows are read only when they are asked for."""

    whole: Feeds
    cut: Mapping[str, Array]
    axes: Mapping[str, int]  # of the rows
    picked: Array
    checksum: int | None = None  # of an iterable's batch in a fit

    def __len__(self) -> int:
        return len(self.picked)

    def feeds(self) -> Feeds:
        feeds = dict(self.whole)
        for name, array in self.cut.items():
            axis = self.axes[name]
            feeds[name] = array.swapaxes(0, axis)[self.picked].swapaxes(0, axis) if axis else array[self.picked]
        return feeds

    def share(self, rank: int, size: int) -> "Batch":
        """Returns a rank's consecutive rows. The `size` ranks' numbers of rows differ by at most 1."""
        start, end = (-(-len(self) * index // size) for index in (rank, rank + 1))
        return evolve(self, picked=self.picked[start:end])


def as_batch(batch: Batch | Feeds, axes: Mapping[str, int]) -> Batch:
    """Returns a batch that ranks can split along these axes of its feeds. With no axes it counts as one row."""
    if isinstance(batch, Batch) and batch.cut and batch.axes == axes:
        return batch
    feeds = batch.feeds() if isinstance(batch, Batch) else batch
    arrays = {name: as_array(name, feeds[name]) for name in axes}
    return Batch(feeds, arrays, axes, np.arange(count_rows(arrays, axes) if axes else 1))


def has_fixed_size(value: Value, axis: int) -> bool:
    return value._type.shape is not None and isinstance(value._type.shape[axis], int)


def first_axes(inputs: Sequence[Value]) -> dict[str, int]:
    """Guesses that the rows lie along axis 0: of the inputs whose first size is symbolic, or else of all."""
    tensors = [value for value in inputs if value.shape != ()]
    return {value.name: 0 for value in [value for value in tensors if not has_fixed_size(value, 0)] or tensors}


def lengths_of(arrays: Mapping[str, Array], axes: Mapping[str, int]) -> dict[str, int]:
    return {name: arrays[name].shape[axis] if axis < arrays[name].ndim else 0 for name, axis in axes.items()}


def count_rows(arrays: Mapping[str, Array], axes: Mapping[str, int], least: int = 1) -> int:
    lengths = lengths_of(arrays, axes)
    if len(set(lengths.values())) > 1 or any(length < least for length in lengths.values()):
        raise FeedError(
            f"The arrays have {lengths} rows. Give each the same number of rows, at least one. "
            'If one has no rows, say so, as in rows={"x": 0, "table": None}.'
        )
    return next(iter(lengths.values()), 0)


def feed_bytes(value: Value, array: Array) -> Array:
    """Returns the bytes of a feed in its input's dtype, so that a checksum ignores the dtype that it came in."""
    array = convert(value.name, array, value.dtype)
    if array.dtype.kind == "O":
        return np.frombuffer(repr(array.tolist()).encode(), np.uint8)
    return array.reshape(-1).view(np.uint8)


def check_count(name: str, count: object, least: int) -> None:
    if not isinstance(count, Integral) or int(count) < least:
        raise ValueError(f"{name} is {count!r}. Give an int of {least} or more.")
