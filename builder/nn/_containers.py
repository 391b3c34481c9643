"""Sequential, ModuleList and ModuleDict."""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self, overload

from builder._ir.value import Value
from builder._util.errors import BuildError
from builder._util.journal import check_name
from builder._util.origin import user_line
from builder.nn import _tree
from builder.nn._layer import BuiltIn
from builder.nn._module import Module


class _Container(Module):
    """Holds modules and functions under keys, which are part of the weights' names."""

    @property
    def _entries(self) -> dict[str, Any]:
        entries: dict[str, Any] = vars(self).setdefault("_entries", {})
        return entries

    def _put(self, key: str, item: object) -> None:
        if isinstance(item, type) or not callable(item):
            raise BuildError(f"{user_line()}: {type(self).__name__} got {item!r:.80}. {self._fix()}.")
        if isinstance(item, Module):
            _tree.adopt(self, item)
        self._entries[key] = item

    def _fix(self) -> str:
        return "Give it layers, modules or functions"

    def _members(self) -> Mapping[str, object]:
        return self._entries | {key: item for key, item in vars(self).items() if key != "_entries"}

    def _shown(self) -> list[tuple[str, str]]:
        functions = {key: getattr(item, "__name__", "") or repr(item) for key, item in self._entries.items()}
        return list((functions | dict(super()._shown())).items())

    def _awaits_weights(self) -> bool:
        return False

    def __len__(self) -> int:
        """Returns the number of entries."""
        return len(self._entries)

    def __setattr__(self, name: str, item: Any) -> None:
        if isinstance(item, Module) or name in self._entries:
            self._put(name, item)
        else:
            super().__setattr__(name, item)

    def __getattr__(self, name: str) -> Any:
        """Gives the entries as attributes too."""
        return self._entries[name] if name in self._entries else super().__getattr__(name)  # type: ignore[misc]


class _List(_Container):
    def append(self, module: Callable[..., Any]) -> Self:
        """Adds a module or a function at the end, and returns the container."""
        if str(len(self)) in self._entries:
            raise BuildError(f"{user_line()}: the key '{len(self)}' is taken. Construct a new {type(self).__name__}.")
        self._put(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Callable[..., Any]]) -> Self:
        """Appends each of `modules`, and returns the container."""
        for module in list(modules):
            self.append(module)
        return self

    def __iadd__(self, modules: Iterable[Callable[..., Any]]) -> Self:
        """Like `extend`."""
        return self.extend(modules)

    def __iter__(self) -> Iterator[Any]:
        """Iterates over the entries in order."""
        return iter(self._entries.values())

    def _key(self, index: int) -> str:
        key = str(range(len(self))[index])
        is_positional = next(reversed(self._entries)) == str(len(self) - 1) and key in self._entries
        return key if is_positional else list(self._entries)[index]

    def __setitem__(self, index: int, module: Callable[..., Any]) -> None:
        """Replaces the entry at `index`."""
        self._put(self._key(index), module)


class Sequential(_List):
    """Applies layers, modules or any functions of one value, in order.

    Its entries are named by position, as in `head.1.weight`, or by the keys of a dict. One that has no name and no
    module around it, and whose modules are all built-in layers, leaves them the names that they would have without it.

    Args:
        layers: The entries, or one dict of them.
        name: As for `Module`.

    Raises:
        BuildError: An argument is a class, or cannot be called.

    Example:
        >>> network = nn.Sequential(nn.Linear(8), Value.relu, nn.Linear(2))
        >>> network(Builder().input("x", "float32", ["N", 4])).shape
        ('N', 2)
        >>> [name for name, _ in network.named_parameters()]
        ['0.weight', '0.bias', '2.weight', '2.bias']
    """

    _is_slice = False

    def __init__(self, *layers: Callable[..., Any] | Mapping[str, Callable[..., Any]], name: str | None = None) -> None:
        super().__init__(name)
        keyed = layers[0] if len(layers) == 1 and isinstance(layers[0], Mapping) else None
        for key, layer in enumerate(layers) if keyed is None else keyed.items():
            self._put(check_name(str(key)), layer)

    def _fix(self) -> str:
        return "Pass layers or functions, each as an argument"

    def forward(self, x: Value) -> Value:
        """Passes `x` through the layers in order."""
        for layer in self:
            x = layer(x)
        return x

    def parameters(self) -> list[Value]:
        """Returns the trainable weights of all the entries, each once. An entry need only have `parameters`."""
        others = [layer for layer in self if not isinstance(layer, Module) and hasattr(layer, "parameters")]
        return list(dict.fromkeys([*super().parameters(), *(w for layer in others for w in layer.parameters())]))

    @overload
    def __getitem__(self, index: int) -> Module | Any: ...
    @overload
    def __getitem__(self, index: slice) -> Sequential: ...
    def __getitem__(self, index: int | slice) -> Any:
        """Returns the entry at `index`, or for a slice a Sequential that shares those entries."""
        if not isinstance(index, slice):
            return self._entries[self._key(index)]
        part = Sequential(dict(list(self._entries.items())[index]))
        part._is_slice = True
        return part

    def _is_transparent(self) -> bool:
        if self._record.graph:
            return self._record.is_transparent
        return self._is_slice or (
            type(self) is Sequential
            and not self._record.given_name
            and all(key.isdigit() for key in self._entries)
            and all(isinstance(child, BuiltIn) or child._is_transparent() for _, child in self._children())
        )


class ModuleList(_List):
    """A list of modules, which are named by their positions, as in `blocks.0.fc.weight`.

    Args:
        modules: The first entries.
        name: As for `Module`.

    Example:
        >>> b = Builder()
        >>> x = b.input("x", "float32", ["N", 4])
        >>> for layer in nn.ModuleList([nn.Linear(4, bias=False) for _ in range(2)], name="blocks"):
        ...     x = layer(x)
        >>> list(b.params)
        ['blocks.0.weight', 'blocks.1.weight']
    """

    def __init__(self, modules: Iterable[Callable[..., Any]] = (), *, name: str | None = None) -> None:
        super().__init__(name)
        if not isinstance(modules, Iterable):
            raise BuildError(f"{user_line()}: ModuleList got {modules!r:.80}. Pass the modules as one list.")
        self.extend(modules)

    def __getitem__(self, index: int | slice) -> Any:
        """Returns the entry at `index`, or for a slice a ModuleList that shares those entries."""
        return ModuleList(list(self)[index]) if isinstance(index, slice) else self._entries[self._key(index)]

    def insert(self, index: int, module: Callable[..., Any]) -> None:
        """Puts a module before the entry at `index`."""
        entries = list(self.append(module))[:-1]
        entries.insert(index, module)
        self._entries.update(zip(list(self._entries), entries, strict=True))


class ModuleDict(_Container):
    """A dict of modules, which are named by their keys. They can be read as attributes too.

    Args:
        modules: The first entries.
        name: As for `Module`.

    Example:
        >>> b = Builder()
        >>> heads = nn.ModuleDict({"age": nn.Linear(1), "mood": nn.Linear(3)}, name="heads")
        >>> y = heads["mood"](b.input("x", "float32", ["N", 4]))
        >>> list(b.params)
        ['heads.mood.weight', 'heads.mood.bias']
    """

    def __init__(self, modules: Mapping[str, Callable[..., Any]] | None = None, *, name: str | None = None) -> None:
        super().__init__(name)
        self.update(modules or {})

    def update(self, modules: Mapping[str, Callable[..., Any]]) -> None:
        """Adds or replaces entries."""
        for key, module in dict(modules).items():
            self[key] = module

    def __setitem__(self, key: str, module: Callable[..., Any]) -> None:
        """Adds or replaces one entry."""
        self._put(check_name(key), module)

    def __getitem__(self, key: str) -> Any:
        """Returns the entry under `key`."""
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        """Iterates over the keys."""
        return iter(self._entries)

    def keys(self) -> KeysView[str]:
        """Returns the keys."""
        return self._entries.keys()

    def values(self) -> ValuesView[Any]:
        """Returns the entries."""
        return self._entries.values()

    def items(self) -> ItemsView[str, Any]:
        """Returns the keys with their entries."""
        return self._entries.items()
