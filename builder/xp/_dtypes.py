"""Dtypes, and what the namespace says about itself. A dtype is NumPy's."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from builder._api.builder import Builder
from builder._ir.literals import to_array, to_dtype
from builder._ir.value import Value
from builder.xp._calls import array_function, common_dtype, promote_pair
from verify._exports import DType, is_float

__all__ = ["__array_namespace_info__", "astype", "can_cast", "finfo", "iinfo", "isdtype", "result_type"]

STANDARD = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64"]
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


def _dtype_of(item: Any) -> DType:
    return to_dtype(item.dtype if isinstance(item, Value | np.ndarray | np.generic) else item)


@array_function
def astype(x: Value, dtype: DTypeLike, /, *, copy: bool = True, device: Builder | None = None) -> Value:
    """Casts the elements to `dtype`."""
    return x.to_device(device or x.device).astype(dtype)


def can_cast(from_: DTypeLike | Value, to: DTypeLike, /) -> bool:
    """Tests whether promotion leads from one dtype to the other."""
    both = promote_pair(_dtype_of(from_), to_dtype(to))
    return both is not None and both == to_dtype(to)


def finfo(type: DTypeLike | Value, /) -> np.finfo[Any]:
    """Gives the limits of a float dtype: `eps`, `max`, `min`, `smallest_normal` and `bits`."""
    limits: Any = ml_dtypes.finfo  # it knows bfloat16 too
    return limits(_dtype_of(type))  # type: ignore[no-any-return]


def iinfo(type: DTypeLike | Value, /) -> np.iinfo[Any]:
    """Gives the limits of an integer dtype: `max`, `min` and `bits`."""
    return np.iinfo(_dtype_of(type))


def isdtype(dtype: DTypeLike, kind: DTypeLike | tuple[DTypeLike, ...]) -> bool:
    """Tests whether `dtype` is of a kind such as "real floating" or "integral", is a given dtype, or any of these."""
    dtype = to_dtype(dtype)
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if isinstance(kind, str) and kind in _KINDS:
        return ("f" if is_float(dtype) else dtype.kind) in _KINDS[kind]
    return dtype == to_dtype(kind)


def result_type(*arrays_and_dtypes: Value | DTypeLike | float) -> DType:
    """Gives the dtype that the functions here promote their operands to."""
    numbers = [item for item in arrays_and_dtypes if type(item) in (bool, int, float)]
    dtypes = [_dtype_of(item) for item in arrays_and_dtypes if type(item) not in (bool, int, float)]
    if not dtypes:
        return to_array(numbers).dtype
    dtype = common_dtype(dtypes)
    fitting = (bool, int, float) if is_float(dtype) else (bool, int) if dtype.kind in "iu" else (bool,)
    return common_dtype([dtype, *(to_array(number).dtype for number in numbers if type(number) not in fitting)])


class __array_namespace_info__:
    """The standard's inspection functions. Each builder is a device, and none is the default."""

    def capabilities(self) -> dict[str, bool | int]:
        """Lists the optional features."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> None:
        """Returns None: a function takes its builder from its arguments."""

    def devices(self) -> tuple[Builder, ...]:
        """Returns no devices, since no list of builders is kept."""
        return ()

    def default_dtypes(self, *, device: Builder | None = None) -> dict[str, DType]:
        """Gives the dtypes of Python's floats and ints, and that of indices."""
        return {"real floating": np.dtype("float32"), "integral": np.dtype("int64"), "indexing": np.dtype("int64")}

    def dtypes(self, *, device: Builder | None = None, kind: str | tuple[str, ...] | None = None) -> dict[str, DType]:
        """Gives the standard's dtypes of a kind, by name."""
        return {name: np.dtype(name) for name in STANDARD if kind is None or isdtype(name, kind)}
