"""Checkpoints in which the tensors of an imported model have other roles than in the builder.

Release 0.1 trained a file's tensors as they are stored. Their arrays and moments move to the params that are extracted
from them. A constant or a tied copy that such a run has changed is adopted: it becomes a weight of its own again.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from attrs import frozen

from builder._ir.graph import Graph
from builder._ir.metadata import StandIn
from builder._ir.node import Node
from builder._train.step.averages import EMA
from builder._train.step.update import slot
from verify._exports import Array, Type, find_schema

ADOPTED = "adopted"  # the key of `onnxwright.run` that lists the adopted tensors. Release 0.1 did not write it.
_COUNTERS = ("step", "reached")  # the slots that do not have their weight's shape


@frozen(eq=False)
class _Move:
    """A weight's array, and the name and the view under which the checkpoint has its slots."""

    array: Array
    old: str | None
    extract: Callable[[Array], Array] = np.asarray


class Migration:
    """Gives a checkpoint's `arrays` the names and the layout of a builder's weights. It changes nothing itself."""

    def __init__(self, graph: Graph, arrays: Mapping[str, Array], run: Mapping[str, Any]) -> None:
        self._arrays, self._moves, self._used = arrays, dict[str, _Move](), set[str]()
        self._pieces: set[str] = set()  # an adopted copy may have been the only reader of these
        self._own: set[str] = set()  # the stand-ins that are weights of their own, or will be
        self.to_adopt: list[str] = []
        provenance, weights = graph.metadata.provenance, graph.weights.arrays
        for name, source in provenance.sources.items() if ADOPTED not in run else ():
            old = next((old for old in source.names if old in arrays), None)
            if old is None and source.default is not None:
                self._moves[name] = _Move(source.default, None)
            elif old is not None and arrays[old].shape == source.shape:
                with np.errstate(all="ignore"):  # an exponential may have been trained below 0, and is then adopted
                    array = np.asarray(source.extract(arrays[old]), order="C")
                is_linear = source.extract is not np.log
                array = array if is_linear else np.where(np.isfinite(array), array, weights[name])
                self._moves[name] = _Move(array, old if is_linear else None, source.extract)
                self._used.add(old)
        for name, stand_in in provenance.stand_ins.items():
            old = stand_in.stored if ADOPTED not in run else name if name in run[ADOPTED] else None
            found = arrays.get(old or "")
            if (found is not None or name in weights) and (expected := self._expected(stand_in)) is not None:
                self._add_stand_in(name, stand_in, old, found, expected, is_adopted=name in weights)

    def _expected(self, stand_in: StandIn) -> Array | None:
        pieces = [self._moves[n].array if n in self._moves else self._arrays.get(n) for n in stand_in.pieces]
        return None if any(piece is None for piece in pieces) else stand_in.compute(*pieces)

    def _add_stand_in(
        self, name: str, stand_in: StandIn, old: str | None, found: Array | None, expected: Array, is_adopted: bool
    ) -> None:
        if found is not None and (found.shape, found.dtype) != (expected.shape, expected.dtype):
            return
        self._used.update([old] if old else [])
        if is_adopted or not (found is None or _is_unchanged(found, expected)):
            self._moves[name] = _Move(np.array(expected, order="C"), None) if found is None else _Move(found, old)
            self._own.add(name)
            self._pieces.update(stand_in.pieces)
            self.to_adopt += [] if is_adopted else [name]

    def arrays_for(self, current: Mapping[str, Array]) -> dict[str, Array]:
        """The checkpoint's arrays for a trainer that has the arrays `current`."""
        replaced = self._used | self._pieces
        arrays = {
            name: array
            for name, array in self._arrays.items()
            if name not in self._used and (_weight_of(name) not in replaced or self._is_kept_slot(name, current))
        }
        for name, like in current.items():
            weight, kind = _weight_of(name), name.rpartition(".")[2]
            if name in self._moves:
                arrays[name] = self._moves[name].array
            elif weight in self._moves or weight in self._pieces:
                move = self._moves.get(weight) or _Move(like, weight)
                if move.old and (old := slot(move.old, kind)) in self._arrays:
                    arrays[name] = np.asarray(
                        self._arrays[old] if kind in _COUNTERS else move.extract(self._arrays[old]), order="C"
                    )
                elif kind not in (*_COUNTERS, EMA) and self._is_new(weight):
                    arrays[name] = np.zeros_like(like)
        return arrays

    def trained(self, theirs: Mapping[str, str], ours: Mapping[str, str]) -> dict[str, str]:
        """The checkpoint's trained weights under today's names. Only those that kept their names can disagree."""
        kept = {n: lr for n, lr in theirs.items() if not self._is_new(n) and (n in self._moves or n not in self._used)}
        return kept | {name: lr for name, lr in ours.items() if self._is_new(name)}

    def _is_new(self, weight: str) -> bool:
        """Whether a weight may be trained on one side only, without the two trainers being different."""
        return (
            weight in self._pieces
            or weight in self._own
            or (weight in self._moves and self._moves[weight].old != weight)
        )

    def _is_kept_slot(self, name: str, current: Collection[str]) -> bool:
        """Whether a slot must reach the checks although the trainer lacks it, since it tells of another trainer."""
        weight = _weight_of(name)
        return name not in current and weight in self._moves and not self._is_new(weight)


def _weight_of(name: str) -> str:
    """The weight that an optimizer's array belongs to. Empty for any other array."""
    return name.removeprefix("optim.").rpartition(".")[0] if name.startswith("optim.") else ""


def _is_unchanged(found: Array, expected: Array) -> bool:
    """Whether two arrays are equal, but for the rounding of an exponential that was undone."""
    return found.tobytes() == expected.tobytes() or np.allclose(found, expected, rtol=1e-6, atol=0, equal_nan=True)


def adopted(graph: Graph) -> dict[str, list[str]]:
    """What a checkpoint records about an imported model."""
    provenance = graph.metadata.provenance
    names = [name for name in provenance.stand_ins if name in graph.weights.arrays]
    return {ADOPTED: names} if provenance.sources or provenance.stand_ins else {}


def adopt(graph: Graph, names: Iterable[str]) -> None:
    """Makes stand-ins read weights of their own: a param for a tied copy, and a state for a constant."""
    provenance, schema = graph.metadata.provenance, find_schema("Identity", graph.opset)
    assert schema
    held = {}
    for name in names:
        stand_in = provenance.stand_ins[name]
        array = np.array(stand_in.compute(*map(graph.weights.arrays.__getitem__, stand_in.pieces)), order="C")
        type_, is_copy = Type(array.dtype, array.shape), bool(stand_in.pieces)
        graph.journal.put(graph.values.taken, name, None)
        del graph.values.taken[name]
        weight = graph.declare(name, type_, "param" if is_copy else "state", array)
        held[name] = weight if is_copy else graph.assignments.stored[weight]
    for value, name in provenance.standing.items():
        if name in held:
            node = Node(schema, graph.opset, (held[name],), {}, graph.root, value._origin)
            node.serial, node.outputs = value._serial, [value]
            changes = {"_node": node, "_kind": "result", "_array": None, "_type": held[name]._type, "_index": 0}
            for attribute, new in changes.items():
                graph.journal.record(partial(setattr, value, attribute, getattr(value, attribute)))
                setattr(value, attribute, new)
    if graph.builder:
        graph.builder._adopt(graph)  # its cached sessions hold the old values
