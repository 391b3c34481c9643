"""Losses of probabilities: cross-entropies and the Kullback-Leibler divergence."""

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
from builder.losses._common import Reduction, cast_like, checked_target, reduced, widened_operand
from builder.losses._shapes import fail, names_other_axis, require_broadcastable, require_shape
from verify._exports import is_float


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
        logits, target = widened(input), checked_target(input, target)
        # Both sides of each `where` are exact at 0, where relu and abs would lose the gradient.
        positive = logits > 0
        tail = _log1p(where(positive, -logits, logits).exp())
        if_one, if_zero = where(positive, 0, -logits) + tail, where(positive, logits, 0) + tail
        losses = target * _apply_weight(if_one, "pos_weight", pos_weight, input) + (1 - target) * if_zero
        return cast_like(reduced(_apply_weight(losses, "weight", weight, input), reduction), input)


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
        axis = _class_axis(input, axis)
        smoothing = check_fraction("label_smoothing", label_smoothing)
        target, logs = lift(graph, target), widened(input).log_softmax(axis)
        weights = None if weight is None else _class_weights(input, axis, weight)
        if is_float(target.dtype):
            losses = _probability_losses(-logs, _checked_probabilities(input, target), axis, weights, smoothing)
            return cast_like(reduced(losses, reduction), input)
        labels = _checked_labels(input, axis, target)
        return cast_like(_label_loss(logs, labels, axis, weights, ignore_index, smoothing, reduction), input)


def nll_loss(
    input: Value,
    target: Operand,
    *,
    axis: int | None = None,
    weight: Operand | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Value:
    """Computes the negative log-likelihood: minus the log-probability in `input` of each integer label in `target`.

    The other arguments are as for `cross_entropy`, which is this loss after a `log_softmax`.

    Example:
        >>> b = Builder()
        >>> float(b.run(losses.nll_loss(b.constant([[-2.0, -0.25]]), [1])))
        0.25
    """
    graph = core.graph_of(input)
    with graph.journal:
        axis, target = _class_axis(input, axis), lift(graph, target)
        if is_float(target.dtype):
            fail(input, f'the target is {target._type}. Give integer labels (.astype("int64")), or use kl_div')
        weights = None if weight is None else _class_weights(input, axis, weight)
        labels = _checked_labels(input, axis, target)
        return cast_like(_label_loss(widened(input), labels, axis, weights, ignore_index, 0, reduction), input)


def kl_div(
    input: Value, target: Operand, *, reduction: Reduction | Literal["batchmean"] = "mean", log_target: bool = False
) -> Value:
    """Computes `target * (log(target) - input)`, the terms of the Kullback-Leibler divergence.

    Args:
        input: Log-probabilities.
        target: Probabilities, of the shape of `input`. One of 0 costs nothing, whatever the input.
        reduction: "batchmean" divides the sum by the size of axis 0, which gives the divergence of a row. "mean"
            divides it by the number of elements, as in PyTorch. "sum" and "none" are as for `mse_loss`.
        log_target: Whether `target` holds log-probabilities too.

    Raises:
        BuildError: The target has another shape.

    Example:
        >>> b = Builder()
        >>> logs = b.constant([[0.5, 0.5]]).log()
        >>> round(float(b.run(losses.kl_div(logs, [[1.0, 0.0]], reduction="batchmean"))), 3)
        0.693
    """
    with core.graph_of(input).journal:
        if reduction not in ("batchmean", "mean", "sum", "none"):
            fail(input, f"reduction is {reduction!r}. Choose 'batchmean', 'mean', 'sum' or 'none'")
        target = checked_target(input, target)
        is_zero = target == (-math.inf if log_target else 0)
        logs = where(is_zero, 0, target) if log_target else where(is_zero, 1, target).log()
        losses = (target.exp() if log_target else target) * (logs - where(is_zero, 0, widened(input)))
        if reduction != "batchmean":
            return cast_like(reduced(losses, reduction), input)
        return cast_like((losses.sum(list(range(1, losses.ndim))) if losses.ndim > 1 else losses).mean(), input)


def _class_axis(input: Value, axis: int | None) -> int:
    if axis is None and input.ndim > 2:
        fail(input, f"the logits are {input._type}. Say where the classes are, with axis=1 or axis=-1")
    return core.normal_axis(input, -1 if axis is None else axis)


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


def _label_loss(
    logs: Value,
    labels: Value,
    axis: int,
    weights: Value | None,
    ignore_index: int,
    smoothing: float,
    reduction: Reduction,
) -> Value:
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
    if reduction != "mean":
        return reduced(where(valid, losses, 0), reduction)
    losses, total = where(valid, losses, 0), counted.sum()
    return losses.sum() / where(total == 0, 1, total)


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
    weights, shape = widened_operand(logits, weight), tuple(map(size_of, sizes))
    problem = (
        f"weight is {weights._type}. Give one number for each of the {sizes[axis]} classes. "
        'To weigh rows, multiply the losses of reduction="none"'
    )
    if any(names_other_axis(size, shape[axis], shape) for size in weights._type.shape or ()):
        fail(logits, problem)
    return require_shape(weights, [sizes[axis]], problem)


def _apply_class_weights(neg_logs: Value, axis: int, weights: Value | None) -> Value:
    return neg_logs if weights is None else neg_logs * weights.unsqueeze(list(range(1, neg_logs.ndim - axis)))


def _apply_weight(losses: Value, name: str, weight: Operand | None, input: Value) -> Value:
    if weight is None:
        return losses
    return core.shaped_like(losses * require_broadcastable(name, widened_operand(input, weight), input), losses)
