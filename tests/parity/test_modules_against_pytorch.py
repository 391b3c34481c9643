"""Modules, the layers without weights and the losses, against PyTorch in values and gradients."""

import itertools

import numpy as np
import pytest
from helpers import assert_shape_fits, run_model, sample
from numpy.testing import assert_allclose

from builder import Builder, FeedError, Trainer, losses, nn, optim

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch", reason="the comparison needs PyTorch")
F = torch.nn.functional


def compare(ours, theirs, *arrays, shapes=None, opset=None, differentiate=1):
    """Compares the results, and the gradients for the first `differentiate` arrays."""
    b, feeds = Builder(), {f"x{index}": np.asarray(array) for index, array in enumerate(arrays)}
    shapes = shapes or [array.shape for array in feeds.values()]
    xs = [b.input(name, array.dtype, shape) for (name, array), shape in zip(feeds.items(), shapes, strict=True)]
    tensors = [torch.tensor(array, requires_grad=index < differentiate) for index, array in enumerate(feeds.values())]
    y, expected = ours(*xs), theirs(*tensors)
    seed = np.asarray(sample(*expected.shape, seed=5), y.dtype)
    expected.backward(torch.tensor(seed))
    found, *grads = b.run(
        [y, *b.grad(y, xs[:differentiate], b.input("seed", y.dtype, seed.shape))], feeds | {"seed": seed}
    )
    assert_shape_fits(y, found)
    assert found.shape == expected.shape
    for own, wanted in zip([found, *grads], [expected.detach(), *(t.grad for t in tensors)], strict=False):
        assert_allclose(own, wanted, rtol=1e-4, atol=2e-5)
    if opset:
        assert_allclose(run_model(b.to_onnx({"y": y}, opset), feeds)["y"], found, rtol=1e-5, atol=1e-6)


def make_gpt(lib):
    """One model, written for either library."""
    ours = lib is nn

    def linear(features_in, features_out, **options):
        return lib.Linear(*[features_in] * (not ours), features_out, **options)

    class Block(lib.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm() if ours else lib.BatchNorm1d(4)
            self.attention = lib.MultiheadAttention(*[6] * (not ours), 2, batch_first=True)
            self.mlp = lib.Sequential(linear(6, 8), lib.GELU(), lib.Sequential(linear(8, 6)))

        def forward(self, x):
            return self.mlp(x + self.attention(self.norm(x), x, x)[0])

    class Model(lib.Module):
        def __init__(self):
            super().__init__()
            shared, places = Block(), sample(4, 6, dtype="float32")
            self.body = lib.ModuleDict({"words": lib.Embedding(9, 6), "h": lib.ModuleList([shared, Block(), shared])})
            self.places = self.param("places", 0 * places) if ours else lib.Parameter(torch.tensor(places))
            self.head = linear(6, 9, bias=False)
            self.body.words.weight = self.head.weight

        def forward(self, tokens):
            x = self.body.words(tokens) + self.places
            for block in self.body["h"]:
                x = block(x)
            return self.head(x)

    return Model()


def test_a_state_dict_loads_as_it_is_and_trains_alike(b):
    torch.manual_seed(0)
    twin, model, tokens = make_gpt(torch.nn), make_gpt(nn), np.arange(12).reshape(3, 4) % 9
    x = b.input("tokens", "int64", ["N", 4])
    trainer = Trainer(losses.cross_entropy(model(x), x, axis=-1), optim.SGD(0.1))
    b.set_weights(twin.state_dict())
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in twin.named_parameters()]
    trainer.step({"tokens": tokens})
    F.cross_entropy(twin(torch.tensor(tokens)).transpose(1, 2), torch.tensor(tokens)).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    expected = {name: array for name, array in twin.state_dict().items() if "num_batches" not in name}
    assert model.state_dict().keys() == expected.keys()
    for name, array in model.state_dict().items():
        assert_allclose(array, expected[name], atol=1e-5, err_msg=name)


def test_a_weight_that_is_read_twice_loads_from_two_names(b):
    words = nn.Embedding(9, 6, name="body.words")
    words(b.constant([0])) @ words.weight.T
    tied = {name: array for name, array in make_gpt(torch.nn).state_dict().items() if array.shape == (9, 6)}
    b.set_weights(tied)
    assert_allclose(b.run(words.weight), tied["head.weight"])


SPATIAL = [
    ("MaxPool", (2,), {}),
    ("MaxPool", (3, 2, 1), {"ceil_mode": True}),
    ("MaxPool", (2, 3, 1, 2), {"ceil_mode": True}),
    ("MaxPool", ((2, 3), (3, 1)), {"ceil_mode": True}),
    ("AvgPool", (3, 2, 1), {}),
    ("AvgPool", (3, 3, 1), {"ceil_mode": True}),
    ("AvgPool", (2, 3, 1), {"ceil_mode": True, "count_include_pad": False}),
    *(
        (kind, (size,), {})
        for kind in ("AdaptiveAvgPool", "AdaptiveMaxPool")
        for size in (1, (3, 5), (None, 4), (11, 1))
    ),
    *(
        ("Upsample", (), {"mode": mode, **size})
        for mode in ("nearest", "bilinear", "bicubic")
        for size in ({"scale_factor": (2, 3)}, {"scale_factor": (0.7, 1.5)}, {"size": (1, 26)})
    ),
    ("Upsample", (None, 1.7, "bilinear", True), {}),
    ("Upsample", (None, 1.1, "bilinear"), {}),
    ("Flatten", (), {}),
    ("Flatten", (0, -2), {}),
    ("Unflatten", (3, (-1, 2)), {}),
    ("PixelShuffle", (2,), {}),
]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(("kind", "args", "options"), SPATIAL, ids=str)
def test_spatial_layers(kind, args, options, symbolic):
    theirs = getattr(torch.nn, f"{kind}2d", None) or getattr(torch.nn, kind)
    x = sample(2, 4, 7, 10, dtype="float32").round(0 if "Max" in kind else 3)  # with ties
    shape = ["N", 4, "H", "W"] if symbolic else x.shape
    compare(getattr(nn, kind)(*args, **options), theirs(*args, **options), x, shapes=[shape], opset=13)


@pytest.mark.parametrize("rank", [1, 3])
def test_other_ranks(rank):
    x, mode = sample(2, 2, *[5] * rank, dtype="float32"), "linear" if rank == 1 else "trilinear"
    for kind, args in [("MaxPool", (3, 2, 1)), ("AvgPool", (2,)), ("AdaptiveAvgPool", (3,)), ("AdaptiveMaxPool", (2,))]:
        compare(getattr(nn, kind)(*args), getattr(torch.nn, f"{kind}{rank}d")(*args), x)
    compare(nn.Upsample(7, mode=mode), torch.nn.Upsample(7, mode=mode), x)
    compare(nn.InstanceNorm(), getattr(torch.nn, f"InstanceNorm{rank}d")(2), x)


@pytest.mark.parametrize(
    ("kind", "args"),
    [(kind, ()) for kind in "Identity ReLU ReLU6 Sigmoid Tanh SiLU Softplus Mish Hardswish GELU PReLU".split()]  # noqa: SIM905
    + [("LeakyReLU", (0.2,)), ("ELU", (2.0,)), ("Softmax", (0,)), ("LogSoftmax", (1,)), ("PReLU", (4,))],
    ids=str,
)
def test_activations(kind, args):
    x = np.array([[-30, -3, -0.5, 0], [1, 3, 6, 30]], "float32")
    compare(getattr(nn, kind)(*args), getattr(torch.nn, kind)(*args), x, opset=13)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses(reduction):
    def check(name, *arrays, differentiate=2, **options):
        options["reduction"] = reduction
        ours = options | ({"axis": 1} if name == "nll_loss" else {})
        theirs = {key: torch.tensor(item) if key == "weight" else item for key, item in options.items()}
        compare(
            lambda *xs: getattr(losses, name)(*xs, **ours),
            lambda *xs: getattr(F, name)(*xs, **theirs),
            *arrays,
            differentiate=differentiate,
        )

    x, target = np.array([[0, 2, -2, 1e200], [0.5, -7, 1, 3]]), np.array([[0, 0, 0, 0], [1, 1, 0, 0.5]])
    check("l1_loss", x, target)
    check("huber_loss", x, target, delta=2.0)
    check("smooth_l1_loss", x, target, beta=0.7)
    check("smooth_l1_loss", x, target, beta=0.0)
    logs, labels = sample(2, 3, 4), np.array([[0, 2, -100, 1], [2, 2, 1, -100]])
    logs[0, 0, 2] = -np.inf  # where the label is ignored
    check("nll_loss", logs, labels, differentiate=1)
    check("nll_loss", logs, labels, differentiate=1, weight=np.array([1, 0, 2.5]))
    if reduction != "mean":  # PyTorch warns of that one
        check("kl_div", sample(2, 4), target, differentiate=1)
    reduction = "batchmean" if reduction == "mean" else reduction
    check("kl_div", sample(2, 4), target + 0.1)
    check("kl_div", sample(2, 4), target, log_target=True)


TARGETS, FRAMES, LENGTHS = (
    np.array([[1, 1, 2], [3, -1, 99], [2, 1, 2], [-1, -1, -1], [3, 3, 3]]),
    [6, 4, 3, 2, 4],
    [3, 1, 3, 0, 3],
)


def ctc(module, **options):
    return lambda logits, *rest: module.ctc_loss(logits.log_softmax(-1), *rest, **options)


@pytest.mark.parametrize(("reduction", "joined"), list(itertools.product(["mean", "sum", "none"], [False, True])))
def test_ctc_loss(reduction, joined):
    """The sequences have repeats, padding, no spare frame, no label, and too few frames."""
    targets = np.concatenate([row[:n] for row, n in zip(TARGETS, LENGTHS, strict=True)]) if joined else TARGETS
    shapes = [["T", "N", 4], ["L"] if joined else ["N", "S"], ["N"], ["N"]] if reduction != "sum" else None
    ours, theirs = (ctc(module, reduction=reduction, zero_infinity=True) for module in (losses, F))
    compare(ours, theirs, sample(6, 5, 4) * 3, targets, FRAMES, LENGTHS, shapes=shapes, opset=13)


def test_ctc_loss_of_one_long_sequence():
    ours, theirs = (ctc(module, blank=3) for module in (losses, F))
    compare(ours, theirs, sample(150, 4, dtype="float32"), np.arange(40) % 3, 140, 40)


def test_ctc_loss_at_the_edges(b):
    logs = b.input("logs", "float32", ["T", "N", 2])
    targets, frames, lengths = (b.input(n, "int32", s) for n, s in [("t", ["N", "S"]), ("f", ["N"]), ("l", ["N"])])
    loss = losses.ctc_loss(logs, targets, frames, lengths, reduction="none")
    certain = np.array([[[-np.inf, 0]], [[np.nan, np.nan]]])
    feeds = {"logs": certain, "t": [[1]], "f": [1], "l": [1]}
    found, grad = b.run([loss, *b.grad(loss, logs)], feeds)
    assert (found.tolist(), grad.tolist()) == ([0], [[[0, -1]], [[0, 0]]])
    assert b.run(loss, feeds | {"f": [0]}) == b.run(loss, feeds | {"l": [0]}) == np.inf
    assert b.run(loss, {"logs": certain[:0], "t": np.zeros((1, 0), int), "f": [0], "l": [0]}) == 0
    assert b.run(loss, {"logs": certain[:, :0], "t": np.zeros((0, 2), int), "f": [], "l": []}).shape == (0,)
    for wrong, message in [({"t": [[-1]]}, "a label"), ({"f": [3]}, "input_lengths"), ({"l": [2]}, "target_lengths")]:
        with pytest.raises(FeedError, match=message):
            b.run(loss, feeds | wrong)
