"""Exports of PyTorch modules, trained with default settings beside the modules themselves."""

import warnings

import pytest
from numpy.testing import assert_allclose

import builder
from builder import Builder, BuildError, FeedError, Trainer, losses, optim

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch", reason="the comparison needs PyTorch")
pytest.importorskip("onnxscript", reason="PyTorch's default exporter needs onnxscript")
nn = torch.nn


def module_of(forward, **members):
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def transformer():
    """Its layers are deep copies with zero biases, and its decoder splits and merges projections."""
    model = nn.Transformer(8, 2, 1, 2, 16, dropout=0, batch_first=True)
    return module_of(lambda m, x: m.net(x, x.tanh()), net=model), torch.randn(2, 3, 8)


def tied_projections():
    module, x = transformer()
    first, second = (layer.multihead_attn for layer in module.net.decoder.layers)
    second.in_proj_weight = first.in_proj_weight
    return module, x


def language_model():
    def forward(m, x):
        angles = torch.arange(3.0)[:, None] * m.inv_freq
        h = m.words(x) * angles.cos() + m.places(torch.arange(3)) + m.kinds(torch.zeros(2, 3, dtype=torch.long))
        h = (m.fc(m.fc(h).tanh()) @ h.transpose(1, 2) * torch.tril(torch.ones(3, 3))) @ h / 4
        return m.head(m.norm(h) * h.detach().tanh()) * m.scale.exp()

    tables = {"words": nn.Embedding(6, 4, padding_idx=0), "places": nn.Embedding(5, 4), "kinds": nn.Embedding(2, 4)}
    layers = {"fc": nn.Linear(4, 4), "norm": nn.LayerNorm(4), "head": nn.Linear(4, 6, bias=False)}
    module = module_of(forward, **tables, **layers, scale=nn.Parameter(torch.tensor(-0.5)))
    module.head.weight = module.words.weight
    module.register_buffer("inv_freq", 0.1 ** torch.arange(4.0))
    return module, torch.tensor([[0, 1, 2], [5, 0, 3]])


def recurrent():
    layers = {"lstm": nn.LSTM(2, 3, 2, bidirectional=True), "gru": nn.GRU(6, 6)}
    return module_of(lambda m, x: m.gru(m.gru(m.lstm(x)[0])[0])[0], **layers), torch.randn(3, 2, 2)


def convolutions():
    first = nn.BatchNorm2d(2), nn.ZeroPad2d(1), nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.PReLU(4)
    module = nn.Sequential(*first, nn.ConvTranspose2d(4, 4, 2, groups=2), nn.GroupNorm(1, 4))
    for index in (2, 5):
        nn.init.zeros_(module[index].bias)
    return module, torch.randn(2, 2, 3, 3)


def relative_positions():
    def forward(m, x):
        return m.fc(x) + m.table[m.index].permute(2, 0, 1) + m.words[(x[..., 0] > 0).long()]

    tables = {"table": nn.Parameter(torch.randn(7, 2)), "words": nn.Parameter(torch.randn(2, 4))}
    module = module_of(forward, fc=nn.Linear(4, 4), **tables)
    module.register_buffer("index", torch.arange(4)[:, None] - torch.arange(4) + 3)
    return module, torch.randn(2, 4, 4)


def rounded(x):
    return x + ((x * 8).round() / 8 - x).detach()


def rounded_activations():
    return module_of(lambda m, x: m.b(rounded(m.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 4)), torch.randn(2, 4)


def rounded_weights():
    return module_of(lambda m, x: x @ rounded(m.weight), weight=nn.Parameter(torch.randn(4, 4))), torch.randn(2, 4)


def fake_quantized():
    def forward(m, x):
        x, weight = (torch.fake_quantize_per_tensor_affine(t, 0.0137, 0, -128, 127) for t in (x, m.fc.weight))
        return nn.functional.linear(x, weight, m.fc.bias)

    return module_of(forward, fc=nn.Linear(4, 4)), torch.randn(2, 3, 4)


def weight_norm():
    return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))), torch.randn(2, 3, 4)


def folded_batch_norm():
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)), torch.randn(2, 2, 3, 3)


def gate_of_one():
    members = {"fc": nn.Linear(4, 4), "gate": nn.Parameter(torch.tensor(1.0))}
    return module_of(lambda m, x: x + m.fc(x) * m.gate, **members), torch.randn(2, 4)


def equal_norms_of_one_input():
    layers = {"first": nn.LayerNorm(4), "second": nn.LayerNorm(4), "fc": nn.Linear(4, 4)}
    return module_of(lambda m, x: m.fc(m.first(x).tanh()) + m.second(x).tanh(), **layers), torch.randn(2, 4)


def shared_layer():
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    module[2].weight = module[0].weight
    return module, torch.randn(2, 3, 4)


def export(make, path, **options):
    torch.manual_seed(0)
    module, x = make()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module.eval(), (x,), path, input_names=["x"], output_names=["y"], verbose=False, **options)
    return module, x


def train(make, path, through=None, **options):
    module, x = export(make, path, **options)
    b, target = Builder.from_onnx(through(path) if through else path), torch.randn_like(module(x))
    ours = Trainer(losses.mse_loss(b.outputs["y"], target.numpy()), optim.SGD(0.05, momentum=0.9, weight_decay=0.1))
    theirs = torch.optim.SGD(module.parameters(), 0.05, momentum=0.9, weight_decay=0.1)
    for _ in range(4):
        theirs.zero_grad()
        ((module(x) - target) ** 2).mean().backward()
        theirs.step()
        ours.step({"x": x.numpy()})
    assert_allclose(b.run(b.outputs["y"], {"x": x.numpy()}), module(x).detach(), atol=1e-4)
    return b, module


@pytest.mark.parametrize("make", [transformer, recurrent, convolutions])
def test_a_default_export_has_and_trains_the_modules_own_parameters(make, tmp_path):
    b, module = train(make, tmp_path / "m.onnx")
    assert list(b.params) == list(dict(module.named_parameters()))
    for name, parameter in module.named_parameters():
        assert_allclose(b.get_weights()[name], parameter.detach(), atol=1e-5, err_msg=name)
        assert b.params[name].module == name.rpartition(".")[0]


def test_ties_buffers_partial_tables_and_stopped_gradients(tmp_path):
    b, _ = train(language_model, tmp_path / "m.onnx")
    assert "Where" not in {node.op_type for node in b.to_onnx(b.outputs).graph.node}


@pytest.mark.parametrize("make", [relative_positions, tied_projections, fake_quantized, rounded_activations])
def test_indexed_tables_ties_and_rounding_train_as_in_the_module(make, tmp_path):
    train(make, tmp_path / "m.onnx")


def test_a_conversion_that_decomposes_the_norms_keeps_the_record(tmp_path):
    b, module = train(transformer, tmp_path / "m.onnx", lambda path: builder.convert(path, 14))
    assert list(b.params) == list(dict(module.named_parameters()))


def test_a_tied_parameter_has_all_its_names_and_a_state_dict_loads(tmp_path):
    module, x = export(language_model, tmp_path / "m.onnx")
    b, feeds = Builder.from_onnx(tmp_path / "m.onnx"), {"x": x.numpy()}
    assert b.params["words.weight"] is b.params["head.weight"]
    assert "head.weight" not in Builder.from_onnx(tmp_path / "m.onnx", constants="words.*").params
    Trainer(b.outputs["y"].sum(), optim.SGD(0.1), ["words.*", "places.*"]).step(feeds)
    assert not torch.equal(torch.tensor(b.get_weights()["head.weight"]), module.words.weight)

    module.words.weight.data *= 2
    arrays = {name: tensor.numpy() for name, tensor in module.state_dict().items() if name != "inv_freq"}
    for given in (arrays, {name: array for name, array in arrays.items() if name != "head.weight"}):
        b.set_weights(given)
        assert_allclose(b.run(b.outputs["y"], feeds), module(x).detach(), atol=1e-4)
    for name in ("inv_freq", "places.weight"):
        with pytest.raises(FeedError, match=f"'{name}' cannot be set"):
            b.set_weights(arrays | {name: module.state_dict()[name] + 1})


@pytest.mark.parametrize(
    "make",
    [transformer, recurrent, convolutions, weight_norm, equal_norms_of_one_input, fake_quantized, rounded_activations],
)
def test_the_old_exporter_leaves_enough_evidence(make, tmp_path):
    train(make, tmp_path / "m.onnx", dynamo=False)


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (weight_norm, "computed from '0.parametrizations"),
        (folded_batch_norm, "'0.weight' has the batch norm '1'"),
        (gate_of_one, "'gate' may have been dropped"),
        (equal_norms_of_one_input, "'second.weight' seems to be merged"),
    ],
)
def test_what_the_default_exporter_has_lost_is_refused_and_the_advice_works(make, match, tmp_path):
    with pytest.raises(BuildError, match=f"{match}.*optimize=False"):
        train(make, tmp_path / "m.onnx")
    train(make, tmp_path / "m.onnx", optimize=False)


@pytest.mark.parametrize("make", [shared_layer, gate_of_one, rounded_weights])
def test_what_the_old_exporter_leaves_open_is_refused(make, tmp_path):
    with pytest.raises(BuildError, match="does not tell how"):
        train(make, tmp_path / "m.onnx", dynamo=False)


def test_a_convolution_keeps_its_module_when_a_batch_norm_is_folded_in(tmp_path):
    with pytest.raises(BuildError, match="accept_guesses=True"):
        train(folded_batch_norm, tmp_path / "m.onnx")
    assert [node.module for node in Builder.from_onnx(tmp_path / "m.onnx").nodes()] == ["0"]


def test_the_old_exporters_convolution_with_a_batch_norm_folded_in_trains_as_one_layer(tmp_path):
    module, x = export(folded_batch_norm, tmp_path / "m.onnx", dynamo=False)
    b, fused = Builder.from_onnx(tmp_path / "m.onnx"), nn.utils.fuse_conv_bn_eval(*module)
    Trainer((b.outputs["y"] ** 2).mean(), optim.SGD(0.1)).step({"x": x.numpy()})
    (fused(x) ** 2).mean().backward()
    torch.optim.SGD(fused.parameters(), 0.1).step()
    assert_allclose(b.run(b.outputs["y"], {"x": x.numpy()}), fused(x).detach(), atol=1e-5)


@pytest.mark.parametrize("make", [folded_batch_norm, rounded_weights])
def test_the_old_exporter_loses_nothing_without_constant_folding(make, tmp_path):
    train(make, tmp_path / "m.onnx", dynamo=False, do_constant_folding=False)
