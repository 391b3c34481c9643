"""What all layers share: a name, and weights that are made at the first call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from builder._ir.array import core
from builder._ir.dim import size_of
from builder._ir.graph import Graph
from builder._ir.literals import lift
from builder._ir.scopes import open_scopes
from builder._ir.value import Kind, MaybeNone, Operand, Value
from builder._ops.assertions import runtime_assert
from builder._util.arguments import check_int
from builder._util.errors import BuildError
from builder._util.journal import check_name
from builder._util.origin import user_line
from verify._exports import Array, DType, Type, is_float, shapes_differ


class Module:
    """The base of all layers: a name, and weights that are made at the first call. Subclasses define `__call__`."""

    def __init__(self, name: str | None) -> None:
        self._given_name = None if name is None else check_name(name)
        self._scopes = open_scopes.get()
        self._reset()

    def _reset(self) -> None:
        self._graph: Graph | None = None
        self._name = self._given_name or type(self).__name__
        self._weights: dict[str, Value] = {}

    @contextmanager
    def _calling(self, x: Value, build: Callable[[Value], None]) -> Iterator[None]:
        """Wraps one call, which is undone if it fails. The first binds the layer to a graph and runs `build`."""
        graph = self._graph or core.graph_of(x)
        graph.check_own(x)
        with graph.journal:
            if self._graph is None:
                graph.journal.record(self._reset)
                self._graph, prefix = graph, self._scopes.get(graph, "")
                stem = prefix + type(self).__name__.lower()
                self._name = prefix + self._given_name if self._given_name else graph.weights.layer_names.fresh(stem)
                graph.weights.layer_names.claim(self._name, self)
                build(x)
            with graph.prefixed(f"{self._name}."):
                yield

    @property
    def weight(self) -> Value | MaybeNone:
        """The layer's weight, or None if it has none of that name. It exists from the first call on."""
        return self._built_weights().get("weight")

    @property
    def bias(self) -> Value | MaybeNone:
        """The layer's bias, or None if it has none of that name. It exists from the first call on."""
        return self._built_weights().get("bias")

    def parameters(self) -> list[Value]:
        """Returns the layer's trainable weights. Raises BuildError before the layer's first call."""
        return [value for value in self._built_weights().values() if value._kind == "param"]

    def _built_weights(self) -> dict[str, Value]:
        if self._graph is None:
            self._fail("has no weights until its first call. Call it on a value first")
        return self._weights

    def _add_weight(self, name: str, start: Array, dtype: DType, kind: Kind = "param") -> None:
        """Declares the param or state `<layer>.<name>`, with the initial elements `start`."""
        assert self._graph
        self._check_float(dtype)
        self._weights[name] = self._graph.declare(
            f"{self._name}.{name}", Type(dtype, start.shape), kind, start.astype(dtype)
        )

    def _add_uniform_weight(self, name: str, bound: float, shape: Sequence[int], dtype: DType) -> None:
        """Declares a param whose initial elements are uniform between -bound and bound."""
        self._add_weight(name, self._rng(name).uniform(-bound, bound, shape), dtype)

    def _check_float(self, dtype: DType) -> None:
        if not is_float(dtype):
            self._fail(f'needs floats, not {dtype}. Cast its input with .astype("float32")')

    def _rng(self, weight: str = "") -> np.random.Generator:
        """A generator seeded by the layer's name, so that other layers do not affect its initial weights."""
        assert self._graph
        return np.random.default_rng([self._graph.seed, 3, *(self._name + weight).encode()])

    def _check_rank(self, x: Value, layout: str, rank: int) -> None:
        if x.shape is None or x.ndim != rank:
            self._fail(f"needs an input of the form {layout}, not {x._type}. Reshape it")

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


class Layer(Module, ABC):
    """A layer that maps one value to one value. Subclasses define `_build` and `_forward`."""

    def __call__(self, x: Value) -> Value:
        """Applies the layer to `x`. The first call makes the weights, and later calls share them."""
        with self._calling(x, self._build):
            return self._forward(x)

    @abstractmethod
    def _build(self, x: Value) -> None:
        """Declares the weights, from the first input's sizes and dtype."""

    @abstractmethod
    def _forward(self, x: Value) -> Value:
        """Adds the nodes of one call."""


class WeightedLayer(Layer):
    """A layer that has a `weight` whatever its options."""

    @property
    def weight(self) -> Value:
        """The layer's weight, in PyTorch's layout. It exists from the first call on."""
        return self._built_weights()["weight"]


class Sequential:
    """Applies layers, or any functions of one value, in order.

    Raises:
        BuildError: An argument is a class, or cannot be called.

    Example:
        >>> network = nn.Sequential(nn.Linear(8), Value.relu, nn.Linear(2))
        >>> network(Builder().input("x", "float32", ["N", 4])).shape
        ('N', 2)
        >>> len(network.parameters())
        4
    """

    def __init__(self, *layers: Callable[[Value], Value]) -> None:
        for layer in layers:
            if not callable(layer) or isinstance(layer, type):
                raise BuildError(f"Sequential got {layer!r:.80}. Pass layers or functions, each as an argument.")
        self._layers = layers

    def __call__(self, x: Value) -> Value:
        """Passes `x` through the layers in order."""
        with core.graph_of(x).journal:
            for layer in self._layers:
                x = layer(x)
        return x

    def __getitem__(self, index: int) -> Layer | Any:
        """Returns the layer or function at `index`."""
        return self._layers[index]

    def __len__(self) -> int:
        """Returns the number of layers and functions."""
        return len(self._layers)

    def parameters(self) -> list[Value]:
        """Returns the trainable weights of all the layers, each once."""
        owners = [layer for layer in self._layers if hasattr(layer, "parameters")]
        return list(dict.fromkeys(weight for layer in owners for weight in layer.parameters()))


def _assert_shape(x: Value, sizes: core.Dims) -> Value:
    """Returns `x` with a run-time check of its sizes. A reshape alone would accept them in another order."""
    wrong = (core.op("Shape", x) != lift(x._graph, list(sizes))).any()
    meaning = f"{x.name!r} does not fit the layer's other inputs. Give it the shape [{', '.join(map(str, sizes))}]."
    return x._graph.assume(runtime_assert(wrong, meaning, x), Type(x.dtype, tuple(map(size_of, sizes))))
