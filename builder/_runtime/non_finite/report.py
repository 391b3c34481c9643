"""Says in words what made a value of a training step not finite, and what to do about it."""

from collections.abc import Callable

import numpy as np

from builder._ir.node import Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._runtime.non_finite.causes import Cause, largest
from builder._runtime.non_finite.replay import Replay
from builder._util.errors import ConversionError, FeedError, RunError
from verify._exports import Array, is_float

ArrayOf = Callable[[str], Array]

_KEEP_POSITIVE = "Keep its input above 0, as with .clip(1e-12, None)."
_KEEP_INSIDE = "Keep its input strictly between -1 and 1, as with .clip."
_KEEP_NONZERO = "Keep the divisor away from 0, as by adding a small number."
_DOMAINS = {
    "Log": f"{_KEEP_POSITIVE} For the logarithm of a probability, use log_softmax or log_sigmoid on the logits.",
    "Log1p": "Keep its input above -1.",
    "Sqrt": _KEEP_POSITIVE,
    "Acosh": "Keep its input above 1.",
    **dict.fromkeys(["Acos", "Asin", "Atanh"], _KEEP_INSIDE),
}
_STEEP = ("Sqrt", "Pow", "Log", "Log1p", "Acos", "Asin", "Acosh", "Atanh", "ReduceL2")
_SOFTMAXES = ("Softmax", "LogSoftmax", "Attention", "SoftmaxCrossEntropyLoss")
_MASKS = "If it is a mask, leave each row an element that is not masked, or mask with a finite number such as -1e4."
_MASKS_READ = "If it is a mask, keep the masked elements and classes out of the loss, or use a number such as -1e4."
_HIDDEN = "The gradient reads even an element that the loss discards, as by b.where, so guard the op's input."
_LARGE = 1e3


def explain(target: Value, array_of: ArrayOf, is_first_step: bool, is_loss: bool) -> str | None:
    """Names the first cause of the NaNs and infinities in `target`. Returns None if it cannot find one."""
    try:
        with np.errstate(all="ignore"):
            causes = Replay(target, array_of).run().causes
    except (ConversionError, FeedError, RunError, MemoryError):
        return None  # the step's own error matters more
    if not causes:
        return None
    cause = causes[0]
    root, kind = cause.infinity or cause, "a NaN" if (cause.infinity or cause).is_nan else "an infinity"
    if isinstance(root.source, Value):
        return _held(root.source, kind, cause if cause.infinity else None)
    node = root.source
    text = f"{_subject(root)} made {kind}{_operands(root, node)}"
    advice = _advice(root, node) or _overflow_advice(node, target, array_of, is_first_step)
    if cause.infinity and _op(cause) in _SOFTMAXES and node.op == "Log":  # the logarithm of a mask
        return f"{text}, which {_subject(cause, 'the')} turned into a NaN. {advice} {_MASKS}"
    is_hidden = not is_loss and (node.origin.phase == "forward" or (node.origin.phase == "backward" and root.is_nan))
    return " ".join([f"{text}.", advice, *[_HIDDEN] * is_hidden])


def _held(leaf: Value, kind: str, turned: Cause | None) -> str:
    """The report for a feed, a weight or a constant that was not finite before the step."""
    masks_row = turned is not None and _op(turned) in _SOFTMAXES
    if leaf._kind == "constant":
        holder = f"a constant at {leaf._origin}"
        advice = "Make it finite." if kind == "a NaN" else _MASKS if masks_row else _MASKS_READ
    elif leaf._kind == "input":
        holder, advice = f"the feed {leaf.name!r}", "Fill or drop those elements." + f" {_MASKS}" * masks_row
    else:
        holder = f"the {'weight' if leaf._kind == 'param' else 'state'} {leaf.name!r}"
        advice = "Give it finite numbers, with b.set_weights or from a checkpoint."
    if turned and leaf._kind == "constant":
        return f"{_subject(turned)} made a NaN from the infinity of {holder}. {advice}"
    ending = f", which {_subject(turned, 'the')} turned into a NaN" if turned else ""
    return f"{holder[0].upper()}{holder[1:]} holds {kind}{ending}. {advice}"


def _is_gradient(node: Node) -> bool:
    """A backward node that derives from no op is a user's own rule, or repeats a forward node of a loop."""
    return node.origin.phase == "backward" and bool(node.origin.op)


def _op(cause: Cause) -> str:
    assert isinstance(cause.source, Node)
    return cause.source.origin.op or cause.source.op


def _subject(cause: Cause, article: str = "The") -> str:
    node = cause.source
    assert isinstance(node, Node)
    origin = node.origin
    if origin.phase == "update":
        return f"{article} optimizer's update ({node.op})"
    notes = [f"in {origin.layer!r}"] if origin.layer else []
    notes += [f"in iteration {cause.iteration}"] if cause.iteration is not None and origin.phase == "forward" else []
    place = f"{_op(cause)} at {origin}" + (f" ({', '.join(notes)})" if notes else "")
    return f"{article} gradient of {place}" if _is_gradient(node) else place


def _operands(cause: Cause, node: Node) -> str:
    if cause.had_empty_input:
        return " from an empty input"
    is_whole_op = node.origin.op in ("", node.op) and not _is_gradient(node)
    return f" from {' and '.join(f'{x:.4g}' for x in cause.operands)}" if cause.operands and is_whole_op else ""


def _advice(cause: Cause, node: Node) -> str | None:
    """The advice for any cause but an overflow."""
    divides_by_zero = node.op in ("Div", "Reciprocal", "Mod") and cause.operands[-1:] == (0,)
    is_bad_power = node.op == "Pow" and (cause.is_nan or cause.operands[:1] == (0,))
    is_undefined = divides_by_zero or is_bad_power or node.op in _DOMAINS
    if node.origin.phase == "update":
        if is_undefined:
            return "The gradient is finite, so check the optimizer's settings, such as an eps of 0, and the schedule."
        return "The gradient is finite, so lower the learning rate, or set clip_norm."
    if cause.had_empty_input:
        return "Skip such batches, or divide a sum by a count of at least 1."
    if is_undefined and _is_gradient(node) and node.origin.op in _STEEP:
        return "Its slope is not finite there. Keep its input off the edge of its domain, as in (x + 1e-12).sqrt()."
    if node.op in _DOMAINS:
        return _DOMAINS[node.op]
    if is_bad_power:
        return "A fractional or negative power needs a base above 0. Keep it so, as with .abs() or .clip."
    if divides_by_zero:
        return f"{_KEEP_NONZERO} A mean over no elements divides by 0 too."
    if cause.largest < _LARGE and (cause.is_nan or node.foreign):
        return "Its inputs are finite and small, so check that the op is defined for them."
    return None


def _overflow_advice(node: Node, target: Value, array_of: ArrayOf, is_first_step: bool) -> str:
    leaves = [x for x in Live([target]).leaves if x._kind in ("input", "param") and is_float(x.dtype)]
    sizes = {x: largest(array_of(x.name)) for x in leaves if not x._type.containers}
    top = max(sizes, key=sizes.__getitem__, default=None)
    hints = ["Subtract the largest input first, or use logsumexp, softmax or softplus."] * (node.op == "Exp")
    hints += ["float16 ends at 65,504, so compute this part in float32."] * (node.y.dtype == np.float16)
    if top is not None and top._kind == "input" and sizes[top] > _LARGE:
        hints.append(f"The feed {top.name!r} reaches {sizes[top]:.4g}: scale it, or drop its outliers.")
    elif is_first_step:
        hints.append("No weight has been updated yet, so check the scale of the inputs and of the initial weights.")
    else:
        hints.append("If the loss has been growing, lower the learning rate, or set clip_norm.")
    return " ".join(hints)
