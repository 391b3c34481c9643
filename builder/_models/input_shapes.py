"""Imports a model with given sizes for its inputs, so that inference knows all that those fix."""

from collections.abc import Sequence
from functools import partial

from builder._ir.declared import InputShapes, pinned_types
from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.value import Value
from builder._models.importing.model import import_model
from builder._passes.constants import fold_small_constants
from verify._exports import ModelOrPath


def import_with_shapes(model: ModelOrPath, input_shapes: InputShapes) -> Graph:
    """The model's graph, with a header that declares the sizes which are now fixed."""
    graph, _ = import_model(model, retype=partial(pinned_types, input_shapes=input_shapes), rewrite=_track_contents)
    header = graph.metadata.header.graph
    for infos, values in ((header.input, graph.inputs), (header.output, graph.metadata.outputs)):
        for info in infos:
            shape = values[info.name]._type.shape if info.name in values else None
            for dim, size in zip(info.type.tensor_type.shape.dim, shape or (), strict=False):
                if isinstance(size, int):
                    dim.dim_value = size
    return graph


def _track_contents(node: Node) -> Sequence[Value]:
    """Gives a small result its elements where inference does not, as for a size that is scaled in floats."""
    if len(node.outputs) != 1 or node.frames or node.y._type.numbers is not None:
        return node.outputs
    arrays = {x: x._type.array if x._array is None else x._array for x in node.operands}
    constants: dict[Value | None, Value] = {x: x._graph.constant(a) for x, a in arrays.items() if a is not None}
    if len(constants) == len(arrays):
        twin = node.moved(tuple(map(constants.get, node.inputs)), node.frame)
        twin.outputs = node.outputs
        if folded := fold_small_constants(twin):
            node.y._type = folded[0]._type
    return node.outputs
