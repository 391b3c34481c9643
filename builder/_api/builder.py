"""The Builder: the public entry point for building, running and exporting a graph.

What building does not need, such as importing and the backward pass, is imported by the method that uses it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Integral
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from builder._api.conditional import Conditional, open_conditional
from builder._api.creation import CreationMethods
from builder._api.decoding import Decoding
from builder._api.derivatives import Derivatives
from builder._api.inline import Inlining
from builder._api.loop import Loop, open_loop, open_scan
from builder._api.op import Ops
from builder._api.running import Running
from builder._api.vmap import VmapMethods
from builder._autodiff.custom import custom_op
from builder._ir import branches
from builder._ir.array import elementwise, shapes
from builder._ir.declared import Dims, declared_shape
from builder._ir.graph import Graph
from builder._ir.literals import lift, to_array, to_dtype
from builder._ir.lock import reads_weights, writes_weights
from builder._ir.public_nodes import Node, nodes, rewrite
from builder._ir.scopes import scope
from builder._ir.value import Operand, Predicate, Value
from builder._onnx.subgraphs import SUBGRAPH_READERS
from builder._runtime.aliases import set_weights
from builder._util.arguments import check_opset
from builder._util.errors import BuildError
from builder._util.journal import check_name
from verify._exports import Array, ModelOrPath, Type, dtype_name, is_float, shapes_differ


class Builder(CreationMethods, Decoding, Derivatives, Inlining, Running, VmapMethods):
    """An ONNX graph under construction, with its weights and state.

    Every node is verified at the call that makes it, and a call that fails changes nothing. `b.op` has every
    standard op as a function, such as `b.op.Relu(x)`.

    Args:
        opset: The ONNX opset of `b.op` and of exports.
        seed: Fixes the initial weights, every random draw and the shuffling.

    Raises:
        BuildError: The opset is not supported, or the seed is negative.

    Example:
        >>> b = Builder()
        >>> x = b.input("x", "float32", ["N", 2])
        >>> y = (x * b.param("w", [1.0, -1.0])).relu()
        >>> b.run(y, {"x": [[3, 4]]}).tolist()
        [[3.0, 0.0]]
    """

    def __init__(self, opset: int = 21, seed: int = 0) -> None:
        if not isinstance(seed, Integral) or seed < 0:
            raise BuildError(f"seed is {seed!r}. Give an int of 0 or more.")
        self._adopt(Graph(check_opset(opset), int(seed)))

    def _adopt(self, graph: Graph) -> None:
        self._graph, graph.builder = graph, self
        vars(self).pop("_evaluator", None)  # with the sessions that it has cached
        self.op: Ops = Ops(self)

    @classmethod
    def from_onnx(
        cls,
        model_or_path: ModelOrPath,
        opset: int | None = None,
        *,
        seed: int = 0,
        params: Sequence[str] | str = (),
        constants: Sequence[str] | str = (),
        tied: Sequence[Sequence[str]] = (),
        accept_guesses: bool = False,
        switch_modes: bool = False,
    ) -> Builder:
        """Imports a model. Its values are in `inputs`, `outputs`, `params` and `values`, under the file's names.

        Args:
            model_or_path: A `ModelProto`, or the path of a model file.
            opset: The opset of new nodes and of exports. By default the file's.
            seed: As for `Builder`.
            params: Globs of float initializers to train although they look like constants, as a learned scalar does.
            constants: Globs of float initializers that are never trained, such as a buffer. They outrank `params`.
            tied: Groups of names. The tensors after a group's first are copies or transposes of it, and stay so.
            accept_guesses: Lets a `Trainer` go ahead where the file leaves a role in doubt.
            switch_modes: Makes batch norm and dropout follow `training` instead of the file's mode.

        Raises:
            verify.ModelFileError: The file cannot be read.
            verify.VerifyError: The model is invalid.

        Example:
            >>> b = Builder()
            >>> model = b.to_onnx({"y": b.input("x", "float32", [2]) * b.param("w", [1.0, 2.0])})
            >>> list(Builder.from_onnx(model).params)
            ['w']
        """
        from builder._models.importing.model import import_model
        from builder._models.importing.plan import Stated

        builder = cls(21 if opset is None else opset, seed)
        stated = Stated.of(params, constants, tied, accept_guesses)
        graph, _ = import_model(model_or_path, opset, seed, stated=stated, tuning=True, switch_modes=switch_modes)
        builder._adopt(graph)
        return builder

    @property
    def opset(self) -> int:
        """The ONNX opset of `op`, of `emit` and, by default, of exports."""
        return self._graph.opset

    @property
    def inputs(self) -> Mapping[str, Value]:
        """The graph's inputs, by name."""
        return MappingProxyType(self._graph.inputs)

    @property
    def outputs(self) -> Mapping[str, Value]:
        """The outputs of the imported model, by name. Empty unless the builder came from `from_onnx`."""
        return MappingProxyType(self._graph.metadata.outputs)

    @property
    def params(self) -> Mapping[str, Value]:
        """The trainable weights, by name."""
        return MappingProxyType(self._graph.params)

    @property
    def values(self) -> Mapping[str, Value]:
        """All named values: inputs, weights, states, constants and the results of nodes."""
        return MappingProxyType(self._graph.values.taken)

    @property
    def training(self) -> Value:
        """A boolean scalar: true in a training step, false in an export and inside `with b.eval_mode():`."""
        return self._graph.constant(np.array(False)) if self._graph.in_eval_mode else self._graph.training

    def input(self, name: str, dtype: DTypeLike, shape: Dims | None) -> Value:
        """Declares an input, which is fed when the graph runs.

        Args:
            name: Its key in the feeds.
            dtype: A NumPy dtype, or its name.
            shape: For each axis an int, a name such as "N", or None. Sizes with one name must be equal.
                None in place of the list leaves the rank unknown.

        Raises:
            BuildError: The name is taken, or the dtype or the shape is malformed.

        Example:
            >>> Builder().input("x", "float32", ["N", 3]).shape
            ('N', 3)
        """
        return self._graph.declare(self._scoped(name), Type(to_dtype(dtype), declared_shape(name, shape)), "input")

    def param(self, name: str, array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        """Declares a trainable weight.

        Args:
            name: Its key in `params`, in exports and in checkpoints.
            array: Its initial elements, which are copied.
            dtype: A float dtype. By default that of `array`, and float32 for Python floats.

        Raises:
            BuildError: The name is taken, or the dtype is not a float.

        Example:
            >>> Builder().param("w", np.zeros((2, 3)), "float32")
            <Value 'w': float32 [2, 3]>
        """
        start = to_array(array, dtype)
        if not is_float(start.dtype):
            raise BuildError(
                f"The param {name!r} is {dtype_name(start.dtype)}, which has no gradient. "
                'Pass dtype="float32", or use b.state or b.constant.'
            )
        return self._graph.declare(self._scoped(name), Type(start.dtype, start.shape), "param", start)

    def state(self, name: str, array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        """Declares a value that is not trained, and that `assign` carries from step to step, such as a running mean."""
        start = to_array(array, dtype)
        return self._graph.declare(self._scoped(name), Type(start.dtype, start.shape), "state", start)

    def constant(self, array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        """Makes a constant from a copy of `array`. Python floats default to float32, and ints to int64."""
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
        """Returns copies of the current weights and state, by name."""
        return {name: array.copy() for name, array in self._graph.weights.arrays.items()}

    @writes_weights
    def set_weights(self, arrays: Mapping[str, ArrayLike], strict: bool = True) -> None:
        """Replaces weights and state from a dict, such as a PyTorch `state_dict`.

        Args:
            arrays: The new arrays, by name.
            strict: If false, names may be missing or unknown, but at least one must match.

        Raises:
            FeedError: A name is missing or unknown, or an array does not fit its weight.
        """
        set_weights(self._graph.weights, arrays, strict)

    def emit(
        self, op_type: str, inputs: Sequence[Operand | None], attrs: Mapping[str, Any] | None = None, outputs: int = 1
    ) -> tuple[Value, ...]:
        """Verifies a node of a standard op at the builder's opset, and adds it.

        Args:
            op_type: The op's ONNX name.
            inputs: Values, arrays or numbers. None omits an optional input.
            attrs: The attributes, by their ONNX names. None omits one.
            outputs: The number of outputs.

        Returns:
            The node's outputs, as a tuple even if there is only one.

        Raises:
            verify.VerifyError: The ONNX specification forbids the node.

        Example:
            >>> b = Builder()
            >>> b.emit("Transpose", [b.input("x", "float32", [2, 3])], {"perm": [1, 0]})[0].shape
            (3, 2)
        """
        if not (isinstance(op_type, str) and isinstance(inputs, list | tuple) and isinstance(outputs, Integral)):
            raise BuildError('emit takes a name, a list of inputs, attributes and a count: b.emit("Relu", [x], {}, 1).')
        graph = self._graph
        with graph.journal:
            results = graph.emit(op_type, inputs, attrs or {}, int(outputs), self.opset)
            if op_type in SUBGRAPH_READERS and (node := results[0]._node):
                from builder._onnx.reader import Reader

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
        """Adds an unverified node of a custom domain. `outputs` gives the dtype and shape of each result."""
        types = [Type(to_dtype(dtype), declared_shape(op_type, shape)) for dtype, shape in outputs]
        return tuple(custom_op(self._graph, domain, op_type, inputs, attrs or {}, types, version))

    def where(self, condition: Operand, x: Operand, y: Operand) -> Value:
        """Takes each element from `x` where `condition` is true, and else from `y`. Unlike `if_`, it computes both."""
        self._graph.habits.check_bool_operand(condition)
        with self._graph.journal:
            return elementwise.where(lift(self._graph, condition), x, y)

    def if_(self, condition: Predicate) -> AbstractContextManager[Conditional]:
        """Opens the first branch of a conditional. Only the branch that is taken runs.

        Args:
            condition: A boolean value of one element, or a comparison of a symbolic size.

        Returns:
            A context manager that gives the `Conditional`.

        Raises:
            BuildError: The condition is not such a value, or the branches yield different counts or dtypes.

        Example:
            >>> b = Builder()
            >>> x = b.input("x", "float32", [])
            >>> with b.if_(x > 0) as cond:
            ...     cond.yield_(x.sqrt())
            >>> with cond.else_():
            ...     cond.yield_(-x)
            >>> float(b.run(cond.result(), {"x": 9}))
            3.0
        """
        return open_conditional(self._graph, condition)

    def loop(
        self,
        count: Operand | None = None,
        *,
        while_: Predicate | None = None,
        carry: Sequence[Operand] = (),
        shapes: Sequence[Dims | None] | None = None,
    ) -> AbstractContextManager[Loop]:
        """Opens the body of a loop, which is built once and runs in each iteration.

        Args:
            count: The largest number of iterations.
            while_: Whether the first iteration runs. `loop.yield_(while_=...)` decides each later one.
            carry: The initial values of what passes from one iteration to the next.
            shapes: A shape for each carried value, with None for the sizes that change. By default none changes.

        Returns:
            A context manager that gives the `Loop`.

        Raises:
            BuildError: Neither `count` nor `while_` is given, or a carried value changes its dtype or shape.

        Example:
            >>> b = Builder()
            >>> with b.loop(3, carry=[1.0]) as loop:
            ...     loop.yield_(loop.carried[0] * 2)
            >>> float(b.run(loop.result()))
            8.0
        """
        return open_loop(self._graph, count, while_, carry, shapes)

    def scan(
        self, sources: Sequence[Operand] | Value, *, carry: Sequence[Operand] = (), axis: int = 0, reverse: bool = False
    ) -> AbstractContextManager[Loop]:
        """Opens the body of a loop over the slices of `sources`.

        Args:
            sources: Values of one length along `axis`. The body reads their slices from `loop.slices`.
            carry: The initial values of what passes from one iteration to the next.
            axis: The axis that is sliced, and along which the collected values are stacked.
            reverse: Starts from the last slice. The collected values keep the order of `sources`.

        Returns:
            A context manager that gives the `Loop`.

        Raises:
            BuildError: The sources differ in length, or a carried value changes its dtype or shape.

        Example:
            >>> b = Builder()
            >>> with b.scan(b.constant([1, 2, 3]), carry=[0]) as loop:
            ...     total = loop.carried[0] + loop.slices[0]
            ...     loop.yield_(total, collect=[total])
            >>> b.run(loop.results()[1]).tolist()
            [1, 3, 6]
        """
        return open_scan(self._graph, sources, carry, axis, reverse)

    def scope(self, name: str) -> AbstractContextManager[None]:
        """Puts `name` and a dot before the names of the values and layers that are made in the `with` block."""
        return scope(self._graph, check_name(name))

    def eval_mode(self) -> AbstractContextManager[None]:
        """Makes `training` false in the `with` block: dropout is off, and batch norm updates no statistics."""
        return self._graph.eval_mode()

    def nodes(self, outputs: Mapping[str, Value] | Sequence[Value] | Value | None = None) -> list[Node]:
        """Lists the nodes that `outputs` depend on, those inside branches and loops included.

        Args:
            outputs: By default the outputs of the imported model. If there are none, all values that were computed
                outside a branch or a loop.

        Returns:
            The nodes in topological order. An If, Loop or Scan comes after the nodes of its subgraphs.

        Example:
            >>> b = Builder()
            >>> y = b.input("x", "float32", [2]).exp().relu()
            >>> [node.op_type for node in b.nodes()]
            ['Exp', 'Relu']
        """
        if outputs is None:
            outputs = self.outputs or [y for y in self.values.values() if y._node and y._frame is self._graph.root]
        return nodes(self._graph, outputs)

    def rewrite(
        self, outputs: Mapping[str, Value], replace: Callable[[Node], Sequence[Value] | Value | None]
    ) -> dict[str, Value]:
        """Copies the graph behind `outputs`, with some nodes replaced. The copy shares the weights.

        Args:
            outputs: The values to copy, by name.
            replace: Is called with each copied node. Returns values in place of its outputs, or None to keep it.

        Returns:
            The copies of `outputs`, under the same names.

        Raises:
            BuildError: A replacement differs from the node's outputs in count, dtype or shape.

        Example:
            >>> b = Builder()
            >>> y = b.constant(-2.0).relu()
            >>> copy = b.rewrite({"y": y}, lambda node: abs(node.inputs[0]) if node.op_type == "Relu" else None)
            >>> float(b.run(copy["y"]))
            2.0
        """
        return rewrite(self._graph, outputs, replace)

    def _scoped(self, name: str) -> str:
        return self._graph.prefix + check_name(name)
