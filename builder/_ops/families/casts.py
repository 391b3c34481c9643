"""Casts."""

from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.decompositions import decomposition
from builder._ops.gradients import REFUSED, gradient
from builder._ops.versions import refuse_across
from verify._exports import elem_type

# Gradients


@gradient("Cast")
def cast_back(node: Node, g: Value) -> Value:
    return g.astype(node.x.dtype)


REFUSED["BitCast"] = "It reads the bits of a number as another's. Use Cast to keep the value."


# Decompositions


@decomposition("CastLike")
def _cast_like(node: Node) -> Value:
    return op("Cast", node.x, to=elem_type(node.y.dtype), **node.attrs)


# Versions


refuse_across(24, "Cast", "CastLike", touches=lambda node: "fnuz" in node.y.dtype.name)
