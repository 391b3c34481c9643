"""Gradients through quantization, beside PyTorch's fake quantization."""

import io

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from quantized_models import normal

from builder import Builder, Trainer, losses, optim

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch", reason="the comparison needs PyTorch")


def test_a_learned_scale_for_each_channel(b):
    data, steps, zeros, weights = normal(4, 3, 5), np.float32([0.004, 0.01, 0.1]), np.int8([0, 5, -9]), normal(5)
    x, scale = b.param("x", data), b.param("scale", steps)
    y = b.op.DequantizeLinear(b.op.QuantizeLinear(x, scale, zeros), scale, zeros)
    twins = [torch.tensor(array, requires_grad=True) for array in (data, steps)]
    theirs = torch._fake_quantize_learnable_per_channel_affine(*twins, torch.tensor(zeros).float(), 1, -128, 127, 1.0)
    (theirs * torch.tensor(weights)).sum().backward()
    for found, twin in zip(b.run(b.grad((y * weights).sum(), [x, scale])), twins, strict=True):
        assert_allclose(found, twin.grad, rtol=1e-4, atol=1e-4)


class QuantizationAware(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = torch.nn.Conv2d(2, 3, 3), torch.nn.Linear(12, 2)

    def forward(self, x):
        scales, zeros = torch.tensor([0.001, 0.002, 0.004]), torch.zeros(3, dtype=torch.int32)
        kernel = torch.fake_quantize_per_channel_affine(self.conv.weight, scales, zeros, 0, -128, 127)
        h = torch.nn.functional.conv2d(x, kernel, self.conv.bias)
        h = torch.fake_quantize_per_tensor_affine(h, 0.01, 30, 0, 127)  # exported with a Clip on the integers
        return self.fc(h.flatten(1))


@pytest.mark.filterwarnings("ignore")
def test_an_exported_module_trains_as_it_does_in_pytorch():
    torch.manual_seed(0)
    module, x, target, file = QuantizationAware(), torch.randn(8, 2, 4, 4), torch.randn(8, 2), io.BytesIO()
    torch.onnx.export(module, (x,), file, input_names=["x"], output_names=["y"], dynamo=False, opset_version=13)
    b, sgd = Builder.from_onnx(onnx.load_from_string(file.getvalue())), torch.optim.SGD(module.parameters(), 0.1)
    trainer = Trainer(losses.mse_loss(b.outputs["y"], target.numpy()), optim.SGD(0.1))
    for _ in range(3):
        sgd.zero_grad()
        ((module(x) - target) ** 2).mean().backward()
        sgd.step()
        trainer.step({"x": x.numpy()})
    for name, weight in module.state_dict().items():
        assert_allclose(b.get_weights()[name], weight, atol=1e-5)
