"""Walks over protobuf messages, and how a tensor's elements are stored in them."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

MAX_AXES = 64  # as in NumPy


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """`nodes`, and those of their subgraphs at any depth."""
    pending = [nodes]
    while pending:
        for node in pending.pop():
            yield node
            pending += (graph.node for graph in subgraphs(node))


def stored_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every initializer and tensor attribute."""
    nodes = list(nested_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)]))
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    attributes += (attribute for function in model.functions for attribute in function.attribute_proto)
    yield from (tensor for graph in graphs for tensor in graph.initializer)
    yield from (tensor for attribute in attributes for tensor in (attribute.t, *attribute.tensors))
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    sparse += (attribute.sparse_tensor for attribute in attributes if attribute.HasField("sparse_tensor"))
    sparse += (tensor for attribute in attributes for tensor in attribute.sparse_tensors)
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def as_text(name: str | bytes) -> str:
    """A name as one printable line. protobuf gives bytes for a string that is not UTF-8."""
    text = name.decode(errors="backslashreplace") if isinstance(name, bytes) else name
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def is_size_name(name: str) -> bool:
    """Whether a `dim_param` names a size. Exporters also write "?", "None" and "-1", for unrelated sizes."""
    return name == as_text(name) and name[:1].isidentifier() and name != "None"


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


@cache
def element_bits(data_type: int) -> int:
    """The bits that one element takes in raw data, where those of under a byte are packed."""
    packed = re.fullmatch(r"(?:U?INT|FLOAT)([246])(?:E.*)?", TensorProto.DataType.Name(data_type))
    return int(packed[1]) if packed else 8 * helper.tensor_dtype_to_np_dtype(data_type).itemsize


def dims_fault(dims: Sequence[int]) -> str | None:
    if len(dims) > MAX_AXES or any(size < 0 for size in dims) or math.prod(filter(None, dims)) >= 2**59:
        return f"has the dims {list(dims)!s:.80}, which no array can have"
    return None


def storage_fault(tensor: TensorProto) -> str | None:
    """What is wrong with a tensor's dtype, dims or amount of data, as the end of a sentence."""
    if tensor.data_type not in helper.get_all_tensor_dtypes():
        return f"has the data_type {tensor.data_type}, which is no dtype of ONNX"
    dims = list(tensor.dims)
    if fault := dims_fault(dims):
        return fault
    count, bits = math.prod(dims), element_bits(tensor.data_type)
    size = -(-count * bits // 8)
    if tensor.data_type == TensorProto.STRING and (is_external(tensor) or tensor.HasField("raw_data")):
        return "holds strings outside string_data"
    if is_external(tensor):
        length = next((entry.value for entry in tensor.external_data if entry.key == "length"), "")
        fits = length in ("", "0", str(size))  # onnxruntime reads 0 as absent
        return None if fits else f"has the length {length!r:.40}, but its dims {dims} need {size} bytes"
    if tensor.HasField("raw_data"):
        held, needed, unit = len(tensor.raw_data), size, "bytes"
    else:
        held, unit = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))), "entries"
        is_complex = tensor.data_type in (TensorProto.COMPLEX64, TensorProto.COMPLEX128)
        needed = size if bits in (2, 4) else count * (2 if is_complex else 1)
    return None if held == needed else f"holds {held} {unit}, but its dims {dims} need {needed}"
