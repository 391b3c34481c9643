"""How a tensor in a file follows from a parameter: as a transpose, a reshape, some of its rows, or its gates."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np

from builder._ir.array import core
from builder._ir.value import Value
from verify._exports import Array

# Computes the stored tensor from its parameters. It takes values and NumPy arrays alike.
View = Callable[..., Any]

# For each of ONNX's gates, its place in PyTorch's order.
GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2)}
_MAX_PERMUTED_RANK = 5
_MAX_SEARCHED = 1 << 18  # elements of a table in which rows are looked up
_SAMPLE = 4096  # elements that tell enough about an array, which may be on disk


def same(x: Any) -> Any:
    return x


def transposed(x: Any, perm: Sequence[int] = (1, 0)) -> Any:
    return x.transpose(perm)


def reshaped(x: Any, shape: Sequence[int]) -> Any:
    return x.reshape(shape)


def sliced(x: Any, rows: slice, is_turned: bool) -> Any:
    return transposed(x[rows]) if is_turned else x[rows]


def picked(table: Any, rows: Array) -> Any:
    return (table if table.ndim == 2 else table.reshape(-1, table.shape[-1]))[rows]


def gathered(elements: Any, places: Array) -> Any:
    return (elements if elements.ndim == 1 else elements.reshape(-1))[places]


def exponential(x: Any) -> Any:
    return x.exp() if isinstance(x, Value) else np.exp(x)


def packed_gates(*pieces: Any, op: str, shape: Sequence[int]) -> Any:
    """The weights or biases of a recurrent op, from PyTorch's for each direction."""
    blocks = [piece.reshape(len(GATES[op]), -1)[np.array(GATES[op])] for piece in pieces]
    joined = core.op("Concat", *blocks, axis=0) if isinstance(blocks[0], Value) else np.concatenate(blocks)
    return joined.reshape(shape)


def unpacked_gates(packed: Array, op: str, index: int, count: int) -> Array:
    """The piece at `index` of the `count` that `packed_gates` has joined."""
    piece: Array = packed.reshape(count, len(GATES[op]), -1)[index, np.argsort(GATES[op])]
    return piece.reshape(-1, *packed.shape[2:])


def is_uniform(array: Array) -> bool:
    """Whether all elements seem equal, as in a fresh bias or scale. Unrelated tensors may then be equal too."""
    start = array.flat[:_SAMPLE]
    return bool((start == start[:1]).all()) and array.size > 0 and array.flat[-1] == start[0]


def is_transpose(array: Array, other: Array) -> bool:
    return array.ndim == 2 and array.shape == other.shape[::-1] and _equal(array, other.T)


def relate(stored: Array, parameter: Array, permuted: bool) -> View | None:
    """Finds the view that gives `stored`. With `permuted` a transpose comes first, as a symmetric matrix fits both."""
    if stored.dtype != parameter.dtype:
        return None
    rank = parameter.ndim
    orders = list(permutations(range(rank)))[1:] if stored.ndim == rank <= _MAX_PERMUTED_RANK else []
    turns: list[View] = [partial(transposed, perm=order) for order in orders]
    plain: list[View] = [same if stored.shape == parameter.shape else partial(reshaped, shape=stored.shape)]
    for view in [*turns, *plain] if permuted else [*plain, *turns]:
        if stored.size == parameter.size and _equal(view(parameter), stored):
            return view
    if not (rank and stored.shape[-1:] == parameter.shape[-1:] and 0 < parameter.size <= _MAX_SEARCHED):
        return None
    places = {row.tobytes(): index for index, row in enumerate(_rows(parameter))}
    rows = np.array([places.get(row.tobytes(), -1) for row in _rows(stored)], np.int64)
    if len(places) < len(_rows(parameter)) or (rows < 0).any():
        return None
    return partial(picked, rows=rows.reshape(stored.shape[:-1]))


def distinct_rows(stored: Array) -> tuple[Array, Array]:
    """The place of each distinct row's first use, and for each row of `stored` its number among the distinct ones."""
    numbers: dict[bytes, int] = {}
    rows = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in _rows(stored)], np.int64)
    return np.unique(rows, return_index=True)[1], rows.reshape(stored.shape[:-1])


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _equal(array: Array, other: Array) -> bool:
    if array.shape != other.shape:
        return False
    return np.array_equal(array.flat[:8], other.flat[:8]) and np.array_equal(array, other)
