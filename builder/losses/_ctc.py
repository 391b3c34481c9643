"""Connectionist temporal classification."""

from __future__ import annotations

import math

from builder._ir import loops
from builder._ir.array import core
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.literals import lift
from builder._ir.value import Operand, Value
from builder._ops.assertions import checked_zero
from builder._util.arguments import check_int
from builder.losses._common import Reduction, cast_like, reduced
from builder.losses._shapes import fail, require_shape
from verify._exports import INT64, is_float

# Stands for the logarithm of 0. With -inf itself, the gradient of a sum of impossible paths would be NaN.
_IMPOSSIBLE = -1e30


def ctc_loss(
    log_probs: Value,
    targets: Operand,
    input_lengths: Operand,
    target_lengths: Operand,
    *,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
) -> Value:
    """Computes minus the log-probability of each target sequence, summed over all its alignments with the input.

    Args:
        log_probs: `[time, batch, classes]`, as from a `log_softmax`; or `[time, classes]` for one sequence.
        targets: Integer labels, as `[batch, length]` with any padding, or all the sequences joined along one axis.
        input_lengths: The number of time steps of each sequence.
        target_lengths: The number of labels of each sequence. A length or a label out of range fails the run.
        blank: The class that stands for no label.
        reduction: "mean" divides each loss by its target's length, and takes the mean of those. "sum" adds the
            losses, and "none" gives each.
        zero_infinity: Whether a target that no alignment fits has a loss of 0, rather than infinity.

    Raises:
        BuildError: An argument has another shape or dtype.

    Example:
        >>> b = Builder()
        >>> log_probs = b.constant(np.full((2, 1, 2), 0.5)).log()  # three of the four paths spell [1]
        >>> round(float(b.run((-losses.ctc_loss(log_probs, [[1]], [2], [1])).exp())), 3)
        0.75
    """
    graph = core.graph_of(log_probs)
    with graph.journal:
        if log_probs.shape is None or log_probs.ndim not in (2, 3) or not is_float(log_probs.dtype):
            fail(log_probs, f"log_probs is {log_probs._type}. Give floats of the shape [time, batch, classes]")
        is_batch = log_probs.ndim == 3
        logs = widened(log_probs if is_batch else log_probs.unsqueeze(1))
        steps, _, classes = core.dims(logs)
        if check_int("blank", blank, 0) >= (classes if isinstance(classes, int) else math.inf):
            fail(logs, f"blank is {blank}. Give one of the {classes} classes")
        frames, lengths = (
            _lengths(logs, name, given, is_batch)
            for name, given in (("input_lengths", input_lengths), ("target_lengths", target_lengths))
        )
        frames += checked_zero(
            (frames < 0) | (frames > steps),
            "input_lengths is out of range. Keep it from 0 to the size of axis 0 of log_probs.",
        )
        labels = _labels(logs, _integers(logs, "targets", targets), lengths, blank)
        losses = -_log_likelihood(logs, labels, frames, lengths, blank)
        losses = where(losses > -_IMPOSSIBLE / 2, 0 if zero_infinity else math.inf, losses)
        if reduction == "mean":
            losses /= where(lengths > 0, lengths, 1).astype(losses.dtype)
        return cast_like(reduced(losses if is_batch else losses.squeeze(0), reduction), log_probs)


def _integers(logs: Value, name: str, given: Operand) -> Value:
    value = lift(logs._graph, given)
    if value.dtype.kind not in "iu" and value.size != 0:
        fail(logs, f'{name} is {value._type}. Give integers, with .astype("int64")')
    return value.astype(INT64)


def _lengths(logs: Value, name: str, given: Operand, is_batch: bool) -> Value:
    value, batch = _integers(logs, name, given), core.dims(logs)[1]
    problem = (
        f"{name} is {value._type}, and log_probs {logs._type}. Give one for each of the {batch} sequences on axis 1"
    )
    return require_shape(value if is_batch else value.ravel(), [batch], problem)


def _labels(logs: Value, targets: Value, lengths: Value, blank: int) -> Value:
    """Returns the labels as [batch, length], padded with blanks."""
    graph, (_, batch, classes) = logs._graph, core.dims(logs)
    problem = (
        "target_lengths does not fit the targets. Keep it from 0 to their length, or for joined ones make its sum that."
    )
    if targets.ndim == 1:
        is_padded = isinstance(batch, int) and batch == 1
        wrong = lengths.sum() > targets.length(0) if is_padded else lengths.sum() != targets.length(0)
        lengths += checked_zero((lengths < 0) | wrong, problem)
        longest = op("Concat", lengths, [0], axis=0).max()
        places = graph.emit("Range", [0, longest, 1], {})[0]
        inside = places < lengths.unsqueeze(1)
        targets = op("Gather", targets, where(inside, (lengths.cumsum(0) - lengths).unsqueeze(1) + places, 0))
    else:
        width = core.dims(targets)[-1] if targets.ndim else 0
        targets = require_shape(
            targets, [batch, width], f"targets is {targets._type}. Give it the shape [{batch}, length]"
        )
        lengths += checked_zero((lengths < 0) | (lengths > width), problem)
        inside = core.arange(graph, width) < lengths.unsqueeze(1)
    labels = where(inside, targets, blank)
    problem = f"a label is out of range. Keep labels from 0 to {classes - 1}."
    return labels + checked_zero((labels < 0) | (labels >= classes), problem)


def _log_likelihood(logs: Value, labels: Value, frames: Value, lengths: Value, blank: int) -> Value:
    """The forward algorithm. An alignment walks over the labels with a blank before, between and after them.

    At each time step it stays, moves on by one, or skips a blank that lies between two different labels.
    """
    graph, (steps, batch, _) = logs._graph, core.dims(logs)
    count = 2 * core.dims(labels)[1] + 1
    places = core.arange(graph, count)
    # The last label is never read. It keeps the index of the last blank in range.
    spelled = op("Gather", op("Pad", labels, [0, 0, 0, 1], blank), places // 2, axis=1)
    states = where(places % 2 == 0, blank, spelled)
    skips = where(states != _shifted(states, 2, blank), 0, lift(graph, _IMPOSSIBLE, logs.dtype))

    is_active = (core.arange(graph, steps).unsqueeze(1) < frames).unsqueeze(2)
    emissions = op("GatherElements", logs, op("Expand", states, [steps, batch, count]), axis=2)
    emissions = where(~is_active | (emissions < _IMPOSSIBLE), _IMPOSSIBLE, emissions)

    def advance(rows: list[Value], carried: list[Value]) -> loops.BodyResults:
        (emission, active), (alpha,) = rows, carried
        arrived = _log_sum(alpha, _shifted(alpha, 1, _IMPOSSIBLE), _shifted(alpha, 2, _IMPOSSIBLE) + skips)
        return [core.shaped_like(where(active, arrived + emission, alpha), alpha)], []

    start = where(places == 0, core.full_like(skips, 0), _IMPOSSIBLE)
    (alpha,), _ = loops.scan([emissions, is_active], [start], advance)
    last = 2 * lengths.unsqueeze(1)
    ends = [op("GatherElements", x, last, axis=1).squeeze(1) for x in (alpha, _shifted(alpha, 1, _IMPOSSIBLE))]
    return _log_sum(*ends)


def _shifted(x: Value, distance: int, fill: float) -> Value:
    return core.shaped_like(op("Pad", x, [0, distance, 0, 0], fill)[:, :-distance], x)


def _log_sum(*terms: Value) -> Value:
    top = core.stop_gradient(op("Max", *terms))
    return top + op("Sum", *((term - top).exp() for term in terms)).log()
