"""Names, weights, `b.op`, `b.run`, and what a failed call leaves behind."""

import threading
import warnings

import numpy as np
import onnx
import pytest
from helpers import here, op_types, run_model
from numpy.testing import assert_allclose, assert_array_equal

import builder
from builder import Builder, BuildError, FeedError, RunError, nn
from verify import PortabilityWarning, VerifyError


def test_the_public_names():
    kinds = ["Build", "Checkpoint", "Conversion", "Feed", "MissingGradient", "NonFinite", "Run"]
    errors = {f"{kind}Error" for kind in kinds}
    classes = {"Builder", "Conditional", "Loop", "Node", "Trainer", "Value"}
    classes |= {"Dim", "History", "Profile", "SizeComparison", "Summary"}
    functions = {"convert", "draw", "simplify", "summary", "vjp"}
    assert set(builder.__all__) == classes | errors | functions | {"losses", "nn", "optim", "xp"}


def test_scopes_prefix_names(b):
    x = b.input("x", "float32", [2])
    with b.scope("outer"), b.scope("inner"):
        w = b.param("w", [1.0, 2.0])
        y, z = x * w, x * w
    assert (w.name, y.name, z.name, (x * w).name) == (
        "outer.inner.w",
        "outer.inner.Mul_0",
        "outer.inner.Mul_1",
        "Mul_0",
    )
    assert b.values[z.name] is z
    assert (list(b.inputs), list(b.params)) == (["x"], ["outer.inner.w"])


def test_nodes_lists_all_of_a_built_model_by_default(b):
    assert b.nodes() == []
    x = b.input("x", "float32", [])
    unused = x.exp()
    with b.if_(x > 0) as cond:
        cond.yield_(x.sqrt())
    with cond.else_():
        cond.yield_(-x)
    assert [node.op_type for node in b.nodes()] == ["Exp", "Greater", "Sqrt", "Neg", "If"]
    assert [node.op_type for node in b.nodes(unused)] == ["Exp"]
    assert b.nodes([]) == []

    imported = Builder.from_onnx(b.to_onnx({"y": unused}))
    imported.outputs["y"].relu()
    assert [node.op_type for node in imported.nodes()] == ["Exp"]


def test_names_are_unique(b):
    x = b.input("Relu_0", "float32", [2])
    assert x.relu().name == "Relu_1"
    with pytest.raises(BuildError, match="'Relu_0' is taken"):
        b.param("Relu_0", 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: Builder(opset=999), "knows opsets 1 to"),
        (lambda b: Builder(seed=-1), "seed is -1"),
        (lambda b: b.input("", "float32", []), "printable"),
        (lambda b: b.input("a\x1b[31m", "float32", []), r"a\\x1b"),
        (lambda b: b.input("x", "flaot", []), "not a dtype"),
        (lambda b: b.input("x", None, []), "not a dtype"),
        (lambda b: b.input("x", "float32", [-1, 3]), "has the dim -1"),
        (lambda b: b.input("x", "float32", "N"), "Give a list"),
        (lambda b: b.param("w", [1, 2]), 'dtype="float32"'),
        (lambda b: b.constant([[1], [1, 2]]), "not an array"),
        (lambda b: b.constant(None), "not an array"),
        (lambda b: b.constant(300, "uint8"), "does not fit"),
        (lambda b: b.constant(0.5, "int64"), "does not fit"),
        (lambda b: b.emit("Relu", b.constant(1.0)), "list of inputs"),
        (lambda b: b.run(np.zeros(2)), "expected a Value"),
    ],
)
def test_bad_arguments(b, call, message):
    with pytest.raises(BuildError, match=message):
        call(b)


def test_dtypes_of_literals(b):
    data = [1.0, 1, True, [1.0, 2], np.zeros(1), np.float16(1), np.zeros(1, ">f4"), ["a"]]
    expected = ["float32", "int64", "bool", "float32", "float64", "float16", "float32", "object"]
    assert [b.constant(item).dtype.name for item in data] == expected
    assert b.run(b.constant(0.1, dtype="float64")) == 0.1


def test_arrays_are_copied(b):
    array = np.ones(2, np.float32)
    y = b.param("w", array) + b.constant(array) + array
    array[:] = 5
    b.get_weights()["w"][:] = 7
    b.run(b.params["w"])[:] = 9
    assert_array_equal(b.run(y), [3, 3])
    for constant in (b.constant(np.ones(2000)), b.constant(np.ones(2000)).abs()):
        b.run(constant)[:] = 9
        assert_array_equal(b.run(constant), 1)


def test_set_weights_is_all_or_nothing(b):
    y = b.param("w", [1.0, 2.0]) + b.state("s", [10.0, 20.0])
    for arrays, message in [
        ({"w": [0, 0]}, r"\['s'\] are missing"),
        ({"w": [0, 0], "s": [0, 0], "t": 0}, r"\['t'\] are unknown"),
        ({"w": [0, 0], "s": [0]}, r"'s' has the shape \[1\]"),
    ]:
        with pytest.raises(FeedError, match=message):
            b.set_weights(arrays)
    assert_array_equal(b.run(y), [11, 22])
    b.set_weights({"w": np.zeros(2), "other": 1}, strict=False)
    assert_array_equal(b.run(y), np.float32([10, 20]), strict=True)


def test_op_gives_the_required_outputs(b):
    x = b.input("x", "float32", [1, 2, 6])
    assert b.op.MaxPool(x, kernel_shape=[2]).shape == (1, 2, 5)
    assert [v.dtype for v in b.op.MaxPool(x, kernel_shape=[2], outputs=2)] == ["float32", "int64"]
    assert [v.shape for v in b.op.TopK(x, [4])] == [(1, 2, 4)] * 2
    assert [v.shape[2] for v in b.op.Split(x, [1, 5], axis=2)] == [1, 5]
    assert [v.shape[2] for v in b.op.Split(x, num_outputs=3, axis=2)] == [2, 2, 2]
    with pytest.raises(BuildError, match="number of results"):
        b.op.Split(x)


def test_op_takes_inputs_by_name_and_numbers_by_dtype(b):
    x = b.input("x", "float64", [2])
    assert_array_equal(b.run(b.op.Clip(x, max=0.1), {"x": [-1, 1]}), [-1, 0.1])
    assert b.op.ReduceSum(data=x, axes=[0], keepdims=0).shape == ()


def test_a_list_of_tensors_is_a_variadic_input_and_nothing_else(b):
    x = b.input("x", "float32", [2, 3])
    assert b.op.Concat([x, x], axis=0).shape == (4, 3)
    with pytest.raises(BuildError, match="vector of scalars"):
        b.op.Relu([x, x])


def test_op_names_follow_the_opset():
    old = Builder(opset=13)
    assert "Conv" in dir(old.op)
    assert "Gelu" not in dir(old.op)
    with pytest.raises(VerifyError, match="opset 20 or later"):
        old.op.Gelu(old.constant(1.0))
    with pytest.raises(AttributeError, match="Did you mean MatMul"):
        old.op.Matmul  # noqa: B018


def test_sequences_pass_through_ops_and_branches(b):
    x = b.input("x", "float32", [4])
    with b.if_(x[0] > 0) as cond:
        cond.yield_(b.op.SplitToSequence(x))
    with cond.else_():
        cond.yield_(b.op.SequenceConstruct(x, x))
    model = b.to_onnx({"n": b.op.SequenceLength(cond.result())})
    assert [run_model(model, {"x": np.float32([sign] * 4)})["n"] for sign in (1, -1)] == [4, 2]


def test_an_op_with_a_graph_attribute(b):
    body = onnx.parser.parse_graph("body (float s, float x) => (float t) { t = Add(s, x) }")
    x = b.input("x", "float32", [3])
    total = b.op.Scan(b.op.Scan(b.constant(0.0), x, body=body, num_scan_inputs=1), x, body=body, num_scan_inputs=1)
    assert run_model(b.to_onnx({"t": total}), {"x": np.float32([1, 2, 3])})["t"] == 12
    reaching_out = onnx.parser.parse_graph("body (float s, float e) => (float t) { t = Add(s, x) }")
    with pytest.raises(VerifyError, match=r"b\.if_"):
        b.op.Scan(b.constant(0.0), x, body=reaching_out, num_scan_inputs=1)


def test_run_takes_a_value_a_list_or_a_dict(b):
    x, _ = b.input("x", "float32", ["N"]), b.input("unused", "float32", [3])
    feeds = {"x": [1, 2], "unused": "ignored"}
    assert_array_equal(b.run(x, feeds), [1, 2])
    assert_array_equal(b.run([x + 1, x, x], feeds), [[2, 3], [1, 2], [1, 2]])
    assert b.run({"x": x.sum()}, feeds) == {"x": 3}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None}, "'x' is string"),
        ({"xx": 1}, "Did you mean x"),
        ({"x": np.zeros((2, 4))}, r"\[2, 4\]. Give it the shape \[N, 3\]"),
        ({"i": [1]}, "N is 2 in the feed 'x', but 1 in 'i'"),
        ({"i": [0.5, 1]}, "'i' is float64, but must be int32"),
        ({"i": [2**40, 1]}, "do not fit in int32"),
        ({"x": np.full((2, 3), 1e300)}, "do not fit in float32"),
        ({"x": [[1], [1, 2]]}, "not an array"),
    ],
)
def test_bad_feeds(b, change, message):
    x, i = b.input("x", "float32", ["N", 3]), b.input("i", "int32", ["N"])
    with pytest.raises(FeedError, match=message):
        b.run([x, i], {"x": np.zeros((3, 2)).T, "i": [1, 2], **change})
    with pytest.raises(FeedError, match="'i' has no feed"):
        b.run([x, i], {"x": np.zeros((2, 3))})


def test_a_failure_at_run_time_names_the_line(b):
    x, y = b.input("x", "float32", ["N"]), b.input("y", "float32", ["M"])
    with b.if_(x[0] > 0) as cond:
        cond.yield_(x + y)
    with cond.else_():
        cond.yield_(x)
    with pytest.raises(RunError, match=f"Add at {here(-3)}"):
        b.run(cond.result(), {"x": [1, 2], "y": [1, 2, 3]})


def test_scatter_nd_adds_exactly(b):
    updates = b.input("u", "float32", [10_000, 64])
    total = b.op.ScatterND(np.zeros((4, 64), np.float32), np.zeros((10_000, 1), np.int64), updates, reduction="add")
    assert_array_equal(b.run(total, {"u": np.ones((10_000, 64))})[0], 10_000)


def test_raw_random_ops_draw_what_the_spec_says(b):
    x = b.input("x", "float32", [10_000])
    draws = [
        b.op.Dropout(x, 0.25, True),
        b.op.Dropout(x, 0.25, True),
        b.op.Bernoulli(x * 0.75),
        b.op.Bernoulli(x * 0.75),
    ]
    model = b.to_onnx({f"y{index}": draw > 0 for index, draw in enumerate(draws)})
    masks = list(run_model(model, {"x": np.ones(10_000, np.float32)}).values())
    assert_allclose(np.mean(masks, axis=1), 0.75, atol=0.03)
    assert_allclose(np.corrcoef(masks), np.eye(4), atol=0.07)


def test_training_mode_batch_normalization_leaves_its_inputs_alone(b):
    x, mean = b.input("x", "float32", [2, 1]), b.input("mean", "float32", [1])
    y, new_mean, _ = b.op.BatchNormalization(x, [1.0], [0.0], mean, [1.0], training_mode=1)
    feeds = {"x": np.float32([[1], [3]]), "mean": np.zeros(1, np.float32)}
    model = b.to_onnx({"y": y, "doubled": new_mean * 2})
    assert "BatchNormalization" not in op_types(model)
    assert_allclose(run_model(model, feeds)["doubled"], [0.4], rtol=1e-6)
    assert feeds["mean"] == 0


def program(b, interrupt=lambda *_: None):
    x = b.input("x", "float32", ["N", 4, 8, 8])
    interrupt(b, x)
    h = nn.Conv(2, 3)(x).relu()
    interrupt(b, x)
    with b.if_(h.mean() > 0) as cond:
        interrupt(b, x)
        cond.yield_(nn.Linear(3)(h.reshape(h.shape[0], -1)))
    with cond.else_():
        cond.yield_(h[:, 0, 0, :3] * 2)
    y = cond.result()
    return b.to_onnx({"y": y, "dx": b.grad(y, [x])[0]}).SerializeToString(), list(b.values), list(b.get_weights())


def test_the_same_program_exports_the_same_bytes():
    assert program(Builder()) == program(Builder())
    assert program(Builder()) != program(Builder(seed=1))


def failing_block(b, x):
    with b.if_(b.training) as cond:
        cond.yield_(nn.Linear(2)(x))
    with cond.else_():
        cond.yield_(x, x)


def warning_as_error(b, x):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        x.max_pool([2, 2], pads=[2, 2, 2, 2])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda b, x: x.conv(np.zeros((6, 3, 3, 3), np.float32)),
        lambda b, x: x[::-1, 1:, 99],
        lambda b, x: x.reshape(x.shape[0] * 2, -1, -1),
        lambda b, x: nn.Conv(2, 99)(x),
        lambda b, x: nn.Sequential(nn.Linear(2), nn.Conv(2, 99))(x),
        failing_block,
        warning_as_error,
    ],
)
def test_a_failed_call_leaves_the_builder_as_it_was(mistake):
    def interrupt(b, x):
        with pytest.raises((VerifyError, BuildError, IndexError, PortabilityWarning)):
            mistake(b, x)

    assert program(Builder(), interrupt) == program(Builder())


def test_builders_on_two_threads_do_not_meet():
    inside, names = threading.Barrier(2), {}

    def work(name):
        b = Builder()
        with b.scope(name):
            inside.wait()
            nn.Linear(1, bias=False)(b.constant([1.0]))
            inside.wait()
        names[name] = list(b.params)

    threads = [threading.Thread(target=work, args=[name]) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert names == {"a": ["a.linear_0.weight"], "b": ["b.linear_0.weight"]}


def test_a_long_chain_needs_no_recursion(b):
    y = x = b.input("x", "float64", [])
    for _ in range(1500):
        y = y * 1.001
    assert_allclose(run_model(b.to_onnx({"dx": b.grad(y, [x])[0]}), {"x": 1.0})["dx"], 1.001**1500)
