"""Users' data, as batches."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from builder._ir.value import Value
from builder._runtime.feeds import Feeds, check_feed_names
from builder._train.data.arrays import ArraySource
from builder._train.data.rows import RowLayout
from builder._train.data.stream import IterableSource

Data: TypeAlias = Feeds | Iterable[Feeds]


def batches_of(
    data: Data,
    known: Mapping[str, Value],
    needed: Sequence[Value],
    layout: RowLayout,
    size: int | None,
    shuffle: bool | None = None,
) -> ArraySource | IterableSource:
    """Wraps a user's data as a source of batches. `shuffle` is None for inference, which no batching changes."""
    if is_table(data) and not isinstance(data, Mapping):
        table: Any = data
        data = {name: table[name] for name in table.columns if name in known}
    if isinstance(data, Mapping | np.ndarray) or not isinstance(data, Iterable):
        return ArraySource(data, known, needed, layout, size, shuffle)
    if isinstance(data, list | tuple):  # such as (x, y), which as validation data would fail only after an epoch
        for feeds in data:
            check_feed_names(feeds, known, needed)
    if size is not None:
        raise ValueError("The data is an iterable, whose items are batches already. Leave out batch_size.")
    return IterableSource(data, known, needed, layout)


def is_table(data: object) -> bool:
    """Whether the data holds arrays by name: a dict, or a DataFrame with a column for each input."""
    return isinstance(data, Mapping) or hasattr(data, "columns")
