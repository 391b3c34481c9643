"""Products of many elements. None of the gradients divides by a zero."""

from collections.abc import Callable

from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.gradients import gradient

# Maps the elements and then joins each group by "add" or "mul". The result broadcasts against the elements.
Total = Callable[[str, Callable[[Value], Value]], Value]


def _is_zero(x: Value) -> Value:
    return (x == 0).astype(x.dtype)


def _nonzero(x: Value) -> Value:
    return where(x == 0, 1, x)


def _zeros(x: Value) -> Value:
    """Zeros that have slope 1 where `x` is 0. A product's only zero enters it in this form, for second derivatives."""
    return where(x == 0, x, 0)


def _factor_of_zeros(count: Value, lone: Value) -> Value:
    """Several zeros give 0 with a slope of 0. The power makes the next derivative infinite, where 0 would be wrong."""
    return where(count == 0, 1, lone ** (1 + (count > 1).astype(lone.dtype) / 2))


def product_of_others(x: Value, total: Total) -> Value:
    """For each element, the product of the rest of its group."""
    zeros = _factor_of_zeros(total("add", _is_zero) - _is_zero(x), total("add", _zeros) - _zeros(x))
    return total("mul", _nonzero) / _nonzero(x) * zeros


@gradient("CumProd")
def cumulative_product(node: Node, g: Value) -> Value:
    """The product of the others, summed over the prefixes that hold an element."""
    x, axis = node.operands

    def over_prefixes(terms: Value) -> Value:
        return op("CumSum", terms, axis, exclusive=node.attr("exclusive"), reverse=not node.attr("reverse"))

    count, lone = (op("CumSum", part(x), axis, **node.attrs) for part in (_is_zero, _zeros))
    scaled = g * op("CumProd", _nonzero(x), axis, **node.attrs)
    if_nonzero = over_prefixes(scaled * _factor_of_zeros(count, lone)) / _nonzero(x)
    # A zero is not among its own others, so it leaves the count and the sum of the zeros.
    own_part = _zeros(x) * over_prefixes(where(count == 2, scaled, 0))
    return where(x == 0, over_prefixes(scaled * _factor_of_zeros(count - 1, lone)) - own_part, if_nonzero)
