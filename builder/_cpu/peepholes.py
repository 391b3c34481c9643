"""Peephole rewrites, each of which reorders or merges a node and the node that makes its input."""

from collections.abc import Callable

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.dim import size_of
from builder._ir.node import Node
from builder._ops import traits
from builder._ops.versions import Rewritten, emit_at
from builder._passes.driver import shaped_like_outputs
from builder._passes.simplify import Identities
from verify._exports import product

_MANY_LOGITS = 2**18


def peephole(identities: Identities, node: Node) -> Rewritten:
    """Applies the peephole rewrite for the node's op, if there is one."""
    if node.op not in _PEEPHOLES or node.opset < 7 or node.foreign:
        return None
    results = _PEEPHOLES[node.op](identities, node)
    return results and shaped_like_outputs(results, node)


def _split_before_gather(identities: Identities, node: Node) -> Rewritten:
    """Splits the indices of a Gather and not its result, so that a large embedding's gradient never exists whole."""
    gather = identities.producer(node.x, "Gather")
    if not gather or gather.attr("axis") or node.attr("axis") or len(gather.operands[1].shape or ()) != 1:
        return None
    parts = emit_at(node.opset, node, [gather.operands[1], *node.inputs[1:]])
    return [core.on_failure(op("Gather", gather.x, part), gather.failure_message) for part in parts]


def _transpose_product(identities: Identities, node: Node) -> Rewritten:
    """Rewrites (aᵀ b)ᵀ, the gradient of a transposed weight, as bᵀ a. A sum over batch axes may lie between."""
    total = identities.producer(node.x, "ReduceSum")
    inner = identities.producer(total.x if total else node.x, "MatMul")
    transpose = inner and identities.producer(inner.x, "Transpose")
    if not (inner and transpose and swaps_last_axes(node) and swaps_last_axes(transpose)):
        return None
    b = inner.operands[1]
    if len(b.shape or ()) < 2 or (total and not _sums_batch_axes(total)):
        return None
    result = b.swapaxes(-1, -2) @ transpose.x
    return emit_at(total.opset, total, [result, *total.inputs[1:]]) if total else [result]


def _move_only_ones(node: Node) -> Rewritten:
    """Replaces a Transpose that moves only axes of size 1, as those around a recurrent op do, by a Reshape."""
    order, sizes = list(node.attr("perm") or ()), core.dims(node.x) if node.x.shape else []
    moved = [axis for axis in order if sizes and size_of(sizes[axis]) != 1]
    return [node.x.reshape([sizes[axis] for axis in order])] if moved and moved == sorted(moved) else None


def _transposition(identities: Identities, node: Node) -> Rewritten:
    return _transpose_product(identities, node) or _move_only_ones(node)


def _sink_expand(identities: Identities, node: Node) -> Rewritten:
    """Moves an Expand after the arithmetic that reads it. Arithmetic broadcasts, so the Expand can often go."""
    expands = [identities.producer(x, "Expand") if core.same_shape(x, node.y) else None for x in node.operands]
    expand = next(filter(None, expands), None)
    if expand is None:
        return None
    result = op(node.op, *(made.x if made else x for x, made in zip(node.operands, expands, strict=True)))
    return [result if core.same_shape(result, node.y) else op("Expand", result, expand.operands[1])]


def _scatter_labels_last(identities: Identities, node: Node) -> Rewritten:
    """Rewrites `g - softmax * g.sum()`, where `g` is zero but at the labels, as the gradient of a cross-entropy is.

    With a large vocabulary, two tensors of the logits' size then exist at a time, and not four.
    """
    scatter, scaled = identities.producer(node.x, "ScatterElements"), identities.producer(node.operands[1], "Mul")
    if not (scatter and scaled) or core.usual_count(node.y) < _MANY_LOGITS:
        return None
    exp, total = identities.producer(scaled.x, "Exp"), identities.producer(scaled.operands[1], "ReduceSum")
    onto_zeros, (_, labels, g) = core.is_filled_with(identities.source(scatter.x), 0), scatter.operands
    if not (exp and total and onto_zeros and total.attr("keepdims")) or identities.source(total.x) is not scatter.y:
        return None
    shape, axes = scatter.y._type.shape, total.input(1)
    if not shape or axes is None or not core.same_shape(exp.y, scatter.y):
        return None
    axis = scatter.attr("axis") % len(shape)
    if axes._type.numbers not in ((axis,), (axis - len(shape),)) or scatter.attr("reduction") not in (None, "none"):
        return None
    if g._type.shape != (*shape[:axis], 1, *shape[axis + 1 :]):
        return None
    others = exp.y * -g
    picked = core.on_failure(op("GatherElements", exp.x, labels, axis=scatter.attr("axis")), scatter.failure_message)
    return [
        core.on_failure(op("ScatterElements", others, labels, g - picked.exp() * g, axis=axis), scatter.failure_message)
    ]


def _subtraction(identities: Identities, node: Node) -> Rewritten:
    return _scatter_labels_last(identities, node) or _sink_expand(identities, node)


def _drop_ones(identities: Identities, node: Node) -> Rewritten:
    """Removes a factor of ones, as an imported Dropout has, if the other factor has the result's shape."""
    for x, other in (node.operands, node.operands[::-1]):
        if core.is_filled_with(identities.source(other), 1) and core.same_shape(x, node.y):
            return [x]
    return None


def _multiplication(identities: Identities, node: Node) -> Rewritten:
    return _drop_ones(identities, node) or _sink_expand(identities, node)


def _merge_reshapes(identities: Identities, node: Node) -> Rewritten:
    """Gives a Reshape a constant shape and skips an earlier reshape, if at most one size is symbolic."""
    sizes = [size if isinstance(size, int) else -1 for size in node.y._type.shape or ()]
    if not _cannot_fail(node) or 0 in sizes or sizes.count(-1) > 1:
        return None
    earlier = identities.producer(node.x, *traits.VIEWS)
    if earlier and _cannot_fail(earlier):
        return [op("Reshape", earlier.x, sizes)]
    return [op("Reshape", node.x, sizes)] if node.operands[1]._array is None else None


def swaps_last_axes(transpose: Node) -> bool:
    rank = len(transpose.x.shape or ())
    order = transpose.attr("perm") or range(rank)[::-1]
    return rank >= 2 and list(order) == [*range(rank - 2), rank - 1, rank - 2]


def _sums_batch_axes(total: Node) -> bool:
    axes = total.input(1)
    numbers = None if axes is None else axes._type.numbers
    return bool(numbers) and all(0 <= axis < len(total.x.shape or ()) - 2 for axis in numbers or ())


def _cannot_fail(reshape: Node) -> bool:
    """Whether a reshape always succeeds. One that can fail is a check on the data, and must stay."""
    before, after = reshape.x._type.shape, reshape.y._type.shape
    return before is not None and after is not None and product(before) == product(after)


_PEEPHOLES: dict[str, Callable[[Identities, Node], Rewritten]] = {
    **dict.fromkeys(["Add", "Div", "Neg"], _sink_expand),
    "Mul": _multiplication,
    "Reshape": _merge_reshapes,
    "Split": _split_before_gather,
    "Sub": _subtraction,
    "Transpose": _transposition,
}
