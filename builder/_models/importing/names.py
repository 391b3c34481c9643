"""The names that a module's `state_dict` has beyond those of the imported weights."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from builder._ir.graph import Graph
from builder._ir.value import Value
from builder._models.importing.plan import Plan
from builder._models.importing.record import Call, Record
from builder._models.importing.roles import Role
from builder._util.errors import FeedError
from verify._exports import Array


def name_the_rest(
    plan: Plan, record: Record, calls: Iterable[Call], parts: Mapping[str, list[str]], seen: Container[str | None]
) -> None:
    """Finds the aliases of parameters: if a call in `wte` reads `head.weight`, that is `wte.weight` too."""
    doubted = {name for doubt in plan.doubts for name in doubt.names}
    spare = {name for name in record.parameters.values() if not (name in parts or name in seen or name in doubted)}
    meanings: dict[str, set[str]] = defaultdict(set)
    for call in calls:
        for name in filter(None, map(record.parameters.get, call.tensors)):
            if call.scopes and (own := f"{call.scopes[-1]}.{name.rpartition('.')[2]}") in spare:
                meanings[own].add(name)
    plan.aliases |= {alias: name for alias, (name, *others) in meanings.items() if not others and name in plan.tensors}
    if plan.doubts:
        return  # a tensor that the file seems to lack may be hidden in another
    plan.remains = {name: [] for name in (*spare, *record.buffers.values()) if name not in plan.aliases}
    for stored, sources in record.folds.items():
        for name in sources if stored in plan.tensors else ():
            if name in plan.remains:
                plan.remains[name].append(stored)
    plan.remains |= {name: held for name, held in parts.items() if name not in plan.tensors}


class TiedParams(dict[str, Value]):
    """Params by name. A tied one is listed once, and found under each of its names."""

    def __init__(self, aliases: Mapping[str, str]) -> None:
        self._aliases = aliases

    def __missing__(self, name: str) -> Value:
        if name not in self._aliases:
            raise KeyError(name)
        return self[self._aliases[name]]


def register_names(graph: Graph, plan: Plan) -> None:
    """Lets `set_weights` and globs take all of the module's names."""
    weights = graph.weights
    weights.tied.update({alias: name for alias, name in plan.aliases.items() if name in graph.params})
    for name, stored in plan.remains.items():
        tensors = {n: plan.tensors[n] for n in (name, *stored) if n in plan.tensors}
        if name not in weights.arrays:
            params = [n for n, tensor in tensors.items() if tensor.role is Role.WEIGHT]
            arrays = {n: graph.constant(tensor.array) for n, tensor in tensors.items()}  # a save may unmap a value's
            weights.loaders[name] = partial(_load, name, arrays, params)


def _load(name: str, remains: Mapping[str, Value], params: Sequence[str], given: Array) -> dict[str, Array]:
    """The file does not tell how the `remains` were made from the tensor `name`, so that must be as it was."""
    arrays = {stored: np.asarray(value._array) for stored, value in remains.items()}
    for stored, array in arrays.items():
        new = given.astype(array.dtype)
        if not (np.array_equal(array, new, equal_nan=True) if stored == name else np.isin(array, new).all()):
            held = "the param" if stored in params else "the constant"
            raise FeedError(
                f"{name!r} cannot be set: the model has only {held} {stored!r} in its place, which does not "
                "hold these elements. Leave it out, or export the module again with these weights."
            )
    return {stored: arrays[stored] for stored in params}
