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
    """A scope of nodes (a region, in MLIR): the root, a branch of an If, a loop's body, or a user's gradient rule."""

    parents: tuple[Frame, ...] = ()  # outermost first
    origin: Origin | None = None
    mirrors: Frame | None = None  # the branch that this one is the backward pass of
    owner: Node | None = None  # the If or the loop, once the frame is closed
    outputs: list[Value] = Factory(list)
    slots: dict[Value, Value] = Factory(dict)  # each value made here, to the owner's output that carries it
    views: dict[Value, Value] = Factory(dict)  # each value of `mirrors`, to the value that replaces it here
    assigned: dict[Value, Value] = Factory(dict)  # states, to their latest value in this frame

    @property
    def chain(self) -> tuple[Frame, ...]:
        return (*self.parents, self)

    def mirrored(self) -> Iterator[Frame]:
        """The chain of `mirrors`, nearest first. It is longer than one for a gradient of a gradient."""
        frame = self.mirrors
        while frame:
            yield frame
            frame = frame.mirrors

    def sees(self, other: Frame) -> bool:
        """Whether the values of `other` are in scope here: it is this frame, or encloses it."""
        depth = len(other.parents)
        return other is self or (depth < len(self.parents) and self.parents[depth] is other)


@define(eq=False, repr=False)
class Body(Frame):
    """The body of a Loop or a Scan. Each of `outputs` is the next value of a carried one, or else is stacked."""

    index: Value = field(init=False)  # the iteration, from 0
    initial: dict[Value, Value] = Factory(dict)  # each carried value, to what it is in the first iteration
    position: dict[Value, int] = Factory(dict)  # each carried value, to the index of its next value in `outputs`
    carried_at: dict[int, Value] = Factory(dict)  # the reverse of `position`
    sources: dict[Value, Value] = Factory(dict)  # each slice of a Scan, to the tensor that it is a row of
    states: dict[Value, Value] = Factory(dict)  # each state that the body uses, to the value that carries it
    proceed: Value | None = None  # whether there is another iteration
    reverse: bool = False  # whether a Scan reads and stacks its rows last to first. Only tuned steps have one.


@define(eq=False, repr=False)
class Row(Frame):
    """A function under vmap, built for one row. No node owns it: its nodes are rewritten for all rows."""

    index: Value = field(init=False)  # the row, from 0


@define(eq=False, repr=False)
class CustomGradient(Frame):
    """A user's gradient rule, traced once. Its `outputs` are the gradients of the `targets`, given the `cotangents`."""

    cotangents: list[Value] = Factory(list)
    targets: list[Value] = Factory(list)


@define(eq=False, repr=False)
class StatisticsUpdate:
    """The update of running statistics by one call of a layer. Copies of the call share it."""

    states: tuple[Value, ...]


@define(eq=False, repr=False)
class Node:
    """One application of an op, with attributes as Python values."""

    schema: Schema
    opset: int  # the opset at which it was verified
    inputs: tuple[Value | None, ...]
    attrs: dict[str, Any]
    frame: Frame
    origin: Origin
    branches: tuple[Frame, ...] = ()  # then and else, for an If
    failure_message: str | None = None  # what to tell the user if this node fails on bad data
    stops_gradient: bool = False
    body: Body | None = None  # for a Loop, whose inputs are its count and condition, or a Scan
    custom_gradient: CustomGradient | None = None  # a user's gradient rule, in place of the op's own
    source: onnx.NodeProto | None = None  # an imported node's name and doc string, or a whole foreign node
    inline: Callable[[Node], Sequence[Value]] | None = None  # for a call of a local function: emits its body
    update: StatisticsUpdate | None = None  # takes effect only if this node's result is read
    op: str = field(init=False)
    outputs: list[Value] = field(init=False, factory=list)
    serial: int = field(init=False, factory=next_serial)

    def __attrs_post_init__(self) -> None:
        self.op = self.schema.op

    def moved(self, inputs: tuple[Value | None, ...], frame: Frame) -> Node:
        """The same node on other inputs, with no outputs yet, and without subgraphs or a custom gradient."""
        copy = Node(self.schema, self.opset, inputs, self.attrs, frame, self.origin)
        copy.failure_message, copy.stops_gradient = self.failure_message, self.stops_gradient
        copy.source, copy.inline = self.source, self.inline
        return copy

    @property
    def frames(self) -> Sequence[Frame]:
        """The node's subgraphs. Their outputs line up with the node's."""
        return (self.body,) if self.body else self.branches

    @property
    def foreign(self) -> bool:
        """Whether the node is exported exactly as it was imported, unverified. See foreign.py."""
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
        """The attribute as given, else its default, else None."""
        return self.schema.attribute(self.attrs, name)

    def __repr__(self) -> str:
        return f"{self.op} at {self.origin}"
