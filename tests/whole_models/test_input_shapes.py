"""`simplify` with sizes for the inputs."""

import numpy as np
import onnx
import pytest
from helpers import op_types, run_model, sample
from models import model_from
from numpy.testing import assert_equal

from builder import BuildError, simplify
from builder._cli import main
from verify import VerifyError

TEXT = """g (float[N,T,2] x, float[N,1] shift) => (float[N,K] y) <int64[1] one = {1}, int64[1] rest = {-1}> {
    rows = Shape<end=1>(shift)
    shape = Concat<axis=0>(rows, rest)
    flat = Reshape(x, shape)
    single = Equal(rows, one)
    y = If(single) <then_branch = t () => (float[N,K] a) {a = Add(flat, shift)},
                    else_branch = e () => (float[N,K] c) {c = Sub(flat, shift)}>
}"""


def sizes(model):
    infos = [*model.graph.input, *model.graph.output]
    return [[dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim] for info in infos]


@pytest.mark.parametrize(("rows", "op"), [(1, "Add"), (3, "Sub")])
def test_what_the_sizes_fix_is_folded(rows, op):
    model = model_from(TEXT)
    simple = simplify(model, {"x": [rows, 4, 2]})
    assert op_types(simple) == ["Reshape", op]
    assert sizes(simple) == [[rows, 4, 2], [rows, 1], [rows, 8]]
    feeds = {"x": sample(rows, 4, 2, dtype="float32"), "shift": np.ones((rows, 1), "float32")}
    assert_equal(run_model(simple, feeds), run_model(model, feeds))
    assert model == model_from(TEXT)


def test_the_command_leaves_other_sizes_open(tmp_path):
    path = str(tmp_path / "model.onnx")
    onnx.save(model_from(TEXT), path)
    assert main(["simplify", path, "-o", path, "--shape", "x=1,?,2"]) == 0
    assert op_types(onnx.load(path)) == ["Reshape", "Add"]
    assert sizes(onnx.load(path)) == [[1, "T", 2], [1, 1], [1, "K"]]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": [1]}, "no such input"),
        ({"x": [1, 2, 3]}, "cannot have the shape"),
        ({"x": [1, 2, 2], "shift": [2, 1]}, "one number for each named size"),
        ([1, 2, 2], "Give a dict"),
    ],
)
def test_shapes_that_do_not_fit(shapes, message):
    with pytest.raises(BuildError, match=message):
        simplify(model_from(TEXT), shapes)


def test_a_node_that_the_sizes_do_not_suit_is_named():
    model = model_from("g (float[N] x) => (float[2,K] y) <int64[2] s = {2, -1}> {[halves] y = Reshape(x, s)}")
    with pytest.raises(VerifyError, match="halves"):
        simplify(model, {"x": [3]})


def test_a_size_that_is_scaled_in_floats_is_followed():
    text = """g (float[N] x) => (float[K] y) <float[1] factor = {1.5}> {
        n = Shape(x)  f = Cast<to=1>(n)  scaled = Mul(f, factor)  whole = Floor(scaled)  size = Cast<to=7>(whole)
        big = Resize(x, , , size)
        m = Shape(big)  count = Cast<to=1>(m)  y = Div(big, count)
    }"""
    simple = simplify(model_from(text), {"x": [3]})
    assert (op_types(simple), sizes(simple)) == (["Resize", "Div"], [[3], [4]])
    assert run_model(simple, {"x": np.float32([4, 4, 4])})["y"].tolist() == [1, 1, 1, 1]
