"""The uint32 arithmetic of the random masks' hash, in int32 with the same bits.

OpenVINO holds a uint32 as an int32: it shifts the sign in, and passes shifts and quotients through float32.
"""

import numpy as np

from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten

OPS = "Add", "Mul", "BitShift"
_INT32, _UINT32 = np.dtype("int32"), np.dtype("uint32")
_SMALLEST_SHIFT = 8  # after it the result fits float32's 24 bits


def is_unsigned(node: Node) -> bool:
    return node.x.dtype == _UINT32 and node.opset >= 7


def in_int32(node: Node) -> Rewritten:
    if node.op != "BitShift":
        return [op(node.op, *map(_signed, node.operands)).astype(_UINT32)]
    count = node.operands[1]._array
    if node.attr("direction") != "RIGHT" or count is None or count.ndim or not _SMALLEST_SHIFT <= count < 31:
        return None
    return [_shifted(_signed(node.x), int(count)).astype(_UINT32)]


def _signed(x: Value) -> Value:
    if x._array is not None:
        return x._graph.constant(x._array.view(_INT32))
    made = x._node
    if made and made.op == "Cast" and made.x.dtype.kind == "i":
        return made.x.astype(_INT32)
    return x.astype(_INT32)


def _shifted(x: Value, count: int) -> Value:
    """A logical shift to the right, however a runtime rounds a quotient. It needs no op of opset 18."""
    # The quotient is the floor or one more, and the remainder tells which. Comparisons would make tract's loader hang.
    centred = x + -(2**31)  # the unsigned number less 2**31
    quotient = op("Div", centred, 2**count)
    is_floor = op("Div", centred - quotient * 2**count + 2**count, 2**count)
    return op("Add", quotient + is_floor, 2 ** (31 - count) - 1)
