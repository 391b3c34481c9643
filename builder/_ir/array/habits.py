"""Refuses the calls that mean one thing in NumPy, PyTorch or ONNX, and would silently give another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from builder._ir.value import Value
from builder._util.errors import BuildError
from builder._util.origin import Origin


class Habits:
    """A record of the user's earlier calls on a graph, by which such a mistake is recognized in a later call."""

    def __init__(self, origin: Callable[[], Origin]) -> None:
        self._origin = origin
        self._unknown_size: str | None = None  # where the user's Python last got a constant for a run-time size
        self.max_results: set[Value] = set()  # of `x.max(1)` and `x.min(1)`, which in PyTorch are pairs

    def note_unknown_size(self, event: str) -> None:
        self._unknown_size = f"at {self._origin()} {event}"

    def check_bool_operand(self, operand: object) -> None:
        """Refuses a Python bool that may come from comparing a size that is known only at run time."""
        if isinstance(operand, bool) and self._unknown_size:
            raise BuildError(
                f"{self._origin()}: an operand is Python's {operand}, which stays so for every size, and "
                f"{self._unknown_size}. Compare sizes at run time, as in x.length(0) == 1, and write and, or, not as "
                f"&, |, ~. If you mean a constant, give np.bool_({operand})."
            )


def check_flatten(x: Value) -> None:
    """Refuses a `.flatten()` that gives one column, which would silently broadcast against a vector to a matrix."""
    shape = x._type.shape
    if shape and all(size == 1 for size in shape[1:]):
        raise BuildError(
            f"{x._graph.origin()}: .flatten() keeps the first axis, so {x._type} would give a matrix of one column. "
            "For a vector, as in NumPy and PyTorch, use .ravel(). For the column, use .flatten(1)."
        )


def check_transpose(x: Value, axes: Sequence[Any]) -> None:
    """Refuses two axes where PyTorch (a pair to swap) and NumPy (a new order) differ: all but a matrix's (1, 0)."""
    if len(axes) != 2 or not all(isinstance(axis, Integral) for axis in axes):
        return
    shape = x._type.shape
    if (axes[0] in (0, -2) and axes[1] in (1, -1)) or (shape is not None and len(shape) > 2):
        pair = f"({axes[0]}, {axes[1]})"
        effect = "changes nothing" if shape is None or len(shape) == 2 else "lacks an axis"
        raise BuildError(
            f"{x._graph.origin()}: .transpose takes the new order of all axes, as in NumPy, so for {x._type} "
            f".transpose{pair} {effect}. To swap two axes, as in PyTorch, use .swapaxes{pair}."
        )


def check_index(x: Value, key: object) -> None:
    """Refuses `x.max(1)[0]`, which gives the values in PyTorch, and would give the first row here."""
    if isinstance(key, int) and key in (0, 1, -1) and x in x._graph.habits.max_results:
        raise BuildError(
            f"{x._graph.origin()}: .max and .min give only the values, as in NumPy, and not PyTorch's pair of values "
            f"and indices. Use {x.name!r} as it is, and .argmax or .argmin for the indices. "
            "To take a row of it, name the axis, as in .max(axis=1)[0]."
        )
