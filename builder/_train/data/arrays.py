"""A dict of arrays, cut into batches."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from attrs import evolve

from builder._ir.value import Value
from builder._runtime.feeds import as_array, check_feed_names, check_shapes
from builder._train.data.batches import (
    DATA_MISMATCH,
    Batch,
    check_count,
    count_rows,
    feed_bytes,
    first_axes,
    has_fixed_size,
    lengths_of,
)
from builder._train.data.rows import ROWS_HINT, RowLayout
from builder._train.history import Position
from builder._util.errors import CheckpointError, FeedError
from verify._exports import Array

_BATCH_SIZE = 32


class ArraySource:
    """Cuts `data` into batches along the `axes` of its feeds. A feed that has no rows goes whole into every batch."""

    single_pass = False  # whether the data can be read only once

    def __init__(
        self,
        data: Any,
        known: Mapping[str, Value],
        needed: Sequence[Value],
        layout: RowLayout,
        size: int | None,
        shuffle: bool | None,
    ) -> None:
        check_count("batch_size", _BATCH_SIZE if size is None else size, least=1)
        data = check_feed_names(data, known, needed)
        self._needed, self._size, self._shuffle = needed, int(size or _BATCH_SIZE), bool(shuffle)
        arrays = {value.name: as_array(value.name, data[value.name]) for value in needed}
        self.axes = _cut_axes(arrays, needed, layout, self._size)
        self._cut = {name: arrays[name] for name in self.axes}
        self.whole = {name: array for name, array in arrays.items() if name not in self.axes}
        if self.axes:
            self.rows = count_rows(arrays, self.axes)
            self._check_shapes()
        else:
            check_shapes({name: array.shape for name, array in arrays.items()}, needed)
            if not (layout.stated and size is None) and (size is not None or shuffle is not None):
                _check_one_batch(arrays, needed, layout, size)
            self.rows = count_rows(arrays, dict(islice(first_axes(needed).items(), 1)), least=0) or 1
        self._stride = self._size if self.axes else self.rows
        self.length: int | None = -(-self.rows // self._stride)
        self.plan: dict[str, Any] = {"rows": self.rows, "batch_size": self._size, "shuffle": self._shuffle}

    def epoch(self, position: Position | None = None) -> Iterator[Batch]:
        """Yields the batches after `position`."""
        rows = np.arange(self.rows)
        if position and self._shuffle:
            # NumPy promises that RandomState's draws never change, which a stored position relies on.
            rows = np.random.RandomState(np.random.PCG64(position.order)).permutation(self.rows)
        for start in range((position.batches if position else 0) * self._stride, self.rows, self._stride):
            yield Batch(self.whole, self._cut, self.axes, rows[start : start + self._stride])

    def resume(self, position: Position, is_over: bool) -> Position:
        """Returns `position` with this data's checksum, or raises if it was reached on other data."""
        checksums = [self._checksum()]
        if position.data not in ([], checksums):
            raise CheckpointError(DATA_MISMATCH)
        return evolve(position, data=checksums)

    def _checksum(self) -> int:
        """Computes a checksum of the data, in pieces, since the arrays may be mapped files."""
        crc = zlib.crc32(repr(sorted(self.axes.items())).encode())
        for value in sorted(self._needed, key=lambda value: value.name):
            array = np.atleast_1d((self._cut | self.whole)[value.name])
            step = max(1, 2**15 * len(array) // max(1, array.size))
            for start in range(0, len(array), step):
                crc = zlib.crc32(feed_bytes(value, array[start : start + step]).data, crc)
        return crc

    def _check_shapes(self) -> None:
        """Checks the shapes of a full batch and of a short last one now, and not at the end of the first epoch."""
        for length in {min(self._size, self.rows), self.rows % self._size} - {0}:
            shapes = {name: array.shape for name, array in self.whole.items()}
            for name, axis in self.axes.items():
                shapes[name] = (*self._cut[name].shape[:axis], length, *self._cut[name].shape[axis + 1 :])
            try:
                check_shapes(shapes, self._needed)
            except FeedError as error:
                raise FeedError(f"In a batch of {length} of the {self.rows} rows: {error}") from None


def _cut_axes(arrays: Mapping[str, Array], needed: Sequence[Value], layout: RowLayout, size: int) -> dict[str, int]:
    """Returns the axes to cut: the layout's, or those along which the data is longer than a fixed batch size."""
    axes = {name: layout.axes[name] for name, array in arrays.items() if name in layout.axes and array.ndim}
    fixed = {}
    for value in needed:
        declared, actual = value._type.shape or (), arrays[value.name].shape
        wrong = [at for at, (a, b) in enumerate(zip(declared, actual, strict=False)) if isinstance(a, int) and a != b]
        if len(wrong) == 1 and (wrong[0] == 0 or (declared[wrong[0]] == size and actual[wrong[0]] % size == 0)):
            fixed[value.name] = wrong[0]
    if layout.stated:
        rows = lengths_of(arrays, axes).values()
        for name in layout.unsure:
            if name in arrays and arrays[name].ndim and len(arrays[name]) in rows:
                raise FeedError(f"{name!r} is as long as the rows. Add it to rows=, with its axis or with None.")
        return (fixed if axes else {}) | axes
    if not fixed:
        return axes
    rows = lengths_of(arrays, fixed).values()
    symbolic = {value.name: 0 for value in needed if value.shape != () and not has_fixed_size(value, 0)} | axes
    return {name: symbolic[name] for name, length in lengths_of(arrays, symbolic).items() if length in rows} | fixed


def _check_one_batch(arrays: Mapping[str, Array], needed: Sequence[Value], layout: RowLayout, size: int | None) -> None:
    """Refuses data with no known row axis, which is taken as one batch, if it may exceed the batch size."""
    tensors = [value for value in needed if arrays[value.name].ndim]
    lengths = [(n, has_fixed_size(value, at)) for value in tensors for at, n in enumerate(arrays[value.name].shape)]
    if all(has_fixed_size(value, 0) for value in tensors) and (size is None or (size, True) in lengths):
        return
    lengths += [(len(arrays[value.name]), False) for value in tensors]
    if all(fixed or length <= (size or _BATCH_SIZE) for length, fixed in lengths):
        return
    if layout.stated:
        raise FeedError("rows= names no axis, so all the data is one batch. Leave out batch_size.")
    problem = layout.problem or "the shapes of the inputs are fixed"
    raise FeedError(f"The data cannot be cut into batches, as its rows are unclear: {problem}. {ROWS_HINT}")
