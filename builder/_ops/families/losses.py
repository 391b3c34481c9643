"""ONNX's two loss ops."""

from collections.abc import Sequence

from builder._ir.array import core
from builder._ir.array.core import op, widened
from builder._ir.array.elementwise import where
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops.decompositions import decomposition


@decomposition("SoftmaxCrossEntropyLoss")
def _cross_entropy(node: Node) -> Sequence[Value]:
    log_probabilities = node.x.log_softmax(1)
    return [_loss(node, log_probabilities), log_probabilities]


@decomposition("NegativeLogLikelihoodLoss")
def _negative_log_likelihood(node: Node) -> Value:
    return _loss(node, node.x)


def _loss(node: Node, log_probabilities: Value) -> Value:
    labels, class_weights, ignored = node.operands[1].astype("int64"), node.input(2), node.attr("ignore_index")
    skipped = None if ignored is None else labels == ignored

    def kept(x: Value) -> Value:
        """Selects rather than multiplies, since an ignored row may hold -inf."""
        return x if skipped is None else where(skipped, 0, x)

    labels = kept(labels)
    picked = op("GatherElements", log_probabilities, labels.unsqueeze(1), axis=1).squeeze(1)
    losses = kept(-widened(picked))
    weights = core.full_like(losses, 1) if class_weights is None else widened(op("Gather", class_weights, labels))
    if class_weights is not None:
        losses = losses * kept(weights)
    if node.attr("reduction") != "none":
        losses = losses.sum() if node.attr("reduction") == "sum" else losses.sum() / kept(weights).sum()
    return losses.astype(node.x.dtype)
