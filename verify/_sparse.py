"""How a sparse tensor is stored. A fault is given as the end of a sentence."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import SparseTensorProto, TensorProto

from verify._protos import dims_fault
from verify._types import Array


def layout_fault(tensor: SparseTensorProto) -> str | None:
    """Each value has one index into the flattened tensor, or one for each axis."""
    dims, values, indices = list(tensor.dims), list(tensor.values.dims), list(tensor.indices.dims)
    fits = tensor.indices.data_type == TensorProto.INT64 and indices in (values, [*values, len(dims)])
    if values != [0] and not (dims and len(values) == 1 and fits):
        return f"has the dims {dims!s:.80}, but values of shape {values!s:.80} and no int64 index for each"
    return dims_fault(dims)


def index_fault(dims: Sequence[int], indices: Array) -> str | None:
    if ((indices < 0) | (indices >= (math.prod(dims) if indices.ndim == 1 else list(dims)))).any():
        return f"has an index outside its dims {list(dims)!s:.80}"
    if len(np.unique(flat_indices(dims, indices))) < len(indices):
        return "has two values for one element"
    return None


def flat_indices(dims: Sequence[int], indices: Array) -> Array:
    strides = np.array([math.prod(dims[axis + 1 :]) for axis in range(len(dims))], np.int64)
    return indices if indices.ndim == 1 else indices @ strides
