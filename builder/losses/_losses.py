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
from builder.losses._shapes import fail, names_other_axis, require_broadcastable, require_shape
from verify._exports import at_least_float32, is_float

Reduction = Literal["mean", "sum", "none"]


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
        error = widened(input) - _checked_target(input, target)
        return _cast_like(_reduce(error * error, reduction), input)


def binary_cross_entropy_with_logits(
    input: Value,
    target: Operand,
    *,
    weight: Operand | None = None,
    pos_weight: Operand | None = None,
    reduction: Reduction = "mean",
) -> Value:
    """Computes the cross-entropy of `sigmoid(input)` against `target`, without overflow.

    Args:
        input: The logits.
        target: Probabilities of the shape of `input`, or one number.
        weight: Multiplies each element's loss. It must broadcast to the shape of `input`.
        pos_weight: Multiplies the term of the positive class. It must broadcast likewise.
        reduction: "mean" or "sum" gives a scalar, and "none" the loss of each element.

    Raises:
        BuildError: The target or a weight has another shape.

    Example:
        >>> b = Builder()
        >>> round(float(b.run(losses.binary_cross_entropy_with_logits(b.constant([0.0]), [1.0]))), 3)
        0.693
    """
    with core.graph_of(input).journal:
        logits, target = widened(input), _checked_target(input, target)
        # Both sides of each `where` are exact at 0, where relu and abs would lose the gradient.
        positive = logits > 0
        tail = _log1p(where(positive, -logits, logits).exp())
        if_one, if_zero = where(positive, 0, -logits) + tail, where(positive, logits, 0) + tail
        losses = target * _apply_weight(if_one, "pos_weight", pos_weight, input) + (1 - target) * if_zero
        return _cast_like(_reduce(_apply_weight(losses, "weight", weight, input), reduction), input)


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
    """Computes the cross-entropy of `softmax(input)` against labels or probabilities.

    Args:
        input: The logits.
        target: Integer labels, of the shape of `input` without the class axis, or probabilities of its whole shape.
            A label out of range fails the run.
        axis: The class axis. It is required above rank 2, and else defaults to the last.
        weight: One factor for each class.
        ignore_index: A label that does not count. A batch with every label ignored gives 0.
        label_smoothing: The share of each target that is spread evenly over all classes.
        reduction: "mean" or "sum" gives a scalar, and "none" the loss of each label.

    Raises:
        BuildError: `axis` is missing, or the target or the weight has another shape.

    Example:
        >>> b = Builder()
        >>> round(float(b.run(losses.cross_entropy(b.constant([[0.0, 0.0]]), [1]))), 3)
        0.693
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
            losses = _probability_losses(-logs, _checked_probabilities(input, target), axis, weights, smoothing)
            return _cast_like(_reduce(losses, reduction), input)
        losses, counted = _label_losses(
            logs, _checked_labels(input, axis, target), axis, weights, ignore_index, smoothing
        )
        if reduction != "mean":
            return _cast_like(_reduce(losses, reduction), input)
        total = counted.sum()
        return _cast_like(losses.sum() / where(total == 0, 1, total), input)


def _log1p(x: Value) -> Value:
    """log(1 + x) for a finite x of 0 or more. The second term puts back what the sum rounds away."""
    rounded = 1 + x
    return rounded.log() + core.stop_gradient((x - (rounded - 1)) / rounded)


def _probability_losses(neg_logs: Value, target: Value, axis: int, weights: Value | None, smoothing: float) -> Value:
    if smoothing:
        target = target * (1 - smoothing) + smoothing / lift(target._graph, core.dims(neg_logs)[axis], target.dtype)
    # A class that is masked with -inf and has no probability costs nothing.
    masked = (target == 0) & (neg_logs == math.inf)
    return (_apply_class_weights(where(masked, 0, neg_logs), axis, weights) * target).sum(axis)


def _label_losses(
    logs: Value, labels: Value, axis: int, weights: Value | None, ignore_index: int, smoothing: float
) -> tuple[Value, Value]:
    """Returns each label's loss, and the weight with which that loss counts in a mean."""
    classes = core.dims(logs)[axis]
    valid = labels != ignore_index
    indices = core.guarded_indices(where(valid, labels, 0), classes)
    meaning = f"a label is out of range. Keep labels from 0 to {classes - 1}, or equal to ignore_index={ignore_index}."
    losses = -core.on_failure(op("GatherElements", logs, indices.unsqueeze(axis), axis=axis), meaning).squeeze(axis)
    counted = valid.astype(logs.dtype)
    if weights is not None:
        counted = counted * core.on_failure(op("Gather", weights, indices), meaning)
        losses = losses * counted
    if smoothing:
        losses = losses * (1 - smoothing) - _apply_class_weights(logs, axis, weights).mean(axis) * smoothing
    return where(valid, losses, 0), counted


def _checked_probabilities(logits: Value, target: Value) -> Value:
    problem = (
        f"the target is {target._type}, and the logits are {logits._type}. "
        'Give integer labels (.astype("int64")), or probabilities of the logits\' shape'
    )
    return require_shape(widened(target), core.dims(logits), problem)


def _checked_labels(logits: Value, axis: int, labels: Value) -> Value:
    """Returns the labels as int64, with their shape checked, because GatherElements would accept too few."""
    sizes = [size for other, size in enumerate(core.dims(logits)) if other != axis]
    problem = f"the labels are {labels._type}, and the logits {logits._type}. Give the labels the shape {sizes}"
    return require_shape(labels.astype("int64"), sizes, problem)


def _class_weights(logits: Value, axis: int, weight: Operand) -> Value:
    sizes = core.dims(logits)
    weights, shape = _widened_operand(logits, weight), tuple(map(size_of, sizes))
    problem = (
        f"weight is {weights._type}. Give one number for each of the {sizes[axis]} classes. "
        'To weigh rows, multiply the losses of reduction="none"'
    )
    if any(names_other_axis(size, shape[axis], shape) for size in weights._type.shape or ()):
        fail(logits, problem)
    return require_shape(weights, [sizes[axis]], problem)


def _apply_class_weights(neg_logs: Value, axis: int, weights: Value | None) -> Value:
    return neg_logs if weights is None else neg_logs * weights.unsqueeze(list(range(1, neg_logs.ndim - axis)))


def _checked_target(input: Value, target: Operand) -> Value:
    """Returns `target` as a float value. It must be one number, or have the shape of `input`."""
    target = _widened_operand(input, target)
    if target.shape == ():
        return target
    problem = f"the input is {input._type}, but the target is {target._type}. Give them one shape, with .reshape"
    return require_shape(target, op("Shape", input) if input.shape is None else core.dims(input), problem)


def _apply_weight(losses: Value, name: str, weight: Operand | None, input: Value) -> Value:
    if weight is None:
        return losses
    return core.shaped_like(losses * require_broadcastable(name, _widened_operand(input, weight), input), losses)


def _widened_operand(input: Value, operand: Operand) -> Value:
    dtype = at_least_float32(input.dtype) if is_float(input.dtype) else input.dtype
    return widened(lift(input._graph, operand, dtype))


def _reduce(losses: Value, reduction: Reduction) -> Value:
    if reduction not in ("mean", "sum", "none"):
        fail(losses, f"reduction is {reduction!r}. Choose 'mean', 'sum' or 'none'")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _cast_like(loss: Value, input: Value) -> Value:
    return loss.astype(input.dtype) if is_float(input.dtype) else loss
