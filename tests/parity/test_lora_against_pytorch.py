"""LoRA on both of PyTorch's exporters, against the module with the adapter file's changes in its weights."""

import warnings

import numpy as np
import pytest
from quantized_models import normal
from safetensors.numpy import load_file

from builder import Builder, nn

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = torch.nn.Conv1d(3, 8, 1), torch.nn.BatchNorm1d(8)
        self.conv = torch.nn.Conv1d(8, 40, 3, stride=2, padding=1)
        self.blocks = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.Tanh())
        self.attn = torch.nn.MultiheadAttention(40, 2, batch_first=True)

    def forward(self, x):
        h = self.blocks(self.blocks(self.conv(self.norm(self.stem(x)).tanh()).transpose(1, 2)))
        return self.attn(h, h, h)[0]


WEIGHTS = {
    "conv": "conv.weight",
    "blocks.0": "blocks.0.weight",
    "attn": "attn.in_proj_weight",
    "attn.base_layer.out_proj": "attn.out_proj.weight",
}
X = normal(2, 3, 6)


@pytest.fixture(scope="module", params=[True, False], ids=["default exporter", "old exporter"])
def exported(request, tmp_path_factory):
    torch.manual_seed(0)
    module, path = Model().eval(), tmp_path_factory.mktemp("lora") / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(module, (torch.tensor(X),), path, dynamo=request.param, verbose=False, **names)
    return module, path


def test_results_and_gradients(exported, tmp_path):
    module, path = exported
    b = Builder.from_onnx(path)
    lora = nn.LoRA(b.outputs, ["conv", "blocks.0", "attn"], rank=2, alpha=3)
    b.set_weights({name: normal(*x.shape, scale=0.2) for name, x in lora.named_parameters()}, strict=False)
    lora.save(tmp_path)

    saved = load_file(tmp_path / "adapter_model.safetensors")
    keys = [f"base_model.model.{name}.lora_{letter}.weight" for name in WEIGHTS for letter in "AB"]
    assert sorted(saved) == sorted(keys)
    factors = [torch.tensor(saved[key], requires_grad=True) for key in keys]
    weights = dict(module.named_parameters())
    for name, down, up in zip(WEIGHTS.values(), factors[::2], factors[1::2], strict=True):
        weights[name] = weights[name] + 1.5 * (up.flatten(1) @ down.flatten(1)).view_as(weights[name])
    y = torch.func.functional_call(module, weights, torch.tensor(X))
    expected = [y, y, *torch.autograd.grad(y.square().sum(), factors)]

    gradients = b.grad((lora.outputs["y"] ** 2).sum(), lora.parameters())
    found = b.run([lora.outputs["y"], lora.merged()["y"], *gradients], {"x": X})
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=1e-4, rtol=1e-4)


def test_a_convolution_with_a_folded_batch_norm_is_not_taken_for_its_module(exported):
    lora = nn.LoRA(Builder.from_onnx(exported[1]).outputs, "stem")
    assert lora.parameters()[0].name == "stem.folded.lora_A.weight"


def test_modules_are_found_after_quantization(exported, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(exported[1], tmp_path / "quantized.onnx", op_types_to_quantize=["MatMul"])
    lora = nn.LoRA(Builder.from_onnx(tmp_path / "quantized.onnx").outputs, "blocks.0")
    assert [name for name, _ in lora.named_parameters()] == ["blocks.0.lora_A.weight", "blocks.0.lora_B.weight"]
