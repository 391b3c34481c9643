"""Infers the types of a subject again, with given sizes for its inputs."""

from collections.abc import Mapping, Sequence

from attrs import evolve

from builder._inspect.subject import Subject
from builder._ir.branches import merge
from builder._ir.declared import InputShapes, pinned_types, substituted
from builder._ir.loops import trip_count
from builder._ir.node import Body, Frame, Node
from builder._ir.value import Value
from builder._ops.contrib.expansion import expansion
from builder._runtime.feeds import by_name
from verify import VerifyError
from verify._exports import (
    Size,
    Symbolic,
    Type,
    unknown,
    unknowns,
    verify_node,
)


def pin(subject: Subject, input_shapes: InputShapes) -> None:
    """Verifies each node again, and replaces the types of the subject's values."""
    inputs, pinning = subject.source.inputs, _Pinning(subject)
    named = by_name(input_shapes, inputs) if isinstance(input_shapes, Mapping) else input_shapes
    types = pinned_types({name: value._type for name, value in inputs.items()}, named)
    for name, type_ in types.items():
        pinning.learn(inputs[name]._type, type_)
    for leaf in subject.live.leaves:
        if leaf._kind == "input":
            leaf._type = pinning.resolved(types.get(leaf.name, leaf._type))
    pinning.visit(subject.graph.root)


def known_branch(node: Node, condition: Value) -> Frame | None:
    """The branch of an If that is sure to be taken."""
    numbers = condition._type.numbers
    return node.branches[not numbers[0]] if numbers else None


class _Pinning:
    """Replaces symbolic sizes by numbers. A symbol such as `floor(H/2)` gets its number at the node that made it."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._numbers: dict[Size, int] = {}
        self._uncertain: set[Frame] = set()  # branches that may not be taken

    def resolved(self, type_: Type) -> Type:
        contents = type_.contents and tuple(self._size(x) if isinstance(x, Symbolic) else x for x in type_.contents)
        sizes = map(self._size, type_.shape or ())
        shape = type_.shape and tuple(unknown() if isinstance(size, int) and size < 0 else size for size in sizes)
        return evolve(type_, shape=shape, contents=contents)

    def visit(self, frame: Frame) -> None:
        live = self._subject.live
        for node in live.nodes_in(frame):
            if node.body:
                types = self._of_loop(node, node.body)
            else:
                types = self._of_if(node) if node.branches else self._of_op(node)
            for y, type_ in zip(node.outputs, types, strict=True):
                self.learn(y._type, type_)
                y._type = self.resolved(_refined(y._type, type_))

    def _of_op(self, node: Node) -> Sequence[Type]:
        if node.foreign and (expanded := expansion(node)):
            return [new._type if y.name else y._type for y, new in zip(node.outputs, expanded[0], strict=True)]
        if node.foreign or (node.op == "Identity" and node.x._node and node.x._node.branches):
            return [y._type for y in node.outputs]  # the view of a slot has the sizes of its own branch
        if node.op == "NonZero" and node.x._type.numbers and node.x.ndim == 1:  # as where a gradient finds a broadcast
            return [Type(node.y.dtype, (1, sum(map(bool, node.x._type.numbers))))]
        inputs = [None if x is None else x._type for x in node.inputs]
        try:
            return verify_node(node.op, node.opset, inputs, node.attrs, len(node.outputs), node.op)[1]
        except VerifyError as error:
            if not self._uncertain.isdisjoint(node.frame.chain):  # the branch may be meant for other sizes
                for y in node.outputs:
                    y._type = Type(y.dtype, y._type.shape and unknowns(y.ndim), containers=y._type.containers)
                return [y._type for y in node.outputs]
            with self._subject.graph.deriving(node.origin):
                raise self._subject.graph.refusal(node.op, error.findings, node.opset) from None

    def _of_if(self, node: Node) -> Sequence[Type]:
        taken = known_branch(node, node.x)
        self._uncertain.update(() if taken else node.branches)
        for branch in [taken] if taken else node.branches:
            self.visit(branch)
        if taken:
            return [y._type for y in taken.outputs]
        then, otherwise = node.branches
        return [merge(a._type, b._type) for a, b in zip(then.outputs, otherwise.outputs, strict=True)]

    def _of_loop(self, node: Node, body: Body) -> Sequence[Type]:
        for formal in (*body.initial, *body.sources):
            formal._type = self.resolved(formal._type)
        self.visit(body)
        iterations = trip_count(body, node.inputs)

        def stack(y: Value) -> Type:
            row = body.outputs[y._index]._type
            return Type(y.dtype, None if row.shape is None else (iterations, *row.shape))

        return [y._type if y._index in body.carried_at else stack(y) for y in node.outputs]

    def learn(self, old: Type, new: Type) -> None:
        for before, after in ((old.shape, new.shape), (old.contents, new.contents)):
            if before and after and len(before) == len(after):
                for symbol, number in zip(before, after, strict=True):
                    if isinstance(symbol, Symbolic) and isinstance(number, int):
                        self._numbers.setdefault(symbol, number)

    def _size(self, size: Size) -> Size:
        return substituted(size, self._numbers)


def _refined(old: Type, new: Type) -> Type:
    """Adds new contents to the old type, which has the symbols of later nodes and what we knew beyond inference."""
    if old.shape is None:
        return new
    return evolve(old, contents=new.contents if new.numbers or old.contents is None else old.contents)
