"""Where cotangents flow.

Floats have cotangents. So do the integers that come from a quantization, whose rounding counts as the identity (the
straight-through estimator). An integer from a comparison, a search, a shape or a Cast has a derivative of zero.
"""

from collections.abc import Sequence

from builder._ir.foreign import UNKNOWN
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ir.walk import passed_to
from builder._ops.cotangents import holds_positions, is_integer
from builder._ops.gradients import STRAIGHT_THROUGH, ZERO
from verify._exports import Schema, find_schema, is_float


def sources(value: Value) -> Sequence[Value]:
    """The values that a cotangent of `value` is sent to."""
    node, dtype = value._node, value.dtype
    integer = is_integer(dtype)
    if not (integer or dtype is UNKNOWN or is_float(dtype) or dtype.kind == "c"):
        return ()
    if node is None or node.frames:
        return passed_to(value)
    if node.custom_gradient:
        return node.custom_gradient.targets
    schema = _standard_schema(node)
    if node.stops_gradient or (schema and schema.op in ZERO):
        return ()
    if schema is None or schema.op in STRAIGHT_THROUGH:
        return node.operands  # an unknown op may be a quantization, so it is refused rather than skipped
    if holds_positions(schema.output(value._index)):
        return ()
    return [
        x
        for index, x in enumerate(node.inputs)
        if x is not None and not holds_positions(schema.input(index)) and not (integer and _is_rounded(x, schema))
    ]


def _standard_schema(node: Node) -> Schema | None:
    """The schema of a standard op, even of one that is foreign because an input has no known dtype."""
    if not (node.source and node.foreign):
        return node.schema
    return None if node.source.domain else find_schema(node.source.op_type, node.opset)


def _is_rounded(x: Value, schema: Schema) -> bool:
    """Whether an op with an integer result rounds `x`. A BitCast keeps all of it, and has no rule."""
    return is_float(x.dtype) and schema.op != "BitCast"
