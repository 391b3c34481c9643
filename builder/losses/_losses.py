"""Losses. Those of 16-bit floats are computed in float32, and rounded once at the end."""

from __future__ import annotations

import math
from typing import Literal

from builder._ir.array import core
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.dim import size_of
from builder._ir.literals import lift
from builder._ir.value import Operand, Value
from builder._util.arguments import check_fraction
from builder.losses._shapes import fail, is_misplaced, of_shape, within
from verify._exports import at_least_float32, is_float

Reduction = Literal["mean", "sum", "none"]


def mse_loss(input: Value, target: Operand, *, reduction: Reduction = "mean") -> Value:
    """The squared error. `target` has the shape of `input`, or is one number."""
    with core.graph_of(input).journal:
        error = widened(input) - _paired(input, target)
        return _rounded(_reduce(error * error, reduction), input)


def binary_cross_entropy_with_logits(
    input: Value,
    target: Operand,
    *,
    weight: Operand | None = None,
    pos_weight: Operand | None = None,
    reduction: Reduction = "mean",
) -> Value:
    """The cross-entropy of `sigmoid(input)` against `target`, which has the shape of `input`.

    `weight` and `pos_weight` broadcast to that shape.
    """
    with core.graph_of(input).journal:
        logits, target = widened(input), _paired(input, target)
        # Both sides of each `where` are exact at 0, where relu and abs would lose the gradient.
        positive = logits > 0
        tail = _log1p(where(positive, -logits, logits).exp())
        if_one, if_zero = where(positive, 0, -logits) + tail, where(positive, logits, 0) + tail
        losses = target * _scaled(if_one, "pos_weight", pos_weight, input) + (1 - target) * if_zero
        return _rounded(_reduce(_scaled(losses, "weight", weight, input), reduction), input)


def cross_entropy(
    input: Value,
    target: Operand,
    *,
    axis: int | None = None,
    weight: Operand | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Value:
    """The cross-entropy of logits against integer labels, or against probabilities of their shape.

    Above rank 2, `axis` says where the classes are. A batch with every label ignored gives 0.
    """
    graph = core.graph_of(input)
    with graph.journal:
        if axis is None and input.ndim > 2:
            fail(input, f"the logits are {input._type}. Say where the classes are, with axis=1 or axis=-1")
        axis = core.normal_axis(input, -1 if axis is None else axis)
        smoothing = check_fraction("label_smoothing", label_smoothing)
        target, logs = lift(graph, target), widened(input).log_softmax(axis)
        weights = None if weight is None else _class_weights(input, axis, weight)
        if is_float(target.dtype):
            losses = _against_probabilities(-logs, _probabilities(input, target), axis, weights, smoothing)
            return _rounded(_reduce(losses, reduction), input)
        losses, counted = _against_labels(logs, _labels(input, axis, target), axis, weights, ignore_index, smoothing)
        if reduction != "mean":
            return _rounded(_reduce(losses, reduction), input)
        total = counted.sum()
        return _rounded(losses.sum() / where(total == 0, 1, total), input)


def _log1p(x: Value) -> Value:
    """log(1 + x) for a finite x of 0 or more. The second term puts back what the sum rounds away."""
    rounded = 1 + x
    return rounded.log() + core.stop_gradient((x - (rounded - 1)) / rounded)


def _against_probabilities(surprise: Value, target: Value, axis: int, weights: Value | None, smoothing: float) -> Value:
    if smoothing:
        target = target * (1 - smoothing) + smoothing / lift(target._graph, core.dims(surprise)[axis], target.dtype)
    # A class that is masked with -inf and has no probability costs nothing.
    masked = (target == 0) & (surprise == math.inf)
    return (_weighted(where(masked, 0, surprise), axis, weights) * target).sum(axis)


def _against_labels(
    logs: Value, labels: Value, axis: int, weights: Value | None, ignore_index: int, smoothing: float
) -> tuple[Value, Value]:
    """Each label's loss, and the weight with which it counts in a mean."""
    classes = core.dims(logs)[axis]
    valid = labels != ignore_index
    indices = core.guarded_indices(where(valid, labels, 0), classes)
    meaning = f"a label is out of range. Keep labels from 0 to {classes - 1}, or equal to ignore_index={ignore_index}."
    losses = -core.guard(op("GatherElements", logs, indices.unsqueeze(axis), axis=axis), meaning).squeeze(axis)
    counted = valid.astype(logs.dtype)
    if weights is not None:
        counted = counted * core.guard(op("Gather", weights, indices), meaning)
        losses = losses * counted
    if smoothing:
        losses = losses * (1 - smoothing) - _weighted(logs, axis, weights).mean(axis) * smoothing
    return where(valid, losses, 0), counted


def _probabilities(logits: Value, target: Value) -> Value:
    problem = (
        f"the target is {target._type}, and the logits are {logits._type}. "
        'Give integer labels (.astype("int64")), or probabilities of the logits\' shape'
    )
    return of_shape(widened(target), core.dims(logits), problem)


def _labels(logits: Value, axis: int, labels: Value) -> Value:
    """GatherElements would accept too few."""
    sizes = [size for other, size in enumerate(core.dims(logits)) if other != axis]
    problem = f"the labels are {labels._type}, and the logits {logits._type}. Give the labels the shape {sizes}"
    return of_shape(labels.astype("int64"), sizes, problem)


def _class_weights(logits: Value, axis: int, weight: Operand) -> Value:
    sizes = core.dims(logits)
    weights, shape = _operand(logits, weight), tuple(map(size_of, sizes))
    problem = (
        f"weight is {weights._type}. Give one number for each of the {sizes[axis]} classes. "
        'To weigh rows, multiply the losses of reduction="none"'
    )
    if any(is_misplaced(size, shape[axis], shape) for size in weights._type.shape or ()):
        fail(logits, problem)
    return of_shape(weights, [sizes[axis]], problem)


def _weighted(surprise: Value, axis: int, weights: Value | None) -> Value:
    return surprise if weights is None else surprise * weights.unsqueeze(list(range(1, surprise.ndim - axis)))


def _paired(input: Value, target: Operand) -> Value:
    """`target`, which is one number or has the shape of `input`."""
    target = _operand(input, target)
    if target.shape == ():
        return target
    problem = f"the input is {input._type}, but the target is {target._type}. Give them one shape, with .reshape"
    return of_shape(target, op("Shape", input) if input.shape is None else core.dims(input), problem)


def _scaled(losses: Value, name: str, weight: Operand | None, input: Value) -> Value:
    if weight is None:
        return losses
    return core.shaped_like(losses * within(name, _operand(input, weight), input), losses)


def _operand(input: Value, operand: Operand) -> Value:
    dtype = at_least_float32(input.dtype) if is_float(input.dtype) else input.dtype
    return widened(lift(input._graph, operand, dtype))


def _reduce(losses: Value, reduction: Reduction) -> Value:
    if reduction not in ("mean", "sum", "none"):
        fail(losses, f"reduction is {reduction!r}. Choose 'mean', 'sum' or 'none'")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _rounded(loss: Value, input: Value) -> Value:
    return loss.astype(input.dtype) if is_float(input.dtype) else loss
