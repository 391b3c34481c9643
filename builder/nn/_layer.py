"""What the built-in layers share: weights that are made at the first call, from the input's sizes and dtype."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import BoundArguments
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np

from builder._ir.array import core
from builder._ir.dim import size_of
from builder._ir.literals import lift
from builder._ir.value import Kind, MaybeNone, Operand, Value
from builder._ops.assertions import runtime_assert
from builder._util.arguments import check_int
from builder._util.errors import BuildError
from builder._util.origin import user_line
from builder.nn import _weights
from builder.nn._hints import MODULE_ATTRIBUTES, checking_arguments
from builder.nn._module import Module
from builder.nn._tree import UninitializedWeight, constructing, open_calls
from builder.nn.init import Init, _initial_array
from verify._exports import Array, DType, Type, is_float, shapes_differ

# The weights of the recurrent layers and of attention.
_PROJECTION = re.compile(r"(weight|bias)_(ih|hh)_l\d+(_reverse)?|(in|q|k|v)_proj_(weight|bias)")


class BuiltIn(Module, ABC):
    """The base of the built-in layers. A subclass's `forward` calls `_build_once`."""

    _NUMBERED = True
    _HAS_WEIGHTS: ClassVar[bool] = True
    _is_built = False
    _bind_arguments: Callable[[], BoundArguments] | None = None  # gives those of the constructor

    def __init__(self, name: str | None = None, weight_init: Init | None = None, bias_init: Init | None = None) -> None:
        super().__init__(name)
        self._inits = {"weight": weight_init, "bias": bias_init}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Makes the constructors of our own layers note their arguments, and explain a call in PyTorch's form."""
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("builder.nn.") and cls.__module__ != __name__ and cls.__name__[0] != "_":
            cls.__init__ = checking_arguments(cls.__init__, cls.__name__)  # type: ignore[method-assign]

    def extra_repr(self) -> str:
        """Returns the sizes that the layer has read from its input, and the arguments that it was given."""
        return ", ".join(f"{key}={_brief(setting)}" for key, setting in self._settings(defaults=False).items())

    def _settings(self, defaults: bool) -> dict[str, object]:
        settings: dict[str, object] = {**self._inferred()} if self._is_built else {}
        if self._bind_arguments:
            bound = self._bind_arguments()
            if defaults:
                bound.apply_defaults()
            settings.update(list(bound.arguments.items())[1:])
        return settings

    def _members(self) -> Mapping[str, object]:
        """Leaves out our own layers' private attributes, which hold no modules and would slow every walk."""
        return {key: item for key, item in vars(self).items() if key[0] != "_"} if self._is_ours() else vars(self)

    def _is_ours(self) -> bool:
        return type(self).__module__.startswith("builder.nn.")

    def _inferred(self) -> dict[str, int]:
        return {}

    @abstractmethod
    def _build(self, x: Value) -> None:
        """Declares the weights, from the first input's sizes and dtype."""

    def _build_once(self, x: Value, *others: Value) -> None:
        graph = core.graph_of(x)
        graph.check_own(x)
        if not self._is_built:
            with graph.journal:
                graph.journal.put(vars(self), "_is_built", True)
                self._build(x, *others)
                for name in self._record.uninitialized.keys() - self._weights.keys():
                    if name in ("weight", "bias"):
                        self._fail(f"has no {name} to share. Remove that assignment")

    @property
    def _name(self) -> str:
        return self._record.prefix[:-1] or self._record.given_name or type(self).__name__

    @property
    def _weights(self) -> dict[str, Value]:
        return self._record.weights

    def _is_stateless(self) -> bool:
        return not self._HAS_WEIGHTS and self._is_ours()

    def _awaits_weights(self) -> bool:
        return self._HAS_WEIGHTS and not self._is_built

    @property
    def weight(self) -> Value | MaybeNone:
        """The layer's weight, or None if it has none. It exists from the first call on. Assign one to tie them."""
        return self._weight_named("weight")

    @weight.setter
    def weight(self, shared: Value) -> None:
        self._tie("weight", shared)

    @property
    def bias(self) -> Value | MaybeNone:
        """Like `weight`, for the bias."""
        return self._weight_named("bias")

    @bias.setter
    def bias(self, shared: Value) -> None:
        self._tie("bias", shared)

    def _weight_named(self, name: str) -> Any:
        if self._awaits_weights():
            # An overridden `forward` may read the weights without calling ours.
            x = next((call.input for call in open_calls.get() if call.module is self), None)
            if x is not None:
                self._build_once(x)
            elif constructing.get():
                return self._record.uninitialized.setdefault(name, UninitializedWeight(self, name))
            else:
                self._fail("has no weights until its first call. Call it on a value first, or tie weights in __init__")
        return self._weights.get(name)

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __setattr__(self, name, item):
            if name in self._weights or (isinstance(item, Value) and _PROJECTION.fullmatch(name)):
                self._tie(name, item)
            elif name[0] == "_" and self._is_ours():
                object.__setattr__(self, name, item)
            elif self._is_fixed(name):
                fix = MODULE_ATTRIBUTES.get(name, "Give it to the constructor")
                self._fail(f"would ignore a new `{name}`. {fix}")
            else:
                super().__setattr__(name, item)

        def __getattr__(self, name):
            """Gives the constructor's arguments, and the sizes that the layer has read, as attributes."""
            if name[0] != "_" and not hasattr(type(self), name) and name in (settings := self._settings(True)):
                return settings[name]
            return super().__getattr__(name)

    def _is_fixed(self, name: str) -> bool:
        """Whether `name` is a setting that PyTorch's layer would read again. A subclass may keep one of its own."""
        is_own = name in vars(self) or hasattr(type(self), name) or any(self is each for each in constructing.get())
        return not is_own and (name == "training" or name in self._settings(defaults=True))

    def _tie(self, name: str, shared: object) -> None:
        if not isinstance(shared, Value | UninitializedWeight):
            self._fail(f"got {shared!r:.40} as its {name}. Assign another layer's, or pass {name}_init=")
        if self._is_built and shared is not self._weights.get(name):
            self._fail(f"has made its own {name}. Assign the shared one before the layer's first call")
        if isinstance(shared, Value):
            value, shared = shared, UninitializedWeight(self, name)
            shared._value = value
        self._record.uninitialized[name] = shared

    def _add_weight(self, name: str, start: Array, dtype: DType, kind: Kind = "param") -> None:
        """Declares `<layer>.<name>`. It starts as `start`, unless it is tied or has an initializer."""
        self._check_float(dtype)
        tie, shape = self._record.uninitialized.get(name), start.shape
        if tie is not None and (shared := tie._value) is not None:
            if shared._type.shape != shape or shared.dtype != dtype:
                self._fail(f"needs a {name} of {Type(dtype, shape)}, but shares one of {shared._type}. Untie them")
            shared._graph.journal.put(self._weights, name, shared)
            return
        source = self if tie is None or not isinstance(tie._module, BuiltIn) else tie._module
        rng = partial(_weights.generator, self, f".{name}")
        if kind == "param" and (init := source._inits["bias" if "bias" in name else "weight"]) is not None:
            start = source._initialized(init, name, rng(), shape)
        elif source is not self and isinstance(source, WeightedLayer) and name == "weight":
            start = source._default_weight(rng(), shape)
        value = _weights.declare(self, name, np.array(start, dtype, order="C"), kind)
        if tie is not None:
            tie._resolve(value)

    def _initialized(self, init: Init, name: str, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return _initial_array(f"the {name} of the layer {self._name!r}", init, rng, shape)

    def _add_uniform_weight(self, name: str, bound: float, shape: Sequence[int], dtype: DType) -> None:
        """Declares a param whose initial elements are uniform between -bound and bound."""
        self._add_weight(name, self._rng(name).uniform(-bound, bound, shape), dtype)

    def _check_float(self, dtype: DType) -> None:
        if not is_float(dtype):
            self._fail(f'needs floats, not {dtype}. Cast its input with .astype("float32")')

    def _rng(self, weight: str = "") -> np.random.Generator:
        return _weights.generator(self, weight)

    def _check_rank(self, x: Value, layout: str, rank: int) -> None:
        if x.shape is None or x.ndim != rank:
            self._fail(f"needs an input of the form {layout}, not {x._type}. Reshape it")

    def _spatial_rank(self, x: Value) -> int:
        if x.shape is None or x.ndim < 3:
            self._fail(f"needs an input of the form [batch, channels, *spatial], not {x._type}. Reshape it")
        return x.ndim - 2

    def _fixed_sizes(self, x: Value, axes: Sequence[int], layout: str, min_rank: int) -> list[int]:
        """Returns the sizes of `x` along `axes`. They must be fixed, since the shapes of the weights depend on them."""
        if x.shape is None or x.ndim < min_rank:
            self._fail(f"needs an input of the form {layout}, not {x._type}. Reshape it")
        sizes = [core.dims(x)[axis] for axis in axes]
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            self._fail(f"takes the size of its weights from axes {list(axes)} of {x._type}. Give those a fixed size")
        return sizes

    def _per_axis(self, name: str, setting: object, rank: int, least: int = 1) -> list[int]:
        """Expands a setting such as `stride` to one int for each spatial axis."""
        values = setting if isinstance(setting, Sequence) else [setting] * rank
        if len(values) != rank:
            self._fail(f"has {name}={setting}, but its input has {rank} spatial axes. Give one int, or {rank}")
        return [check_int(name, value, least) for value in values]

    def _check_reuse(self, x: Value, sizes: Sequence[int], first: Sequence[int]) -> None:
        """Refuses a later call whose `sizes` differ from those that the weights were made for."""
        if list(sizes) != list(first):
            self._fail(f"has weights for the sizes {list(first)}, but {x._type} has {list(sizes)}. Use another layer")

    def _checked_argument(self, name: str, given: Operand, like: Value, *forms: core.Dims) -> Value:
        """Returns an extra argument as a value. It must have one of the shapes `forms`, without broadcasting."""
        value = lift(like._graph, given)
        form = next((form for form in forms if not shapes_differ(value._type.shape, tuple(map(size_of, form)))), None)
        if form is None:
            wanted = " or ".join(f"[{', '.join(map(str, form))}]" for form in forms)
            self._fail(f"got {name} of {value._type} beside {like._type}. Give it the shape {wanted}")
        return value if value._type.shape == tuple(map(size_of, form)) else _assert_shape(value, form)

    def _fail(self, problem: str) -> NoReturn:
        raise BuildError(f"{user_line()}: the layer {self._name!r} {problem}.")


class Layer(BuiltIn):
    """A layer that maps one value to one value. Subclasses define `_build` and `_forward`."""

    def forward(self, x: Value) -> Value:
        """Applies the layer to `x`. The first call makes the weights, and later calls share them."""
        self._build_once(x)
        return self._forward(x)

    @abstractmethod
    def _forward(self, x: Value) -> Value:
        """Adds the nodes of one call."""


class WeightlessLayer(Layer):
    """A layer that has no weights."""

    _HAS_WEIGHTS = False

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__(name)

    def _build(self, x: Value) -> None:
        """There is nothing to declare."""


class WeightedLayer(Layer):
    """A layer that has a `weight` whatever its options."""

    @property
    def weight(self) -> Value:
        """The layer's weight, in PyTorch's layout. It exists from the first call on. Assign one to tie them."""
        weight: Value = self._weight_named("weight")
        return weight

    @weight.setter
    def weight(self, shared: Value) -> None:
        self._tie("weight", shared)

    def _default_weight(self, rng: np.random.Generator, shape: Sequence[int]) -> Array:
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        return rng.uniform(-bound, bound, shape)


def _brief(setting: object) -> str:
    return f"array{list(setting.shape)}" if hasattr(setting, "shape") and setting.shape else repr(setting)


def _assert_shape(x: Value, sizes: core.Dims) -> Value:
    """Returns `x` with a run-time check of its sizes. A reshape alone would accept them in another order."""
    wrong = (core.op("Shape", x) != lift(x._graph, list(sizes))).any()
    meaning = f"{x.name!r} does not fit the layer's other inputs. Give it the shape [{', '.join(map(str, sizes))}]."
    return x._graph.assume(runtime_assert(wrong, meaning, x), Type(x.dtype, tuple(map(size_of, sizes))))
