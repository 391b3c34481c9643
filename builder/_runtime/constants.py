"""Hands a model's larger constants to onnxruntime without a copy in the model's protobuf.

onnxruntime would copy an initializer into each session, and fold what is computed from it, such as the floats of a
quantized weight. So the largest constants are fed at each run, as the weights are, and all sessions share them.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import onnx

from builder._ir.value import Value
from builder._onnx.header import all_nodes
from builder._onnx.writer import Writer, embed, placeholder
from builder._runtime.ort_values import is_narrow
from verify._exports import Array, is_external, outer_names, raw_data, subgraphs

# In bytes. A compressed weight grows when it is folded, while a small table of floats gains from being prepacked.
_SMALLEST_EXTERNAL, _SMALLEST_FED_FLOATS = 2**13, 2**20


def store_outside(arrays: Mapping[str, Array]) -> Iterator[onnx.TensorProto]:
    """The Store for a session's model, which `bind_constants` completes."""
    inside = {name: a for name, a in arrays.items() if a.nbytes < _SMALLEST_EXTERNAL or a.dtype.kind == "O"}
    embedded = iter(embed(inside))
    for index, (name, array) in enumerate(arrays.items()):
        yield next(embedded) if name in inside else placeholder(name, array, str(index))


def bind_constants(written: Writer, options: Any) -> tuple[dict[str, Value], list[Array]]:
    """Turns each external initializer of the model into an input, or tells `options` where its bytes are.

    Returns the constants to feed by name, and the bytes that must last as long as the session.
    """
    graph, fed, files = written.model.graph, {}, {}
    readers: dict[str, list[onnx.NodeProto]] = {tensor.name: [] for tensor in graph.initializer if is_external(tensor)}
    for node in all_nodes(graph.node) if readers else ():
        for name in readers.keys() & set(node.input):
            readers[name].append(node)
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        if tensor.name not in readers:
            continue
        name, constant = tensor.name, written.stored[tensor.name]
        assert constant._array is not None
        packers = [node for node in readers[name] if _packs_its_weights(node)]
        if _is_worth_feeding(constant._array) and len(packers) < len(readers[name]):
            fed[name] = constant
            # A backward pass reads the weight too. A packed copy would double its memory, to save a part of a step.
            packers = [node for node in packers if node.op_type != "MatMulNBits"]
            graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
            if not packers:
                del graph.initializer[index]
                continue
            tensor.name = f"<constant {index}>"
            for node in packers:
                node.input[:] = [tensor.name if each == name else each for each in node.input]
        # The optimizer may fuse other nodes into an initializer in place, so only packed weights are lent.
        is_lent = packers and all(node.op_type == "MatMulNBits" and node.input[1] == tensor.name for node in packers)
        data = raw_data(constant._array)
        files[tensor.external_data[0].value] = data if is_lent else data.copy()
    if files:
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        buffers = list(files.values())
        options.add_external_initializers_from_files_in_memory(list(files), buffers, [data.size for data in buffers])
    return fed, list(files.values())


def expand_weights_late(written: Writer, fed: Mapping[str, Value]) -> None:
    """If there are narrow weights, moves the nodes that read no data to the front, so that each runs just in time.

    onnxruntime walks back from the outputs, and first runs whichever input of a node was written later. Left where they
    are, these nodes would all run at the start, and the floats of every weight would be in memory at once.
    """
    graph, weights = written.model.graph, {x.name: x for x in written.inputs if x._kind != "input"} | dict(fed)
    if not any(is_narrow(x.dtype) or (name in fed and x.dtype.itemsize < 4) for name, x in weights.items()):
        return
    static = {"", *weights, *(tensor.name for tensor in graph.initializer)}
    first, rest = [], []
    for node in graph.node:
        if static.issuperset(node.input) and all(outer_names(inner) <= static for inner in subgraphs(node)):
            static.update(node.output)
            first.append(node)
        else:
            rest.append(node)
    del graph.node[:]
    graph.node.extend(first + rest)


def _is_worth_feeding(array: Array) -> bool:
    return (array.itemsize < 4 and array.dtype.kind != "b") or array.nbytes >= _SMALLEST_FED_FLOATS


def _packs_its_weights(node: onnx.NodeProto) -> bool:
    """Whether a kernel may need a constant, to lay it out once. MatMulNBits is several times slower without one."""
    return node.domain == "com.microsoft" and node.op_type not in ("GatherBlockQuantized", "DequantizeLinear")
