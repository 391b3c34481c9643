"""Tensors whose elements take under a byte. NumPy gives each a whole one, so large ones stay as the file packs them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from verify._protos import element_bits
from verify._types import Array, DType, elem_type


class PackedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A read-only array over the packed bytes `base`. Whatever reads its elements unpacks a temporary copy."""

    def __init__(self, base: Array, dtype: DType, shape: tuple[int, ...]) -> None:
        self.base, self.dtype, self.shape = base, dtype, shape
        self.size, self.ndim, self.nbytes, self.itemsize = math.prod(shape), len(shape), base.nbytes, dtype.itemsize

    def copy(self) -> PackedArray:
        return PackedArray(self.base.copy(), self.dtype, self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        tensor = TensorProto(data_type=elem_type(self.dtype), dims=self.shape, raw_data=self.base.tobytes())
        return np.asarray(numpy_helper.to_array(tensor), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*(np.asarray(x) if isinstance(x, PackedArray) else x for x in inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # NumPy's protocols would take the address of the temporary copy
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __iter__(self) -> Any:
        return iter(np.asarray(self))

    def __len__(self) -> int:
        return self.shape[0]


def raw_data(array: Array | PackedArray) -> Array:
    """The bytes of a numeric array as ONNX stores them. They are a view of it, if it lies in memory that way."""
    if isinstance(array, PackedArray):
        return array.base
    if element_bits(elem_type(array.dtype)) < 8:
        return np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
