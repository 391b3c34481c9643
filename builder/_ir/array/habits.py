"""Refuses the calls that mean one thing in NumPy, PyTorch or ONNX, and would silently give another."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from builder._ir.value import Value
from builder._util.errors import BuildError


def check_flatten(x: Value) -> None:
    """A column where a vector was meant broadcasts against another vector to a matrix."""
    shape = x._type.shape
    if shape and all(size == 1 for size in shape[1:]):
        raise BuildError(
            f"{x._graph.origin()}: .flatten() keeps the first axis, so {x._type} would give a matrix of one column. "
            "For a vector, as in NumPy and PyTorch, use .ravel(). For the column, use .flatten(1)."
        )


def check_transpose(x: Value, axes: Sequence[Any]) -> None:
    """Two axes are a pair to swap in PyTorch, and a new order in NumPy. The two agree only on a matrix's (1, 0)."""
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
    """PyTorch's `x.max(1)` is a pair, whose items are not the first two rows."""
    if isinstance(key, int) and key in (0, 1, -1) and x in x._graph.maxima:
        raise BuildError(
            f"{x._graph.origin()}: .max and .min give only the values, as in NumPy, and not PyTorch's pair of values "
            f"and indices. Use {x.name!r} as it is, and .argmax or .argmin for the indices. "
            "To take a row of it, name the axis, as in .max(axis=1)[0]."
        )
