"""The nodes that WebGPU's kernels get wrong or lack, judged by the CPU."""

import numpy as np
import pytest
from gpu_models import WEBGPU
from helpers import choose, declare, sample
from numpy.testing import assert_allclose
from rule_cases.parsing import parse

import verify
from builder import Builder, FeedError, RunError

pytestmark = pytest.mark.slow

EDGES = np.float32([0, 0.5, -0.5, 2, -3, 100, np.inf, -np.inf, np.nan])
ROWS = np.float32([[1, -np.inf, -np.inf], [1000, 1000, -5], [-1000, -1001, -1002], [np.nan, 1, 2]])


def floats(*shape):
    return sample(*shape, dtype="float32")


def assert_as_on_the_cpu(b, ys, feeds):
    for found, expected in zip(b.run(ys, feeds, providers=WEBGPU), b.run(ys, feeds), strict=True):
        assert_allclose(found, expected, rtol=5e-4, atol=2e-4, strict=True)


def in_a_branch(b, x):
    """The constant 1 is read on the device outside the branch, and on the host inside it."""
    return choose(b, x.sum() > -9, lambda: b.op.Pad(x, [1, -1], 1.0), lambda: -x) * (x + 1)


def in_a_loop(b, x):
    with b.loop(3, carry=[x]) as loop:
        (carried,) = loop.carried
        loop.yield_(b.op.Softsign(carried + 1) * x)
    return loop.result() + 1


CASES = {
    "log": (lambda b, x: x.log(), EDGES),
    "relu": (lambda b, x: x.relu(), EDGES),
    "clip": (lambda b, x: x.clip(-1, 1), EDGES),
    "tanh": (lambda b, x: x.tanh(), EDGES),
    "sign": (lambda b, x: b.op.Sign(x), EDGES),
    "atanh": (lambda b, x: b.op.Atanh(x), EDGES),
    **{f"power {e}": (lambda b, x, e=e: b.op.Pow(x, np.float32(e)), np.delete(EDGES, 7)) for e in (0.5, -1, 1.5, 3)},
    "integer power": (lambda b, x: b.op.Pow(x, x + 8), np.int32([3, 2, 7])),
    "softmax": (lambda b, x: x.softmax(), ROWS),
    "log softmax": (lambda b, x: x.log_softmax(), ROWS),
    "logsumexp": (lambda b, x: b.op.ReduceLogSumExp(x, [1]), ROWS[:3]),
    "top k": (lambda b, x: b.emit("TopK", [x, [2]], {}, 2)[1], ROWS[:3]),
    "layer norm": (lambda b, x: b.op.LayerNormalization(x, np.ones(64, "f")), floats(2, 64) + 300),
    "long mean": (lambda b, x: x.mean(), np.full(2**17 + 5, 0.1, "f")),
    "no axes": (lambda b, x: b.op.ReduceL1(x, noop_with_empty_axes=1), floats(3)),
    "einsum": (lambda b, x: b.op.Einsum(x, x[:1], equation="ab,ab->a"), floats(2, 3)),
    "an If of int64": (lambda b, x: choose(b, x > 0, lambda: x + x, lambda: x), np.array(-3)),
}
DIFFERENTIATED = {
    "pads at the end": (lambda b, x: b.op.Conv(x, floats(4, 2, 1, 1), pads=[0, 0, 0, 1]), (1, 2, 3, 3)),
    "a whole image": (lambda b, x: b.op.Conv(x, floats(1, 1, 2), auto_pad="SAME_UPPER"), (1, 1, 2)),
    "groups": (lambda b, x: b.op.Conv(x, floats(4, 1, 2, 2), group=2), (1, 2, 3, 3)),
    "groups in 3D": (lambda b, x: b.op.Conv(x, floats(2, 1, 1, 2, 2), group=2), (1, 2, 2, 2, 3)),
    "pool": (lambda b, x: b.op.MaxPool(x.round(), kernel_shape=[3, 2], pads=[1, 1, 1, 0]) * x, (1, 2, 4, 3)),
    "dilated pool": (lambda b, x: b.op.MaxPool(x, kernel_shape=[2], dilations=[2]), (1, 2, 5)),
    "tied pool": (lambda b, x: b.op.MaxPool(x - x.detach(), kernel_shape=[2, 2], strides=[2, 2]), (1, 1, 4, 4)),
    "a shared constant": (in_a_branch, (4,)),
    "a large shared constant": (lambda b, x: with_a_table(b, x, b.constant(floats(3000))), (3000,)),
    "a loop": (in_a_loop, (4,)),
}


def with_a_table(b, x, table):
    return choose(b, x.max() > 0, lambda: b.op.Softsign(table) * x, lambda: -x) * table


@pytest.mark.parametrize(("make", "array"), CASES.values(), ids=CASES)
def test_a_node(b, make, array):
    assert_as_on_the_cpu(b, [make(b, *declare(b, {"x": array}))], {"x": array})


@pytest.mark.parametrize(("make", "shape"), DIFFERENTIATED.values(), ids=DIFFERENTIATED)
def test_a_node_and_its_gradient(b, make, shape):
    feeds = {"x": floats(*shape)}
    (x,) = declare(b, feeds)
    y = make(b, x)
    assert_as_on_the_cpu(b, [y, *b.grad(((y + 1) * (y + 1)).sum(), x)], feeds)


def test_indices_are_checked(b):
    y = b.op.Gather(b.input("x", "float32", ["N"]), b.input("i", "int64", ["M"]))
    assert b.run(y, {"x": [1, 2, 3], "i": [-3, 2]}, providers=WEBGPU).tolist() == [1, 3]
    for index in (3, -4, 2**32):
        with pytest.raises(FeedError, match="out of range"):
            b.run(y, {"x": [1, 2, 3], "i": [0, index]}, providers=WEBGPU)


def test_a_node_with_a_name_of_two_lines_is_kept_on_the_cpu():
    model = parse("g (float[2] x) => (float[2] y) { y = Atanh (x) }")
    model.graph.node[0].name = "two\nlines"
    b = Builder.from_onnx(model)
    assert np.isnan(b.run(b.outputs["y"], {"x": [2, -3]}, providers=WEBGPU)).all()


def test_an_option_that_gives_wrong_results_is_refused(b):
    with pytest.raises(RunError, match="low 32 bits"):
        b.run(b.constant(1.0), providers=[(*WEBGPU, {"enableInt64": "1"})])


def test_the_checker_names_the_nodes_that_fall_back():
    model = parse("""g (float[4] x, double[4] d) => (y, z) <float[4] c = {1, 2, 3, 4}> {
        folded = Softsign (c)  sum = Add (x, folded)  [slow] y = Round (sum)  [lacking] z = Erf (d)
    }""")
    found = [(finding.rule, finding.node) for finding in verify.check(model, provider=WEBGPU[0])]
    assert found == [("provider.fallback", "slow"), ("provider.kernel", "lacking")]
