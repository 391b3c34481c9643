"""Large matrix products on onnxruntime's kernel for pointwise convolutions.

With AVX-512 it is a fifth faster than its Gemm, and two fifths faster than one that transposes its first operand. It
reads and writes a matrix in blocks: [columns / block, rows, block]. If a run has few rows, an If picks the Gemm.
"""

import math

from attrs import frozen

from builder._cpu.nchwc import block_size, emit, swap_blocks
from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.branches import choose
from builder._ir.value import Value

_MIN_ROWS = 256  # with fewer, reordering costs as much as the kernel saves
_MIN_BLOCK = 16  # with narrower registers the kernel is no faster than a Gemm
# Multiply-adds for each element of the input and the result, since those may need reordering.
_MIN_DEPTH, _MIN_FROZEN_DEPTH = 64, 192
_CACHED_WEIGHT = 2**18  # elements
_MAX_WEIGHT = 2**24  # elements, since the weight is copied


def gains(rows: int, depth: int, width: int, is_trained: bool) -> bool:
    """Whether blocks are faster for a weight of [depth, width], given a guess at the number of rows."""
    least = (_MIN_DEPTH if is_trained else _MIN_FROZEN_DEPTH) * (depth + width)
    if rows < _MIN_ROWS or not least <= depth * width <= _MAX_WEIGHT or block_size() < _MIN_BLOCK:
        return False
    return depth % block_size() == width % block_size() == 0


@frozen(eq=False)
class Linear:
    """`x @ weight + bias`, or the same with `weight.T`, and optionally a Relu. `x` is in blocks."""

    x: Value
    weight: Value
    transposes: bool
    bias: Value | None = None
    relu: bool = False

    def blocks(self) -> Value:
        rows, (depth, width) = core.dims(self.x)[1], core.dims(self.weight)[:: -1 if self.transposes else 1]

        def by_blocks() -> Value:
            kernel = (_transposed if self.transposes else _reordered)(self.weight).reshape(width, depth, 1, 1)
            # Made last, so that onnxruntime first runs what leads to it, and keeps no reordered weight waiting.
            image = self.x.reshape(1, depth, rows, 1)
            bias, attrs = [] if self.bias is None else [self.bias], {"activation": "Relu"} if self.relu else {}
            return emit("Conv", [image, kernel, *bias], (1, width, rows, 1), **attrs)

        def by_rows() -> Value:
            y = op("Gemm", from_blocks(self.x), self.weight, self.bias, transB=int(self.transposes))
            return _reordered(y.relu() if self.relu else y)

        return choose(rows >= _fewest_rows(depth * width), by_blocks, by_rows).reshape(
            width // block_size(), rows, block_size()
        )


def weight_gradient(narrow: Value, wide: Value, transposed: bool) -> Value:
    """`narrow.T @ wide`, or its transpose. `wide` is in blocks. It is the kernel, and the rows are the channels."""
    (rows, height), (count, _, block) = core.dims(narrow), core.dims(wide)
    width = count * block

    def by_blocks() -> Value:
        y = emit("Conv", [_transposed(narrow), wide.reshape(width, rows, 1, 1)], (1, width, height, 1))
        if transposed:
            return emit("ReorderOutput", [y], y.shape, channels=width)
        return swap_blocks(y.reshape(1, count, 1, height * block))

    def by_rows() -> Value:  # no branch ends in a Reshape, which would have to copy there
        return op("Gemm", *(narrow, from_blocks(wide))[:: -1 if transposed else 1], transA=1)

    fits = rows >= _fewest_rows(height * width) + rows % block * rows  # enough of them, and in whole blocks
    return choose(fits, by_blocks, by_rows).reshape((width, height) if transposed else (height, width))


def to_blocks(x: Value) -> Value:
    """The blocks of the matrix whose rows are the runs along the last axis."""
    *sizes, width = core.dims(x)
    return _reordered(x).reshape(width // block_size(), math.prod(sizes), block_size())


def from_blocks(x: Value) -> Value:
    count, rows, block = core.dims(x)
    return swap_blocks(x.reshape(1, count, 1, rows * block)).reshape(rows, count * block)


def _fewest_rows(weight_size: int) -> int:
    """With fewer a Gemm is faster, though its operands must leave their blocks. It does not copy the weight."""
    return 16 if weight_size <= _CACHED_WEIGHT else 128


def _reordered(x: Value) -> Value:
    *sizes, width = core.dims(x)
    return swap_blocks(x.reshape(1, math.prod(sizes), 1, width))


def _transposed(matrix: Value) -> Value:
    """The blocks of the matrix's transpose, as an image."""
    shape = 1, *core.dims(matrix), 1
    return emit("ReorderInput", [matrix.reshape(shape)], shape)
