"""Picks a convolution's form by an estimate of a whole step's cost, and builds those for images in HWNC order.

Costs are in multiply-adds for one image, forward and backward together.
"""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from builder._cpu import bands
from builder._cpu.layout import Layout, is_image
from builder._cpu.native import tiles
from builder._cpu.nchw import blocked, shifts
from builder._cpu.nchwc import block_size
from builder._cpu.winograd import Tiling, tilings
from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import CustomGradient, Node
from builder._ir.value import Value
from builder._ops.families.conv import LARGE_IMAGE, fixed_windows, windows_of
from verify._exports import FLOAT32, Array, Window

_MIN_WORK = 50_000  # below it, starting the extra ops costs more than they save
_MAX_SIDE = 128  # the matrices grow with its square, and beyond it they never pay
_DIRECT = 1.4  # how much slower than a matrix product Conv and its gradients run
_SMALL_DIRECT = 3  # the same on small images, where the kernel's gradient is a Conv with a large window
_COPIES = 12  # of its input and its result that a blocked convolution's step costs, beside the shifted ones
_KERNEL_COPIES = 30  # as many plain copies as the transposes of its kernel and its gradient cost
_THIN = 2  # how much slower than a large product that with a transform's small matrix runs
_MIN_DENSITY = 0.99  # a stray zero, as a kernel that was stored in 16 bits has, is no mask
_FEW_PIXELS = 36, 64  # of a small image: with few channels, and with many
_MIN_DEPTH = 32  # the channels from which generated transforms pay
_TRAFFIC = 25  # the cost of writing an element and reading it back


def lowered(node: Node, layout: Layout, input_needs_gradient: bool, stored: Array | None) -> Value | None:
    """Returns the result of a Conv or a ConvTranspose in a faster form, if there is one.

    `stored` is the kernel's array, if the kernel is a weight and not computed from one.
    """
    if any(isinstance(frame, CustomGradient) for frame in node.frame.chain):
        return None
    y = _as_products(node, layout, input_needs_gradient, stored) if node.op == "Conv" else None
    return y if y is not None or _is_tiny(node) else shifts.with_shifted_gradient(node)


def _is_tiny(node: Node) -> bool:
    kernel, result = node.operands[1]._type.shape, node.y._type.shape
    work = None if kernel is None or result is None else math.prod([*kernel, *result[2:]])
    return isinstance(work, int) and work < _MIN_WORK


def _as_products(node: Node, layout: Layout, input_needs_gradient: bool, stored: Array | None) -> Value | None:
    x, w, *bias = node.operands
    if not (is_image(x) and is_image(node.y) and core.fixed_shape(w)) or node.attr("group") != 1:
        return None
    windows = fixed_windows(node) or windows_of(node)
    if _is_tiny(node) or any(window.same for window in windows):
        return None
    filters, *patch = w.shape
    has_small_patches = math.prod(patch) <= max(2.5 * filters, 100) and math.prod(patch[1:]) > 1
    if not input_needs_gradient and has_small_patches and max(node.y.shape[2:]) <= _MAX_SIDE:
        return layout.to_nchw(_by_patches(x, w, bias, windows), node.y)
    in_pairs, depth = stored is not None and _is_dense(stored), min(core.dims(w)[:2])
    direct, in_bands = _direct_cost(node, windows, x in layout), _bands_cost(node, windows, x in layout)
    plan = _cheapest(x, w, windows, min(direct, in_bands), in_pairs)
    # Matrices are easier to beat than the Conv, above all on large images, whose transforms outgrow the cache.
    is_large = 2 * max(x.shape[2:]) > _MAX_SIDE
    is_deep = depth >= _MIN_DEPTH * (0.5 if plan else 4 if in_bands < direct else 2 if is_large else 1)
    if layout.native and in_pairs and tiles.fits(windows) and is_deep and not _is_small(x.shape[2:], depth):
        y = tiles.convolve(layout.to_hwnc(x), w, windows)
    elif plan:
        y = _by_tiles(layout.to_hwnc(x), w, *plan)
    elif in_bands < direct:
        return layout.to_nchw(bands.convolve(layout.to_hwnc(x), w, bias, windows), node.y)
    else:
        return None
    return layout.to_nchw(y + layout.per_channel(bias[0], y) if bias else y, node.y)


def _is_small(sizes: core.Dims, depth: int) -> bool:
    """Whether one matrix for both axes transforms an image fastest."""
    return bool(math.prod(sizes) <= np.clip(depth // 8, *_FEW_PIXELS))


def _is_dense(kernel: Array) -> bool:
    """Whether a kernel is neither masked nor pruned.

    Tiles of two outputs add taps up, so in them a zero tap hides its input only up to rounding.
    """
    used = np.count_nonzero(kernel, axis=(2, 3))
    return bool(used.sum() >= _MIN_DENSITY * np.count_nonzero(used) * kernel[0, 0].size)


def _by_patches(x: Value, w: Value, bias: Sequence[Value], windows: Sequence[Window]) -> Value:
    """Convolves by im2col. That suits a first layer, whose few channels make small patches and need no gradient."""
    batch, channels, height, width = core.dims(x)
    down, across = windows
    counts = down.count(height), across.count(width)
    x = x.flatten(1).T.reshape(channels, height, width, batch)
    x = x.pad([(window.begin, window.end) for window in windows], axes=[1, 2])
    places = np.arange(math.prod(core.dims(x)[:3])).reshape(x.shape[:3])
    taps = places[:, :: down.dilation, :: across.dilation][:, : down.kernel, : across.kernel].reshape(-1, 1)
    corners = places[0, :: down.stride, :: across.stride][: counts[0], : counts[1]][:, None]
    x, matrix, reads = x.flatten(3), w.flatten(1).T, x._graph.constant(taps) + corners
    if bias:  # as one more tap, which reads a row of ones
        x, matrix = x.pad([(0, 1)], 1, axes=[0]), op("Concat", matrix, bias[0].unsqueeze(0), axis=0)
        reads = reads.pad([(0, 1)], places.size, axes=[1])
    # One product for each row of the result, so that threads share the sum that is the kernel's gradient.
    patches = op("Gather", x, reads).reshape(counts[0], matrix.shape[0], counts[1] * batch)
    return (patches.mT @ matrix.unsqueeze(0)).reshape(*counts, batch, w.shape[0])


def _by_tiles(image: Value, w: Value, down: Tiling, across: Tiling) -> Value:
    height, width, batch, channels = core.dims(image)
    filters, rows, columns = w.shape[0], down.points * down.tiles, across.points * across.tiles
    taps = np.kron(down.taps, across.taps).astype(FLOAT32)
    u = w if taps.size == 1 else op("Gemm", taps, w.flatten(2), transB=1)
    if _is_small([height, width], min(channels, int(filters))):
        return _by_whole_images(image, u.reshape(-1, filters, channels), down, across)

    v = _times(down.inputs.reshape(rows, height), image.flatten(1))
    v = _times(across.inputs.reshape(columns, width), v.reshape(rows, width, batch * channels))
    if across.points == 1:
        v, u = v.reshape(down.points, down.tiles * across.tiles * batch, channels), u.reshape(-1, filters, channels)
    else:
        v = v.reshape(down.points, down.tiles, across.points, across.tiles * batch, channels)
        u = u.reshape(down.points, 1, across.points, filters, channels)
    y = (v @ u.swapaxes(-1, -2)).reshape(rows, columns, batch * filters)

    y = _times(across.outputs.reshape(-1, columns), y)
    y = _times(down.outputs.reshape(-1, rows), y.flatten(1))
    return y.reshape(len(down.outputs), len(across.outputs), batch, filters)


def _by_whole_images(image: Value, u: Value, down: Tiling, across: Tiling) -> Value:
    """Transforms both axes at once. Then all tiles share a product, and a transformed kernel has one gradient."""
    (height, width, batch, channels), (points, filters, _) = core.dims(image), core.dims(u)
    inputs = np.einsum("pth,quw->pqtuhw", down.inputs, across.inputs).reshape(-1, height * width)
    outputs = np.einsum("hpt,wqu->hwpqtu", down.outputs, across.outputs).reshape(-1, len(inputs))
    v = _times(inputs, image.flatten(2)).reshape(points, down.tiles * across.tiles * batch, channels)
    y = _times(outputs, (v @ u.swapaxes(1, 2)).reshape(len(inputs), batch * filters))
    return y.reshape(len(down.outputs), len(across.outputs), batch, filters)


def _times(matrix: Array, x: Value) -> Value:
    return x if _is_identity(matrix) else op("MatMul", matrix.astype(FLOAT32), x)


def _is_identity(matrix: Array) -> bool:
    return np.array_equal(matrix, np.eye(len(matrix)))


def _direct_cost(node: Node, windows: Sequence[Window], is_hwnc: bool) -> float:
    w = node.operands[1]
    before, after = (math.prod(core.dims(value)[1:]) for value in (node.x, node.y))
    transposes: float = (4 if is_hwnc else 1) * (before + after)
    if all(window.stride == 1 for window in windows) and blocked.gains(node.y, w.shape) and shifts.gains(node.y, w):
        margins = math.prod(1 + (window.extent - 1) / n for window, n in zip(windows, node.y.shape[2:], strict=True))
        copies = (_COPIES + int(w.shape[2])) * margins * (before + after)
        return float(3 * after * w.size / w.shape[0] + (copies + transposes) * _TRAFFIC)
    patches: float = after * int(w.size) / int(w.shape[0]) ** 2
    slowdown = _DIRECT if before >= LARGE_IMAGE else _SMALL_DIRECT
    return 3 * patches * (int(w.shape[0]) * slowdown + _TRAFFIC) + transposes * _TRAFFIC


def _bands_cost(node: Node, windows: Sequence[Window], is_hwnc: bool) -> float:
    """A large image is not worth moving to HWNC order: its batch is small, which makes the runs in that order short."""
    w, (_, filters, height, width) = node.operands[1], core.dims(node.y)
    if not (bands.fits(w, windows) and blocked.gains(node.y, w.shape)):
        return math.inf
    if max(height, width) > (_MAX_SIDE if is_hwnc else _MAX_SIDE / 2):
        return math.inf
    before, after = (math.prod(core.dims(value)[1:]) for value in (node.x, node.y))

    def slowdown(outputs: int) -> float:
        """Fewer filters than a set leave registers idle, and so do the pixels at the edges."""
        return float(0.5 + 1.1 / min(outputs // block_size(), bands.FILTER_SET)) * (1 + 1 / int(width))

    products = height * width * w.size * (2 * slowdown(filters) + slowdown(int(w.shape[1])))
    overlap = 1 + (windows[0].kernel - 1) / bands.band_height(filters, height, width)
    copies = (4 + 2 * overlap) * before + 5 * after + _KERNEL_COPIES * w.size / core.USUAL_SIZE
    return float(products + copies * _TRAFFIC)


def _cheapest(
    x: Value, w: Value, windows: Sequence[Window], limit: float, in_pairs: bool
) -> tuple[Tiling, Tiling] | None:
    (batch, channels, height, width), filters = core.dims(x), int(w.shape[0])
    if max(height, width, *(window.kernel for window in windows)) > _MAX_SIDE:
        return None

    def transform(matrix: Array, others: int) -> float:
        return 0 if _is_identity(matrix) else 2 * others * (_THIN * matrix.size + _TRAFFIC * max(matrix.shape))

    def cost(plan: tuple[Tiling, Tiling]) -> float:
        down, across = plan
        rows, columns = down.points * down.tiles, across.points * across.tiles
        kernels = down.points * across.points * channels * filters
        copies = 4 + (down.tiles if across.points > 1 else 1)  # each row of tiles has its own gradient of them
        return float(
            transform(down.inputs.reshape(rows, height), width * channels)
            + transform(across.inputs.reshape(columns, width), rows * channels)
            + 3 * rows * columns * channels * filters
            + transform(across.outputs.reshape(-1, columns), rows * filters)
            + transform(down.outputs.reshape(-1, rows), len(across.outputs) * filters)
            + kernels * copies * 1.5 * _TRAFFIC / max(batch if isinstance(batch, int) else core.USUAL_SIZE, 1)
        )

    best = min(product(tilings(windows[0], height, in_pairs), tilings(windows[1], width, in_pairs)), key=cost)
    return best if cost(best) < limit else None
