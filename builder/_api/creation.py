"""The Builder's methods that make a tensor from a shape."""

from collections.abc import Sequence
from typing import TypeAlias

from numpy.typing import DTypeLike

from builder._api.base import BuilderBase
from builder._ir.array import creation
from builder._ir.dim import Dim
from builder._ir.value import Operand, Value

Size: TypeAlias = int | Dim | str | Value
Shape: TypeAlias = Size | Sequence[Size]


class CreationMethods(BuilderBase):
    """Filled tensors, ranges and random numbers, whose sizes may be symbolic."""

    def zeros(self, shape: Shape, dtype: DTypeLike = "float32") -> Value:
        """Makes a tensor of zeros.

        Args:
            shape: The sizes. Each is an int, a `Dim`, the name of an input's size, or an integer scalar value.
            dtype: A NumPy dtype, or its name.

        Example:
            >>> b = Builder()
            >>> x = b.input("x", "float32", ["N", 3])
            >>> b.zeros((x.shape[0], 8)).shape
            ('N', 8)
        """
        return self.full(shape, 0, dtype)

    def ones(self, shape: Shape, dtype: DTypeLike = "float32") -> Value:
        """Makes a tensor of ones. `shape` is as for `zeros`."""
        return self.full(shape, 1, dtype)

    def full(self, shape: Shape, fill_value: Operand, dtype: DTypeLike | None = None) -> Value:
        """Makes a tensor of one number or value. By default a Python float gives float32, and an int int64."""
        with self._graph.journal:
            return creation.full(self._graph, shape, fill_value, dtype)

    def arange(
        self,
        start: Size | float,
        stop: Size | float | None = None,
        step: Size | float = 1,
        dtype: DTypeLike | None = None,
    ) -> Value:
        """Counts from `start` to below `stop`, or from 0 to below the only bound. Integers give int64.

        Example:
            >>> b = Builder()
            >>> tokens = b.input("tokens", "int64", ["N", "T"])
            >>> b.arange(tokens.shape[1])
            <Value 'Range_0': int64 [T]>
        """
        with self._graph.journal:
            return creation.arange(self._graph, start, stop, step, dtype)

    def eye(self, rows: Size, columns: Size | None = None, k: int = 0, dtype: DTypeLike = "float32") -> Value:
        """Makes a matrix with ones on the `k`th diagonal above the main one, and zeros elsewhere."""
        with self._graph.journal:
            return creation.eye(self._graph, rows, columns, k, dtype)

    def rand(self, shape: Shape = (), dtype: DTypeLike = "float32") -> Value:
        """Draws uniform numbers from 0 to below 1, anew in each run. They follow from the builder's seed."""
        with self._graph.journal:
            return creation.uniform(self._graph, shape, dtype)

    def randn(self, shape: Shape = (), dtype: DTypeLike = "float32") -> Value:
        """Draws standard normal numbers, anew in each run. They follow from the builder's seed."""
        with self._graph.journal:
            return creation.normal(self._graph, shape, dtype)
