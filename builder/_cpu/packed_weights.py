"""Dequantizes each weight just before a node reads it, so that a step holds only one of them as floats at a time.

Left alone, the forward pass would keep each dequantized weight for the backward pass. So each reader gets its own copy
of the nodes that dequantize. The copy waits for the reader's other input, or in a branch onnxruntime would run all the
copies first.
"""

from collections.abc import Sequence
from operator import attrgetter

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.copy import CopyHooks
from builder._ir.node import Node
from builder._ir.value import Value
from verify._exports import INT64, is_float

_LARGE = 2**14  # elements
_MAX_NODES = 64  # each value holds the set of the nodes behind it, so a long chain would cost quadratic time


class DequantizeJustInTime(CopyHooks):
    """Copies the nodes between a large quantized constant and a node that also reads data, for each such node."""

    def __init__(self) -> None:
        # Each result that depends on no input, to the nodes that lead to it from quantized weights.
        self._steps: dict[Value, frozenset[Node]] = {}

    def before_node(self, node: Node) -> Sequence[Value] | None:
        steps = frozenset[Node]().union(*(self._steps.get(x, ()) for x in node.operands))
        data = [x for x in node.operands if x not in self._steps and x._kind not in ("constant", "param", "stored")]
        if not data:
            if len(steps) < _MAX_NODES and node.schema.deterministic:
                expands = (steps or any(map(is_quantized, node.operands))) and node.op not in ("Shape", "Size")
                self._steps |= dict.fromkeys(node.outputs, steps | {node} if expands else frozenset())
            return None
        awaited = [x for x in data if x.shape and x.dtype.kind in "fiu" and not x._type.containers]
        if not (steps and awaited):
            return None
        copy, ordered = self.copy, sorted(steps, key=attrgetter("serial"))
        zero = zero_after(copy[max(awaited, key=attrgetter("_serial"))])
        touched = {x: copy[x] for step in ordered for x in (*step.operands, *step.outputs)}
        for step in ordered:
            if (index := _input_to_delay(step)) is not None:
                copy[step.operands[index]] = _delayed(touched[step.operands[index]], zero)
            for y, result in zip(step.outputs, copy.copy_node(step), strict=True):
                copy[y] = result
        results = copy.copy_node(node)
        for original, first in touched.items():
            copy[original] = first
        return results


def is_quantized(x: Value) -> bool:
    if x._array is None or x._array.size < _LARGE:
        return False
    return (x.dtype.itemsize == 1 and x.dtype.kind != "b") or x.dtype.name in ("int16", "uint16")


def _input_to_delay(step: Node) -> int | None:
    """For a node that reads a quantized weight: its scale if it has one, and else the weight, if Slice takes that."""
    index = next((index for index, x in enumerate(step.operands) if is_quantized(x)), None)
    if index is not None and step.op.endswith("DequantizeLinear"):
        return 1
    return index if index is not None and step.operands[index].dtype.kind in "iu" else None


def zero_after(x: Value) -> Value:
    """A zero that cannot be computed before `x`: the sum of none of its elements."""
    return op("ReduceSum", op("Slice", x, [0], [0], [0]).astype("float32"), keepdims=0)


def _delayed(x: Value, zero: Value) -> Value:
    """`x`, computed from `zero`."""
    if is_float(x.dtype):
        return x + zero.astype(x.dtype)
    return core.shaped_like(op("Slice", x, zero.astype(INT64).unsqueeze(0), [shapes.END], [0]), x)
