"""Removes the nodes that do nothing, folds small constants and merges equal nodes. Dead nodes are never copied.

Weights are neither folded nor merged, so that an exported model can be trained again.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from builder._ir.array import core
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.versions import Rewritten
from builder._passes.constants import fold_small_constants
from builder._passes.driver import Rewrites, shaped_like_outputs
from verify._exports import MAX_CONTENTS


class Identities:
    """Records the Identity nodes that folding has kept for their types, so that other rewrites can look past them."""

    def __init__(self) -> None:
        self._sources: dict[Value, Value] = {}

    def __call__(self, node: Node) -> Rewritten:
        if node.op != "Identity":
            return None
        self._sources[node.y] = self.source(node.x)
        return node.outputs

    def source(self, value: Value) -> Value:
        """The value behind any Identity nodes."""
        return self._sources.get(value, value)

    def producer(self, value: Value, *ops: str) -> Node | None:
        """The node that makes `value`, behind any Identity nodes, if its op is one of `ops`."""
        node = self.source(value)._node
        return node if node and node.op in ops else None


class CommonSubexpressions:
    """Replaces a node by an equal, earlier node that its frame can read."""

    def __init__(self, identities: Identities) -> None:
        self._source = identities.source
        self._seen: dict[Hashable, Node] = {}

    def __call__(self, node: Node) -> Rewritten:
        if not node.schema.deterministic or node.frames:
            return None
        inputs = tuple([None if x is None else _value_key(self._source(x)) for x in node.inputs])
        attrs = tuple((name, _comparable(node.attrs[name])) for name in sorted(node.attrs)) if node.attrs else ()
        call = node.source and node.foreign and (node.source.overload, *map(_comparable, node.source.attribute))
        key = (node.schema, inputs, attrs, call or None, *[bool(y._name) for y in node.outputs])
        earlier = self._seen.get(key)
        if earlier and node.frame.sees(earlier.frame):
            return shaped_like_outputs(earlier.outputs, node)
        self._seen[key] = node
        return None

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """The nodes that are made in this block merge with each other, but with no node outside it."""
        seen, self._seen = self._seen, {}
        try:
            yield
        finally:
            self._seen = seen


def simplifications(identities: Identities) -> Rewrites:
    """The rewrites that go after folding, and before `CommonSubexpressions`."""
    return [
        fold_small_constants,
        identities,
        remove_no_op,
        partial(merge_transposes, identities),
        partial(remove_idle_choice, identities),
    ]


def remove_no_op(node: Node) -> Rewritten:
    """Replaces a node that returns its input unchanged by that input."""
    return shaped_like_outputs([node.x], node) if node.op in _IS_NO_OP and _IS_NO_OP[node.op](node) else None


def remove_idle_choice(identities: Identities, node: Node) -> Rewritten:
    """Replaces a Where between a value and itself, as one that only stops a part of the gradient is."""
    if node.op != "Where" or identities.source(node.operands[1]) is not identities.source(node.operands[2]):
        return None
    return shaped_like_outputs([node.operands[2]], node) if core.same_shape(node.operands[2], node.y) else None


def merge_transposes(identities: Identities, node: Node) -> Rewritten:
    """Replaces the Transpose of a Transpose by one."""
    inner = identities.producer(node.x, "Transpose") if node.op == "Transpose" else None
    if not (inner and (first := _order(inner)) and (second := _order(node))):
        return None
    merged = node.y._graph.emit("Transpose", [inner.x], {"perm": [first[axis] for axis in second]}, 1, node.opset)
    return shaped_like_outputs(merged, node)


def _value_key(value: Value) -> Hashable:
    """A key that small constants share if their contents are equal. A value cannot be one: its == makes a node."""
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


def _guards_an_if(node: Node) -> bool:
    """Whether a file expands an If's result to its own symbolic shape, which keeps OpenVINO from overwriting it."""
    made, shape = node.x._node, node.operands[1]._node
    return bool(node.source and made and made.branches and shape and shape.op == "Shape")


def _keeps_order(node: Node) -> bool:
    order = _order(node)
    return order is not None and list(order) == sorted(order)


_IS_NO_OP: dict[str, Callable[[Node], bool]] = {
    **dict.fromkeys(["Concat", "Sum", "Mean", "Max", "Min"], lambda node: len(node.inputs) == 1),
    **dict.fromkeys(["Reshape", "Flatten", "Squeeze", "Unsqueeze", "Tile"], _keeps_shape),
    "Expand": lambda node: _keeps_shape(node) and not _guards_an_if(node),
    # Between float8s of one type, Cast turns an infinity into the largest number.
    **dict.fromkeys(
        ["Cast", "CastLike"], lambda node: node.x.dtype == node.y.dtype and "e5m2" not in node.x.dtype.name
    ),
    "Split": lambda node: len(node.outputs) == 1,
    "Slice": _slices_all,
    "Pad": _pads_nothing,
    "Transpose": _keeps_order,
}
