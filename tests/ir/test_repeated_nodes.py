"""A node that looks like an earlier one gets the verdict that it would get alone."""

import gc
import subprocess
import sys
import warnings

import numpy as np
import pytest
from attrs import fields
from helpers import here

import builder
from builder import Builder, BuildError
from builder._ir.node import Node
from verify import PortabilityWarning, VerifyError
from verify._bounds import as_axis_size
from verify._sizes import named
from verify._types import INT64, Type


@pytest.mark.parametrize("make", [lambda b, x: b.op.NonZero(x), lambda b, x: b.op.Unique(x)])
def test_each_node_makes_its_own_unknown_size(b, make):
    first, second = (make(b, b.input(name, "float32", [3])) for name in "xy")
    assert first._type.shape != second._type.shape


def test_equal_types_with_other_unknown_sizes_still_broadcast(b):
    x, y = (b.input(name, "float32", [None]) for name in "xy")
    total = x.relu() + x.relu() + y.relu()
    dx, dy = b.run(b.grad(total, [x, y]), {"x": [1.0], "y": [1.0, 2.0, 3.0]})
    assert (dx.tolist(), dy.tolist()) == ([6], [1, 1, 1])


def test_contents_tell_nodes_apart(b):
    x = b.input("x", "float32", [12])
    assert [b.op.Reshape(x, shape).shape for shape in ([3, 4], [4, 3], [3, 4])] == [(3, 4), (4, 3), (3, 4)]
    with pytest.raises(VerifyError):
        b.op.Reshape(x, [3, 5])


def test_zeros_keep_their_signs(b):
    x = b.input("x", "float32", [])
    zeros = [0.0, -0.0, 0.0]
    values = [x * zero for zero in zeros] + [+b.constant(zero) for zero in zeros]
    values += [b.op.Constant(value_float=zero) for zero in zeros]
    values += [b.op.Constant(value=np.array(zero)) for zero in zeros]
    assert np.signbit(b.run(values, {"x": 1})).tolist() == [False, True, False] * 4


def test_an_equal_attribute_of_another_type_is_checked(b):
    x = b.input("x", "float32", [2, 3])
    b.op.Softmax(x, axis=1), b.op.Transpose(x, perm=[1, 0])
    with pytest.raises(VerifyError, match="attribute_type"):
        b.op.Softmax(x, axis=1.0)
    with pytest.raises(VerifyError, match="attribute_type"):
        b.op.Transpose(x, perm=[1.0, 0])


def test_an_equal_number_of_another_type_is_checked(b):
    x = b.input("x", "int64", [2])
    assert (x + 1).dtype == INT64
    with pytest.raises(VerifyError, match="dtype_mix"):
        x + 1.0


def test_array_attributes_with_the_same_bytes_differ_by_dtype(b):
    dtypes = ["float32", "int32", "uint32"]
    assert [b.op.ConstantOfShape([2], value=np.zeros(1, dtype)).dtype for dtype in dtypes] == dtypes


def test_a_changed_list_is_read_again(b):
    x, order = b.input("x", "float32", [2, 3]), [0, 1]
    first = b.op.Transpose(x, perm=order)
    order.reverse()
    assert (first.shape, b.op.Transpose(x, perm=order).shape) == ((2, 3), (3, 2))


def test_a_size_known_not_to_be_negative_is_another_type():
    size = named("N") - 3
    plain, known = (Type(INT64, (), (item,)) for item in (size, as_axis_size(size)))
    assert plain == known
    assert plain.cache_key != known.cache_key


def test_each_repeat_warns_and_fails_at_its_own_line(b):
    x = b.input("x", "int64", [2])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PortabilityWarning)
        lines = [(b.op.Div(x, 0), here())[1]]
        lines += [(b.op.Div(x, 0), here())[1]]
    assert all(line in str(warning.message) for line, warning in zip(lines, caught, strict=True))
    for _ in range(2):
        with pytest.raises(VerifyError, match=here(1)):
            b.op.Exp(x)


def test_a_repeat_is_refused_on_a_value_of_another_builder(b):
    b.input("x", "float32", [2]).relu()
    with pytest.raises(BuildError, match="another builder"):
        b.op.Relu(Builder().input("x", "float32", [2]))


def test_a_moved_node_keeps_every_field_that_it_should(b):
    node = b.input("x", "float32", [2]).relu()._node
    made_anew = {"schema", "op", "outputs", "serial", "branches", "body", "custom_gradient", "update"}
    kept = [field.name for field in fields(Node) if field.name not in made_anew]
    for name in kept:
        setattr(node, name, object())
    copy = node.moved(node.inputs, node.frame)
    assert [name for name in kept if getattr(copy, name) is not getattr(node, name)] == []


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was(b, enabled):
    x, unranked = b.input("x", "float32", [2]), b.input("u", "float32", None)
    (gc.enable if enabled else gc.disable)()
    try:
        b.to_onnx({"dx": b.grad(x * x, x)[0]})
        with pytest.raises(BuildError, match="rank"):
            b.to_onnx({"y": unranked.relu()})
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


@pytest.mark.slow
def test_building_and_exporting_import_nothing_for_training():
    program = """
import sys, builder
b = builder.Builder()
b.to_onnx({"y": b.input("x", "float32", [2]).relu()})
print(*{"onnxruntime", "rich", "safetensors", "builder._train", "builder.nn", "builder._inspect"} & {*sys.modules})
assert set(builder.__all__) <= set(dir(builder))
from builder import *
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []
    assert not hasattr(builder, "Trainers")
