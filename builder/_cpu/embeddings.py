"""The gradient of an embedding. ScatterElements takes 10 ns for each element, and Gather copies whole rows."""

from collections.abc import Sequence

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.copy import CopyHooks
from builder._ir.literals import lift
from builder._ir.node import Node
from builder._ir.value import Value
from builder._passes.simplify import Identities
from verify._exports import FLOAT32, INT64

_FEW_ROWS = 64


class EmbeddingGradients(CopyHooks):
    """Replaces a ScatterElements that makes one of the `cotangents` by adding whole rows to a matrix of zeros."""

    def __init__(self, cotangents: set[Value], identities: Identities) -> None:
        self.assumes_finite_gradients = False
        self._cotangents, self._identities = cotangents, identities

    def before_node(self, node: Node) -> Sequence[Value] | None:
        if node.op != "ScatterElements" or node.y not in self._cotangents:
            return None
        table, indices, g = node.operands
        shape = core.fixed_shape(table)
        is_sum = node.attr("reduction") == "add" and node.attr("axis") == 0 and core.same_shape(indices, g)
        if not (is_sum and core.is_filled_with(table, 0)):
            return None
        expand, g = self._identities.producer(self.copy[indices], "Expand"), self.copy[g]
        if not (expand and shape and len(shape) == 2 and g.dtype == FLOAT32):
            return None
        if g.shape[1] != shape[1] or expand.x.shape != (g.shape[0], 1):
            return None
        self.assumes_finite_gradients |= shape[0] <= _FEW_ROWS
        form = _by_product if shape[0] <= _FEW_ROWS else _by_first_uses
        return [core.shaped_like(form(g, expand.x.ravel().astype("int64"), shape[0], node.failure_message), node.y)]


def _by_product(g: Value, positions: Value, rows: int, failure_message: str | None) -> Value:
    """Multiplies `g` by a one-hot matrix, for a table of few rows. A NaN in `g` spreads to all rows."""
    chosen = core.on_failure(op("Gather", core.arange(g._graph, rows), positions), failure_message)
    return op("Gemm", (core.arange(g._graph, rows).unsqueeze(1) == chosen).astype(g.dtype), g)


def _by_first_uses(g: Value, positions: Value, rows: int, failure_message: str | None) -> Value:
    """Only the repeats of a position are scattered, onto its first use. The table then gathers from those."""
    count = core.dims(g)[0]
    uses = core.arange(g._graph, count)
    unused = op("Expand", lift(g._graph, count, INT64), [rows])
    firsts = core.on_failure(op("ScatterElements", unused, positions, uses, reduction="min"), failure_message)
    leaders = op("Gather", firsts, positions)
    repeats = op("NonZero", leaders != uses).ravel()
    added = op("Gather", g, repeats)
    targets = op("Expand", op("Gather", leaders, repeats).unsqueeze(1), op("Shape", added))
    return op("Gather", op("ScatterElements", g.pad([0, 1], axes=[0]), targets, added, reduction="add"), firsts)
