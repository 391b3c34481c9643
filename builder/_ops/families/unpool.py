"""MaxUnpool and MaxRoiPool. Their gradients run the op on labels instead of data, to learn which elements it picks."""

from builder._ir.array import core, shapes
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.gradients import REMARKS, gradient
from builder._ops.scatter_add import scatter_along
from builder._ops.versions import Unsupported
from verify._exports import FLOAT32

_LABELS = 2**24  # a float32 holds every whole number up to here

REMARKS["MaxUnpool"] = "Where indices repeat, only the element that is written last gets the cotangent."


@gradient("MaxUnpool")
def unpooled(node: Node, g: Value) -> Value:
    x, indices, *shape = node.operands
    labels = shapes.reshape_like((core.arange(g._graph, x.size) % _LABELS).astype(FLOAT32), x)
    survivors = op("MaxUnpool", labels, indices, *shape, **node.attrs)
    return where(survivors.ravel()[indices] == labels, g.ravel()[indices], 0)


REMARKS["MaxRoiPool"] = f"Zero for rois. Images may have up to {_LABELS:,} pixels."


@gradient("MaxRoiPool")
def pooled_regions(node: Node, g: Value) -> Value:
    """Pooling the pixels' ranks, from 1 up, names each bin's first maximum. An empty bin gives 0."""
    x, rois = map(core.stop_gradient, node.operands)
    graph, (batch, channels, height, width) = g._graph, core.dims(x)
    planes, area = batch * channels, height * width
    if isinstance(area, int) and area > _LABELS:
        raise Unsupported(f"Each image of X has {area:,} pixels. Use at most {_LABELS:,}.")
    _, order = graph.emit("TopK", [x.reshape(planes, area), [area]], {}, 2)
    countdown = shapes.expand_like(area - core.arange(graph, area), order)
    ranks = op("ScatterElements", countdown, order, countdown, axis=1)
    winners = op("MaxRoiPool", shapes.reshape_like(ranks.astype(FLOAT32), x), rois.astype(FLOAT32), **node.attrs)
    plane = rois[:, :1].astype("int64") * channels + core.arange(graph, channels)
    slots = plane.unsqueeze([2, 3]) * (area + 1) + winners.astype("int64")
    wide = widened(g.ravel())
    by_rank = scatter_along(wide, slots.ravel(), 0, planes * (area + 1), repeats=True).astype(g.dtype)
    return shapes.reshape_like(op("GatherElements", by_rank.reshape(planes, area + 1), ranks, axis=1), x)


@gradient("MaxRoiPool", of=1)
def rounded_regions(node: Node, g: Value) -> None:
    """The corners are rounded to whole pixels."""
