import numpy as np
import onnx
import pytest
from helpers import ROOT
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

from builder import Builder, nn


def chain(*links):
    """A product for each node name and weight name."""
    nodes = [helper.make_node("MatMul", [f"h{i}", w], [f"h{i + 1}"], name) for i, (name, w) in enumerate(links)]
    names = dict.fromkeys(w for _, w in links)
    weights = [numpy_helper.from_array(np.full((2, 2), i, "f"), name) for i, name in enumerate(names)]
    x, y = (helper.make_tensor_value_info(f"h{i}", onnx.TensorProto.FLOAT, [1, 2]) for i in (0, len(links)))
    graph = helper.make_graph(nodes, "g", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


@pytest.mark.parametrize(
    ("name", "weight", "module"),
    [
        ("/encoder/layer.0/attention/self/query/MatMul", "onnx::MatMul_7", "encoder.layer.0.attention.self.query"),
        ("/layer1/layer1.0/downsample/downsample.0/MatMul", "onnx::MatMul_7", "layer1.0.downsample.0"),
        ("/0/0.1/MatMul_2", "w", "0.1"),
        ("/h.0/mlp/c_fc/MatMul_quant", "w", "h.0.mlp.c_fc"),
        (
            "/model/layers.3/attn/q_proj/MatMul_Q4",
            "model.layers.3.attn.q_proj.MatMul.weight",
            "model.layers.3.attn.q_proj",
        ),
        ("fused /fc/MatMul/MatMulAddFusion/", "w", "fc"),
        ("/h.0/fc/MatMul", "transformer.h.0.fc.weight", "transformer.h.0.fc"),
        ("/MatMul", "w", ""),
    ],
)
def test_node_names_give_module_paths(name, weight, module):
    b = Builder.from_onnx(chain((name, weight)))
    assert [node.module for node in b.nodes()] == [module]
    assert b.params[weight].module == module


def test_a_second_call_is_told_from_a_module_with_a_numbered_name():
    b = Builder.from_onnx(chain(("/fc/MatMul", "a"), ("/fc_1/MatMul", "a"), ("/ln/MatMul", "b"), ("/ln_1/MatMul", "c")))
    assert [node.module for node in b.nodes()] == ["fc", "fc", "ln", "ln_1"]


def test_modules_survive_a_rewrite_and_an_export():
    b = Builder.from_onnx(chain(("/net/net.0/MatMul", "a"), ("/net/net.0_1/MatMul", "a")))
    with b.scope("head"):
        y = nn.Linear(3, bias=False, name="fc")(b.outputs["h2"]).relu()
    copy = b.rewrite({"y": y}, lambda node: None)
    for nodes in (b.nodes(copy), Builder.from_onnx(b.to_onnx(copy)).nodes()):
        assert [node.module for node in nodes if node.op_type in ("MatMul", "Gemm")] == ["net.0", "net.0", "head.fc"]


def test_a_quantized_default_export_names_its_products_by_their_weights(tmp_path):
    quantize_dynamic(
        ROOT / "tests/fixtures/default-exporter.onnx", tmp_path / "q.onnx", op_types_to_quantize=["MatMul"]
    )
    b = Builder.from_onnx(tmp_path / "q.onnx")
    for nodes in (b.nodes(), Builder.from_onnx(b.to_onnx(b.outputs)).nodes()):
        # The first layer's small weight is read twice, perhaps by two equal layers.
        assert [node.module for node in nodes if node.op_type == "MatMulInteger"] == ["", "", "words"]
