"""Ops that have a batch axis of their own, such as pools and recurrent ops. The rows join that axis."""

import math
from collections.abc import Sequence

from builder._ir import branches
from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.dim import size_of
from builder._ir.literals import lift
from builder._ir.value import Value
from builder._ops import traits
from builder._ops.batching.registry import Call, Results, batching
from builder._ops.common import positions_along
from builder._ops.versions import Unsupported
from verify._exports import INT64, read_windows


@batching("AveragePool", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "LpPool")
@batching("Col2Im", "ConvInteger", "QLinearConv", "DepthToSpace", "SpaceToDepth", "STFT")
@batching("GroupNormalization", "InstanceNormalization", "LRN")
def merge_batches(call: Call) -> Results:
    return call.unmerged(call.emit(call.merged(0), *call.inputs[1:])[0]) if call.maps_only(0) else None


@batching("BatchNormalization")
def _batch_normalization(call: Call) -> Results:
    return None if call.node.attr("training_mode") or call.rank() < 2 else merge_batches(call)


@batching("GridSample")
def _grid_sample(call: Call) -> Results:
    return call.unmerged(call.emit(call.merged(0), call.merged(1))[0])


@batching("MaxPool")
def _max_pool(call: Call) -> Results:
    """An index counts from the start of the whole tensor, so the elements of the earlier rows are taken off."""
    y, *indices = map(call.unmerged, call.emit(call.merged(0)))
    return [y, *(each % math.prod(call.dims()) for each in indices)]


@batching("MaxUnpool")
def _max_unpool(call: Call) -> Results:
    shape = call.optional(2)
    if not call.maps_only(0, 1) or (shape is not None and shape._type.contents is None):
        return None
    x, indices = call.merged(0), call.stacked(1)
    if shape is not None:
        shape = op("Concat", lift(x._graph, core.dims(x)[:1], INT64), shape[1:], axis=0)
        sizes = [call[2][axis] for axis in range(2, x.ndim)]
    else:
        windows = read_windows(call.node.attr, call.node.attr("kernel_shape"))
        sizes = [window.transposed_size(size) for window, size in zip(windows, call.dims()[2:], strict=True)]
    indices = indices + positions_along(indices, 0) * math.prod([*call.dims()[:2], *sizes])
    return call.unmerged(call.emit(x, shapes.reshape_like(indices, x), shape)[0])


@batching("Resize")
def _resize(call: Call) -> Results:
    node, rank, sizes = call.node, call.rank(), call.optional(3)
    axes = [axis % rank for axis in node.attr("axes") or range(rank)]
    if call.maps_only(0) and node.attr("coordinate_transformation_mode") != "tf_crop_and_resize":
        known = call[2 if sizes is None else 3]._type.contents
        wanted = known[axes.index(0)] if known and 0 in axes else None
        if 0 not in axes or (sizes is None and wanted == 1):
            return merge_batches(call)
        if (
            sizes is not None
            and wanted == size_of(call.dims()[0])
            and node.attr("keep_aspect_ratio_policy") == "stretch"
        ):
            sizes = sizes * lift(sizes._graph, [call.count if axis == 0 else 1 for axis in axes], INT64)
            return call.unmerged(call.emit(call.merged(0), *call.inputs[1:3], sizes)[0])
    raise Unsupported("Its decomposition resizes too.")


@batching(*traits.RECURRENT)
def _recurrent(call: Call) -> Results:
    """X, the initial states and the results have the batch as their last axis but one."""
    if not call.maps_only(0, 4, 5, 6) or call.node.attr("layout"):
        return None
    (steps, batch, _), graph, count = call.dims(), call[0]._graph, call.count
    directions, _, hidden = call.dims(2)
    last = [directions, count, batch, hidden]
    sizes = [[steps, *last], last, last][: len(call.node.outputs)]

    def merged(index: int) -> Value | None:
        if call.optional(index) is None or index not in (0, 4, 5, 6):
            return call.optional(index)
        if index == 4:
            return call.merged(index)
        outer, _, features = call.dims(index)
        return call.stacked(index).swapaxes(0, 1).reshape([outer, count * batch, features])

    def run() -> Sequence[Value]:
        results = call.emit(*map(merged, range(len(call.inputs))))
        return [y.reshape(own) for y, own in zip(results, sizes, strict=True)]

    def empty() -> Sequence[Value]:
        return [core.full(graph, own, 0, call[0].dtype) for own in sizes]

    # onnxruntime refuses an empty batch here.
    results = (run() if count else empty()) if isinstance(count, int) else branches.branch(count > 0, run, empty)
    return [shapes.move_axis(y, -3, 0) for y in results]
