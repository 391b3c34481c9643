"""The table of rewrites that upgrade or downgrade a node across a version at which its op changed.

A version with no entry only widens what the op accepts, so verifying the node there is enough.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from builder._ir.node import Node
from builder._ir.value import Value
from verify._exports import find_schema

# A rewrite gives the node's replacement, or None if this node is not touched by the change.
Rewritten = Sequence[Value] | None
Rewrite = Callable[[Node], Rewritten]

NEWEST_REVIEWED = 29  # the table covers the changes up to this opset

_UP: dict[str, dict[int, Rewrite]] = {}
_DOWN: dict[str, dict[int, Rewrite]] = {}


class Unsupported(Exception):
    """A gradient rule, a decomposition or a rewrite cannot handle this node exactly. The message says why."""


def _entry(table: dict[str, dict[int, Rewrite]], version: int, ops: Iterable[str]) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for op in ops:
            assert version not in table.setdefault(op, {}), f"two rewrites for {op}-{version}"
            table[op][version] = rewrite
        return rewrite

    return register


def up_to(version: int, *ops: str) -> Callable[[Rewrite], Rewrite]:
    """Registers an upgrade: the rewrite of an older node into `version`."""
    return _entry(_UP, version, ops)


def down_from(version: int, *ops: str) -> Callable[[Rewrite], Rewrite]:
    """Registers a downgrade: the rewrite of a node of `version` or later into the version before it."""
    return _entry(_DOWN, version, ops)


def changed_at(version: int) -> Unsupported:
    return Unsupported(f"Its meaning changed at opset {version}.")


def refuse_across(version: int, *ops: str, touches: Callable[[Node], object] = lambda _: True) -> None:
    """Refuses to convert across `version`, in either direction, the nodes for which `touches` is true."""

    def refuse(node: Node) -> None:
        if touches(node):
            raise changed_at(version)

    up_to(version, *ops)(down_from(version, *ops)(refuse))


def step_towards(node: Node, opset: int) -> Rewritten:
    """The node's replacement across the nearest change that touches it on the way to `opset`."""
    target = find_schema(node.op, opset)
    if target and target is not node.schema and max(target.version, node.schema.version) > NEWEST_REVIEWED:
        raise Unsupported(f"Changes after opset {NEWEST_REVIEWED} are not known here. Build at the opset you need.")
    low, high = sorted((node.opset, opset))
    rewrites = (_UP if opset > node.opset else _DOWN).get(node.op, {})
    for version in sorted(rewrites, reverse=opset < node.opset):
        if low < version <= high and (results := rewrites[version](node)) is not None:
            return results
    return None


def emit_at(opset: int, node: Node, inputs: Sequence[Any], **changed: Any) -> Sequence[Value]:
    """`node`'s op at `opset`, with other inputs and some attributes changed, or removed by None.

    An attribute that `opset` lacks is removed too, if it has its default value.
    """
    schema = find_schema(node.op, opset)
    kept = {
        name: value
        for name, value in node.attrs.items()
        if schema is None or name in schema.attributes or not _has_default(node, name)
    }
    return node.y._graph.emit(node.op, inputs, kept | changed, len(node.outputs), opset)


def _has_default(node: Node, name: str) -> bool:
    value = node.attrs[name]
    return set(value) <= {1} if name == "dilations" else bool(value == node.schema.attributes[name].default)


def known_rank(x: Value) -> int:
    """The rank of `x`. Raises Unsupported if it is unknown."""
    if x.shape is None:
        raise Unsupported("The rank of its input is unknown.")
    return x.ndim


def known_input(node: Node, index: int) -> tuple[Any, ...] | None:
    """The numbers in an input that is an attribute in older versions. None if it is absent."""
    value = node.input(index)
    if value is not None and value._type.numbers is None:
        name = node.schema.input(index).name
        raise Unsupported(f"Its input {name} is computed at run time.")
    return None if value is None else value._type.numbers
