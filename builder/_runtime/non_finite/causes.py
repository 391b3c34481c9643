"""Follows each NaN and infinity through one node, so that one which does no harm is never blamed.

No op needs a rule. The node is run again with some of the bad elements of its inputs made finite, and the elements of
its result that stay bad come from the others.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from attrs import frozen

from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops import traits
from verify._exports import Array, at_least_float32, is_float

_FINITE, _INFINITE, _NAN = range(3)
Run = Callable[[Sequence[Any]], Sequence[Any]]  # from the arrays of a node's operands to those of its outputs


@frozen(eq=False)
class Cause:
    """The node that made some NaNs or infinities, or the feed, weight or constant that held them."""

    source: Node | Value
    is_nan: bool
    order: float  # of two causes, the lower is blamed
    infinity: Cause | None = None  # what the node made its NaNs from, unless that was finite numbers
    operands: tuple[float, ...] = ()  # of an elementwise node, at the first element that it spoilt
    had_empty_input: bool = False
    largest: float = 0  # of the numbers that the node read
    iteration: int | None = None  # of the innermost loop


@frozen(eq=False)
class Traced:
    """An array or a sequence, with the causes of the elements that are not finite."""

    data: Any
    causes: Sequence[Cause] = ()
    labels: Array | None = None  # each element's position in `causes`, from 1. One cause needs none.

    def mask(self, cause: Cause) -> Array:
        if cause not in self.causes:
            return np.zeros((), bool)
        position = self.causes.index(cause) + 1
        return np.asarray(~np.isfinite(self.data) if self.labels is None else self.labels == position)

    def row(self, index: int) -> Traced:
        row = Traced(self.data[index, ...], self.causes, None if self.labels is None else self.labels[index, ...])
        return _labelled(row.data, [(cause, row.mask(cause)) for cause in self.causes])


def stack(rows: Sequence[Traced]) -> Traced:
    masks = [
        (cause, np.stack([np.broadcast_to(row.mask(cause), row.data.shape) for row in rows])) for cause in _causes(rows)
    ]
    return _labelled(np.stack([row.data for row in rows]), masks)


class Tracer:
    """Gives arrays their causes. A node has the same ones in every iteration of a loop."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, bool, Cause | None], Cause] = {}

    def leaf(self, value: Value, data: Any) -> Traced:
        if not _is_bad(data):
            return Traced(data)
        # A constant infinity is deliberate, so any other cause comes first.
        kinds = (True, np.isnan(data), -2), (False, np.isinf(data), math.inf if value._kind == "constant" else -1)
        return _labelled(data, [(Cause(value, is_nan, order), mask) for is_nan, mask, order in kinds])

    def outputs(self, node: Node, operands: Sequence[Traced], run: Run, iteration: int | None) -> list[Traced]:
        results, causes = run([x.data for x in operands]), _causes(operands)
        if any(isinstance(data, list) for data in (*results, *(x.data for x in operands))):
            # The tensors of a sequence are not told apart.
            return [Traced(y, causes[:1] if isinstance(y, list) or _is_bad(y) else ()) for y in results]
        if not any(map(_is_bad, results)):
            return list(map(Traced, results))

        def kinds_with_only(cause: Cause | None) -> list[Array]:
            harmless = 0.5 if node.op == "Atanh" else 1
            return list(map(_kinds, run([_keeping(x, cause, harmless) for x in operands])))

        actual = list(map(_kinds, results))
        own = kinds_with_only(None) if causes else actual
        alone = {cause: kinds_with_only(cause) if len(causes) > 1 else actual for cause in causes}
        make = partial(self._cause, node, operands, iteration)
        traced = []
        for index, (data, kinds) in enumerate(zip(results, actual, strict=True)):
            tried = {cause: each[index] for cause, each in alone.items() if each[index].shape == kinds.shape}
            masks = []
            for cause, mask in _explain(kinds, own[index] if own[index].shape == kinds.shape else 0 * kinds, tried):
                for is_nan in (True, False):
                    if (part := mask & ((kinds == _NAN) == is_nan)).any():
                        passes = cause is not None and (cause.is_nan or not is_nan)
                        masks.append((cause if cause and passes else make(is_nan, cause, part), part))
            traced.append(_labelled(data, masks))
        return traced

    def _cause(
        self,
        node: Node,
        operands: Sequence[Traced],
        iteration: int | None,
        is_nan: bool,
        infinity: Cause | None,
        mask: Array,
    ) -> Cause:
        if (key := (node.serial, is_nan, infinity)) not in self._known:
            arrays = [x.data for x in operands]
            numbers: tuple[float, ...] = ()
            if node.op in traits.UNARY | traits.BROADCASTING or node.op == "Cast":
                first = np.unravel_index(np.argmax(mask), mask.shape)
                numbers = tuple(float(np.broadcast_to(array, mask.shape)[first]) for array in arrays)
            order = infinity.order if infinity else len(self._known)
            is_empty = any(array.size == 0 for array in arrays[:1])
            top = max((largest(array) for array in arrays if is_float(array.dtype)), default=0)
            self._known[key] = Cause(node, is_nan, order, infinity, numbers, is_empty, top, iteration)
        return self._known[key]


def largest(array: Array) -> float:
    """The largest magnitude among the finite elements."""
    wide = array.astype(at_least_float32(array.dtype), copy=False)
    return float(np.abs(wide).max(initial=0, where=np.isfinite(wide)))


def _kinds(data: Any) -> Array:
    if not _is_bad(data):
        return np.zeros(np.shape(data), np.uint8)
    return np.asarray((~np.isfinite(data)).astype(np.uint8) + np.isnan(data))


def _is_bad(data: Any) -> bool:
    return isinstance(data, np.ndarray | np.generic) and is_float(data.dtype) and not np.isfinite(data).all()


def _causes(items: Sequence[Traced]) -> list[Cause]:
    return sorted(dict.fromkeys(cause for item in items for cause in item.causes), key=lambda cause: cause.order)


def _keeping(x: Traced, cause: Cause | None, harmless: float) -> Any:
    """The array of `x`, with a harmless number in place of the bad elements that have another cause."""
    if all(other is cause for other in x.causes):
        return x.data
    kept = np.isfinite(x.data) | (cause is not None and x.mask(cause))
    return np.where(kept, x.data, np.array(harmless, x.data.dtype))


def _explain(actual: Array, own: Array, alone: dict[Cause, Array]) -> list[tuple[Cause | None, Array]]:
    """Shares out the bad elements of a result. None is the node itself, whose result on finite inputs is `own`.

    A cause that alone gives the very same element goes first, then one that alone spoils it. What only several spoil
    together goes to the first of them.
    """
    claims: list[tuple[Cause | None, Any]] = [(cause, (got == actual) & (got != own)) for cause, got in alone.items()]
    claims.append((None, own == actual))
    claims += [(cause, got != own) for cause, got in alone.items()]
    claims.append((next(iter(alone), None), True))
    shares, left = [], actual != _FINITE
    for cause, claim in claims:
        shares.append((cause, left & claim))
        left = left & ~shares[-1][1]
    return shares


def _labelled(data: Any, masks: Sequence[tuple[Cause, Array]]) -> Traced:
    masks = [(cause, mask) for cause, mask in masks if mask.any()]
    causes = sorted(dict.fromkeys(cause for cause, _ in masks), key=lambda cause: cause.order)
    if len(causes) < 2:
        return Traced(data, causes)
    labels = np.zeros(data.shape, np.min_scalar_type(len(causes)))
    for cause, mask in masks:
        labels[mask] = causes.index(cause) + 1
    return Traced(data, causes, labels)
