"""Functions that move, join and pick elements."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from builder._api.creation import Shape
from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.dim import Dim, size_of
from builder._ir.value import Axes, Operand, Value
from builder._ops.assertions import runtime_assert
from builder.xp._calls import (
    array_function,
    as_value,
    at_least_one,
    fail,
    graph_of,
    operands,
    rebound,
    sliced,
    with_wide_integers,
)
from builder.xp._sorting import searchsorted
from verify._exports import INT64

__all__ = [
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "concat", "expand_dims", "flip", "moveaxis", "pad",
    "permute_dims", "repeat", "reshape", "roll", "squeeze", "stack", "take", "take_along_axis", "tile", "unstack",
]  # fmt: skip

PadMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


def _sizes(shape: Any, x: Value) -> Any:
    sizes = shapes.one_or_many((shape,))
    return sizes if isinstance(sizes, Value) else [rebound(size, x) for size in sizes]


def _distinct_axes(x: Value, axis: Axes) -> list[int]:
    axes = list(range(x.ndim)) if axis is None else shapes.axis_list(x, axis)
    if len(set(axes)) < len(axes):
        fail(f"{axis} names an axis twice. Name each once.")
    return axes


def _integers(x: Value, items: Operand, name: str) -> Value:
    value = as_value(x._graph, items, INT64)
    if value.dtype.kind not in "iu":
        fail(f'{name} is {value._type}. Give integers, as with .astype("int64").')
    return value.astype(INT64)


@array_function
def reshape(x: Value, /, shape: Shape, *, copy: bool | None = None) -> Value:
    """Gives the same elements another shape, in which -1 stands for the size that is left."""
    x = as_value(graph_of(x, shape), x)
    return shapes.reshape(x, _sizes(shape, x))


@array_function
def broadcast_to(x: Value, /, shape: Shape) -> Value:
    """Repeats `x` along its axes of size 1 and along new first axes, to give it `shape`."""
    x = as_value(graph_of(x, shape), x)
    return shapes.expand(x, _sizes(shape, x))


@array_function
def broadcast_arrays(*arrays: Value) -> tuple[Value, ...]:
    """Broadcasts the values against each other."""
    return tuple(shapes.broadcast_together(*(as_value(graph_of(*arrays), x) for x in arrays)))


def broadcast_shapes(*shapes: Sequence[int | Dim]) -> tuple[int | Dim, ...]:
    """Gives the shape that tensors of these shapes broadcast to."""
    if all(isinstance(size, Integral) for shape in shapes for size in shape):
        return np.broadcast_shapes(*shapes)
    builder = operands(next(size for shape in shapes for size in shape if not isinstance(size, Integral)))[0].builder
    return tuple(core.dims(broadcast_arrays(*(builder.zeros(shape, bool) for shape in shapes))[0]))


@array_function
def expand_dims(x: Value, /, axis: int | Sequence[int] = 0) -> Value:
    """Inserts axes of size 1 at the given positions of the result."""
    return x.unsqueeze(axis)


@array_function
def squeeze(x: Value, /, axis: Axes = None) -> Value:
    """Removes the given axes of size 1."""
    return x.squeeze(axis)


@array_function
def permute_dims(x: Value, /, axes: Sequence[int]) -> Value:
    """Puts all axes in the given order."""
    return shapes.transpose(x, axes)


@array_function
def moveaxis(x: Value, source: int | Sequence[int], destination: int | Sequence[int], /) -> Value:
    """Moves axes to new positions. The others keep their order."""
    sources, targets = _distinct_axes(x, source), _distinct_axes(x, destination)
    if len(sources) != len(targets):
        fail(f"{source} and {destination} differ in length. Give a position for each axis.")
    moved, others = dict(zip(targets, sources, strict=True)), (axis for axis in range(x.ndim) if axis not in sources)
    return shapes.transpose(x, [moved[place] if place in moved else next(others) for place in range(x.ndim)])


@array_function
def concat(arrays: Sequence[Operand], /, *, axis: int | None = 0) -> Value:
    """Joins values along an axis that they have. With `axis=None` they are flattened first."""
    values = operands(*arrays)
    return op("Concat", *(x.ravel() if axis is None else x for x in values), axis=axis or 0)


@array_function
def stack(arrays: Sequence[Operand], /, *, axis: int = 0) -> Value:
    """Joins values of one shape along a new axis."""
    return op("Concat", *(x.unsqueeze(axis) for x in operands(*arrays)), axis=axis)


@array_function
def unstack(x: Value, /, *, axis: int = 0) -> tuple[Value, ...]:
    """Gives the slices along `axis`, whose size must be fixed."""
    count = int(core.dims(x)[core.normal_axis(x, axis)])
    return tuple(part.squeeze(axis) for part in (x.split(1, axis) if count else ()))


@array_function
def flip(x: Value, /, *, axis: Axes = None) -> Value:
    """Reverses the elements along `axis`, by default along all axes."""
    axes = _distinct_axes(x, axis)
    return core.shaped_like(shapes.flip(x, axes), x) if axes else +x


@array_function
def roll(x: Value, /, shift: Shape, *, axis: Axes = None) -> Value:
    """Shifts the elements along `axis`, by default along all elements in order. Those at the end come round."""
    if axis is None:
        return shapes.reshape_like(roll(x.ravel(), shift, axis=0), x)
    axes, shifts = shapes.axis_list(x, axis), list(shapes.one_or_many((shift,)))
    if len(axes) != len(shifts) and 1 not in (len(axes), len(shifts)):
        fail(f"{shift} and {axis} differ in length. Give one shift, or one for each axis.")
    y = x._graph.read(x)
    for position in range(max(len(axes), len(shifts)) if axes and shifts else 0):
        each = axes[position % len(axes)]
        cut = -shifts[position % len(shifts)] % at_least_one(core.dims(x)[each])
        y = core.shaped_like(op("Concat", sliced(y, each, cut), sliced(y, each, None, cut), axis=each), x)
    return y


@array_function
def tile(x: Value, repetitions: Shape, /) -> Value:
    """Repeats the whole of `x` along each axis. The counts are aligned with the last axes."""
    x, counts = as_value(graph_of(x, repetitions), x), list(shapes.one_or_many((repetitions,)))
    x = x.unsqueeze(list(range(len(counts) - x.ndim)))
    return op("Tile", x, [1] * (x.ndim - len(counts)) + counts) if x.ndim else x


@array_function
def repeat(x: Value, repeats: Operand, /, *, axis: int | None = None) -> Value:
    """Repeats each slice along `axis`, by default each element. `repeats` is one count, or one for each."""
    x = as_value(graph_of(x, repeats), x)
    x, axis = (x.ravel(), 0) if axis is None else (x, core.normal_axis(x, axis))
    before, size, after = core.dims(x)[:axis], core.dims(x)[axis], core.dims(x)[axis + 1 :]
    if isinstance(repeats, Integral | Dim):
        spread = op("Expand", x.unsqueeze(axis + 1), [repeats, *[1] * len(after)])
        return spread.reshape([*before, size * repeats, *after])
    counts = _integers(x, repeats, "repeats")
    if counts._array is not None and isinstance(size, int):
        return take(x, np.arange(size).repeat(counts._array), axis=axis)
    counts = runtime_assert((counts < 0).any(), "a count of repeat is negative.", counts.expand(size))
    return take(x, searchsorted(counts.cumsum(), x.builder.arange(counts.sum()), side="right"), axis=axis)


@array_function
def take(x: Value, indices: Operand, /, *, axis: int | None = None) -> Value:
    """Picks the slices at `indices` along `axis`, by default among all elements in order."""
    x = as_value(graph_of(x, indices), x)
    x, axis = (x.ravel(), 0) if axis is None else (x, core.normal_axis(x, axis))
    return x[(*[slice(None)] * axis, _integers(x, indices, "indices"))]


@array_function
def take_along_axis(x: Value, indices: Operand, /, *, axis: int = -1) -> Value:
    """Picks one element along `axis` for each index, like PyTorch's `gather`. The other axes broadcast."""
    x = as_value(graph_of(x, indices), x)
    picks, axis = _integers(x, indices, "indices"), core.normal_axis(x, axis)
    if picks.ndim != x.ndim:
        fail(f"the indices are {picks._type}, and x is {x._type}. Give them the same number of axes.")

    def stretched(a: Value, b: Value) -> Value:
        pairs = enumerate(zip(core.dims(a), core.dims(b), strict=True))
        sizes = [1 if each == axis or size_of(own) == size_of(other) else other for each, (own, other) in pairs]
        return a if all(size_of(size) == 1 for size in sizes) else op("Expand", a, sizes)

    return shapes.gather_elements(stretched(x, picks), stretched(picks, x), axis)


@array_function
def pad(x: Value, pad_width: Any, mode: PadMode = "constant", *, constant_values: Any = 0) -> Value:
    """Pads as `np.pad` does.

    Args:
        x: The value to pad.
        pad_width: One width, a (before, after) pair, or such a pair for each axis. A width may be a `Dim`.
        mode: How the new elements are chosen.
        constant_values: The new elements in the mode "constant", in any of the forms of `pad_width`.
    """
    x = as_value(graph_of(x, pad_width, constant_values), x)
    widths = _pairs(pad_width, x.ndim, "pad_width")
    if any(not isinstance(n, Dim | Value) and (not isinstance(n, Integral) or int(n) < 0) for w in widths for n in w):
        fail(f"pad_width is {pad_width!r:.80}. Give ints of 0 or more. To crop, slice.")
    if mode not in get_args(PadMode):
        fail(f"the mode is {mode!r}. Give one of {get_args(PadMode)}.")
    fills = _pairs(constant_values, x.ndim, "constant_values")
    if mode == "constant" and len({id(fill) for pair in fills for fill in pair}) == 1:
        return _pad_with(x, widths, fills[0][0])
    for axis, (before, after) in enumerate(widths):
        if mode == "constant":
            for width, fill in zip([(before, 0), (0, after)], fills[axis], strict=True):
                x = _pad_with(x, [width if other == axis else (0, 0) for other in range(x.ndim)], fill)
        elif not all(isinstance(width, Integral) and width == 0 for width in (before, after)):
            size = core.dims(x)[axis]
            places = core.arange(x._graph, size + before + after) - before
            x = op("Gather", x, _folded(places, size, mode), axis=axis)
    return x


def _pairs(given: Any, rank: int, name: str) -> list[tuple[Any, Any]]:
    """A (before, after) pair for each axis."""

    def stretched(items: Any, count: int) -> list[Any]:
        items = items.tolist() if isinstance(items, np.ndarray) else items
        items = list(items) if isinstance(items, list | tuple) else [items]
        if len(items) not in (1, count):
            fail(f"{name} is {given!r:.80}. Give one number, a (before, after) pair, or {rank} such pairs.")
        return [*items] * (count if len(items) == 1 else 1)

    nested = isinstance(given, list | tuple | np.ndarray) and any(
        isinstance(item, list | tuple | np.ndarray) for item in given
    )
    return [(a, b) for a, b in (stretched(pair, 2) for pair in stretched(given if nested else [given], rank))]


def _pad_with(x: Value, widths: Sequence[tuple[Any, Any]], fill: Operand) -> Value:
    fill = as_value(x._graph, fill, x.dtype).astype(x.dtype)
    return with_wide_integers(lambda x, fill: x.pad(widths, fill), x, fill)


def _folded(places: Value, size: Any, mode: PadMode) -> Value:
    """The index that each place, inside or outside an axis of `size`, reads from."""
    if mode == "edge":
        return op("Min", op("Max", places, 0), size - 1)
    period = at_least_one({"wrap": size, "reflect": 2 * size - 2, "symmetric": 2 * size}[mode])
    phase: Value = places % period
    return phase if mode == "wrap" else op("Min", phase, period - phase - int(mode == "symmetric"))
