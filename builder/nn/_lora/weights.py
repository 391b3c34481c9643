"""Tells weights from data, and follows an operand back to the tensor that holds it."""

from collections.abc import Hashable, Iterator

from attrs import frozen

from builder._ir.array import core
from builder._ir.node import Body, Node
from builder._ir.value import Value
from builder._ir.walk import Live, passed_to, reachable
from verify._exports import MAX_CONTENTS

_SAME_LAYOUT = frozenset(["Identity", "Cast", "CastLike", "QuantizeLinear", "DequantizeLinear"])


@frozen(eq=False)
class Weight:
    """An operand that no input affects."""

    source: Value  # what the operand is a cast, a transpose or a dequantization of
    is_transposed: bool  # relative to `source`
    is_quantized: bool
    tensors: tuple[Value, ...]  # the stored ones that hold its elements
    identity: int  # equal for two sources that are computed in the same way


def plain_op(node: Node) -> str:
    """A node's op without its domain."""
    return node.op.rpartition(".")[2]


class Weights:
    """Sorts the live values into data, fixed weights, and weights that vary with a size, a branch or an iteration."""

    def __init__(self, live: Live) -> None:
        self._identities: dict[Value, int] = {}
        self._numbers: dict[Hashable, int] = {}
        edges = list(_data_edges(live))
        drawn = [y for node in live.nodes if not (node.frames or node.schema.deterministic) for y in node.outputs]
        self.data = reachable([*filter(_is_data, live.leaves), *drawn], edges)
        self.learned = reachable([x for x in live.leaves if x._kind == "param" or _is_packed(x)], edges)
        for leaf in live.leaves:
            if leaf not in self.data:
                self._identities[leaf] = self._number(_contents(leaf))
        for node in live.nodes:
            operands = [self._identities.get(_outside_loops(x)) for x in node.operands]
            if None not in operands and not node.frames and node.y not in self.data:
                recipe = node.op, repr(node.attrs), node.source if node.foreign else None, operands
                self._identities |= {y: self._number((repr(recipe), y._index)) for y in node.outputs}

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def fixed(self, operand: Value) -> Weight | None:
        """Describes an operand that is the same in every run, branch and iteration."""
        source, is_transposed, is_quantized = _outside_loops(operand), False, False
        if source not in self._identities:
            return None
        while (node := source._node) and (plain_op(node) in _SAME_LAYOUT or _swaps_axes(node)):
            is_transposed ^= _swaps_axes(node)
            is_quantized |= "uantize" in node.op
            source = _outside_loops(node.x)
        behind = Live([source])
        stored = [x for x in behind.leaves if x is source or x._kind != "constant" or len(x.shape) > 1]
        is_quantized |= any(map(_is_packed, behind.leaves)) or any("uantize" in node.op for node in behind.nodes)
        return Weight(source, is_transposed, is_quantized, tuple(stored), self._identities[source])


def _data_edges(live: Live) -> Iterator[tuple[Value, Value]]:
    """Each pair of a value and another that is computed from its elements. Sizes and conditions do not count."""
    for value in live.computed:
        node = value._node
        if node is None or node.frames:
            yield from ((source, value) for source in passed_to(value))
        elif node.op not in ("Shape", "Size"):
            yield from ((source, value) for source in node.operands[: 1 if node.op == "CastLike" else None])


def _is_data(leaf: Value) -> bool:
    if leaf._kind == "stored":
        return leaf._graph.assignments.state_of[leaf] in leaf._graph.root.assigned
    return leaf._kind not in ("param", "constant")


def _is_packed(leaf: Value) -> bool:
    return leaf.dtype.kind != "b" and (leaf.dtype.itemsize == 1 or leaf.dtype.name in ("int16", "uint16"))


def _contents(leaf: Value) -> Hashable:
    """Small constants, such as the bounds of a slice, count as equal if their elements are."""
    array = leaf._array
    if array is None or array.ndim > 1 or array.size > MAX_CONTENTS:
        return leaf._serial
    return array.dtype, array.shape, array.tobytes()


def _swaps_axes(node: Node) -> bool:
    shape = node.y._type.shape
    return node.op == "Transpose" and len(shape or ()) == 2 and list(node.attr("perm") or (1, 0)) == [1, 0]


def _outside_loops(value: Value) -> Value:
    """For a value that loops carry unchanged, the one that entered them."""
    while isinstance(body := value._frame, Body) and value in body.initial:
        if core.behind_identities(body.outputs[body.position[value]]) is not value:
            break
        value = body.initial[value]
    return value
