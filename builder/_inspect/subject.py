"""Finds the graph to summarize or draw, from a model, a builder, a trainer or values."""

import os
from collections.abc import Mapping, Sequence
from itertools import groupby

import onnx
from attrs import frozen

from builder._api.builder import Builder
from builder._ir.array import core
from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.outputs import read_named
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._passes.driver import run_pass
from builder._passes.fold import inline_call
from builder._runtime.folding import folding
from builder._train.trainer import Trainer
from builder._util.errors import BuildError
from verify._exports import ModelOrPath

Inspectable = ModelOrPath | Builder | Trainer | Value | Sequence[Value] | Mapping[str, Value]
_MAX_OPS = 3


@frozen(eq=False)
class Subject:
    """A private copy of a graph. The `outputs` that have no entry in `names` are the next state of a training step."""

    source: Graph  # the builder's, with all of its inputs
    graph: Graph
    names: list[str]
    outputs: list[Value]
    live: Live


def subject_of(given: Inspectable) -> Subject:
    if isinstance(given, Trainer):
        step = given._step
        outputs = step.portable([step.loss, *step.metrics.values(), *step.after.values()])
        source, graph, names = given._graph, outputs[0]._graph, ["loss", *step.metrics]
    else:
        names, values = _read(given)
        source = graph = core.graph_of(*values)
        outputs = list(read_named(graph, {str(index): y for index, y in enumerate(values)}, "outputs").values())
    copy = run_pass(graph, outputs, [inline_call, *folding(graph, training=False)])
    return Subject(source, copy.graph, names, copy.outputs, Live(copy.outputs))


def _read(given: object) -> tuple[list[str], list[Value]]:
    if isinstance(given, onnx.ModelProto | str | os.PathLike):
        given = Builder.from_onnx(given)
    if isinstance(given, Builder):
        if not given.outputs:
            raise BuildError("There are no imported outputs here. Pass the values to look at, or a model with outputs.")
        given = given.outputs
    listed = given.values() if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else [given]
    values = [value for value in listed if isinstance(value, Value)]
    if not values or len(values) < len(listed):
        raise BuildError(f"Cannot look into {given!r:.80}. Pass a model, a path, a Trainer, or one or more values.")
    return list(map(str, given)) if isinstance(given, Mapping) else [y.name for y in values], values


def layers_of(nodes: Sequence[Node], *, whole_backward: bool = False) -> list[list[Node]]:
    """Groups consecutive nodes by their layer or, outside layers, by their line.

    The update is one group, and each If or loop is a group of its own.
    """

    def key(node: Node) -> object:
        origin = node.origin
        if origin.phase == "update" or (origin.phase == "backward" and whole_backward):
            return origin.phase
        return node if node.frames else (origin.phase, origin.layer or (origin.file, origin.line))

    return [list(run) for _, run in groupby((node for node in nodes if node.op != "Identity"), key)]


def name_of(layer: Sequence[Node]) -> str:
    origin = layer[0].origin
    return origin.layer or (str(origin) if origin.line else layer[-1].y.name)


def ops_of(layer: Sequence[Node]) -> str:
    ops = list(dict.fromkeys(node.op for node in layer))
    return ", ".join(ops[:_MAX_OPS] + ["..."] * (len(ops) > _MAX_OPS))


def result_of(layer: Sequence[Node]) -> Value:
    """The main output of a layer: the one of highest rank, since running statistics and sizes have a lower one."""
    read = {x for node in layer for x in node.operands}
    ends = [node.y for node in reversed(layer) if node.y not in read]
    return max(ends, key=lambda y: len(y._type.shape or ()))
