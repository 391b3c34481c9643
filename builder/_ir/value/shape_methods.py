"""Value's methods that move elements, and its windows."""

# mypy: disable-error-code="misc"
# A mixin's `self` is a Value, which mypy cannot be told in any other way.

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from builder._ir import array
from builder._ir.value.calls import atomic

if TYPE_CHECKING:
    from builder._ir.dim import Dim
    from builder._ir.value import Axes, Operand, Value


class ShapeMethods:
    """The methods that change a value's shape."""

    __slots__ = ()

    @atomic
    def reshape(self: Value, *shape: Any) -> Value:
        """Gives the same elements another shape.

        Args:
            *shape: The sizes, one by one or as a sequence. Each is an int, a `Dim`, an int64 scalar value, or
                -1 for the size that is left.

        Example:
            >>> x = Builder().input("x", "float32", ["N", 3, 4])
            >>> x.reshape(x.shape[0], -1).shape
            ('N', 12)
        """
        return array.shapes.reshape(self, array.shapes.one_or_many(shape))

    def ravel(self: Value) -> Value:
        """Reshapes to a vector, like `flatten` in NumPy and PyTorch."""
        return array.core.op("Reshape", self, [-1])

    @atomic
    def flatten(self: Value, axis: int | None = None) -> Value:
        """Reshapes to a matrix, as ONNX's Flatten does: the axes before `axis` (by default 1) become its rows.

        Without an `axis`, a result of one column is refused, because the caller probably meant `ravel`.
        """
        if axis is None:
            array.habits.check_flatten(self)
        return array.core.op("Flatten", self, axis=1 if axis is None else axis)

    @atomic
    def transpose(self: Value, *axes: Any) -> Value:
        """Puts all axes in the given order, by default the reverse, as in NumPy. PyTorch's is `swapaxes`."""
        array.habits.check_transpose(self, axes)
        return array.shapes.transpose(self, array.shapes.one_or_many(axes))

    @property
    def T(self: Value) -> Value:
        """The value with its axes in reverse order."""
        return self.transpose()

    @property
    def mT(self: Value) -> Value:
        """The value with its last two axes exchanged: a stack of transposed matrices."""
        return self.swapaxes(-2, -1)

    def swapaxes(self: Value, axis1: int, axis2: int) -> Value:
        """Exchanges two axes, like PyTorch's `transpose`."""
        return array.shapes.swap_axes(self, axis1, axis2)

    @atomic
    def squeeze(self: Value, axis: Axes = None) -> Value:
        """Removes the given axes of size 1, by default all of them."""
        return array.shapes.squeeze(self, axis)

    @atomic
    def unsqueeze(self: Value, axis: int | Sequence[int]) -> Value:
        """Inserts axes of size 1 at the given positions of the result, like NumPy's `expand_dims`."""
        return array.shapes.unsqueeze(self, axis)

    @atomic
    def expand(self: Value, *shape: Any) -> Value:
        """Broadcasts to `shape`, which is given as for `reshape`. As in PyTorch, -1 keeps the size of an axis."""
        return array.shapes.expand(self, array.shapes.one_or_many(shape))

    @atomic
    def split(self: Value, size: int | Dim | Sequence[int | Dim], axis: int = 0) -> tuple[Value, ...]:
        """Cuts `axis` into parts of `size` elements, or of a list of sizes, as in PyTorch. The last may be shorter.

        For a number of parts, which is what `np.split` takes, use `chunk`.

        Example:
            >>> x = Builder().input("x", "float32", ["N", 5])
            >>> [part.shape for part in x.split(2, axis=1)]
            [('N', 2), ('N', 2), ('N', 1)]
        """
        return array.shapes.split(self, size, axis)

    @atomic
    def chunk(self: Value, chunks: int, axis: int = 0) -> tuple[Value, ...]:
        """Cuts `axis` into `chunks` parts of one size, but for a shorter last one, as in PyTorch."""
        return array.shapes.chunk(self, chunks, axis)

    def conv(self: Value, w: Operand, bias: Operand | None = None, **attrs: Any) -> Value:
        """Convolves with the kernel `w`. `attrs` are ONNX's: `strides`, `pads`, `dilations`, `group`, `auto_pad`."""
        return self._graph.emit("Conv", [self, w, bias], attrs, opset=self._graph.opset)[0]

    def max_pool(self: Value, kernel_shape: Sequence[int], **attrs: Any) -> Value:
        """Takes the maximum of each window. `attrs` are those of ONNX's MaxPool, so `strides` default to 1."""
        attrs["kernel_shape"] = kernel_shape
        return self._graph.emit("MaxPool", [self], attrs, opset=self._graph.opset)[0]

    def avg_pool(self: Value, kernel_shape: Sequence[int], **attrs: Any) -> Value:
        """Takes the mean of each window. `attrs` are those of ONNX's AveragePool, so `strides` default to 1."""
        attrs["kernel_shape"] = kernel_shape
        return self._graph.emit("AveragePool", [self], attrs, opset=self._graph.opset)[0]

    @atomic
    def pad(
        self: Value,
        pads: Operand,
        constant_value: Operand | None = None,
        *,
        mode: str = "constant",
        axes: Sequence[int] | None = None,
    ) -> Value:
        """Pads as ONNX's Pad does. `pads` lists all starts and then all ends, or a (start, end) pair for each axis."""
        return array.shapes.pad(self, pads, constant_value, mode, axes)
