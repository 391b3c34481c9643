"""Nodes and frames.

A graph keeps no list of its nodes: each value points at the node that makes it. So a node that nothing
reads is gone, and `Node.serial` restores the order in which the others were made.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import onnx
from attrs import Factory, define, field

from builder._util.origin import Origin
from verify._exports import Schema

if TYPE_CHECKING:
    from builder._ir.value import Value

next_serial = itertools.count().__next__


@define(eq=False, repr=False)
class Frame:
    """The root of a graph, one branch of an If, the body of a loop, or a user's gradient rule."""

    parents: tuple[Frame, ...] = ()  # outermost first
    origin: Origin | None = None
    mirrors: Frame | None = None  # the branch that this one is the backward pass of
    owner: Node | None = None
    outputs: list[Value] = Factory(list)
    slots: dict[Value, Value] = Factory(dict)  # values made here, to the owner's output that hands them out
    views: dict[Value, Value] = Factory(dict)  # values of `mirrors`, to their stand-ins here
    assigned: dict[Value, Value] = Factory(dict)  # states, to their latest value in this frame

    @property
    def chain(self) -> tuple[Frame, ...]:
        return (*self.parents, self)

    def mirrored(self) -> Iterator[Frame]:
        """The branch that this one is the backward pass of, then the one that that is of, and so on."""
        frame = self.mirrors
        while frame:
            yield frame
            frame = frame.mirrors

    def sees(self, other: Frame) -> bool:
        depth = len(other.parents)
        return other is self or (depth < len(self.parents) and self.parents[depth] is other)


@define(eq=False, repr=False)
class Body(Frame):
    """One trip of a Loop or a Scan. Each of `outputs` is the next value of a carried one, or else is stacked."""

    index: Value = field(init=False)  # the trip, from 0
    initial: dict[Value, Value] = Factory(dict)  # each carried value, to what it is in the first trip
    position: dict[Value, int] = Factory(dict)  # each carried value, to the place of its next in `outputs`
    carried_at: dict[int, Value] = Factory(dict)  # the reverse of `position`
    sources: dict[Value, Value] = Factory(dict)  # each slice of a Scan, to the tensor that it is a row of
    states: dict[Value, Value] = Factory(dict)  # each state that the body uses, to the value that carries it
    proceed: Value | None = None  # whether there is another trip


@define(eq=False, repr=False)
class CustomGradient(Frame):
    """A user's gradient, built once. Its `outputs` are those of the `targets`, given the `cotangents`."""

    cotangents: list[Value] = Factory(list)
    targets: list[Value] = Factory(list)


@define(eq=False, repr=False)
class StatisticsUpdate:
    """The update of running statistics by one call of a layer. Copies of the call share it."""

    states: tuple[Value, ...]


@define(eq=False, repr=False)
class Node:
    schema: Schema
    opset: int  # the opset at which it was verified
    inputs: tuple[Value | None, ...]
    attrs: dict[str, Any]
    frame: Frame
    origin: Origin
    branches: tuple[Frame, ...] = ()  # then and else, for an If
    guards: str | None = None  # for a node that is there to fail on bad data: what the failure means
    stops_gradient: bool = False
    body: Body | None = None  # for a Loop, whose inputs are its count and condition, or a Scan
    rule: CustomGradient | None = None
    source: onnx.NodeProto | None = None  # an imported node's name and notes; all of a foreign one
    inline: Callable[[Node], Sequence[Value]] | None = None  # for a call of a local function
    update: StatisticsUpdate | None = None  # which holds only if this node is read
    op: str = field(init=False)
    outputs: list[Value] = field(init=False, factory=list)
    serial: int = field(init=False, factory=next_serial)

    def __attrs_post_init__(self) -> None:
        self.op = self.schema.op

    def moved(self, inputs: tuple[Value | None, ...], frame: Frame) -> Node:
        """The same node on other inputs, with no outputs yet, and without subgraphs or a user's rule."""
        copy = Node(self.schema, self.opset, inputs, self.attrs, frame, self.origin)
        copy.guards, copy.stops_gradient = self.guards, self.stops_gradient
        copy.source, copy.inline = self.source, self.inline
        return copy

    @property
    def frames(self) -> Sequence[Frame]:
        """Its subgraphs, whose outputs line up with its own."""
        return (self.body,) if self.body else self.branches

    @property
    def foreign(self) -> bool:
        """Whether it is written as it came, unverified."""
        return self.source is not None and bool(self.source.op_type)

    @property
    def operands(self) -> list[Value]:
        """The inputs that are present."""
        return [value for value in self.inputs if value is not None]

    @property
    def x(self) -> Value:
        """The first input."""
        return self.operands[0]

    @property
    def y(self) -> Value:
        """The first output."""
        return self.outputs[0]

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def attr(self, name: str) -> Any:
        return self.schema.attribute(self.attrs, name)

    def __repr__(self) -> str:
        return f"{self.op} at {self.origin}"
