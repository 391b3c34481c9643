"""Whole PyTorch exports through `vjp`, against torch.autograd. Optional: they skip where torch is not installed."""

import io
import warnings

import onnx
import pytest
from helpers import run_model
from numpy.testing import assert_allclose

import builder

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch", reason="the comparison needs PyTorch")
nn, F = torch.nn, torch.nn.functional


class Model(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def exported(module, x, opset):
    """Every axis of size 3 is dynamic. Unfolded weights keep their names."""
    file = io.BytesIO()
    axes = {"x": {axis: f"x{axis}" for axis, size in enumerate(x.shape) if size == 3}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"dynamo": False, "do_constant_folding": False, "opset_version": opset, "dynamic_axes": axes}
        torch.onnx.export(module, (x,), file, input_names=["x"], output_names=["y"], **options)
    return onnx.load_from_string(file.getvalue())


def compare(make, shape, opset=17, sizes=(1, 2, 5)):
    torch.manual_seed(0)
    module = make().eval()
    weights = dict(module.named_parameters())
    for weight in weights.values():
        weight.data += torch.randn_like(weight) / 10  # the exporter would merge equal weights
    model = builder.vjp(exported(module, torch.randn(shape), opset), ["x", *weights], ["y"])
    for size in sizes:
        x = torch.randn([size if own == 3 else own for own in shape], requires_grad=True)
        y = module(x)
        g = torch.randn_like(y)
        gradients = torch.autograd.grad(y, [x, *weights.values()], g, materialize_grads=True)
        found = run_model(model, {"x": x.detach(), "grad_y": g})
        for name, tensor in zip(["y", "grad_x", *(f"grad_{name}" for name in weights)], [y, *gradients], strict=True):
            expected = tensor.detach().numpy()
            tolerance = 1e-4 * max(1, abs(expected).max(initial=0))
            assert_allclose(found[name], expected, rtol=0, atol=tolerance, strict=True, err_msg=f"{name} at {size}")


def cnn():
    first = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    second = nn.Conv2d(4, 6, 3, stride=2, groups=2), nn.Hardswish(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(6, 4))


def u_net():
    def forward(m, x):
        top = F.silu(m.norm(m.first(x)))
        middle = m.down(F.max_pool2d(top, 2)).relu()
        middle = middle + F.interpolate(F.avg_pool2d(middle, 2), scale_factor=2, mode="bilinear")
        return m.last(torch.cat([top, m.up(middle)], 1))

    layers = {"first": nn.Conv2d(2, 4, 3, padding=1), "norm": nn.GroupNorm(2, 4), "down": nn.Conv2d(4, 6, 1)}
    return Model(forward, **layers, up=nn.ConvTranspose2d(6, 4, 2, 2), last=nn.Conv2d(8, 1, 1))


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return Model(lambda m, x: m.encoder(x, mask=torch.full((4, 4), -torch.inf).triu(1)), encoder=encoder)


def lstm():
    rnn = nn.LSTM(2, 4, num_layers=2, bidirectional=True, batch_first=True)
    return Model(lambda m, x: m.head(m.rnn(x)[0]), rnn=rnn, head=nn.Linear(8, 2))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.few, self.many = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, x):
        return self.many(x).tanh() if x.abs().sum() > 8 else self.few(x * x)


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(4, 4)

    def forward(self, x):
        h = x[:, 0]
        for t in range(1, x.size(1)):
            h = self.cell(h).tanh() + x[:, t] if t % 2 == 0 else h * x[:, t]
        return h


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize("opset", [14, 20])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        pytest.param(cnn, (3, 2, 12, 12), id="cnn"),
        pytest.param(u_net, (3, 2, 8, 8), id="u-net"),
        pytest.param(transformer, (3, 4, 8), id="transformer"),
        pytest.param(lstm, (3, 3, 2), id="lstm"),
        pytest.param(lambda: torch.jit.script(Branching()), (3, 4), id="if"),
        pytest.param(lambda: torch.jit.script(Looping()), (3, 3, 4), id="loop"),
    ],
)
def test_gradients_at_other_sizes(make, shape, opset):
    compare(make, shape, opset)
