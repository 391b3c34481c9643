"""Tied and shared weights, which a PyTorch `state_dict` lists under each of their names."""

from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from builder._ir.weights import Weights
from builder._runtime.feeds import as_array, check_arrays
from builder._util.errors import FeedError
from verify._exports import Array


def set_weights(weights: Weights, given: Mapping[str, Any], strict: bool) -> None:
    """Replaces a builder's arrays, by their names or by their paths in its modules."""
    weights.arrays.update(check_weights(weights, given, strict))


def check_weights(weights: Weights, given: Mapping[str, Any], strict: bool) -> dict[str, Array]:
    """Copies of `given` that can replace a builder's arrays. Moving averages may be left out."""
    aliases = [pair for pairs in weights.aliases.values() for pair in pairs()]
    named = _loaded(weights, resolve_aliases(given, weights.arrays, [*aliases, *weights.tied.items()]), strict)
    optional = {name for average in weights.averages.values() for name in (average.name, average.count)}
    absent = optional.difference(named) if isinstance(named, Mapping) else ()
    return check_named(named, {name: array for name, array in weights.arrays.items() if name not in absent}, strict)


def _loaded(weights: Weights, given: Mapping[str, Any], strict: bool) -> Mapping[str, Any]:
    """`given`, with the tensors of an imported module that are no weights here replaced by what follows from them."""
    if not isinstance(given, Mapping):
        return given
    found = {name: array for name, array in given.items() if name in weights.arrays or name not in weights.loaders}
    for name in [name for name in given if name not in found]:
        with suppress(*() if strict else (FeedError,)):
            for weight, array in weights.loaders[name](as_array(name, given[name])).items():
                found.setdefault(weight, array)
    return found


def check_named(given: Mapping[str, Any], current: Mapping[str, Array], strict: bool) -> dict[str, Array]:
    """Like `check_arrays`, with the likeliest cause for names that the model lacks."""
    try:
        return check_arrays(given, current, strict)
    except FeedError as error:
        if str(error).startswith("The names do not match: [] are missing"):
            raise FeedError(f"{error} A layer has no weights until its first call.") from None
        raise


def resolve_aliases(
    given: Mapping[str, Any], current: Mapping[str, Array], aliases: Iterable[tuple[str, str]]
) -> Mapping[str, Any]:
    """`given` with each weight once, under its name in `current`. `aliases` pairs other names with those."""
    if not isinstance(given, Mapping):
        return given
    meanings: dict[str, set[str]] = {}
    for alias, name in aliases:
        meanings.setdefault(alias, set()).add(name)
    resolved: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for key, array in given.items():
        name, *others = [key] if key in current else sorted(meanings.get(key, [key]))
        if others:
            raise FeedError(f"{key!r} could be {name!r} or {others[0]!r}. Use the load_state_dict of one module.")
        if name in resolved and not _equal(as_array(key, array), as_array(key, resolved[name])):
            raise FeedError(
                f"{sources[name]!r} and {key!r} differ, but the model has one weight for both. Give only one of them."
            )
        resolved[name], sources[name] = array, key
    if resolved.keys() <= current.keys():
        return resolved
    # A model may tie weights by reading one twice, and then has no second name for it.
    known = {_storage(array) for name, array in resolved.items() if name in current} - {None}
    return {name: array for name, array in resolved.items() if name in current or _storage(array) not in known}


def _equal(first: Array, second: Array) -> bool:
    return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")


def _storage(tensor: Any) -> Hashable:
    """What is equal for two PyTorch tensors if they are the same memory. None for anything else."""
    return (
        (tensor.data_ptr(), tensor.shape, tensor.stride()) if hasattr(tensor, "data_ptr") and tensor.numel() else None
    )
