"""Feeds for values other than inputs. A computed value that is fed becomes an input of that run's graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from attrs import evolve

from builder._ir.copy import CopyHooks
from builder._ir.declared import substituted
from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._runtime.feeds import Feeds, check_arrays, check_feed_names, check_shapes, convert
from builder._util.errors import FeedError
from verify._exports import INT64, Array, Size, Symbolic, differ


def split_feeds(graph: Graph, feeds: Feeds) -> tuple[Feeds, dict[str, Array], dict[Value, Any]]:
    """Sorts feeds into those for inputs, arrays for weights and states by name, and feeds for computed values."""
    keys = feeds if isinstance(feeds, Mapping) else ()
    others = {key: feeds[key] for key in keys if isinstance(key, Value) and key._kind != "input"}
    weights: dict[str, Array] = {}
    inner = {}
    for value, data in others.items():
        graph.check_own(value)
        if value._kind in ("param", "state"):
            weights |= check_arrays({value.name: data}, {value.name: graph.weights.arrays[value.name]})
        elif value._kind != "result" or value._type.contents is not None or value._type.containers:
            raise FeedError(
                f"{value.name!r}, made at {value._origin}, is a constant, a size or a sequence, which cannot be fed. "
                "Declare it with b.input."
            )
        else:
            inner[graph.read(value)] = data
    return ({key: feeds[key] for key in feeds if key not in others} if others else feeds), weights, inner


class Cut(CopyHooks):
    """Replaces the `fed` values by inputs, so that nothing behind them is needed.

    So are the sizes that their shapes tell: a decoder may take the batch size from the encoder's input.
    """

    def __init__(self, source: Graph, outputs: Sequence[Value], fed: Sequence[Value]) -> None:
        live = Live(outputs).values if fed else {}
        if idle := [value for value in fed if value not in live]:
            raise FeedError(
                f"The results do not depend on {idle[0].name!r}, made at {idle[0]._origin}. "
                "Feed a value that they were computed from, or leave it out."
            )
        self._source, self._fed = source, set(fed)
        self._told: dict[Size, int] = {size: 1 for value in fed for size in value._type.shape or ()}
        self._inputs: dict[Value, Value] = {}  # by the value that each replaces
        self._names = set(source.inputs) | set(source.weights.arrays)

    def after_node(self, node: Node, outputs: Sequence[Value], copies: Sequence[Value]) -> Sequence[Value]:
        pairs = zip(outputs, copies, strict=True)
        return [self._input(y) if y in self._fed or self._holds_told_sizes(y) else copy for y, copy in pairs]

    def arrays(self, feeds: Feeds, inner: Mapping[Value, Any], needed: Sequence[Value]) -> dict[str, Array]:
        """Checks the feeds, and returns an array for each of the `needed` inputs of the copy."""
        own = [value for value in needed if value.name in self._source.inputs]
        feeds = check_feed_names(feeds, self._source.inputs, own)
        given = {x: feeds[x.name] for x in own} | {x: inner[y] for y, x in self._inputs.items() if y in self._fed}
        arrays = {x.name: convert(x.name, data, x.dtype) for x, data in given.items()}
        numbers = check_shapes({name: array.shape for name, array in arrays.items()}, list(given))
        for size, number in numbers.items() if inner else ():
            if differ(expected := substituted(size, {s: n for s, n in numbers.items() if s != size}), number):
                raise FeedError(f"The dim {size} is {number} in one feed, but the others make it {expected}.")
        for y, x in self._inputs.items():
            if y not in self._fed:
                arrays[x.name] = np.reshape([substituted(size, numbers) for size in y._type.contents or ()], y.shape)
        return {x.name: arrays[x.name].astype(x.dtype, copy=False) for x in needed}

    def _holds_told_sizes(self, y: Value) -> bool:
        sizes = y._type.contents
        if y.dtype != INT64 or not sizes or y._type.numbers or y.shape not in ((), (len(sizes),)):
            return False
        return all(size is not None and not isinstance(substituted(size, self._told), Symbolic) for size in sizes)

    def _input(self, y: Value) -> Value:
        name = y.name
        while name in self._names:
            name += "'"
        self._names.add(name)
        self._inputs[y] = Value(self.copy.graph, name, evolve(y._type, contents=None), "input", origin=y._origin)
        return self._inputs[y]
