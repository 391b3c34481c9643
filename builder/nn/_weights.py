"""The weights of modules: declaring, listing, reading and loading them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from builder._ir.graph import Graph
from builder._ir.literals import to_array
from builder._ir.value import Kind, Value
from builder._runtime.aliases import check_named, resolve_aliases
from builder._runtime.feeds import as_array, check_arrays
from builder._util.arguments import check_int
from builder._util.errors import BuildError
from builder._util.origin import user_line
from builder.nn import _tree
from builder.nn.init import Init, _initial_array
from verify._exports import Array, Type, is_float

if TYPE_CHECKING:
    from builder.nn._module import Module


def generator(module: Module, weight: str = "") -> np.random.Generator:
    """A generator seeded by the module's name, so that other modules do not affect its initial weights."""
    record = module._record
    assert record.graph
    return np.random.default_rng([record.graph.seed, 3, *(record.prefix[:-1] + weight).encode()])


def declare(module: Module, name: str, start: Array, kind: Kind) -> Value:
    """Declares the param or state `<module>.<name>`."""
    record = module._record
    graph, full = record.graph, record.prefix + name
    assert graph
    _tree.keep_inline(module)
    if full in graph.values.taken:
        raise BuildError(
            f"{user_line()}: the name {full!r} of a weight of {type(module).__name__} is taken. Hold both models in "
            "one nn.Module, give one a name=, or construct it inside `with b.scope(...)`. Replace a layer only before "
            "its first call."
        )
    value = graph.declare(full, Type(start.dtype, start.shape), kind, start)
    graph.journal.put(record.weights, name, value)
    return value


def own(
    module: Module, kind: Kind, name: str, start: Init, dtype: DTypeLike | None, shape: Sequence[int] | None
) -> Value:
    """The result of `module.param` or `module.state`."""
    what = f"the {kind} {name!r} of {type(module).__name__}"
    if isinstance(start, Value) or (shape is None and callable(start)):
        raise BuildError(f"{user_line()}: {what} needs an array, or an initializer and shape=, not {start!r:.80}.")
    if not (callable(start) or isinstance(start, int | float | list | tuple)):
        start = as_array(name, start)
    sizes = np.shape(start) if shape is None else tuple(check_int(f"a size of {what}", size, 0) for size in shape)  # type: ignore[arg-type]
    if (made := module._record.weights.get(name)) is not None:
        if (made._kind, made._type.shape) != (kind, sizes):
            raise BuildError(
                f"{user_line()}: {what} has the shape {list(sizes)}, but an earlier call made a {made._kind} of "
                f"{made._type}. Give the same shape, or use another name."
            )
        return made
    if shape is not None:
        counts = kind == "state" and isinstance(start, int)
        dtype = dtype or getattr(start, "dtype", type(start) if counts else "float32")
        start = _initial_array(what, start, generator(module, f".{name}"), sizes)
    array = to_array(start, dtype)
    if kind == "param" and not is_float(array.dtype):
        raise BuildError(f'{user_line()}: {what} is {array.dtype}, which has no gradient. Pass dtype="float32".')
    return declare(module, name, array, kind)


def assign(module: Module, name: str, item: Any) -> bool:
    """Gives `item` to the module's own state that the attribute `name` holds. False if it holds none."""
    record = module._record
    if not record.weights:
        return False
    pending = record.uninitialized.get(name)
    held: Any = vars(module).get(name, record.weights.get(name, pending and pending._value))
    if held is item or not any(held is own for own in record.weights.values()):
        return False
    if held._kind == "state" and _tree.open_calls.get():
        held.builder.assign(held, item)
        return True
    if name in vars(module) or (isinstance(item, Value) and item._kind == held._kind):
        return False
    raise BuildError(
        f"{user_line()}: this would hide the {held._kind} {held.name!r}, and not change it. "
        "Keep a computed value under another name, and set weights with load_state_dict."
    )


def _made(module: Module) -> dict[str, Value]:
    """The weights by path. Refuses a module that has none only because it has not been called."""
    weights = dict(_tree.named_weights(module))
    if not weights and any(inner._awaits_weights() for _, inner in _tree.walk(module)):
        name = module._record.prefix[:-1] or module._record.given_name or type(module).__name__
        raise BuildError(f"{user_line()}: {name!r} has no weights until its first call. Call it on a value first.")
    return weights


def distinct(module: Module, kind: Kind) -> list[tuple[str, Value]]:
    """The weights of one kind, each under its first path."""
    paths: dict[Value, str] = {}
    for path, value in _made(module).items():
        paths.setdefault(value, path)
    return [(path, value) for value, path in paths.items() if value._kind == kind]


def _graph_of(weights: Mapping[str, Value]) -> Graph | None:
    graphs = {value._graph for value in weights.values()}
    if len(graphs) > 1:
        raise BuildError(f"{user_line()}: the module has weights in several builders. Handle each part by itself.")
    return next(iter(graphs), None)


def state_dict(module: Module) -> dict[str, Array]:
    weights = _made(module)
    if not (graph := _graph_of(weights)):
        return {}
    store = graph.weights
    return store.lock.read(lambda: {path: store.arrays[value.name].copy() for path, value in weights.items()})


def load_state_dict(module: Module, given: Mapping[str, ArrayLike], strict: bool) -> None:
    weights = _made(module)
    if not (graph := _graph_of(weights)):
        check_arrays(given, {}, strict)
        return
    first = {value: path for path, value in reversed(weights.items())}

    def load() -> None:
        arrays = graph.weights.arrays
        current = {path: arrays[value.name] for path, value in weights.items() if first[value] == path}
        named = resolve_aliases(given, current, [(path, first[value]) for path, value in weights.items()])
        arrays.update({weights[path].name: array for path, array in check_named(named, current, strict).items()})

    graph.weights.lock.write(load)
