"""All that `builder` may use of this package beyond its public names. It is not for users."""

from verify import _patterns as patterns
from verify._attributes import suggestion
from verify._cache import CachingVerifier
from verify._catalogue import RULES
from verify._files import BINARY_START, DECODE_ERRORS, ModelFile, ModelOrPath, decode, format_of, map_of, read_model
from verify._findings import report
from verify._model.declared import ir_version_with
from verify._model.order import outer_names
from verify._model.providers import CPU, NO_ADAPTER, WEBGPU, require_kernels, require_provider
from verify._node import verify_node
from verify._packed import raw_data
from verify._patterns import CALL, SENSITIVE, magnified_tails
from verify._protos import as_text, element_bits, is_external, is_size_name, nested_nodes, stored_tensors, subgraphs
from verify._rules.pool import DROPS_LAST_WINDOW
from verify._rules.settings import FLAGGED
from verify._rules.window import PLAIN_CONVS, POOLS
from verify._schemas import NEWEST_OPSET, Port, Schema, attribute_to_proto, find_schema, ir_version, op_names
from verify._sizes import (
    Shape,
    Size,
    Symbolic,
    differ,
    exact_quotient,
    named,
    product,
    shapes_differ,
    unknown,
    unknowns,
    unknowns_in,
)
from verify._types import (
    BOOL,
    FLOAT32,
    INT64,
    MAX_CONTENTS,
    Array,
    DType,
    Type,
    at_least_float32,
    dtype_name,
    elem_type,
    is_float,
    tensor_dtypes,
    type_from_proto,
    type_to_proto,
)
from verify._window import Window, read_windows

__all__ = [
    "BINARY_START",
    "BOOL",
    "CALL",
    "CPU",
    "DECODE_ERRORS",
    "DROPS_LAST_WINDOW",
    "FLAGGED",
    "FLOAT32",
    "INT64",
    "MAX_CONTENTS",
    "NEWEST_OPSET",
    "NO_ADAPTER",
    "PLAIN_CONVS",
    "POOLS",
    "RULES",
    "SENSITIVE",
    "WEBGPU",
    "Array",
    "CachingVerifier",
    "DType",
    "ModelFile",
    "ModelOrPath",
    "Port",
    "Schema",
    "Shape",
    "Size",
    "Symbolic",
    "Type",
    "Window",
    "as_text",
    "at_least_float32",
    "attribute_to_proto",
    "decode",
    "differ",
    "dtype_name",
    "elem_type",
    "element_bits",
    "exact_quotient",
    "find_schema",
    "format_of",
    "ir_version",
    "ir_version_with",
    "is_external",
    "is_float",
    "is_size_name",
    "magnified_tails",
    "map_of",
    "named",
    "nested_nodes",
    "op_names",
    "outer_names",
    "patterns",
    "product",
    "raw_data",
    "read_model",
    "read_windows",
    "report",
    "require_kernels",
    "require_provider",
    "shapes_differ",
    "stored_tensors",
    "subgraphs",
    "suggestion",
    "tensor_dtypes",
    "type_from_proto",
    "type_to_proto",
    "unknown",
    "unknowns",
    "unknowns_in",
    "verify_node",
]
