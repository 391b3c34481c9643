"""Users' data, as batches."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from builder._ir.value import Value
from builder._runtime.feeds import Feeds, check_feed_names
from builder._train.data.arrays import Arrays
from builder._train.data.rows import Layout
from builder._train.data.stream import Stream

Data: TypeAlias = Feeds | Iterable[Feeds]


def batches_of(
    data: Data,
    known: Mapping[str, Value],
    needed: Sequence[Value],
    layout: Layout,
    size: int | None,
    shuffle: bool | None = None,
) -> Arrays | Stream:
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
