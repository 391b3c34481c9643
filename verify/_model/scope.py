"""The state of the walk at one place in a model: the values in scope, and the findings so far."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, TypeAlias

import onnx
from attrs import Factory, define, evolve, field, frozen
from onnx import AttributeProto, FunctionProto, NodeProto

from verify._catalogue import RULES
from verify._files import ModelFile
from verify._findings import Finding
from verify._protos import as_text
from verify._types import Type

FunctionKey: TypeAlias = tuple[str, str, str]  # domain, name, overload


@frozen(eq=False)
class KnownValue:
    """What is known of a value. Its `type` is None after a faulty or a custom node, and for a map."""

    type: Type | None = None
    literal: bool = False  # written in the model, not computed
    omitted: bool = False  # an optional input that the node, or the call of its function, leaves out
    # Which of "dtype" and "shape" were declared wrongly upstream, so that later declarations may be stale too.
    misdeclared: frozenset[str] = frozenset()
    # The sound standard node that makes it, if there is one.
    op: str = ""
    attrs: Mapping[str, Any] = Factory(dict)
    inputs: Sequence[KnownValue | None] = field(default=(), repr=False)
    may_be_output: bool = False
    key: Hashable = Factory(object)  # the same for all that is known of one value

    @property
    def stored(self) -> bool:
        return self.literal


UNKNOWN, OMITTED = KnownValue(), KnownValue(omitted=True)


@frozen
class Note:
    finding: Finding
    key: Hashable  # notes with one key are duplicates of the first
    certain: bool = True  # false if it may never be reached, or only contradicts a declaration


@define
class Run:
    """The settings and tables of one call of `verify.check`."""

    file: ModelFile
    ir_version: int = onnx.IR_VERSION
    opsets: Mapping[str, int] = Factory(dict)
    target: int | None = None
    pinned: bool = False
    provider: str | None = None
    constants: set[Hashable] = Factory(set)  # the keys of the values that onnxruntime folds, if there is a provider
    functions: dict[FunctionKey, FunctionProto] = Factory(dict)
    unfollowed: set[FunctionKey] = Factory(set)  # their calls are passed over
    visited: set[FunctionKey] = Factory(set)


@define
class Scope:
    """One graph, or one call of a function."""

    run: Run
    opsets: Mapping[str, int]
    prefix: str = ""
    notes: list[Note] = Factory(list)
    values: dict[str, KnownValue] = Factory(dict)
    node_outputs: Set[str] = frozenset()  # the names of all outputs of its nodes, whether walked yet or not
    outputs: Set[str] = frozenset()  # the names of the outputs of a graph
    parent: Scope | None = None

    function: FunctionProto | None = None
    arguments: Mapping[str, AttributeProto] | None = None  # the call's attributes, if there is a call
    caller_length: int = 0  # of the part of `prefix` that differs between calls

    depth: int = 0  # of subgraphs and calls together
    nesting: int = 0  # of subgraphs in this graph or function
    loops: int = 0

    @classmethod
    def alone(cls, opset: int) -> Scope:
        """The scope of a node that is in no model yet."""
        return cls(Run(ModelFile(onnx.ModelProto(), None)), {"": opset})

    def inner(self, prefix: str, *, loop: bool) -> Scope:
        return evolve(
            self,
            prefix=prefix,
            notes=[],
            values={},
            parent=self,
            depth=self.depth + 1,
            nesting=self.nesting + 1,
            loops=self.loops + loop,
        )

    def find(self, name: str) -> KnownValue | None:
        scope: Scope | None = self
        while scope:
            if name in scope.values:
                return scope.values[name]
            scope = scope.parent
        return None

    def is_node_output(self, name: str) -> bool:
        return name in self.node_outputs or (self.parent is not None and self.parent.is_node_output(name))

    def place(self, kind: str, name: str) -> str:
        return f"{self.prefix}{kind} {as_text(name)}"

    def report(self, path: str, rule: str, problem: str, fix: str, *, once: Hashable = None) -> None:
        """`once` names the cause, where one cause would show at many places."""
        self.add(Finding(RULES[rule].severity, rule, path, f"{problem}\n{fix}"), once=once)

    def add(self, finding: Finding, *, once: Hashable = None) -> None:
        cause = (finding.node[self.caller_length :], finding.message) if once is None else once
        self.notes.append(Note(finding, (finding.rule, cause), certain="declared" not in finding.rule))


def without_duplicates(notes: Iterable[Note]) -> list[Finding]:
    first: dict[Hashable, Finding] = {}
    for note in notes:
        first.setdefault(note.key, note.finding)
    return list(first.values())


def domain_of(proto: NodeProto | FunctionProto | onnx.OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else as_text(proto.domain)
