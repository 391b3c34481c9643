"""Checkpoints. docs/checkpoints.md states the format, which every later release must read."""

import json
import os
import zlib
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np
from attrs import asdict

from builder._ir.weights import Weights
from builder._runtime.aliases import check_weights
from builder._runtime.byte_view import as_bytes
from builder._runtime.feeds import listed
from builder._runtime.tensor_files import Path, read_tensors, write_tensors
from builder._train.checkpoints.roles import ADOPTED, Migration, adopt, adopted
from builder._train.distributed.world import World
from builder._train.history import Position
from builder._train.state import State
from builder._train.step.averages import EMA, EMA_STEP
from builder._train.step.graph import StepGraph
from builder._train.step.update import MASTER, PENDING, STEP, slot
from builder._util.errors import CheckpointError, FeedError
from verify._exports import Array, at_least_float32, dtype_name, is_float

FORMAT = 2
_FORMAT, _RUN, _CRC = "onnxwright.format", "onnxwright.run", "onnxwright.crc32"
_KEY = "optim.random_key"

# Builds the trainer's step again after its graph has changed, and returns its new state.
Rebuild = Callable[[], State]


def save(path: Path, step: StepGraph, state: State) -> None:
    """Writes a checkpoint atomically."""
    arrays = state.arrays()
    if unfit := [name for name, array in arrays.items() if array.dtype.kind == "O" or name == "__metadata__"]:
        raise CheckpointError(f"safetensors holds no strings, and no '__metadata__'. Change or rename {unfit}.")
    run = json.dumps(
        {
            **_identity(step),
            **adopted(state.graph),
            "seed": state.seed,
            "fit": state.position and asdict(state.position),
        }
    )
    write_tensors(path, arrays, {_FORMAT: str(FORMAT), _RUN: run, _CRC: _checksum(run, arrays)})


def restore(path: Path, missing_ok: bool, step: StepGraph, state: State, world: World, rebuild: Rebuild) -> None:
    """Loads a checkpoint into `state`. Rank 0 reads and broadcasts it, so the other ranks need not see the file."""
    found: list[Migration] = []

    def read() -> tuple[dict[str, Any], list[str]] | None:
        if world.rank or (missing_ok and not os.path.exists(path)):
            return None
        migration, run = _read(path, step, state)
        found.append(migration)
        return run, migration.to_adopt

    if (news := world.all_gather("load_checkpoint", read)[0]) is None:
        return
    run, to_adopt = news
    state = _adopting(state, to_adopt, rebuild)
    arrays = state.arrays()
    for migration in found:
        arrays.update(_with_optional_arrays(migration.arrays_for(arrays), arrays))
    position = run["fit"] and Position(**run["fit"])
    state.commit(world.broadcast(arrays), seed=run["seed"], position=position, resumes=True)


def _adopting(state: State, names: list[str], rebuild: Rebuild) -> State:
    if not names:
        return state
    with state.graph.journal:
        adopt(state.graph, names)
        return rebuild()


def _read(path: Path, step: StepGraph, state: State) -> tuple[Migration, dict[str, Any]]:
    """Returns a checkpoint's arrays and its `onnxwright.run` metadata, or raises if it does not fit the trainer."""
    label = repr(os.fspath(path))
    arrays, metadata = read_tensors(path)
    if _FORMAT not in metadata:
        raise CheckpointError(f"{label} holds arrays, but is no checkpoint. Load them with load_weights.")
    if metadata[_FORMAT] not in map(str, range(1, FORMAT + 1)):
        raise CheckpointError(
            f"{label} has the format {metadata[_FORMAT]!r:.20}, and this release reads formats up to {FORMAT}. "
            "Open it with a newer onnxwright."
        )
    if metadata.get(_CRC) != _checksum(metadata.get(_RUN, ""), arrays):
        raise CheckpointError(f"{label} is damaged: its checksum does not match. Use another copy.")

    run, current = json.loads(metadata[_RUN]), state.arrays()
    if metadata[_FORMAT] == "1":
        arrays = _from_format_1(arrays, current, state.graph.states)
    migration, ours = Migration(state.graph, arrays, run), _identity(step)
    arrays = _with_optional_arrays(migration.arrays_for(current), current)
    weights = {name: array for name, array in arrays.items() if not name.startswith("optim.")}
    if difference := _difference(weights, state.graph.weights.arrays):
        raise CheckpointError(
            f"{label} is a checkpoint of another model: {difference}. Build the same model, "
            "or take the weights that the two share with load_weights(path, strict=False)."
        )
    theirs = run | {"trained": migration.trained(run["trained"], ours["trained"])}
    if difference := _other_identity(theirs, ours) or _difference(arrays, current):
        raise CheckpointError(
            f"{label} is a checkpoint of another trainer: {difference}. Give the Trainer the same optimizer, "
            "params, accumulate and ema, or take the weights alone with load_weights."
        )
    return migration, run


def load_weights(path: Path, state: State, strict: bool, rebuild: Rebuild) -> None:
    """Reads any safetensors file, and replaces the builder's arrays by those of the same names."""
    arrays, metadata = read_tensors(path, without="optim.")
    migration = Migration(state.graph, arrays, _run_or_none(metadata) or {ADOPTED: []})
    weights = state.graph.weights
    arrays = _fitting(repr(os.fspath(path)), migration.arrays_for(weights.arrays), weights, strict)
    if migration.to_adopt:
        moments = state.optimizer_arrays
        state = _adopting(state, migration.to_adopt, rebuild)
        added = migration.arrays_for(weights.arrays)
        arrays |= {name: added[name] for name in migration.to_adopt}
        arrays |= {name: array for name, array in moments.items() if name in state.optimizer_arrays}
    state.commit(arrays)


def _run_or_none(metadata: Mapping[str, str]) -> dict[str, Any] | None:
    try:
        run = json.loads(metadata.get(_RUN, "null"))
    except (ValueError, RecursionError):
        return None
    return run if isinstance(run, dict) and isinstance(run.get(ADOPTED, []), list) else None


def _fitting(label: str, arrays: dict[str, Array], weights: Weights, strict: bool) -> dict[str, Array]:
    current = weights.arrays
    if {*current, *(alias for pairs in weights.aliases.values() for alias, _ in pairs())}.isdisjoint(arrays):
        raise CheckpointError(
            f"{label} has none of the model's weights: it has {listed(list(arrays))}, "
            f"and the model {listed(list(current))}. Give the layers the file's names."
        )
    try:
        return check_weights(weights, arrays, strict)
    except FeedError as error:
        raise CheckpointError(f"{label} does not fit the model. {error}") from None


def _identity(step: StepGraph) -> dict[str, Any]:
    """Returns what tells trainers apart, beyond the names, shapes and dtypes of their arrays."""
    optimizer = next(iter(step.trained.values())).optimizer
    return {"optimizer": type(optimizer).__name__, "trained": {w.name: group.lr for w, group in step.trained.items()}}


def _other_identity(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str | None:
    if theirs["optimizer"] != ours["optimizer"]:
        return f"its optimizer is {theirs['optimizer']!r:.40}, not {ours['optimizer']!r}"
    names = [
        name for name in theirs["trained"] | ours["trained"] if theirs["trained"].get(name) != ours["trained"].get(name)
    ]
    return f"{listed(names)} are trained by only one of the two, or in different groups" if names else None


def _difference(theirs: Mapping[str, Array], ours: Mapping[str, Array]) -> str | None:
    missing, unknown = [name for name in ours if name not in theirs], [name for name in theirs if name not in ours]
    if missing or unknown:
        parts = [f"lacks {listed(missing)}"] * bool(missing) + [f"also has {listed(unknown)}"] * bool(unknown)
        return f"it {' and '.join(parts)}"
    for name in ours:
        if (found := _describe(theirs[name])) != (wanted := _describe(ours[name])):
            return f"{name!r} is {found} there, but {wanted} here"
    return None


def _describe(array: Array) -> str:
    return f"{dtype_name(array.dtype)} {list(array.shape)}"


def _from_format_1(
    stored: Mapping[str, Array], current: Mapping[str, Array], states: Container[str]
) -> dict[str, Array]:
    """Upgrades format 1, which has no master weights and holds a 16-bit BatchNorm's statistics in 16 bits."""
    arrays = dict(stored)
    for name, array in stored.items():
        wide = name if name in states else slot(name, MASTER)
        if is_float(array.dtype) and wide in current and current[wide].dtype == at_least_float32(array.dtype):
            arrays[wide] = array.astype(current[wide].dtype)
    return arrays


def _with_optional_arrays(stored: Mapping[str, Array], current: Mapping[str, Array]) -> dict[str, Array]:
    """Adds the optional arrays that the trainer has, and drops those that it lacks, where that loses nothing.

    Which of them a trainer has depends on what it can prove about the graph, which a later release may change.
    """
    pending = stored.get(PENDING, 0)

    def implied(name: str, like: Array) -> Array | None:
        """Returns the value that an absent array stands for, or None if the array is required."""
        kind = name.rpartition(".")[2] if name.startswith("optim.") else None
        if name == _KEY:
            return like
        if kind == EMA or name == EMA_STEP:  # before its first update, an average is the weight itself
            return None if stored.get(EMA_STEP) else np.zeros_like(like) if name == EMA_STEP else like
        if kind == "step":
            return stored.get(STEP)
        if kind == "reached":
            return np.array(pending > 0)
        return np.zeros_like(like) if kind in ("pending", "grad") and not pending else None

    def is_redundant(name: str) -> bool:
        return (array := implied(name, stored[name])) is not None and np.array_equal(array, stored[name])

    added = {name: implied(name, like) for name, like in current.items() if name not in stored}
    kept = {name: array for name, array in stored.items() if name in current or not is_redundant(name)}
    return kept | {name: array for name, array in added.items() if array is not None}


def _checksum(run: str, arrays: Mapping[str, Array]) -> str:
    crc = zlib.crc32(run.encode())
    for name in sorted(arrays):
        crc = zlib.crc32(as_bytes(arrays[name]).reshape(-1).data, crc)
    return f"{crc:08x}"
