"""Gradient rules for the two products in a batch norm. They use that a centred image sums to zero.

Differentiating each op would add up three cotangents for the centred image, and then centre their sum.
"""

from builder._autodiff.custom import custom_gradient
from builder._cpu.layout import Layout, is_per_channel, reduced_axes
from builder._ir.array import reductions
from builder._ir.literals import lift
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.broadcast import sum_to
from builder._ops.versions import Rewritten


class BatchNorms:
    """A rewrite that follows images in HWNC order from the means of their channels to the centred images' products."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        # Each maps a value to the image that it is derived from.
        self._means: dict[Value, Value] = {}
        self._centred: dict[Value, Value] = {}
        self._squares: dict[Value, Value] = {}

    def __call__(self, node: Node) -> Rewritten:
        match node.op, node.operands:
            case "ReduceMean", [x, *_] if x in self._layout and reduced_axes(node) == {0, 2, 3}:
                if x in self._squares:
                    return self._variance(node, self._squares[x])
                return self._record(node, self._means, x)
            case "Unsqueeze" | "Reshape", [mean, *_] if mean in self._means:
                self._means[node.y] = self._means[mean]
            case "Sub", [x, mean] if self._means.get(mean) is x and is_per_channel(mean, x):
                return self._record(node, self._centred, x)
            case "Mul", [a, b] if a in self._centred and a is b:
                return self._record(node, self._squares, a)
            case "Mul", [a, b] if a in self._centred and is_per_channel(b, a):
                return self._scaled(node, a, b)
            case "Mul", [a, b] if b in self._centred and is_per_channel(a, b):
                return self._scaled(node, b, a)
        return None

    def _record(self, node: Node, table: dict[Value, Value], image: Value) -> Rewritten:
        results = self._layout.propagate(node)
        table.update(dict.fromkeys(results or (), image))
        return results

    def _images(self, centred: Value) -> tuple[Value, Value]:
        return self._layout.to_hwnc(centred), self._layout.to_hwnc(self._centred[centred])

    def _variance(self, node: Node, image: Value) -> Rewritten:
        (variance,) = self._layout.propagate(node) or ()
        centred, x = self._images(image)

        def rule(g: Value) -> Value:
            return centred * self._layout.per_channel(2 * g / _count(x), x)

        return [custom_gradient(x._graph, variance, [x], rule)]

    def _scaled(self, node: Node, image: Value, scale: Value) -> Rewritten:
        centred, x = self._images(image)
        factor = self._layout.per_channel(scale, x)

        def rule(g: Value) -> list[Value]:
            # The sum is written as that for a bias is, so that the two merge.
            mean = sum_to(g, factor).reshape(-1, x.shape[3]).sum(0) / _count(x)
            return [(g - self._layout.per_channel(mean, x)) * factor, sum_to(g * centred, factor)]

        return [self._layout.to_nchw(custom_gradient(x._graph, centred * factor, [x, factor], rule), node.y)]


def _count(image: Value) -> Value:
    return lift(image._graph, reductions.count_along(image, [0, 1, 2]), image.dtype)
