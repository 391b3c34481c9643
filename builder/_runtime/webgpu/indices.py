"""Indices on WebGPU, which has no int64 arithmetic, checks no bounds, and cannot give the Indices of a MaxPool."""

from collections.abc import Sequence

import numpy as np

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.literals import lift
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.families.conv import padding
from builder._ops.versions import Rewritten
from builder._passes.driver import shaped_like_outputs
from verify._exports import INT64, read_windows

INDEXING = ("Gather", "GatherElements", "ScatterElements", "Scatter")
_DEVICE_DTYPES = ("float32", "float16", "int32", "uint32", "bool", "uint8")
_FOLLOWED = ("Reshape", "Expand", "Identity", "Add")  # what the gradient of a MaxPool does with its indices


class Indices:
    """Checks indices on the CPU, where a Gather of int64s still fails, and hands them to the device as int32s."""

    def __init__(self) -> None:
        self._checked: set[Value] = set()
        self._twins: dict[Value, Value] = {}  # int64 indices that are known to be in range, to equal int32s

    def __call__(self, node: Node) -> Rewritten:
        if node.op in INDEXING:
            return self._index(node)
        if node.op == "MaxPool" and len(node.outputs) == 2:
            return self._max_pool(node)
        if node.op in _FOLLOWED and node.x in self._twins:
            others = [x.astype("int32") if node.op == "Add" else x for x in node.operands[1:]]
            self._twins[node.y] = core.shaped_like(op(node.op, self._twins[node.x], *others, **node.attrs), node.y)
        return None

    def _index(self, node: Node) -> Rewritten:
        data, indices, *rest = node.operands
        if data.dtype.name not in _DEVICE_DTYPES or indices in self._checked:
            return None
        axis = node.attr("axis")
        size = core.length(data, axis) if data.shape is None else core.dims(data)[axis]
        if indices._array is not None and isinstance(size, int):  # the verifier has checked them
            return None
        message = node.failure_message or f"An index of this {node.op} is out of range for its axis."
        narrow = self._twins[indices] if indices in self._twins else _checked(indices, size, message)
        return self._emit(node, [data, narrow, *rest])

    def _emit(self, node: Node, inputs: Sequence[Value]) -> Rewritten:
        self._checked.add(inputs[1])
        return shaped_like_outputs(node.y._graph.emit(node.op, inputs, node.attrs, 1, node.opset), node)

    def _max_pool(self, node: Node) -> Rewritten:
        """Finds the least position among each window's maxima. A tap in the padding reads the window's edge."""
        x, graph, windows = node.x, node.y._graph, read_windows(node.attr, node.attr("kernel_shape"))
        if x.shape is None or x.dtype.kind != "f" or node.attr("storage_order") or any(w.dilation > 1 for w in windows):
            return None
        y = core.shaped_like(graph.emit("MaxPool", [x], node.attrs, 1, node.opset)[0], node.y)
        count = lift(graph, core.count(x), INT64).astype("int32")
        taps, positions = x, shapes.reshape_like(op("Range", np.int32(0), count, np.int32(1)), x)
        for axis, window in reversed(list(enumerate(windows, 2))):
            size = core.dims(x)[axis]
            starts = core.arange(graph, core.dims(y)[axis]) * window.stride - padding(window, size)[0]
            picks = (starts.unsqueeze(1) + np.arange(window.kernel)).clip(0, size - 1)
            self._checked.add(picks)
            taps, positions = op("Gather", taps, picks, axis=axis), op("Gather", positions, picks, axis=axis)
        axes = list(range(3, 2 + 2 * len(windows), 2))
        firsts = op("ReduceMin", op("Where", taps == y.unsqueeze(axes), positions, count - 1), axes, keepdims=0)
        firsts = core.shaped_like(firsts, node.outputs[1])
        winners = firsts.astype(INT64)
        self._twins[winners] = firsts
        return [y, winners]


def _checked(indices: Value, size: object, message: str) -> Value:
    """`indices` as int32s from 0 to below `size`. Repeats that an Expand makes are checked once."""
    source = core.behind_identities(indices)
    expand = source._node if source._node and source._node.op == "Expand" else None
    wide, limit = (expand.x if expand else indices).astype(INT64), lift(indices._graph, size, INT64)
    inside = op("Max", op("Min", wide, limit - 1), -limit)
    zeros = core.on_failure(op("Gather", [0], abs(wide - inside)), message)
    narrow = op("Mod", inside + zeros, op("Max", limit, 1)).astype("int32")
    return core.shaped_like(op("Expand", narrow, expand.operands[1]) if expand else narrow, indices)
