"""Runs a graph on onnxruntime one node at a time, and frees each result after its last reader."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from attrs import evolve

from builder._ir.foreign import UNKNOWN
from builder._ir.graph import Graph
from builder._ir.node import Body, Frame, Node
from builder._ir.value import Value
from builder._ir.walk import Live, passed_to
from builder._runtime.non_finite.causes import Run, Traced, Tracer, stack
from builder._runtime.session import Session
from verify._exports import Array, Type


class Replay:
    """Computes `target` with the causes of its NaNs and infinities. `array_of` gives feeds and weights by name."""

    def __init__(self, target: Value, array_of: Callable[[str], Array]) -> None:
        self._target, self._array_of = target, array_of
        self._live, self._tracer = Live([target]), Tracer()
        self._held: dict[Value, Traced] = {}
        self._kernels: dict[Node, Run] = {}  # of the nodes in the loops that are running
        self._iterations: list[int] = []
        self._expiring = _expiring(self._live, target)

    def run(self) -> Traced:
        return self._frame(self._target._graph.root, [self._target])[0]

    def _get(self, value: Value) -> Traced:
        if value not in self._held:
            data = self._array_of(value.name) if value._array is None else value._array
            self._held[value] = self._tracer.leaf(value, data)
        return self._held[value]

    def _frame(self, frame: Frame, outputs: Sequence[Value]) -> list[Traced]:
        for node in self._live.nodes_in(frame):
            self._node(node)
            for value in self._expiring.get(node, ()):
                del self._held[value]
        results = list(map(self._get, outputs))
        for value in outputs:
            if value._node and value._frame is frame:
                self._held.pop(value, None)
        return results

    def _node(self, node: Node) -> None:
        outputs = self._live.outputs_of(node)
        if node.branches:
            taken = node.branches[not self._get(node.x).data.item()]
            results = self._frame(taken, [taken.outputs[y._index] for y in outputs])
        elif node.body:
            results = self._loop(node, node.body, outputs)
        elif node.op == "Identity":
            results = [self._get(node.x)]
        else:
            outputs, operands = [y for y in outputs if y.name], list(map(self._get, node.operands))
            run = self._kernels.get(node) or _kernel(node, operands)
            if self._iterations:
                self._kernels[node] = run
            results = self._tracer.outputs(node, operands, run, self._iterations[-1] if self._iterations else None)
        self._held.update((y, result) for y, result in zip(outputs, results, strict=True) if y in self._live.values)

    def _loop(self, node: Node, body: Body, outputs: Sequence[Value]) -> list[Traced]:
        carried = {y: body.carried_at[y._index] for y in outputs if y._index in body.carried_at}
        self._held.update({x: self._get(body.initial[x]) for x in carried.values()})
        rows: dict[Value, list[Traced]] = {y: [] for y in outputs if y not in carried}
        needed = [*(body.outputs[y._index] for y in outputs), *([] if body.proceed is None else [body.proceed])]
        for index in self._indices(node, body):
            self._held[body.index] = Traced(np.array(index, np.int64))
            self._held.update({row: self._get(source).row(index) for row, source in body.sources.items()})
            self._iterations.append(index)
            results = self._frame(body, needed)
            self._iterations.pop()
            for y, result in zip(outputs, results, strict=False):
                if y in carried:
                    self._held[carried[y]] = result
                else:
                    rows[y].append(result)
            if body.proceed is not None and not results[-1].data.item():
                break
        if not self._iterations:
            self._kernels.clear()
        return [self._held.pop(carried[y]) if y in carried else _stacked(rows.pop(y), y) for y in outputs]

    def _indices(self, node: Node, body: Body) -> Iterator[int]:
        if body.sources:
            return iter(range(len(self._get(node.x).data)))
        count, condition = (None if x is None else self._get(x).data.item() for x in (node.input(0), node.input(1)))
        return itertools.islice(itertools.count(), 0 if condition is False else count and max(count, 0))


def _stacked(rows: Sequence[Traced], y: Value) -> Traced:
    sizes = [size if isinstance(size, int) else 0 for size in (y._type.shape or ())[1:]]
    return stack(rows) if rows else Traced(np.zeros((0, *sizes), y.dtype))


def _expiring(live: Live, target: Value) -> dict[Node, list[Value]]:
    """For each node, the results of its frame that no later node reads."""
    last: dict[Value, Node] = {}
    kept = {target}  # the outputs of frames
    for node in live.nodes:
        reads = [*node.operands, *(y for y in node.outputs if y in live.values)]  # a loop's may have no other reader
        for y in live.outputs_of(node) if node.frames else ():
            reads += passed_to(y)
        if body := node.body:
            reads += [first for x, first in body.initial.items() if x in live.values]
            reads += [] if body.proceed is None else [body.proceed]
        for value in reads:
            reader: Node | None = node
            while reader and reader.frame is not value._frame:
                reader = reader.frame.owner
            if reader is None:
                kept.add(value)
            elif value._node and (value not in last or last[value].serial < reader.serial):
                last[value] = reader
    expiring = defaultdict(list)
    for value, node in last.items():
        if value not in kept:
            expiring[node].append(value)
    return expiring


class _Kernel(Session):
    """A session for one node. It has no arena, which would outlive it in each result."""

    def _open(self, written: Any, options: Any, *others: Any) -> None:
        options.enable_cpu_mem_arena = False
        super()._open(written, options, *others)


def _kernel(node: Node, operands: Sequence[Traced]) -> Run:
    source = node.y._graph
    graph = Graph(source.opset, source.seed)
    graph.metadata.header, graph.verifier = source.metadata.header, source.verifier
    copies = []
    for index, (x, traced) in enumerate(zip(node.operands, operands, strict=True)):
        if x._array is not None and not traced.causes:  # some rewrites need to see a constant
            copies.append(graph.constant(x._array))
        else:
            type_ = Type(traced.data.dtype, None) if x.dtype is UNKNOWN else x._type
            type_ = evolve(type_, contents=None) if x._array is not None else type_
            copies.append(Value(graph, f"<input {index}>", type_, "input", origin=x._origin))
    remaining = iter(copies)
    copy = node.moved(tuple(None if x is None else next(remaining) for x in node.inputs), graph.root)
    results = graph.add(copy, [y._type for y in node.outputs], [y.name for y in node.outputs])
    session = _Kernel(graph, [y for y in results if y.name], threads=1)
    fed = {x.name for x in session.inputs}
    return lambda arrays: session.run({x.name: data for x, data in zip(copies, arrays, strict=True) if x.name in fed})
