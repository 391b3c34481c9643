"""Arrays to and from onnxruntime, whose Python API takes none of the dtypes that NumPy lacks, such as bfloat16."""

import ctypes
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from verify._exports import Array, DType, elem_type, raw_data

_NUMPY_TYPES = frozenset(range(TensorProto.FLOAT, TensorProto.BFLOAT16))


def is_narrow(dtype: DType) -> bool:
    """Whether it is bfloat16, a float of 8 bits or fewer, or an integer of under 8."""
    return dtype.type.__module__ == "ml_dtypes"


def storage_dtype(dtype: DType) -> DType:
    """A dtype of NumPy's own with elements of the same width."""
    return np.dtype(f"u{dtype.itemsize}") if is_narrow(dtype) else dtype


def to_ort_value(array: Array, device: tuple[str, int] = ("cpu", 0)) -> Any:
    """An OrtValue with the array's elements. On the CPU it shares the array's memory."""
    from onnxruntime import OrtValue

    if not is_narrow(array.dtype):
        return OrtValue.ortvalue_from_numpy(np.require(array, requirements=["C", "A"]), *device)
    elements = np.require(raw_data(array).view(storage_dtype(array.dtype)), requirements="A")
    # onnxruntime takes the shape and the address of this view, and reads only the bytes that the packed elements fill.
    view = np.lib.stride_tricks.as_strided(elements, (array.size,), (array.itemsize,)).reshape(array.shape)
    return OrtValue.ortvalue_from_numpy_with_onnx_type(view, elem_type(array.dtype))


def from_ort_value(value: Any) -> Array:
    """The array in an OrtValue on the CPU."""
    if (data_type := value.element_type()) in _NUMPY_TYPES:
        return np.asarray(value.numpy())
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(TensorProto(data_type=data_type, dims=value.shape(), raw_data=data)).copy()
