"""Users' data, as batches."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from attrs import evolve, frozen

from builder._errors import CheckpointError, FeedError
from builder._runtime.feeds import Feeds, as_array, check_feed_names, check_shapes, convert
from builder._train.history import Position
from builder._train.rows import HOW_TO_STATE, Layout
from builder._value import Value
from verify._types import Array

Data: TypeAlias = Feeds | Iterable[Feeds]

_BATCH_SIZE = 32
_PRIME = 2**31 - 1
_OTHER_DATA = (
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
        indices: dict[str, Any] = {name: (*[slice(None)] * self.axes[name], self.picked) for name in self.cut}
        return {**self.whole, **{name: array[indices[name]] for name, array in self.cut.items()}}

    def share(self, rank: int, size: int) -> "Batch":
        """One of `size` runs of rows, whose lengths differ by at most 1."""
        start, end = (-(-len(self) * index // size) for index in (rank, rank + 1))
        return evolve(self, picked=self.picked[start:end])


def as_batch(batch: Batch | Feeds, axes: Mapping[str, int]) -> Batch:
    """`batch`, ready to be shared along these axes of its feeds. With none it is one row."""
    if isinstance(batch, Batch) and batch.cut and batch.axes == axes:
        return batch
    feeds = batch.feeds() if isinstance(batch, Batch) else batch
    arrays = {name: as_array(name, feeds[name]) for name in axes}
    return Batch(feeds, arrays, axes, np.arange(_count_rows(arrays, axes) if axes else 1))


def batches_of(
    data: Data,
    known: Mapping[str, Value],
    needed: Sequence[Value],
    layout: Layout,
    size: int | None,
    shuffle: bool | None = None,
) -> "Arrays | Stream":
    """`shuffle` is None for inference, whose results do not depend on how the data is cut."""
    if is_table(data) and not isinstance(data, Mapping):
        table: Any = data
        data = {name: table[name] for name in table.columns if name in known}
    if isinstance(data, Mapping | np.ndarray) or not isinstance(data, Iterable):
        return Arrays(data, known, needed, layout, size, shuffle)
    if isinstance(data, list | tuple):  # such as (x, y), which as validation data would fail only after an epoch
        for feeds in data:
            check_feed_names(feeds, known, needed)
    if size is not None:
        raise ValueError("The data is an iterable, whose items are batches already. Leave out batch_size.")
    return Stream(data, known, needed, layout)


def is_table(data: object) -> bool:
    """Whether it holds arrays by name: a dict, or a DataFrame with a column for each input."""
    return isinstance(data, Mapping) or hasattr(data, "columns")


class Arrays:
    """The rows of `data`, along the `axes` of its feeds. A feed that has no rows goes whole into every batch."""

    once = False

    def __init__(
        self,
        data: Any,
        known: Mapping[str, Value],
        needed: Sequence[Value],
        layout: Layout,
        size: int | None,
        shuffle: bool | None,
    ) -> None:
        check_count("batch_size", _BATCH_SIZE if size is None else size, least=1)
        check_feed_names(data, known, needed)
        self._needed, self._size, self._shuffle = needed, int(size or _BATCH_SIZE), bool(shuffle)
        arrays = {value.name: as_array(value.name, data[value.name]) for value in needed}
        self.axes = _cut_axes(arrays, needed, layout, self._size)
        self._cut = {name: arrays[name] for name in self.axes}
        self.whole = {name: array for name, array in arrays.items() if name not in self.axes}
        if self.axes:
            self.rows = _count_rows(arrays, self.axes)
            self._check_shapes()
        else:
            check_shapes({name: array.shape for name, array in arrays.items()}, needed)
            if not (layout.stated and size is None) and (size is not None or shuffle is not None):
                _check_one_batch(arrays, needed, layout, size)
            self.rows = _count_rows(arrays, dict(islice(_first_axes(needed).items(), 1)), least=0) or 1
        self._step = self._size if self.axes else self.rows
        self.length: int | None = -(-self.rows // self._step)
        self.plan: dict[str, Any] = {"rows": self.rows, "batch_size": self._size, "shuffle": self._shuffle}

    def epoch(self, position: Position | None = None) -> Iterator[Batch]:
        """The batches after `position`."""
        rows = np.arange(self.rows)
        if position and self._shuffle:
            # NumPy promises that RandomState's draws never change, which a stored position relies on.
            rows = np.random.RandomState(np.random.PCG64(position.order)).permutation(self.rows)
        for start in range((position.batches if position else 0) * self._step, self.rows, self._step):
            yield Batch(self.whole, self._cut, self.axes, rows[start : start + self._step])

    def resume(self, position: Position, is_over: bool) -> Position:
        """`position`, with the checksum of this data. One in other data is refused."""
        checksums = [self._checksum()]
        if position.data not in ([], checksums):
            raise CheckpointError(_OTHER_DATA)
        return evolve(position, data=checksums)

    def _checksum(self) -> int:
        """Reads the arrays in pieces, as they may be mapped files."""
        crc = zlib.crc32(repr(sorted(self.axes.items())).encode())
        for value in sorted(self._needed, key=lambda value: value.name):
            array = np.atleast_1d((self._cut | self.whole)[value.name])
            step = max(1, 2**15 * len(array) // max(1, array.size))
            for start in range(0, len(array), step):
                crc = zlib.crc32(_as_bytes(value, array[start : start + step]).data, crc)
        return crc

    def _check_shapes(self) -> None:
        """A last short batch that does not fit should not wait for the end of the first epoch."""
        for length in {min(self._size, self.rows), self.rows % self._size} - {0}:
            shapes = {name: array.shape for name, array in self.whole.items()}
            for name, axis in self.axes.items():
                shapes[name] = (*self._cut[name].shape[:axis], length, *self._cut[name].shape[axis + 1 :])
            try:
                check_shapes(shapes, self._needed)
            except FeedError as error:
                raise FeedError(f"In a batch of {length} of the {self.rows} rows: {error}") from None


class Stream:
    """An iterable of batches, which is read anew in each epoch. Its `axes` serve only to count and to join rows."""

    def __init__(self, data: Iterable[Feeds], known: Mapping[str, Value], needed: Sequence[Value], layout: Layout):
        self._data, self._known, self._needed = data, known, needed
        stated = {value.name: layout.axes[value.name] for value in needed if value.name in layout.axes}
        self.axes, self.guessed = stated or _first_axes(needed), not stated
        self.once = isinstance(data, Iterator)
        self.plan: dict[str, Any] = {}
        self._rest: Iterator[Batch] | None = None  # of the epoch that is resumed
        try:
            self.length = len(data) if isinstance(data, Sized) else None
        except TypeError:  # as from PyTorch's DataLoader over a stream
            self.length = None

    def epoch(self, position: Position | None = None) -> Iterator[Batch]:
        rest, self._rest = self._rest, None
        return rest or (self._read() if position is None else map(self._with_checksum, self._read()))

    def resume(self, position: Position, is_over: bool) -> Position:
        """`position`, or the start of its epoch if the batches before it are others, as after a new shuffle."""
        # An iterable that varies its rows from epoch to epoch, as by augmentation, cannot be told from other data.
        repeats = isinstance(self._data, Sequence) or position.data[:1] == position.data[1:]
        batches = self.epoch(position)
        if position.data and (is_over or repeats):
            if sum(batch.checksum or 0 for batch in islice(batches, position.steps + 1)) != position.data[-1]:
                raise CheckpointError(_OTHER_DATA)
            batches = self.epoch(position)
        if is_over or not position.batches:
            return position
        checksums = [batch.checksum or 0 for batch in islice(batches, position.batches)]
        if len(checksums) == position.batches and position.checksum in (None, sum(checksums)):
            self._rest = batches
            return evolve(position, checksum=sum(checksums))
        if self.once:
            raise CheckpointError(_OTHER_DATA)
        return Position(position.plan, position.history, position.steps, data=position.data)

    def _read(self) -> Iterator[Batch]:
        feeds = None
        for feeds in self._data:
            check_feed_names(feeds, self._known, self._needed)
            arrays = {value.name: as_array(value.name, feeds[value.name]) for value in self._needed}
            rows = _count_rows(arrays, dict(islice(self.axes.items(), 1)), least=0)
            yield Batch(arrays, {}, self.axes, np.arange(max(rows, 1)))
        if feeds is None:
            raise FeedError("The data gave no batch. Give an iterable with at least one, each time that it is read.")

    def _with_checksum(self, batch: Batch) -> Batch:
        """It is the sum of those of the rows, so that an epoch's does not depend on their order."""
        crc, columns = 0, [np.empty((len(batch), 0), np.uint8)]
        for value in sorted(self._needed, key=lambda value: value.name):
            array, axis = np.asarray(batch.whole[value.name]), self.axes.get(value.name, 0)
            if value.name in self.axes and array.shape[axis : axis + 1] == (len(batch),) and value.dtype.kind != "O":
                columns.append(_as_bytes(value, array.swapaxes(0, axis)).reshape(len(batch), -1))
            else:
                crc = zlib.crc32(_as_bytes(value, array).data, crc)
        # A CRC is linear, so that one change to every row could cancel out in a plain sum.
        return evolve(batch, checksum=sum(zlib.crc32(row, crc) ** 3 % _PRIME for row in np.hstack(columns)))


def _cut_axes(arrays: Mapping[str, Array], needed: Sequence[Value], layout: Layout, size: int) -> dict[str, int]:
    """The axes of the layout, unless the data shows that the batch has a fixed size, by being longer than that."""
    axes = {name: layout.axes[name] for name, array in arrays.items() if name in layout.axes and array.ndim}
    fixed = {}
    for value in needed:
        declared, actual = value._type.shape or (), arrays[value.name].shape
        wrong = [at for at, (a, b) in enumerate(zip(declared, actual, strict=False)) if isinstance(a, int) and a != b]
        if len(wrong) == 1 and (wrong[0] == 0 or (declared[wrong[0]] == size and actual[wrong[0]] % size == 0)):
            fixed[value.name] = wrong[0]
    if layout.stated:
        rows = _lengths(arrays, axes).values()
        for name in layout.unsure:
            if name in arrays and arrays[name].ndim and len(arrays[name]) in rows:
                raise FeedError(f"{name!r} is as long as the rows. Add it to rows=, with its axis or with None.")
        return (fixed if axes else {}) | axes
    if not fixed:
        return axes
    rows = _lengths(arrays, fixed).values()
    symbolic = {value.name: 0 for value in needed if value.shape != () and not _is_fixed(value, 0)} | axes
    return {name: symbolic[name] for name, length in _lengths(arrays, symbolic).items() if length in rows} | fixed


def _check_one_batch(arrays: Mapping[str, Array], needed: Sequence[Value], layout: Layout, size: int | None) -> None:
    """Data with no known rows is taken whole, but only if that cannot be more than the batch that was asked for."""
    tensors = [value for value in needed if arrays[value.name].ndim]
    lengths = [(n, _is_fixed(value, at)) for value in tensors for at, n in enumerate(arrays[value.name].shape)]
    if all(_is_fixed(value, 0) for value in tensors) and (size is None or (size, True) in lengths):
        return
    lengths += [(len(arrays[value.name]), False) for value in tensors]
    if all(fixed or length <= (size or _BATCH_SIZE) for length, fixed in lengths):
        return
    if layout.stated:
        raise FeedError("rows= names no axis, so all the data is one batch. Leave out batch_size.")
    problem = layout.problem or "the shapes of the inputs are fixed"
    raise FeedError(f"The data cannot be cut into batches, as its rows are unclear: {problem}. {HOW_TO_STATE}")


def _is_fixed(value: Value, axis: int) -> bool:
    return value._type.shape is not None and isinstance(value._type.shape[axis], int)


def _first_axes(inputs: Sequence[Value]) -> dict[str, int]:
    """Where rows are not known, the first axes stand in for them: those that are not fixed, or else all."""
    tensors = [value for value in inputs if value.shape != ()]
    return {value.name: 0 for value in [value for value in tensors if not _is_fixed(value, 0)] or tensors}


def _lengths(arrays: Mapping[str, Array], axes: Mapping[str, int]) -> dict[str, int]:
    return {name: arrays[name].shape[axis] if axis < arrays[name].ndim else 0 for name, axis in axes.items()}


def _count_rows(arrays: Mapping[str, Array], axes: Mapping[str, int], least: int = 1) -> int:
    lengths = _lengths(arrays, axes)
    if len(set(lengths.values())) > 1 or any(length < least for length in lengths.values()):
        raise FeedError(
            f"The arrays have {lengths} rows. Give each the same number of rows, at least one. "
            'If one has no rows, say so, as in rows={"x": 0, "table": None}.'
        )
    return next(iter(lengths.values()), 0)


def _as_bytes(value: Value, array: Array) -> Array:
    """The elements as the input takes them, whichever dtype they come in."""
    array = convert(value.name, array, value.dtype)
    if array.dtype.kind == "O":
        return np.frombuffer(repr(array.tolist()).encode(), np.uint8)
    return array.reshape(-1).view(np.uint8)


def check_count(name: str, count: object, least: int) -> None:
    if not isinstance(count, Integral) or int(count) < least:
        raise ValueError(f"{name} is {count!r}. Give an int of {least} or more.")
