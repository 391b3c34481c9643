"""Module, the base class of layers and of users' own blocks."""

from __future__ import annotations

import copy
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, Protocol, Self, TypeVar, cast

from numpy.typing import ArrayLike, DTypeLike

from builder._ir.graph import Graph
from builder._ir.value import Kind, Value
from builder._util.errors import BuildError
from builder._util.journal import check_name
from builder._util.origin import user_line
from builder.nn import _tree, _weights
from builder.nn._hints import MODULE_ATTRIBUTES
from builder.nn._tree import Call, Record, UninitializedWeight, constructing, items_in, open_calls
from builder.nn.init import Init
from verify._exports import Array

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class _HasForward(Protocol[P, R]):
    def forward(self, *args: P.args, **kwargs: P.kwargs) -> R: ...


class Module:
    """A block of a model. A subclass keeps its layers in attributes, and applies them in `forward`.

    Weights are made at the first call, and later calls share them. They are named by attribute and position, as in
    PyTorch, so `b.set_weights` takes the `state_dict` of a model with the same attributes. Attributes may hold modules
    in lists, tuples and dicts too.

    Args:
        name: A prefix for the names of the weights, if no other module holds this one.

    Example:
        >>> class Block(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.norm, self.fc = nn.LayerNorm(), nn.Linear(64)
        ...
        ...     def forward(self, x):
        ...         return x + self.fc(self.norm(x)).relu()
        >>> b = Builder()
        >>> y = Block()(b.input("x", "float32", ["N", 64]))
        >>> list(b.params)
        ['norm.weight', 'norm.bias', 'fc.weight', 'fc.bias']
    """

    __slots__ = "__dict__", "__weakref__", "_record"
    _NUMBERED: ClassVar[bool] = False  # whether, outside any module, it takes a name such as `linear_0`
    _record: Record

    def __init__(self, name: str | None = None) -> None:
        self._record.given_name = None if name is None else check_name(name)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Makes each public method that is given a value act as a call of the module, as `forward` does."""
        super().__init_subclass__(**kwargs)
        for name in dir(cls):
            method = inspect.getattr_static(cls, name, None)
            inherited = method is vars(Module).get(name) or hasattr(method, "_wraps_module_method")
            if inspect.isfunction(method) and not inherited:
                if name in ("__init__", "__post_init__"):
                    setattr(cls, name, _as_constructor(method))
                elif name == "__call__" or not name.startswith("_"):
                    setattr(cls, name, _as_call(method, always=name in ("forward", "__call__")))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Adds the nodes of one call, and returns its results. Subclasses define it."""
        raise BuildError(f"{user_line()}: {type(self).__name__} has no method `forward`. Define one to call it.")

    def __call__(self: _HasForward[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls `forward`. The first call makes the weights, and a call that fails changes nothing."""
        return self.forward(*args, **kwargs)

    def param(
        self, name: str, array: Init, dtype: DTypeLike | None = None, *, shape: Sequence[int] | None = None
    ) -> Value:
        """Returns the module's own trainable weight `name`, which the first call makes and later calls share.

        In `__init__`, assign the result to an attribute, which is a value by the time `forward` reads it.

        Args:
            name: The last part of the weight's name.
            array: Its initial elements. With `shape`, also one number or an initializer of `nn.init`.
            dtype: By default that of `array`, and float32 for Python floats and initializers.
            shape: The weight's shape, if `array` does not give it.

        Raises:
            BuildError: The dtype is not a float, or an earlier call made the weight with another shape.

        Example:
            >>> class Scale(nn.Module):
            ...     def forward(self, x):
            ...         return x * self.param("gain", 1.0, shape=x.shape[-1:])
            >>> b = Builder()
            >>> y = Scale()(b.input("x", "float32", ["N", 3]))
            >>> b.params["gain"]
            <Value 'gain': float32 [3]>
        """
        return self._own("param", name, array, dtype, shape)

    def state(
        self, name: str, array: Init, dtype: DTypeLike | None = None, *, shape: Sequence[int] | None = None
    ) -> Value:
        """Like `param`, for a value that is not trained and that `b.assign` may change: PyTorch's buffer.

        In `forward`, `self.name = value` is such an assignment.
        """
        return self._own("state", name, array, dtype, shape)

    def _own(self, kind: Kind, name: str, array: Init, dtype: DTypeLike | None, shape: Sequence[int] | None) -> Value:
        declare = partial(_weights.own, kind=kind, name=check_name(name), start=array, dtype=dtype, shape=shape)
        if self._record.graph:
            return declare(self)
        return cast("Value", self._record.uninitialized.setdefault(name, UninitializedWeight(self, name, declare)))

    def named_parameters(self) -> list[tuple[str, Value]]:
        """Returns the trainable weights made so far, each once, with their paths from this module.

        Raises:
            BuildError: The module has not been called, so it has no weights yet.
        """
        return _weights.distinct(self, "param")

    def parameters(self) -> list[Value]:
        """Returns the values of `named_parameters`."""
        return [value for _, value in self.named_parameters()]

    def named_buffers(self) -> list[tuple[str, Value]]:
        """Like `named_parameters`, for the states, such as running statistics."""
        return _weights.distinct(self, "state")

    def buffers(self) -> list[Value]:
        """Returns the values of `named_buffers`."""
        return [value for _, value in self.named_buffers()]

    def named_modules(self) -> list[tuple[str, Module]]:
        """Returns this module and all below it, each once, with their paths."""
        found: dict[int, tuple[str, Module]] = {}
        for prefix, module in _tree.walk(self):
            found.setdefault(id(module), (prefix[:-1], module))
        return list(found.values())

    def modules(self) -> list[Module]:
        """Returns the modules of `named_modules`."""
        return [module for _, module in self.named_modules()]

    def named_children(self) -> list[tuple[str, Module]]:
        """Returns the modules that this one holds directly, with their attributes or positions."""
        return list(self._children())

    def children(self) -> list[Module]:
        """Returns the modules of `named_children`."""
        return [module for _, module in self._children()]

    def state_dict(self) -> dict[str, Array]:
        """Returns copies of the current weights and states, by their paths. A shared one is under each of its paths."""
        return _weights.state_dict(self)

    def load_state_dict(self, state_dict: Mapping[str, ArrayLike], strict: bool = True) -> None:
        """Like `b.set_weights`, for this module's weights alone, by their paths from it."""
        _weights.load_state_dict(self, state_dict, strict)

    def extra_repr(self) -> str:
        """Returns the settings that `repr` shows. Subclasses may define it."""
        return ""

    def __repr__(self) -> str:
        settings, parts = self.extra_repr(), [f"({key}): {part}" for key, part in self._shown()]
        if not parts:
            return f"{type(self).__name__}({settings})"
        body = textwrap.indent("\n".join([settings, *parts] if settings else parts), "  ")
        return f"{type(self).__name__}(\n{body}\n)"

    def _shown(self) -> list[tuple[str, str]]:
        return [(key, repr(child)) for key, child in self._children()]

    def _members(self) -> Mapping[str, object]:
        """What may be or hold a child, by name."""
        return vars(self)

    def _children(self) -> Iterator[tuple[str, Module]]:
        for key, child in items_in({**self._members(), **self._record.inline}, Module):
            if _tree.adopt(self, child):
                yield key, child

    def _is_transparent(self) -> bool:
        """Whether, outside any other module, it leaves its children to name themselves."""
        return False

    def _is_stateless(self) -> bool:
        """Whether it can never have weights, so that any number of models and builders may share it."""
        return False

    def _awaits_weights(self) -> bool:
        """Whether a call may yet make weights that are its own."""
        return self._record.graph is None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Returns a module with the same settings, which makes its own weights. Only before the first call."""
        record = self._record
        if record.graph:
            raise BuildError(
                f"{user_line()}: this {type(self).__name__} has been called, so it cannot be copied. Construct "
                "another, call it, and copy the weights with load_state_dict."
            )
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin._record = Record(record.given_name, uninitialized=copy.deepcopy(record.uninitialized, memo))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        list(twin._children())
        return twin

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __setattr__(self, name, item):
            if isinstance(item, UninitializedWeight) and not hasattr(getattr(type(self), name, None), "fset"):
                vars(self).pop(name, None)
                self._record.uninitialized[name] = item
                return
            if _weights.assign(self, name, item):
                return
            for _, child in items_in(item, Module):
                _tree.adopt(self, child)
            super().__setattr__(name, item)

        def __getattr__(self, name):
            """Gives the module's own weights as attributes."""
            if name == "_record":  # made at its first use, so that a subclass need not call `__init__`
                object.__setattr__(self, name, Record())
            record = self._record
            if name in record.weights:
                return record.weights[name]
            if (weight := record.uninitialized.get(name)) is not None:
                return weight if weight._value is None else weight._value
            if name in MODULE_ATTRIBUTES and not hasattr(type(self), name):
                raise AttributeError(f"{type(self).__name__} has no {name!r}. {MODULE_ATTRIBUTES[name]}.")
            return object.__getattribute__(self, name)  # raises the usual error, or that of a property


def _as_constructor(init: Callable[..., None]) -> Callable[..., None]:
    @wraps(init)
    def construct(module: Module, /, *args: Any, **kwargs: Any) -> None:
        outer = constructing.get()
        if outer and outer[-1] is module:  # a call of super().__init__
            return init(module, *args, **kwargs)
        token = constructing.set((*outer, module))
        try:
            init(module, *args, **kwargs)
        finally:
            constructing.reset(token)
        list(module._children())  # adopts those in lists that were filled after their assignment
        return None

    vars(construct)["_wraps_module_method"] = True
    return construct


def _as_call(method: Callable[..., R], always: bool) -> Callable[..., R]:
    """Runs `method` under the module's name, as one step that a failure undoes. Without a value, only if `always`."""

    @wraps(method)
    def call(module: Module, /, *args: Any, **kwargs: Any) -> R:
        calls, record = open_calls.get(), module._record
        x = next((value for _, value in items_in([*args, *kwargs.values()], Value)), None)
        graph = x._graph if x is not None else _graph_without_input(module, args) if always else None
        if graph is None or (calls and calls[-1].module is module and graph is record.graph):
            return method(module, *args, **kwargs)
        with graph.journal:
            if record.graph is None:
                _tree.bind(module, graph)
            _tree.check_builder(module, graph)
            token = open_calls.set((*calls, Call(module, graph, x)))
            try:
                with nullcontext() if record.is_transparent else graph.prefixed(record.prefix):
                    return method(module, *args, **kwargs)
            finally:
                open_calls.reset(token)

    vars(call)["_wraps_module_method"] = True
    return call


def _graph_without_input(module: Module, args: Sequence[object]) -> Graph | None:
    """The graph of a builder or a size among the arguments, or else the module's own, or else its caller's."""
    given = [getattr(getattr(arg, "_source", arg), "_graph", None) for arg in args]
    graphs = [*given, module._record.graph, *(call.graph for call in open_calls.get()[-1:])]
    return next((graph for graph in graphs if isinstance(graph, Graph)), None)
