"""Removes the nodes that do nothing, folds small constants and merges equal nodes. Dead ones are never copied."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from builder._ir.array import core
from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.value import Value
from builder._passes.constants import evaluate
from builder._passes.fold import Evaluate, Folding
from verify._exports import MAX_CONTENTS, Array


class Simplification(Folding):
    """The graph of an export. Weights are neither folded nor merged, so that they can be trained again."""

    def __init__(
        self, source: Graph, outputs: Iterable[Value], evaluator: Evaluate, frozen: Mapping[str, Array]
    ) -> None:
        self._made: dict[Hashable, Node] = {}
        self._restated: dict[Value, Value] = {}  # each Identity that only tells a type, to the value behind it
        super().__init__(source, outputs, False, evaluator, frozen)

    def rewrite(self, node: Node) -> Sequence[Value]:
        if (results := super().rewrite(node)) is not node.outputs:
            return results
        if (array := evaluate(node)) is not None:
            return [self.graph.constant(array, node.y.name)]
        if node.op == "Identity":
            self._restated[node.y] = self._behind(node.x)
            return node.outputs
        shorter = self._shorter(node) or self._earlier(node)
        return node.outputs if shorter is None else list(map(core.shaped_like, shorter, node.outputs))

    def _behind(self, value: Value) -> Value:
        return self._restated.get(value, value)

    def _shorter(self, node: Node) -> Sequence[Value] | None:
        if node.op in _IS_IDLE and _IS_IDLE[node.op](node):
            return [node.x]
        inner = self._behind(node.x)._node if node.op == "Transpose" else None
        if inner and inner.op == "Transpose" and (first := _order(inner)) and (second := _order(node)):
            return self.graph.emit("Transpose", [inner.x], {"perm": [first[axis] for axis in second]}, 1, node.opset)
        return None

    def _earlier(self, node: Node) -> Sequence[Value] | None:
        """The outputs of an equal node that this frame can read."""
        if not node.schema.deterministic or node.frames:
            return None
        inputs = tuple([None if x is None else _identity(self._behind(x)) for x in node.inputs])
        attrs = tuple((name, _comparable(node.attrs[name])) for name in sorted(node.attrs)) if node.attrs else ()
        call = node.source and node.foreign and (node.source.overload, *map(_comparable, node.source.attribute))
        key = (node.schema, inputs, attrs, call or None, *[bool(y._name) for y in node.outputs])
        earlier = self._made.get(key)
        if earlier and node.frame.sees(earlier.frame):
            return earlier.outputs
        self._made[key] = node
        return None


def _identity(value: Value) -> Hashable:
    """Small constants are equal by their contents. A tuple would compare values with ==, which makes a node."""
    small = value._array is not None and value._array.size <= MAX_CONTENTS and value.dtype.kind != "O"
    return _comparable(value._array) if small else value._serial


def _comparable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, tuple(value.flat) if value.dtype.kind == "O" else value.tobytes()
    # As text, -0.0 differs from 0.0.
    return value.SerializeToString() if hasattr(value, "SerializeToString") else repr(value)


def _order(node: Node) -> Sequence[int] | None:
    shape = node.x._type.shape
    return node.attr("perm") or (None if shape is None else range(len(shape))[::-1])


def _keeps_shape(node: Node) -> bool:
    return core.same_shape(node.x, node.y)


def _setting(node: Node, name: str, index: int, default: Sequence[int] | None = None) -> Sequence[Any] | None:
    """The numbers of an input that older versions have as an attribute. None if they are computed."""
    given = node.input(index)
    return node.attrs.get(name, default) if given is None else given._type.numbers


def _slices_all(node: Node) -> bool:
    steps = _setting(node, "steps", 4, [1])
    return _keeps_shape(node) and steps is not None and min(steps, default=1) > 0


def _pads_nothing(node: Node) -> bool:
    pads = _setting(node, "pads", 1)
    return pads is not None and not any(pads)


def _keeps_order(node: Node) -> bool:
    order = _order(node)
    return order is not None and list(order) == sorted(order)


_IS_IDLE: dict[str, Callable[[Node], bool]] = {
    **dict.fromkeys(["Concat", "Sum", "Mean", "Max", "Min"], lambda node: len(node.inputs) == 1),
    **dict.fromkeys(["Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile"], _keeps_shape),
    # Between float8s of one type, Cast turns an infinity into the largest number.
    **dict.fromkeys(
        ["Cast", "CastLike"], lambda node: node.x.dtype == node.y.dtype and "e5m2" not in node.x.dtype.name
    ),
    "Split": lambda node: len(node.outputs) == 1,
    "Slice": _slices_all,
    "Pad": _pads_nothing,
    "Transpose": _keeps_order,
}
