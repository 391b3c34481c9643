"""onnx's full check of a model, in time that is linear in its size."""

import onnx

from builder._ops import traits
from verify._exports import outer_names

_PIECE = 100  # nodes


def full_check(model: onnx.ModelProto) -> None:
    """Raises what `onnx.checker.check_model(model, full_check=True)` does.

    onnx's inference copies the types of all outer values for each subgraph, so a graph with many is inferred in pieces.
    """
    graph = model.graph
    is_whole = sum(node.op_type in traits.CONTROL_FLOW for node in graph.node) <= _PIECE
    onnx.checker.check_model(model, full_check=is_whole)
    if is_whole:
        return
    types = {info.name: info for info in (*graph.input, *graph.value_info, *graph.output)}
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for start in range(0, len(graph.node), _PIECE):
        piece = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
        part = piece.graph
        part.node.extend(graph.node[start : start + _PIECE])
        read = outer_names(part)
        part.initializer.extend(tensors[name] for name in read if name in tensors)
        part.input.extend(types[name] for name in read if name in types)
        part.value_info.extend(types[name] for node in part.node for name in node.output if name in types)
        inferred = onnx.shape_inference.infer_shapes(piece, check_type=True, strict_mode=True)
        types |= {info.name: info for info in inferred.graph.value_info}
