"""An adapter's two factors, and the copies of a model that have them beside its products, or merged into them."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import frozen

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.copy import Copy
from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.public_nodes import rewrite_nodes
from builder._ir.value import Value
from builder._ops.contrib.quantized_layers import qgemm
from builder._ops.decompositions import decompose
from builder._ops.families.quantization import dequantized, quantized
from builder._runtime.evaluate import Evaluator
from builder._util.errors import BuildError
from builder.nn._lora.products import Product, attributes, quantizer_of, scale_of
from builder.nn._lora.weights import plain_op
from builder.nn._regularizers import dropout
from verify._exports import FLOAT32, Array, Type

# The result is the product itself, as floats, and at most a bias.
_LINEAR = frozenset(["MatMul", "Gemm", "Conv", "MatMulNBits", "MatMulBnb4", "DynamicQuantizeMatMul"])


@frozen(eq=False)
class Adapter:
    """Changes a weight by `scale * b @ a`. `a` is [rank, inputs, *kernel], and `b` [outputs, rank, *ones]."""

    name: str
    a: Value
    b: Value
    scale: float
    dropout: float

    @classmethod
    def declare(cls, name: str, product: Product, rank: int, scale: float, dropout: float) -> "Adapter":
        """Declares the factors as peft does: `a` starts like a Linear's weight, and `b` at zero."""
        graph, (outputs, *inputs) = product.operand._graph, product.shape
        dtype = product.operand.dtype if product.operand.dtype == np.float64 else FLOAT32
        rng, bound = np.random.default_rng([graph.seed, 4, *name.encode()]), math.prod(inputs) ** -0.5
        starts = rng.uniform(-bound, bound, (rank, *inputs)), np.zeros((outputs, rank, *[1] * len(inputs[1:])))
        a, b = (
            graph.declare(
                f"{graph.prefix}{name}.lora_{x}.weight", Type(dtype, start.shape), "param", start.astype(dtype)
            )
            for x, start in zip("AB", starts, strict=True)
        )
        return cls(name, a, b, scale, dropout)

    def added(self, y: Value, x: Value, attrs: Mapping[str, Any], on_left: bool = False) -> Value:
        """`y`, the product of `x` by the weight in a node with `attrs`, plus the product by the weight's change."""
        graph = y._graph
        with graph.prefixed(f"{self.name}.lora."), graph.deriving(None):
            x = dropout(x.astype(self.a.dtype), self.dropout)
            a, b, scale = self.a, self.b, self.scale * attrs.get("alpha", 1)
            x = x.T if attrs.get("transB" if on_left else "transA") else x
            if a.ndim == 2:
                change = b @ _scaled(a @ x, scale) if on_left else _scaled(x @ a.T, scale) @ b.T
            elif attrs.get("group", 1) == 1:
                change = op("Conv", _scaled(op("Conv", x, a, **attrs), scale), b)
            else:
                kernel = _scaled(b.reshape(core.dims(b)[:2]), scale) @ a.reshape(core.dims(a)[0], -1)
                change = op("Conv", x, kernel.reshape(-1, *core.dims(a)[1:]), **attrs)
            return y + change.astype(y.dtype)


def _scaled(x: Value, scale: float) -> Value:
    return x if scale == 1 else x * scale


def adapted(graph: Graph, outputs: Mapping[str, Value], adapters: Mapping[Product, Adapter]) -> dict[str, Value]:
    """A copy of `outputs` in which each of the products has its adapter."""
    starts = {product.node: product for product in adapters}
    ends = {product.end: product for product in adapters if product.end}
    copies: dict[Node, Node] = {}

    def replace(original: Node, node: Node) -> Sequence[Value] | Value | None:
        if product := ends.get(original):
            start = copies[product.node]
            return adapters[product].added(node.y, _as_floats(start.x, start.input(2)), start.attrs)
        if product := starts.get(original):
            copies[original] = node
            return None if product.end else _with_adapter(node, adapters[product], on_left=product.index == 0)
        return None

    return rewrite_nodes(graph, outputs, replace)


def _with_adapter(node: Node, adapter: Adapter, on_left: bool) -> Sequence[Value]:
    """The node's outputs, with the adapter ahead of any activation or rounding."""
    name, graph = plain_op(node), node.y._graph
    if name in _LINEAR:
        attrs = {} if node.foreign else node.attrs
        return [adapter.added(node.y, node.operands[1 if on_left else 0], attrs, on_left)]
    if name == "MatMulIntegerToFloat":
        return [adapter.added(node.y, _as_floats(node.x, node.input(4), node.input(2)), {})]
    with graph.deriving(node.origin):
        if name == "QGemm":
            return [_qgemm_with_adapter(node, adapter)]
        return _decomposed_with_adapter(node, adapter, on_left)


def _decomposed_with_adapter(node: Node, adapter: Adapter, on_left: bool) -> Sequence[Value]:
    """Writes a fused node in simpler ops. The first product among them is the one by the weight."""
    graph = node.y._graph

    def adapt_first(part: Node) -> Sequence[Value]:
        if part.op not in ("MatMul", "Gemm", "Conv", "QLinearConv"):
            return tuple(part.outputs)
        graph.rewrite = None
        return _with_adapter(part, adapter, on_left)

    graph.rewrite = adapt_first
    try:
        return list(decompose(node))
    finally:
        graph.rewrite = None


def _qgemm_with_adapter(node: Node, adapter: Adapter) -> Value:
    inputs: list[Any] = [node.input(index) for index in range(9)]
    attrs, (x, x_scale, x_zero, *_, scale, zero) = attributes(node), inputs
    y = node.y if scale is None else qgemm(*inputs[:7], **attrs)
    y = adapter.added(y, dequantized(x, x_scale, x_zero), attrs)
    return y if scale is None else quantized(y, scale, zero, x.dtype)


def _as_floats(x: Value, zero_point: Value | None, scale: Value | None = None) -> Value:
    """The floats that the integers `x` stand for. A static quantization may clip them, in place of a Relu."""
    if x._node and x._node.op == "DynamicQuantizeLinear":
        return x._node.x
    return dequantized(x, scale_of(quantizer_of(x)) if scale is None else scale, zero_point)


def merged(graph: Graph, outputs: Mapping[str, Value], adapters: Mapping[Product, Adapter]) -> dict[str, Value]:
    """A copy of `outputs` in which each product reads a new constant: its weight plus the adapter's change."""
    if stuck := sorted({adapter.name for product, adapter in adapters.items() if product.is_quantized}):
        raise BuildError(
            f"The adapters of {stuck!s:.200} cannot be merged: their weights are quantized, and rounding to that grid "
            "would undo most of a small change. Export `lora.outputs`, which keeps the adapters beside the weights. "
            "Or save the adapters, load them on the float model, merge there, and quantize the result."
        )
    products = {product.node: product for product in adapters}
    made: dict[Hashable, Value] = {}

    def replace(original: Node, node: Node) -> None:
        if product := products.get(original):
            assert product.weight
            layout = product.weight.is_transposed, product.is_transposed, product.operand.dtype
            key = adapters[product], product.weight.identity, layout
            if key not in made:
                made[key] = _merged_weight(product, adapters[product])
            node.inputs = (*node.inputs[: product.index], made[key], *node.inputs[product.index + 1 :])

    return rewrite_nodes(graph, outputs, replace, move_assignments=False)


def _merged_weight(product: Product, adapter: Adapter) -> Value:
    graph, weight = product.operand._graph, product.weight
    assert weight
    arrays, dtype = graph.weights.arrays, product.operand.dtype
    base, a, b = _array(weight.source).astype(dtype), arrays[adapter.a.name], arrays[adapter.b.name]
    change = (adapter.scale * b.reshape(b.shape[:2]) @ a.reshape(len(a), -1)).reshape(product.shape)
    total = (base.T if weight.is_transposed else base) + (change.T if product.is_transposed else change)
    name = product.operand.name if product.operand._node is None else f"{adapter.name}.merged_weight"
    array = np.ascontiguousarray(total, dtype)
    if any(tensor._kind == "param" for tensor in weight.tensors):
        graph.metadata.merged[id(array)] = array
    return graph.constant(array, name)


def _array(source: Value) -> Array:
    graph = source._graph
    if source._node is None:
        return graph.weights.arrays[source.name] if source._array is None else source._array
    with graph.inside(graph.root):
        copy = Copy(graph, [source])
        copy.run(*source._frame.chain)
        return Evaluator(graph).run(copy.outputs, {}, training=False)[0]
