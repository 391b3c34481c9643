"""Einsum, decomposed into matrix products."""

import math
from collections.abc import Collection, Sequence

from attrs import frozen

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.common import ranked
from builder._ops.decompositions import decomposition
from builder._ops.gradients import REMARKS

# A letter, or for an axis under the ellipsis its place from the end, so that such axes align as in a broadcast.
Label = str | int


@frozen(eq=False)
class _Term:
    value: Value
    labels: Sequence[Label]

    def sizes(self, labels: Sequence[Label]) -> core.Dims:
        return [core.dims(self.value)[self.labels.index(label)] for label in labels]

    def arranged(self, labels: Sequence[Label]) -> Value:
        """The axes in the order of `labels`, with one of size 1 for each that the term lacks."""
        moved = self.value.transpose([self.labels.index(label) for label in labels if label in self.labels])
        return moved.unsqueeze([axis for axis, label in enumerate(labels) if label not in self.labels])

    def summed_to(self, kept: Collection[Label]) -> "_Term":
        """With diagonals taken, and summed over the labels that are not `kept`."""
        x, labels = self.value, self.labels
        for axis, label in enumerate(labels):
            if (first := labels.index(label)) < axis:
                line = core.arange(x._graph, core.dims(x)[axis])
                along = [line.unsqueeze(list(range(1, x.ndim - each))) for each in (first, axis)]
                x = where(along[0] == along[1], x, 0)
        gone = [axis for axis, label in enumerate(labels) if label not in kept or labels.index(label) < axis]
        summed = op("ReduceSum", x, gone, keepdims=0) if gone else x
        return _Term(summed, [label for axis, label in enumerate(labels) if axis not in gone])


REMARKS["Einsum"] = "An operand under an ellipsis needs a known rank."


@decomposition("Einsum")
def _einsum(node: Node) -> Value:
    inputs, arrow, output = node.attr("equation").replace(" ", "").partition("->")
    terms = [_read_term(text, x) for text, x in zip(inputs.split(","), node.operands, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1))
    wanted = _labels(output, max(sum(isinstance(label, int) for label in term.labels) for term in terms))

    def needed_by(others: Sequence[_Term]) -> set[Label]:
        return {*wanted, *(label for other in others for label in other.labels)}

    result, *rest = (term.summed_to(needed_by([other for other in terms if other is not term])) for term in terms)
    for position, term in enumerate(rest):
        result = _contract(result, term, needed_by(rest[position + 1 :]))
    return result.arranged(wanted)


def _read_term(text: str, x: Value) -> _Term:
    letters = len(text.replace("...", ""))
    x = ranked(x, None if "..." in text else letters)
    return _Term(x, _labels(text, x.ndim - letters))


def _labels(text: str, elided: int) -> list[Label]:
    before, ellipsis, after = text.partition("...")
    return [*before, *range(-elided if ellipsis else 0, 0), *after]


def _contract(a: _Term, b: _Term, kept: Collection[Label]) -> _Term:
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = [*batch, *rows, *columns]
    if not inner:
        return _Term(a.arranged(labels) * b.arranged(labels), labels)
    a, b = _stretched(a, b, inner), _stretched(b, a, inner)
    product = _as_matrices(a, batch, rows, inner) @ _as_matrices(b, batch, inner, columns)
    sizes = [*core.dims(product)[:-2], *a.sizes(rows), *b.sizes(columns)]
    return _Term(product if len(rows) == len(columns) == 1 else product.reshape(sizes), labels)


def _stretched(term: _Term, other: _Term, inner: Sequence[Label]) -> _Term:
    """A summed axis of size 1 broadcasts in Einsum, but not in MatMul."""
    pairs = zip(inner, term.sizes(inner), other.sizes(inner), strict=True)
    wider = {label: size for label, own, size in pairs if own != size and (own == 1 or not isinstance(own, int))}
    if not wider:
        return term
    return _Term(op("Expand", term.value, [wider.get(label, 1) for label in term.labels]), term.labels)


def _as_matrices(term: _Term, batch: Sequence[Label], rows: Sequence[Label], columns: Sequence[Label]) -> Value:
    x = term.arranged([*batch, *rows, *columns])
    if len(rows) == len(columns) == 1:
        return x
    return x.reshape(*term.sizes(batch), math.prod(term.sizes(rows)), math.prod(term.sizes(columns)))
