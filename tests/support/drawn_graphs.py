"""Small models of several ops, drawn to meet the patterns that onnxruntime's optimizer looks for.

Each node is computed as it is drawn, by the NumPy code of `onnx.reference`. Inputs are multiples of a quarter, so
that most results are exact. An op that jumps, such as a comparison, reads only those.
"""

import math
import random

import numpy as np
import onnx
from attrs import define
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

_EXACT = {"Abs", "Add", "Cast", "Clip", "Concat", "Expand", "Flatten", "Gather", "Gemm", "Identity", "MatMul", "Max"}
_EXACT |= {"Min", "Mul", "Neg", "Pad", "Relu", "Reshape", "Slice", "Split", "Squeeze", "Sub", "Tile", "Transpose"}
_EXACT |= {"Unsqueeze", "Where", "ReduceSum", "ReduceMax", "ReduceMin", "Conv", "MaxPool", "DequantizeLinear"}
STEPS = []


class Unfit(Exception):
    """The step does not suit the tensor."""


@define(eq=False)
class Tensor:
    name: str
    array: np.ndarray
    exact: bool = True

    shape = property(lambda self: self.array.shape)
    rank = property(lambda self: self.array.ndim)


class Drawing:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.pick = self.rng.choice
        self.opset = self.pick([13, 18, 21, 21])
        self.nodes, self.constants, self.inputs = [], [], []
        self.made = [self.input([self.size() for _ in range(self.pick([0, 1, 2, 2, 2, 3, 3, 4, 4, 4]))])]
        length = self.rng.randint(3, 8)
        while len(self.made) < length:
            count = len(self.nodes)
            try:
                self.made.append(self.pick(STEPS)(self, self.made[-1] if self.chance(0.85) else self.pick(self.made)))
            except Unfit:
                del self.nodes[count:]
        self.outputs = [y for y in self.made[1:-1] if self.chance(0.1)] + self.made[-1:]
        self.model = self._model()
        self.feeds = {x.name: x.array for x in self.inputs}

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def size(self):
        return self.pick([1, 2, 2, 3, 3, 4])

    def axis(self, x, extra=0):
        need(x.rank + extra)
        return self.rng.randrange(-x.rank - extra, x.rank + extra)

    def axes(self, x):
        need(x.rank)
        chosen = self.rng.sample(range(x.rank), self.rng.randint(1, x.rank))
        return [axis - x.rank * self.chance() for axis in chosen]

    def numbers(self, shape):
        return np.float32([self.rng.randint(-8, 8) / 4 for _ in range(math.prod(shape))]).reshape(shape)

    def input(self, shape):
        self.inputs.append(Tensor(f"x{len(self.inputs)}", self.numbers(shape)))
        return self.inputs[-1]

    def constant(self, array, dtype=None):
        self.constants.append(Tensor(f"c{len(self.constants)}", np.asarray(array, dtype)))
        return self.constants[-1]

    def operand(self, shape):
        """A constant, an input, a transposed input or an earlier result."""
        earlier = [y for y in self.made if y.shape == tuple(shape)]
        if earlier and self.chance(0.3):
            return self.pick(earlier)
        if len(shape) > 1 and self.chance(0.2):
            order = self.rng.sample(range(len(shape)), len(shape))
            return self.op("Transpose", self.input([shape[axis] for axis in np.argsort(order)]), perm=order)
        return self.input(shape) if self.chance(0.4) else self.constant(self.numbers(shape))

    def broadcast_shape(self, x):
        shape = [size if self.chance(0.6) else 1 for size in x.shape[self.rng.randint(0, x.rank) :]]
        if self.chance(0.15):
            shape = [self.size() if size == 1 else size for size in (1, *x.shape)[x.rank > 3 :]]
        return shape

    def scalar(self, *choices):
        """One number, now and then with axes."""
        return self.constant(np.full([1] * self.pick([0, 0, 0, 1, 2, 3]), self.pick(choices)), np.float32)

    def either_way(self, op, a, b):
        return self.op(op, *((a, b) if self.chance() else (b, a)))

    def op(self, op, *operands, outputs=1, **attrs):
        operands = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in operands]
        names = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
        node = helper.make_node(op, [x.name if x else "" for x in operands], names, **attrs)
        feeds = {x.name: x.array for x in operands if x}
        untyped = [[onnx.ValueInfoProto(name=name) for name in listed] for listed in (feeds, names)]
        if op == "MaxPool":  # onnx.reference misplaces its pads
            widths = [(0, 0)] * 2 + [(width, width) for width in attrs.pop("pads", [0] * 4)[: operands[0].rank - 2]]
            feeds = {operands[0].name: np.pad(operands[0].array, widths, constant_values=-np.inf)}
        judged = helper.make_node(op, node.input, names, **attrs)
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(helper.make_graph([judged], op, *untyped), opsets={"": max(self.opset, 19)})
            arrays = [np.asarray(array) for array in evaluator.run(None, feeds)]
        need(all(0 < array.size <= 2000 and array.ndim < 6 and np.all(abs(array * 1.0) < 300) for array in arrays))
        self.nodes.append(node)
        exact = (op in _EXACT and all(x.exact for x in operands if x)) or arrays[0].dtype.kind != "f"
        results = [Tensor(name, array, exact) for name, array in zip(names, arrays, strict=True)]
        return results if outputs > 1 else results[0]

    def reduce(self, op, x, axes, keepdims=1):
        if self.opset >= 18 or op == "ReduceSum":
            return self.op(op, x, axes, keepdims=keepdims)
        return self.op(op, x, axes=axes, keepdims=keepdims)

    def _model(self):
        symbolic = self.pick([0, 0, 0.5])

        def info(x, shape):
            return helper.make_tensor_value_info(x.name, onnx.TensorProto.FLOAT, shape)

        inputs = [info(x, [f"n{size}" if self.chance(symbolic) else size for size in x.shape]) for x in self.inputs]
        read = {name for node in self.nodes for name in node.input}
        constants = [numpy_helper.from_array(c.array, c.name) for c in self.constants if c.name in read]
        graph = helper.make_graph(
            self.nodes, "drawn", inputs, [info(y, [None] * y.rank) for y in self.outputs], constants
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)


def need(condition):
    if not condition:
        raise Unfit


def step(weight=1):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


@step(8)
def transpose(d, x):
    need(x.rank > 1)
    swapped = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    return d.op("Transpose", x, **d.pick([{}, {"perm": swapped}, {"perm": d.rng.sample(range(x.rank), x.rank)}]))


@step(5)
def product(d, x):
    need(x.rank)
    batch = d.pick([[], [], [], list(x.shape[:-2]), [1] * (x.rank - 1)])
    if d.chance():
        return d.op("MatMul", x, d.operand(d.pick([[x.shape[-1]], [*batch, x.shape[-1], d.size()]])))
    inner = x.shape[-min(x.rank, 2)]
    return d.op("MatMul", d.operand(d.pick([[inner], [*batch, d.size(), inner]])), x)


@step(2)
def gemm(d, x):
    need(x.rank == 2)
    flip_a, flip_b, width = d.pick([0, 1]), d.pick([0, 1]), d.size()
    rows, inner = x.shape[:: -1 if flip_a else 1]
    other = d.operand([width, inner] if flip_b else [inner, width])
    bias = [d.operand(d.pick([[], [width], [rows, 1], [rows, width]]))] * d.chance()
    scales = {"alpha": d.pick([1.0, 1.0, 2.0]), "beta": d.pick([1.0, 1.0, 0.5, 0.0])}
    return d.op("Gemm", x, other, *bias, transA=flip_a, transB=flip_b, **scales)


@step(5)
def binary(d, x):
    return d.either_way(
        d.pick(["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Sum"]), x, d.operand(d.broadcast_shape(x))
    )


@step(4)
def with_a_number(d, x):
    if d.chance(0.3):
        return d.op("Div", x, d.scalar(1, 2, -4)) if d.chance(0.7) or not x.exact else d.op("Div", d.scalar(1, 2), x)
    return d.either_way(d.pick(["Add", "Sub", "Mul", "Mul"]), x, d.scalar(0, 1, 1, 2, -0.5))


@step(2)
def quotient(d, x):
    positive = x if x.array.min() > 0.2 else d.op("Add", d.op("Abs", x), d.scalar(1))
    inverse = d.op("Reciprocal", positive) if d.chance(0.2) else d.op("Div", d.scalar(1, 1, 2), positive)
    return d.either_way("Mul", inverse, d.pick([inverse, x, d.operand(d.broadcast_shape(x))]))


@step(4)
def unary(d, x):
    ops = ["Relu", "Relu", "Neg", "Abs", "Tanh", "Sigmoid", "Softplus", "LeakyRelu", "HardSigmoid", "Elu", "Identity"]
    return d.op(d.pick(ops), x)


@step(2)
def clip(d, x):
    bounds = [d.pick([None, np.float32(d.rng.randint(-4, 4) / 2)]) for _ in range(2)]
    return d.op("Clip", d.op("Relu", x) if d.chance(0.3) else x, *(bounds if None in bounds else sorted(bounds)))


@step(2)
def choice(d, x):
    need(x.exact)
    test = d.op(d.pick(["Less", "Greater", "Equal", "GreaterOrEqual"]), x, d.constant(d.numbers(d.broadcast_shape(x))))
    return d.op(
        "Where", d.op("Not", test) if d.chance() else test, *d.rng.sample([x, d.operand(d.pick([[], x.shape]))], 2)
    )


@step(2)
def casts(d, x):
    need(x.exact)
    for dtype in d.rng.choices(["bool", "int32", "int64", "float64", "float32"], k=d.rng.randint(1, 2)):
        x = d.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        x = d.op("Transpose", x) if x.rank > 1 and d.chance(0.2) else x
    return d.op("Cast", x, to=onnx.TensorProto.FLOAT)


@step(3)
def reduction(d, x):
    op = d.pick(["ReduceSum", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceLogSumExp"])
    return (
        d.op(op, x, keepdims=d.pick([0, 1])) if x.rank and d.chance(0.2) else d.reduce(op, x, d.axes(x), d.pick([0, 1]))
    )


@step(2)
def along_an_axis(d, x):
    op = d.pick(["Softmax", "LogSoftmax", "ArgMax", "ArgMin", "CumSum"])
    if op == "CumSum":
        return d.op(op, x, d.axis(x))
    if op.endswith("max"):
        return d.op(op, x, axis=d.axis(x))
    need(x.exact)
    return d.op("Cast", d.op(op, x, axis=d.axis(x), keepdims=d.pick([0, 1])), to=onnx.TensorProto.FLOAT)


@step(4)
def reshape(d, x):
    need(x.rank)
    cut = d.rng.randint(0, x.rank)
    merged = [*x.shape[:cut], -1]
    shapes = [merged, [0] * cut + [-1], d.rng.sample(x.shape, x.rank), [-1, *x.shape[cut:]], [-1], [1, -1, 1]]
    if d.chance(0.25):
        sizes = [d.op("Unsqueeze", d.op("Gather", d.op("Shape", x), axis), [0]) for axis in d.axes(x)]
        return d.op("Reshape", x, d.op("Concat", *d.rng.sample([*sizes, [-1]], len(sizes) + 1), axis=0))
    return d.op("Flatten", x, axis=cut) if d.chance(0.15) else d.op("Reshape", x, d.pick(shapes))


@step(3)
def axes_of_one(d, x):
    ones = [axis - x.rank * d.chance() for axis, size in enumerate(x.shape) if size == 1]
    return d.op("Squeeze", x, [d.pick(ones)]) if ones and d.chance(0.7) else d.op("Unsqueeze", x, [d.axis(x, 1)])


@step(2)
def repeat(d, x):
    need(x.rank)
    if d.chance():
        return d.op("Tile", x, [d.pick([1, 1, 2]) for _ in x.shape])
    return d.op("Expand", x, np.int64(d.broadcast_shape(x)))


@step(2)
def slices(d, x):
    axes = d.axes(x)
    bounds = [d.pick([(0, 2**63 - 1, 1), (0, 2**63 - 1, 2), (1, 9, 1), (0, -1, 1), (-1, -9, -1)]) for _ in axes]
    starts, ends, steps = map(list, zip(*bounds, strict=True))
    return d.op("Slice", x, starts, ends, axes, steps)


@step(2)
def gather(d, x):
    axis = d.axis(x)
    size = x.shape[axis]
    if d.chance(0.3):
        start, stop, stride = d.pick([(0, size, 1), (0, size, 2), (size - 1, -1, -1), (-size, 0, 1), (-1, size, 1)])
        start = d.op("Sub", d.op("Size", x), x.array.size - start)
        return d.op("Gather", x, d.op("Range", start, stop, stride), axis=axis)
    shape = d.pick([[], [1], [2]])
    return d.op("Gather", x, np.reshape(d.rng.choices(range(-size, size), k=math.prod(shape)), shape), axis=axis)


@step(2)
def split_and_join(d, x):
    axis = d.axis(x)
    size = x.shape[axis]
    if size == 1 or d.chance(0.3):
        return d.op("Concat", *d.rng.sample([x, d.operand(x.shape)], 2), axis=axis)
    if d.chance(0.3):
        return d.op("Concat", *d.op("Split", x, [1, size - 1], axis=axis, outputs=2)[::-1], axis=axis)
    parts = []
    for index in d.rng.sample(range(size), size):
        start, kind = index - size * d.chance(0.3), d.pick(["Gather", "Slice"])
        operands = [[start], [index + 1], [axis]] if kind == "Slice" else [d.pick([start, [start]])]
        part = d.op(kind, x, *operands, **({"axis": axis} if kind == "Gather" else {}))
        parts.append(d.op("Unsqueeze", d.op("Neg", part), [axis]) if part.rank < x.rank else part)
    return d.op("Concat", *parts, axis=axis)


@step(2)
def pad(d, x):
    need(x.rank)
    axes = d.axes(x) if d.opset >= 18 and d.chance(0.3) else None
    pads = [d.pick([0, 0, 1]) for _ in range(2 * len(axes or x.shape))]
    return d.op("Pad", x, pads, d.pick([None, np.float32(1)]), *[axes] * bool(axes), mode=d.pick(["constant", "edge"]))


def _padded_image(d, x):
    need(x.rank in (3, 4))
    pads = [size for _ in range(2) for size in (0, 0, *d.rng.choices([0, 1], k=x.rank - 2))]
    return d.op("Pad", x, pads) if d.chance(0.4) else x


def _window(d, x):
    kernel = [d.rng.randint(1, min(size, 3)) for size in x.shape[2:]]
    pads = [d.rng.randrange(min(*kernel, 2))] * 2 * len(kernel)
    return {"kernel_shape": kernel, "strides": [d.pick([1, 1, 2]) for _ in kernel], **d.pick([{}, {"pads": pads}])}


@step(4)
def convolution(d, x):
    x = _padded_image(d, x)
    window, group = _window(d, x), d.pick([1, 1, x.shape[1]])
    channels = group * d.pick([1, 2, 16 // group])
    kernel = d.constant(d.numbers([channels, x.shape[1] // group, *window["kernel_shape"]]))
    return d.op("Conv", x, kernel, *[d.operand([channels])] * d.chance(), group=group, **window)


@step(3)
def pool(d, x):
    x = _padded_image(d, x)
    op = d.pick(["MaxPool", "AveragePool", "GlobalAveragePool"])
    counting = {"count_include_pad": d.pick([0, 1])} if op == "AveragePool" else {}
    return d.op(op, x) if op.startswith("Global") else d.op(op, x, **_window(d, x), **counting)


@step(2)
def resize(d, x):
    need(x.rank in (2, 4) and min(x.shape[-2:]) > 1)
    scales, mode = [1] * (x.rank - 2) + [d.pick([1, 2, 3]), 2], d.pick(["nearest", "linear", "cubic"])
    axes = [x.rank - 2, x.rank - 1] if d.opset >= 18 and d.chance(0.3) else range(x.rank)
    attrs = {"mode": mode, **({"axes": axes} if isinstance(axes, list) else {})}
    if d.chance():
        return d.op("Resize", x, None, np.float32(scales)[axes], **attrs)
    return d.op("Resize", x, None, None, np.multiply(scales, x.shape)[axes], **attrs)


@step(2)
def batch_normalization(d, x):
    need(x.rank > 1 and d.opset > 13)
    scale, bias, mean, spread = (d.numbers(x.shape[1:2]) for _ in range(4))
    return d.op("BatchNormalization", x, scale, bias, mean, abs(spread) + 1)


@step(3)
def layer_normalization(d, x):
    """In the primitive ops that the optimizer fuses, with and without centring, and often with one of them changed."""

    def usually(usual, other):
        return usual if d.chance(0.9) else other()

    def mean(y):
        kept = usually(1, lambda: 0 if len(set(y.shape)) == 1 else 1)
        chosen = usually(axes, lambda: d.axes(y))
        need(
            all(-y.rank <= axis < y.rank for axis in chosen) and len({axis % y.rank for axis in chosen}) == len(chosen)
        )
        return d.reduce("ReduceMean", y, chosen, kept)

    def alike(y):
        return usually(y, lambda: d.operand(y.shape))

    axes = d.pick([[-1], [-1], [x.rank - 1], d.axes(x)])
    x = d.op("Add", x, d.operand(d.pick([x.shape, d.broadcast_shape(x)]))) if d.chance(0.3) else x
    x = d.op("Sub", *[alike(x), mean(x)][:: usually(1, lambda: -1)]) if d.chance(0.6) else x
    squares = d.op("Pow", x, usually(np.float32(2), lambda: d.scalar(2, 4))) if d.chance(0.8) else d.op("Mul", x, x)
    offset = usually(d.scalar(0.25), lambda: d.op("Exp", d.operand(d.pick([[], x.shape[-1:]]))))
    root = d.op("Sqrt", d.either_way("Add", mean(squares), offset))
    if d.chance(0.8):
        y = d.op("Div", alike(x), root)
    else:
        y = d.either_way("Mul", x, d.op("Reciprocal", root) if d.chance() else d.op("Div", np.float32(1), root))
    for op in ["Mul", "Add"][: d.pick([1, 2, 2])]:
        y = d.either_way(op, y, d.operand(d.pick([y.shape[-1:], y.shape[-1:], d.broadcast_shape(y)])))
    return y


@step(6)
def between_transposes(d, x):
    """As in a file that keeps its channels last."""
    need(x.rank > 1)
    order = d.pick([[0, x.rank - 1, *range(1, x.rank - 1)], d.rng.sample(range(x.rank), x.rank)])
    y = d.op("Transpose", d.operand(x.shape) if d.chance(0.3) else x, perm=order)
    y = d.pick([resize, d.pick(STEPS), d.pick(STEPS)])(d, y)
    need(y.rank == x.rank)
    return d.op("Transpose", y, perm=np.argsort(order).tolist())


@step()
def normalized_sum(d, x):
    need(d.opset >= 18 and x.rank)
    x, axis = d.either_way("Add", x, d.operand(d.pick([x.shape, d.broadcast_shape(x)]))), d.pick([-1, d.axis(x)])
    weights = [d.operand(x.shape[axis:]) for _ in range(d.rng.randint(1, 2))]
    return d.op("LayerNormalization", x, *weights, axis=axis, epsilon=0.25)


@step(2)
def gated(d, x):
    """SiLU and GELU, in the primitive ops that the optimizer fuses."""
    if d.chance():
        return d.either_way("Mul", x, d.op("Sigmoid", d.either_way("Mul", x, d.scalar(1.702)) if d.chance() else x))
    if d.chance():
        curve = d.op("Erf", d.op("Div", *[x, d.scalar(2**0.5, 2**0.5, 2)][:: 1 if d.chance(0.9) else -1]))
    else:
        cubic = d.either_way("Mul", d.op("Pow", x, d.scalar(3, 3, 2)), d.scalar(0.044715))
        curve = d.op("Tanh", d.either_way("Mul", d.either_way("Add", x, cubic), d.scalar((2 / math.pi) ** 0.5)))
    factors = d.rng.sample([x if d.chance(0.9) else d.operand(x.shape), d.scalar(0.5, 0.5, 0.5, 2)], 2)
    gate = d.either_way("Add", curve, d.scalar(1, 1, 1, 2))
    if d.chance():
        return d.either_way("Mul", d.op("Mul", *factors), gate)
    return d.either_way("Mul", d.either_way("Mul", factors[0], gate), factors[1])


@step(2)
def quantized(d, x):
    need(x.exact)
    dtype = d.pick([np.int8, np.uint8])
    axis = {"axis": d.axis(x)} if d.chance(0.2) else {}
    shape = [x.shape[axis["axis"]]] if axis else []
    scale = d.constant(np.full(shape, d.pick([0.125, 0.25, 0.75]), np.float32))
    zero = [d.constant(np.full(shape, d.pick([0, 3, 120]), dtype))] * d.chance(0.9)
    stated = (
        {"output_dtype": helper.np_dtype_to_tensor_dtype(np.dtype(dtype))} if d.opset > 20 and d.chance(0.3) else {}
    )
    return d.op("DequantizeLinear", d.op("QuantizeLinear", x, scale, *zero, **axis, **stated), scale, *zero, **axis)
