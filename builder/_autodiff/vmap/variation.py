"""Finds the values of a function that differ from row to row."""

from collections.abc import Iterable

from builder._ir.node import Node
from builder._ir.value import Value
from builder._ir.walk import Live, passed_to, reachable

# Ops that are linear in their operands together, and those that are linear in each one alone.
_LINEAR = frozenset(
    [
        "Add",
        "Cast",
        "Concat",
        "Identity",
        "Neg",
        "ReduceMean",
        "ReduceSum",
        "Reshape",
        "Squeeze",
        "Sub",
        "Transpose",
        "Unsqueeze",
    ]
)
_BILINEAR = frozenset(["MatMul", "Mul"])


def varying(live: Live, mapped: Iterable[Value]) -> set[Value]:
    """The `mapped` values, the random ones, and those that depend on them other than by their shape."""
    own = [y for node in live.nodes if _is_random(node) for y in node.outputs]
    edges = [(source, value) for source, value in live.dependencies() if _passes_variation(source, value)]
    for node in live.nodes:
        if rule := node.custom_gradient:
            # A rule that differs by row, or is not linear, must see each row's cotangent.
            edges += [(source, y) for source in (*rule.targets, *rule.outputs) for y in node.outputs]
            edges += zip(node.outputs, rule.cotangents, strict=True)
            own += [] if _has_linear_rule(node) else node.outputs
    return reachable([*mapped, *own], edges)


def is_assertion(node: Node) -> bool:
    """Whether the node fails on bad data, and else gives a constant."""
    if node.op != "Gather" or node.failure_message is None:
        return False
    return node.x._array is not None and node.x._array.shape == (1,) and node.y._type.shape == ()


def kept_side(y: Value) -> int | None:
    """If an If's output only keeps a value of one branch for the backward pass, the position of that branch."""
    fillers = [x._kind == "constant" and x.name == "filler" for x in passed_to(y)]
    return fillers.index(False) if y.name.endswith(".kept") and sum(fillers) == 1 else None


def _is_random(node: Node) -> bool:
    if node.frames or node.schema.deterministic or node.custom_gradient:
        return False
    return node.op != "Dropout" or node.input(2) is not None


def _passes_variation(source: Value, value: Value) -> bool:
    node = value._node
    if node is None:
        return True
    if not node.frames:
        return not (node.op in ("Shape", "Size") or is_assertion(node))
    passed = passed_to(value)
    if any(source is each for each in passed):
        return True
    # What is left are conditions and counts. They do not matter if the value is the same either way.
    if node.op == "Scan" or (len(passed) == 2 and passed[0] is passed[1]):
        return False
    return bool(node.body) or kept_side(value) is None


def _has_linear_rule(node: Node) -> bool:
    rule = node.custom_gradient
    assert rule
    live = Live(rule.outputs, within=rule)
    scaled = reachable(rule.cotangents, (edge for edge in live.dependencies() if _passes_variation(*edge)))
    for each in live.nodes:
        reads = [x in scaled for x in each.operands]
        linear = (
            not any(y in scaled for y in each.outputs)
            or (each.op in _LINEAR and (all(reads) or each.op not in ("Add", "Concat", "Sub")))
            or (each.op in _BILINEAR and not all(reads))
            or (each.op == "Div" and not reads[1])
        )
        if not linear:
            return False
    return all(y in scaled for y in rule.outputs)
