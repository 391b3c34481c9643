"""Random nodes of the ops that are no windows. Most are valid, and `mutated` bends one at random.

A maker takes a `Draw`, and gives (inputs, attributes) or (inputs, attributes, number of outputs). It may offer
attributes that the opset lacks, which are dropped. Among the inputs a tuple is the shape of a float32 input.
"""

import math

import numpy as np

from verify._schemas import find_schema

MAKERS = {}
LAST_OPSET = 28  # that onnxruntime loads


class Draw:
    def __init__(self, random, op):
        self.random, self.op = random, op
        opsets = [opset for opset in range(7, LAST_OPSET + 1) if find_schema(op, opset)]
        version = self.pick(*sorted({find_schema(op, opset).version for opset in opsets}))
        self.opset = self.pick(*(opset for opset in opsets if find_schema(op, opset).version == version))
        self.schema = find_schema(op, self.opset)

    def pick(self, *choices):
        return self.random.choice(choices)

    def int(self, low, high):
        return self.random.randint(low, high)

    def shape(self, least=0, most=4, empty=True):
        return tuple(self.pick(*[0] * empty, *[1, 2, 3, 4] * 4) for _ in range(self.int(least, most)))

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def axes(self, rank, least=1):
        return [axis - self.pick(0, rank) for axis in self.random.sample(range(rank), self.int(least, rank))]

    def stretching(self, shape):
        return tuple(self.pick(size, size, 1) for size in shape[self.int(0, len(shape)) :])

    def indices(self, shape, size, low=None):
        numbers = [self.int(-size if low is None else low, size - 1) for _ in range(math.prod(shape))]
        return np.array(numbers, "int64").reshape(shape)

    def with_lists(self, data, attrs=None, **lists):
        """Lists as attributes, or as inputs, whichever the opset has."""
        if lists.keys() & self.schema.attributes.keys():
            return [data], {**(attrs or {}), **lists}
        return [data, *(None if x is None else ints(x) for x in lists.values())], attrs or {}


def ints(values):
    return np.array(values, "int64")


def floats(values):
    return np.array(values, "float32")


def draw_node(random, op):
    """(opset, input arrays, attributes, number of outputs)"""
    d = Draw(random, op)
    inputs, attrs, outputs = (*MAKERS[op](d), 1)[:3]
    inputs = [np.ones(x, "float32") if isinstance(x, tuple) else x for x in inputs]
    while inputs and inputs[-1] is None:
        inputs.pop()
    attrs = {name: value for name, value in attrs.items() if name in d.schema.attributes and value is not None}
    return d.opset, *(mutated(d, inputs, attrs) if d.int(0, 2) == 0 else (inputs, attrs)), outputs


def mutated(d, inputs, attrs):
    places = [index for index, x in enumerate(inputs) if x is not None]
    place = d.pick(*places, *(name for name, value in attrs.items() if isinstance(value, int | list)))
    old = np.array(attrs[place]) if place in attrs else inputs[place]
    if place in attrs and old.dtype.kind != "i":
        return inputs, attrs
    if 0 < old.size < 9 and d.int(0, 1):
        new = old.copy()
        new.flat[d.int(0, old.size - 1)] = d.int(-5, 5)
    else:
        shape = list(old.shape)
        spot = d.int(0, len(shape))
        shape[spot : spot + d.int(0, 1)] = d.shape(0, 1)
        new = np.resize(old, shape)
    if place in attrs:
        return inputs, {**attrs, place: new.ravel().tolist() if old.ndim else int(np.resize(new, ()))}
    return [new if index == place else x for index, x in enumerate(inputs)], attrs


def maker(*ops):
    return lambda make: MAKERS.update(dict.fromkeys(ops, make))


@maker("Add", "Pow", "Greater", "Sum", "Max", "Mod", "Where")
def _(d):
    shape = d.shape()
    condition = [np.ones(d.stretching(shape), bool)] * (d.op == "Where")
    return [*condition, d.stretching(shape), d.stretching(shape)], {"fmod": d.pick(0, 1, 1)}


@maker("PRelu", "LayerNormalization", "RMSNormalization")
def _(d):
    x = d.shape(1, empty=False)
    return [x, d.stretching(x)], {"axis": d.axis(len(x))}, d.int(1, len(d.schema.outputs))


@maker("Clip", "Dropout")
def _(d):
    last = np.array(False) if d.op == "Dropout" else floats(1)
    return [d.shape(), floats(0.5), last][: len(d.schema.inputs)], {}


@maker("Reshape")
def _(d):
    x = d.shape()
    cut = d.int(0, len(x))
    sizes = [d.pick(size, 0) for size in x[:cut]] + d.pick([-1], [math.prod(x[cut:])], [1, -1], list(x[cut:][::-1]))
    return [x, ints(sizes)], {"allowzero": d.pick(0, 0, 1)}


@maker("Transpose")
def _(d):
    x = d.shape(1)
    return [x], {"perm": d.pick(None, d.random.sample(range(len(x)), len(x)))}


@maker("Flatten", "Softmax", "Hardmax", "ArgMax", "LpNormalization", "Unique")
def _(d):
    x = d.shape(1, empty=d.op != "Unique")
    attrs = {"axis": d.pick(None, d.axis(len(x))), "keepdims": d.int(0, 1), "p": d.int(1, 2)}
    return [x], attrs, len(d.schema.outputs)


@maker("Squeeze")
def _(d):
    x = d.shape(1)
    axes = d.pick(None, d.axes(len(x), 0))
    return d.with_lists(tuple(1 if {i, i - len(x)} & set(axes or ()) else n for i, n in enumerate(x)), axes=axes)


@maker("Unsqueeze")
def _(d):
    axes = d.axes(rank := d.int(1, 5))
    return d.with_lists(d.shape(rank - len(axes), rank - len(axes)), axes=axes)


@maker("ReduceSum", "ReduceMax", "ReduceMean", "ReduceL2", "ReduceProd")
def _(d):
    x = d.shape()
    attrs = {"keepdims": d.int(0, 1), "noop_with_empty_axes": d.int(0, 1)}
    return d.with_lists(x, attrs, axes=d.pick(None, d.axes(len(x), 0), d.axes(len(x), 0)))


@maker("DepthToSpace", "SpaceToDepth")
def _(d):
    block, (n, c, h, w) = d.int(1, 3), d.shape(4)
    x = (n, c * block**2, h, w) if d.op == "DepthToSpace" else (n, c, h * block, w * block)
    return [x], {"blocksize": block, "mode": d.pick("DCR", "CRD")}


@maker("Expand", "Tile", "ConstantOfShape")
def _(d):
    shape = d.shape()
    data = {"Expand": [d.stretching(shape)], "Tile": [d.shape(len(shape), len(shape))], "ConstantOfShape": []}
    return [*data[d.op], ints(d.stretching(shape) if d.op == "Expand" else shape)], {}


@maker("Range")
def _(d):
    make, unit = d.pick((ints, 1), (floats, 0.1))
    return [make(d.int(-9, 9) * unit) for _ in range(3)], {}


@maker("OneHot")
def _(d):
    shape, depth = d.shape(1, 3), d.int(1, 4)
    return [d.indices(shape, depth, 0), ints(depth), (2,)], {"axis": d.axis(len(shape) + 1)}


@maker("Concat")
def _(d):
    x = d.shape(1)
    axis = d.axis(len(x))
    parts = [(*x[: axis % len(x)], d.int(0, 3), *x[axis % len(x) + 1 :]) for _ in range(d.int(1, 3))]
    return parts, {"axis": axis}


@maker("Split")
def _(d):
    x, sizes = list(d.shape(1)), d.shape(1)
    axis, split = d.axis(len(x)), d.pick(None, list(sizes))
    x[axis] = d.pick(sum(sizes), sum(sizes) if split else sizes[0] * len(sizes))
    attrs = {"axis": axis, "num_outputs": None if split else len(sizes)}
    return *d.with_lists(tuple(x), attrs, split=split), len(sizes)


@maker("Slice")
def _(d):
    x = d.shape(1)
    axes = d.axes(len(x))
    starts, ends = ([d.pick(d.int(-5, 5), d.int(-5, 5), 0, 2**63 - 1, -(2**63)) for _ in axes] for _ in range(2))
    steps = d.pick(None, [d.pick(1, 2, 3, -1, -2) for _ in axes])
    return d.with_lists(x, starts=starts, ends=ends, axes=d.pick(None, axes), steps=steps)


@maker("Gather", "Compress")
def _(d):
    x = d.shape(1, empty=False)
    axis = d.axis(len(x))
    picks = d.indices(d.shape(0, 2), x[axis]) if d.op == "Gather" else d.indices([x[axis]], 2, 0).astype(bool)
    return [x, picks], {"axis": axis}


@maker("GatherElements", "ScatterElements", "Scatter")
def _(d):
    x = d.shape(1, 3, empty=False)
    axis, shape = d.axis(len(x)), tuple(d.int(1, size) for size in x)
    attrs = {"axis": axis, "reduction": d.pick("none", "add", "max")}
    return [x, d.indices(shape, x[axis]), shape][: len(d.schema.inputs)], attrs


@maker("GatherND", "ScatterND")
def _(d):
    x = d.shape(1, empty=False)
    batch = d.int(0, len(x) - 1) if "batch_dims" in d.schema.attributes else 0
    length, leading = d.int(1, len(x) - batch), x[:batch] + d.shape(0, 2, empty=False)
    indices = np.stack([d.indices(leading, size) for size in x[batch : batch + length]], -1)
    attrs = {"batch_dims": batch, "reduction": d.pick("none", "mul")}
    return [x, indices, leading + x[length:]][: len(d.schema.inputs)], attrs


@maker("TopK", "CumSum", "Trilu")
def _(d):
    x = d.shape(1, empty=False)
    axis = d.axis(len(x))
    k = d.int(1, x[axis])
    second = ints([k] if d.op == "TopK" else axis)
    return [x, second][: len(d.schema.inputs)], {"axis": axis, "k": k, "reverse": 1}, len(d.schema.outputs)


@maker("MatMul")
def _(d):
    batch, (m, k, n) = d.shape(0, 2), d.shape(3, 3)
    return [d.pick((k,), (*d.stretching(batch), m, k)), d.pick((k,), (*d.stretching(batch), k, n))], {}


@maker("Gemm")
def _(d):
    (m, k, n), a, b = d.shape(3, 3), d.int(0, 1), d.int(0, 1)
    return [(k, m) if a else (m, k), (n, k) if b else (k, n), d.stretching((m, n))], {"transA": a, "transB": b}


@maker("Einsum")
def _(d):
    sizes, batch = dict(zip("ijkL", d.shape(4, empty=False), strict=True)), d.shape(0, 2, empty=False)
    dots = d.pick("", "...")
    terms = ["".join(d.random.choices("ijkL", k=d.int(1, 3))) for _ in range(d.int(1, 3))]
    letters = sorted(set("".join(terms)))
    output = d.pick("", "->" + dots + "".join(d.random.sample(letters, d.int(0, len(letters)))))
    shapes = [(*(batch if dots else ()), *(sizes[letter] for letter in term)) for term in terms]
    return shapes, {"equation": ", ".join(dots + term for term in terms) + output}


@maker("BatchNormalization", "InstanceNormalization", "GroupNormalization")
def _(d):
    x = d.shape(2, 5, empty=False)
    return [x, *[x[1:2]] * (len(d.schema.inputs) - 1)], {"num_groups": d.pick(1, 2, x[1])}


@maker("LRN")
def _(d):
    return [d.shape(4, empty=False)], {"size": d.pick(1, 2, 3, 5)}


@maker("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def _(d):
    x = d.shape(2, empty=False)
    attrs = {"reduction": d.pick("none", "sum", "mean"), "ignore_index": d.pick(None, -1)}
    return [x, d.indices((x[0], *x[2:]), x[1], 0), d.pick(None, x[1:2])], attrs, d.int(1, len(d.schema.outputs))


@maker("RNN", "GRU", "LSTM")
def _(d):
    steps, batch, features, hidden = d.shape(4, empty=False)
    ways, rows = d.int(1, 2), hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[d.op]
    lengths, state = d.indices([batch], steps + 1, 0).astype("int32"), (ways, batch, hidden)
    optional = [d.pick(None, x) for x in [(ways, 2 * rows), lengths, state, state, (ways, 3 * hidden)]]
    inputs = [(steps, batch, features), (ways, rows, features), (ways, rows, hidden), *optional]
    attrs = {"hidden_size": hidden, "direction": "bidirectional" if ways == 2 else d.pick("forward", "reverse")}
    return inputs[: len(d.schema.inputs)], attrs, d.int(1, len(d.schema.outputs))


@maker("Resize", "Upsample")
def _(d):
    x = d.shape(1, 5, empty=False)
    axes = d.pick(None, d.axes(len(x))) if d.opset >= 18 else None
    scales = [d.pick(1.0, 1.0, 1.0, 2.0, 1.5, 0.5, 1.7, 5 / 3) for _ in axes or x]
    sizes = [math.ceil(x[axis] * scale) for axis, scale in zip(axes or range(len(x)), scales, strict=True)]
    attrs = {"mode": d.pick("nearest", "nearest", "linear", "cubic"), "axes": axes, "antialias": d.pick(0, 0, 1)}
    if d.opset < 11:
        return [x, floats(scales)][: len(d.schema.inputs)], {**attrs, "scales": scales}
    absent = floats([]) if d.opset < 13 else None
    if d.int(0, 1):
        return [x, absent, floats(scales)], attrs
    return [x, absent, absent, ints(sizes)], {**attrs, "keep_aspect_ratio_policy": d.pick(None, "not_larger")}


@maker("NonMaxSuppression")
def _(d):
    batch, classes, count = d.shape(3, 3, empty=False)
    return [(batch, count, 4), (batch, classes, count)], {"center_point_box": d.int(0, 1)}


@maker("TensorScatter")
def _(d):
    batch, length, width = d.shape(3, 3, empty=False)
    room = d.int(0, 3)
    inputs = [(batch, length + room, width), (batch, length, width), d.pick(None, d.indices([batch], room + 1, 0))]
    return inputs, {"mode": d.pick("linear", "circular"), "axis": d.pick(None, 1)}


@maker("GridSample")
def _(d):
    x = d.shape(3, 5, empty=False)
    grid = (x[0], *d.shape(len(x) - 2, len(x) - 2, empty=False), len(x) - 2)
    return [x, grid], {"mode": d.pick(None, "nearest", "cubic", "bicubic")}


@maker("Attention")
def _(d):
    (batch, groups, queries, keys), (size, width, past) = d.shape(4, empty=False), d.shape(3, 3, empty=False)
    heads, past = groups * d.int(1, 2), d.pick(0, past)
    qkv = [(batch, heads, queries, size), (batch, groups, keys, size), (batch, groups, keys, width)]
    cache = [(batch, groups, past, size), (batch, groups, past, width)] if past else []
    mask = d.pick(None, (*d.stretching((batch, heads)), d.pick(queries, queries, 1), keys + past))
    if d.int(0, 1):
        return [*qkv, mask, *cache], {}, d.pick(3, 4) if past else 1
    packed = [(n, length, count * each) for n, count, length, each in qkv]
    return [*packed, mask, *cache], {"q_num_heads": heads, "kv_num_heads": groups}, d.pick(3, 4) if past else 1
