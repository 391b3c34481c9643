"""The cotangents of a tensor's slices, joined by one Concat instead of each being padded with zeros and added."""

from collections.abc import Iterator

from attrs import evolve, frozen

from builder._autodiff.cotangent import Cotangent
from builder._ir.array import core
from builder._ir.value import Value


@frozen(eq=False)
class _Part:
    whole: Cotangent
    inner: Value
    start: int
    stop: int
    size: int


class Parts:
    """Holds back the contributions that are zero outside a fixed range of one axis, until all have arrived."""

    def __init__(self) -> None:
        self._held: dict[Value, dict[tuple[int, int], list[_Part]]] = {}  # by the axis and the flag's identity

    @property
    def values(self) -> list[Value]:
        return list(self._held)

    def hold(self, value: Value, g: Cotangent) -> bool:
        """Keeps the contribution `g` to `value`, if it is such a part."""
        node = g.value._node
        while node and node.op == "Identity" and not node.stops_gradient and not node.custom_gradient:
            node = node.x._node
        if not node or node.op != "Pad" or node.attr("mode") != "constant" or node.input(2) is not None:
            return False
        pads, axes = (None if x is None else x._type.numbers for x in (node.input(1), node.input(3)))
        if not pads or not axes or len(axes) > 1 or min(pads) < 0 or node.custom_gradient or node.x.shape is None:
            return False
        length = node.x.shape[axes[0]]
        if not isinstance(length, int) or node.frame is not value._graph.frame:
            return False
        part = _Part(g, node.x, pads[0], pads[0] + length, length + sum(pads))
        self._held.setdefault(value, {}).setdefault((axes[0], id(g.reached)), []).append(part)
        return True

    def release(self, value: Value) -> Iterator[Cotangent]:
        """Yields contributions with the sum of those that were held for `value`."""
        for (axis, _), parts in self._held.pop(value, {}).items():
            runs: list[list[_Part]] = []  # of parts that follow each other
            ending: dict[int, list[list[_Part]]] = {}
            for part in sorted(parts, key=lambda part: part.start):
                if not ending.get(part.start):
                    runs.append([])
                run = ending[part.start].pop() if ending.get(part.start) else runs[-1]
                run.append(part)
                ending.setdefault(part.stop, []).append(run)
            yield from (_joined(run, axis) for run in runs)


def _joined(run: list[_Part], axis: int) -> Cotangent:
    first, last = run[0], run[-1]
    if first is last:
        return first.whole
    with first.inner._graph.deriving(first.whole.value._origin):
        joined = core.op("Concat", *(part.inner for part in run), axis=axis)
        pads = [first.start, last.size - last.stop]
        value = joined.pad(pads, axes=[axis]) if any(pads) else joined
    return evolve(first.whole, value=value, is_masked=all(part.whole.is_masked for part in run), unmasked=None)
