"""The Builder."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from numbers import Integral
from types import MappingProxyType
from typing import Any, overload

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike

from builder._api.conditional import Conditional, open_conditional
from builder._api.loop import Loop, open_loop, open_scan
from builder._api.op import Ops
from builder._autodiff.custom import Gradients, custom_gradient, custom_op, register_gradient
from builder._autodiff.grad import grad
from builder._ir import branches
from builder._ir.array import core, elementwise, shapes
from builder._ir.declared import Dims, declared_shape
from builder._ir.graph import Graph
from builder._ir.literals import lift, to_array, to_dtype
from builder._ir.lock import reads_weights, writes_weights
from builder._ir.public_nodes import Node, nodes, rewrite
from builder._ir.scopes import scope
from builder._ir.value import Operand, Predicate, Value
from builder._models.export import check_opset, export
from builder._models.importing.model import import_model
from builder._models.saving import save
from builder._onnx.reader import Reader
from builder._onnx.subgraphs import SUBGRAPH_READERS
from builder._runtime.evaluate import Evaluator
from builder._runtime.feeds import Feeds, check_arrays
from builder._util.collector import collector_paused
from builder._util.errors import BuildError
from builder._util.journal import check_name
from verify._exports import Array, ModelOrPath, Type, dtype_name, is_float, shapes_differ


class Builder:
    """An ONNX graph under construction, and the owner of its weights and state.

    Every node is verified at the call that makes it, and a call that fails changes nothing. `seed`
    fixes the initial weights, the dropout masks and the shuffling.
    """

    def __init__(self, opset: int = 21, seed: int = 0) -> None:
        if not isinstance(seed, Integral) or seed < 0:
            raise BuildError(f"seed is {seed!r}. Give an int of 0 or more.")
        self._graph: Graph = Graph(check_opset(opset), int(seed))
        self._evaluator: Evaluator = Evaluator(self._graph)
        self.op: Ops = Ops(self)

    @classmethod
    def from_onnx(
        cls,
        model_or_path: ModelOrPath,
        opset: int | None = None,
        *,
        seed: int = 0,
        params: Sequence[str] | str = (),
        switch_modes: bool = False,
    ) -> Builder:
        """A builder that holds an existing model: see `outputs`, `values` and `params`.

        `params` lists globs of float initializers that are weights though they look like constants, as a learned
        scalar does. With `switch_modes`, batch norm and dropout follow `training` instead of the file's mode.
        """
        builder = cls(21 if opset is None else opset, seed)
        chosen = [params] if isinstance(params, str) else list(params)
        graph, _ = import_model(model_or_path, opset, seed, chosen=chosen, tuning=True, switch_modes=switch_modes)
        builder._graph, builder._evaluator = graph, Evaluator(graph)
        return builder

    @property
    def opset(self) -> int:
        return self._graph.opset

    @property
    def inputs(self) -> Mapping[str, Value]:
        return MappingProxyType(self._graph.inputs)

    @property
    def outputs(self) -> Mapping[str, Value]:
        """Those of the imported model, if any."""
        return MappingProxyType(self._graph.metadata.outputs)

    @property
    def params(self) -> Mapping[str, Value]:
        return MappingProxyType(self._graph.params)

    @property
    def values(self) -> Mapping[str, Value]:
        return MappingProxyType(self._graph.values.taken)

    @property
    def training(self) -> Value:
        """True in a training step; false in an export and inside `with b.eval_mode():`."""
        return self._graph.constant(np.array(False)) if self._graph.in_eval_mode else self._graph.training

    def input(self, name: str, dtype: DTypeLike, shape: Dims | None) -> Value:
        """A fed value. A dim is an int, a name such as "N", or None. Dims with one name are equal."""
        return self._graph.declare(self._scoped(name), Type(to_dtype(dtype), declared_shape(name, shape)), "input")

    def param(self, name: str, array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        """A trainable weight that starts as a copy of `array`."""
        start = to_array(array, dtype)
        if not is_float(start.dtype):
            raise BuildError(
                f"The param {name!r} is {dtype_name(start.dtype)}, which has no gradient. "
                'Pass dtype="float32", or use b.state or b.constant.'
            )
        return self._graph.declare(self._scoped(name), Type(start.dtype, start.shape), "param", start)

    def state(self, name: str, array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        """A value that `assign` carries from step to step, such as a running mean."""
        start = to_array(array, dtype)
        return self._graph.declare(self._scoped(name), Type(start.dtype, start.shape), "state", start)

    def constant(self, array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        graph, data = self._graph, to_array(array, dtype)
        return graph.register(graph.constant(data, graph.values.fresh(self._scoped("Constant"))))

    def assign(self, state: Value, value: Operand) -> None:
        """Gives `state` a new value for the reads that follow, and for the next training step."""
        graph = self._graph
        graph.check_own(state)
        if state._kind != "state":
            raise BuildError(f"{graph.origin()}: {state.name!r} is not a state. Make one with b.state.")
        with graph.journal:
            new = lift(graph, value, state.dtype)
            if isinstance(value, int | float):
                new = shapes.expand_like(new, state)
            if new._type.kind != state._type.kind or shapes_differ(new._type.shape, state._type.shape):
                raise BuildError(
                    f"{graph.origin()}: the state {state.name!r} is {state._type}, but the new value is "
                    f"{new._type}. Give it the state's dtype and shape, with .astype or .reshape."
                )
            branches.assign(graph, state, shapes.reshape_like(new, state))
            graph.journal.put(graph.assignments.by_user, state, None)

    @reads_weights
    def get_weights(self) -> dict[str, Array]:
        """Copies of the current weights and state, by name."""
        return {name: array.copy() for name, array in self._graph.weights.arrays.items()}

    @writes_weights
    def set_weights(self, arrays: Mapping[str, ArrayLike], strict: bool = True) -> None:
        """Replaces weights and state from a dict, such as a PyTorch `state_dict`.

        With `strict=False`, names may be missing or unknown, but at least one must match.
        """
        self._graph.weights.arrays.update(check_arrays(arrays, self._graph.weights.arrays, strict))

    def emit(
        self, op_type: str, inputs: Sequence[Operand | None], attrs: Mapping[str, Any] | None = None, outputs: int = 1
    ) -> tuple[Value, ...]:
        """Verifies a node at the builder's opset and adds it. None omits an input or an attribute."""
        if not (isinstance(op_type, str) and isinstance(inputs, list | tuple) and isinstance(outputs, Integral)):
            raise BuildError('emit takes a name, a list of inputs, attributes and a count: b.emit("Relu", [x], {}, 1).')
        graph = self._graph
        with graph.journal:
            results = graph.emit(op_type, inputs, attrs or {}, int(outputs), self.opset)
            if op_type in SUBGRAPH_READERS and (node := results[0]._node):
                results = SUBGRAPH_READERS[op_type](Reader(graph, self.opset), node.inputs, node.attrs)
        return tuple(results)

    def custom_op(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[Operand | None],
        attrs: Mapping[str, Any] | None = None,
        *,
        outputs: Sequence[tuple[DTypeLike, Dims | None]],
        version: int = 1,
    ) -> tuple[Value, ...]:
        """A node of another domain than ONNX's, unverified. `outputs` gives the dtype and shape of each result."""
        types = [Type(to_dtype(dtype), declared_shape(op_type, shape)) for dtype, shape in outputs]
        return tuple(custom_op(self._graph, domain, op_type, inputs, attrs or {}, types, version))

    def where(self, condition: Operand, x: Operand, y: Operand) -> Value:
        """NumPy's where: a choice for each element. Unlike `if_`, it computes both sides."""
        self._graph.habits.check_bool_operand(condition)
        with self._graph.journal:
            return elementwise.where(lift(self._graph, condition), x, y)

    def if_(self, condition: Predicate) -> AbstractContextManager[Conditional]:
        """Opens a conditional: `with b.if_(p) as cond:`. `condition` is one bool."""
        return open_conditional(self._graph, condition)

    def loop(
        self,
        count: Operand | None = None,
        *,
        while_: Predicate | None = None,
        carry: Sequence[Operand] = (),
        shapes: Sequence[Dims | None] | None = None,
    ) -> AbstractContextManager[Loop]:
        """Opens a loop of at most `count` trips, which go on while a condition holds: `with b.loop(3) as loop:`.

        `carry` lists the first values of what passes from trip to trip. They keep their shapes, unless `shapes`
        gives each a shape with None for the sizes that change.
        """
        return open_loop(self._graph, count, while_, carry, shapes)

    def scan(
        self, sources: Sequence[Operand] | Value, *, carry: Sequence[Operand] = (), axis: int = 0, reverse: bool = False
    ) -> AbstractContextManager[Loop]:
        """Opens a loop over the slices of `sources` along `axis`, along which it also stacks what it collects."""
        return open_scan(self._graph, sources, carry, axis, reverse)

    def scope(self, name: str) -> AbstractContextManager[None]:
        """Prefixes the names of what is made in the `with` block, layers included."""
        return scope(self._graph, check_name(name))

    def eval_mode(self) -> AbstractContextManager[None]:
        """In the `with` block `b.training` is false: no dropout, and batch norm's statistics rest."""
        return self._graph.eval_mode()

    def grad(self, y: Value, xs: Iterable[Value] | Value, cotangent: Operand | None = None) -> list[Value]:
        """The gradient of `(y * cotangent).sum()` for each of `xs`, as values that can be used like any."""
        with collector_paused():
            return grad(self._graph, y, [xs] if isinstance(xs, Value) else list(xs), cotangent)

    def stop_gradient(self, x: Value) -> Value:
        """`x`, as a constant for every gradient."""
        return core.stop_gradient(self._graph.read(x))

    def custom_gradient(self, y: Value, xs: Sequence[Value] | Value, rule: Callable[[Value], Gradients]) -> Value:
        """`y`, whose cotangent `g` goes to `xs` as `rule(g)`, and not through the code that made `y`."""
        return custom_gradient(self._graph, y, [xs] if isinstance(xs, Value) else list(xs), rule)

    def register_gradient(self, domain: str, op_type: str, rule: Callable[..., Gradients]) -> None:
        """Gives this builder's nodes of a custom op, present and future, the gradients `rule(node, *cotangents)`."""
        register_gradient(self._graph, domain, op_type, rule)

    def nodes(self, outputs: Mapping[str, Value] | Sequence[Value] | Value | None = None) -> list[Node]:
        """The nodes that `outputs` need, by default the imported ones. Each comes after those in its subgraphs."""
        return nodes(self._graph, self.outputs if outputs is None else outputs)

    def rewrite(
        self, outputs: Mapping[str, Value], replace: Callable[[Node], Sequence[Value] | Value | None]
    ) -> dict[str, Value]:
        """A copy of `outputs` on the same weights, in which each node's results are `replace(node)` unless None."""
        return rewrite(self._graph, outputs, replace)

    @overload
    def run(self, values: Value, feeds: Feeds | None = None, training: bool = False) -> Array: ...
    @overload
    def run(
        self, values: Mapping[str, Value], feeds: Feeds | None = None, training: bool = False
    ) -> dict[str, Array]: ...
    @overload
    def run(self, values: Sequence[Value], feeds: Feeds | None = None, training: bool = False) -> list[Array]: ...
    def run(self, values: Any, feeds: Feeds | None = None, training: bool = False) -> Any:
        """Computes a value, or a list or dict of them, with the current weights. Changes no state."""
        if isinstance(values, Mapping):
            return dict(zip(values, self.run(list(values.values()), feeds, training), strict=True))
        if isinstance(values, list | tuple):
            return self._evaluator.run(values, {} if feeds is None else feeds, bool(training))
        return self.run([values], feeds, training)[0]

    @reads_weights
    def to_onnx(self, outputs: Mapping[str, Value], opset: int | None = None) -> onnx.ModelProto:
        """A checked inference model of `outputs`, with only the inputs that they need."""
        return export(self._graph, outputs, opset)

    @reads_weights
    def save(
        self,
        path: str | os.PathLike[str],
        outputs: Mapping[str, Value],
        opset: int | None = None,
        *,
        external_data: bool | None = None,
    ) -> None:
        """Writes the model that `to_onnx` gives, at any size, and atomically.

        With `external_data`, which is the default above 256 MiB, the weights go to `<path>.data`.
        """
        save(path, partial(export, self._graph, outputs, opset), external_data)

    def _scoped(self, name: str) -> str:
        return self._graph.prefix + check_name(name)
