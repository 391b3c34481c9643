"""NumPy's indexing: ints, slices, None, Ellipsis, integer arrays and boolean masks."""

from __future__ import annotations

from functools import reduce
from numbers import Integral
from typing import Any

from builder._ir import literals
from builder._ir.array import core, shapes
from builder._ir.dim import Dim
from builder._ir.value import Value
from verify._exports import INT64, shapes_differ


def index(x: Value, key: Any) -> Value:
    items = [_lift(x, item) for item in (key if isinstance(key, tuple) else (key,))]
    picking = [position for position, item in enumerate(items) if isinstance(item, Value)]
    adjacent = not picking or picking[-1] - picking[0] == len(picking) - 1
    items = _one_for_each_axis(x, items)

    x = x.unsqueeze([axis for axis, item in enumerate(items) if item is None])
    x = _slice(x, {axis: item for axis, item in enumerate(items) if isinstance(item, slice)})
    picks = {axis: _in_range(x, axis, item) for axis, item in enumerate(items) if isinstance(item, Value)}
    arrays = [pick for pick in picks.values() if pick._type.shape != ()]
    if not arrays or (adjacent and len(arrays) == 1):
        for axis in reversed(picks):
            x = core.op("Gather", x, picks[axis], axis=axis)
        return x
    return _gather_jointly(x, picks, adjacent)


def _lift(x: Value, item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    value = literals.lift(x._graph, item, INT64 if isinstance(item, list) and not item else None)
    if value.dtype.kind not in "biu" or (value.dtype.kind == "b" and not value.ndim):
        raise _error(x, f"an index of {value._type} is not supported. Use ints, slices or a boolean mask")
    return value if value.dtype.kind == "b" else value.astype(INT64)


def _one_for_each_axis(x: Value, items: list[Any]) -> list[Any]:
    """`items` with the Ellipsis written out, and each mask as the positions of its true elements."""

    def is_mask(item: Any) -> bool:
        return isinstance(item, Value) and item.dtype.kind == "b"

    used = sum(item.ndim if is_mask(item) else item is not None and item is not Ellipsis for item in items)
    if used > x.ndim or sum(item is Ellipsis for item in items) > 1:
        raise _error(x, f"it has {x.ndim} axes. Give at most that many indices, and at most one `...`")
    result: list[Any] = []
    for item in items:
        if item is Ellipsis:
            result += [slice(None)] * (x.ndim - used)
        elif is_mask(item):
            axis = sum(earlier is not None for earlier in result)
            sizes = core.dims(x)[axis : axis + item.ndim]
            if shapes_differ(item._type.shape, (x._type.shape or ())[axis : axis + item.ndim]):
                raise _error(x, f"the mask is {item._type}. Give it the shape {sizes}")
            # The reshape fails at run time for a mask of another size.
            result.extend(core.op("NonZero", item if core.dims(item) == sizes else item.reshape(sizes)))
        else:
            result.append(item)
    return result


def _slice(x: Value, slices: dict[int, slice]) -> Value:
    flipped, cuts = [], []
    for axis, item in slices.items():
        start, stop, step = (_bound(x, bound) for bound in (item.start, item.stop, item.step))
        step = 1 if step is None else step
        if not isinstance(step, int) or step == 0:
            raise _error(x, f"the step of a slice is {step!r}. Use a Python int other than 0")
        if step < 0:
            # ONNX clamps the bounds of a backward slice unlike NumPy, so flip the axis and go forward.
            flipped.append(axis)
            start, stop, step = (None if start is None else -1 - start, None if stop is None else -1 - stop, -step)
        if start is not None or stop is not None or step != 1:
            cuts.append((0 if start is None else start, shapes.END if stop is None else stop, axis, step))
    x = shapes.flip(x, flipped) if flipped else x
    return core.op("Slice", x, *zip(*cuts, strict=True)) if cuts else x


def _bound(x: Value, bound: Any) -> Any:
    if isinstance(bound, Integral):
        return max(-shapes.END, min(int(bound), shapes.END - 1))
    if isinstance(bound, Value) and bound.dtype.kind in "iu" and bound.shape == ():
        return bound.astype(INT64)
    if bound is None or isinstance(bound, Dim):
        return bound
    raise _error(x, f"a slice has the bound {bound!r:.80}. Use an int, a dim or an integer scalar")


def _in_range(x: Value, axis: int, indices: Value) -> Value:
    size, known = core.dims(x)[axis], indices._array
    if isinstance(size, int) and known is not None and (wrong := known[(known < -size) | (known >= size)]).size:
        raise _error(x, f"axis {axis} has {size} elements, so index {wrong[0]} is out of range")
    return indices


def _gather_jointly(x: Value, picks: dict[int, Value], adjacent: bool) -> Value:
    """Several index arrays broadcast together. Their axes stay in place if adjacent, and else go first."""
    joint = reduce(lambda a, b: a + b, picks.values())
    tuples = core.op("Concat", *(shapes.expand_like(p, joint).unsqueeze(-1) for p in picks.values()), axis=-1)
    others = [axis for axis in range(x.ndim) if axis not in picks]
    result = core.op("GatherND", x.transpose([*picks, *others]), tuples)
    front = min(picks) if adjacent else 0
    order = list(range(result.ndim))
    return result.transpose(order[joint.ndim : joint.ndim + front] + order[: joint.ndim] + order[joint.ndim + front :])


def _error(x: Value, reason: str) -> IndexError:
    return IndexError(f"{x._graph.origin()}: cannot index {x._type}: {reason}.")
