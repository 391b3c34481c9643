"""Every rule against finite differences: first and second derivatives, fixed and symbolic shapes."""

import re

import numpy as np
import pytest
from helpers import ROOT, check_derivatives, declare, sample

from builder import Builder
from builder._ops.contrib.registry import CONTRIB_OPS
from builder._ops.decompositions import DECOMPOSITIONS
from builder._ops.gradients import INPUT_RULES, JOINT_RULES

CASES = {}


def case(name, build, *shapes, dtype="float64", opset=21, exports=(13,)):
    assert name not in CASES
    CASES[name] = build, shapes, dtype, opset, exports


def unary(op, shift=0.0, scale=1.0, dtype="float32", opset=21, **attrs):
    name = f"{op}{attrs or ''}"
    case(name, lambda b, x: getattr(b.op, op)(x * scale + shift, **attrs), (2, 3), dtype=dtype, opset=opset)


def later(b, numbers):
    """Settings that are known only at run time, by way of a state."""
    return b.state(f"setting{len(b.values)}", np.array(numbers, np.int64))


for op in ["Identity", "Neg", "Abs", "Exp", "Sin", "Cos", "Tanh", "Sigmoid", "Relu", "Floor", "Ceil", "Sign"]:
    unary(op, dtype="float64")
for op in ["Sqrt", "Log", "Reciprocal"]:
    unary(op, shift=2, dtype="float64")
for op in ["Erf", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Atanh", "Softplus", "Softsign"]:
    unary(op, scale=0.8)
for op in ["Elu", "Selu", "Celu", "LeakyRelu", "Gelu", "Mish", "HardSigmoid", "HardSwish"]:
    unary(op, scale=5)
for op in ["Elu", "Celu", "LeakyRelu", "ThresholdedRelu", "Selu", "HardSigmoid"]:
    unary(op, scale=3, alpha=0.3)
case("celu_in_float64", lambda b, x: b.op.Celu(x * 3, alpha=2.0), (2, 3), opset=28, exports=[])
unary("Acosh", shift=2.5)
unary("Gelu", approximate="tanh")
unary("Shrink", bias=0.1, lambd=0.25)
unary("Swish", opset=24, alpha=1.5)

for shapes in [((2, 3), (2, 3)), ((2, 3), (3,)), ((2, 1), (1, 3)), ((), (2, 2)), ((2, 1, 3), (4, 1)), ((1,), (1,))]:
    case(f"add{shapes}", lambda b, x, y: x + y, *shapes)
    case(f"sub{shapes}", lambda b, x, y: x - y, *shapes)
    case(f"mul{shapes}", lambda b, x, y: x * y, *shapes)
    case(f"div{shapes}", lambda b, x, y: x / (y + 2), *shapes)
    case(f"pow{shapes}", lambda b, x, y: (x + 2) ** y, *shapes)
    case(f"mod{shapes}", lambda b, x, y: (9 * x) % (y + 2), *shapes)
    case(f"max{shapes}", lambda b, x, y: b.op.Max(x, y, 0.1) + b.op.Min(x, y), *shapes)
    case(f"sum{shapes}", lambda b, x, y: b.op.Sum(x, y, x), *shapes)
    case(f"where{shapes}", lambda b, x, y: b.where(x > y, x * x, y), *shapes)
case("mean_of_operands", lambda b, x, y: b.op.Mean(x, y, x), (2, 3), (3,), dtype="float32")
case("powers", lambda b, x: x**2 + x**3 + x**1 + x**0 + 2**x + b.op.Pow(x, 2), (4,))
case("prelu", lambda b, x, s: b.op.PRelu(x, s), (2, 3), (3,), dtype="float32")
case("clip", lambda b, x, low, high: b.op.Clip(x, low / 4 - 0.4, high / 4 + 0.3), (9,), (), ())
case("clip_crossed", lambda b, x, low, high: b.op.Clip(x, low / 4 + 0.3, high / 4 - 0.4), (9,), (), ())
case("clip_one_side", lambda b, x, high: b.op.Clip(x, None, high) + x.clip(0.1), (9,), ())
case("cast", lambda b, x, y: b.op.CastLike(x, y.astype("float64")).sin(), (3,), (2,), dtype="float32")

for axis in [None, 0, -1, (0, 2)]:
    for keep in [False, True]:
        for name in ["sum", "mean", "max", "min", "prod", "var"]:
            case(f"{name}({axis},{keep})", lambda b, x, n=name, a=axis, k=keep: getattr(x, n)(a, keepdims=k), (2, 3, 2))
for name in ["Sum", "Mean", "Max", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]:
    op = f"Reduce{name}"
    shift = 2 * (name == "LogSum")
    for keep in [0, 1]:

        def reduce(b, x, axes, op=op, shift=shift, keep=keep, **attrs):
            return getattr(b.op, op)(x + shift, axes, keepdims=keep, **attrs)

        case(f"{op}({keep})", lambda b, x, f=reduce: f(b, x, [-1, 0]), (2, 3, 2))
        case(f"{op}({keep}) of all", lambda b, x, f=reduce: f(b, x, None), (2, 3))
        case(f"{op}({keep}) of none", lambda b, x, f=reduce: f(b, x, None, noop_with_empty_axes=1), (2, 3))
        case(f"{op}({keep}) late", lambda b, x, f=reduce: f(b, x, later(b, [-2])), (2, 3, 2), exports=[18])
    case(f"{op}-11", lambda b, x, op=op, s=shift: b.emit(op, [x + s], {"axes": [1]})[0], (2, 3), opset=11)
case("prod_with_zeros", lambda b, x: (x - b.constant(sample(3, 3) * np.tri(3, k=-1))).prod(1), (3, 3))
case("cumsum", lambda b, x: x.cumsum(1) + b.op.CumSum(x, 0, exclusive=1, reverse=1), (2, 3))
case("global_pools", lambda b, x: b.op.GlobalAveragePool(x) + b.op.GlobalMaxPool(x), (2, 2, 3, 2), dtype="float32")

for axis in [0, 1, -1]:
    case(f"softmax({axis})", lambda b, x, a=axis: x.softmax(a) + x.log_softmax(a), (2, 3, 2))
    case(f"softmax-11({axis})", lambda b, x, a=axis: b.op.Softmax(x, axis=a), (2, 3, 2), opset=11)

for shapes in [
    ((2, 3), (3, 4)),
    ((3,), (3,)),
    ((3,), (2, 3, 2)),
    ((2, 2, 3), (3,)),
    ((2, 2, 3), (3, 2)),
    ((2, 3), (2, 3, 2)),
    ((2, 1, 2, 3), (3, 3, 1)),
]:
    case(f"matmul{shapes}", lambda b, x, y: x @ y, *shapes)
for ta, tb, bias in [(0, 0, (4,)), (0, 1, (2, 1)), (1, 0, ()), (1, 1, (2, 4))]:
    attrs = {"transA": ta, "transB": tb, "alpha": 0.5, "beta": 2.0}
    shapes = (2, 3)[:: 1 - 2 * ta], (3, 4)[:: 1 - 2 * tb], bias
    case(f"gemm({ta},{tb})", lambda b, *xs, attrs=attrs: b.op.Gemm(*xs, **attrs), *shapes)

case("reshape", lambda b, x: x.reshape(x.shape[1], -1).flatten(0).squeeze(0).unsqueeze([0, 2]), (2, 3, 2))
case("reshape_late", lambda b, x: b.op.Reshape(x, later(b, [3, -1])), (2, 3))
case("transpose", lambda b, x: x.transpose(1, 2, 0).T, (2, 3, 4))
case("expand", lambda b, x: b.op.Expand(x, [2, 1, 3]), (2, 1))
case("expand_late", lambda b, x: b.op.Expand(x, later(b, [2, 1, 3])), (2, 1))
case("concat", lambda b, x, y: b.op.Concat(x, y, x, axis=-1), (2, 3), (2, 1))
case("split", lambda b, x: b.op.Split(x, [1, 2, 1], axis=1)[1], (2, 4))
case("split_uneven", lambda b, x: b.op.Concat(*b.op.Split(x, num_outputs=3)[::-1], axis=0), (5, 2))
case("split-11", lambda b, x: b.op.Split(x, split=[1, 3], axis=1)[1], (2, 4), opset=11)
case("tile", lambda b, x: b.op.Tile(x, [2, 3]), (2, 3))
case("tile_late", lambda b, x: b.op.Tile(x, later(b, [2, 3])), (2, 3))
case("trilu", lambda b, x: b.op.Trilu(x, 1) + b.op.Trilu(x, upper=0), (3, 3), exports=[18])
for key in np.s_[1:, ::2, ::-1, -1:0:-2, 3:1, 1, (..., 1), (None, 1, slice(1, 3)), [0, 0, -1], ([0, 2, 0], [1, 1, 1])]:
    case(f"index[{key}]", lambda b, x, key=key: x[key], (3, 4))
case("mask", lambda b, x: x[x > 0], (3, 4))
case("slice_late", lambda b, x: b.op.Slice(x, *(later(b, [n]) for n in (3, 0, 1, -2))), (2, 4))
case("slice_late_bounds", lambda b, x: b.op.Slice(x, later(b, [1, 0]), later(b, [9, -1])), (3, 4))
case("slice-9", lambda b, x: b.op.Slice(x, starts=[1], ends=[3], axes=[1]), (2, 4), opset=9)
case("gather", lambda b, x: b.op.Gather(x, later(b, [[0, 2], [-1, 0]]), axis=1), (2, 3, 2))
case("gather_vector", lambda b, x: x[[0, 0, -1]], (3,))
case("gather_int32", lambda b, x: b.op.Gather(x, np.int32([1, 1, 0])), (2, 3))
case("gather_elements", lambda b, x: b.op.GatherElements(x, [[0, 0, -1], [1, 2, 1]], axis=1), (2, 3), exports=[18])
case("gather_fewer_elements", lambda b, x: b.op.GatherElements(x, [[1], [1]], axis=0), (2, 3), exports=[18])
case("gather_nd", lambda b, x: b.op.GatherND(x, [[[0], [0]], [[2], [-2]]], batch_dims=1), (2, 3, 2))
for how in ["none", "add"]:

    def scatter(b, x, u, how=how):
        return b.op.ScatterElements(x, [[1, 0], [2, -1]], u, axis=0, reduction=how)

    case(f"scatter({how})", scatter, (3, 2), (2, 2), exports=[18])
case("pad_value", lambda b, x, value: x.pad([1, -1, 0, 2], value), (2, 3), ())
case("pad-2", lambda b, x: b.op.Pad(x, pads=[1, 0, 0, 2], mode="reflect"), (2, 3), opset=9)
for mode in ["constant", "reflect", "edge", "wrap"]:
    case(f"pad_late({mode})", lambda b, x, m=mode: x.pad(later(b, [1, 0, 1, 2]), mode=m), (2, 3), exports=[21])

    def pad_late_axes(b, x, mode=mode):
        return b.op.Pad(x, [2, 1], None, later(b, [-1]), mode=mode)

    case(f"pad_late_axes({mode})", pad_late_axes, (2, 3), exports=[21])

case("layer_norm", lambda b, *xs: b.op.LayerNormalization(*xs, axis=1), (2, 3, 2), (3, 2), (3, 2))
for training in [0, 1]:

    def batch_norm(b, x, scale, bias, mean, var, training=training):
        results = b.emit(
            "BatchNormalization", [x, scale, bias, mean, var + 2], {"training_mode": training}, 1 + 2 * training
        )
        return b.op.Concat(*(result.ravel() for result in results), axis=0)

    case(f"batch_norm({training})", batch_norm, (3, 2, 2), *[(2,)] * 4)
for attrs in [{}, {"strides": [2, 3], "output_padding": [1, 2], "pads": [1, 0, 0, 1], "dilations": [2, 1], "group": 2}]:

    def transposed(b, x, w, bias, attrs=attrs):
        return b.op.ConvTranspose(x, w, bias, **attrs)

    case(
        f"conv_transpose{attrs}", transposed, (2, 2, 3, 2), (2, 2, 2, 2), (2 * attrs.get("group", 1),), dtype="float32"
    )
case("optional", lambda b, x: b.op.OptionalGetElement(x.sin()), (2, 3), exports=())
case(
    "erase",
    lambda b, x, y: b.op.SequenceAt(b.op.SequenceErase(b.op.SequenceConstruct(x, x * y), 0), 0),
    (2, 3),
    (2, 3),
    exports=(),
)


def build(name, symbolic):
    make, shapes, dtype, opset, exports = CASES[name]
    b = Builder(opset=opset)
    feeds = {f"x{index}": sample(*shape, dtype=dtype, seed=index) for index, shape in enumerate(shapes)}
    xs = declare(b, feeds, symbolic)
    return b, make(b, *xs), xs, feeds, exports


@pytest.mark.parametrize("name", CASES)
def test_first_derivative(name):
    """The cheap part of the next test, so that a quick run tries every rule."""
    b, y, xs, feeds, _ = build(name, symbolic=True)
    check_derivatives(b, y, xs, feeds, order=1)


@pytest.mark.slow
@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("name", CASES)
def test_rule_matches_finite_differences(name, symbolic):
    b, y, xs, feeds, exports = build(name, symbolic)
    check_derivatives(b, y, xs, feeds, opsets=exports)


def test_every_rule_has_a_case():
    tried = {value._node.op for name in CASES for value in build(name, False)[0].values.values() if value._node}
    # The other families are named in the files that check or draw them.
    sources = [path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("*.py")]
    drawn = [text for text in sources if re.search(r"check_derivatives|finite differences|draw", text, re.IGNORECASE)]
    elsewhere = {*re.findall(r'(?:op\.|")(\w+)', "".join(drawn)), "GreaterOrEqual", "LessOrEqual"}
    assert {*INPUT_RULES, *JOINT_RULES, *DECOMPOSITIONS} - tried - elsewhere - CONTRIB_OPS.keys() == set()


@pytest.mark.parametrize(
    "make",
    [
        lambda b, x, y: x * y + y,
        lambda b, x, y: x.sum(-1) * y.mean() + x.max(),
        lambda b, x, y: x.softmax().ravel()[:2].sum() * y,
        lambda b, x, y: b.op.Concat(x, x, axis=0).T.sum() * y,
        lambda b, x, y: b.op.Tile(b.op.Gather(x, [[2, 0, 2]], axis=-1), [1, 2, 1]) * y,
        lambda b, x, y: (x @ (y.reshape(1) * sample(3, 2))).sum() + x @ (y.reshape(1) * sample(3)),
    ],
)
def test_inputs_of_unknown_rank(b, make):
    x, y = b.input("x", "float64", None), b.input("y", "float64", None)
    check_derivatives(b, make(b, x, y), [x, y], {"x": sample(2, 3), "y": sample(1, seed=1)})
