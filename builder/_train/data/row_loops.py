"""Loops that treat each row on its own, as those that vmap makes do."""

from collections.abc import Callable

from builder._ir.node import Body, Node
from builder._ir.value import Value
from builder._ir.walk import Live


def nodes_in_row_loops(
    live: Live, row_axes: Callable[[Value], list[int]], has_rows: Callable[[Value], bool]
) -> set[Node]:
    """The nodes inside each Loop whose iteration `i` reads only row `i`, and passes nothing to the next."""
    found: set[Node] = set()
    for node in live.nodes:
        body = node.body
        if body is None or body.sources or body.proceed is not None or node.input(1) is not None:
            continue
        outputs = live.outputs_of(node)
        stacks = [y for y in outputs if y._index not in body.carried_at]
        carries = any(body.outputs[at] is not x and x in live.values for at, x in body.carried_at.items())
        if carries or not stacks or any(row_axes(y) != [0] for y in stacks):
            continue
        results = [body.outputs[y._index] for y in stacks]
        inside = Live(results, within=body).nodes
        reads = [(each, x) for each in inside if each.frame.sees(body) for x in each.operands]
        passed = [*results, *(x for each in inside if each is not node for x in _passed(each))]
        if not any(_tells_of_others(x, body, has_rows) for x in passed) and all(
            _takes_own_row(each, body, row_axes) for each, x in reads if _tells_of_others(x, body, has_rows)
        ):
            found.update(each for each in inside if each.frame.sees(body))
    return found


def _passed(node: Node) -> list[Value]:
    """The values that a node's subgraphs start from or give, with no node between."""
    return [*(x for frame in node.frames for x in frame.outputs), *(node.body.initial.values() if node.body else ())]


def _tells_of_others(value: Value, body: Body, has_rows: Callable[[Value], bool]) -> bool:
    """Whether a value tells an iteration about other rows, or about its position among them."""
    return value is body.index or (not value._frame.sees(body) and has_rows(value))


def _takes_own_row(node: Node, body: Body, row_axes: Callable[[Value], list[int]]) -> bool:
    if node.op == "Cast" and node.x is body.index:
        return bool(node.y.dtype == "uint32")  # for the hash from which dropout draws
    return node.op == "Gather" and node.operands[1] is body.index and row_axes(node.x) == [node.attr("axis")]
