"""ONNX's own backend tests: no false alarm in a model or at a call, and the published dtypes and shapes."""

import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import assert_shape_fits

import verify
from builder import Builder


@cache
def generated_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        return collect_testcases()


def node_tests():
    for test in generated_tests():
        graph = test.model.graph
        tensors = all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output))
        if tensors and len(graph.node) == 1 and not graph.node[0].domain and "_expanded" not in test.name:
            yield test


def as_array(data):
    array = onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)
    return array.astype(object) if array.dtype.kind == "U" else array


def emit(test, mode):
    (node,), (inputs, outputs) = test.model.graph.node, test.data_sets[0]
    b = Builder(opset=test.model.opset_import[0].version)
    values = {"": None}
    for info, array in zip(test.model.graph.input, map(as_array, inputs), strict=True):
        symbolic = mode == "symbolic" or (mode == "mixed" and info.name == node.input[0])
        shape = [f"{info.name}{axis}" for axis in range(array.ndim)] if symbolic else array.shape
        constant = mode in ("constant", "mixed") and not symbolic
        values[info.name] = b.constant(array) if constant else b.input(info.name, array.dtype, shape)
    attrs = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    results = b.emit(node.op_type, [values[name] for name in node.input], attrs, len(node.output))
    named = [value for value, name in zip(results, node.output, strict=True) if name]
    for value, expected in zip(named, outputs, strict=True):
        assert_shape_fits(value, as_array(expected))


@pytest.mark.slow
def test_onnx_node_tests_are_accepted_with_their_shapes():
    failures, ops = {}, set()
    for test in node_tests():
        op, opset = test.model.graph.node[0].op_type, test.model.opset_import[0].version
        ops.add(op)
        for mode in ("constant", "fixed", "symbolic", "mixed"):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    emit(test, mode)
                except Exception as error:
                    failures[test.name, mode, opset] = str(error)
    assert failures == {}
    assert len(ops) > 180


@pytest.mark.slow
def test_no_model_of_onnxs_backend_tests_has_an_error():
    models = {test.name: test.model for test in generated_tests()}
    models |= {str(path): path for path in (Path(onnx.__file__).parent / "backend/test/data").rglob("*.onnx")}
    faults = [
        (name, finding)
        for name, model in models.items()
        for finding in verify.check(model)
        if finding.severity == "error" or finding.rule == "model.unchecked"
    ]
    assert faults == []
    assert len(models) > 1500
