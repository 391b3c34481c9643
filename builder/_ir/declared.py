"""Shapes as users declare them."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from attrs import evolve

from builder._ir.dim import Dim
from builder._util.errors import BuildError
from builder._util.journal import check_name
from verify._exports import Shape, Size, Type, named, product, shapes_differ, suggestion, unknown, unknowns

Dims: TypeAlias = Sequence[int | str | Dim | None]
InputShapes: TypeAlias = Mapping[Any, Sequence[int | None]]  # the keys are names or Values


def declared_shape(name: str, shape: Dims | None) -> Shape | None:
    if isinstance(shape, str) or not isinstance(shape, Sequence | np.ndarray | None):
        raise BuildError(f'The shape of {name!r} is {shape!r}. Give a list, such as ["N", 3].')
    return None if shape is None else tuple(_declared_size(name, dim) for dim in shape)


def _declared_size(name: str, dim: object) -> Size:
    if dim is None or (isinstance(dim, Dim) and dim._name is None):
        return unknown()
    if isinstance(dim, str | Dim):
        return dim._size if isinstance(dim, Dim) else named(check_name(dim))
    if isinstance(dim, Integral) and not isinstance(dim, bool) and 0 <= int(dim) < 2**63:
        return int(dim)
    raise BuildError(
        f'The shape of {name!r} has the dim {dim!r}. Use an int of 0 or more, a name such as "N", or None.'
    )


def substituted(size: Size, numbers: Mapping[Size, int]) -> Size:
    """`size` with the given numbers in place of its symbols."""
    if isinstance(size, int) or size in numbers:
        return size if isinstance(size, int) else numbers[size]
    return sum((n * product(numbers.get(x, x) for x in map(named, symbols)) for symbols, n in size.terms), 0)


def pinned_types(inputs: Mapping[str, Type], input_shapes: InputShapes) -> dict[str, Type]:
    """The types of `inputs` with the given shapes. A named size gets its number in all the inputs that have it."""
    if not isinstance(input_shapes, Mapping):
        raise BuildError(f"input_shapes is {input_shapes!r:.80}. Give a dict such as {{'x': [1, 3, 32, 32]}}.")
    types, numbers = dict(inputs), dict[Size, int]()
    for name, sizes in input_shapes.items():
        if name not in inputs:
            fix = suggestion(str(name), inputs) or f"Its inputs are: {list(inputs)!s:.300}."
            raise BuildError(f"A shape is given for {name!r}, but the model has no such input. {fix}")
        listed = list(sizes) if isinstance(sizes, Iterable) else [-1]
        if not all(size is None or (isinstance(size, Integral) and 0 <= int(size) < 2**63) for size in listed):
            raise BuildError(f"The shape of {name!r} is {sizes!r:.80}. Give a list of sizes of 0 or more, or None.")
        declared = inputs[name]
        shape = unknowns(len(listed)) if declared.shape is None else declared.shape
        wanted = tuple(old if new is None else int(new) for old, new in zip(shape, listed, strict=False))
        for old, new in zip(shape, wanted, strict=False):
            if isinstance(new, int):
                numbers.setdefault(old, new)
        if len(shape) != len(listed) or shapes_differ(tuple(substituted(size, numbers) for size in shape), wanted):
            raise BuildError(
                f"{name!r} is {declared}, so it cannot have the shape {listed}. "
                "Give a shape that fits, with one number for each named size in all inputs."
            )
        types[name] = evolve(declared, shape=wanted)
    return {
        name: evolve(type_, shape=type_.shape and tuple(substituted(size, numbers) for size in type_.shape))
        for name, type_ in types.items()
    }
