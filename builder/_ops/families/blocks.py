"""Ops that move blocks of an image."""

import math

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import element, first_int
from builder._ops.decompositions import decompose, decomposition
from builder._ops.scatter_add import add_at
from builder._ops.versions import Rewritten, Unsupported, down_from
from verify._exports import at_least_float32, read_windows

# Decompositions


@decomposition("DepthToSpace")
def _depth_to_space(node: Node) -> Value:
    (batch, channels, height, width), block = core.dims(node.x), node.attr("blocksize")
    depth = channels // block**2
    if node.attr("mode") == "CRD":
        blocks = node.x.reshape(batch, depth, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    else:
        blocks = node.x.reshape(batch, block, block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    return blocks.reshape(batch, depth, height * block, width * block)


@decomposition("SpaceToDepth")
def _space_to_depth(node: Node) -> Value:
    (batch, channels, height, width), block = core.dims(node.x), node.attr("blocksize")
    blocks = node.x.reshape(batch, channels, height // block, block, width // block, block)
    blocks = blocks.transpose((0, 1, 3, 5, 2, 4) if node.attr("mode") == "CRD" else (0, 3, 5, 1, 2, 4))
    return blocks.reshape(batch, channels * block**2, height // block, width // block)


@decomposition("Col2Im")
def _col_to_im(node: Node) -> Value:
    """Adds up the blocks one axis at a time."""
    x, image_shape, block_shape = node.operands
    rank = first_int(image_shape.size, block_shape.size)
    if rank is None:
        raise Unsupported("The number of spatial axes is unknown. Give image_shape a fixed length.")
    sizes, kernel = ([element(vector, axis) for axis in range(rank)] for vector in (image_shape, block_shape))
    windows = read_windows(node.attr, kernel)
    counts = [window.count(size) for window, size in zip(windows, sizes, strict=True)]
    batch, depth, _ = core.dims(x)
    channels = depth // math.prod(kernel)
    x = x.astype(at_least_float32(x.dtype)).reshape(batch, channels, *kernel, *counts)
    x = x.transpose(0, 1, *(2 + axis + side for axis in range(rank) for side in (0, rank)))
    x = x.reshape(batch, channels, *(taps * count for taps, count in zip(kernel, counts, strict=True)))
    for axis, (window, size, count) in enumerate(zip(windows, sizes, counts, strict=True), 2):
        within = core.arange(x._graph, window.kernel).unsqueeze(1) * window.dilation
        positions = within + core.arange(x._graph, count) * window.stride
        padded = add_at(x, positions, axis, window.begin + size + window.end)
        x = op("Slice", padded, [window.begin], [window.begin + size], [axis])
    return x.astype(node.x.dtype)


# Versions


@down_from(11, "DepthToSpace")
@down_from(28, "SpaceToDepth")
def reorder_by_reshaping(node: Node) -> Rewritten:
    return decompose(node) if node.attr("mode") == "CRD" else None
