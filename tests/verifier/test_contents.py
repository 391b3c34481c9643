"""Symbolic sizes survive the shape code that exporters write, and are right in every run."""

import numpy as np
import onnx
import pytest
from claims import assert_claims_hold
from helpers import run_model
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from verify._node import verify_node
from verify._schemas import ir_version
from verify._sizes import named
from verify._types import FLOAT32, Type

END = 2**63 - 1
COMPARISONS = ["Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"]


class Chain:
    """Nodes on an input x [N, T, 8], kept as written, so that no pass can act on what was inferred."""

    def __init__(self, opset=17):
        self.opset, self.nodes, self.constants = opset, [], []
        self.types = {"x": Type(FLOAT32, (named("N"), named("T"), 8))}

    def __call__(self, op, *inputs, **attrs):
        names = [x if isinstance(x, str) else self.constant(np.asarray(x)) for x in inputs]
        _, (type_,) = verify_node(op, self.opset, [self.types[name] for name in names], attrs, 1, op)
        self.nodes.append(helper.make_node(op, names, [output := f"v{len(self.types)}"], **attrs))
        self.types[output] = type_
        return output

    def constant(self, array):
        self.types[name := f"c{len(self.types)}"] = Type.of(array)
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def length(self, x, axis):
        return self("Gather", self("Shape", x), axis)

    def vector(self, *items):
        return self("Concat", *(self("Unsqueeze", x, [0]) if isinstance(x, str) else [x] for x in items), axis=0)

    def check(self, **sizes):
        outputs = [node.output[0] for node in self.nodes]
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", "T", 8])
        graph = helper.make_graph(
            self.nodes, "chain", [x], map(helper.make_empty_tensor_value_info, outputs), self.constants
        )
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=ir_version(self.opset))
        results = run_model(model, {"x": np.ones((sizes["N"], sizes["T"], 8), "float32")})
        assert_claims_hold([self.types[name] for name in outputs], [results[name] for name in outputs], sizes)


def split_heads(c):
    width = c("Cast", c("Div", c.length("x", 2), 2), to=onnx.TensorProto.INT64)
    return c("Reshape", "x", c.vector(c.length("x", 0), -1, 2, width))


def expand(c):
    shape = c("Reshape", c.vector(c.length("x", 0), -1, -1), [-1])
    ones = c("ConstantOfShape", c("Shape", shape), value=numpy_helper.from_array(np.array([1])))
    shape = c("Where", c("Equal", shape, c("Mul", ones, -1)), ones, shape)
    return c("Concat", c("Expand", np.ones((1, 1, 8), "float32"), shape), "x", axis=1)


def add_positions(c):
    return c("Add", "x", c("Slice", np.ones((16, 8), "float32"), [0], c.vector(c.length("x", 1))))


def shift(c):
    return c("Sub", c("Slice", "x", [1], [END], [1]), c("Slice", "x", [0], [-1], [1]))


def drop_prefix(c):
    return c("Slice", c("Concat", expand(c), "x", axis=1), [1], [END], [1])


def count_from_offset(c):
    return c("Range", 2, c("Add", c.length("x", 1), 2), 1)


def upsample(c):
    sizes = c("Concat", c("Slice", c("Shape", "x"), [0], [1]), c.vector(c("Mul", c.length("x", 1), 2), 8), axis=0)
    return c("Resize", "x", np.zeros(0, "float32"), np.zeros(0, "float32"), sizes)


def old_slice(c):
    leading = c("Slice", c("Shape", "x"), starts=[0], ends=[-1])
    return c("Reshape", "x", c("Concat", leading, [2, -1], axis=0))


def through_int32(c):
    narrow = c("Cast", c("Shape", "x"), to=onnx.TensorProto.INT32)
    rows = c("ReduceProd", c("Slice", narrow, [0], [2]))
    return c("Reshape", "x", c("Concat", c("Cast", rows, to=onnx.TensorProto.INT64), [-1], axis=0))


def pad_from_pairs(c):
    """PyTorch lists a pair for each axis, the last axis first."""
    pairs = c("Reshape", c.vector(1, 2, 0, c.length("x", 1), 0, 0), [-1, 2])
    pads = c("Transpose", c("Slice", pairs, [-1], [-END], [0], [-1]), perm=[1, 0])
    return c("Pad", "x", c("Reshape", pads, [-1]))


@pytest.mark.parametrize(
    ("idiom", "opset", "shape"),
    [
        (split_heads, 17, "[N, T, 2, 4]"),
        (expand, 17, "[N, T+1, 8]"),
        (add_positions, 17, "[N, T, 8]"),
        (shift, 17, "[N, max((T-1),0), 8]"),
        (drop_prefix, 17, "[N, 2*T, 8]"),
        (count_from_offset, 17, "[T]"),
        (upsample, 17, "[N, 2*T, 8]"),
        (pad_from_pairs, 17, "[N, 2*T, 11]"),
        (old_slice, 9, "[N, T, 2, 4]"),
        (through_int32, 17, "[N*T, 8]"),
    ],
)
def test_an_exporters_idiom_keeps_its_sizes(idiom, opset, shape):
    c = Chain(opset)
    assert str(list(c.types[idiom(c)].shape)) == shape
    c.check(N=3, T=5)
    c.check(N=1, T=1)


def test_a_table_of_one_row_stretches_to_any_length():
    c = Chain()
    c("Add", "x", c("Slice", np.ones((1, 8), "float32"), [0], c.vector(c.length("x", 1))))
    c.check(N=2, T=5)


def test_repeated_squaring_stays_quick():
    c = Chain()
    size = c.length("x", 0)
    for _ in range(100):
        size = c("Mul", size, size)
    assert c.types[size].contents in (None, (None,))


def extend(c, random, scalars):
    """One more step of arithmetic on sizes, and a tensor whose shape depends on it."""
    a, b, other = (random.choice([random.choice(scalars)] * 2 + [random.randint(-4, 4)]) for _ in range(3))
    op = random.choice(["Add", "Sub", "Sub", "Mul", "Min", "Max", "Div", "Mod", "Abs", "Reduce", *["Where"] * 3])
    if op == "Where":
        first, second = (c(random.choice(COMPARISONS), a, x) for x in (b, other))
        scalars.append(c(op, random.choice([first, c(random.choice(["And", "Or", "Xor"]), first, second)]), b, other))
    elif op == "Reduce":
        scalars.append(c(op + random.choice(["Sum", "Min", "Max"]), c.vector(a, b, other), keepdims=0))
    else:
        scalars.append(c(op, a) if op == "Abs" else c(op, a, random.choice([-3, 2, 3]) if op in ("Div", "Mod") else b))
    start, end, step = random.choice([a, 0]), scalars[-1], random.choice([1, 1, 2, -1])
    if random.random() < 0.5:
        made = c("Range", start, end, step)
    else:
        made = c(
            "Slice", "x", c.vector(start), c.vector(random.choice([end, end, END if step > 0 else -END])), [1], [step]
        )
    scalars.append(c.length(made, min(len(c.types[made].shape) - 1, 1)))


@pytest.mark.slow
@settings(max_examples=3 * settings.default.max_examples)
@given(st.randoms(use_true_random=True))
def test_what_is_inferred_from_arithmetic_on_sizes_is_true(random):
    c = Chain()
    scalars = [c.length("x", 0), c.length("x", 1)]
    for _ in range(4):
        extend(c, random, scalars)
    for _ in range(2):
        c.check(N=random.randint(0, 4), T=random.randint(0, 7))
