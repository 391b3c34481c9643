"""Attribute names and types, checked against the schema and brought to one Python form."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from numbers import Integral, Real
from typing import Any

import numpy as np
import onnx

from verify._catalogue import error
from verify._site import Site, opsets_where
from verify._types import tensor_dtypes

error("op.attribute_unknown", [], "The op has each of the node's attributes at this opset.")
error("op.attribute_missing", [], "The node has each required attribute.")
error("op.attribute_type", [], "Each attribute has the type that the op defines.")


def read_attributes(site: Site, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` as ints, floats, strings, tuples of these, arrays and protos. None omits an attribute."""
    attrs = {name: _read(site, name, value) for name, value in given.items() if value is not None}
    for name, formal in site.schema.attributes.items():
        if formal.required and name not in attrs:
            example = _KINDS[formal.kind][0]
            site.fail("op.attribute_missing", f"{site.op} needs the attribute {name}.", f"Give it {example}.")
    return attrs


def suggestion(name: str, known: Iterable[str]) -> str | None:
    close = get_close_matches(name, list(known), n=1)
    return f"Did you mean {close[0]}?" if close else None


def _read(site: Site, name: str, value: Any) -> Any:
    formal = site.schema.attributes.get(name)
    if formal is None:
        problem = f"{site.op} has no attribute {name!r} at opset {site.opset}."
        site.fail("op.attribute_unknown", problem, _where_to_find(site, name))
    expected, read = _KINDS[formal.kind]
    # An int stands for a float, except where it is what the attribute takes at other opsets.
    if formal.kind == "FLOAT" and isinstance(value, Integral) and (opsets := _opsets_with_int(site.op, name)):
        site.fail("op.attribute_type", f"{name} is the int {value}.", f"Give {name} a float, or use {opsets}.")
    try:
        return read(value)
    except TypeError:
        site.fail("op.attribute_type", f"{name} is {value!r:.80}.", f"Give {name} {expected}.")


@cache
def _opsets_with_int(op: str, name: str) -> str | None:
    return opsets_where(op, lambda schema: name in schema.attributes and schema.attributes[name].kind == "INT")


def _where_to_find(site: Site, name: str) -> str:
    opsets = site.opsets_where(lambda schema: name in schema.attributes)
    if any(port.name == name for port in site.schema.inputs):
        return f"Pass {name} as an input." + (f" It is an attribute at {opsets}." if opsets else "")
    if opsets:
        return f"Leave {name} out, or use {opsets}."
    known = site.schema.attributes
    return suggestion(name, known) or f"Its attributes are: {', '.join(known) or 'none'}."


def _int(value: Any) -> int:
    if not isinstance(value, Integral | np.bool_) or not -(2**63) <= int(value) < 2**63:
        raise TypeError
    return int(value)


def _float(value: Any) -> float:
    # The file holds a float32, so checks must compute with that one.
    with np.errstate(over="ignore"):
        return float(np.float32(_instance(Real)(value)))


def _string(value: Any) -> str:
    try:
        return (value if isinstance(value, bytes) else str(_instance(str)(value)).encode()).decode()
    except UnicodeError:
        raise TypeError from None


def _tensor(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto) and not onnx.external_data_helper.uses_external_data(value):
        return onnx.numpy_helper.to_array(value)
    array = np.array(_instance(np.ndarray, np.generic)(value))
    array = array.astype(object) if array.dtype.kind == "U" else array
    if array.dtype not in tensor_dtypes().values():
        raise TypeError
    return array


def _instance(*types: type) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if not isinstance(value, types):
            raise TypeError
        return value

    return read


def _each(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def read_each(values: Any) -> tuple[Any, ...]:
        if isinstance(values, str | bytes) or not isinstance(values, Sequence | np.ndarray):
            raise TypeError
        return tuple(map(read, values))

    return read_each


_KINDS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "INT": ("a 64-bit int", _int),
    "FLOAT": ("a float", _float),
    "STRING": ("a string of UTF-8 text", _string),
    "INTS": ("a list of 64-bit ints", _each(_int)),
    "FLOATS": ("a list of floats", _each(_float)),
    "STRINGS": ("a list of strings of UTF-8 text", _each(_string)),
    "TENSOR": ("a NumPy array", _tensor),
    "SPARSE_TENSOR": ("a SparseTensorProto", _instance(onnx.SparseTensorProto)),
    "GRAPH": ("a GraphProto", _instance(onnx.GraphProto)),
    "TYPE_PROTO": ("a TypeProto", _instance(onnx.TypeProto)),
}
