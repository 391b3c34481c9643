"""The tree of modules: which holds which, and the names that follow from that.

A module is constructed without a builder. The first call of any module in a tree binds the whole tree to the graph of
its input, and gives each module its path from the outermost one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from attrs import Factory, define, frozen

from builder._ir.graph import Graph
from builder._ir.scopes import open_scopes
from builder._ir.value import Value
from builder._util.errors import BuildError
from builder._util.origin import user_line

if TYPE_CHECKING:
    from builder.nn._module import Module


@frozen(eq=False)
class Call:
    """A running method of a module, and the first value among its arguments."""

    module: Module
    graph: Graph
    input: Value | None


# Outermost first. Each thread has its own.
open_calls: ContextVar[tuple[Call, ...]] = ContextVar("open_calls", default=())
constructing: ContextVar[tuple[Module, ...]] = ContextVar("constructing", default=())


class UninitializedWeight:
    """Stands for a weight in `__init__`, before it exists. The modules that it is assigned to share the weight."""

    def __init__(self, module: Module, name: str, declare: Callable[[Module], Value] | None = None) -> None:
        self._module, self._name, self._declare = module, name, declare
        self._value: Value | None = None

    def _resolve(self, value: Value) -> None:
        value._graph.journal.record(partial(setattr, self, "_value", None))
        self._value = value

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise BuildError(
            f"{user_line()}: the weight {self._name!r} of {type(self._module).__name__} does not exist until its first "
            "call. In __init__, only assign it to an attribute. Choose a layer's initial weights with weight_init=. "
            "Give a module that has no input the builder as an argument."
        )

    __array__ = __getitem__ = __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = __pow__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()


@define(eq=False)
class Record:
    """All that the library keeps about one module. It is one attribute, so that subclasses may use any other name."""

    given_name: str | None = None
    scopes: Mapping[Graph, str] = Factory(lambda: dict(open_scopes.get()))
    made_in: Call | None = Factory(lambda: next(reversed(open_calls.get()), None))
    owners: dict[int, Module] = Factory(dict)  # those that hold it or once did, by id
    uninitialized: dict[str, UninitializedWeight] = Factory(dict)  # by the name of the weight or the attribute

    graph: Graph | None = None
    prefix: str = ""  # the path and a dot, or nothing
    is_transparent: bool = False  # see `Module._is_transparent`
    weights: dict[str, Value] = Factory(dict)
    inline_in: Call | None = None  # the call that constructed it, or a module around it, and kept it in no attribute
    inline: dict[str, Module] = Factory(dict)  # such modules, of one of its own calls
    inline_call: Call | None = None  # the call whose inline modules have weights


def items_in(item: object, kind: type | tuple[type, ...], key: str = "") -> Iterator[tuple[str, Any]]:
    """The instances of `kind` in nested lists, tuples and dicts, each with its dotted path."""
    if isinstance(item, kind):
        yield key, item
    elif isinstance(item, list | tuple | dict):
        for place, inner in item.items() if isinstance(item, dict) else enumerate(item):
            if not isinstance(inner, int | float | str):
                yield from items_in(inner, kind, f"{key}.{place}" if key else str(place))


def adopt(owner: Module, child: Module) -> bool:
    """Notes that `owner` holds `child`. False for a reference back to a module around `owner`, which is no child."""
    owners = child._record.owners
    if id(owner) not in owners and not child._is_stateless():
        if any(child is module for module in (*constructing.get(), *_ancestors(owner))):
            return False
        owners[id(owner)] = owner
    return True


def _ancestors(module: Module) -> list[Module]:
    found, seen = [module], {id(module)}
    for current in found:
        found += [owner for key, owner in current._record.owners.items() if key not in seen]
        seen.update(current._record.owners)
    return found


def walk(module: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """`module` and all below it, in PyTorch's order, each with its path and a dot. A shared one comes once per path."""
    yield prefix, module
    for key, child in module._children():
        yield from walk(child, f"{prefix}{key}.")


def named_weights(module: Module, prefix: str = "") -> Iterator[tuple[str, Value]]:
    """The params and states of `module` and all below it, under each of their names."""
    for path, inner in walk(module, prefix):
        for name, value in own_weights(inner).items():
            yield path + name, value


def own_weights(module: Module) -> dict[str, Value]:
    record = module._record
    weights = dict(record.weights)
    held = [(name, weight._value) for name, weight in record.uninitialized.items() if weight._value is not None]
    for name, value in (*held, *items_in(module._members(), Value)):
        if not any(value is own for own in record.weights.values()):
            weights.setdefault(name, value)
    return {name: value for name, value in weights.items() if value._kind in ("param", "state")}


def bind(module: Module, graph: Graph) -> None:
    """Names `module`, and the rest of its tree. The caller has opened the graph's journal."""
    if not module._record.owners and module._record.made_in:
        for outer in open_calls.get():  # it may have been appended to a plain list since the last look
            list(outer.module._children())
    top = _outermost(module, graph)
    record = top._record
    if record.graph is None:
        prefix, call = _name_outermost(top, graph)
    else:
        prefix, call = record.prefix, record.inline_in
        check_builder(top, graph)
    is_transparent = top._is_transparent() and not call
    tree = [(prefix, top)] if is_transparent else list(walk(top, prefix))
    for path, inner in tree:
        if inner._record.graph is None:
            _set(graph, inner._record, graph=graph, prefix=path, inline_in=call, is_transparent=is_transparent)
    for _, inner in tree:
        for weight in inner._record.uninitialized.values():
            if weight._declare and weight._value is None and weight._module is inner:
                weight._resolve(weight._declare(inner))


def _outermost(module: Module, graph: Graph) -> Module:
    """The module whose attributes name `module`: one that is bound already, or else the root of its first owner."""
    for owner in module._record.owners.values():
        if owner._record.is_transparent:
            continue
        if any(child is module for _, child in owner._children()):
            top = owner if owner._record.graph else _outermost(owner, graph)
            if not top._is_transparent():
                return top
            bind(owner, graph)  # which spares its other children this search
    return module


def _name_outermost(module: Module, graph: Graph) -> tuple[str, Call | None]:
    """Returns the prefix of a module that no other holds, and the call that it is inline in, if any."""
    record, names = module._record, graph.weights.layer_names
    stem, call = type(module).__name__.lower(), record.made_in
    if call and call in open_calls.get() and not call.module._record.is_transparent:
        return f"{graph.prefix + record.given_name if record.given_name else names.fresh(graph.prefix + stem)}.", call
    scope = record.scopes.get(graph, "")
    name = scope + record.given_name if record.given_name else names.fresh(scope + stem) if module._NUMBERED else None
    if name:
        names.claim(name, module)
    prefix = f"{name}." if name else scope
    if not any(owner._record.graph for owner in record.owners.values()):
        aliases: Callable[[], list[tuple[str, str]]] = partial(_aliases, module, prefix)
        graph.journal.put(graph.weights.aliases, id(module), aliases)
    return prefix, None


def _aliases(module: Module, prefix: str) -> list[tuple[str, str]]:
    return [(name, value.name) for name, value in named_weights(module, prefix)]


def keep_inline(module: Module) -> None:
    """Makes a module with weights a child of the one whose call constructed it. Only one call may do that."""
    record = module._record
    if record.inline_in is None:
        return
    call, parent = record.inline_in, record.inline_in.module
    if parent._record.inline_call not in (None, call):
        raise BuildError(
            f"{user_line()}: {type(parent).__name__} constructs a {type(module).__name__} at each call, so its calls "
            "would not share their weights. Construct it in __init__, and keep it in an attribute."
        )
    _set(call.graph, parent._record, inline_call=call)
    top = next(m for m in reversed(_ancestors(module)) if m._record.inline_in is call)
    call.graph.journal.put(parent._record.inline, top._record.prefix.removeprefix(parent._record.prefix)[:-1], top)
    keep_inline(parent)


def check_builder(module: Module, graph: Graph) -> None:
    if module._record.graph is not graph and not (module._is_stateless() or module._record.is_transparent):
        kind = type(module).__name__
        raise BuildError(
            f"{user_line()}: this {kind} has its weights in one builder, and its input belongs to another builder. "
            f"Construct a {kind} for each builder, and copy the weights with load_state_dict."
        )


def _set(graph: Graph, record: Record, /, **fields: object) -> None:
    for name, value in fields.items():
        graph.journal.record(partial(setattr, record, name, getattr(record, name)))
        setattr(record, name, value)
