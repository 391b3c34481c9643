"""A graph under construction. Every new node goes through `Graph.emit`, which verifies it and infers its types."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from builder._ir import branches
from builder._ir.array.habits import Habits
from builder._ir.assignments import Assignments
from builder._ir.dim import Dim, SizeComparison
from builder._ir.foreign import UNKNOWN
from builder._ir.literals import lift_inputs
from builder._ir.metadata import Metadata
from builder._ir.node import Frame, Node
from builder._ir.value import Kind, Value
from builder._ir.weights import Weights
from builder._util.errors import BuildError
from builder._util.journal import Journal, Names
from builder._util.origin import Origin, Phase, user_line, user_stacklevel
from verify import Finding, PortabilityWarning, VerifyError
from verify._exports import BOOL, Array, CachingVerifier, Type, find_schema, report

# Fluent methods, layers and gradient rules are written against this opset, and converted on export.
BASE_OPSET = 21


class Graph:
    """The inputs, params and states of one builder, and the context (frame, name prefix, mode) of the next node."""

    def __init__(self, opset: int, seed: int = 0) -> None:
        self.opset = opset
        self.seed = seed
        self.builder: Any = None  # the Builder that values report. A pass's copy has none until one is asked for.
        self.verifier = CachingVerifier()
        self.journal = Journal()
        self.values = Names(self.journal)
        self.root = self.frame = Frame()  # new nodes go into `frame`
        self.prefix = ""  # of the names of new values, from the open scopes and layers
        self.in_eval_mode = False
        self.habits = Habits(self.origin)

        self.inputs: dict[str, Value] = {}
        self.params: dict[str, Value] = {}
        self.states: dict[str, Value] = {}
        self.assignments = Assignments()

        self.weights = Weights(self.journal)
        self.metadata = Metadata()

        self.rewrite: Callable[[Node], Sequence[Value]] | None = None  # a pass's replacement for new nodes
        self._derived_from: Origin | None = None
        self._phase: Phase | None = None
        self._lists_values = True

        self.training = Value(self, "training", Type(BOOL, ()), "switch")
        self.random_key = Value(self, "optim.random_key", Type(np.dtype("uint32"), ()), "switch")

    def emit(
        self, op: str, inputs: Sequence[Any], attrs: Mapping[str, Any], outputs: int = 1, opset: int | None = None
    ) -> Sequence[Value]:
        """Verifies a node and adds it. `opset` defaults to the graph's, but to no less than BASE_OPSET."""
        stated = opset or self.opset
        opset = opset or max(self.opset, BASE_OPSET)
        for item in inputs:
            if not (isinstance(item, Value) and self._is_resolved(item)):
                with self.journal:  # lifting may add nodes
                    values = lift_inputs(self, find_schema(op, opset), inputs)
                    return self._emit(op, values, attrs, outputs, opset, stated)
        return self._emit(op, tuple(inputs), attrs, outputs, opset, stated)

    def _emit(
        self, op: str, values: tuple[Value | None, ...], attrs: Mapping[str, Any], outputs: int, opset: int, stated: int
    ) -> Sequence[Value]:
        types: list[Type | None] = []
        for value in values:
            if value is not None and value._type.dtype is UNKNOWN:
                raise BuildError(
                    f"{self.origin()}: an input of {op} comes from a custom op, and its dtype is unknown. "
                    "Declare it in the model's value_info."
                )
            types.append(None if value is None else value._type)
        try:
            schema, settings, results, findings = self.verifier.verify(op, opset, types, attrs, outputs, self.prefix)
        except VerifyError as error:
            raise self.refusal(op, error.findings, stated) from None
        for finding in () if self._derived_from else findings:
            text = report(self._heading(op, stated), finding)
            warnings.warn(text, PortabilityWarning, stacklevel=user_stacklevel())
        return self.add(Node(schema, opset, values, settings, self.frame, self.origin()), results)

    def add(self, node: Node, types: Sequence[Type], names: Sequence[str] = ()) -> Sequence[Value]:
        """Adds a node without verifying it, and makes its outputs. `names` are for a copy, which keeps the old ones."""
        outputs = node.outputs
        for index, type_ in enumerate(types):
            value = Value(self, names[index] if names else node.op, type_, "result", node)
            if self._lists_values and not names:
                value._name = self.values.give(self.prefix + node.op, value, Value._discard)
            outputs.append(value)
        return self.rewrite(node) if self.rewrite else tuple(outputs)

    def assume(self, value: Value, type_: Type, *, stop_gradient: bool = False) -> Value:
        """An Identity of `value` with the type `type_`, for where the caller knows more than inference does."""
        schema = find_schema("Identity", self.opset)
        assert schema
        node = Node(schema, self.opset, (self.read(value),), {}, self.frame, self.origin())
        node.stops_gradient = stop_gradient
        return self.add(node, [type_])[0]

    def constant(self, array: Array, name: str = "constant") -> Value:
        return Value(self, name, Type.of(array), "constant", array=array)

    def formal(self, frame: Frame, name: str, type_: Type) -> Value:
        """A formal argument of a subgraph, such as a loop's index or one of its carried values."""
        value = Value(self, name, type_, "formal")
        value._frame = frame
        return value

    def declare(self, name: str, type_: Type, kind: Kind, array: Array | None = None) -> Value:
        """A new input, param or state. It lives in the root, whichever frame is open."""
        value = self.register(Value(self, name, type_, kind))
        self.journal.put({"input": self.inputs, "param": self.params, "state": self.states}[kind], name, value)
        if array is not None:
            self.journal.put(self.weights.arrays, name, array)
        if kind == "state":
            self.assignments.add_state(value)
        return value

    def register(self, value: Value) -> Value:
        """Lists `value` under its name, which must be free."""
        self.values.claim(value.name, value)
        self.journal.record(value._discard)
        return value

    def read(self, value: Value) -> Value:
        """Resolves `value` in the open frame: a state gives its latest value. Refuses one that is out of scope."""
        if isinstance(value, Value) and self._is_resolved(value):
            return value
        if isinstance(value, SizeComparison):
            return self.read(value._value())
        self.check_own(value)
        if value._kind == "state":
            return branches.current_state(self, value, self.frame)
        return value if self.frame.sees(value._frame) else branches.reach_into_branch(self, value)

    def _is_resolved(self, value: Value) -> bool:
        """The fast path of `read`. A value in one of these two frames is certain to belong to this graph."""
        return (value._frame is self.frame or value._frame is self.root) and not (
            value._discarded or value._kind == "state"
        )

    def check_own(self, value: object) -> None:
        """Refuses anything but a value of this graph that has not been rolled back."""
        if not isinstance(value, Value):
            fix = "Get a size as a value with x.length(axis)" if isinstance(value, Dim) else "Make one with b.constant"
            raise BuildError(f"{self.origin()}: expected a Value, not {value!r:.80}. {fix}.")
        if value._graph is not self:
            raise BuildError(
                f"{self.origin()}: {value.name!r}, made at {value._origin}, belongs to another builder. "
                "Build the whole model, layers included, with one builder."
            )
        if value._discarded:
            raise BuildError(
                f"{self.origin()}: {value.name!r}, made at {value._origin}, is gone: an exception rolled "
                "back the block that it was made in. Make it again."
            )

    def origin(self) -> Origin:
        """The user's line, the layer and the phase that a new node is attributed to."""
        origin = self._derived_from or user_line(self.prefix[:-1])
        return Origin(*origin[:3], self._phase, origin.op) if self._phase else origin

    def refusal(self, op: str, findings: Sequence[Finding], opset: int | None = None) -> VerifyError:
        heading = self._heading(op, opset or self.opset)
        return VerifyError("\n".join(report(heading, finding) for finding in findings), findings)

    def _heading(self, op: str, opset: int) -> str:
        return f"{op if op.isprintable() else repr(op)} (opset {opset}) at {self.origin()}"

    def new_frame(self, mirrors: Frame | None = None) -> Frame:
        return Frame(self.frame.chain, self.origin(), mirrors)

    def _setting(self, name: str, value: object) -> AbstractContextManager[None]:
        return _Setting(self, name, value)

    def inside(self, frame: Frame) -> AbstractContextManager[None]:
        return self._setting("frame", frame)

    def prefixed(self, prefix: str) -> AbstractContextManager[None]:
        return self._setting("prefix", prefix)

    def unlisted(self) -> AbstractContextManager[None]:
        """In this block, new values get no numbered name and stay out of `values`."""
        return self._setting("_lists_values", False)

    def eval_mode(self) -> AbstractContextManager[None]:
        return self._setting("in_eval_mode", True)

    def marking(self, phase: Phase) -> AbstractContextManager[None]:
        """In this block, new nodes belong to `phase` of a training step, whichever node they derive from."""
        return self._setting("_phase", phase)

    def deriving(self, origin: Origin | None) -> AbstractContextManager[None]:
        """In this block, new nodes take the `origin` of the node that they replace, and do not repeat its warnings."""
        return self._setting("_derived_from", origin)


class _Setting:
    """Sets an attribute for a `with` block, at a third of the cost of a generator."""

    __slots__ = "_graph", "_name", "_old", "_value"

    def __init__(self, graph: Graph, name: str, value: object) -> None:
        self._graph, self._name, self._value = graph, name, value
        self._old: list[object] = []

    def __enter__(self) -> None:
        self._old.append(getattr(self._graph, self._name))
        setattr(self._graph, self._name, self._value)

    def __exit__(self, *_: object) -> None:
        setattr(self._graph, self._name, self._old.pop())
