"""The types of a foreign node's outputs: from its decomposition, from onnx's inference, or as the file declares."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import onnx
from onnx import checker, defs, helper, shape_inference

from builder._ir.foreign import UNKNOWN, UNTYPED
from builder._ir.node import Node
from builder._ops.contrib.registry import contrib_op
from builder._ops.versions import Unsupported
from verify._exports import Symbolic, Type, type_from_proto, type_to_proto


def output_types(node: Node, imports: Iterable[onnx.OperatorSetIdProto]) -> Sequence[Type]:
    """The best types for the outputs of `node`, which have their declared types so far."""
    declared, graph = [y._type for y in node.outputs], node.y._graph
    if entry := contrib_op(node):
        with suppress(Unsupported), graph.unlisted():
            return [
                new._type if y.name else UNTYPED for y, new in zip(node.outputs, entry.decompose(node), strict=True)
            ]
        like = None if entry.typed_by is None else node.input(entry.typed_by)
        if like is not None and node.y.dtype is UNKNOWN:
            declared[0] = Type(like.dtype, None)
    inferred = _inferred(node, imports)
    return [_better(inferred.get(index), type_) for index, type_ in enumerate(declared)]


def _better(inferred: Type | None, declared: Type) -> Type:
    return declared if inferred is None or (inferred.shape is None and declared.dtype is not UNKNOWN) else inferred


def _inferred(node: Node, imports: Iterable[onnx.OperatorSetIdProto]) -> dict[int, Type | None]:
    """What onnx infers for the outputs of an op of ai.onnx.ml."""
    assert node.source
    op, domain = node.source.op_type, node.source.domain
    if domain != defs.ONNX_ML_DOMAIN or any(x.dtype is UNKNOWN for x in node.operands):
        return {}
    opsets = [entry for entry in imports if entry.domain == domain]
    if not (opsets and op.isascii() and defs.has(op, opsets[0].version, domain)):
        return {}
    names: dict[Symbolic, str] = {}
    types = {
        f"x{index}": type_to_proto(x._type, lambda size: names.setdefault(size, f"size{len(names)}"))
        for index, x in enumerate(node.operands)
    }
    proto = helper.make_node(op, list(types), [f"y{y._index}" for y in node.outputs], domain=domain)
    proto.attribute.extend(node.source.attribute)
    try:
        schema = defs.get_schema(op, opsets[0].version, domain)
        found = shape_inference.infer_node_outputs(schema, proto, types, opset_imports=opsets)
    except (shape_inference.InferenceError, checker.ValidationError, ValueError, RuntimeError):
        return {}  # onnxruntime may run it all the same
    sizes = {name: size for size, name in names.items()}
    return {index: type_from_proto(found[name], sizes) for index, name in enumerate(proto.output) if name in found}
