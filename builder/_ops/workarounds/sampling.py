"""GridSample, whose kernel reads the wrong pixel for a position far outside the image."""

from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ops.versions import Rewritten
from builder._ops.workarounds.registry import emit_again, workaround
from verify._exports import is_float

_OUTSIDE = 16  # every tap of this position lies beyond the edge, even that of a single pixel


@workaround("GridSample", if_imported=False)
def _grid_sample(node: Node) -> Rewritten:
    """As in PyTorch, a position that is not finite gives NaN where it would have weights, and else lies outside."""
    x, grid = node.operands
    mode, padding = node.attr("mode"), node.attr("padding_mode")
    if padding == "reflection" or node.y._graph.opset < 16:
        return None
    (y,) = emit_again(node, [x, op("Where", grid > -_OUTSIDE, op("Min", grid, _OUTSIDE), -_OUTSIDE)])
    if is_float(x.dtype) and ("cubic" in mode or ("linear" in mode and padding == "zeros")):
        y = y + (grid - grid).sum(-1).unsqueeze(1).astype(x.dtype)
    return [y]
