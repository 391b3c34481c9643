"""Ops that are one short expression."""

import math
from collections.abc import Callable
from functools import reduce

from builder._array import reductions
from builder._array.core import op
from builder._array.elementwise import where
from builder._decompositions.common import widened
from builder._decompositions.registry import decomposition
from builder._graph.node import Node
from builder._opsets.steps import Inexact
from builder._value import Value
from verify._types import elem_type


def _gelu(node: Node) -> Value:
    x = node.x
    if node.attr("approximate") == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _gated(node: Node) -> Value:
    gate, linear = map(widened, node.operands)
    opened = op("Gelu", gate, **node.attrs) if node.op == "GeGLU" else _swish(node, gate)
    return (opened * linear).astype(node.x.dtype)


def _swish(node: Node, x: Value) -> Value:
    alpha: float = node.attr("alpha")
    return x * (x * alpha).sigmoid()


def _celu(node: Node) -> Value:
    alpha: float = node.attr("alpha")
    if alpha <= 0:
        raise Inexact(f"Its alpha is {alpha}. Use a positive one.")
    x, positive = node.x, node.x > 0  # not Elu, which onnxruntime lacks for float64
    return where(positive, x, ((where(positive, 0, x) / alpha).exp() - 1) * alpha)


def _global_pool(name: str) -> Callable[[Node], Value]:
    return lambda node: reductions.reduce(name, node.x, list(range(2, node.x.ndim)), keepdims=True)


def _sum_of(node: Node, terms: Value) -> Value:
    """`terms`, summed as `node` reduces."""
    return op("ReduceSum", terms, node.input(1), **node.attrs)


def _sum(node: Node) -> Value:
    return reduce(lambda a, b: a + b, node.operands)


def _mean(node: Node) -> Value:
    return (reduce(lambda a, b: a + b, map(widened, node.operands)) / len(node.operands)).astype(node.y.dtype)


_ONE_OUTPUT: dict[str, Callable[[Node], Value]] = {
    "Gelu": _gelu,
    "Celu": _celu,
    "HardSwish": lambda node: node.x * op("HardSigmoid", node.x, alpha=1 / 6, beta=0.5),
    "Mish": lambda node: node.x * node.x.softplus().tanh(),
    "Swish": lambda node: _swish(node, node.x),
    "SwiGLU": _gated,
    "GeGLU": _gated,
    "Sum": _sum,
    "Mean": _mean,
    "CastLike": lambda node: op("Cast", node.x, to=elem_type(node.y.dtype), **node.attrs),
    "GreaterOrEqual": lambda node: op("Greater", *node.operands) | op("Equal", *node.operands),
    "LessOrEqual": lambda node: op("Less", *node.operands) | op("Equal", *node.operands),
    "GlobalAveragePool": _global_pool("mean"),
    "ReduceL1": lambda node: _sum_of(node, abs(node.x)),
    "ReduceSumSquare": lambda node: _sum_of(node, node.x * node.x),
    "ReduceLogSum": lambda node: _sum_of(node, node.x).log(),
    "GlobalMaxPool": _global_pool("max"),
}
for name, decompose in _ONE_OUTPUT.items():
    decomposition(name)(decompose)
