"""The elements of small tensors, followed from Shape through to Reshape, Expand, Pad, Range and the condition of an If.

An element is a number, a symbolic size, or None if it is unknown. A type lists them in row-major order.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from verify._bounds import as_axis_size, at_most, is_trackable, never_negative, slice_range, smaller
from verify._site import Site
from verify._sizes import Size, Symbolic, exact_quotient, product
from verify._types import MAX_CONTENTS, Array, DType, Type

Contents = tuple[Any, ...] | None
# A tracker gives the output's elements, in anything that NumPy can flatten, or None.
_Tracker = Callable[[Site, tuple[int, ...]], Any]

_MAX_COMPUTED = 128  # more elements than this are data, not sizes
_MAX_AXES = 8
_TRACKED = {np.dtype(name) for name in ("bool", "int32", "int64", "float32")}
_READ_TYPES = ("Shape", "Size", "OptionalHasElement")  # they need no input's contents


def track_contents(site: Site, output: Type) -> Contents:
    """The contents of a node's only output, where its inputs' shapes or contents settle them."""
    if site.op == "Identity":
        return site.contents(0)
    if site.op == "Constant":
        return _constant(site)
    track, shape = _TRACKERS.get(site.op), _small(output)
    if track is None or shape is None or output.dtype not in _TRACKED:
        return None
    if site.op not in _READ_TYPES and all(type_ is None or type_.contents is None for type_ in site.inputs):
        return None
    elements = track(site, shape) if math.prod(shape) else ()
    if elements is None:
        return None
    contents = tuple(_stored(element, output.dtype) for element in np.array(elements, object).flat)
    return contents if len(contents) == math.prod(shape) else None


def _constant(site: Site) -> Contents:
    if "value" in site.attrs:
        return Type.of(site.attrs["value"]).contents
    name = next((name for name in site.attrs if name.startswith(("value_int", "value_float"))), None)
    return None if name is None else Type.of(np.array(site.attrs[name])).contents


def _small(type_: Type, most: int = _MAX_COMPUTED) -> tuple[int, ...] | None:
    """The shape, if it is fixed and has few elements."""
    sizes = tuple(size for size in type_.shape or () if isinstance(size, int))
    fits = sizes == type_.shape and len(sizes) <= (_MAX_AXES if type_.dtype.kind == "i" else 1)
    return sizes if fits and math.prod(size or 1 for size in sizes) <= most else None


def _stored(element: Any, dtype: DType) -> Any:
    """An element as `dtype` holds it, or None where the run might round or wrap it."""
    if isinstance(element, Symbolic):
        return element if dtype.kind == "i" and is_trackable(element) else None
    if element is None:
        return None
    if dtype.kind == "b":
        return bool(element)
    if dtype.kind == "f":
        return float(element) if abs(element) <= 2**24 and float(np.float32(element)) == element else None
    limit = 1 << (8 * dtype.itemsize - 1)
    return int(element) if -limit <= element < limit else None


def _elements(site: Site, index: int) -> Array | None:
    type_ = site.input(index)
    if type_ is None or (shape := _small(type_, MAX_CONTENTS)) is None:
        return None
    return np.full(shape, None) if type_.contents is None else np.array(type_.contents, object).reshape(shape)


def _shape(site: Site, _: tuple[int, ...]) -> Any:
    shape = site.shape(0)
    return shape and [as_axis_size(size) for size in shape[site.attr("start", 0) : site.attr("end")]]


def _size(site: Site, _: tuple[int, ...]) -> Any:
    shape = site.shape(0)
    return None if shape is None else as_axis_size(product(shape))


def _has_element(site: Site, _: tuple[int, ...]) -> Any:
    given = site.input(0)
    return None if given and "optional" in given.containers else given is not None


def _filled(site: Site, shape: tuple[int, ...]) -> Any:
    return [site.attr("value", np.zeros(1)).item()] * math.prod(shape)


def _range(site: Site, shape: tuple[int, ...]) -> Any:
    start, delta = site.numbers(0), site.numbers(2)
    return [start[0] + i * delta[0] for i in range(shape[0])] if start and delta and type(start[0]) is int else None


def _moved(move: Callable[[Site, Array, tuple[int, ...]], Any]) -> _Tracker:
    """The tracker of an op that picks among the elements of its first input."""
    return lambda site, shape: None if (data := _elements(site, 0)) is None else move(site, data, shape)


def _gather(site: Site, data: Array, _: tuple[int, ...]) -> Any:
    indices = site.numbers(1)
    return indices and data.take(indices, site.attr("axis"))


def _slice(site: Site, data: Array, _: tuple[int, ...]) -> Any:
    if site.schema.version < 10:
        starts, ends, axes, steps = (site.attr(name) for name in ("starts", "ends", "axes", "steps"))
    elif any(site.input(index) and site.numbers(index) is None for index in range(1, 5)):
        return None
    else:
        starts, ends, axes, steps = (site.numbers(index) for index in range(1, 5))
    for axis, *bounds in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True):
        data = data.take(slice_range(data.shape[axis], *bounds), axis)
    return data


def _concat(site: Site, _: tuple[int, ...]) -> Any:
    parts = [part for index in range(len(site.inputs)) if (part := _elements(site, index)) is not None]
    return np.concatenate(parts, site.attr("axis", 1)) if len(parts) == len(site.inputs) else None


def _reduced(combine: Callable[..., Any]) -> _Tracker:
    """The tracker of a reduction, where that leaves one element."""
    return lambda site, shape: reduce(combine, each) if (each := site.contents(0)) and math.prod(shape) == 1 else None


def _variadic(combine: Callable[..., Any]) -> _Tracker:
    return _elementwise(lambda *sizes: reduce(combine, sizes))


def _elementwise(combine: Callable[..., Any]) -> _Tracker:
    def track(site: Site, _: tuple[int, ...]) -> Any:
        operands = [_elements(site, index) for index in range(len(site.inputs))]
        if site.attr("broadcast") or len(operands) > 3 or any(operand is None for operand in operands):
            return None
        return np.frompyfunc(combine, len(operands), 1)(*operands)

    return track


def _on_sizes(compute: Callable[..., Any]) -> Callable[..., Any]:
    """`compute`, for operands that are all known and are no floats, whose arithmetic rounds."""
    return lambda *sizes: compute(*sizes) if all(isinstance(size, int | Symbolic) for size in sizes) else None


def _arithmetic(compute: Callable[[Size, Size], Size]) -> Callable[..., Any]:
    """An operation that makes no negative result from operands that are not negative."""

    def apply(a: Size, b: Size) -> Size | None:
        result = compute(a, b)
        if not is_trackable(result):
            return None
        return as_axis_size(result) if never_negative(a) and never_negative(b) else result

    return _on_sizes(apply)


def _divide(a: Size, b: Size) -> Size | None:
    """Div rounds towards zero."""
    if b == 0 or (exact := exact_quotient(a, b)) is not None:
        return None if b == 0 else exact
    if isinstance(a, int) and isinstance(b, int):
        return a // b + ((a < 0) != (b < 0))
    return as_axis_size(a // b) if never_negative(a) and never_negative(b) else None


def _remainder(a: Size, b: Size) -> Size | None:
    """Only for operands that are not negative, where `fmod` makes no difference."""
    return as_axis_size(a - a // b * b) if b != 0 and never_negative(a) and never_negative(b) else None


def _less(a: Size, b: Size) -> bool | None:
    return True if at_most(a + 1, b) else False if at_most(b, a) else None


def _at_least(a: Size, b: Size) -> bool | None:
    return _less(b, a + 1)


def _equal(a: Size, b: Size) -> bool | None:
    return True if a == b else False if _less(a, b) or _less(b, a) else None


def _larger(a: Size, b: Size) -> Size | None:
    return b if at_most(a, b) else a if at_most(b, a) else None


def _least(a: Size, b: Size) -> Size | None:
    return smaller(a, b) if never_negative(a) and never_negative(b) else a if at_most(a, b) else None


def _where(condition: bool | None, a: Any, b: Any) -> Any:
    return None if condition is None else a if condition else b


_TRACKERS: dict[str, _Tracker] = {
    "Shape": _shape,
    "Size": _size,
    "OptionalHasElement": _has_element,
    "ConstantOfShape": _filled,
    "Range": _range,
    "Gather": _moved(_gather),
    "Slice": _moved(_slice),
    "Transpose": _moved(lambda site, data, _: data.transpose(site.attr("perm"))),
    "Expand": _moved(lambda _, data, shape: np.broadcast_to(data, shape)),
    "Concat": _concat,
    "ReduceProd": _reduced(_arithmetic(operator.mul)),
    "ReduceSum": _reduced(_arithmetic(operator.add)),
    "ReduceMax": _reduced(_on_sizes(_larger)),
    "ReduceMin": _reduced(_on_sizes(_least)),
    "Add": _elementwise(_arithmetic(operator.add)),
    "Mul": _elementwise(_arithmetic(operator.mul)),
    "Sub": _elementwise(_on_sizes(operator.sub)),
    "Neg": _elementwise(_on_sizes(operator.neg)),
    "Abs": _elementwise(_on_sizes(lambda a: _larger(a, -a))),
    "Div": _elementwise(_on_sizes(_divide)),
    "Mod": _elementwise(_on_sizes(_remainder)),
    "Max": _variadic(_on_sizes(_larger)),
    "Min": _variadic(_on_sizes(_least)),
    "Equal": _elementwise(_on_sizes(_equal)),
    "Less": _elementwise(_on_sizes(_less)),
    "Greater": _elementwise(_on_sizes(lambda a, b: _less(b, a))),
    "GreaterOrEqual": _elementwise(_on_sizes(_at_least)),
    "LessOrEqual": _elementwise(_on_sizes(lambda a, b: _at_least(b, a))),
    "And": _elementwise(_on_sizes(operator.and_)),
    "Or": _elementwise(_on_sizes(operator.or_)),
    "Xor": _elementwise(_on_sizes(operator.xor)),
    "Not": _elementwise(_on_sizes(operator.not_)),
    "Where": _elementwise(_where),
    **dict.fromkeys(
        ["Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze"], lambda site, _: site.contents(0)
    ),
}
