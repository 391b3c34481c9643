"""An iterable of batches."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np
from attrs import evolve

from builder._ir.value import Value
from builder._runtime.feeds import Feeds, as_array, check_feed_names
from builder._train.data.batches import DATA_MISMATCH, Batch, count_rows, feed_bytes, first_axes
from builder._train.data.rows import RowLayout
from builder._train.history import Position
from builder._util.errors import CheckpointError, FeedError

_PRIME = 2**31 - 1


class IterableSource:
    """An iterable of batches, which is read anew in each epoch. Its `axes` serve only to count and to join rows."""

    def __init__(self, data: Iterable[Feeds], known: Mapping[str, Value], needed: Sequence[Value], layout: RowLayout):
        self._data, self._known, self._needed = data, known, needed
        stated = {value.name: layout.axes[value.name] for value in needed if value.name in layout.axes}
        self.axes, self.guessed = stated or first_axes(needed), not stated
        self.single_pass = isinstance(data, Iterator)
        self.plan: dict[str, Any] = {}
        self._remaining: Iterator[Batch] | None = None  # of the epoch that is resumed
        try:
            self.length = len(data) if isinstance(data, Sized) else None
        except TypeError:  # as from PyTorch's DataLoader over a stream
            self.length = None

    def epoch(self, position: Position | None = None) -> Iterator[Batch]:
        remaining, self._remaining = self._remaining, None
        return remaining or (self._read() if position is None else map(self._with_checksum, self._read()))

    def resume(self, position: Position, is_over: bool) -> Position:
        """Skips to `position` and returns it. If the skipped batches have changed, returns the start of its epoch."""
        batches = self.epoch(position)
        checksums = [batch.checksum or 0 for batch in islice(batches, 0 if is_over else position.batches)]
        matches = len(checksums) == position.batches and position.checksum in (None, sum(checksums))
        # An iterable that varies its rows from epoch to epoch, as by augmentation, cannot be told from other data.
        repeats = position.data[:1] == position.data[1:] and not (checksums and matches)
        if position.data and (is_over or repeats or isinstance(self._data, Sequence)):
            epoch = islice(self.epoch(position), position.steps + 1)
            if sum(batch.checksum or 0 for batch in epoch) != position.data[-1]:
                raise CheckpointError(DATA_MISMATCH)
        if is_over or not position.batches:
            return position
        if matches:
            self._remaining = batches
            return evolve(position, checksum=sum(checksums))
        if self.single_pass:
            raise CheckpointError(DATA_MISMATCH)
        return Position(position.plan, position.history, position.steps, data=position.data)

    def _read(self) -> Iterator[Batch]:
        feeds = None
        for given in self._data:
            feeds = check_feed_names(given, self._known, self._needed)
            arrays = {value.name: as_array(value.name, feeds[value.name]) for value in self._needed}
            rows = count_rows(arrays, dict(islice(self.axes.items(), 1)), least=0)
            yield Batch(arrays, {}, self.axes, np.arange(max(rows, 1)))
        if feeds is None:
            raise FeedError("The data gave no batch. Give an iterable with at least one, each time that it is read.")

    def _with_checksum(self, batch: Batch) -> Batch:
        """Adds a checksum. It is a sum over the rows, so that an epoch's checksum does not depend on their order."""
        crc, columns = 0, [np.empty((len(batch), 0), np.uint8)]
        for value in sorted(self._needed, key=lambda value: value.name):
            array, axis = np.asarray(batch.whole[value.name]), self.axes.get(value.name, 0)
            if value.name in self.axes and array.shape[axis : axis + 1] == (len(batch),) and value.dtype.kind != "O":
                columns.append(feed_bytes(value, array.swapaxes(0, axis)).reshape(len(batch), -1))
            else:
                crc = zlib.crc32(feed_bytes(value, array).data, crc)
        # A CRC is linear, so that one change to every row could cancel out in a plain sum.
        return evolve(batch, checksum=sum(zlib.crc32(row, crc) ** 3 % _PRIME for row in np.hstack(columns)))
