"""Gradient rules for the two products in a batch norm. They use that a centred image sums to zero.

Differentiating each op would add up three cotangents for the centred image, and then centre their sum.
"""

import math
from collections.abc import Callable, Sequence

from builder._autodiff.custom import Gradients, custom_gradient
from builder._cpu.layout import Layout, reduced_axes
from builder._ir.array import core
from builder._ir.literals import lift
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.broadcast import sum_to
from builder._ops.families.normalizations import per_channel
from builder._ops.versions import Rewritten, emit_at
from verify._exports import FLOAT32


class BatchNorms:
    """A rewrite that follows images and signals from the means of their channels to the centred values' products."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        # Each maps a value to the one that it is derived from.
        self._means: dict[Value, Value] = {}
        self._centred: dict[Value, Value] = {}
        self._squares: dict[Value, Value] = {}

    def __call__(self, node: Node) -> Rewritten:
        match node.op, node.operands:
            case "ReduceMean", [x, *_] if _keeps_only_channels(node):
                if x in self._squares:
                    return [self._variance(node, self._squares[x])]
                return self._record(node, self._means, x)
            case "Unsqueeze" | "Reshape", [mean, *_] if mean in self._means:
                self._means[node.y] = self._means[mean]
            case "Sub", [x, mean] if self._means.get(mean) is x and _is_per_channel(mean, x):
                return self._record(node, self._centred, x)
            case "Mul", [a, b] if a in self._centred and a is b:
                return self._record(node, self._squares, a)
            case "Mul", [a, b] if a in self._centred and _is_per_channel(b, a):
                return [self._scaled(node, a, b)]
            case "Mul", [a, b] if b in self._centred and _is_per_channel(a, b):
                return [self._scaled(node, b, a)]
        return None

    def _record(self, node: Node, table: dict[Value, Value], source: Value) -> Rewritten:
        results = self._layout.propagate(node) or node.outputs
        table[results[0]] = source
        return results

    def _stored(self, centred: Value) -> list[Value]:
        """A centred value and its source, in the order in which the step computes them."""
        pair = [centred, self._centred[centred]]
        return [*map(self._layout.to_hwnc, pair)] if centred in self._layout else pair

    def _spread(self, vector: Value, centred: Value) -> Value:
        if centred in self._layout:
            return self._layout.per_channel(vector, self._layout.to_hwnc(centred))
        return per_channel(vector.ravel(), centred)

    def _variance(self, node: Node, image: Value) -> Value:
        """The cotangent of the squares is constant in each channel, so that of the centred image needs no centring."""
        centred, x = self._stored(image)
        squares = self._with_rule(node.x, [x], lambda g: centred * (2 * g))
        return emit_at(node.opset, node, [squares, *node.inputs[1:]])[0]

    def _scaled(self, node: Node, image: Value, scale: Value) -> Value:
        centred, x = self._stored(image)
        factor = self._spread(scale, image)

        def rule(g: Value) -> list[Value]:
            # The sum is written as that for a bias is, so that the two merge.
            mean = sum_to(g, factor).reshape(-1, image.shape[1]).sum(0) / _count(image)
            return [(g - self._spread(mean, image)) * factor, sum_to(g * centred, factor)]

        product = self._layout.to_nchw(centred * factor, node.y) if image in self._layout else node.y
        return self._with_rule(product, [x, factor], rule)

    def _with_rule(self, y: Value, xs: Sequence[Value], rule: Callable[[Value], Gradients]) -> Value:
        if y not in self._layout:
            return custom_gradient(y._graph, y, xs, rule)
        return self._layout.to_nchw(custom_gradient(y._graph, self._layout.to_hwnc(y), xs, rule), y)


def _keeps_only_channels(mean: Node) -> bool:
    shape = mean.x._type.shape or ()
    has_channels = len(shape) > 2 and isinstance(shape[1], int) and shape[1] > 0
    return has_channels and mean.x.dtype == FLOAT32 and reduced_axes(mean) == set(range(len(shape))) - {1}


def _is_per_channel(value: Value, image: Value) -> bool:
    shape = (image.shape[1], *[1] * (image.ndim - 2))
    return value.shape in (shape, (1, *shape))


def _count(image: Value) -> Value:
    batch, _, *sizes = core.dims(image)
    return lift(image._graph, batch * math.prod(sizes), image.dtype)
