"""Layers, against their formulas in NumPy."""

import numpy as np
import pytest
from helpers import check_derivatives, declare, op_types, run_model, sample
from numpy.testing import assert_allclose, assert_array_equal

from builder import Builder, BuildError, FeedError, Trainer, Value, nn, optim
from verify import VerifyError


def test_names_come_from_the_scopes_at_construction(b):
    x = b.input("x", "float32", ["N", 3])
    with b.scope("encoder"):
        first, second, head = nn.Linear(3), nn.Linear(3, bias=False), nn.Linear(2, name="head")
    with b.scope("elsewhere"):
        head(second(first(first(x))))
    assert list(b.params) == [
        *("encoder.linear_0.weight", "encoder.linear_0.bias", "encoder.linear_1.weight"),
        *("encoder.head.weight", "encoder.head.bias"),
    ]
    assert second.bias is None
    assert [weight.name for weight in head.parameters()] == [head.weight.name, head.bias.name]
    with b.scope("encoder"), pytest.raises(BuildError, match="taken"):
        nn.Dropout(name="head")(x)


def test_a_layer_first_called_in_a_branch_is_shared_outside(b):
    x, layer = b.input("x", "float32", [3]), nn.Linear(2)
    with b.if_(x[0] > 0) as cond:
        cond.yield_(layer(x))
    with cond.else_():
        cond.yield_(layer(-x))
    assert_array_equal(b.run(cond.result(), {"x": [-1, 2, 3]}), b.run(layer(x), {"x": [1, -2, -3]}))


@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 4, 3)])
def test_linear(b, shape):
    feeds = {"x": sample(*shape)}
    y = nn.Linear(5, name="fc")(*declare(b, feeds))
    weight, bias = b.get_weights().values()
    assert (weight.shape, weight.dtype) == ((5, 3), "float64")
    assert_allclose(b.run(y, feeds), feeds["x"] @ weight.T + bias)


def test_initial_weights_have_pytorchs_spread(b):
    nn.Conv(50, 5, groups=2, name="conv")(b.input("x", "float32", [1, 8, 9, 9]))
    nn.Embedding(100, 50, name="table")(b.constant(0))
    weights = b.get_weights()
    assert 0.099 < np.abs(weights["conv.weight"]).max() <= 0.1
    assert_allclose([weights["conv.weight"].std(), weights["table.weight"].std()], [0.1 / 3**0.5, 1], rtol=0.05)


@pytest.mark.parametrize(
    ("options", "pads", "mode"),
    [
        ({"padding": "same", "dilation": 3}, (1, 2), "constant"),
        ({"padding": "valid", "stride": [2]}, (0, 0), "constant"),
        ({"padding": 2, "padding_mode": "reflect"}, (2, 2), "reflect"),
        ({"padding": 2, "padding_mode": "replicate"}, (2, 2), "edge"),
        ({"padding": 2, "padding_mode": "circular"}, (2, 2), "wrap"),
    ],
)
def test_conv(b, options, pads, mode):
    feeds = {"x": sample(2, 3, 6, dtype="float32")}
    y = nn.Conv(4, 2, **options)(*declare(b, feeds))
    weight, bias = b.get_weights().values()
    padded, gap = np.pad(feeds["x"], [(0, 0), (0, 0), pads], mode), options.get("dilation", 1)
    taps = np.stack([padded[..., :-gap], padded[..., gap:]], axis=-1)[:, :, :: options.get("stride", [1])[0]]
    assert_allclose(b.run(y, feeds), np.einsum("ncik,mck->nmi", taps, weight) + bias[:, None], atol=1e-6)


def test_batch_norm_statistics(b):
    layer = nn.BatchNorm(momentum=0.1, name="bn")
    y = layer(b.input("x", "float32", ["N", 1]))
    trainer, feeds = Trainer(y.sum(), optim.SGD(lr=0), metrics={"y": y}), {"x": [[1], [3]]}
    for mean, var in [(0.2, 1.1), (0.38, 1.19)]:
        trainer.step(feeds)
        assert_allclose([b.get_weights()[f"bn.running_{name}"][0] for name in ("mean", "var")], [mean, var], rtol=1e-6)
    assert_allclose(trainer.metrics["y"], [[-1], [1]], rtol=1e-4)
    assert_allclose(b.run(y, feeds), (np.array(feeds["x"]) - 0.38) / 1.19**0.5, rtol=1e-4)
    trainer.step({"x": [[5]]})
    assert_allclose(b.run(layer.running_var), [1.19], rtol=1e-6)


def test_eval_mode_stops_the_statistics_and_params_does_not(b):
    x, w = b.input("x", "float32", ["N", 1]), b.param("w", 1.0)
    with b.eval_mode():
        resting = nn.Dropout(0.9)(nn.BatchNorm(name="resting")(x))
    trainer = Trainer((resting.sum() + nn.BatchNorm(name="moving")(x).sum()) * w, optim.SGD(), params=[w])
    assert_allclose(trainer.step({"x": [[1], [3]]}), 4, rtol=1e-4)
    assert_allclose([b.get_weights()[f"{name}.running_mean"][0] for name in ("resting", "moving")], [0, 0.2], rtol=1e-6)


@pytest.mark.parametrize(
    ("layer", "axes"),
    [
        (lambda: nn.BatchNorm(track_running_stats=False), (0, 2)),
        (lambda: nn.BatchNorm(track_running_stats=False, affine=False), (0, 2)),
        (nn.LayerNorm, 2),
        (lambda: nn.LayerNorm([3, 4], elementwise_affine=False), (1, 2)),
    ],
)
def test_normalizations(b, layer, axes):
    data = sample(2, 3, 4)
    x = b.input("x", "float64", ["N", 3, 4])
    y = layer()(x)
    expected = (data - data.mean(axes, keepdims=True)) / np.sqrt(data.var(axes, keepdims=True) + 1e-5)
    assert_allclose(b.run(y, {"x": data}), expected, rtol=1e-6)
    check_derivatives(b, y, [x], {"x": data}, opsets=[13])


@pytest.mark.parametrize("opset", [13, 18, 21])
def test_an_export_is_deterministic_and_row_by_row(opset):
    b = Builder(opset=opset)
    y = nn.Sequential(nn.Linear(8), nn.BatchNorm(), Value.relu, nn.Dropout(0.5), nn.LayerNorm())(
        b.input("x", "float32", ["N", 3])
    )
    trainer, rows = Trainer((y[:, 0] ** 2).mean(), optim.Adam()), sample(4, 3, dtype="float32")
    trainer.step({"x": rows})
    model = trainer.export({"y": y})
    assert not {"If", "Dropout", "BitShift", "Where"} & set(op_types(model))
    for batch in (1, 4, 4):
        assert_allclose(run_model(model, {"x": rows[:batch]})["y"][0], b.run(y, {"x": rows})[0], atol=1e-5)


def test_dropout_redraws_and_its_gradient_follows(b):
    w = b.param("w", np.ones(1000, "float32"))
    y = nn.Dropout(0.5)(w)
    trainer = Trainer(y.sum(), optim.SGD(lr=1))
    masks = []
    for _ in range(2):
        b.set_weights({"w": np.ones(1000)})
        loss = trainer.step({})
        masks.append(1 - b.get_weights()["w"])
        assert set(masks[-1]) == {0, 2}
        assert 900 < masks[-1].sum() == loss < 1100
    assert 400 < np.sum(masks[0] != masks[1]) < 600


@pytest.mark.slow
@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_masks_are_independent(b, p):
    """Across positions, steps, call sites and trainers."""
    size, layer = 2**16, nn.Dropout(p)
    w = b.param("w", np.ones(size, "float32"))
    metrics = {"first": layer(w) > 0, "second": layer(w) > 0}
    masks = []
    for trainer in [Trainer(w.sum(), optim.SGD(lr=0), metrics=metrics) for _ in range(2)]:
        for _ in range(8):
            trainer.step({})
            masks += trainer.metrics.values()
    masks += [b.run(metrics["first"], training=True) for _ in range(2)]
    noise = 5 / size**0.5
    assert_allclose(np.mean(masks, axis=1), 1 - p, atol=noise / 2)
    assert_allclose(np.corrcoef(masks), np.eye(len(masks)), atol=noise)
    power = np.abs(np.fft.fft(masks[0] - masks[0].mean())) ** 2
    assert np.abs(np.fft.ifft(power)[1:]).max() / power.mean() < 1.2 * noise  # at every distance


def test_dropout_at_its_ends(b):
    x = b.constant(np.ones(50_000, "float32"))
    assert [b.run(nn.Dropout(p)(x), training=True).sum() for p in (0, 1)] == [50_000, 0]


def test_embedding(b):
    ids, layer = b.input("ids", "int32", ["N", 2]), nn.Embedding(3, 2, padding_idx=0, name="table")
    y = layer(ids)
    feeds = {"ids": [[0, 2], [2, 1]]}
    assert_array_equal(b.get_weights()["table.weight"][0], 0)
    b.set_weights({"table.weight": sample(3, 2)})
    before = b.get_weights()["table.weight"]
    assert_array_equal(b.run(y, feeds), before[feeds["ids"]])
    Trainer(y.sum(), optim.SGD(lr=1)).step(feeds)
    assert_allclose(before - b.get_weights()["table.weight"], [[0, 0], [1, 1], [2, 2]], rtol=1e-6)
    for wrong in (-1, 3):
        with pytest.raises(FeedError, match="from 0 to 2"):
            b.run(y, {"ids": [[0, wrong]]})


def test_sequential_lists_each_weight_once(b):
    shared = nn.Linear(2)
    model = nn.Sequential(shared, nn.Dropout(), nn.Sequential(shared, nn.BatchNorm()))
    model(b.input("x", "float32", ["N", 2]))
    assert [weight.name for weight in model.parameters()] == list(b.params)
    assert (model[0], len(model)) == (shared, 3)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: nn.Linear(0), "out_features is 0"),
        (lambda x: nn.Dropout(1.5), "from 0 to 1"),
        (lambda x: nn.Linear(2).parameters(), "first call"),
        (lambda x: nn.Linear(2)(x.T), "fixed size"),
        (lambda x: nn.Linear(2)(x.astype("int64")), "needs floats"),
        (lambda x: nn.Linear(2)(np.zeros(2)), "Expected a Value"),
        (lambda x: nn.Conv(2, 3)(x[:, 0]), "spatial"),
        (lambda x: nn.Conv(2, (3, 3))(x), "1 spatial axes"),
        (lambda x: nn.Conv(2, 3, stride=2, padding="same")(x), "stride of 1"),
        (lambda x: nn.Conv(2, 3, groups=3)(x), "group=3"),
        (lambda x: nn.Embedding(2, 3)(x), "integer"),
        (lambda x: nn.LayerNorm(5)(x), r"\[5\]"),
        (lambda x: [layer(part) for layer in [nn.BatchNorm()] for part in (x, x[:, :1])], "another layer"),
        (lambda x: nn.Sequential([nn.Linear(2)]), "each as an argument"),
    ],
)
def test_misuse(b, use, message):
    with pytest.raises((BuildError, VerifyError), match=message):
        use(b.input("x", "float32", ["N", 4, 6]))


def test_conv_transpose(b):
    feeds = {"x": sample(1, 2, 3, dtype="float32")}
    y = nn.ConvTranspose(4, 3, stride=2, padding=1, output_padding=1)(*declare(b, feeds))
    weight, bias = b.get_weights().values()
    expected = np.zeros((4, 7)) + bias[:, None]
    for position in range(3):
        expected[:, 2 * position : 2 * position + 3] += np.einsum("i,iok->ok", feeds["x"][0, :, position], weight)
    assert_allclose(b.run(y, feeds)[0], expected[:, 1:], atol=1e-6)


def test_group_norm_of_values_near_1000(b):
    feeds = {"x": 1000 + sample(2, 4, 3, dtype="float32")}
    y = nn.GroupNorm(2, name="it")(b.input("x", "float32", ["N", 4, "T"]))
    b.set_weights({"it.weight": sample(4), "it.bias": sample(4, seed=1)})
    groups = feeds["x"].astype("float64").reshape(2, 2, 6)
    standard = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    assert_allclose(b.run(y, feeds), standard.reshape(2, 4, 3) * sample(4, 1) + sample(4, 1, seed=1), atol=5e-4)


def test_rms_norm(b):
    x = sample(2, 4, 3)
    y = nn.RMSNorm([4, 3], eps=0.1, name="it")(b.constant(x))
    b.set_weights({"it.weight": sample(4, 3)})
    assert_allclose(b.run(y), x / np.sqrt((x * x).mean((1, 2), keepdims=True) + 0.1) * sample(4, 3), rtol=1e-12)
