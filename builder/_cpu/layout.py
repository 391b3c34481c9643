"""Images as [height, width, batch, channels].

There a convolution is a few large matrix products, and neighbouring pixels are long runs of memory. An image
stays so through the ops between convolutions, and is turned back only for a reader that needs ONNX's order.
"""

from collections.abc import Callable, Sequence

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from verify._exports import FLOAT32

_ELEMENTWISE = frozenset(
    [
        *[
            "Abs",
            "Add",
            "Clip",
            "Div",
            "Elu",
            "Erf",
            "Exp",
            "Gelu",
            "HardSigmoid",
            "HardSwish",
            "LeakyRelu",
            "Mish",
            "Mul",
        ],
        *["Neg", "Pow", "PRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Sqrt", "Sub", "Tanh"],
    ]
)


def is_image(value: Value) -> bool:
    """Whether it is float32 [N, C, H, W] with all sizes but N known."""
    shape = value._type.shape
    fixed = shape is not None and len(shape) == 4 and all(isinstance(size, int) and size for size in shape[1:])
    return fixed and value.dtype == FLOAT32 and not value._type.containers


def per_channel(vector: Value, image: Value) -> Value:
    """Repeated over the batch: onnxruntime broadcasts slowly in runs as short as the channels."""
    return op("Expand", vector.ravel(), core.dims(image)[2:])


class Layout:
    def __init__(self) -> None:
        self._turned: dict[Value, Value] = {}  # from ONNX's order to ours

    def __contains__(self, value: Value) -> bool:
        return value in self._turned

    def turned(self, value: Value) -> Value:
        return self._turned[value] if value in self._turned else _swap_halves(value)

    def restored(self, image: Value, like: Value) -> Value:
        value = core.shaped_like(_swap_halves(image), like)
        self._turned[value] = image
        return value

    def through(self, node: Node) -> Value | None:
        """The output of a node that reads a turned image, if it can be computed from that."""
        if node.op in ("ReduceMean", "ReduceSum", "GlobalAveragePool"):
            return self._reduced(node)
        if not is_image(node.y):
            return None
        if node.op == "Concat" and node.attr("axis") in (1, -3) and all(map(is_image, node.operands)):
            return self.restored(op("Concat", *map(self.turned, node.operands), axis=3), node.y)
        image = next((self._turned[x] for x in node.operands if x in self and core.same_shape(x, node.y)), None)
        if node.op not in _ELEMENTWISE or image is None:
            return None
        inputs = [None if x is None else self._operand(x, image) for x in node.inputs]
        return self.restored(node.y._graph.emit(node.op, inputs, node.attrs, 1, node.opset)[0], node.y)

    def _operand(self, x: Value, image: Value) -> Value:
        if x.ndim == 0:
            return x
        x = x.unsqueeze(list(range(4 - x.ndim)))
        if is_image(x) and x not in self and x.shape == (1, x.size, 1, 1):
            return x.reshape(()) if x.size == 1 else per_channel(x, image)
        return self.turned(x) if is_image(x) else x.transpose(2, 3, 0, 1)

    def _reduced(self, node: Node) -> Value | None:
        given, is_pool = node.input(1), node.op == "GlobalAveragePool"
        listed: Sequence[int] | None = node.attrs.get("axes") if given is None else given._type.numbers
        axes = {axis % 4 for axis in ((2, 3) if is_pool else listed or ())}
        if node.x not in self or not axes >= {2, 3}:
            return None
        reduce: Callable[..., Value] = Value.sum if node.op == "ReduceSum" else Value.mean
        result = reduce(reduce(self._turned[node.x], [0, 1]), sorted(axes - {2, 3}))
        return result.unsqueeze(sorted(axes)) if is_pool or node.attr("keepdims") else result


def _swap_halves(x: Value) -> Value:
    """As the transpose of a matrix, for which onnxruntime has a fast kernel."""
    a, b, c, d = core.dims(x)
    return x.reshape(a * b, c * d).T.reshape(c, d, a, b)
