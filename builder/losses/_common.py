"""What the losses share. Those of 16-bit floats are computed in float32, and rounded once at the end."""

from __future__ import annotations

from typing import Literal

from builder._ir.array import core
from builder._ir.array.core import op, widened
from builder._ir.literals import lift
from builder._ir.value import Operand, Value
from builder.losses._shapes import fail, require_shape
from verify._exports import at_least_float32, is_float

Reduction = Literal["mean", "sum", "none"]


def checked_target(input: Value, target: Operand) -> Value:
    """Returns `target` as a float value. It must be one number, or have the shape of `input`."""
    target = widened_operand(input, target)
    if target.shape == ():
        return target
    problem = f"the input is {input._type}, but the target is {target._type}. Give them one shape, with .reshape"
    return require_shape(target, op("Shape", input) if input.shape is None else core.dims(input), problem)


def widened_operand(input: Value, operand: Operand) -> Value:
    dtype = at_least_float32(input.dtype) if is_float(input.dtype) else input.dtype
    return widened(lift(input._graph, operand, dtype))


def reduced(losses: Value, reduction: Reduction) -> Value:
    if reduction not in ("mean", "sum", "none"):
        fail(losses, f"reduction is {reduction!r}. Choose 'mean', 'sum' or 'none'")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def cast_like(loss: Value, input: Value) -> Value:
    return loss.astype(input.dtype) if is_float(input.dtype) else loss
