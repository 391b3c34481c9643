"""Resize.

It is one linear map for each axis, in which an output reads a few neighbouring inputs. The rule does not derive
their weights: it has the same Resize reveal them on a small probe. So every mode needs the same code, and ties
round just as they did in the forward pass.

Row p of the probe is a comb, with ones at p, p + period, p + 2 * period... No output reads two teeth of one comb,
so the resized comb holds the weight of a single tooth. A second comb, whose teeth are numbered, tells which.
"""

import math
from typing import Any

from builder._array import core, shapes
from builder._array.core import op
from builder._array.elementwise import where
from builder._autodiff.registry import REMARKS, gradient
from builder._autodiff.rules.gather import scatter_along
from builder._graph.branches import branch
from builder._graph.node import Node
from builder._opsets import resize
from builder._opsets.resize import ROI, SCALES, SIZES, element, resized_axes, setting
from builder._opsets.steps import Inexact, emit_at
from builder._value import Value
from verify._types import FLOAT32, at_least_float32

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_LONGEST_DENSE = 1024  # up to here a dense matrix is faster than a scatter
_MOST_TEETH = 2**22  # a float32 quotient still tells so many apart

REMARKS["Resize"] = (
    f"For X only, along axes of up to {_MOST_TEETH:,} elements. Refused where onnxruntime departs from the spec: "
    "some cubic or antialiased resizes with the channels last."
)


@gradient("Resize")
def resized(node: Node, g: Value) -> Value:
    factors = resize.repeats(node)
    if factors and factors[:2] == [1, 1] and 3 <= len(factors) <= 5:
        return op("AveragePool", g, kernel_shape=factors[2:], strides=factors[2:]) * math.prod(factors)
    scales = resize.known_scales(node)
    g = g if g.shape is not None else g.reshape([g.length(axis) for axis in range(len(scales))])
    _check_channels_last(node, g, scales)
    reshapes = (core.shape_of(node.x) != core.shape_of(g)).any()
    g = g.astype(at_least_float32(g.dtype))
    for axis in resized_axes(node):
        if scales[axis] != 1 or setting(node, ROI) is not None:
            g = _send_back(node, g, axis, reshapes)
    return g.astype(node.x.dtype)


def _check_channels_last(node: Node, g: Value, scales: list[float | None]) -> None:
    """There onnxruntime has a kernel of its own, which misplaces a roi and skips an axis that keeps its size."""
    axes = resized_axes(node)
    if len(scales) != 4 or not (scales[1] not in (1, None) or (1 in axes and 3 not in axes)):
        return
    cubic, smoothed = node.attr("mode") == "cubic", node.attr("antialias")
    pairs = zip(core.dims(node.x), core.dims(g), scales, strict=True)
    skips = any(old == new and scale not in (1, None) for old, new, scale in pairs)
    if (setting(node, ROI) is not None and (cubic or smoothed)) or (skips and cubic and not smoothed):
        raise Inexact("onnxruntime gets it wrong with the channels last. Transpose X to [N, C, H, W] first.")


def _send_back(node: Node, g: Value, axis: int, reshapes: Value) -> Value:
    """`g`, with the input's size along `axis`."""
    size, count = core.dims(node.x)[axis], core.dims(g)[axis]
    if isinstance(size, int) and size > _MOST_TEETH:
        raise Inexact(f"Axis {axis} of X has {size:,} elements. Resize pieces of at most {_MOST_TEETH:,}.")
    period = _TAPS[node.attr("mode")]
    if node.attr("antialias"):
        # The filter widens by 1 / scale, and `count` is at most half an element above size * scale.
        period += 1 + 2 * period * size // (2 * count - 1)
    positions, weights = _taps(node, axis, period, count, reshapes)
    weights, room = weights.astype(g.dtype), size + period
    before, after = core.dims(g)[:axis], core.dims(g)[axis + 1 :]

    def by_matrix() -> list[Value]:
        matrix = op("ScatterElements", core.full(g._graph, [room, count], 0, g.dtype), positions, weights)
        matrix = shapes.crop(matrix, [0], [0], [size])
        sent = matrix @ g.reshape(math.prod(before), count, math.prod(after)) if after else g @ matrix.T
        return [sent.reshape(*before, size, *after)]

    def by_scatter() -> list[Value]:
        shares = g.unsqueeze(axis) * weights.reshape(period, count, *[1] * len(after))
        sent = scatter_along(shares.reshape(*before, period * count, *after), positions, axis, room, repeats=True)
        return [shapes.crop(sent, [axis], [0], [size]).reshape(*before, size, *after)]

    is_short = size <= _LONGEST_DENSE
    if isinstance(is_short, Value):
        return branch(is_short, by_matrix, by_scatter)[0].reshape(*before, size, *after)
    return (by_matrix if is_short else by_scatter)()[0]


def _taps(node: Node, axis: int, period: Any, count: Any, reshapes: Value) -> tuple[Value, Value]:
    """The positions that each output reads, below size + period, and their weights. Both are [period, count]."""
    graph, size = node.y._graph, core.dims(node.x)[axis]
    line, phases = core.arange(graph, size), core.arange(graph, period).unsqueeze(1)
    combs = (line % period == phases).astype(FLOAT32)
    probe = op("Concat", combs, combs * op("Div", line, period).astype(FLOAT32), axis=0)
    seen = core.stop_gradient(_resize_rows(node, axis, probe, count, reshapes))
    seen = op("Gather", seen, 0, axis=2).reshape(2, period, count)
    weights, numbered = seen[0], seen[1]
    teeth = where(weights == 0, 0, numbered / weights).round().clip(0, (size - 1) // period)
    return teeth.astype("int64") * period + phases, weights


def _resize_rows(node: Node, axis: int, rows: Value, count: Any, reshapes: Value) -> Value:
    """Does to each of `rows` what `node` does along `axis`, with zero as the extrapolation. Gives [1, rows, ?, count].

    onnxruntime skips a Resize that keeps the shape, whatever its scales. So a spare axis of the probe grows just if
    the node `reshapes` its input.
    """
    axes = resized_axes(node)
    place, (height, width) = axes.index(axis), core.dims(rows)
    roi, scales, sizes = (setting(node, index) for index in (ROI, SCALES, SIZES))
    image = rows.reshape(1, height, 1, width)
    box = None if roi is None else [0.0] * 3 + [element(roi, place)] + [1.0] * 3 + [element(roi, len(axes) + place)]
    if sizes is not None and resize.keeps_ratio(node):
        # The scale may come from another axis, so the spare axis plays the one that could set it.
        old, new = _rival(node, sizes, place)
        box = box and box[2:4] + box[6:]
        inputs = [op("Expand", image, [1, 1, old, 1]), box, None, [new, element(sizes, place)]]
        return emit_at(node.opset, node, inputs, axes=[2, 3], extrapolation_value=None)[0]
    nothing: Any = resize.NOTHING if node.opset < 13 else None
    spare = reshapes.astype("int64" if scales is None else scales.dtype) + 1
    target = [nothing, [1, height, spare, count]] if scales is None else [[1.0, 1.0, spare, element(scales, place)]]
    inputs = [image, box or nothing, *target]
    return emit_at(node.opset, node, inputs, axes=None, keep_aspect_ratio_policy=None, extrapolation_value=None)[0]


def _rival(node: Node, sizes: Value, place: int) -> tuple[Value, Value]:
    """The size and the requested size of the other axis whose scale the policy would choose."""
    axes = resized_axes(node)
    others = [other for other in range(len(axes)) if other != place]
    old, new = core.shape_of(node.x)[[axes[other] for other in others]], sizes[others]
    chosen = (new / old).argmin() if node.attr("keep_aspect_ratio_policy") == "not_larger" else (new / old).argmax()
    return old[chosen], new[chosen]
