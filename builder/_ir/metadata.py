"""A model's metadata: the parts of it that are not nodes or weights."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import onnx
from attrs import Factory, define, frozen

from builder._ir.node import Node
from builder._ir.value import Value
from builder._util.origin import dotted
from verify._exports import Array


@frozen
class Doubt:
    """Why the tensors `names` of an imported model might not train as they should, and what settles that."""

    names: tuple[str, ...]
    problem: str
    fix: str


@frozen(eq=False)
class Source:
    """The tensor of a file from which a weight is extracted. Older checkpoints hold that tensor in its place."""

    names: tuple[str, ...]  # that it may have in a checkpoint
    shape: tuple[int, ...]
    extract: Callable[[Array], Array]
    default: Array | None  # the weight's array, if such a checkpoint may lack it


@frozen(eq=False)
class StandIn:
    """A tensor of a file that is no weight, but a constant or a view of the params `pieces`."""

    stored: str
    pieces: tuple[str, ...]
    compute: Callable[..., Array]


@define(eq=False)
class Provenance:
    """How the tensors of an imported file became params, states and constants. The keys are the builder's names."""

    reasons: dict[str, str] = Factory(dict)
    doubts: dict[Doubt, None] = Factory(dict)  # an ordered set
    sources: dict[str, Source] = Factory(dict)
    stand_ins: dict[str, StandIn] = Factory(dict)
    standing: dict[Value, str] = Factory(dict)  # the values of the stand-ins, their rewritten copies included


@define(eq=False)
class Metadata:
    """The header, doc strings and outputs of an imported file, and the custom ops with their gradient rules."""

    header: onnx.ModelProto = Factory(onnx.ModelProto)  # doc strings, local functions and versions of other domains
    notes: dict[str, str] = Factory(dict)  # the doc strings of an imported model's weights
    outputs: dict[str, Value] = Factory(dict)  # of an imported model
    foreign: dict[Node, None] = Factory(dict)  # an ordered set
    gradient_rules: dict[str, Callable[..., Any]] = Factory(dict)  # by qualified op
    provenance: Provenance = Factory(Provenance)
    modules: dict[str, str] = Factory(dict)  # by the layer of an imported node, the path of its module
    owners: dict[Value, str] = Factory(dict)  # the modules of imported weights, where their names do not tell
    # By id, the arrays of constants that are trained weights, as a merge with an adapter makes them.
    merged: WeakValueDictionary[int, Array] = Factory(WeakValueDictionary)
    calls: dict[str, list[onnx.StringStringEntryProto]] = Factory(dict)  # by origin, what an exporter noted on a node

    def module_of(self, value: Value) -> str:
        """The dotted path of the module that made or holds `value`. It is empty at the top level, or if unknown."""
        if value._node is None:
            return self.owners.get(value, value.name.rpartition(".")[0])
        layer = value._node.origin.layer
        return self.modules.get(layer) or dotted(layer)
