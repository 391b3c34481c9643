"""Losses of the difference between predictions and targets."""

from __future__ import annotations

import math
from numbers import Real

from builder._ir.array import core
from builder._ir.array.core import widened
from builder._ir.array.elementwise import where
from builder._ir.value import Operand, Value
from builder.losses._common import Reduction, cast_like, checked_target, reduced
from builder.losses._shapes import fail
from verify._exports import is_float


def mse_loss(input: Value, target: Operand, *, reduction: Reduction = "mean") -> Value:
    """Computes the squared error between `input` and `target`.

    Args:
        input: The predictions.
        target: Has the shape of `input`, or is one number. It is never broadcast otherwise.
        reduction: "mean" or "sum" gives a scalar, and "none" the error of each element.

    Raises:
        BuildError: The target has another shape.

    Example:
        >>> b = Builder()
        >>> float(b.run(losses.mse_loss(b.constant([1.0, 2.0]), [1.0, 4.0])))
        2.0
    """
    with core.graph_of(input).journal:
        error = widened(input) - checked_target(input, target)
        return cast_like(reduced(error * error, reduction), input)


def l1_loss(input: Value, target: Operand, *, reduction: Reduction = "mean") -> Value:
    """Computes the absolute error. The arguments are as for `mse_loss`.

    Example:
        >>> b = Builder()
        >>> float(b.run(losses.l1_loss(b.constant([1.0, 2.0]), [1.0, 5.0])))
        1.5
    """
    with core.graph_of(input).journal:
        return cast_like(reduced(abs(widened(input) - checked_target(input, target)), reduction), input)


def huber_loss(input: Value, target: Operand, *, reduction: Reduction = "mean", delta: float = 1.0) -> Value:
    """Computes half the squared error up to an error of `delta`, and continues linearly from there.

    The other arguments are as for `mse_loss`.

    Example:
        >>> b = Builder()
        >>> b.run(losses.huber_loss(b.constant([1.0, 5.0]), 0, delta=2, reduction="none")).tolist()
        [0.5, 8.0]
    """
    with core.graph_of(input).journal:
        return cast_like(reduced(_huber(input, target, "delta", delta), reduction), input)


def smooth_l1_loss(input: Value, target: Operand, *, reduction: Reduction = "mean", beta: float = 1.0) -> Value:
    """Computes `huber_loss` with `delta=beta`, divided by `beta`. For a `beta` of 0 it is `l1_loss`.

    Example:
        >>> b = Builder()
        >>> b.run(losses.smooth_l1_loss(b.constant([1.0, 5.0]), 0, beta=2, reduction="none")).tolist()
        [0.25, 4.0]
    """
    if isinstance(beta, Real) and beta == 0:
        return l1_loss(input, target, reduction=reduction)
    with core.graph_of(input).journal:
        return cast_like(reduced(_huber(input, target, "beta", beta) / beta, reduction), input)


def _huber(input: Value, target: Operand, name: str, limit: float) -> Value:
    if not (isinstance(limit, Real) and 0 < limit < math.inf):
        fail(input, f"{name} is {limit!r:.80}. Give a finite number above 0")
    if not is_float(input.dtype):
        fail(input, f'the input is {input._type}. Give floats, with .astype("float32")')
    error = widened(input) - checked_target(input, target)
    is_small = abs(error) < limit
    small = where(is_small, error, 0)  # so that a huge error does not overflow in the square
    return where(is_small, small * small / 2, (abs(error) - limit / 2) * limit)
