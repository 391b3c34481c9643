"""Finds the nodes that multiply data by a weight, with their sizes, or with the reason why they cannot be adapted."""

import re
from collections import defaultdict
from typing import Any

from attrs import define

from builder._ir import public_nodes
from builder._ir.array import core
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops import traits
from builder._ops.contrib.expansion import expansion
from builder._ops.versions import Unsupported
from builder.nn._lora.weights import Weight, Weights, plain_op

# The position of the second factor. The first is input 0.
_FACTORS = {
    **dict.fromkeys(["MatMul", "Gemm", "Conv", "MatMulInteger", "ConvInteger"], 1),
    **dict.fromkeys(["QLinearMatMul", "QLinearConv", "com.microsoft.QLinearConv", "com.microsoft.QGemm"], 3),
    **{
        f"com.microsoft.{name}": 1
        for name in (
            *("FusedMatMul", "TransposeMatMul", "FusedGemm", "GemmFastGelu", "FusedConv", "Attention", "QAttention"),
            *("MatMulNBits", "MatMulBnb4", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"),
        )
    },
}
_EITHER_SIDE = frozenset(["MatMul", "Gemm", "FusedMatMul", "TransposeMatMul", "FusedGemm", "QLinearMatMul"])
_PACKED = frozenset(["MatMulNBits", "MatMulBnb4"])
_OTHER_PRODUCTS = re.compile("MatMul|Gemm|Conv|Einsum|RNN|GRU|LSTM|MoE")


@define(eq=False)
class Product:
    """A node that multiplies by the weight at its input `index`."""

    node: Node
    index: int
    weight: Weight | None  # None if it varies
    shape: tuple[int, ...] = ()  # in PyTorch's layout: [outputs, inputs of a group, *kernel]
    is_transposed: bool = False  # whether the operand is [inputs, outputs]
    end: Node | None = None  # of an integer product, the node that gives its result as floats
    problem: str = ""  # why it cannot be adapted

    @property
    def operand(self) -> Value:
        operand = self.node.inputs[self.index]
        assert operand is not None
        return operand

    @property
    def is_quantized(self) -> bool:
        return bool(self.weight and self.weight.is_quantized) or self.operand.dtype.kind in "iu"


def attributes(node: Node) -> dict[str, Any]:
    """The attributes that are given, also of a foreign node."""
    return public_nodes.Node(node).attrs


def find_products(live: Live) -> list[Product]:
    weights, products = Weights(live), []
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in live.nodes:
        for x in node.operands if node.op not in ("Shape", "Size") else ():
            readers[x].append(node)
    for node in live.nodes:
        if product := _product(node, weights):
            try:
                _measure(product)
                if node.op.endswith("Integer"):
                    product.end = _rescaling(node, readers)
            except Unsupported as error:
                product.problem = str(error)
            products.append(product)
    return products


def _product(node: Node, weights: Weights) -> Product | None:
    if node.op in _FACTORS:
        places = [_FACTORS[node.op]] if "Conv" in node.op else [_FACTORS[node.op], 0]
    else:
        places = list(range(len(node.inputs))) if _OTHER_PRODUCTS.search(plain_op(node)) and not node.inline else []
    operands = {index: x for index in places if (x := node.input(index)) is not None and x not in weights.data}
    fixed = {index: weights.fixed(x) for index, x in operands.items()}
    for index in sorted(operands, key=lambda index: fixed[index] is None):
        x, least = operands[index], 1 if node.op in _FACTORS else 2
        # Masks and tables of positions are multiplied by too.
        is_kernel = len(x.shape or ()) == 2 or "Conv" in node.op
        if (x in weights.learned or (fixed[index] and is_kernel)) and (x.shape is None or x.ndim >= least):
            return Product(node, index, fixed[index])
    return None


def _measure(product: Product) -> None:
    node, attrs, name = product.node, attributes(product.node), plain_op(product.node)
    if node.op not in _FACTORS:
        raise Unsupported(f"There are no adapters for {name}.")
    if product.weight is None:
        raise Unsupported("Its weight changes with the iteration, the branch or the sizes of the inputs.")
    if node.foreign and expansion(node) is None:
        raise Unsupported("It has an input or an attribute that is not supported.")
    if product.index == 0 and name not in _EITHER_SIDE:
        raise Unsupported("Its weight is the left factor.")
    shape = (attrs["N"], attrs["K"]) if name in _PACKED else core.fixed_shape(product.operand)
    if shape is None or 0 in shape or (len(shape) != 2 and "Conv" not in name):
        raise Unsupported(f"Its weight is {product.operand._type}, and not one matrix of a fixed size.")
    if name in _PACKED:
        product.is_transposed = not attrs.get("transB", 1)
    elif "Conv" not in name:
        product.is_transposed = bool(attrs.get("transA")) if product.index == 0 else not attrs.get("transB")
    product.shape = shape[::-1] if product.is_transposed else shape


def quantizer_of(x: Value) -> Node:
    """The node that made the integers `x`, which may since have been moved around."""
    while (node := x._node) and (node.op in traits.VIEWS or node.op == "Transpose"):
        x = node.x
    if node is None or plain_op(node) not in ("QuantizeLinear", "DynamicQuantizeLinear"):
        raise Unsupported("Its input does not come from a QuantizeLinear or a DynamicQuantizeLinear.")
    if set(scale_of(node).shape or ()) - {1}:
        raise Unsupported("Its input has more than one scale.")
    return node


def scale_of(quantizer: Node) -> Value:
    return quantizer.outputs[1] if quantizer.op == "DynamicQuantizeLinear" else quantizer.operands[1]


def _rescaling(node: Node, readers: dict[Value, list[Node]]) -> Node:
    """Follows an integer product through its bias and its Cast, to the Mul that applies the last of its two scales."""
    scale, y = scale_of(quantizer_of(node.x)), node.y
    muls: list[Node] = []
    factors: list[Value] = []
    while len(readers[y]) == 1:
        (reader,) = readers[y]
        if reader.op == "Mul" and y.dtype.kind == "f":
            muls.append(reader)
            factors += [factor for x in reader.operands if x is not y for factor in _factors(x)]
            if len(factors) > 1 and any(factor is scale for factor in factors):
                return reader
        elif reader.op != "Cast" and not (reader.op == "Add" and y.dtype.kind == "i"):
            break
        y = reader.y
    if len(muls) == len(factors) == 1 and factors[0] is not scale and scale._array is not None:
        return muls[0]  # the two scales are stored as their product
    raise Unsupported("Its result is not cast to floats and multiplied by the scales of its input and its weight.")


def _factors(value: Value) -> list[Value]:
    found, pending = [], [value]
    while pending:
        node = (value := pending.pop())._node
        if node and (node.op in ("Mul", "Cast") or node.op in traits.VIEWS):
            pending += node.operands[: 2 if node.op == "Mul" else 1]
        else:
            found.append(value)
    return found
