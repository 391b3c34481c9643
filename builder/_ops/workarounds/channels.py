"""Kernels of onnxruntime that misplace data across channels."""

from builder._ir.array import shapes
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ops.decompositions import decompose
from builder._ops.families.resize_inputs import ROI, SCALES, SIZES, known_scales, resized_axes, setting
from builder._ops.versions import Rewritten
from builder._ops.workarounds.registry import emit_again, workaround

_CHANNELS_FIRST, _CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


@workaround("Col2Im")
def _dilated_blocks(node: Node) -> Rewritten:
    """Under dilations it mixes up the channels, unless the image has two axes."""
    dilations = node.attr("dilations") or ()
    return decompose(node) if len(dilations) != 2 and max(dilations, default=1) > 1 else None


@workaround("Resize")
def _resize_with_channels_first(node: Node) -> Rewritten:
    """With the channels last, the cubic and antialiased kernels misplace a roi and skip an axis that keeps its size."""
    if node.x.shape is None or node.x.ndim != 4 or not (node.attr("mode") == "cubic" or node.attr("antialias")):
        return None
    axes, scales = resized_axes(node), known_scales(node)
    if scales[3] != 1 or (scales[1] == 1 and not (1 in axes and 3 not in axes)):
        return None
    # No Transpose moves past a Flatten, so the optimizer cannot bring the old layout back.
    channels_first = node.x.transpose(_CHANNELS_FIRST)
    inputs = [shapes.reshape_like(op("Flatten", channels_first, axis=0), channels_first), *node.inputs[1:]]
    if node.attr("axes"):
        (y,) = emit_again(node, inputs, axes=[_CHANNELS_LAST[axis] for axis in axes])
    else:
        for index in (ROI, SCALES, SIZES):
            if (vector := setting(node, index)) is not None:
                order = _CHANNELS_FIRST + [axis + 4 for axis in _CHANNELS_FIRST if index == ROI]
                inputs[index] = op("Gather", vector, order)
        (y,) = emit_again(node, inputs)
    return [y.transpose(_CHANNELS_LAST)]
