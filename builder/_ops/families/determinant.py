"""Det, whose gradient is the matrix of cofactors. ONNX has no inverse, and a singular matrix has none either."""

from builder._ir.array import core, shapes
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import ranked
from builder._ops.gradients import REMARKS, gradient

_MAX_BY_MINORS = 8

REMARKS["Det"] = (
    "It needs the rank of X, and is right for singular matrices too. With a symbolic size n it takes n⁴ elements of "
    f"memory. With a fixed size above {_MAX_BY_MINORS} it takes n², but second derivatives need a regular matrix."
)


@gradient("Det")
def cofactors(node: Node, g: Value) -> Value:
    x = ranked(node.x)
    fixed = [size for size in core.dims(x)[-2:] if isinstance(size, int) and size > _MAX_BY_MINORS]
    return g.unsqueeze([-2, -1]) * (_by_reflections(x, fixed[0]) if fixed else _by_minors(x))


def _by_minors(x: Value) -> Value:
    line = core.arange(x._graph, core.dims(x)[-1])
    others = line[:-1] + (line[:-1] >= line.unsqueeze(1)).astype("int64")  # row i lists all but i
    minors = op("Gather", op("Gather", x, others, axis=-2), others, axis=-1).swapaxes(-3, -2)
    signs = (1 - line % 2 * 2).astype(x.dtype)
    return signs.unsqueeze(1) * signs * core.shaped_like(op("Det", minors), x)


def _by_reflections(x: Value, size: int) -> Value:
    """With X = QR, the adjugate is det(Q) adj(R) Qᵀ. Neither factor needs a division by a pivot."""
    line = core.arange(x._graph, size)
    identity = (line.unsqueeze(1) == line).astype(x.dtype)
    rest, rows = op("Concat", x, shapes.expand_like(identity, x), axis=-1), []  # becomes [R, Qᵀ], row by row
    for done in range(size):
        column = rest[..., :1]
        norm = op("ReduceL2", column, [-2], keepdims=1)
        shift = where(norm == 0, 1, where(column[..., :1, :] < 0, -norm, norm))
        normal = column / shift + identity[: size - done, :1]
        rest = rest - normal * (2 / (normal * normal).sum(-2, keepdims=True) * (normal.swapaxes(-1, -2) @ rest))
        rows.append(rest[..., :1, :])
        rest = rest[..., 1:, 1:]
    # Back substitution, with every row kept multiplied by the determinant of the corner solved so far.
    last = rows.pop()
    corner, solved = last[..., :1], last[..., 1:]
    for row in reversed(rows):
        pivot, above, target = row[..., :1], row[..., 1:-size], row[..., -size:]
        corner, solved = pivot * corner, op("Concat", corner * target - above @ solved, pivot * solved, axis=-2)
    return (-solved if size % 2 else solved).swapaxes(-1, -2)
