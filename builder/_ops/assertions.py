"""Assertions in a graph. ONNX has no such op, so an assertion is a Gather whose index is out of range if it fails.

Each function takes a boolean scalar `wrong`, and the `problem` that the user is told of if that is true.
"""

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.value import Value
from builder._ops.common import size_value
from builder._ops.versions import Unsupported


def runtime_assert(wrong: Value, problem: str, x: Value) -> Value:
    """`x`, behind an assertion: a run fails before anything reads it, unless `x` is known to be empty."""
    zero = _zero_or_fail(wrong, problem)
    if x.shape == ():  # its shape has no element to add the zero to
        return op("Gather", x.unsqueeze(0), zero)
    return core.shaped_like(x.reshape(op("Shape", x) + zero), x)


def checked_zero(wrong: Value, problem: str) -> Value:
    """An int64 zero, for the caller to add to what the assertion protects. It fails at build time if it can."""
    refuse_if_known(wrong, problem)
    return _zero_or_fail(wrong, problem)


def refuse_if_known(wrong: Value, problem: str) -> None:
    """Raises Unsupported if `wrong` is known to be true without a run."""
    if wrong._type.numbers == (True,):
        raise Unsupported(problem)


def _zero_or_fail(wrong: Value, problem: str) -> Value:
    if wrong._type.numbers == (False,):
        return size_value(wrong, 0)
    return core.on_failure(op("Gather", [0], wrong.astype("int64")), problem)
