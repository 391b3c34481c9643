"""The symbolic axes of the feeds, and what each node does along them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from weakref import WeakKeyDictionary

from builder._ir.node import Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops import traits
from builder._ops.contrib.expansion import expansion
from verify._exports import Size, Symbolic, unknowns_in


class Axes:
    """Groups the symbols in the shapes of `inputs`: those that some node needs to be equal are one axis.

    An axis is named by one of its symbols. `pinned` holds each axis that some node needs to equal a fixed size.
    """

    def __init__(self, live: Live, inputs: Iterable[Value]) -> None:
        sizes = [size for value in inputs for size in value._type.shape or ()]
        self._axis = {symbol: symbol for size in sizes for symbol in _symbols(size)}
        self._mentioned = cache(self._mentioned_in)
        pins = []
        for node in live.nodes:
            for pair in _equal_sizes(node):
                symbols = [symbol for size in pair if self.is_plain(size) for symbol in self._mentioned(size)]
                joined = {self._axis[symbol] for symbol in symbols}
                if len(joined) > 1:
                    self._axis = {s: min(joined) if axis in joined else axis for s, axis in self._axis.items()}
                if any(isinstance(size, int) and size != 1 for size in pair):
                    pins += [(symbol, node) for symbol in symbols]
        self.pinned = {self._axis[symbol]: node for symbol, node in reversed(pins)}

    def of(self, size: object) -> set[str]:
        """Returns the axes that a size is a function of."""
        return {self._axis[symbol] for symbol in self._mentioned(size)} if isinstance(size, Symbolic) else set()

    def names(self, axis: str) -> list[str]:
        """Returns the names that the inputs give to an axis."""
        return [symbol for symbol, own in self._axis.items() if own == axis and not symbol.startswith("\0")]

    def is_plain(self, size: Size) -> bool:
        """Whether the size is the length of an axis, and no multiple or other function of it."""
        if isinstance(size, int) or len(size.terms) > 1:
            return False
        ((symbols, coefficient),) = size.terms
        if size.broadcast_of:
            return all(map(self.is_plain, size.broadcast_of))
        return coefficient == len(symbols) == 1 and symbols[0] in self._axis

    def is_opaque(self, size: Size) -> bool:
        """Whether inference has lost track of the size, so that it may be any axis."""
        return isinstance(size, Symbolic) and not (self._mentioned(size) and unknowns_in(size) <= self._axis.keys())

    def _mentioned_in(self, size: Size) -> list[str]:
        """Returns the inputs' symbols in a size. A function such as `floor(T/2)` is a symbol whose name is parsed."""
        words = [[symbol] if symbol in self._axis else re.split(r"[-+*/(),]", symbol) for symbol in _symbols(size)]
        return [word for group in words for word in group if word in self._axis]


def indexed_sizes(node: Node) -> list[Size]:
    """Returns the sizes of the axes along which a node's result depends on the positions of the elements."""
    shape, result = _shape(node.input(0)), _shape(node.y)
    if node.foreign:  # a fused node may count positions, as a causal mask does, and what it mixes has an order then
        inner = _inner_nodes(node)
        counted = [size for part in inner if part.op == "Range" for size in _shape(part.y)]
        return counted + [size for part in inner for size in (*indexed_sizes(part), *pooled_sizes(part))]
    if not shape or node.frames:
        return []
    match node.op:
        case "Gather" | "GatherElements":
            return [shape[node.attr("axis")]]
        case "Scatter" | "ScatterElements":
            return [shape[node.attr("axis")], *_at(node.input(1), [node.attr("axis")])]
        case "GatherND" | "ScatterND":
            *scattered, depth = _shape(node.input(1)) or [0]
            start = node.attrs.get("batch_dims", 0)
            picked = shape[start : start + depth] if isinstance(depth, int) else ()
            return [*picked, *(scattered if node.op == "ScatterND" else ())]
        case "Slice":
            axes = _numbers(node.input(3)) if node.input(3) is not None else node.attrs.get("axes")
            axes = range(len(node.attrs.get("starts") or _contents(node.input(1)))) if axes is None else axes
            steps = _numbers(node.input(4)) or [1] * len(axes)
            return [
                shape[a] for a, step in zip(axes, steps, strict=False) if step != 1 or _at(node.y, [a]) != [shape[a]]
            ]
        case "Split":
            return [shape[node.attr("axis")]]
        case "Pad" | "Resize":
            return [size for size, new in zip(shape, result, strict=False) if size != new and not unknowns_in(new)]
        case "CumSum" | "CumProd":
            return _at(node.x, _numbers(node.input(1)))
        case "Attention" if node.attrs.get("is_causal"):
            return [shape[-2]]
        case "ReverseSequence":
            return [shape[node.attr("time_axis")]]
        case op if op in traits.RECURRENT:
            return [shape[node.attrs.get("layout", 0)]]
        case op if op in traits.WINDOWED:
            return list(shape[2:])
        case op if op in traits.LOSSES:
            return _at(node.x, [1])
    return []


def pooled_sizes(node: Node) -> list[Size]:
    """Returns the sizes of the axes that a node keeps but mixes, as Softmax does its own."""
    shape = _shape(node.input(0))
    if not shape:
        return []
    match node.op:
        case "Softmax" | "LogSoftmax" | "Hardmax" if node.opset < 13:
            return list(shape[node.attr("axis") :])
        case "Softmax" | "LogSoftmax" | "Hardmax" | "LpNormalization" | "TopK":
            return [shape[node.attr("axis")]]
        case "Concat":
            return [size for x in node.operands for size in _at(x, [node.attr("axis")])]
        case "LayerNormalization" | "RMSNormalization":
            return list(shape[node.attr("axis") :])
        case "MeanVarianceNormalization":
            return _at(node.x, node.attr("axes"))
        case "BatchNormalization" if node.attrs.get("training_mode"):
            return [shape[0], *shape[2:]]
        case "InstanceNormalization" | "GroupNormalization" | "Attention" | "LRN":
            return list(shape[1:])
        case "Unique":
            return list(shape)
    return []


def _equal_sizes(node: Node) -> Iterator[Sequence[Size]]:
    """Yields sets of sizes that are equal whenever the node runs, unless one is 1."""
    for part in _inner_nodes(node) if node.foreign else ():
        yield from _equal_sizes(part)
    if not (node.op in traits.BROADCASTING or node.op in _TIES_SIZES):
        return
    shapes = [_shape(x) for x in node.inputs]
    first, second, result = shapes[0], _shape(node.input(1)), _shape(node.y)
    if node.op in traits.BROADCASTING:
        for back in range(1, len(result) + 1):
            yield [shape[-back] for shape in shapes if len(shape) >= back]
    elif node.op == "MatMul" and first and second:
        yield first[-1], second[-min(2, len(second))]
        yield from zip(first[-3::-1], second[-3::-1], strict=False)
    elif node.op == "Gemm" and first and second:
        yield first[not node.attr("transA")], second[node.attr("transB")]
    elif node.op == "Einsum":
        yield from _sizes_by_letter(node).values()
    elif node.op == "Concat" and result:
        axis = node.attr("axis") % len(result)
        yield from ([shape[i] for shape in shapes if shape] for i in range(len(result)) if i != axis)
    elif node.op in traits.LOSSES:
        yield from zip((*first[:1], *first[2:]), second, strict=False)
        yield (*first[1:2], *_shape(node.input(2)))
    elif node.op in traits.RECURRENT and first and not node.attrs.get("layout"):
        yield first[1], *_shape(node.input(4)), *_at(node.input(5), [1]), *_at(node.input(6), [1])
    elif node.op in ("Reshape", "Identity"):
        # Only the names change, as when a loss gives its target the shape of its input.
        old, new = ([size for size in shape if size != 1] for shape in (first, result))
        pairs = list(zip(old, new, strict=False))
        renamed = [(a, b) for a, b in pairs if a != b and a not in new and b not in old]
        if len(old) == len(new) and (
            len(renamed) == 1 or not any(isinstance(s, int) for pair in renamed for s in pair)
        ):
            yield from renamed


_TIES_SIZES = frozenset(
    {"MatMul", "Gemm", "Einsum", "Concat", "Reshape", "Identity", *traits.LOSSES, *traits.RECURRENT}
)


_INNER_NODES: WeakKeyDictionary[Node, list[Node]] = WeakKeyDictionary()


def _inner_nodes(node: Node) -> list[Node]:
    """The nodes of a foreign node's decomposition, if it has one."""
    if node not in _INNER_NODES:
        expanded = expansion(node)
        _INNER_NODES[node] = expanded[1].nodes if expanded else []
    return _INNER_NODES[node]


def _sizes_by_letter(node: Node) -> dict[str, list[Size]]:
    equation, sizes = node.attr("equation"), dict[str, list[Size]]()
    terms = (equation.decode() if isinstance(equation, bytes) else equation).replace(" ", "").partition("->")[0]
    for term, shape in zip(terms.split(","), map(_shape, node.operands), strict=True):
        before, _, after = term.partition("...")
        for letter, size in (*zip(before, shape, strict=False), *zip(after[::-1], shape[::-1], strict=False)):
            sizes.setdefault(letter, []).append(size)
    return sizes


def _shape(value: Value | None) -> Sequence[Size]:
    return () if value is None else value._type.shape or ()


def _at(value: Value | None, axes: Iterable[int]) -> list[Size]:
    shape = _shape(value)
    return [shape[axis] for axis in axes if -len(shape) <= axis < len(shape)]


def _numbers(value: Value | None) -> Sequence[int]:
    return () if value is None else value._type.numbers or ()


def _contents(value: Value | None) -> Sequence[object]:
    return () if value is None else value._type.contents or ()


def _symbols(size: Size) -> list[str]:
    return [] if isinstance(size, int) else [symbol for symbols, _ in size.terms for symbol in symbols]
