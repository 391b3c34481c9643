"""GRU and LSTM, whose kernels abort the process on an empty input."""

from builder._ir.array import core
from builder._ir.node import Node
from builder._ops.assertions import runtime_assert
from builder._ops.versions import Rewritten
from builder._ops.workarounds.registry import emit_again, workaround


@workaround("GRU", "LSTM", if_imported=False)
def _refuse_empty(node: Node) -> Rewritten:
    if core.fixed_shape(node.x) is not None and node.x.size != 0:
        return None
    meaning = f"the input of this {node.op} is empty. Give it at least one sequence, one step and one feature."
    return emit_again(node, [runtime_assert(core.op("Size", node.x) == 0, meaning, node.x), *node.inputs[1:]])
