"""Counts the floating-point operations of a node. A multiply-add is two operations."""

from collections.abc import Callable

from builder._inspect.amounts import Amount, elements, larger, total
from builder._inspect.pinning import known_branch
from builder._ir.loops import trip_count
from builder._ir.node import Frame, Node, next_serial
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops import traits
from builder._ops.contrib.expansion import expansion
from builder._ops.decompositions import decompose
from verify._exports import Size, is_float, product, unknown

# Their work is far from one operation an element, and depends on the algorithm.
_UNCOUNTED = frozenset(["DFT", "Det", "GroupedMatMul", "LinearAttention", "NonMaxSuppression", "STFT", "SequenceMap"])


class Flops:
    def __init__(self, live: Live) -> None:
        self._live = live
        self._frames: dict[Frame, Amount] = {}

    def __call__(self, node: Node) -> Amount:
        if node.body:
            return self.of_frame(node.body) * trip_count(node.body, node.inputs)
        if node.branches:
            taken = known_branch(node, node.x)
            return self.of_frame(taken) if taken else larger(*map(self.of_frame, node.branches))
        if node.op in traits.DATA_MOVEMENT:
            return Amount()
        if node.foreign and (expanded := expansion(node)):
            return total(map(Flops(expanded[1]), expanded[1].nodes))
        if node.foreign or node.op in _UNCOUNTED:
            return Amount(0, True)
        if node.op == "Einsum":
            return _einsum(node)
        if node.op in _MULTIPLY_ADDS:
            return Amount.of(2 * _MULTIPLY_ADDS[node.op](node))
        if not any(is_float(value.dtype) for value in (*node.operands, node.y)):
            return Amount()
        if node.op in ("AveragePool", "LpPool", "MaxPool"):
            return Amount.of(elements(node.y) * product(node.attr("kernel_shape")))
        reduces = node.op.startswith(("Reduce", "Global", "Arg")) or node.op in ("SoftmaxCrossEntropyLoss", "TopK")
        return Amount.of(elements(node.x if reduces else node.y))

    def of_frame(self, frame: Frame) -> Amount:
        if frame not in self._frames:
            self._frames[frame] = total(map(self, self._live.nodes_in(frame)))
        return self._frames[frame]


def _sizes(value: Value | None, start: int, stop: int | None = None) -> Size:
    """The product of some axes."""
    if value is None:
        return 0
    return unknown() if value._type.shape is None else product(value._type.shape[start:stop])


def _einsum(node: Node) -> Amount:
    """Counts the decomposition, which contracts the operands from left to right."""
    if any(x._type.shape is None for x in node.operands):
        return Amount(0, True)
    graph, since = node.y._graph, next_serial()
    with graph.inside(node.frame), graph.deriving(node.origin):
        live = Live(decompose(node), since)
    return total(map(Flops(live), live.nodes))


def _gemm(node: Node) -> Size:
    return elements(node.y) * (_sizes(node.x, 0, 1) if node.attr("transA") else _sizes(node.x, 1))


def _matmul(node: Node) -> Size:
    return elements(node.y) * _sizes(node.x, -1)


def _conv(node: Node) -> Size:
    return elements(node.y) * _sizes(node.input(3 if node.op == "QLinearConv" else 1), 1)


def _recurrent(node: Node) -> Size:
    return _sizes(node.x, 0, 2) * (elements(node.operands[1]) + elements(node.operands[2]))


def _attention(node: Node) -> Size:
    keys = _sizes(node.input(1), -2, -1) + _sizes(node.input(4), -2, -1)
    return keys * (elements(node.x) + elements(node.y))


_MULTIPLY_ADDS: dict[str, Callable[[Node], Size]] = {
    **dict.fromkeys(["MatMul", "MatMulInteger", "QLinearMatMul"], _matmul),
    **dict.fromkeys(["Conv", "ConvInteger", "QLinearConv", "DeformConv", "CausalConvWithState"], _conv),
    **dict.fromkeys(traits.RECURRENT, _recurrent),
    "Gemm": _gemm,
    "ConvTranspose": lambda node: elements(node.x) * _sizes(node.input(1), 1),
    "Attention": _attention,
}
