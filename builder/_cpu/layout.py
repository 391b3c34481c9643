"""Images in HWNC order: [height, width, batch, channels].

In that order a convolution is a few large matrix products, and neighbouring pixels are long runs of memory. An image
keeps the order through the ops between convolutions, and is transposed back only for a reader that needs ONNX's NCHW.
"""

from collections.abc import Callable, Sequence

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ops import traits
from builder._ops.versions import Rewritten
from verify._exports import FLOAT32

_KEEP_LAYOUT = traits.UNARY | traits.ARITHMETIC  # any other op reads the image in NCHW order
_VECTOR = 16  # floats in the widest registers


def is_image(value: Value) -> bool:
    """Whether `value` is float32 [N, C, H, W] with all sizes but N known."""
    shape = value._type.shape
    fixed = shape is not None and len(shape) == 4 and all(isinstance(size, int) and size for size in shape[1:])
    return fixed and value.dtype == FLOAT32 and not value._type.containers


def per_channel(vector: Value, image: Value) -> Value:
    """Repeats a vector of channels over the batch: onnxruntime broadcasts slowly in runs as short as the channels."""
    return op("Expand", vector.ravel(), core.dims(image)[2:])


def reduced_axes(node: Node) -> set[int]:
    """The axes that a reduction lists, or that a global pool of an image reduces."""
    given = node.input(1)
    listed: Sequence[int] | None = node.attrs.get("axes") if given is None else given._type.numbers
    return {axis % node.x.ndim for axis in ((2, 3) if node.op == "GlobalAveragePool" else listed or ())}


class Layout:
    """Tracks the values that also exist in HWNC order. With `native`, generated kernels will run the step."""

    def __init__(self, native: bool = False) -> None:
        self.native = native
        self._hwnc: dict[Value, Value] = {}  # each NCHW value, to the HWNC image that it is transposed from

    def __contains__(self, value: Value) -> bool:
        return value in self._hwnc

    def to_hwnc(self, value: Value) -> Value:
        return self._hwnc[value] if value in self._hwnc else _swap_halves(value)

    def to_nchw(self, image: Value, like: Value) -> Value:
        value = core.shaped_like(_swap_halves(image), like)
        self._hwnc[value] = image
        return value

    def per_channel(self, vector: Value, image: Value) -> Value:
        """Shapes a vector of channels to broadcast against an image in HWNC order."""
        fills_registers = self.native and int(image.shape[3]) >= _VECTOR
        return vector.ravel() if fills_registers else per_channel(vector, image)

    def propagate(self, node: Node) -> Rewritten:
        """Computes a node in HWNC order, if one of its inputs is in that order and its op allows it."""
        if self._hwnc and node.op == "Transpose" and list(node.attr("perm") or ()) == [0, 3, 1, 2] and is_image(node.y):
            self._hwnc[node.y] = node.x.transpose(1, 2, 0, 3)  # from channels last, it only moves whole pixels
        y = self._in_hwnc(node) if any(x in self for x in node.operands) else None
        return None if y is None else [core.shaped_like(y, node.y)]

    def _in_hwnc(self, node: Node) -> Value | None:
        if node.op in ("ReduceMean", "ReduceSum", "GlobalAveragePool"):
            return self._reduced(node)
        if not is_image(node.y):
            return None
        if node.op == "Pad":
            return self._padded(node)
        if node.op == "Transpose" and list(node.attr("perm") or ()) == [0, 2, 3, 1]:
            return self._hwnc[node.x].transpose(2, 0, 1, 3)
        if node.op == "Concat" and node.attr("axis") in (1, -3) and all(map(is_image, node.operands)):
            return self.to_nchw(op("Concat", *map(self.to_hwnc, node.operands), axis=3), node.y)
        image = next((self._hwnc[x] for x in node.operands if x in self and core.same_shape(x, node.y)), None)
        if node.op not in _KEEP_LAYOUT or image is None:
            return None
        inputs = [None if x is None else self._operand(x, image) for x in node.inputs]
        return self.to_nchw(node.y._graph.emit(node.op, inputs, node.attrs, 1, node.opset)[0], node.y)

    def _operand(self, x: Value, image: Value) -> Value:
        if x.ndim == 0:
            return x
        x = x.unsqueeze(list(range(4 - x.ndim)))
        if is_image(x) and x not in self and x.shape == (1, x.size, 1, 1):
            return x.reshape(()) if x.size == 1 else self.per_channel(x, image)
        return self.to_hwnc(x) if is_image(x) else x.transpose(2, 3, 0, 1)

    def _padded(self, node: Node) -> Value | None:
        """A Pad that lists the amounts for all axes."""
        pads = None if node.opset < 11 or node.input(3) is not None else node.operands[1]._type.numbers
        if not pads or node.x not in self:
            return None
        inputs = [self._hwnc[node.x], [pads[k] for k in (2, 3, 0, 1, 6, 7, 4, 5)], *node.inputs[2:]]
        return self.to_nchw(node.y._graph.emit("Pad", inputs, node.attrs, 1, node.opset)[0], node.y)

    def _reduced(self, node: Node) -> Value | None:
        axes, is_pool = reduced_axes(node), node.op == "GlobalAveragePool"
        if node.x not in self or not axes >= {2, 3}:
            return None
        reduce: Callable[..., Value] = Value.sum if node.op == "ReduceSum" else Value.mean
        image = self._hwnc[node.x]
        if self.native:
            result = reduce(image, sorted((axis + 2) % 4 for axis in axes))
        else:
            result = reduce(reduce(image, [0, 1]), sorted(axes - {2, 3}))
        return result.unsqueeze(sorted(axes)) if is_pool or node.attr("keepdims") else result


def _swap_halves(x: Value) -> Value:
    """Swaps the first two axes with the last two, as a matrix transpose, for which onnxruntime has a fast kernel."""
    a, b, c, d = core.dims(x)
    return x.reshape(a * b, c * d).T.reshape(c, d, a, b)
