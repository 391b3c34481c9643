"""A cache of verified nodes. Layers repeat, so most nodes of a graph equal an earlier one."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from verify._findings import Finding
from verify._node import verify_node
from verify._schemas import Schema
from verify._sizes import Symbolic, unknowns_in
from verify._types import Type

_MAX_KEPT = 4096
_MAX_ARRAY_BYTES = 64
_PLAIN = frozenset([int, float, bool, str, type(None)])


class Verified(NamedTuple):
    schema: Schema
    attrs: dict[str, Any]
    types: Sequence[Type]
    warnings: Sequence[Finding]


class CachingVerifier:
    """Memoizes `verify_node` for nodes that no check could tell apart."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Verified] = {}

    def verify(
        self, op: str, opset: int, inputs: Sequence[Type | None], attrs: Mapping[str, Any], outputs: int, prefix: str
    ) -> Verified:
        settings = _attributes_key(attrs) if attrs else ""
        key = (op, opset, outputs, settings, *[type_ and type_.cache_key for type_ in inputs])
        if verified := self._kept.get(key):
            return verified
        site, types = verify_node(op, opset, inputs, attrs, outputs, prefix + op)
        verified = Verified(site.schema, site.attrs, types, site.warnings)
        # Not cached: a warning, which names its node, and a new unknown size, which must differ for each node.
        made = _unknowns(types)
        if settings is not None and not site.warnings and not (made and made - _unknowns(inputs)):
            if len(self._kept) == _MAX_KEPT:
                self._kept.clear()
            self._kept[key] = verified
        return verified


def _attributes_key(attrs: Mapping[str, Any]) -> str | None:
    """A cache key for `attrs`, or None if there is no exact one. It is text, since 1 == 1.0 == True and 0.0 == -0.0."""
    items = []
    for name, value in attrs.items():
        kind = type(value)
        if kind is np.ndarray and value.nbytes <= _MAX_ARRAY_BYTES and value.dtype.kind in "biuf":
            items.append((name, (value.dtype.type, value.dtype.str, value.shape, value.tobytes())))
        elif _is_plain(value) or (kind in (list, tuple) and all(map(_is_plain, value))):
            items.append((name, value))
        else:
            return None
    return repr(items)


def _is_plain(value: Any) -> bool:
    return type(value) in _PLAIN and (type(value) is not int or value.bit_length() <= 64)


def _unknowns(types: Iterable[Type | None]) -> set[str]:
    return {
        symbol
        for type_ in types
        if type_
        for size in (*(type_.shape or ()), *(type_.contents or ()))
        if isinstance(size, Symbolic) and size.anonymous
        for symbol in unknowns_in(size)
    }
