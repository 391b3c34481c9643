"""Dependence analysis on the rows of a batch: where does one row of a value depend on other rows, or on their order?"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from builder._ir.node import Node
from builder._ir.value import Value
from builder._ir.walk import Live, passed_to, reachable
from builder._ops import traits
from builder._train.data.axes import Axes, indexed_sizes, pooled_sizes
from builder._train.data.reductions import reduce_op_of
from builder._train.data.row_loops import nodes_in_row_loops
from verify._exports import Size, Symbolic, is_float


class RowDependence:
    """Follows the rows through a graph, given that the feeds `cut` hold them along the axes named in `rows`.

    A condition that depends on the batch does not count as mixing rows, since it is meant to be decided for each batch.
    """

    def __init__(self, live: Live, axes: Axes, rows: Collection[str], cut: Iterable[Value]) -> None:
        self._live, self._axes, self._rows = live, axes, set(rows)
        self.has_fixed_batch = False
        self.row_dependent = live.downstream(cut)
        self._edges = [(source, value) for source, value in live.dependencies() if _carries_data(source, value)]

    @classmethod
    def along(cls, live: Live, axes: Mapping[str, int]) -> "RowDependence":
        """Analyzes rows that lie along these `axes` of the feeds."""
        inputs = [leaf for leaf in live.leaves if leaf._kind == "input"]
        cut, named = [value for value in inputs if value.name in axes], Axes(live, inputs)
        sizes = [value._type.shape[axes[value.name]] for value in cut if value._type.shape]
        dependence = cls(live, named, {axis for size in sizes for axis in named.of(size)}, cut)
        dependence.has_fixed_batch = any(isinstance(size, int) for size in sizes)
        return dependence

    def row_axes(self, value: Value) -> list[int]:
        """Returns the axes of `value` that are known to hold rows."""
        return [axis for axis, size in enumerate(value._type.shape or ()) if self.counts_rows(size)]

    def counts_rows(self, size: object) -> bool:
        return not self._rows.isdisjoint(self._axes.of(size))

    def may_have_rows(self, value: Value) -> bool:
        shape = value._type.shape
        if shape is None and value._node and value._node.branches and value.name.endswith(".kept"):
            return any(map(self.may_have_rows, passed_to(value)))  # it may be a weight that a backward pass reads
        opaque = shape is None or any(map(self._axes.is_opaque, shape))
        return bool(self.row_axes(value)) or (opaque and value in self.row_dependent)

    def is_other_size(self, value: Value) -> bool:
        """Whether the value is known to hold only sizes of axes that have no rows."""
        sizes = value._type.contents or (None,)
        return not any(size is None or self.counts_rows(size) or self._axes.is_opaque(size) for size in sizes)

    def is_row_count(self, value: Value) -> bool:
        """Whether the value is one size in proportion to the rows, so that it adds up over the batches."""
        match value._type.contents:
            case (Symbolic() as size,):
                factors = [[Symbolic((((symbol,), 1),)) for symbol in symbols] for symbols, _ in size.terms]
                counts = [[factor for factor in term if self.counts_rows(factor)] for term in factors]
                return all(len(term) == 1 and self._axes.is_plain(term[0]) for term in counts)
        return False

    def first_mixing_node(self, results: Sequence[Value]) -> Node | None:
        """Returns the first node on the way to `results` whose rows depend on each other, if there is one."""
        mixed = self._mixed & self._needed_by(results)
        return next((node for node in self._live.nodes if node.y in mixed and self.row_axes(node.y)), None)

    def first_order_dependent_node(self, results: Sequence[Value]) -> Node | None:
        """Returns the first node that makes `results` depend on the order of the rows, if there is one."""
        needed, nodes = self._needed_by(results), self._live.nodes
        counted = [node.y for node in nodes if node.op == "Range" and self.may_have_rows(node.y)]
        found = [
            y
            for node in nodes
            if node.op in traits.FINDS_POSITIONS and self.may_have_rows(node.x)
            for y in node.outputs
        ]
        # As in x[arange(N), label], these move with their rows, unless other indices are appended to them.
        own = reachable([*counted, *found], (edge for edge in self._edges if not self._appends_rows(edge[1]._node)))
        numbering = (edge for edge in self._edges if edge[1].dtype.kind == "i" and not _is_index(*edge))
        numbers = reachable(filter(self.row_axes, counted), numbering)
        fed = reachable([leaf for leaf in self._live.leaves if leaf._kind == "input"], self._edges)
        for node in nodes:
            if needed.isdisjoint(node.outputs) or node in self._per_row:
                continue
            moves = node.op in traits.INDEXING and node.operands[1] in own
            if not moves and any(map(self.counts_rows, indexed_sizes(node))):
                return node
            if self._groups_rows(node):
                return node
            if not node.frames and not numbers.isdisjoint(node.operands) and self._reads_positions(node, numbers, fed):
                return node
        return None

    def _reads_positions(self, node: Node, numbers: set[Value], fed: set[Value]) -> bool:
        """Whether the node uses the `numbers` of the rows as data: in a sum, to look up a table, or to match a feed."""
        if node.op in traits.INDEXING:
            return not self.may_have_rows(node.x)
        if node.op in traits.BROADCASTING and node.y.dtype.kind == "b":
            return any(x in fed and x not in numbers for x in node.operands)
        return (node.op == "Cast" or node.op in traits.BROADCASTING) and is_float(node.y.dtype)

    def _groups_rows(self, node: Node) -> bool:
        """Whether the node is a Reshape that puts neighbouring rows together, as from [N, 2] to [N/2, 4]."""
        if node.op != "Reshape" or not any(self._axes.is_plain(size) for size in self._sizes(node.x)):
            return False
        return any(str(size).startswith("floor(") and self._axes.of(size) <= self._rows for size in self._sizes(node.y))

    def _needed_by(self, results: Sequence[Value]) -> set[Value]:
        return reachable(results, ((value, source) for source, value in self._edges))

    def _sizes(self, value: Value) -> list[Size]:
        return [size for size in value._type.shape or () if self.counts_rows(size)]

    def _appends_rows(self, node: Node | None) -> bool:
        return node is not None and node.op == "Concat" and any(map(self.counts_rows, pooled_sizes(node)))

    @cached_property
    def pairwise(self) -> Value | None:
        """The first value with an element for each pair of rows, if there is one."""
        return next((y for node in self._live.nodes for y in node.outputs if len(self.row_axes(y)) > 1), None)

    def concatenates_along(self, value: Value) -> int | None:
        """Returns the axis along which the batches' values concatenate to the value for all rows, if there is one."""
        sizes = self._sizes(value)
        return (
            self.row_axes(value)[0]
            if len(sizes) == 1 and self._axes.is_plain(sizes[0]) and self.is_row_independent(value)
            else None
        )

    def is_row_independent(self, value: Value) -> bool:
        """Whether each row of the value is independent of the batch's other rows and of its own position."""
        return value not in self._mixed and value not in self._positional

    def drops_rows(self, node: Node) -> bool:
        """Whether the node takes the rows' axis away, as a sum over it does."""
        return any(map(self.may_have_rows, node.operands)) and not self.may_have_rows(node.y)

    @cached_property
    def summaries(self) -> set[Value]:
        """The sums, means and extremes over the rows, and the values that are made from them."""
        reduced = [node.y for node in self._live.nodes if reduce_op_of(node) and self.drops_rows(node)]
        return reachable([y for y in reduced if y._node not in self._per_row], self._edges)

    @cached_property
    def _per_row(self) -> set[Node]:
        return nodes_in_row_loops(self._live, self.row_axes, self.may_have_rows)

    @cached_property
    def _mixed(self) -> set[Value]:
        mixed = [y for node in self._live.nodes if self._mixes(node) for y in node.outputs]
        return reachable(mixed, self._edges)

    @cached_property
    def _positional(self) -> set[Value]:
        """Values made from the positions of rows in their batch, other than the rows that those pick."""
        made = [
            node.y
            for node in self._live.nodes
            if (node.op == "Range" and self.row_axes(node.y)) or (node.op == "NonZero" and self.may_have_rows(node.x))
            if node not in self._per_row
        ]
        edges = [(x, y) for x, y in self._edges if not (y._node and _is_index(x, y) and self.may_have_rows(y._node.x))]
        return reachable(made, edges)

    def _mixes(self, node: Node) -> bool:
        if node.frames or node.op in ("Shape", "Size") or _is_assertion(node) or node in self._per_row:
            return False
        if len(self.row_axes(node.y)) > 1 or self.drops_rows(node) or self._groups_rows(node):
            return True
        if node.op in traits.BROADCASTING or node.op == "Cast":  # the number of rows as data, and not as a shape
            counted = any(self.counts_rows(size) for x in node.operands for size in x._type.contents or ())
            return counted and (is_float(node.y.dtype) or self.may_have_rows(node.y))
        if node.op in traits.INDEXING and node.operands[1] in self._positional:
            return False
        return any(self._along_rows(node, [*indexed_sizes(node), *pooled_sizes(node)]))

    def _along_rows(self, node: Node, sizes: Iterable[Size]) -> Iterator[bool]:
        """Tells for each size whether it counts rows. If their axis is unknown, as after a mask, it is the first."""
        for size in sizes:
            lost = node.x in self.row_dependent and not self.row_axes(node.x) and self._axes.is_opaque(size)
            yield self.counts_rows(size) or (lost and (node.x._type.shape or ())[:1] == (size,))


def _carries_data(source: Value, value: Value) -> bool:
    node = value._node
    if node is None:
        return True
    return not (node.op in ("Shape", "Size") or _is_assertion(node) or (node.branches and source is node.x))


def _is_assertion(node: Node) -> bool:
    """Whether the node is a run-time assertion: it fails on bad data, and else gives a constant."""
    return node.failure_message is not None and node.x._array is not None and node.x._array.size == 1


def _is_index(source: Value, value: Value) -> bool:
    return value._node is not None and value._node.op in traits.INDEXING and source is value._node.operands[1]
