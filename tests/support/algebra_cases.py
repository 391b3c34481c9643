"""Single nodes of the ops that are not spatial or recurrent, drawn at random with their inputs."""

import numpy as np
from attrs import Factory, define
from helpers import sample
from onnx import TensorProto, helper

DRAWS = {}


@define
class Case:
    """Float inputs are fed and differentiated. The others are constants, or fed if the shapes are symbolic."""

    op: str
    opset: int
    inputs: list
    attrs: dict = Factory(dict)
    outputs: int = 1
    oldest: int = 11  # the first opset to which it must export

    @property
    def feeds(self):
        return {f"x{index}": np.asarray(array) for index, array in enumerate(self.inputs) if array is not None}

    def model(self):
        names = ["" if array is None else f"x{index}" for index, array in enumerate(self.inputs)]
        results = [f"y{index}" for index in range(self.outputs)]
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.feeds.items()
        ]
        while not names[-1]:
            names.pop()
        op, opset = ("ScatterElements", 11) if self.op == "Scatter" else (self.op, self.opset)  # its later name
        node = helper.make_node(op, names, results, **self.attrs)
        graph = helper.make_graph([node], "case", inputs, list(map(helper.make_empty_tensor_value_info, results)))
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


class Dice:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, low=1, high=3):
        return int(self.rng.integers(low, high + 1))

    def shape(self, low=1, high=3):
        return [self.size() for _ in range(self.size(low, high))]

    def axis(self, rank):
        return self.size(-rank, rank - 1)

    def floats(self, *shape, dtype="float64"):
        return sample(*shape, dtype=dtype, seed=self.size(0, 10**6))

    def ints(self, low, stop, *shape):
        return np.asarray(self.rng.integers(low, stop, shape))

    def maybe(self, value):
        return self.pick(None, value)


def draws(*ops):
    def register(draw):
        DRAWS.update({op: lambda seed, op=op: draw(op, Dice(seed)) for op in ops})
        return draw

    return register


@draws("Attention")
def attention(op, d):
    opset, dtype = d.pick(23, 24, 25), d.pick("float32", "float64")
    batch, groups, queries, keys, width, value_width = d.size(1, 2), d.size(1, 2), d.size(), d.size(), 2, d.size(1, 2)
    heads, cache = groups * d.size(1, 2), d.pick(None, "past", "outside" if opset > 23 else None)
    attrs = {"is_causal": d.size(0, 1), "scale": d.maybe(0.75), "softcap": d.maybe(0.5)}
    attrs["softmax_precision"] = d.maybe(TensorProto.DOUBLE)
    if opset == 25:
        attrs |= {"left_window_size": d.size(-1, 1), "right_window_size": -1 if attrs["is_causal"] else d.size(-1, 1)}
    keys = queries if cache == "past" and queries == 1 else keys
    shapes = [(batch, heads, queries, width), (batch, groups, keys, width), (batch, groups, keys, value_width)]
    if d.pick(True, False):
        shapes = [(n, length, h * w) for n, h, length, w in shapes]
        attrs |= {"q_num_heads": heads, "kv_num_heads": groups}
    past = [d.floats(batch, groups, 2, w, dtype=dtype) if cache == "past" else None for w in (width, value_width)]
    spanned = keys + 2 * (cache == "past") if cache != "outside" else d.size(1, keys)
    mask_shape = [*d.pick([], [heads], [batch, 1], [1, heads]), queries, spanned]
    mask = d.pick(None, d.floats(*mask_shape, dtype=dtype), d.ints(0, 2, *mask_shape) > 0)
    lengths = d.ints(1, spanned + 1, batch) if cache == "outside" else None
    outputs = 1 if cache == "outside" else d.pick(3, 4) if cache else d.pick(1, 4)
    # The masked scores are -inf, and the reference caps the raw ones.
    masked = attrs["is_causal"] or opset == 25 or (mask is not None and mask.dtype == bool)
    attrs["qk_matmul_output_mode"] = d.pick(1 if attrs["softcap"] else 0, 1, 3 if masked else 2, 3)
    inputs = [*(d.floats(*shape, dtype=dtype) for shape in shapes), mask, *past, lengths]
    return Case(op, opset, inputs[: 6 if opset == 23 else 7], attrs, outputs)


@draws("RotaryEmbedding")
def rotary_embedding(op, d):
    batch, heads, length, half = d.size(1, 2), d.size(1, 2), d.size(1, 2), d.size(1, 2)
    spare, positions = d.pick(0, 2), d.maybe(d.ints(0, 3, batch, length))
    width = 2 * half + spare
    shape = d.pick((batch, heads, length, width), (batch, length, heads * width))
    cache = (batch, length, half) if positions is None else (3, half)
    attrs = {"interleaved": d.size(0, 1), "rotary_embedding_dim": spare and 2 * half}
    attrs["num_heads"] = heads if len(shape) == 3 else None
    return Case(op, 23, [*(d.floats(*each, dtype="float32") for each in (shape, cache, cache)), positions], attrs)


@draws("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
def loss(op, d):
    batch, *rest = d.shape()
    labels, ignored = d.ints(0, 3, batch, *rest).astype(d.pick("int32", "int64")), d.pick(None, 1, -100)
    labels.flat[0] = 2
    labels = labels if ignored is None else np.where(labels == 1, ignored, labels).astype(labels.dtype)
    attrs = {"ignore_index": ignored, "reduction": d.pick("none", "sum", "mean")}
    inputs = [d.floats(batch, 3, *rest), labels, d.maybe(d.floats(3) + 2)]
    return Case(op, d.pick(13, 22), inputs, attrs, d.size(1, 1 + op.startswith("Softmax")))


@draws("LayerNormalization", "RMSNormalization")
def trailing_normalization(op, d):
    shape = [*d.shape(0, 2), 3]
    axis, is_layer = d.axis(len(shape)), op == "LayerNormalization"
    weights = d.pick(shape[axis:], [3], [1], shape)
    inputs = [d.floats(*each, dtype="float32") for each in (shape, weights, weights)[: d.size(2, 2 + is_layer)]]
    return Case(op, 17 if is_layer else 23, inputs, {"axis": axis, "epsilon": 0.1}, d.pick(1, 1 + 2 * is_layer))


@draws("InstanceNormalization", "GroupNormalization")
def channel_normalization(op, d):
    groups = d.size(1, 2) if op == "GroupNormalization" else None
    channels = (groups or 1) * d.size(1, 2)
    shapes = (d.size(1, 2), channels, *d.shape(1, 2)), [channels], [channels]
    inputs = [d.floats(*shape, dtype="float32") for shape in shapes]
    return Case(op, d.pick(21, 22), inputs, {"num_groups": groups, "epsilon": 0.1})


@draws("MeanVarianceNormalization")
def mean_variance_normalization(op, d):
    opset, axes = d.pick(9, 13, 29), d.pick(None, [3], [1, 3], [0, 1, 2, 3])
    x = d.floats(d.size(1, 2), 2, d.size(1, 2), 4, dtype="float32") * 4
    return Case(op, opset, [x], {"axes": axes, "epsilon": 0.5 if opset == 29 else None})


@draws("LpNormalization")
def lp_normalization(op, d):
    shape = d.shape()
    return Case(op, d.pick(11, 22), [d.floats(*shape)], {"axis": d.axis(len(shape)), "p": d.size(1, 2)})


@draws("Einsum")
def einsum(op, d):
    sizes, elided = {letter: d.size() for letter in "aBcd"}, d.maybe(d.shape(0, 2))
    terms = ["".join(d.pick(*sizes) for _ in range(d.size(elided is None, 3))) for _ in range(d.size())]
    shapes = []
    for position, term in enumerate(terms):
        own = {letter: d.pick(size, size, 1) for letter, size in sizes.items()}
        shapes.append([own[letter] for letter in term])
        if elided is not None:
            cut = d.size(0, len(term))
            terms[position] = f"{term[:cut]}...{term[cut:]}"
            shapes[-1][cut:cut] = [d.pick(size, 1) for size in elided]
    equation = ", ".join(terms)
    output = [letter for letter in sizes if letter in equation and d.pick(True, False)] + ["..."] * (elided is not None)
    # onnxruntime refuses capitals without an explicit output.
    equation = d.pick(equation.lower(), f"{equation}->{''.join(d.rng.permutation(output))}")
    return Case(op, d.pick(12, 28), [d.floats(*shape) for shape in shapes], {"equation": equation})


@draws("ScatterElements", "Scatter")
def scatter_elements(op, d):
    shape = d.shape()
    axis = d.axis(len(shape))
    reduction = None if op == "Scatter" else d.pick("none", "add", "mul", "max", "min", "mean")
    indices = d.ints(0 if op == "Scatter" else -shape[axis], shape[axis], *(d.size(1, size) for size in shape))
    if reduction in ("none", None):
        indices = indices.take([0], axis)
    elif d.pick(True, False):
        indices = np.concatenate([indices, indices], axis)
    inputs = [d.floats(*shape), indices, d.floats(*indices.shape)]
    opset = 10 if op == "Scatter" else 29 if reduction == "mean" else 18
    return Case(op, opset, inputs, {"axis": axis, "reduction": reduction}, oldest=11 if op == "Scatter" else 18)


@draws("ScatterND")
def scatter_tuples(op, d):
    shape, reduction = d.shape(), d.pick("none", "add", "mul", "max", "min", "mean")
    indexed, outer = d.size(1, len(shape)), d.pick([], [1]) if reduction == "none" else d.shape(0, 2)
    indices = np.stack([d.ints(-size, size, *outer) for size in shape[:indexed]], -1)
    opset = 29 if reduction == "mean" else d.pick(18, 29)
    indices = indices.astype(d.pick("int32", "int64")) if opset == 29 else indices
    inputs = [d.floats(*shape), indices, d.floats(*outer, *shape[indexed:])]
    return Case(op, opset, inputs, {"reduction": reduction}, oldest=18)


@draws("GatherND")
def gather_tuples(op, d):
    return Case(op, 29, [d.floats(2, 3), d.ints(-2, 2, d.size(), d.size(1, 2)).astype("int32")])


@draws("TensorScatter")
def tensor_scatter(op, d):
    shape, mode = d.shape(2, 4), d.pick("linear", "circular")
    axis = d.size(1, len(shape) - 1) - d.pick(0, len(shape))
    written = list(shape)
    written[axis] = d.size(1, shape[axis])
    starts = d.ints(0, 7 if mode == "circular" else shape[axis] - written[axis] + 1, shape[0])
    return Case(op, 24, [d.floats(*shape), d.floats(*written), d.maybe(starts)], {"axis": axis, "mode": mode})


@draws("TopK")
def top_k(op, d):
    shape, opset = d.shape(), d.pick(9, 10, 24)
    axis = d.axis(len(shape))
    x, count = d.floats(*shape, dtype="float32"), d.size(1, shape[axis])
    if opset == 9:
        return Case(op, opset, [x], {"axis": axis, "k": count}, 2)
    largest = d.size(0, 1) if opset > 10 else None
    return Case(op, opset, [x, np.array([count])], {"axis": axis, "largest": largest}, 2, 11 if largest == 0 else 10)


@draws("Compress")
def compress(op, d):
    x = d.floats(*d.shape())
    axis = d.maybe(d.axis(x.ndim))
    condition = d.ints(0, 3, d.size(1, x.size if axis is None else x.shape[axis])) > 0
    return Case(op, d.pick(11, 28), [x, condition], {"axis": axis})


@draws("Unique")
def unique(op, d):
    x = d.floats(*d.shape())
    return Case(op, 11, [x], {"axis": d.maybe(d.axis(x.ndim)), "sorted": 1})


@draws("ReverseSequence")
def reverse_sequence(op, d):
    shape, time = d.shape(2, 3), d.size(0, 1)
    lengths = d.ints(1, shape[time] + 1, shape[1 - time])
    return Case(op, 10, [d.floats(*shape), lengths], {"time_axis": time, "batch_axis": 1 - time})


@draws("OneHot")
def one_hot(op, d):
    opset, shape = d.pick(9, 11), d.shape(1, 2)
    inputs = [d.ints(0 if opset == 9 else -3, 3, *shape), np.array(3), d.floats(2, dtype="float32")]
    return Case(op, opset, inputs, {"axis": d.size(-1 if opset == 9 else -len(shape) - 1, len(shape))}, oldest=10)


@draws("Range")
def range_(op, d):
    start, delta = d.floats(), d.pick(0.7, -0.4)
    return Case(op, 11, [start, start + delta * (d.size(0, 4) - 0.5), np.array(delta)])


@draws("CumProd")
def cumulative_product(op, d):
    x = d.floats(*d.shape(0, 1), 4)
    x[d.ints(0, 3, *x.shape) == 0] = 0
    attrs = {"exclusive": d.size(0, 1), "reverse": d.size(0, 1)}
    return Case(op, 26, [x, np.array(d.axis(x.ndim))], attrs, oldest=26)


@draws("LogCumSumExp")
def log_cumulative_sum_exp(op, d):
    shape = [*d.shape(0, 1), d.size(2, 5)]
    return Case(op, 29, [d.floats(*shape) * 5], {"axis": d.pick(-1, d.axis(len(shape)))})


@draws("Expm1", "Log1p")
def near_zero(op, d):
    return Case(op, 29, [d.floats(*d.shape(0, 2)) + d.pick(0, 1)])


@draws("SwiGLU", "GeGLU")
def gated(op, d):
    shape = d.shape()
    attrs = {"alpha": d.maybe(1.5)} if op == "SwiGLU" else {"approximate": d.pick("none", "tanh")}
    return Case(op, 29, [d.floats(*shape, dtype="float32") for _ in range(2)], attrs)


@draws("GroupedMatMul")
def grouped_matmul(op, d):
    rows, inner, columns, groups, turned = d.size(), d.size(), d.size(), d.size(), d.size(0, 1)
    weights = d.floats(groups, *((columns, inner) if turned else (inner, columns)))
    inputs = [d.floats(rows, inner), weights, d.ints(0, groups, rows, d.size()), d.maybe(d.floats(groups, columns))]
    return Case(op, 29, inputs, {"transB": turned})


@draws("Gemm")
def gemm(op, d):
    a, columns = d.floats(*d.shape()), d.size()
    attrs = {"transA": d.size(0, 1), "transB": d.size(0, 1), "alpha": d.maybe(0.5), "beta": d.pick(None, 0.0, 2.0)}
    b = d.floats(a.shape[-2 if attrs["transA"] and a.ndim > 1 else -1], columns)
    return Case(op, 29, [a, b.T.copy() if attrs["transB"] else b, d.maybe(d.floats(d.pick(1, columns)))], attrs)


@draws("Det")
def determinant(op, d):
    size = d.size(1, 4)
    x = d.floats(*d.shape(0, 1), size, size, dtype="float32")
    x[..., : d.size(0, 2), :] = x[..., -1:, :]  # equal rows make it singular
    return Case(op, d.pick(11, 22), [x])


@draws("DFT")
def transform(op, d):
    opset, inverse, onesided, shape = d.pick(17, 20), d.size(0, 1), d.size(0, 1), d.shape(2, 3)
    axis = d.size(opset == 17, len(shape) - 1)
    shape[axis] = d.size(2, 5)
    length = 2 * shape[axis] - d.size(1, 2) if inverse and onesided else d.size(1, 6)
    x = d.floats(*shape, 1 + inverse if onesided else d.size(1, 2))
    axis, attrs = axis - d.pick(0, x.ndim), {"inverse": inverse, "onesided": onesided}
    if opset == 17:
        return Case(op, 17, [x, d.maybe(np.array(length))], attrs | {"axis": axis}, oldest=20)
    late = None if axis % x.ndim == x.ndim - 2 and d.pick(True, False) else np.array(axis)
    return Case(op, 20, [x, d.maybe(np.array(length)), late], attrs, oldest=17 if late is None else 20)


@draws("STFT")
def short_time_transform(op, d):
    parts, length = d.size(1, 2), d.size(2, 4)
    window, given = d.pick((d.floats(length), None), (None, np.array(length)), (d.floats(length), np.array(length)))
    inputs = [d.floats(d.size(1, 2), d.size(4, 7), parts), np.array(d.size()), window, given]
    return Case(op, 17, inputs, {"onesided": d.size(0, 2 - parts)}, oldest=17)


@draws("DequantizeLinear")
def dequantize(op, d):
    shape = d.shape()
    axis, block = d.axis(len(shape)), d.pick(0, 0, 2)
    blocked = list(shape)
    blocked[axis] = (shape[axis] + 1) // 2
    scale = d.floats(*(blocked if block else d.pick([], [shape[axis]])), dtype="float32") + 2
    block = block if scale.size > 1 else 0
    scale = scale.reshape(()) if scale.size == 1 else scale
    x, zero_point = (d.ints(0, 5, *each).astype("uint8") for each in (shape, scale.shape))
    return Case(op, 21, [x, scale, d.maybe(zero_point)], {"axis": axis, "block_size": block}, oldest=21)


@draws("DynamicQuantizeLinear")
def dynamic_quantize(op, d):
    return Case(op, 11, [(d.floats(*d.shape(), dtype="float32") + d.pick(0, 2, -2)) * 4], outputs=3)
