"""What is known about a value before it is computed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np
import onnx
from attrs import frozen
from numpy.typing import NDArray
from onnx import helper

from verify._sizes import Shape, Size, Symbolic, unknown

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL, INT64, FLOAT32 = np.dtype("bool"), np.dtype("int64"), np.dtype("float32")
ELEM_TYPES = frozenset(helper.get_all_tensor_dtypes())
MAX_CONTENTS = 1024


@frozen(slots=False)
class Type:
    """A dtype and a shape, which is None if even the rank is unknown.

    `contents` holds the elements of a scalar, a short vector or a small tensor of ints: numbers, symbolic
    sizes, or None for an unknown one. `containers` is empty for a tensor, and ("optional", "seq") for an
    optional sequence of such tensors.
    """

    dtype: DType
    shape: Shape | None
    contents: tuple[Any, ...] | None = None
    containers: tuple[str, ...] = ()

    @classmethod
    def of(cls, array: Array) -> Type:
        tracked = array.size <= MAX_CONTENTS and array.dtype.kind in ("biuf" if array.ndim <= 1 else "i")
        return cls(array.dtype, array.shape, tuple(array.ravel().tolist()) if tracked else None)

    @property
    def numbers(self) -> tuple[Any, ...] | None:
        """The contents, if all of them are plain numbers."""
        if self.contents is None or any(x is None or isinstance(x, Symbolic) for x in self.contents):
            return None
        return self.contents

    @property
    def array(self) -> Array | None:
        numbers = self.numbers
        if numbers is None:
            return None
        sizes = [size if isinstance(size, int) else -1 for size in ((-1,) if self.shape is None else self.shape)]
        return np.array(numbers, self.dtype).reshape(sizes)

    @cached_property
    def cache_key(self) -> str:
        """An exact key for the type. Unlike ==, it tells 0.0 from -0.0, and sees what is known of a symbolic size."""
        return repr((self.dtype.type.__name__, _sizes_key(self.shape), _sizes_key(self.contents), self.containers))

    @property
    def kind(self) -> str:
        """The type as schemas spell it, such as `seq(tensor(float))`."""
        kind = _tensor_kind(self.dtype)
        return self._contained(kind) if self.containers else kind

    @property
    def label(self) -> str:
        """The type as users spell it, such as `float32`."""
        return self._contained(dtype_name(self.dtype))

    def __str__(self) -> str:
        return f"{self.label} {'of unknown rank' if self.shape is None else list(self.shape)}"

    def _contained(self, text: str) -> str:
        for container in reversed(self.containers):
            text = f"{container}({text})"
        return text


def _sizes_key(items: Collection[Any] | None) -> object:
    return items and [(x.terms, _sizes_key(x.broadcast_of)) if isinstance(x, Symbolic) else x for x in items]


def dtype_name(dtype: DType) -> str:
    return "string" if dtype.kind == "O" else dtype.name


def is_float(dtype: DType) -> bool:
    return "float" in _tensor_kind(dtype) or dtype.kind == "f"


def at_least_float32(dtype: DType) -> DType:
    return FLOAT32 if dtype.itemsize < 4 else dtype


@cache
def elem_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


@cache
def tensor_dtypes() -> dict[str, DType]:
    """Every dtype of ONNX, by the name that schemas give to its tensors."""
    dtypes = map(helper.tensor_dtype_to_np_dtype, sorted(helper.get_all_tensor_dtypes()))
    return {_tensor_kind(dtype): dtype for dtype in dtypes}


@cache
def _tensor_kind(dtype: DType) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(elem_type(dtype)).lower()})"


def type_to_proto(type_: Type, name: Callable[[Symbolic], str | None]) -> onnx.TypeProto:
    shape = None if type_.shape is None else [s if isinstance(s, int) else name(s) for s in type_.shape]
    proto = helper.make_tensor_type_proto(elem_type(type_.dtype), shape)
    for container in reversed(type_.containers):
        wrap = helper.make_sequence_type_proto if container == "seq" else helper.make_optional_type_proto
        proto = wrap(proto)
    return proto


def type_from_proto(proto: onnx.TypeProto, symbols: Mapping[str, Size], *, inferred: bool = False) -> Type | None:
    """The type in `proto`, or None if it has no dtype. A name outside `symbols` is an unknown size.

    So is a negative size, as some exporters write one, unless it was `inferred` from a faulty node.
    """
    containers = []
    while (field := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        containers.append("seq" if field == "sequence_type" else "optional")
        proto = getattr(proto, field).elem_type
    tensor = proto.tensor_type
    if tensor.elem_type not in ELEM_TYPES:
        return None

    def size(dim: onnx.TensorShapeProto.Dimension) -> Size:
        if dim.HasField("dim_value") and (inferred or dim.dim_value >= 0):
            return dim.dim_value
        return symbols[dim.dim_param] if dim.dim_param in symbols else unknown()

    shape = tuple(map(size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Type(helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape, containers=tuple(containers))
