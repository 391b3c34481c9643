"""Slices and transposes that a kernel reads in place, through an offset and strides."""

from collections.abc import Callable, Container, Sequence

from attrs import frozen

from builder._cpu.native.expressions import MAX_RANK, shape_of
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops import traits
from verify._exports import Shape, Size, product

# For each axis of a view, the axis of its input and the step along it. Then the first position on the input's axes.
_Mapping = tuple[Sequence[tuple[int, int]], dict[int, int]]
_BROADCAST = 0, 0


@frozen
class Access:
    """Where the elements of a value lie in the memory of `source`."""

    source: Value
    offset: Size
    strides: Shape


def is_view(value: Value) -> bool:
    """Whether the value can be read from the memory of its node's input, with neighbours that stay neighbours."""
    node = value._node
    if not node or node.foreign or node.failure_message or node.op not in _MAPPINGS:
        return False
    types = [value._type, node.x._type]
    plain = all(type_.shape is not None and len(type_.shape) <= MAX_RANK and not type_.containers for type_ in types)
    return plain and _MAPPINGS[node.op](node, value) is not None


def source_of(value: Value, views: Container[Value]) -> Value:
    while value._node and value in views:
        value = value._node.x
    return value


def access(value: Value, views: Container[Value], sizes: Callable[[Value], Shape]) -> Access:
    """Follows the `views` back from `value`. `sizes` gives the shape of the source, in the kernel's own symbols."""
    chain = []
    while value._node and value in views:
        chain.append(_MAPPINGS[value._node.op](value._node, value))
        value = value._node.x
    offset: Size = 0
    strides = contiguous(sizes(value))
    for axes, starts in filter(None, reversed(chain)):
        offset = sum((strides[axis] * start for axis, start in starts.items()), offset)
        strides = tuple(step and strides[axis] * step for axis, step in axes)
    return Access(value, offset, strides)


def contiguous(shape: Shape) -> Shape:
    return tuple(0 if size == 1 else product(shape[axis + 1 :]) for axis, size in enumerate(shape))


def _slice(node: Node, value: Value) -> _Mapping | None:
    shape, given = shape_of(node.x), {k: x._type.numbers for k, x in enumerate(node.inputs) if k and x is not None}
    if not given or None in given.values():
        return None
    begins, ends = given[1] or (), given[2] or ()
    axes, starts = [(axis, 1) for axis in range(len(shape))], {}
    steps = given.get(4) or [1] * len(begins)
    for begin, end, axis, step in zip(begins, ends, given.get(3) or range(len(begins)), steps, strict=True):
        axis %= len(shape)
        size = shape[axis]
        if not isinstance(size, int):
            return None
        positions = range(size)[begin:end:step]
        if not positions or len(positions) != shape_of(value)[axis]:
            return None
        axes[axis], starts[axis] = (axis, step * (len(positions) > 1)), positions[0]
    return (axes, starts) if _keeps_sizes(node, value, starts) else None


def _split(node: Node, value: Value) -> _Mapping | None:
    rank = len(shape_of(node.x))
    axis = node.attr("axis") % rank
    lengths = [(y._type.shape or [None] * rank)[axis] for y in node.outputs]
    fixed = [length for length in lengths if isinstance(length, int)]
    if fixed != lengths or sum(fixed) != shape_of(node.x)[axis] or not _keeps_sizes(node, value, [axis]):
        return None
    return [(each, 1) for each in range(rank)], {axis: sum(fixed[: value._index])}


def _keeps_sizes(node: Node, value: Value, cut: Container[int]) -> bool:
    pairs = zip(shape_of(node.x), shape_of(value), strict=True)
    return all(before == after or axis in cut for axis, (before, after) in enumerate(pairs))


def _transpose(node: Node, value: Value) -> _Mapping | None:
    shape, order = shape_of(node.x), list(node.attr("perm") or ())
    if order[-1:] != [len(shape) - 1] or shape_of(value) != tuple(shape[axis] for axis in order):
        return None
    return [(axis, 1) for axis in order], {}


def _reshape(node: Node, value: Value) -> _Mapping | None:
    """Only one that splits axes, or adds or drops those of size 1."""
    axes, parts = list[tuple[int, int]](), list(shape_of(value))
    for axis, size in reversed(list(enumerate(shape_of(node.x)))):
        step: Size = 1
        while step != size:
            if not parts or not isinstance(step, int):
                return None
            if step != 1 and not isinstance(size, int):  # a kernel reads each symbolic size from an input
                return None
            axes.append(_BROADCAST if parts[-1] == 1 else (axis, step))
            step *= parts.pop()
    return None if set(parts) - {1} else ([_BROADCAST] * len(parts) + axes[::-1], {})


_MAPPINGS: dict[str, Callable[[Node, Value], _Mapping | None]] = {
    **dict.fromkeys(traits.VIEWS - {"Identity"}, _reshape),
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
