"""The gradient of an embedding. ScatterElements takes 10 ns for each element, and Gather copies whole rows."""

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.literals import lift
from builder._ir.value import Value
from verify._exports import INT64

FEW_ROWS = 64


def by_product(g: Value, positions: Value, rows: int, guards: str | None) -> Value:
    """For a table of few rows. A NaN in `g` spreads to all of them."""
    chosen = core.guard(op("Gather", core.arange(g._graph, rows), positions), guards)
    return op("Gemm", (core.arange(g._graph, rows).unsqueeze(1) == chosen).astype(g.dtype), g)


def by_first_uses(g: Value, positions: Value, rows: int, guards: str | None) -> Value:
    """Only the repeats of a position are scattered, onto its first use. The table then gathers from those."""
    count = core.dims(g)[0]
    uses = core.arange(g._graph, count)
    unused = op("Expand", lift(g._graph, count, INT64), [rows])
    firsts = core.guard(op("ScatterElements", unused, positions, uses, reduction="min"), guards)
    leaders = op("Gather", firsts, positions)
    repeats = op("NonZero", leaders != uses).ravel()
    added = op("Gather", g, repeats)
    targets = op("Expand", op("Gather", leaders, repeats).unsqueeze(1), op("Shape", added))
    return op("Gather", op("ScatterElements", g.pad([0, 1], axes=[0]), targets, added, reduction="add"), firsts)
