"""The smallest graphs on which a runtime is wrong without a portable form, judged by NumPy."""

import numpy as np
import pytest
from helpers import choose, op_types, run_model, sample
from numpy.testing import assert_allclose, assert_array_equal
from other_runtimes import RUNTIMES, load

import builder
from builder import Builder, Trainer, nn, optim

WITH_LOOPS = ["reference", "openvino"]
EDGES = [0, 1, 2**15 - 1, 2**24 + 1, 2**31 - 60, 2**31 - 1, 2**31, 2**31 + 1, 2**32 - 2**15 - 1, 2**32 - 1]


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_unsigned_arithmetic_is_exact(b, runtime, opset):
    def mix(x):
        return x >> 8, x >> 15, x * (x >> 15) * 0x9E3779B1 + 0xFFFF0001

    bits = np.concatenate([np.array(EDGES, np.uint32), np.random.default_rng(0).integers(2**32, size=9999, dtype="u4")])
    model = b.to_onnx(dict(zip("abc", mix(b.input("x", "uint32", ["N"])), strict=True)), opset)
    for found, expected in zip(load(runtime, model)({"x": bits}).values(), mix(bits), strict=True):
        assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_every_key_gives_the_trainers_mask(b, runtime, opset):
    dropped = nn.Dropout(0.25)(b.input("x", "float32", ["N"]) * b.param("w", 1.0))
    trainer = Trainer(dropped.mean(), optim.SGD(0.0), metrics={"dropped": dropped})
    step, feeds = load(runtime, trainer.step_model(opset)), {"x": np.ones(5000, np.float32)}
    for key in EDGES:
        trainer.load_state({"optim.random_key": np.uint32(key)}, strict=False)
        results = step(feeds | trainer.state())
        trainer.step(feeds)
        assert_array_equal(results["metric.dropped"] > 0, trainer.metrics["dropped"] > 0)
        assert results["next.optim.random_key"] == (key + 1) % 2**32


def _branch(b, x):
    with b.if_(x.mean() > 0) as cond:
        cond.yield_(x + 1)
    with cond.else_():
        cond.yield_(x - 1)
    return cond.result()


def _loop(b, x):
    with b.loop(2, carry=[x]) as loop:
        loop.yield_(loop.carried[0] + 0.5)
    return loop.result()


def _scan(b, x):
    with b.scan(b.constant([0.25, 0.75]), carry=[x]) as loop:
        loop.yield_(loop.carried[0] + loop.slices[0])
    return loop.result()


@pytest.mark.parametrize("add_one", [_branch, _loop, _scan])
def test_a_subgraphs_result_survives_a_growing_batch(b, add_one):
    wide = add_one(b, b.input("x", "float32", ["N", 4])).sum(1, keepdims=True) * np.ones(4096, np.float32)
    run = load("openvino", b.to_onnx({"y": wide.softmax(1).sum(1) + wide.mean(1)}))
    for rows in (3, 3, 50):
        assert_allclose(run({"x": np.ones((rows, 4), np.float32)})["y"], np.full(rows, 9), rtol=1e-3)


@pytest.mark.parametrize("dtype", ["bool", "int32", "int64", "uint8", "float32"])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_an_if_passes_on_any_dtype(b, runtime, dtype):
    x, y = (b.input(name, dtype, ["N", 2]) for name in "xy")
    model = b.to_onnx({"z": choose(b, b.input("first", "bool", []), lambda: x, lambda: y)})
    array = np.array([[0, 2**24 + 1], [3, 0]]).astype(dtype)
    found = load(runtime, model)({"x": array, "y": array[::-1].copy(), "first": True})["z"]
    assert_array_equal(found, array, strict=True)


@pytest.mark.parametrize("shape", [(), (2,), (2, 3), (2, 1, 3)])
@pytest.mark.parametrize("runtime", WITH_LOOPS)
def test_a_while_loop_stacks_rows_of_any_rank(b, runtime, shape):
    x = b.input("x", "float32", ["N", *shape[1:]] if shape else [])
    with b.loop(while_=x.max() < 8, carry=[x]) as loop:
        doubled = loop.carried[0] * 2
        loop.yield_(doubled, collect=[doubled], while_=doubled.max() < 8)
    found = load(runtime, b.to_onnx({"y": loop.results()[1]}))({"x": np.ones(shape, np.float32)})["y"]
    assert_array_equal(found, np.stack([np.full(shape, value, np.float32) for value in (2, 4, 8)]), strict=True)


@pytest.mark.parametrize("runtime", WITH_LOOPS)
def test_a_scan_does_not_carry_a_table_that_it_picks_from(b, runtime):
    table = b.input("table", "float32", ["V", 2])
    with b.scan(b.constant([2, 0, 2]), carry=[np.zeros(2, np.float32)]) as loop:
        loop.yield_(loop.carried[0] + table[loop.slices[0]])
    model, rows = b.to_onnx({"y": loop.result()}), sample(3, 2, dtype="float32")
    assert "Scan" not in op_types(model)
    assert_allclose(load(runtime, model)({"table": rows})["y"], rows[[2, 0, 2]].sum(0), rtol=1e-6)


# tract cannot tell that two products of symbolic sums are equal.
@pytest.mark.parametrize(("runtime", "image"), [("reference", "HW"), ("openvino", "HW"), ("tract", (9, 8))])
def test_the_gradient_of_a_large_kernel(b, runtime, image):
    x, w = b.input("x", "float32", ["N", 2, *image]), b.param("w", sample(4, 1, 7, 5, dtype="float32"))
    (grad,) = b.grad((x.conv(w, group=2, strides=[2, 1], pads=[3, 1, 2, 0]) ** 2).sum(), [w])
    feeds = {"x": sample(3, 2, 9, 8, dtype="float32")}
    assert_allclose(load(runtime, b.to_onnx({"g": grad}))(feeds)["g"], b.run(grad, feeds), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("filters", [2, 3])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_each_group_of_a_transposed_convolution_has_its_own_bias(b, runtime, filters):
    w, bias, x = (sample(*shape, dtype="float32") for shape in [(4, filters, 1), (2 * filters,), (2, 4, 3)])
    y = b.op.ConvTranspose(b.input("x", "float32", ["N", 4, 3]), w, bias, group=2)
    expected = np.einsum("ngcl,gcf->ngfl", x.reshape(2, 2, 2, 3), w.reshape(2, 2, filters)).reshape(2, -1, 3)
    assert_allclose(load(runtime, b.to_onnx({"y": y}))({"x": x})["y"], expected + bias[:, None], atol=1e-5)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_reversed_rnn_starts_at_the_last_step(b, runtime):
    x, one = sample(3, 2, 1, dtype="float32"), np.ones((1, 1, 1), np.float32)
    y = b.op.RNN(b.input("x", "float32", [3, "N", 1]), one, one, direction="reverse", hidden_size=1)[0]
    found = load(runtime, b.to_onnx({"y": y}))({"x": x})["y"]
    assert_allclose(found[0, 0], np.tanh(x[0] + np.tanh(x[1] + np.tanh(x[2]))), atol=1e-5)


def test_converting_keeps_our_forms(b):
    model = b.to_onnx({"y": _loop(b, _branch(b, b.input("x", "float32", ["N", 4])))})
    converted = builder.convert(model, 21)
    assert op_types(converted) == op_types(model)
    assert_allclose(load("reference", converted)({"x": np.ones((1, 4), np.float32)})["y"], np.full((1, 4), 3))


def test_the_step_model_is_that_of_the_trainer_as_it_was_made():
    b, factor = Builder(), 0.5
    loss = b.param("w", 1.0) * 2
    trainer = Trainer(loss, optim.SGD(0.25), schedule=lambda step: step * 0 + factor)
    factor = 100
    assert run_model(trainer.step_model(), trainer.state())["next.w"] == 0.75
