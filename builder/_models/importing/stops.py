"""Where a module stops its gradient. ONNX cannot say that, but the calls that PyTorch's default exporter records do."""

import re

import numpy as np
import onnx
from attrs import Factory, define

from builder._ir.array import core
from builder._ir.array.elementwise import where
from builder._ir.value import Value
from builder._models.importing.plan import Slot, slot_of
from builder._models.importing.record import Record
from builder._onnx.header import STANDARD, all_nodes

_DETACHED = re.compile(r"detach(_\d+)?")
_PADDING_INDEX = re.compile(r"%\w+, %\w+, (\d+)")
_SELECTABLE = (np.float16, np.float32, np.float64)


@define(eq=False)
class Stops:
    """The inputs that were detached, and for the output of each embedding its indices and its `padding_idx`."""

    detached: set[Slot] = Factory(set)
    padded: dict[str, tuple[str, int]] = Factory(dict)


def find_stops(graph: onnx.GraphProto, record: Record) -> Stops:
    stops = Stops()
    calls = [(node, call) for node in all_nodes(graph.node) if (call := record.call(node))]
    makers = {name: call for node, call in calls for name in node.output}
    for node, call in calls:
        if (call.op, node.op_type) == ("embedding", "Gather") and (padding := _PADDING_INDEX.match(call.text)):
            stops.padded[node.output[0]] = node.input[1], int(padding[1])
        if any(map(_DETACHED.fullmatch, call.tensors)):
            for index, name in enumerate(node.input):
                given = call.argument_at(node, index)
                names = call.tensors if given is None else given
                if name and names and makers.get(name) is not call and all(map(_DETACHED.fullmatch, names)):
                    stops.detached.add(slot_of(node, index))
    return stops


def find_estimators(graph: onnx.GraphProto) -> Stops:
    """Finds straight-through estimators in a file with no record: `x + (y - x)` is only written with a `.detach()`."""
    nodes = [node for node in all_nodes(graph.node) if node.domain in STANDARD]
    differences = {node.output[0]: node for node in nodes if node.op_type == "Sub"}
    stops = Stops({slot_of(node, 1) for node in differences.values() if node.input[0] == node.input[1]})
    for node in nodes:
        for index, name in enumerate(node.input) if node.op_type == "Add" else ():
            if name in differences and differences[name].input[1] == node.input[1 - index]:
                stops.detached.add(slot_of(node, index))
    return stops


def without_padding(embedded: Value, indices: Value, padding_index: int) -> Value:
    """`embedded`, with no gradient where the index is that of the padding. An export simplifies this away."""
    if embedded.dtype not in _SELECTABLE:
        return embedded
    return where(core.op("Unsqueeze", indices == padding_index, [-1]), core.stop_gradient(embedded), embedded)
