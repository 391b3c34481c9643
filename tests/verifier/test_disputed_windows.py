"""Legal nodes that surprise users at run time. Each warning is held against what onnx and onnxruntime really do."""

import numpy as np
import onnx
import pytest
from helpers import all_nodes, run_model, sample

import verify
from builder import Builder, nn
from verify import PortabilityWarning
from verify.strategies import NodeCase


def warned(case, rule, words):
    """The node's output, once both the call and the check of its model have warned."""
    assert [(finding.severity, finding.rule) for finding in verify.check(case.to_model())] == [("warning", rule)]
    with pytest.warns(PortabilityWarning, match=f"(?s){rule}.*{words}"):
        return case.emit(Builder(opset=case.opset))[0]


def test_ceil_mode_adds_a_window_that_onnxruntime_drops():
    attrs = {"kernel_shape": [1, 1], "strides": [2, 2], "ceil_mode": 1}
    case = NodeCase(op="MaxPool", opset=18, inputs=(sample(1, 1, 12, 12, dtype="float32"),), attrs=attrs)
    assert warned(case, "pool.ceil_mode", "7 windows.*gives 6").shape == (1, 1, None, None)
    inferred = onnx.shape_inference.infer_shapes(case.to_model()).graph.output[0].type.tensor_type.shape
    assert [dim.dim_value for dim in inferred.dim] == [1, 1, 7, 7]
    assert run_model(case.to_model(), case.feeds)["Y"].shape == (1, 1, 6, 6)


def test_same_padding_with_dilation_warns_as_an_op_and_works_as_a_layer(b):
    x, w = sample(1, 1, 8, 8, dtype="float32"), sample(1, 1, 3, 3, dtype="float32")
    case = NodeCase(op="Conv", opset=21, inputs=(x, w), attrs={"dilations": [2, 2], "auto_pad": "SAME_UPPER"})
    warned(case, "window.same_dilated", "2 at the start")
    with pytest.raises(Exception, match="Dilation not supported"):
        run_model(case.to_model(), case.feeds)

    layer = nn.Conv(1, 3, dilation=2, padding="same", bias=False)
    model = b.to_onnx({"y": layer(b.input("X", "float32", x.shape))})
    (conv,) = (node for node in all_nodes(model.graph) if node.op_type == "Conv")
    assert onnx.helper.get_node_attr_value(conv, "pads") == [2, 2, 2, 2]
    assert verify.check(model) == []
    assert run_model(model, {"X": x})["y"].shape == (1, 1, 8, 8)


def test_a_reflection_wider_than_its_axis():
    inputs = (sample(3, 2, dtype="float32"), np.int64([0, 2, 0, 0]))
    case = NodeCase(op="Pad", opset=21, inputs=inputs, attrs={"mode": "reflect"})
    warned(case, "pad.reflect", "only 1")
    with pytest.raises(Exception, match="reflect"):
        run_model(case.to_model(), case.feeds)
