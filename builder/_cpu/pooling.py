"""Small pools without indices: one axis at a time, as the maximum or the sum of what each tap reads."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from builder._autodiff.custom import custom_gradient
from builder._cpu.layout import Layout, is_image
from builder._cpu.nchw.shifts import phases
from builder._cpu.packed_weights import zero_after
from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from verify._exports import FLOAT32, INT64, Window, read_windows

_MAX_KERNEL = 4
_MIN_SIZE = 4096  # below it, starting the extra ops costs more than they save
_LARGE = 2**17  # elements whose memory is worth a few more ops


def lower_pool(layout: Layout, node: Node) -> Rewritten:
    """Replaces a MaxPool whose windows overlap little, or an AveragePool whose windows tile its input."""
    x = node.x
    if len(node.outputs) > 1 or x.dtype != FLOAT32 or x.shape is None or node.y.shape is None:
        return None
    windows, is_max = read_windows(node.attr, node.attr("kernel_shape")), node.op == "MaxPool"
    if not is_max and set(node.y.shape[2:]) == {1} and all(map(_covers, windows, x.shape[2:])):
        return [core.shaped_like(op("GlobalAveragePool", x), node.y)]
    if not all(map(_is_plain, windows, x.shape[2:])) or not (is_max or all(map(_tiles, windows, x.shape[2:]))):
        return None
    pool = partial(_max_pool if is_max else _average_pool, layout.native)
    if x in layout and is_image(node.y):
        return [layout.to_nchw(pool(layout.to_hwnc(x), windows, 0), node.y)]
    # The gradient of cropping a symbolic size is a Pad that needs opset 11.
    if core.usual_count(x) < _MIN_SIZE or x._graph.opset < 11:
        return None
    return [core.shaped_like(pool(x, windows, 2), node.y)]


def _covers(window: Window, size: object) -> bool:
    """Whether a window holds a whole axis and no padding. With `ceil_mode` it may be much longer than the axis."""
    is_unpadded = not (window.begin or window.end or window.same)
    return is_unpadded and window.dilation == 1 and isinstance(size, int) and 0 < size <= window.kernel


def _is_plain(window: Window, size: object) -> bool:
    if window.same or not window.stride <= window.extent == window.kernel <= min(_MAX_KERNEL, 2 * window.stride - 1):
        return False
    has_windows = size > 0 and window.count(size) > 0 if isinstance(size, int) else not window.ceil_mode
    return has_windows and max(window.begin, window.end) < window.kernel


def _tiles(window: Window, size: object) -> bool:
    overhangs = isinstance(size, int) and window.span(window.count(size)) > size
    return window.kernel == window.stride and not (window.begin or window.end or overhangs)


def _average_pool(native: bool, x: Value, windows: Sequence[Window], first_axis: int) -> Value:
    return _pool(native, x, windows, first_axis, operator.add) / math.prod(window.kernel for window in windows)


def _max_pool(native: bool, x: Value, windows: Sequence[Window], first_axis: int) -> Value:
    node = x._node
    # A Relu can wait until there are fewer elements. A bias cannot, since its rounding makes ties.
    if node and node.op == "Relu":
        return _max_pool(native, node.x, windows, first_axis).relu()
    return _pool(native, x, windows, first_axis, partial(_larger, native))


def _pool(
    native: bool, x: Value, windows: Sequence[Window], first_axis: int, combine: Callable[[Value, Value], Value]
) -> Value:
    """The last axis goes first, so that the first of equal maxima wins, as in MaxPool."""
    sizes = core.dims(x)
    for axis, window in reversed(list(enumerate(windows, first_axis))):
        x, sizes[axis] = reduce(combine, _taps(native, x, window, sizes, axis)), window.count(sizes[axis])
    return x.reshape(sizes)


def _taps(native: bool, x: Value, window: Window, sizes: core.Dims, axis: int) -> Sequence[Value]:
    """What each tap of a window reads along an axis of `x`, which has the `sizes`. The padding is minus infinity."""
    outer, size, run = math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])
    x, count = x.reshape(outer, size * run), window.count(size)
    split = partial(phases, count=window.stride, run=run, strided=native)
    if _tiles(window, size):
        return split(shapes.crop(x, [1], [0], [count * window.stride * run]), outer * count)
    length = count + (window.kernel - 1) // window.stride
    x = x.pad([(window.begin * run, (length * window.stride - window.begin - size) * run)], -math.inf, axes=[1])
    parts = [part.reshape(outer, length * run) for part in split(x, outer * length)]
    places = (divmod(tap, window.stride) for tap in range(window.kernel))
    return [shapes.crop(parts[phase], [1], [first * run], [count * run]) for first, phase in places]


def _larger(native: bool, a: Value, b: Value) -> Value:
    y, second = op("Max", a, b), b > a
    if not native and core.usual_count(y) >= _LARGE:
        # Unless the result waits for the mask, onnxruntime keeps `a` and `b` to compute it in the backward pass.
        y = core.shaped_like(op("Unsqueeze", y, zero_after(second).astype(INT64).unsqueeze(0)).reshape(core.dims(y)), y)
    return custom_gradient(a._graph, y, [a, b], lambda g: [where(second, 0, g), where(second, g, 0)])
