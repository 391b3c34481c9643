"""Keeps initializers from being read across subgraphs, on providers with memory of their own.

onnxruntime stores an initializer on the device of its first reader. If that is in a subgraph and another reader is
outside it, or the reverse, the other one takes the address for one in its own memory, and silently reads garbage.
"""

from itertools import count

import onnx

from builder._ir.value import Value
from builder._onnx.header import all_nodes
from builder._onnx.writer import Writer
from verify._exports import is_external, subgraphs


def has_subgraphs(model: onnx.ModelProto) -> bool:
    return any(True for node in model.graph.node for _ in subgraphs(node))


def localize_constants(written: Writer) -> dict[str, Value]:
    """Copies the small initializers into the subgraphs that read them. Returns the large ones, which become inputs."""
    main, serial, fed = written.model.graph, count(), {}
    outer = {tensor.name: tensor for tensor in main.initializer}
    for inner in [graph for node in all_nodes(main.node) for graph in subgraphs(node)]:
        copies: dict[str, str] = {}
        for node in inner.node:
            for index, name in enumerate(node.input):
                if name in outer and is_external(outer[name]):
                    fed[name] = written.stored[name]
                elif name in outer:
                    if name not in copies:
                        copy = inner.initializer.add()
                        copy.CopyFrom(outer[name])
                        copy.name = copies[name] = f"<copy {next(serial)}>"
                    node.input[index] = copies[name]
    for index in reversed(range(len(main.initializer))):
        if (tensor := main.initializer[index]).name in fed:
            main.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del main.initializer[index]
    return fed
