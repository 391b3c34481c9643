"""`summary`, against worked examples and PyTorch's count of FLOPs."""

import numpy as np
import onnx
import pytest
from hypothesis import Phase, assume, given, settings
from rule_cases.parsing import parse

from builder import Builder, BuildError, Trainer, losses, nn, optim, summary
from builder._cli import main
from builder.testing import conditional_graphs
from verify import VerifyError

K = 4000  # the bytes of 1,000 floats


def ones(*shape):
    return np.ones(shape, np.float32)


def row(report, name):
    return next(" ".join(line.split()) for line in str(report).splitlines() if line.split()[:1] == [name])


def cnn(b):
    x = b.input("x", "float32", ["N", 3, "H", "W"])
    h = nn.Conv(8, 3, stride=2, name="stem")(x).relu()
    return nn.Linear(10, name="head")(nn.BatchNorm(name="norm")(h).mean(axis=(2, 3)))


def test_layers_weights_and_flops(b):
    report = summary(cnn(b), {"x": [2, 3, 9, 11]})
    assert row(report, "stem") == "stem Conv float32 [2, 8, 4, 5] 224 17,280"
    assert row(report, "head") == "head Gemm float32 [2, 10] 90 320"
    assert report.weights == 224 + 16 + 90
    assert report.flops == 17_280 + 3 * 320 + 320


def test_open_sizes_stay_symbolic(b):
    report = summary(nn.Linear(5, name="fc")(b.input("x", "float32", ["N", 300])))
    assert row(report, "fc") == "fc Gemm float32 [N, 5] 1,505 3,000*N"
    assert (report.flops, report.peak_bytes) == (None, None)
    assert "until the sizes of x are pinned" in str(report)


def test_a_file_a_model_and_a_builder_agree_and_stay_as_they_were(b, tmp_path):
    y = cnn(b)
    b.save(tmp_path / "m.onnx", {"y": y})
    model, imported, values = onnx.load(tmp_path / "m.onnx"), Builder.from_onnx(tmp_path / "m.onnx"), list(b.values)
    reports = [summary(each, {"x": [2, 3, 9, 11]}) for each in (y, {"y": y}, tmp_path / "m.onnx", model, imported)]
    assert len({(report.weights, report.flops, row(report, "stem")) for report in reports}) == 1
    assert model == onnx.load(tmp_path / "m.onnx")
    assert list(b.values) == values
    assert str(y.shape[0]) == str(imported.outputs["y"].shape[0]) == "N"


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "multiply_adds"),
    [
        ("MatMul", [(7, 2, 3), (3, 5)], {}, 7 * 2 * 3 * 5),
        ("MatMul", [(3,), (3,)], {}, 3),
        ("Gemm", [(3, 2), (5, 3)], {"transA": 1, "transB": 1}, 2 * 3 * 5),
        ("Conv", [(2, 4, 9), (6, 2, 3)], {"group": 2}, 2 * 6 * 7 * 2 * 3),
        ("ConvTranspose", [(2, 4, 5), (4, 3, 2)], {"strides": [2]}, 2 * 4 * 5 * 3 * 2),
        ("Einsum", [(7, 2, 3), (7, 5, 3)], {"equation": "bik,bjk->bij"}, 7 * 2 * 3 * 5),
        ("LSTM", [(7, 2, 3), (1, 20, 3), (1, 20, 5)], {"hidden_size": 5}, 7 * 2 * 20 * 8),
        ("Attention", [(2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 6)], {}, 2 * 4 * 3 * 5 * (8 + 6)),
    ],
)
def test_products(op, shapes, attrs, multiply_adds):
    b = Builder(opset=23)
    (y,) = b.emit(op, [b.input(f"x{i}", "float32", shape) for i, shape in enumerate(shapes)], attrs)
    assert summary(y).flops == 2 * multiply_adds


def test_a_value_is_freed_after_its_last_use(b):
    x = b.input("x", "float32", [1000])
    h = first = x.sin()
    for _ in range(10):
        h = h.sin()
    assert summary(h).peak_bytes == K + 2 * K
    assert summary(h + first).peak_bytes == summary([h, first]).peak_bytes == K + 3 * K


def test_a_view_keeps_its_input_alive(b):
    view = b.input("x", "float32", [1, 10, 100]).sin().flatten()
    assert summary(view).peak_bytes == K + K
    assert summary(view.sin().sin() + view).peak_bytes == K + 3 * K


@pytest.mark.parametrize("heavy_first", [True, False])
def test_only_the_heavier_branch_counts_and_captures_live_to_the_end(b, heavy_first):
    x, flag = b.input("x", "float32", [1000]), b.input("flag", "bool", [])
    early, other = x.sin(), x.cos()

    def heavy():
        h = early.sin()
        return h.sin().sin() + h

    sides = [heavy, other.sin] if heavy_first else [other.sin, heavy]
    with b.if_(flag) as cond:
        cond.yield_(sides[0]())
    with cond.else_():
        cond.yield_(sides[1]())
    report = summary(cond.result())
    assert report.peak_bytes == (K + 1) + 2 * K + 3 * K
    assert report.flops == 2000 + 4000


def experts(count):
    b = Builder()
    x, which = b.input("x", "float32", ["N", 1000]), b.input("which", "int64", [])
    h = x * b.param("w", ones(1))
    with b.if_(which == 0) as cond:
        cond.yield_(h.sin().sin().sin())
    for index in range(1, count - 1):
        with cond.elif_(which == index):
            cond.yield_(h.sin().sin().sin())
    with cond.else_():
        cond.yield_(h.sin().sin().sin())
    return summary(Trainer(cond.result().sum(), optim.SGD(lr=0.1)), {"x": [10, None]})


def test_a_step_keeps_the_intermediates_of_one_branch_only():
    two, five = experts(2), experts(5)
    assert two.peak_bytes >= 10 * K * 5  # x, h, two results that the backward pass reads, and a cotangent
    assert five.peak_bytes - two.peak_bytes < K
    assert five.flops == two.flops


def test_pinned_sizes_decide_a_branch(b):
    x = b.input("x", "float32", ["N"])
    with b.if_(x.length(0) > 10) as cond:
        cond.yield_(x.sin().sin().sin())
    with cond.else_():
        cond.yield_(x.sin())
    assert [summary(cond.result(), {"x": [n]}).flops for n in (10, 11)] == [10, 33]


def test_sizes_that_a_branch_cannot_take_are_an_error_only_if_it_is_sure_to_run(b):
    x = b.input("x", "float32", [1, 1, "W"])

    def filtered(condition):
        with b.if_(condition) as cond:
            cond.yield_(nn.Conv(1, 9)(x).sin().sum())
        with cond.else_():
            cond.yield_(x.sum())
        return cond.result()

    assert summary(filtered(x.sum() > 0), {"x": [1, 1, 2]}).flops is None
    assert summary(filtered(x.length(2) > 8), {"x": [1, 1, 2]}).flops == 2
    with pytest.raises(VerifyError, match="Conv"):
        summary(filtered(x.length(2) > 1), {"x": [1, 1, 2]})


def test_a_loop_counts_each_trip_and_holds_one(b):
    xs = b.input("xs", "float32", ["T", 1000])
    with b.loop(xs.length(0), carry=[xs.sum(0)]) as loop:
        h = loop.carried[0].sin()
        loop.yield_(h, collect=[h])
    report = summary(loop.results(), {"xs": [7, 1000]})
    assert report.flops == 7000 + 7000
    assert 0 <= report.peak_bytes - (7 * K + 7 * K + 3 * K) < 100


def test_pinning_a_step_gives_every_size(b):
    loss = losses.cross_entropy(nn.Dropout()(cnn(b)), b.input("label", "int64", ["N"]))
    fixed = Builder()
    fixed_input = fixed.input
    fixed.input = lambda name, dtype, _: fixed_input(name, dtype, {"x": [4, 3, 9, 11], "label": [4]}[name])
    fixed_loss = losses.cross_entropy(nn.Dropout()(cnn(fixed)), fixed.input("label", "int64", None))
    pinned = summary(Trainer(loss, optim.Adam()), {"x": [4, 3, 9, 11]})
    static = summary(Trainer(fixed_loss, optim.Adam()))
    assert row(pinned, "label") == "label input int64 [4]"
    assert pinned.flops == pytest.approx(static.flops, rel=0.25)
    assert pinned.peak_bytes == pytest.approx(static.peak_bytes, rel=0.5)


@pytest.mark.slow
@settings(max_examples=15, phases=[Phase.generate])
@given(conditional_graphs())
def test_the_gradients_of_a_graph_with_known_sizes_have_totals_too(case):
    shapes = {name: np.shape(array) for name, array in case.feeds.items()}
    forward, whole = summary(case.y, shapes), summary([case.y, *case.builder.grad(case.y, case.xs)], shapes)
    assume("?" not in str(forward) and "unknown" not in str(forward))  # as after branches that differ in shape
    assert forward.flops <= whole.flops
    assert forward.peak_bytes <= whole.peak_bytes


def test_what_is_unknown_is_said(b):
    x = b.input("x", "float32", [1000])
    (custom,) = b.custom_op("my", "Op", [x.sin()], outputs=[("float32", [1000])])
    assert (summary(custom).flops, summary(custom).peak_bytes) == (None, 3 * K)
    assert "FLOPs: 1,000 + ?" in str(summary(custom))
    found = summary(b.op.NonZero(x))
    assert found.peak_bytes is None
    assert "at least" in str(found)
    assert "for lack of a size: NonZero_0" in str(found)


@pytest.mark.parametrize(
    ("shapes", "error", "words"),
    [
        ({"xx": [1]}, BuildError, "no such input"),
        ({"x": [1, 3]}, BuildError, "cannot have the shape"),
        ({"x": [1, 4, 9, 9]}, BuildError, "cannot have the shape"),
        ({"x": [1, 3, 9, 9], "label": [2]}, BuildError, "one number for each named size"),
        ({"x": [-1, 3, 9, 9]}, BuildError, "0 or more"),
        ({"x": 3}, BuildError, "list of sizes"),
        ([1, 3, 9, 9], BuildError, "Give a dict"),
        ({"x": [1, 3, 2, 2]}, VerifyError, "Conv .* at test_summary.py"),
    ],
)
def test_bad_shapes(b, shapes, error, words):
    b.input("label", "int64", ["N"])
    with pytest.raises(error, match=words):
        summary(cnn(b), shapes)


@pytest.mark.parametrize("subject", [3, [], {}, [1], Builder()])
def test_bad_subjects(subject):
    with pytest.raises(BuildError, match="Pass"):
        summary(subject)


def test_the_command(tmp_path, capsys):
    model = parse("g (float[N, 3] x, float[3, 2] w) => (y) { y = MatMul (x, w) }")
    model.graph.node[0].name = "/[red]a\x1b[2J\nb\\/MatMul"
    path = str(tmp_path / "m.onnx")
    onnx.save(model, path)
    assert main(["summary", path, "--shape", "x=5,3"]) == 0
    printed = capsys.readouterr().out
    assert row(printed, r"[red]a\x1b[2J\nb" + "\\").endswith("MatMul float32 [5, 2] 60")
    assert "\x1b" not in printed + str(summary(model, {"x": [5, 3]}))
    assert main(["summary", path, "--shape", "z=5"]) == 1
    assert main(["summary", str(tmp_path / "absent.onnx")]) == 2


@pytest.mark.slow
def test_flops_of_a_pytorch_export(tmp_path):
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    layers = torch.nn.Conv2d(4, 6, 3, 2, groups=2), torch.nn.ConvTranspose2d(6, 5, 2, 2), torch.nn.Flatten()
    model, x = torch.nn.Sequential(*layers, torch.nn.Linear(320, 7)), torch.ones(3, 4, 9, 9)
    with FlopCounterMode(display=False) as counter:
        model(x)
    with pytest.warns(DeprecationWarning):  # noqa: PT030
        torch.onnx.export(model, (x,), tmp_path / "m.onnx", dynamo=False)
    report = summary(tmp_path / "m.onnx")
    assert report.flops == counter.get_total_flops()
    assert report.weights == sum(weight.numel() for weight in model.parameters())
