"""Operations that move elements without changing them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from numbers import Integral
from typing import Any

import numpy as np

from builder._ir.array import core
from builder._ir.dim import Dim, size_of
from builder._ir.value import Value
from builder._util.arguments import check_int
from builder._util.errors import BuildError
from verify._exports import product

END = 2**63 - 1  # as the end of a Slice: all that is left


def one_or_many(arguments: tuple[Any, ...]) -> Any:
    """The items of `f(2, 3)` or of `f((2, 3))`."""
    if len(arguments) == 1 and isinstance(first := arguments[0], Sequence | np.ndarray | Value):
        return arguments if getattr(first, "shape", None) == () else first
    return arguments


def axis_list(x: Value, axis: Any, extra: int = 0) -> list[int]:
    axes = list(axis) if isinstance(axis, Sequence | np.ndarray) else [axis]
    return axes if x._type.shape is None else [core.normal_axis(x, each, extra) for each in axes]


def reshape(x: Value, sizes: Any) -> Value:
    if isinstance(sizes, Value):
        return core.op("Reshape", x, sizes, allowzero=1)
    if any(size is None for size in sizes):
        raise BuildError(
            f"{x._graph.origin()}: a size of None cannot be used in a reshape. "
            "Give -1, an entry of x.shape, or x.length(axis)."
        )
    sizes = [int(size) if isinstance(size, Integral) else size for size in sizes]
    fixed = _fixed_request(x, sizes)
    return core.op("Reshape", x, sizes, allowzero=1) if fixed is None else core.op("Reshape", x, fixed)


def _fixed_request(x: Value, sizes: list[Any]) -> list[int] | None:
    """`sizes` as a constant, if Reshape's 0 (copy the size) and -1 (infer it) can express the symbolic ones."""
    if not all(isinstance(size, Dim) or (isinstance(size, int) and size != 0) for size in sizes):
        return None
    own = dict(enumerate(x._type.shape or ()))
    request = [0 if isinstance(s, Dim) and own.get(axis) == s._size else s for axis, s in enumerate(sizes)]
    if all(isinstance(size, int) for size in request):
        return request
    one_symbol = sum(isinstance(size, Dim) for size in sizes) == 1
    if one_symbol and own and product(own.values()) == product(map(size_of, sizes)):
        return [-1 if isinstance(size, Dim) else size for size in sizes]
    return None


def reshape_like(x: Value, like: Value) -> Value:
    if core.same_shape(x, like):
        return x
    return reshape(x, core.shape_of(like) if like._type.shape is None else core.dims(like))


def expand_like(x: Value, like: Value) -> Value:
    return x if core.same_shape(x, like) else core.op("Expand", x, core.shape_of(like))


def transpose(x: Value, axes: Any) -> Value:
    if len(axes) == 0 or axes[0] is None:
        return x._graph.read(x) if x._type.shape == () else core.op("Transpose", x)
    order = axis_list(x, axes)
    unmoved = x._type.shape is not None and order == list(range(x.ndim))
    return x._graph.read(x) if unmoved else core.op("Transpose", x, perm=order)


def swap_axes(x: Value, first: int, second: int) -> Value:
    order = list(range(x.ndim))
    first, second = axis_list(x, [first, second])
    order[first], order[second] = second, first
    return transpose(x, order)


def move_axis(x: Value, source: int, target: int) -> Value:
    if source == target:
        return x._graph.read(x)
    source, target = axis_list(x, [source, target])
    order = [axis for axis in range(x.ndim) if axis != source]
    return transpose(x, [*order[:target], source, *order[target:]])


def flip(x: Value, axes: Sequence[int] = (0,)) -> Value:
    count = len(axes)
    return core.op("Slice", x, [-1] * count, [-END - 1] * count, list(axes), [-1] * count)


def squeeze(x: Value, axis: Any) -> Value:
    if axis is None and core.fixed_shape(x) is None:
        raise BuildError(
            f"{x._graph.origin()}: {x.name!r} is {x._type}, so the rank of .squeeze() would depend on the "
            "sizes at run time. Name the axes to remove, as in .squeeze(-1)."
        )
    axes = [i for i, size in enumerate(x.shape) if size == 1] if axis is None else axis_list(x, axis)
    return core.op("Squeeze", x, axes) if axes else x._graph.read(x)


def unsqueeze(x: Value, axis: Any) -> Value:
    axes = axis_list(x, axis, extra=np.size(axis))
    return core.op("Unsqueeze", x, axes) if axes else x._graph.read(x)


def crop(x: Value, axes: Sequence[int], starts: core.Dims, lengths: core.Dims) -> Value:
    """Slices `lengths` elements from `starts` on, along `axes`. The slices must lie within `x`."""
    sizes = core.dims(x)
    cuts = [cut for cut in zip(axes, starts, lengths, strict=True) if cut[1:] != (0, sizes[cut[0]])]
    if not cuts:
        return x
    axes, starts, lengths = zip(*cuts, strict=True)
    return core.op("Slice", x, starts, [start + length for _, start, length in cuts], axes)


def pad(x: Value, pads: Any, value: Any, mode: str, axes: Sequence[int] | None) -> Value:
    if isinstance(pads, Sequence | np.ndarray) and len(pads) and isinstance(pads[0], Sequence | np.ndarray):
        if any(not isinstance(pair, Sequence | np.ndarray) or len(pair) != 2 for pair in pads):
            core.refuse(x, "Pad", "pad.pads", f"pads is {pads}.", "Give a (start, end) pair for each axis.")
        pads = [pair[side] for side in (0, 1) for pair in pads]
    # Only the mode ties a Pad to an opset: conversion moves the rest between inputs and attributes.
    opset = x._graph.opset
    if mode == "wrap" and opset < 19:
        core.refuse(x, "Pad", "pad.mode", f"Opset {opset} does not have mode 'wrap'.", "Use opset 19 or later.")
    return core.op("Pad", x, pads, value, axes, mode=mode)


def expand(x: Value, sizes: Any) -> Value:
    """Broadcasts `x` to `sizes`, in which -1 keeps a size. Unlike ONNX's Expand, it never broadcasts the sizes."""
    if isinstance(sizes, Value):
        return core.op("Expand", x, sizes)
    extra = len(sizes) - x.ndim
    own = [None] * extra + core.dims(x)
    wanted = [old if isinstance(new, Integral) and new == -1 else new for old, new in zip(own, sizes, strict=False)]
    shrinks = any(
        isinstance(new, Integral) and new == 1 and isinstance(old, int) and old != 1
        for old, new in zip(own, wanted, strict=False)
    )
    if extra < 0 or shrinks or any(size is None for size in wanted):
        raise BuildError(
            f"{x._graph.origin()}: {x._type} cannot be broadcast to {list(sizes)}. Only axes of size 1 grow, and new "
            "axes come first."
        )
    if not wanted:
        return x._graph.read(x)
    y = core.op("Expand", x, wanted)
    pairs = zip(x._type.shape or (), wanted[extra:], strict=True)
    if all(old == 1 or (isinstance(new, int | Dim) and size_of(new) == old) for old, new in pairs):
        return y
    return core.op("Reshape", y, wanted, allowzero=1)  # fails at run time if a size was broadcast


def broadcast_together(*values: Value) -> list[Value]:
    """The values, each expanded to the shape that they all broadcast to."""
    first = reduce(expand_like, values)
    return [core.shaped_like(expand_like(x, first), first) for x in values]


def split(x: Value, size: Any, axis: int) -> tuple[Value, ...]:
    axis = core.normal_axis(x, axis)
    total = core.dims(x)[axis]
    if isinstance(size, Sequence | np.ndarray):
        sizes = list(size)
    elif isinstance(size, Integral) and int(size) > 0 and isinstance(total, int):
        sizes = [min(int(size), total - start) for start in range(0, total or 1, int(size))]
    elif isinstance(size, Dim) and (count := next((n for n in range(1, 65) if size * n == total), 0)):
        sizes = [size] * count
    else:
        raise BuildError(
            f"{x._graph.origin()}: axis {axis} of {x._type} does not hold a fixed number of parts of size {size!r}. "
            "Give a list of sizes, or a number of parts with .chunk(n, axis)."
        )
    return tuple(x._graph.emit("Split", [x, sizes], {"axis": axis}, len(sizes)))


def chunk(x: Value, count: int, axis: int) -> tuple[Value, ...]:
    count, total = check_int("chunks", count), core.dims(x)[core.normal_axis(x, axis)]
    size = (total + count - 1) // count
    if isinstance(total, int) and total:
        return split(x, size, axis)
    return split(x, [size] * (count - 1) + [total - size * (count - 1)], axis)


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    return core.op("GatherElements", x, indices, axis=axis)
