"""Imports a model with given sizes for its inputs, so that inference knows all that those fix."""

from functools import partial

from builder._ir.declared import InputShapes, pinned_types
from builder._ir.graph import Graph
from builder._models.importing.model import import_model
from verify._exports import ModelOrPath


def import_with_shapes(model: ModelOrPath, input_shapes: InputShapes) -> Graph:
    """The model's graph, with a header that declares the sizes which are now fixed."""
    graph, _ = import_model(model, retype=partial(pinned_types, input_shapes=input_shapes))
    header = graph.metadata.header.graph
    for infos, values in ((header.input, graph.inputs), (header.output, graph.metadata.outputs)):
        for info in infos:
            shape = values[info.name]._type.shape if info.name in values else None
            for dim, size in zip(info.type.tensor_type.shape.dim, shape or (), strict=False):
                if isinstance(size, int):
                    dim.dim_value = size
    return graph
