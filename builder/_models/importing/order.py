"""Sorts nodes topologically. onnxruntime takes any order, and its float16 converter appends its Casts at the end."""

from graphlib import TopologicalSorter

import onnx

from verify._exports import outer_names, subgraphs


def sorted_copy(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of the model with its nodes sorted. The model must have no cycle."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    _sort(copy.graph)
    for function in copy.functions:
        _sort(function)
    return copy


def _sort(graph: onnx.GraphProto | onnx.FunctionProto) -> None:
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for index, node in enumerate(graph.node):
        reads = [*node.input]
        for inner in subgraphs(node):
            _sort(inner)
            reads += outer_names(inner)
        sorter.add(index, *sorted(makers[name] for name in reads if name in makers))
    nodes = [graph.node[index] for index in sorter.static_order()]
    del graph.node[:]
    graph.node.extend(nodes)
